"""Updates of weights and code through the submodules of a hybrid detector."""

import copy
import pickle

import pytest
import torch
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import MultiScaleRoIAlign

import fpn_trt
from fpn_trt.models import tiny
from tests.support.assertions import assert_same_detections
from tests.support.devices import KERNEL_DEVICE
from tests.support.images import make_images

LABEL_ORDER = [0, 2, 3, 1]


def ignore_output(*_):
    """A forward hook. It makes `accelerate` return a hybrid detector."""


def build_hooked_model(*, permute_labels=False):
    model = tiny.detector()
    model.rpn._post_nms_top_n["testing"] = 10  # The interpreter's time grows with the number of proposals.
    model.rpn.register_forward_hook(ignore_output)
    if permute_labels:
        for tensor in model.roi_heads.box_predictor.cls_score.parameters():
            tensor.copy_(tensor[LABEL_ORDER])
    return model


def load_heads(detector, model):
    detector.roi_heads.load_state_dict(model.roi_heads.state_dict())


def assign_predictor(detector, model):
    detector.roi_heads.box_predictor.load_state_dict(model.roi_heads.box_predictor.state_dict(), assign=True)


@pytest.mark.slow
@pytest.mark.usefixtures("use_kernels")
@pytest.mark.parametrize(
    ("update", "in_inference_mode"), [(load_heads, False), (load_heads, True), (assign_predictor, False)]
)
def test_compiled_roi_heads_use_weights_loaded_into_submodule(update, in_inference_mode):
    updated, images = build_hooked_model(permute_labels=True).to(KERNEL_DEVICE), make_images(1, KERNEL_DEVICE)
    detector = fpn_trt.accelerate(build_hooked_model().to(KERNEL_DEVICE), precision="fp32")
    with torch.inference_mode(in_inference_mode), torch.no_grad():
        detector = copy.deepcopy(detector)  # In inference mode, the copy's tensors have no version counter.
        assert "roi_heads.forward" in detector.get_runtime().stages
        update(detector, updated)
        assert_same_detections(detector(images), updated(images))


@pytest.mark.slow
@pytest.mark.usefixtures("use_kernels")
def test_compiled_roi_heads_are_reused_while_weights_are_unchanged():
    detector = fpn_trt.accelerate(build_hooked_model().to(KERNEL_DEVICE), precision="fp32")
    runtime = detector.get_runtime()
    detector.score_thresh = 0.5
    assert detector.get_runtime() is runtime
    assert not runtime.stages["roi_heads.forward"].is_bypassed()


class ShiftingCoder(BoxCoder):
    def decode(self, deltas, boxes):
        return super().decode(deltas, boxes) + 5


class ScalingPooler(MultiScaleRoIAlign):
    def forward(self, *arguments):
        return 0.5 * super().forward(*arguments)


CUSTOMIZATIONS = {
    "coder": lambda heads: setattr(heads, "box_coder", ShiftingCoder(heads.box_coder.weights)),
    "pooler": lambda heads: setattr(heads.box_roi_pool, "__class__", ScalingPooler),
    "method of the heads": lambda heads: setattr(heads, "has_mask", lambda: False),
    "method of a layer": lambda heads: setattr(heads.box_head.fc7, "forward", torch.tanh),
}


@pytest.mark.slow
@pytest.mark.usefixtures("use_kernels")
@pytest.mark.parametrize("name", CUSTOMIZATIONS)
def test_compiled_roi_heads_are_bypassed_after_customization(name):
    model, images = build_hooked_model().to(KERNEL_DEVICE), make_images(1, KERNEL_DEVICE)
    detector = fpn_trt.accelerate(model, precision="fp32")
    for item in detector, model:
        CUSTOMIZATIONS[name](item.roi_heads)
    assert detector.get_runtime().stages["roi_heads.forward"].is_bypassed()
    with torch.no_grad():
        assert_same_detections(detector(images), model(images), score=0.2)


@pytest.fixture
def updated_detector():
    detector = fpn_trt.accelerate(build_hooked_model())
    load_heads(detector, build_hooked_model(permute_labels=True))
    return detector


def test_state_dict_has_weights_loaded_into_submodule(updated_detector):
    torch.testing.assert_close(updated_detector.state_dict(), build_hooked_model(permute_labels=True).state_dict())


def test_pickle_keeps_weights_loaded_into_submodule(updated_detector):
    restored = pickle.loads(pickle.dumps(updated_detector))
    torch.testing.assert_close(restored.state_dict(), build_hooked_model(permute_labels=True).state_dict())


def test_load_state_dict_restores_original_weights_after_submodule_update(updated_detector):
    original, images = build_hooked_model(), make_images(1)
    updated_detector.load_state_dict(original.state_dict())
    assert_same_detections(updated_detector(images), original(images))


def test_partial_load_state_dict_keeps_weights_loaded_into_submodule(updated_detector):
    expected = build_hooked_model(permute_labels=True).state_dict()
    expected["rpn.head.cls_logits.bias"] += 1
    updated_detector.load_state_dict({"rpn.head.cls_logits.bias": expected["rpn.head.cls_logits.bias"]}, strict=False)
    torch.testing.assert_close(updated_detector.state_dict(), expected)
