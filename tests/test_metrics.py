"""The differences that `verify` and the INT8 check report as failures."""

import pytest
import torch

import fpn_trt
from fpn_trt.metrics import compute_agreement
from fpn_trt.models import tiny
from tests.support.images import make_images
from tests.support.models import build_detector
from tests.support.processes import run_cli


def make_detections(count=60, score=0.9):
    """Return `count` disjoint detections with masks and keypoints, whose scores descend from `score`."""
    left = 50.0 * torch.arange(count)
    return {
        "boxes": torch.stack([left, 0 * left, left + 40, 0 * left + 30], dim=1),
        "labels": torch.ones(count, dtype=torch.long),
        "scores": score - torch.arange(count) / 1e4,
        "masks": torch.ones(count, 1, 8, 8),
        "keypoints": torch.ones(count, 5, 3),
    }


def format_failures(actual, expected):
    return " ".join(compute_agreement([actual], [expected]).find_failures(0.98).values())


@pytest.mark.parametrize("score", [0.9, 0.2])
def test_equal_detections_have_no_failures(score):
    detections = make_detections(score=score)
    assert not compute_agreement([detections], [detections]).find_failures(0.98)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda result: {key: torch.cat([value, value[:2]]) for key, value in result.items()}, "2 extra"),
        (lambda result: {key: value[2:] for key, value in result.items()}, "2 of 60 detections not matched"),
        (lambda result: result | {"labels": result["labels"] + 1}, "60 of 60"),
        (lambda result: result | {"scores": result["scores"] - 0.6}, "scores differ by 0.600"),
        (lambda result: result | {"boxes": result["boxes"] * torch.nan}, "NaN"),
        (lambda result: result | {"masks": result["masks"].tril()}, "mean IoU of 0.5"),
        (lambda result: result | {"keypoints": result["keypoints"] + 5}, "keypoints are off by 14"),
        (lambda result: {key: value for key, value in result.items() if key != "masks"}, "mean IoU of 0.000"),
    ],
)
def test_find_failures_reports_each_type_of_difference(modify, message):
    assert message in format_failures(modify(make_detections()), make_detections())


def test_one_detection_matches_only_one_of_two_duplicates():
    duplicated = {key: value.repeat_interleave(2, dim=0) for key, value in make_detections().items()}
    assert compute_agreement([make_detections()], [duplicated]).get_match_rate(0.5) == 0.5


def test_agreement_uses_top_three_detections_when_none_is_confident():
    detections = make_detections(score=0.2)
    assert compute_agreement([detections], [detections]).reference_count == 3


def test_find_failures_reports_moved_boxes_when_none_is_confident():
    moved = make_detections(score=0.2)
    moved["boxes"][:3] += 25
    assert "3 of 3" in format_failures(moved, make_detections(score=0.2))


def test_find_failures_reports_empty_reference():
    assert "nothing could be compared" in format_failures(make_detections(0), make_detections(0))


def test_find_failures_reports_miss_of_only_detection():
    assert "1 of 1" in format_failures(make_detections(0), make_detections(1))


@pytest.fixture
def mask_rcnn():
    """A Mask R-CNN, and its accelerated detector."""
    model = build_detector("mask")
    return model, fpn_trt.accelerate(model)


def test_verify_passes_for_unchanged_model(mask_rcnn):
    model, detector = mask_rcnn
    report = fpn_trt.verify(detector, make_images(3), model=model)
    assert report.passed
    assert report.mask_iou > 0.99


def test_verify_reports_duplicates_when_nms_is_disabled(mask_rcnn):
    model, detector = mask_rcnn
    detector.nms_thresh = 1.0
    assert "extra detections" in str(fpn_trt.verify(detector, make_images(3), model=model).faults)


def test_verify_reports_masks_and_scores_when_predictors_differ(mask_rcnn):
    model, detector = mask_rcnn
    model.roi_heads.mask_predictor.mask_fcn_logits.bias += 3
    model.roi_heads.box_predictor.cls_score.weight *= 0.1
    failures = str(fpn_trt.verify(detector, make_images(3), model=model).faults)
    assert "masks have" in failures
    assert "scores differ" in failures


def test_verify_measures_level_errors_on_executor_that_computes_detections(monkeypatch):
    model = build_detector("retinanet")
    detector = fpn_trt.accelerate(model)
    executor = detector.get_runtime().executor
    session = executor._session

    def double_last_output(images):
        *outputs, last_output = session(images)
        return [*outputs, 2 * last_output]

    monkeypatch.setattr(executor, "_session", double_last_output)
    errors = fpn_trt.verify(detector, make_images(1), model=model).level_errors
    assert errors.pop("pool") == pytest.approx(1, abs=0.01)
    assert max(errors.values()) < 1e-4


def test_verify_logs_nothing_when_given_reference_model(caplog):
    detector = fpn_trt.accelerate(tiny.detector())
    assert fpn_trt.verify(detector, make_images(1), model=tiny.detector()).passed
    assert not caplog.text


@pytest.fixture(scope="module")
def customized_bundle(tmp_path_factory):
    """The path of a bundle of the tiny detector with non-default preprocessing, anchors and thresholds."""
    model = tiny.detector()
    model.transform.min_size, model.transform.image_mean, model.roi_heads.nms_thresh = (160,), [0.4] * 3, 0.9
    model.rpn._post_nms_top_n["testing"] = 20
    model.rpn.anchor_generator.cell_anchors = [1.2 * cell for cell in model.rpn.anchor_generator.cell_anchors]
    return fpn_trt.export(model, tmp_path_factory.mktemp("customized") / "a.fpn")


@pytest.mark.parametrize(("overrides", "exit_code"), [((), 0), (("--min-size", 192), 1)], ids=["default", "overridden"])
def test_verify_command_gives_reference_the_bundle_settings(customized_bundle, dataset, capsys, overrides, exit_code):
    options = "--limit", 3, "--model", "fpn_trt.models.tiny:detector", *overrides
    assert run_cli(capsys, "verify", customized_bundle, dataset[0], *options)[0] == exit_code
