"""What a spec cannot express stays in PyTorch, is named, and is refused by `export`."""

import copy
import pickle
from operator import attrgetter

import pytest
import torch
from torch.utils._pytree import tree_map

import fpn_trt
from fpn_trt.frameworks.import_model import import_checked_detector
from fpn_trt.frameworks.mmdetection.conventions import as_detections
from tests.support.devices import KERNEL_DEVICE
from tests.support.mmdetection import (
    assert_same_fields,
    assert_same_samples,
    build_detector,
    inference_detector,
    make_batch,
    make_bgr_arrays,
)

pytestmark = pytest.mark.slow
MASK_SCORING = "ms_rcnn/ms-rcnn_r50-caffe_fpn_1x_coco.py"


def edit_pipeline(model, index, **values):
    model.cfg.test_dataloader.dataset.pipeline[index].update(values)


CUSTOMIZATIONS = {
    "roi_head.test_cfg has nms.type='soft_nms'": ("faster", lambda m: m.roi_head.test_cfg.nms.update(type="soft_nms")),
    "bbox_head.test_cfg has nms.class_agnostic": ("gfl", lambda m: m.bbox_head.test_cfg.nms.update(class_agnostic=1)),
    "bbox_head.test_cfg has min_bbox_size=4": ("atss", lambda m: m.bbox_head.test_cfg.update(min_bbox_size=4)),
    "rpn_head.test_cfg has no limit in nms_pre": ("faster", lambda m: m.rpn_head.test_cfg.update(nms_pre=-1)),
    "roi_head.test_cfg has mask_thr_binary=-1": ("mask", lambda m: m.roi_head.test_cfg.update(mask_thr_binary=-1)),
    "bbox_coder has add_ctr_clamp": ("retinanet", lambda m: vars(m.bbox_head.bbox_coder).update(add_ctr_clamp=True)),
    "class-specific deltas": ("cascade", lambda m: vars(m.roi_head.bbox_head[0]).update(reg_class_agnostic=False)),
    "differs between stages": ("cascade", lambda m: vars(m.roi_head.bbox_roi_extractor[1]).update(finest_scale=9)),
    "data_preprocessor has pad_value=1": ("faster", lambda m: vars(m.data_preprocessor).update(pad_value=1)),
    "test_pipeline has the step .*'bicubic'": ("faster", lambda m: edit_pipeline(m, 1, interpolation="bicubic")),
    "test_pipeline has the step .*'Pad'": ("rtmdet", lambda m: edit_pipeline(m, 2, size=(128, 160))),
    "the model runs its own test_step": ("faster", lambda m: vars(m).update(test_step=m.val_step)),
    "runs its own cast_data": ("faster", lambda m: vars(m.data_preprocessor).update(cast_data=copy.copy)),
    "rpn_head.rpn_conv is hooked": ("faster", lambda m: m.rpn_head.rpn_conv.register_forward_hook(lambda *_: None)),
}


@pytest.mark.parametrize("message", CUSTOMIZATIONS)
def test_export_names_what_spec_cannot_express(message, tmp_path):
    name, customize = CUSTOMIZATIONS[message]
    customize(model := build_detector(name))
    with pytest.raises(fpn_trt.ModelError, match=message):
        fpn_trt.export(model, tmp_path / "a.fpn")


def test_parity_check_finds_edited_source(monkeypatch):
    from mmdet.models.task_modules import DeltaXYWHBBoxCoder

    model = build_detector("retinanet")
    monkeypatch.setattr(DeltaXYWHBBoxCoder.decode, "__defaults__", (None, 0.9))
    assert "than an unchanged MMDetection" in import_checked_detector(model, "export").custom_modules[""]


def test_head_with_own_forward_is_traced_whole():
    model, (array,) = build_detector("fcos"), make_bgr_arrays(1)

    class WiderHead(type(model.bbox_head)):
        def forward_single(self, *arguments):
            logits, distances, centerness = super().forward_single(*arguments)
            return logits, distances + 3, centerness

    model.bbox_head.__class__ = WiderHead
    detector = fpn_trt.accelerate(model, precision="fp32")
    assert detector.spec.anchors.coding.kind == "signed distances"
    assert_same_fields(detector([array], bgr=True)[0], as_detections(inference_detector(model, array)))


def test_custom_predict_gets_backbone_without_neck():
    model = build_detector("retinanet")

    class GatedDetector(type(model)):
        def predict(self, images, samples, rescale=True):
            (sample,) = super().predict(images, samples, rescale)
            sample.pred_instances.scores *= self.backbone(images)[-1].mean().sigmoid()
            return [sample]

    model.__class__ = GatedDetector
    detector = fpn_trt.accelerate(model, precision="fp32")
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, model)))


def test_custom_test_step_runs_on_compiled_backbone():
    model = build_detector("retinanet")

    class FilteringDetector(type(model)):
        def test_step(self, data):
            (sample,) = super().test_step(data)
            sample.pred_instances = sample.pred_instances[:3]
            return [sample]

    model.__class__ = FilteringDetector
    detector = fpn_trt.accelerate(model, precision="fp32")
    assert isinstance(detector.backbone, fpn_trt.CompiledBackbone)
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, model)))


def test_byte_masks_become_probabilities_for_arrays():
    model, (array,) = build_detector("mask"), make_bgr_arrays(1)
    model.roi_head.test_cfg.mask_thr_binary = -1
    (actual,) = fpn_trt.accelerate(model, precision="fp32")([array], bgr=True)
    expected = as_detections(inference_detector(model, array))["masks"] / 255
    torch.testing.assert_close(actual["masks"].cpu(), expected, rtol=0, atol=2 / 255)


def build_model_with_custom_nms(head, name="faster"):
    model = build_detector(name).to(KERNEL_DEVICE)
    getattr(model, head).test_cfg.nms.class_agnostic = True
    return model


@pytest.fixture
def agnostic_nms_model():
    return build_model_with_custom_nms("roi_head", "mask")


def test_custom_nms_keeps_only_its_stage_in_pytorch(agnostic_nms_model, use_kernels, caplog):
    detector = fpn_trt.accelerate(agnostic_nms_model, precision="fp32")
    assert "roi_head.test_cfg has nms.class_agnostic=True" in caplog.text
    assert list(detector.get_runtime().stages) == ["rpn_head.predict"]
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, agnostic_nms_model)))


@pytest.mark.parametrize("name", ["cascade", MASK_SCORING])
def test_builtin_box_stage_runs_on_kernels(name, use_kernels):
    model = build_detector(name).to(KERNEL_DEVICE)
    if name == "cascade":
        model.rpn_head.test_cfg.nms.class_agnostic = True
    detector = fpn_trt.accelerate(model, precision="fp32")
    assert "roi_head.predict_bbox" in detector.get_runtime().stages
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, model)))


@pytest.mark.parametrize(("first", "second"), [("rpn_head", "roi_head"), ("roi_head", "rpn_head")])
def test_compiled_stage_follows_later_change_of_nms(first, second, use_kernels):
    model = build_model_with_custom_nms(first)
    detector = fpn_trt.accelerate(model, precision="fp32")
    for item in detector, model:
        getattr(item, second).test_cfg.nms.update(class_agnostic=True, iou_threshold=0.3)
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, model)))


@pytest.mark.parametrize(("custom", "stage"), [("roi_head", "rpn_head.predict"), ("rpn_head", "roi_head.predict_bbox")])
def test_edited_stage_stays_in_pytorch_beside_custom_part(custom, stage, use_kernels, monkeypatch, caplog):
    from mmdet.models.task_modules import DeltaXYWHBBoxCoder

    model = build_model_with_custom_nms(custom)
    monkeypatch.setattr(DeltaXYWHBBoxCoder.decode, "__defaults__", (None, 1.0))
    detector = fpn_trt.accelerate(model, precision="fp32")
    assert f"{stage} gives other boxes than an unchanged MMDetection" in caplog.text
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, model)))


@pytest.mark.parametrize(("custom", "head"), [("roi_head", "rpn_head"), ("rpn_head", "roi_head.bbox_head")])
def test_compiled_stage_follows_later_change_of_coder(custom, head, use_kernels):
    from mmdet.models.task_modules import DeltaXYWHBBoxCoder

    model = build_model_with_custom_nms(custom)
    detector = fpn_trt.accelerate(model, precision="fp32")
    for item in detector.get_model(), model:
        item.get_submodule(head).bbox_coder = DeltaXYWHBBoxCoder(target_means=(0.3, 0.3, 0, 0))
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, model)))


@pytest.mark.parametrize(
    ("custom", "get_member", "method"),
    [
        ("roi_head", attrgetter("rpn_head.prior_generator"), "grid_priors"),
        ("rpn_head", attrgetter("roi_head.bbox_roi_extractor"), "forward"),
    ],
)
def test_compiled_stage_follows_later_override_in_member(custom, get_member, method, use_kernels):
    model = build_model_with_custom_nms(custom)
    detector = fpn_trt.accelerate(model, precision="fp32")
    member_class = type(get_member(model))

    def scale_result(self, *arguments, **options):
        return tree_map(lambda tensor: 0.9 * tensor, getattr(member_class, method)(self, *arguments, **options))

    for item in detector.get_model(), model:
        get_member(item).__class__ = type("ScaledMember", (member_class,), {method: scale_result})
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, model)))


def test_hybrid_fingerprint_changes_with_each_setting(agnostic_nms_model):
    detector = fpn_trt.accelerate(agnostic_nms_model, precision="fp32")
    fingerprints = [detector.get_fingerprint(), detector.get_fingerprint()]
    for owner, name, value in (detector, "nms_thresh", 0.1), (detector.transform, "min_size", 64):
        setattr(owner, name, value)
        fingerprints.append(detector.get_fingerprint())
    assert [fingerprints.index(fingerprint) for fingerprint in fingerprints] == [0, 0, 2, 3]


def test_hybrid_detector_applies_settings_to_arrays(agnostic_nms_model):
    detector, (array,) = fpn_trt.accelerate(agnostic_nms_model, precision="fp32"), make_bgr_arrays(1)
    detector.detections_per_img, detector.max_proposals, detector.transform.min_size = 4, 9, 64
    agnostic_nms_model.roi_head.test_cfg.max_per_img, agnostic_nms_model.rpn_head.test_cfg.max_per_img = 4, 9
    edit_pipeline(agnostic_nms_model, 1, scale=(120, 64))
    (actual,) = detector([array], bgr=True)
    expected = as_detections(inference_detector(agnostic_nms_model, array))
    assert_same_fields(actual | {"masks": actual["masks"] >= 0.5}, expected)


def test_min_size_keeps_max_size_of_custom_pipeline():
    edit_pipeline(model := build_detector("retinanet"), 1, interpolation="bicubic")
    detector = fpn_trt.accelerate(model, precision="fp32")
    detector.transform.min_size = 100
    assert inference_detector(detector, make_bgr_arrays(1)[0]).img_shape == (80, 120)


def test_pickled_hybrid_detector_matches_model(agnostic_nms_model):
    detector = pickle.loads(pickle.dumps(fpn_trt.accelerate(agnostic_nms_model, precision="fp32")))
    assert_same_samples(*(item.test_step(make_batch(item)) for item in (detector, agnostic_nms_model)))


def test_missing_operator_error_names_operator():
    from mmcv.ops import soft_nms

    with pytest.raises(fpn_trt.ModelError, match="softnms, which mmcv-lite lacks"):
        soft_nms(torch.rand(2, 4), torch.rand(2))
