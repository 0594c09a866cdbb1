"""The settings that the `export` command and the export script take without a config."""

import runpy
import sys

import pytest
import torch

import fpn_trt
from fpn_trt.cli import main
from fpn_trt.models import tiny
from tests.support.processes import ROOT, run_cli

TINY_MODEL = "fpn_trt.models.tiny:detector"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A checkpoint in which only the EMA weights are trained."""
    path = tmp_path_factory.mktemp("checkpoint") / "two.pth"
    torch.save({"model": tiny.untrained().state_dict(), "ema": tiny.detector().state_dict()}, path)
    return path


@pytest.fixture(scope="module")
def model_options(checkpoint):
    sizes, limits = ("--min-size", "160", "--max-size", "400"), ("--max-proposals", "40", "--max-detections", "9")
    return "--weights", str(checkpoint), "--key", "ema", *sizes, *limits


@pytest.fixture(scope="module")
def exported_bundle(checkpoint, model_options):
    path, class_names = checkpoint.with_suffix(".fpn"), 'none, box,"oval, round",007'
    with pytest.raises(SystemExit, match="0"):
        main(["export", TINY_MODEL, *model_options, "--class-names", class_names, "-o", str(path)])
    return path


def test_export_command_stores_settings(exported_bundle):
    detector = fpn_trt.load(exported_bundle, device="cpu")
    assert (detector.preprocessing.min_size, detector.preprocessing.max_size) == (160, 400)
    assert (detector.max_proposals, detector.detections_per_img) == (40, 9)
    assert list(detector.class_names) == ["none", "box", "oval, round", "007"]


def test_verify_command_takes_export_options(exported_bundle, model_options, dataset, capsys):
    command = "verify", exported_bundle, dataset[0], "--limit", 3, "--model", TINY_MODEL
    assert run_cli(capsys, *command, *model_options)[0] == 0


@pytest.mark.parametrize("option", ["--max-proposals", "--max-detections"])
def test_verify_command_applies_limit_to_reference(bundle, dataset, capsys, option):
    assert run_cli(capsys, "verify", bundle, dataset[0], "--limit", 3, "--model", TINY_MODEL, option, 1)[0] == 1


@pytest.mark.parametrize("option", ["--min-size", "--max-proposals", "--max-detections"])
def test_bench_command_refuses_model_setting_without_model(bundle, capsys, option):
    exit_code, _, stderr = run_cli(capsys, "bench", bundle, option, 160)
    assert exit_code == 2
    assert f"{option} describes the model to compare with; add --model" in stderr


@pytest.fixture
def run_export_script(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["export_detector.py", *map(str, arguments)])
        runpy.run_path(str(ROOT / "export/export_detector.py"), run_name="__main__")

    return run


def test_export_script_takes_model_function_and_key(run_export_script, checkpoint, tmp_path):
    run_export_script(checkpoint, tmp_path / "a.fpn", "--model", TINY_MODEL, "--key", "ema")
    assert fpn_trt.load(tmp_path / "a.fpn")([tiny.scene(0)[0]])[0]["scores"].max() > 0.9


def test_export_script_stores_settings(run_export_script, checkpoint, tmp_path):
    settings = "--min-size", 160, "--max-proposals", 40, "--max-detections", 9
    run_export_script(checkpoint, tmp_path / "a.fpn", "--model", TINY_MODEL, "--key", "ema", *settings)
    detector = fpn_trt.load(tmp_path / "a.fpn", device="cpu")
    assert (detector.preprocessing.min_size, detector.max_proposals, detector.detections_per_img) == (160, 40, 9)


def test_export_script_reports_error_with_exit_code_2(run_export_script, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_export_script(tmp_path / "missing.pth", tmp_path / "b.fpn")
    assert "error: the checkpoint" in capsys.readouterr().err


def test_export_reads_class_names_from_file(tmp_path, capsys, device):
    (names_path := tmp_path / "names.txt").write_text("none\na\nb\nc\n")
    run_cli(capsys, "export", TINY_MODEL, "--class-names", names_path, "--device", device, "-o", tmp_path / "a.fpn")
    assert list(fpn_trt.load(tmp_path / "a.fpn", device="cpu").class_names) == ["none", "a", "b", "c"]


def test_export_rejects_invalid_device(tmp_path, capsys):
    assert (
        "the device is 'gpu'" in run_cli(capsys, "export", TINY_MODEL, "--device", "gpu", "-o", tmp_path / "a.fpn")[2]
    )
