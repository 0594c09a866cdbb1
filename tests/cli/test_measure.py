import json

import pytest
import torch
from PIL import Image
from torchvision.models import WeightsEnum

import fpn_trt
from tests.support.images import make_images
from tests.support.processes import run_cli
from tests.support.swaps import LEVEL_NAMES, TINY, build_other_detector, export_backbone
from tests.support.untrained import build_untrained_model


@pytest.fixture(scope="module")
def backbone_path(tmp_path_factory):
    return export_backbone(tmp_path_factory.mktemp("backbone") / "backbone.onnx")


@pytest.mark.parametrize("reference", [[], ["--model", TINY]])
def test_verify_passes_against_either_reference(bundle, dataset, capsys, device, reference):
    if device.type == "cpu" and not reference:
        pytest.skip("only a GPU runs something other than the FP32 graph")
    options = "--limit", 15, "--json", "--device", device, *reference
    exit_code, stdout, _ = run_cli(capsys, "verify", bundle, dataset[0], *options)
    report = json.loads(stdout)
    assert exit_code == 0
    assert report["images"] == 15
    assert report["confident_detections"] > 50
    assert report["found_again"]["0.9"] > 0.98
    assert list(report["level_errors"]) == LEVEL_NAMES
    assert report["runtime"]["precision"] == ("fp32" if device.type == "cpu" else "fp16")


def test_verify_fails_with_gpu_backend_on_cpu(bundle, dataset, capsys):
    options = "--model", TINY, "--device", "cpu", "--backend", "tensorrt"
    exit_code, _, stderr = run_cli(capsys, "verify", bundle, dataset[0], *options)
    assert exit_code != 0
    assert "needs a CUDA GPU" in stderr


@pytest.mark.parametrize("file_fixture", ["bundle", "backbone_path"])
def test_verify_fails_against_other_backbone_weights(file_fixture, request, dataset, capsys, tmp_path):
    torch.save(build_other_detector().state_dict(), weights := tmp_path / "other.pth")
    options = "--limit", 3, "--model", TINY, "--weights", weights
    exit_code, stdout, _ = run_cli(capsys, "verify", request.getfixturevalue(file_fixture), dataset[0], *options)
    assert exit_code == 1
    assert "level '0'" in stdout


def test_verify_fails_against_other_head_weights(bundle, dataset, capsys, tmp_path):
    model = build_other_detector("roi_heads.box_predictor.bbox_pred.bias")
    torch.save(model.state_dict(), weights := tmp_path / "other.pth")
    options = "--limit", 3, "--model", TINY, "--weights", weights
    exit_code, stdout, _ = run_cli(capsys, "verify", bundle, dataset[0], *options)
    assert exit_code == 1
    assert "not matched" in stdout


def test_verify_compares_detections_of_backbone_file_with_model(backbone_path, dataset, capsys):
    exit_code, stdout, _ = run_cli(capsys, "verify", backbone_path, dataset[0], "--limit", 3, "--model", TINY)
    assert exit_code == 0
    assert "matched at IoU" in stdout
    assert "Ran on onnxruntime in FP32" in stdout


def test_verify_compares_only_levels_of_backbone_file_with_bundle(backbone_path, bundle, dataset, capsys):
    exit_code, stdout, _ = run_cli(capsys, "verify", backbone_path, dataset[0], "--limit", 3, "--model", bundle)
    assert exit_code == 0
    assert "relative error of level pool" in stdout
    assert "detections" not in stdout


def test_bench_reports_speed_of_detector_and_reference(bundle, capsys, default_device):
    exit_code, stdout, _ = run_cli(capsys, "bench", bundle, "--model", TINY, "--seconds", 0.1, "--json")
    report = json.loads(stdout)
    assert exit_code == 0
    assert list(report["speeds"]) == ["fpn-trt", "PyTorch FP32", "PyTorch FP16"][: 2 + (default_device.type == "cuda")]
    assert all(0 < speed["median_ms"] <= speed["p99_ms"] for speed in report["speeds"].values())
    assert report["runtime"]["versions"]["fpn_trt"] == fpn_trt.__version__


def test_bench_times_backbone_file(backbone_path, capsys):
    exit_code, stdout, _ = run_cli(capsys, "bench", backbone_path, "--model", TINY, "--seconds", 0.01, "--json")
    assert exit_code == 0
    assert list(json.loads(stdout)["speeds"]) == ["fpn-trt", "PyTorch FP32"]


def test_demo_on_image_reports_failed_download(dataset, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    exit_code, _, stderr = run_cli(capsys, "demo", dataset[0] / "0000.png", "-o", tmp_path / "demo.png")
    assert exit_code == 2
    assert "cannot download" in stderr


@pytest.mark.slow
def test_demo_on_image_uses_coco_weights(dataset, tmp_path, capsys, monkeypatch):
    state, requested = (
        build_untrained_model("fasterrcnn_resnet50_fpn", make_images(1)[0], min_size=192).state_dict(),
        [],
    )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda self, **_: requested.append(self.name) or dict(state))
    load_model = fpn_trt.load_model
    monkeypatch.setattr(
        fpn_trt, "load_model", lambda *arguments: load_model(*arguments, min_size=192, max_size=256), raising=False
    )
    exit_code, stdout, _ = run_cli(capsys, "demo", dataset[0] / "0000.png", "-o", tmp_path / "demo.png")
    assert exit_code == 0
    assert requested == ["COCO_V1"]
    assert "Passed" in stdout
    assert "PyTorch FP32" in stdout
    with Image.open(tmp_path / "demo.png") as drawing:
        assert drawing.size == (520, 192)


def test_bench_runs_on_requested_device(bundle, dataset, capsys, device):
    options = "--device", device, "--seconds", 0.01, "--json"
    report = json.loads(run_cli(capsys, "bench", bundle, dataset[0] / "0000.png", *options)[1])
    assert report["runtime"]["device"] == str(device)
    assert report["images"] == "1 image"


def test_benchmark_rejects_device_for_module(bundle):
    with pytest.raises(fpn_trt.InputError, match="applies only to a path"):
        fpn_trt.benchmark(fpn_trt.load(bundle, device="cpu"), device="cpu")
