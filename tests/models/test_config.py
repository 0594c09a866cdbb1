"""Export configs, and the settings that they and `load_model` take."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fpn_trt
from fpn_trt.models.config import ExportConfig, list_presets, read_config
from tests.support.models import build_detector
from tests.support.processes import ROOT

TINY_MODEL = "fpn_trt.models.tiny:detector"


def test_presets_are_valid():
    assert [read_config(name).model for name in list_presets()] == ["fasterrcnn_resnet50_fpn"] * 3


def test_fine_tuned_preset_shows_every_key():
    text = (ROOT / "configs/fine_tuned.yaml").read_text()
    assert [key for key in ExportConfig.model_fields if f"{key}:" not in text] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_config_accepts_windows_encodings_and_ambiguous_scalars(tmp_path, encoding):
    text = "model: m\nweights: run/best.pth\nnorm_epsilon: 1e-3\nmin_size: 0600\n"
    text += "class_names: [none, no, 007, été]\nshapes:\n"
    (tmp_path / "a.yaml").write_text(text, encoding, newline="\r\n")
    config = read_config(tmp_path / "a.yaml", max_batch=2, weights=None)
    assert (config.norm_epsilon, config.min_size, config.max_batch) == (0.001, 600, 2)
    assert config.class_names == ("none", "no", "007", "été")
    assert config.weights == str(tmp_path / "run/best.pth")


@pytest.mark.parametrize("key", ["max_detections", "detections_per_img"])
def test_config_sets_proposal_and_detection_limits(tmp_path, key):
    (tmp_path / "a.yaml").write_text(f"model: {TINY_MODEL}\nmax_proposals: 30\n{key}: 7")
    model = read_config(tmp_path / "a.yaml").load_model()
    assert (model.rpn.post_nms_top_n(), model.roi_heads.detections_per_img) == (30, 7)


@pytest.mark.parametrize("key", ["max_detections", "detections_per_img"])
def test_max_detections_override_replaces_config_value(tmp_path, key):
    (tmp_path / "a.yaml").write_text(f"model: m\n{key}: 7")
    assert read_config(tmp_path / "a.yaml", max_detections=3).detections_per_img == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nprecison: fp16", "unknown key 'precison'"),
        ("model: m\nmin_size: 1\nmin_size: 2", "min_size is set twice"),
        ("model: m\nmax_detections: 1\ndetections_per_img: 2", "the same setting"),
        ("model: m\nmax_proposals: 0", "max_proposals is '0'"),
        ("model: m\nscore_thresh: 0,5", "score_thresh is '0,5'"),
        ("model: m\n\tmin_size: 1", "not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("model: m\nimage_std: [0.2, 0, 0.2]", "image_std.1 is '0'"),
        ("model: m\nclass_names: cat, dog", "class_names is 'cat, dog'"),
        ("", "key: value"),
        ('model: m\nweights: "runs\\best.pth"', "Windows path in single quotes"),
        ('model: "\\UFFFFFFFF"', "not valid YAML"),
        ("model: !!map m", "not valid YAML"),
        ("a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "counting its aliases"),
        pytest.param(f"model: [&a {'a' * 64_000}{', *a' * 1000}]", "counting its aliases", id="aliased long scalar"),
        pytest.param("#" * (5 << 20), "larger than 4 MiB", id="large file"),
    ],
)
def test_read_config_refuses_invalid_file(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(fpn_trt.InputError, match=message):
        read_config(tmp_path / "a.yaml")


def test_load_model_sets_proposal_and_detection_limits():
    model = fpn_trt.load_model(TINY_MODEL, max_proposals=30, max_detections=7)
    assert (model.rpn.post_nms_top_n(), model.roi_heads.detections_per_img) == (30, 7)


def test_load_model_refuses_max_proposals_for_one_stage_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "user_models", SimpleNamespace(build=partial(build_detector, "retinanet")))
    with pytest.raises(fpn_trt.InputError, match="one-stage"):
        fpn_trt.load_model("user_models:build", max_proposals=300)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_names": {"a", "b", "c", "d"}}, "no order"),
        ({"class_names": ["a", " ", "c", "d"]}, "blank"),
        ({"class_names": ["a", "caf\udce9", "c", "d"]}, "UTF-8"),
        ({"image_std": [0.2, -1, 0.2]}, "image_std"),
        ({"image_std": [0.2, 0.2]}, "one value a channel"),
        ({"image_mean": [123.7, 116.3, 103.5]}, "divide these values by 255"),
        ({"image_mean": [0.5, float("nan"), 0.5]}, "finite"),
        ({"min_size": 400}, "max_size limits both sides to 320"),
        ({"min_size": True}, "not numbers"),
        ({"max_size": 0}, "max_size is 0"),
        ({"score_thresh": 50}, "score_thresh is 50"),
        ({"detections_per_img": 2.5}, "detections_per_img"),
        ({"max_detections": 1, "detections_per_img": 2}, "the same setting"),
        ({"max_proposals": 0}, "max_proposals is 0"),
        ({"aspect_ratios": []}, "aspect_ratios"),
        ({"min_sise": 100}, "unknown key"),
        ({"key": "model_ema"}, "no checkpoint"),
        ({"weights": {"a": torch.ones(1)}}, "weights is a dict"),
        ({"name": None}, "the model is None"),
        ({"name": "./train.py:make"}, "no file suffix"),
        ({"name": "fpn_trt.models.tiny:scene"}, "without arguments"),
        ({"name": "fpn_trt.models.tiny:CLASSES"}, "without arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_model_refuses_invalid_argument(arguments, message):
    with pytest.raises(fpn_trt.InputError, match=message):
        fpn_trt.load_model(**{"name": TINY_MODEL} | arguments)


@pytest.mark.parametrize(
    "text",
    [
        f"model: {'m' * 5000}.yaml",
        f"model: {TINY_MODEL}\n? {'k' * 5000}\n: 1",
        f"model: {TINY_MODEL}\nkey: {'k' * 4000}",
        f"model: {TINY_MODEL}\nimage_std: {[1] * 3000}",
    ],
    ids=["model", "unknown key", "key", "list"],
)
def test_config_error_abbreviates_long_value(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(fpn_trt.InputError) as error_info:
        read_config(tmp_path / "a.yaml").load_model()
    assert len(str(error_info.value)) < 500
