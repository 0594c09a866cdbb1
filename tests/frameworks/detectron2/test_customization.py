"""Detectron2 models that are unsupported or that contain custom code."""

import pytest

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")

from detectron2.modeling import Backbone, StandardROIHeads, build_model
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead, fast_rcnn

import fpn_trt
from fpn_trt.modules.detector import CompiledDetector
from tests.support.detectron2 import (
    MASK_CONFIG,
    assert_same_outputs,
    build_detector,
    build_pointrend,
    make_batch,
    make_config,
)

pytestmark = pytest.mark.slow

ROTATED_OVERRIDES = {
    "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
    "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
    "MODEL.RPN.BBOX_REG_WEIGHTS": (1, 1, 1, 1, 1),
}
# The config, its overrides and the expected error message.
UNSUPPORTED_MODELS = {
    "c4": ("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml", {}, "as C4 and DC5 models do"),
    "dc5": ("COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml", {}, "as C4 and DC5 models do"),
    "rotated": (MASK_CONFIG, ROTATED_OVERRIDES, "rotated boxes"),
    "fast": ("COCO-Detection/fast_rcnn_R_50_FPN_1x.yaml", {}, "no RPN"),
    "semantic": ("Misc/semantic_R_50_FPN_1x.yaml", {}, "is a SemanticSegmentor"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_MODELS)
def test_accelerate_and_export_reject_unsupported_model(name, tmp_path):
    zoo_name, overrides, message = UNSUPPORTED_MODELS[name]
    model = build_model(make_config(zoo_name, overrides))
    with pytest.raises(fpn_trt.ModelError, match=message):
        fpn_trt.accelerate(model)
    with pytest.raises(fpn_trt.ModelError, match=message):
        fpn_trt.export(model, tmp_path / "a.fpn")


@pytest.mark.parametrize("name", UNSUPPORTED_MODELS)
def test_compile_backbone_accepts_model_with_unsupported_heads(name):
    model = build_model(make_config(*UNSUPPORTED_MODELS[name][:2]))
    assert isinstance(fpn_trt.compile_backbone(model, precision="fp32"), Backbone)


class TopThreeROIHeads(StandardROIHeads):
    def _forward_box(self, features, proposals):
        return [instances[:3] for instances in super()._forward_box(features, proposals)]


class CustomSamplingROIHeads(StandardROIHeads):
    def label_and_sample_proposals(self, proposals, targets):
        return proposals


class NegatedMaskHead(MaskRCNNConvUpsampleHead):
    def layers(self, x):
        return -super().layers(x)


def simulate_source_edit(monkeypatch, edit):
    """Apply `edit` to each image's instances, from a function with Detectron2's module name and file name."""
    original = fast_rcnn.fast_rcnn_inference_single_image

    def fast_rcnn_inference_single_image(*arguments):
        instances, indices = original(*arguments)
        edit(instances)
        return instances, indices

    code = fast_rcnn_inference_single_image.__code__
    fast_rcnn_inference_single_image.__code__ = code.replace(co_filename=fast_rcnn.__file__)
    fast_rcnn_inference_single_image.__module__ = fast_rcnn.__name__
    monkeypatch.setattr(fast_rcnn, original.__name__, fast_rcnn_inference_single_image)


# Each key is the reason that the warning and the error must state.
CUSTOMIZATIONS = {
    "roi_heads runs its own _forward_box": lambda model, _: setattr(model.roi_heads, "__class__", TopThreeROIHeads),
    "box_head is hooked": lambda model, _: model.roi_heads.box_head.register_forward_hook(
        lambda _, __, output: output * 1.02
    ),
    "box_predictor runs its own batched_nms": lambda _, patch: patch.setattr(
        fast_rcnn, "batched_nms", lambda _, scores, *__: scores.argsort(descending=True)
    ),
    "gives other scores": lambda _, patch: simulate_source_edit(patch, lambda instances: instances.scores.sqrt_()),
    "also returns ranks": lambda _, patch: simulate_source_edit(
        patch, lambda instances: instances.set("ranks", instances.scores)
    ),
}


@pytest.mark.parametrize("reason", CUSTOMIZATIONS)
def test_accelerate_keeps_custom_code_of_customized_model(reason, monkeypatch, caplog):
    CUSTOMIZATIONS[reason](model := build_detector("mask"), monkeypatch)
    accelerated = fpn_trt.accelerate(model)
    assert reason in caplog.text
    assert isinstance(accelerated, fpn_trt.Detector)
    assert isinstance(accelerated.backbone, fpn_trt.CompiledBackbone)
    assert not isinstance(model.backbone, fpn_trt.CompiledBackbone)
    assert_same_outputs(accelerated(make_batch()), model(make_batch()))


@pytest.mark.parametrize("reason", CUSTOMIZATIONS)
def test_export_rejects_customized_model(reason, monkeypatch, tmp_path):
    CUSTOMIZATIONS[reason](model := build_detector("mask"), monkeypatch)
    with pytest.raises(fpn_trt.ModelError, match=reason):
        fpn_trt.export(model, tmp_path / "a.fpn")


def test_parity_check_keeps_edited_stage_in_pytorch_beside_custom_head(monkeypatch, caplog):
    simulate_source_edit(monkeypatch, lambda instances: instances.scores.sqrt_())
    detector = fpn_trt.accelerate(model := build_pointrend())
    assert "roi_heads._forward_box gives other scores" in caplog.text
    assert_same_outputs(detector(make_batch()), model(make_batch()))


def test_parity_check_accepts_saturated_scores():
    model = build_detector("retinanet")
    model.head.cls_score.weight *= 40
    assert isinstance(fpn_trt.accelerate(model), CompiledDetector)


def test_accelerate_compiles_subclasses_that_override_only_training_or_layers():
    model = build_detector("mask")
    model.roi_heads.__class__, model.roi_heads.mask_head.__class__ = CustomSamplingROIHeads, NegatedMaskHead
    detector = fpn_trt.accelerate(model)
    assert isinstance(detector, CompiledDetector)
    assert_same_outputs(detector(make_batch()), model(make_batch()))
