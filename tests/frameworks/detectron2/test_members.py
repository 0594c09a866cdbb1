"""The members of a fully compiled Detectron2 model that feature-extraction code uses."""

import copy
import pickle

import pytest
import torch

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")

import fpn_trt
from tests.support.detectron2 import assert_same_outputs, build_detector, make_batch, make_bgr_arrays

pytestmark = pytest.mark.slow
TOLERANCE = {"rtol": 1e-3, "atol": 5e-3}


@pytest.fixture
def model():
    return build_detector("mask")


@pytest.fixture(scope="module")
def shared_detector():
    return fpn_trt.accelerate(build_detector("mask"))


@pytest.fixture
def detector(shared_detector):
    return copy.deepcopy(shared_detector)


def extract_features(model):
    """Call each stage separately, and return the intermediate tensors."""
    images, heads = model.preprocess_image(make_batch()), model.roi_heads
    levels = model.backbone(images.tensor)
    proposals, _ = model.proposal_generator(images, levels, None)
    pooled = heads.box_pooler([levels[name] for name in heads.box_in_features], [p.proposal_boxes for p in proposals])
    box_features = heads.box_head(pooled)
    instances, indices = heads.box_predictor.inference(heads.box_predictor(box_features), proposals)
    instances = heads.forward_with_given_boxes(levels, instances)
    outputs = model._postprocess(instances, make_batch(), images.image_sizes)
    scores = heads(images, levels, proposals)[0][0].scores
    return [levels["p3"], box_features, indices, outputs[0]["instances"].pred_boxes.tensor, scores, model.pixel_mean]


def test_members_give_features_of_model_with_current_settings(detector, model):
    detector.roi_heads.box_head  # noqa: B018 (Creates the members before the settings change.)
    detector.max_proposals = model.proposal_generator.post_nms_topk[False] = 7
    detector.proposal_generator.nms_thresh = model.proposal_generator.nms_thresh = 0.3
    detector.detections_per_img = model.roi_heads.box_predictor.test_topk_per_image = 4
    torch.testing.assert_close(extract_features(detector), extract_features(model), **TOLERANCE)
    assert detector.backbone.output_shape() == model.backbone.output_shape()
    assert not detector.has_hooks()


def test_proposal_limits_are_settings_under_detectron2_names(detector, model):
    for item in detector, model:
        item.proposal_generator.post_nms_topk[False] = 7
        item.proposal_generator.pre_nms_topk = {True: 2000, False: 5}
    assert detector.max_proposals == detector.proposal_generator.post_nms_topk[False] == 7
    assert not detector.has_hooks()
    assert_same_outputs(detector(make_batch()), model(make_batch()))


def test_inference_takes_detected_instances_and_skips_postprocessing(detector, model):
    boxes = model.inference(make_batch(), do_postprocess=False)
    actual, expected = (item.inference(make_batch(), boxes, do_postprocess=False) for item in (detector, model))
    torch.testing.assert_close(actual[0].pred_masks, expected[0].pred_masks, **TOLERANCE)


def test_one_stage_head_gives_predictions_of_model():
    detector = fpn_trt.accelerate(model := build_detector("retinanet"))
    levels = list(model.backbone(torch.randn(1, 3, 128, 128)).values())
    torch.testing.assert_close(detector.head(levels), model.head(levels))


@pytest.mark.parametrize("use_dicts", [True, False])
def test_hook_on_member_is_called(detector, use_dicts):
    shapes = []
    detector.roi_heads.box_head.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    detector.transform.min_size = 72
    detector(make_batch() if use_dicts else make_bgr_arrays(2))
    assert shapes == [(20, 64)]


def test_removed_hook_restores_compiled_pipeline(detector):
    detector.backbone.register_forward_hook(lambda *_: None).remove()
    assert not copy.deepcopy(detector).has_hooks()


MODIFICATIONS = {
    "weight": lambda model: model.roi_heads.box_predictor.cls_score.bias[0].add_(1),
    "attribute": lambda model: setattr(model.proposal_generator.anchor_generator, "offset", 0.5),
    "coder": lambda model: setattr(model.roi_heads.box_predictor.box2box_transform, "weights", (5, 5, 5, 5)),
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modified_member_changes_results(detector, model, name):
    for item in detector, model:
        MODIFICATIONS[name](item)
    assert_same_outputs(detector(make_batch()), model(make_batch()))
    torch.testing.assert_close(detector.state_dict(), model.state_dict())


@pytest.mark.parametrize("save", [fpn_trt.export, lambda detector, _: pickle.dumps(detector)], ids=["export", "pickle"])
def test_detector_with_hooked_member_cannot_be_saved(detector, save, tmp_path):
    detector.roi_heads.box_head.register_forward_hook(lambda *_: None)
    with pytest.raises(fpn_trt.ModelError, match="hook"):
        save(detector, tmp_path / "a.fpn")


def test_members_follow_load_state_dict(detector, model):
    detector.roi_heads.box_head  # noqa: B018 (Creates the members before the weights change.)
    MODIFICATIONS["weight"](model)
    detector.load_state_dict(model.state_dict())
    torch.testing.assert_close(extract_features(detector), extract_features(model), **TOLERANCE)
    assert not detector.has_hooks()
