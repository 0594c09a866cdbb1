"""Each family against MMDetection's own results: eager, through the kernels, and as a standalone file."""

import copy
import pickle

import pytest
import torch

import fpn_trt
from fpn_trt.executors.native.program import Program
from fpn_trt.executors.native.steps import TorchOperator
from fpn_trt.frameworks.mmdetection.conventions import as_detections, get_preprocessing
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.measure.reference import build_standalone_reference
from fpn_trt.measure.targets import open_target
from fpn_trt.modules import base
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.runtime.pipeline import lower_networks
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.options import Options
from tests.support.assertions import assert_same_detections
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO, NATIVE_PLATFORM
from tests.support.mmdetection import (
    ZOO_CONFIGS,
    assert_same_fields,
    assert_same_samples,
    build_detector,
    build_from_config,
    inference_detector,
    make_batch,
    make_bgr_arrays,
    make_config,
    to_rgb_tensor,
)
from tests.support.models import get_definition

pytestmark = pytest.mark.slow
FAMILIES = ["faster", "mask", "cascade", "cascade mask", "retinanet", "fcos", "atss", "gfl", "rtmdet"]


def accelerate_whole(model):
    detector = fpn_trt.accelerate(model, precision="fp32")
    assert isinstance(detector, CompiledDetector)
    return detector


def threshold_masks(detections):
    return detections | ({"masks": detections["masks"] >= 0.5} if "masks" in detections else {})


def assert_array_call_matches_model(detector, model):
    (array,) = make_bgr_arrays(1)
    (actual,) = detector([array], bgr=True)
    assert_same_fields(threshold_masks(actual), as_detections(inference_detector(model, array)))


@pytest.fixture(scope="module", params=ZOO_CONFIGS)
def model_and_detector(request):
    model = build_detector(request.param)
    return model, accelerate_whole(model)


def test_inference_detector_matches_model(model_and_detector):
    model, detector = model_and_detector
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (detector, model)))


def test_test_step_matches_model_on_padded_batch(model_and_detector):
    model, detector = model_and_detector
    assert_same_samples(detector.test_step(make_batch(model)), model.test_step(make_batch(model)))


def test_array_call_matches_model(model_and_detector):
    assert_array_call_matches_model(*model_and_detector[::-1])


def assert_standalone_file_matches_model(model, detector, tmp_path):
    size = (120, 128) if detector.preprocessing.square_size else (70, 100)
    target = open_target(fpn_trt.export(detector, tmp_path / "a.onnx", heads=True, shapes=[size], max_batch=1))
    images = [to_rgb_tensor(array).to(target.device) for array in make_bgr_arrays(1, size)]
    (actual,), (expected,) = target(images), build_standalone_reference(model, target)(images)
    expected["boxes"] = expected["boxes"].minimum(expected["boxes"].new_tensor(size[::-1] * 2))  # As the client does.
    assert_same_fields(threshold_masks(actual), expected)


def test_standalone_file_matches_model(model_and_detector, tmp_path):
    assert_standalone_file_matches_model(*model_and_detector, tmp_path)


def test_standalone_file_matches_rtmdet_with_default_nms_pre(tmp_path):
    config = make_config("rtmdet")
    config.model.bbox_head.num_classes = 160  # The first level then has more scores than `nms_pre`.
    config.model.test_cfg.update(nms_pre=30000, max_per_img=30)
    model = build_from_config(config)
    assert_standalone_file_matches_model(model, accelerate_whole(model), tmp_path)


@pytest.mark.parametrize("name", [name for name in ZOO_CONFIGS if name not in ("faster", "cascade")])
def test_kernels_match_model(name, monkeypatch):
    monkeypatch.setattr(base, "resolve_platform", lambda *_: Platform(KERNEL_DEVICE, "native", KERNEL_DEVICE_INFO))
    model = build_detector(name).to(KERNEL_DEVICE)
    if hasattr(model, "rpn_head"):  # The interpreter takes about a second for each RoI.
        model.rpn_head.test_cfg.max_per_img, model.roi_head.test_cfg.max_per_img = 3, 3
    detector = accelerate_whole(model)
    for _ in range(3 if KERNEL_DEVICE.type == "cuda" else 1):  # The second call captures a CUDA graph.
        assert_array_call_matches_model(detector, model)


@pytest.mark.parametrize("name", ["cascade", "retinanet", "fcos", "atss", "gfl"])
def test_program_uses_kernels_for_all_image_and_box_head_layers(name):
    for lowered in lower_networks(get_definition(build_detector(name)), Options(), NATIVE_PLATFORM).values():
        steps = Program(lowered.graph, torch.device("cpu"), DeviceInfo(90, 132)).steps
        assert {step.op_type for step in steps if isinstance(step, TorchOperator)} <= {"Relu"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_fp16_test_step_replays_one_cuda_graph(name):
    detector = fpn_trt.accelerate(model := build_detector(name).cuda(), backend="native")
    first, *replayed = ([*map(as_detections, detector.test_step(make_batch(model)))] for _ in range(3))
    assert_same_detections(first, [*map(as_detections, model.test_step(make_batch(model)))], 0.7, 0.0)
    torch.testing.assert_close(replayed, [first] * 2, rtol=0, atol=0)
    assert len(detector.get_runtime().runner._graphs) == 1


def test_load_state_dict_updates_level_scales():
    detector = accelerate_whole(model := build_detector("atss"))
    for layer in model.bbox_head.scales:
        layer.scale *= 0.5
    detector.load_state_dict(model.state_dict())
    assert_array_call_matches_model(detector, model)


def test_deltas_are_clamped_below():
    model = build_detector("retinanet")
    model.bbox_head.retina_reg.bias.view(-1, 4)[:, 2] -= 5
    assert_array_call_matches_model(accelerate_whole(model), model)


def test_mask_threshold_of_config_applies_to_arrays():
    model, (array,) = build_detector("mask"), make_bgr_arrays(1)
    model.roi_head.test_cfg.mask_thr_binary = 0.7
    assert_same_fields(accelerate_whole(model)([array], bgr=True)[0], as_detections(inference_detector(model, array)))


@pytest.mark.parametrize(
    ("name", "setting", "value", "expected_shape"),
    [("retinanet", "min_size", 48, (48, 72)), ("retinanet", "fixed_size", (96, 64), (64, 96)),
     ("rtmdet", "max_size", 96, (128, 128))],
)  # fmt: skip
def test_size_setting_applies_to_inference_detector(name, setting, value, expected_shape):
    detector = accelerate_whole(build_detector(name))
    setattr(detector.transform, setting, value)
    assert inference_detector(detector, make_bgr_arrays(1)[0]).img_shape == expected_shape
    assert_array_call_matches_model(detector, detector)


def test_fractional_padding_color_is_rounded_as_in_opencv():
    model = build_detector("rtmdet")
    model.cfg.test_dataloader.dataset.pipeline[2].pad_val = {"img": (103.53, 116.5, 300.0)}
    padded_pixel = make_batch(model)["inputs"][0][:, -1, -1]
    assert get_preprocessing(model).square_color == pytest.approx((padded_pixel / 255).tolist())


def test_grayscale_model_matches_model():
    model, gray = build_detector("retinanet"), make_bgr_arrays(1)[0][..., 0].copy()
    stem = model.backbone.conv1
    stem.in_channels, stem.weight.data = 1, stem.weight.sum(1, keepdim=True)
    model.data_preprocessor = type(model.data_preprocessor)(mean=[116], std=[57], pad_size_divisor=32)
    model.cfg.test_dataloader.dataset.pipeline[0].color_type = "grayscale"
    detector, expected = accelerate_whole(model), inference_detector(model, gray)
    assert_same_samples([inference_detector(detector, gray)], [expected])
    assert_same_fields(detector([gray])[0], as_detections(expected))


def test_compile_backbone_replaces_backbone_and_neck():
    model, swapped = build_detector("faster"), build_detector("faster")
    swapped.backbone, swapped.neck = fpn_trt.compile_backbone(swapped, precision="fp32"), None
    assert_same_samples(swapped.test_step(make_batch(model)), model.test_step(make_batch(model)))


@pytest.fixture(scope="module")
def detector():
    return accelerate_whole(build_detector("faster"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda detector: pickle.loads(pickle.dumps(detector))])
def test_copy_works_with_inference_detector(detector, clone):
    assert_same_samples(*(inference_detector(item, make_bgr_arrays(1)) for item in (clone(detector), detector)))


@pytest.mark.parametrize(
    ("metainfo", "message"),
    [({"img_shape": (9, 9)}, r"img_shape=\(9, 9\)"), ({"scale_factor": None}, "has no scale_factor")],
)
def test_test_step_rejects_inconsistent_data_sample(detector, metainfo, message):
    batch = make_batch(detector)
    batch["data_samples"][1].set_metainfo(metainfo)
    with pytest.raises(fpn_trt.InputError, match=message):
        detector.test_step(batch)


def test_call_with_mode_names_test_step(detector):
    with pytest.raises(fpn_trt.InputError, match="test_step"):
        detector(**detector.data_preprocessor(make_batch(detector)), mode="predict")
