"""`accelerate` on Detectron2's models, compared with those models."""

import copy
import pickle

import pytest
import torch

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")

from detectron2.checkpoint import DetectionCheckpointer

import fpn_trt
from fpn_trt.modules.detector import CompiledDetector
from tests.support.detectron2 import (
    MODEL_CONFIGS,
    assert_same_outputs,
    assert_same_semantic_outputs,
    build_detector,
    get_detections,
    make_batch,
    make_input,
)
from tests.support.pickles import list_package_globals

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [*MODEL_CONFIGS, "fcos"])
def test_accelerate_matches_model(name):
    detector = fpn_trt.accelerate(model := build_detector(name))
    assert isinstance(detector, CompiledDetector)
    assert_same_outputs(detector(make_batch()), model(make_batch()))


def test_detector_returns_semantic_and_panoptic_outputs():
    detector = fpn_trt.accelerate(model := build_detector("panoptic"))
    detector.combine_instances_score_thresh = model.combine_instances_score_thresh = 0.2
    actual, expected = detector(make_batch()), model(make_batch())
    assert_same_semantic_outputs(actual, expected)
    for actual_output, expected_output in zip(actual, expected, strict=True):
        actual_ids, actual_segments = actual_output["panoptic_seg"]
        expected_ids, expected_segments = expected_output["panoptic_seg"]
        assert (actual_ids != expected_ids).sum() <= 4
        assert {segment["isthing"] for segment in expected_segments} == {True, False}
        assert [item["category_id"] for item in actual_segments] == [item["category_id"] for item in expected_segments]


def test_detector_counts_boxes_in_padding_toward_limit_before_dropping_them():
    detector = fpn_trt.accelerate(model := build_detector("retinanet"))
    expected = model(batch := [make_input((33, 33)), make_input((96, 128))])
    assert len(expected[0]["instances"]) < len(expected[1]["instances"]) == 40
    assert_same_outputs(detector(batch), expected)


def get_thresholds_owner(model, name):
    if name == "retinanet":
        return model
    return model.roi_heads.box_predictor[-1] if name == "cascade" else model.roi_heads.box_predictor


@pytest.mark.parametrize("name", ["cascade", "keypoint", "retinanet"])
def test_detector_applies_settings_assigned_by_detectron2_names(name):
    detector = fpn_trt.accelerate(model := build_detector(name))
    for owner in get_thresholds_owner(detector, name), get_thresholds_owner(model, name):
        setattr(owner, "max_detections_per_image" if name == "retinanet" else "test_topk_per_image", 4)
        owner.test_nms_thresh = 0.9
    assert_same_outputs(detector(make_batch()), model(make_batch()))
    detector.score_thresh = get_thresholds_owner(model, name).test_score_thresh = 1.0
    torch.testing.assert_close(get_detections(detector(make_batch())), get_detections(model(make_batch())))


@pytest.fixture(scope="module")
def panoptic_detector():
    """Return a detector with an open runtime. A test that modifies it must copy it first."""
    detector = fpn_trt.accelerate(build_detector("panoptic"))
    detector.warm_up([(30, 900)])
    return detector


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda detector: pickle.loads(pickle.dumps(detector))], ids=["deepcopy", "pickle"]
)
def test_detector_copy_matches_model(panoptic_detector, clone):
    assert_same_outputs(clone(panoptic_detector)(make_batch()), build_detector("panoptic")(make_batch()))


def test_detector_pickle_names_only_restore_model(panoptic_detector):
    assert list_package_globals(panoptic_detector) == {"fpn_trt.restore_model"}


def test_checkpointer_loads_new_weights_into_open_detector(panoptic_detector, tmp_path):
    detector, model = copy.deepcopy(panoptic_detector), build_detector("panoptic")
    detector(make_batch())
    for layer in model.roi_heads.box_predictor.cls_score, model.sem_seg_head.predictor:
        layer.weight.neg_()
        layer.bias.neg_()
    DetectionCheckpointer(model, str(tmp_path)).save("new")
    DetectionCheckpointer(detector).load(str(tmp_path / "new.pth"))
    assert_same_outputs(actual := detector(make_batch()), expected := model(make_batch()))
    assert_same_semantic_outputs(actual, expected)


@pytest.fixture(scope="module")
def faster_detector():
    return fpn_trt.accelerate(build_detector("faster"))


INVALID_CALLS = {
    "one dict": lambda detector, item: detector(item),
    "input 1 has no tensor": lambda detector, item: detector([item, {"file_name": "a.jpg"}]),
    "height of 0": lambda detector, item: detector([item | {"height": 0}]),
    "width of None": lambda detector, item: detector([item | {"width": None}]),
    r"shape \(40, 50, 3\)": lambda detector, _: detector([{"image": torch.zeros(40, 50, 3)}]),
    "NaN": lambda detector, _: detector([{"image": torch.full((3, 40, 50), torch.nan)}]),
    "no other argument": lambda detector, item: detector([item], extras=["features"]),
    "cannot be replaced": lambda detector, _: setattr(detector, "proposal_generator", None),
    "cannot be trained": lambda detector, item: detector.train()([item]),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_detector_rejects_invalid_call(faster_detector, message):
    with pytest.raises(fpn_trt.Error, match=message):
        INVALID_CALLS[message](faster_detector.eval(), make_input())
