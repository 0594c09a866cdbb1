"""`InferenceModule`: training around frozen weights, `load_state_dict`, and checkpoints of parent modules."""

import copy

import pytest
import torch
from torch import nn

import fpn_trt
from fpn_trt.executors.tensorrt import builder
from fpn_trt.graph import network
from fpn_trt.models import tiny
from fpn_trt.modules.base import InferenceModule
from tests.support.assertions import assert_matches_reference
from tests.support.images import make_images


def test_heads_train_on_compiled_backbone(target):
    (image, annotations), losses = tiny.scene(0), []
    batch = [image.to(target.device)], [{key: value.to(target.device) for key, value in annotations.items()}]
    for is_swapped in False, True:
        model = tiny.detector().to(target.device).train()
        model.backbone = target.compile_backbone(model) if is_swapped else model.backbone.eval()
        with torch.enable_grad():
            torch.manual_seed(0)
            losses.append((model.train() if is_swapped else model)(*batch))
            sum(losses[-1].values()).backward()
        assert model.roi_heads.box_predictor.cls_score.weight.grad.abs().sum() > 0
    torch.testing.assert_close(*losses, atol=2e-2, rtol=0.1 if target.device.type == "cuda" else 1e-3)
    assert not list(model.backbone.parameters())


@pytest.mark.parametrize("module_type", ["detector", "backbone", "hybrid"])
def test_load_state_dict_needs_no_trace_and_adds_no_cache_entry(target, module_type, empty_cache, monkeypatch, caplog):
    model, trained = tiny.untrained().eval().to(target.device), tiny.detector().to(target.device)
    if module_type == "hybrid":
        model.rpn.register_forward_hook(lambda *_: None)
    if module_type == "backbone":
        model.backbone = target.compile_backbone(model, max_batch=1)
    else:
        model = target.accelerate(model, max_batch=1)
        model.detections_per_img = trained.roi_heads.detections_per_img = 3
    monkeypatch.setattr(network, "trace_module", None)
    if target.backend == "tensorrt":  # The first new weights get a plan that can be refitted, which later ones share.
        caplog.set_level("INFO", "fpn_trt")
        model.load_state_dict(
            {key: value * 1.01 if value.ndim == 4 else value for key, value in model.state_dict().items()}
        )
        model(make_images(1, target.device))
        if "does not have arch kind" not in caplog.text:  # TensorRT for RTX builds no such plan for an H100.
            monkeypatch.setattr(builder, "build_plan", None)
    entries = list_entries_except_kernels(empty_cache)
    model.load_state_dict(trained.state_dict())
    assert_matches_reference(model, trained, make_images(1, target.device))
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), check_device=False)
    assert list_entries_except_kernels(empty_cache) == entries


def list_entries_except_kernels(cache_directory):
    """Kernels, which hold no weights, compile in the background."""
    return {path for path in cache_directory.glob("*.entry") if not path.name.startswith("kernel-")}


BIAS_KEY = "roi_heads.box_head.fc6.bias"


@pytest.mark.parametrize(
    ("changes", "error_class", "message"),
    [
        ({BIAS_KEY: torch.zeros(3)}, RuntimeError, "size mismatch"),
        ({BIAS_KEY: torch.full((96,), torch.nan)}, fpn_trt.ModelError, f"{BIAS_KEY} holds NaN"),
        ({"other": torch.zeros(1)}, RuntimeError, r"Unexpected key.*other"),
    ],
)
def test_load_state_dict_changes_nothing_when_it_fails(changes, error_class, message):
    state, detector = tiny.detector().state_dict(), fpn_trt.accelerate(tiny.detector())
    with pytest.raises(error_class, match=message):
        detector.load_state_dict(state | changes)
    torch.testing.assert_close(detector.state_dict(), state)


@pytest.mark.slow
def test_int8_detector_accepts_only_its_calibrated_weights(dataset):
    state = tiny.detector().state_dict()
    detector = fpn_trt.accelerate(tiny.detector(), precision="int8", calibration=dataset[0])
    detector.load_state_dict(state)
    with pytest.raises(fpn_trt.ModelError, match="new calibration"):
        detector.load_state_dict(state | {BIAS_KEY: state[BIAS_KEY] + 1})


@pytest.mark.parametrize("origin", ["model", "bundle"])
def test_parent_module_reloads_its_state_dict(bundle, tmp_path, origin):
    def build_parent():
        detector = fpn_trt.accelerate(tiny.detector()) if origin == "model" else fpn_trt.load(bundle, device="cpu")
        return nn.ModuleDict({"detector": detector, "linear": nn.Linear(2, 2)}).train()

    saved, restored = build_parent(), build_parent()
    torch.save(saved.state_dict(), tmp_path / "a.pth")
    restored.load_state_dict(torch.load(tmp_path / "a.pth"))
    assert torch.equal(restored["linear"].weight, saved["linear"].weight)
    assert_matches_reference(restored["detector"], tiny.detector(), make_images(1))


def test_bundle_detector_refuses_other_weights(bundle):
    with pytest.raises(fpn_trt.ModelError, match="not that bundle's"):
        fpn_trt.load(bundle, device="cpu").load_state_dict(tiny.detector().state_dict())


@pytest.fixture(params=["compiled", "hybrid"])
def detector(request):
    model = tiny.detector()
    if request.param == "hybrid":
        model.rpn.register_forward_hook(lambda *_: None)
    return fpn_trt.accelerate(model)


@pytest.fixture
def retrained_model():
    model = tiny.detector()
    model.backbone.body.conv1.weight.mul_(0.8)
    return model


@pytest.mark.parametrize("is_copy", [False, True])
def test_detector_backbone_refuses_new_weights(detector, retrained_model, is_copy):
    detector = copy.deepcopy(detector) if is_copy else detector
    with pytest.raises(fpn_trt.ModelError, match=r"detector\.load_state_dict"):
        detector.backbone.load_state_dict(retrained_model.backbone.state_dict())
    torch.testing.assert_close(detector.backbone.state_dict(), tiny.detector().backbone.state_dict())


def test_detector_loads_backbone_weights_under_prefix(detector, retrained_model):
    state, images = retrained_model.backbone.state_dict(), make_images(1)
    detector.load_state_dict({f"backbone.{key}": value for key, value in state.items()}, strict=False)
    torch.testing.assert_close(detector(images), retrained_model(images), atol=1e-2, rtol=1e-3)
    torch.testing.assert_close(detector.backbone.state_dict(), state)


def test_copy_of_detector_backbone_accepts_new_weights(detector, retrained_model):
    backbone, state = copy.deepcopy(detector.backbone), retrained_model.backbone.state_dict()
    backbone.load_state_dict(state)
    torch.testing.assert_close(backbone.state_dict(), state)


@pytest.mark.parametrize("base_class", [InferenceModule, fpn_trt.Detector])
def test_subclass_without_abstract_methods_cannot_be_instantiated(base_class):
    with pytest.raises(TypeError, match="abstract"):
        type("Incomplete", (base_class,), {})()


@pytest.mark.parametrize("key", ["roi_heads.box_predictor.cls_score.weight", "backbone.body.bn1.running_var"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_import_names_non_finite_weight(key, value, tmp_path):
    model = tiny.detector()
    model.state_dict()[key].view(-1)[1] = value
    for function in fpn_trt.accelerate, fpn_trt.compile_backbone, lambda m: fpn_trt.export(m, tmp_path / "a.fpn"):
        with pytest.raises(fpn_trt.ModelError, match=key):
            function(model)
