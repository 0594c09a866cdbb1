"""Detectron2 models in which only the custom stages keep running in PyTorch."""

import copy
import pickle

import pytest
import torch

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")

from detectron2.modeling import GeneralizedRCNN, StandardROIHeads

import fpn_trt
from fpn_trt.schema.overrides import override_settings
from tests.support.detectron2 import (
    assert_same_outputs,
    assert_same_semantic_outputs,
    build_detector,
    build_pointrend,
    build_predictor,
    get_detections,
    make_batch,
    make_bgr_arrays,
    to_rgb_tensor,
)
from tests.support.devices import KERNEL_DEVICE

pytestmark = pytest.mark.slow
RPN, BOX = "proposal_generator.forward", "roi_heads._forward_box"
MASK, KEYPOINT = "roi_heads._forward_mask", "roi_heads._forward_keypoint"


class RankingROIHeads(StandardROIHeads):
    def _forward_box(self, features, proposals):
        self.objectness = proposals[0].objectness_logits
        instances = super()._forward_box(features, proposals)
        for item in instances:
            item.ranks = torch.arange(len(item), device=item.scores.device)
        return instances


class CountingRCNN(GeneralizedRCNN):
    def forward(self, batched_inputs):
        self.image_count = sum(item["image"].numpy().ndim == 3 for item in batched_inputs)
        return super().forward(batched_inputs)


def build_with_class(name, path, module_class):
    model = build_detector(name)
    model.get_submodule(path).__class__ = module_class
    return model


def build_with_hook(name, path):
    model = build_detector(name)
    model.get_submodule(path).register_forward_hook(lambda *_: None)
    return model


# Each model's builder, and the methods that are compiled on a GPU.
CUSTOM_MODELS = {
    "pointrend": (build_pointrend, ["inference"]),
    "box stage": (lambda: build_with_class("mask", "roi_heads", RankingROIHeads), [RPN, MASK, "inference"]),
    "rpn": (lambda: build_with_hook("keypoint", "proposal_generator"), [BOX, KEYPOINT, "inference"]),
    "model": (lambda: build_with_class("cascade", "", CountingRCNN), [RPN, BOX, MASK, "inference"]),
    "one-stage head": (lambda: build_with_hook("fcos", "head"), ["forward_inference"]),
}


@pytest.mark.usefixtures("use_kernels")
@pytest.mark.parametrize("name", CUSTOM_MODELS)
def test_builtin_stages_run_on_kernels_and_match_model(name):
    build_model, expected_stages = CUSTOM_MODELS[name]
    model, batch = build_model().to(KERNEL_DEVICE), make_batch()[: 2 if name == "box stage" else 1]
    detector = fpn_trt.accelerate(model, precision="fp32")
    assert list(detector.get_runtime().stages) == expected_stages
    assert_same_outputs(detector(batch), model(batch))


@pytest.mark.usefixtures("use_kernels")
def test_compiled_mask_stage_accepts_image_without_detections():
    model = build_with_class("mask", "roi_heads", RankingROIHeads).to(KERNEL_DEVICE)
    detector = fpn_trt.accelerate(model, precision="fp32")
    detector.score_thresh = 1.0
    assert detector(make_batch()[:1])[0]["instances"].pred_masks.shape == (0, 105, 151)
    model(make_batch()[:1])
    torch.testing.assert_close(detector.roi_heads.objectness, model.roi_heads.objectness, rtol=1e-3, atol=1e-3)


@pytest.fixture(scope="module")
def predictor():
    predictor = build_predictor("mask")
    predictor.model = build_pointrend()
    return predictor


@pytest.fixture(scope="module")
def accelerated(predictor):
    return fpn_trt.accelerate_predictor(predictor)


@pytest.fixture
def detector(accelerated):
    return copy.deepcopy(accelerated.model)


def test_pointrend_warning_names_only_mask_head(predictor, caplog):
    fpn_trt.accelerate(predictor)
    assert "CUDA graph: roi_heads.mask_head is a PointRendMaskHead, which is not a builtin class." in caplog.text


def test_pointrend_predictor_matches_original(predictor, accelerated):
    (image,) = make_bgr_arrays(1)
    assert_same_outputs([accelerated(image)], [predictor(image)])


def test_pointrend_matches_model_on_batch_of_different_sizes(predictor, accelerated):
    assert_same_outputs(accelerated.model(make_batch()), predictor.model(make_batch()))


def test_pointrend_streams_images_like_any_detector(predictor, accelerated):
    images = make_bgr_arrays(2)
    for actual, image in zip(accelerated.model.stream(images, bgr=True), images, strict=True):
        (expected,) = get_detections([predictor(image)])
        torch.testing.assert_close(actual["boxes"], expected["boxes"], rtol=1e-3, atol=5e-3)
        assert actual["masks"].dtype == torch.float32
        assert (actual["masks"] != expected["masks"]).sum() <= 2


def test_verify_passes_pointrend(predictor, accelerated):
    images = [*map(to_rgb_tensor, make_bgr_arrays(2))]
    assert fpn_trt.verify(accelerated.model, images, model=predictor).faults == []


def test_evaluate_scores_pointrend_like_its_model(predictor, accelerated, training_directory):
    paths = training_directory / "photos", training_directory / "truth.json"
    evaluation = fpn_trt.evaluate({"model": predictor, "accelerated": accelerated.model}, *paths)
    assert evaluation.labels["model"] == evaluation.labels["accelerated"]
    assert evaluation.scores[-1].difference == pytest.approx(0, abs=1e-3)


def test_settings_change_results_like_those_of_model(detector):
    model = build_pointrend()
    override_settings(detector, max_proposals=3, detections_per_img=4, nms_thresh=0.9)
    model.proposal_generator.post_nms_topk[False] = 3
    vars(model.roi_heads.box_predictor).update(test_topk_per_image=4, test_nms_thresh=0.9)
    assert detector.max_proposals == 3
    assert_same_outputs(detector(make_batch()), model(make_batch()))


def test_min_size_override_changes_resized_size(detector):
    override_settings(detector, min_size=40)
    assert detector.compute_level_maps(torch.rand(3, 100, 150))["p2"]["features"].shape[2:] == (16, 16)


@pytest.mark.parametrize(
    ("name", "value"), [("max_proposals", 0), ("score_thresh", "0.5"), ("proposal_generator", None), ("conf", 0.5)]
)
def test_invalid_assignment_is_refused(detector, name, value):
    with pytest.raises(fpn_trt.InputError, match=name):
        setattr(detector, name, value)


def test_copy_with_higher_limits_leaves_original_unchanged(detector):
    copied = detector.copy_heads()
    for limit in copied.list_limits():
        limit.assign(50)
    assert [len(item(make_batch())[0]["instances"]) > 6 for item in (copied, detector)] == [True, False]


def test_hook_added_to_compiled_stage_is_called(detector):
    shapes = []
    detector.roi_heads.box_head.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    detector(make_batch())
    assert shapes == [(20, 64)]


CUSTOMIZATIONS = {
    "flag": lambda model: setattr(model.roi_heads.box_predictor, "use_sigmoid_ce", True),
    "coder": lambda model: setattr(
        model.roi_heads.box_predictor.box2box_transform, "apply_deltas", lambda _, boxes: boxes
    ),
    "box layer": lambda model: setattr(model.roi_heads.box_head, "fc_relu1", torch.nn.Tanh()),
    "rpn layer": lambda model: setattr(model.proposal_generator.rpn_head.conv, "activation", torch.nn.Tanh()),
}


@pytest.mark.parametrize("name", CUSTOMIZATIONS)
@pytest.mark.parametrize("is_compiled", [True, False])
def test_customized_member_runs_its_own_code(detector, name, is_compiled):
    model = build_pointrend()
    if is_compiled:
        detector(make_batch())
    for item in detector, model:
        CUSTOMIZATIONS[name](item)
    assert_same_outputs(detector(make_batch()), model(make_batch()))


def test_changed_threshold_keeps_compiled_stages(detector):
    (stage,) = detector.get_runtime().stages.values()
    detector.score_thresh, detector.max_proposals = 0.3, 5
    assert not stage.is_bypassed()


@pytest.mark.usefixtures("use_kernels")
def test_member_of_builtin_model_runs_code_that_it_was_given():
    model, batch = build_detector("mask").to(KERNEL_DEVICE), make_batch()[:1]
    detector = fpn_trt.accelerate(model, precision="fp32")
    for item in detector, model:
        CUSTOMIZATIONS["coder"](item)
    assert list(detector.get_members().get_runtime().stages) == [RPN, MASK, "inference"]
    assert_same_outputs(detector(batch), model(batch))


@pytest.mark.parametrize("path", ["", "roi_heads.box_predictor"])
def test_loaded_weights_reach_compiled_stages(detector, path):
    model = build_pointrend()
    detector(make_batch())
    for tensor in model.roi_heads.box_predictor.cls_score.parameters():
        tensor.neg_()
    (detector.roi_heads.box_predictor if path else detector).load_state_dict(model.get_submodule(path).state_dict())
    assert_same_outputs(detector(make_batch()), model(make_batch()))


def test_pickle_matches_model(predictor, accelerated):
    assert_same_outputs(pickle.loads(pickle.dumps(accelerated.model))(make_batch()), predictor.model(make_batch()))


def test_pointrend_runs_its_backbone_in_int8(predictor):
    images = [*map(to_rgb_tensor, make_bgr_arrays(32))]
    detector = fpn_trt.accelerate(predictor, precision="int8", calibration=images, min_agreement=0)
    assert detector.get_runtime_info().precision == "int8"
    assert detector(images[:1])[0]["masks"].shape[1:] == (1, 100, 150)


def test_panoptic_model_with_custom_stage_keeps_semantic_output():
    detector = fpn_trt.accelerate(model := build_with_hook("panoptic", "roi_heads.mask_head"))
    assert_same_semantic_outputs(detector(make_batch()), model(make_batch()))


def test_hooked_backbone_stays_in_pytorch():
    detector = fpn_trt.accelerate(model := build_with_hook("faster", "backbone.bottom_up"))
    assert not isinstance(detector.backbone, fpn_trt.CompiledBackbone)
    assert_same_outputs(detector(make_batch()), model(make_batch()))


def test_custom_code_gets_predictor_input_and_keeps_its_fields_and_attributes():
    predictor = build_predictor("faster")
    predictor.model.__class__, predictor.model.roi_heads.__class__ = CountingRCNN, RankingROIHeads
    detector, (image,) = fpn_trt.accelerate(predictor), make_bgr_arrays(1)
    (actual,), expected = detector([image], bgr=True), predictor(image)["instances"]
    torch.testing.assert_close(actual["boxes"], expected.pred_boxes.tensor, rtol=1e-3, atol=5e-3)
    assert actual["ranks"].tolist() == expected.ranks.tolist()
    assert detector.image_count == 1
