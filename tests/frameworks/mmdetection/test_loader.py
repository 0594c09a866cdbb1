"""Loading from a config and a checkpoint, or from a checkpoint alone, and the commands and the guide on the result."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import torch

import fpn_trt
from fpn_trt.frameworks.mmdetection.conventions import get_preprocessing
from fpn_trt.metrics import compute_agreement
from tests.support.images import make_images
from tests.support.mmdetection import (
    CLASS_NAMES,
    assert_same_samples,
    build_detector,
    inference_detector,
    make_bgr_arrays,
)
from tests.support.processes import ROOT, run_cli

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]
MODEL_ARGUMENTS = "--model", "config.py", "--weights", "epoch_12.pth"


@pytest.mark.parametrize("arguments", [("config.py", "epoch_12.pth"), ("epoch_12.pth",)])
def test_load_model_matches_trained_model(arguments):
    model = fpn_trt.load_model(*arguments)
    assert model.dataset_meta["classes"] == CLASS_NAMES
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (model, build_detector("mask"))))


def save_checkpoint(model, path, config_text=None):
    torch.save({"meta": {"cfg": config_text or model.cfg.pretty_text}, "state_dict": model.state_dict()}, path)
    return path


@pytest.mark.parametrize("name", ["cascade mask", "gfl", "rtmdet"])
def test_checkpoint_alone_gives_preprocessing_of_model(name, tmp_path):
    model = build_detector(name)
    assert get_preprocessing(fpn_trt.load_model(save_checkpoint(model, tmp_path / "a.pth"))) == get_preprocessing(model)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("type='FPN'", "type=open('marker', 'w')", "is not plain data"),
        ("type='FPN'", "type='builtins.open', file='marker', mode='w'", "'builtins.open', which is not registered"),
        ("type='nms'", 'type=\'open("marker", "w")\'', "which is not registered"),
        ("type='FPN'", "type='CameraMotionCompensation', warp_mode=\"open('marker', 'w')\"", "could run code"),
        ("type='FPN'", "type='ConvModule', padding_mode='os.mkdir', padding='marker'", "'os.mkdir', which is not"),
        ("type='FasterRCNN'", "type='KnowledgeDistillationSingleStageDetector'", "loads other files"),
        ("type='FPN'", "type='FPN', _scope_='marker'", "'marker', which is not registered"),
    ],
)
def test_checkpoint_config_is_never_run(old, new, message, tmp_path, working_directory):
    model = build_detector("faster")
    path = save_checkpoint(model, tmp_path / "a.pth", model.cfg.pretty_text.replace(old, new))
    with pytest.raises(fpn_trt.InputError, match=message):
        fpn_trt.load_model(path)
    assert not (working_directory / "marker").exists()


def test_ema_checkpoint_loads_state_dict_without_warning(tmp_path, caplog):
    weights = (model := build_detector("faster")).state_dict()
    raw_weights = {f"module.{name}": value + 1 for name, value in weights.items()}
    checkpoint = {"meta": {"cfg": model.cfg.pretty_text}, "state_dict": weights, "ema_state_dict": raw_weights}
    torch.save(checkpoint, tmp_path / "a.pth")
    torch.testing.assert_close(fpn_trt.load_model(tmp_path / "a.pth").state_dict(), weights)
    assert "ema_state_dict" not in caplog.text


def test_checkpoint_without_config_is_rejected_as_model(tmp_path):
    torch.save({"backbone.weight": torch.ones(1)}, tmp_path / "a.pth")
    with pytest.raises(fpn_trt.InputError, match="holds no MMDetection 3 config"):
        fpn_trt.load_model(tmp_path / "a.pth")


def test_load_model_rejects_weights_of_other_model(tmp_path):
    with pytest.raises(fpn_trt.ModelError, match=r"does not fit config\.py: it lacks roi_head\.mask_head"):
        fpn_trt.load_model("config.py", save_checkpoint(build_detector("faster"), tmp_path / "a.pth"))


def test_load_model_names_missing_config():
    with pytest.raises(fpn_trt.InputError, match=r"the config 'typo\.py' is not a file"):
        fpn_trt.load_model("typo.py", "epoch_12.pth")


def test_export_rejects_config_without_weights(capsys):
    assert "needs weights" in run_cli(capsys, "export", "config.py", "-o", "a.fpn")[2]


def test_max_size_resizes_square_padding(tmp_path):
    model = fpn_trt.load_model(save_checkpoint(build_detector("rtmdet"), tmp_path / "a.pth"), min_size=96, max_size=96)
    assert get_preprocessing(model).get_padded_size([(1, 1)]) == (96, 96)


def test_bundle_runs_without_importing_mmdetection():
    code = (
        "import sys, torch, fpn_trt; detector = fpn_trt.load('run.fpn'); detector([torch.rand(3, 50, 60)]); "
        "print(detector.class_names, {'mmdet', 'mmcv', 'mmengine'} & sys.modules.keys())"
    )
    prefix = f"import sys; sys.path.insert(0, {str(ROOT)!r}); "
    assert subprocess.check_output([sys.executable, "-c", prefix + code], text=True) == f"{CLASS_NAMES} set()\n"


def test_guide_examples_run(working_directory, capsys):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", (ROOT / "docs/mmdetection.md").read_text(), re.M | re.S)
    for language, code in blocks:
        if language == "python":
            exec(code if torch.cuda.is_available() else code.replace(".cuda()", ""), {})
        for words in (shlex.split(line, comments=True) for line in code.splitlines() if language == "sh"):
            if words[0] == "python":
                assert " ".join(words[4:]) in (ROOT / ".ci/mmdetection").read_text()
            else:
                exit_code, stdout, stderr = run_cli(capsys, *words[1:])
                assert exit_code == 0, stdout + stderr
    assert {row["category_id"] for row in json.loads((working_directory / "results.json").read_text())} <= {0, 1, 2}


def test_min_size_option_applies_to_export_and_verify(capsys):
    assert run_cli(capsys, "export", "epoch_12.pth", "--min-size", 90)[:2] == (0, "Wrote epoch_12.fpn\n")
    assert run_cli(capsys, "verify", "epoch_12.fpn", "photos", *MODEL_ARGUMENTS)[0] == 0
    assert run_cli(capsys, "verify", "epoch_12.fpn", "photos", *MODEL_ARGUMENTS, "--min-size", 60)[0] == 1


def test_bench_times_mmdetection_model(capsys):
    assert "PyTorch FP32" in run_cli(capsys, "bench", "run.fpn", "photos", *MODEL_ARGUMENTS, "--seconds", 0.01)[1]


def test_eval_scores_bundle_and_model_equally(capsys):
    arguments = "eval", "run.fpn", "--images", "photos", "--annotations", "truth.json", "--json"
    scores = json.loads(run_cli(capsys, *arguments, *MODEL_ARGUMENTS)[1])["scores"]
    assert [score["difference"] for score in scores if score["kind"] == "bbox"] == [None, pytest.approx(0)]


@pytest.mark.parametrize("name", ["cascade mask", "gfl"])
def test_int8_bundle_approximates_fp32(name, tmp_path):
    """Random weights amplify rounding errors, so the match rate is lower than a trained model's."""
    images, options = make_images(32, size=(72, 96)), {"precision": "int8", "min_agreement": 0}
    path = fpn_trt.export(build_detector(name), tmp_path / "a.fpn", calibration=images, **options)
    actual, expected = (fpn_trt.load(path, precision=precision)(images[:4]) for precision in ("int8", "fp32"))
    assert compute_agreement(actual, expected, 0).get_match_rate(0.5) >= 0.5
