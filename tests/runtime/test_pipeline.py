"""Compare the GPU pipeline with torchvision. Without a GPU, it runs under Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

import fpn_trt
from fpn_trt.executors.native.steps import Convolution, TorchOperator
from fpn_trt.graph.ir import FLOAT16, FLOAT32
from fpn_trt.measure.reference import build_reference
from fpn_trt.models import tiny
from fpn_trt.modules import base
from fpn_trt.runtime.pipeline import lower_networks
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.options import Options
from tests.support.assertions import assert_matches_reference, assert_same_detections
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO, NATIVE_PLATFORM
from tests.support.engines import ADA_PLATFORM
from tests.support.images import make_images
from tests.support.models import FAMILIES, build_detector, get_definition

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter also computes masked elements.
]
# The heads run on our kernels. On a CPU, the networks run on ONNX Runtime.
TRITON_HEADS_PLATFORM = Platform(KERNEL_DEVICE, "native", KERNEL_DEVICE_INFO)


@pytest.fixture
def use_platform(monkeypatch):
    """Return a function that sets the platform of every module that is opened afterwards."""
    return lambda platform: monkeypatch.setattr(base, "resolve_platform", lambda *_: platform)


@pytest.fixture
def triton_detector(use_platform):
    use_platform(TRITON_HEADS_PLATFORM)
    return fpn_trt.accelerate(reduce_workload(tiny.detector()), precision="fp32")


@pytest.fixture
def image():
    return make_images(1, KERNEL_DEVICE)[0]


def reduce_workload(model):
    """Lower the image size and the proposal count of `model`, since the interpreter is slow."""
    model.transform.min_size, model.transform.max_size = (96,), 128
    if hasattr(model, "rpn"):
        model.rpn._post_nms_top_n["testing"] = 12
    return model.to(KERNEL_DEVICE)


@pytest.mark.parametrize("family", FAMILIES)
def test_triton_heads_match_torchvision_in_fp32(family, use_platform):
    use_platform(TRITON_HEADS_PLATFORM)
    model, images = build_reference(build_detector(family), KERNEL_DEVICE), make_images(1, KERNEL_DEVICE, (150, 200))
    if hasattr(model, "rpn"):
        model.rpn._post_nms_top_n["testing"] = 40
    actual, expected = fpn_trt.accelerate(model, precision="fp32")(images), model(images)
    assert len(expected[0]["boxes"]) > 2
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["faster", "v2", "mask", "fcos"])
def test_native_executor_matches_torchvision_in_fp16(family, use_platform):
    use_platform(NATIVE_PLATFORM)
    detector = fpn_trt.accelerate(model := reduce_workload(build_detector(family)))
    assert not any(isinstance(step, TorchOperator) for step in detector.get_runtime().executor.program.steps)
    images = [*make_images(1, KERNEL_DEVICE, (90, 120)), *make_images(1, KERNEL_DEVICE, (64, 128), 3)]
    assert_matches_reference(detector, model, images, 0.9)


def test_native_executor_matches_onnx_runtime_in_int8(use_platform, tmp_path):
    path = fpn_trt.export(tiny.detector(), tmp_path / "a.fpn", precision="int8", calibration=make_images(70))
    reference, images = fpn_trt.load(path, device="cpu"), make_images(1, first=99)
    use_platform(NATIVE_PLATFORM)
    detector = fpn_trt.load(path, device=KERNEL_DEVICE)
    for module in reference, detector:
        module.transform.min_size, module.rpn._post_nms_top_n["testing"] = 128, 12
    layers = [
        layer
        for step in detector.get_runtime().executor.program.steps
        if isinstance(step, Convolution)
        for layer in filter(None, [*step.convs, step.downsample])
    ]
    assert len(layers) == 24
    assert {layer.weight.dtype for layer in layers} == {torch.int8}
    assert detector.get_runtime()._networks["boxes"].input.dtype == torch.int8
    assert_same_detections(detector(images), reference(images))


def test_triton_pipeline_rejects_only_call_with_nan_pixel(triton_detector, image, caplog):
    nan_image = image.clone()
    nan_image[1, 50:54, 60:64] = torch.nan
    with pytest.raises(fpn_trt.InputError, match="image 1 has a pixel that is NaN"):
        triton_detector([image, nan_image])
    assert len(triton_detector([image])[0]["boxes"])
    assert not caplog.text


def test_triton_pipeline_warns_when_floats_range_to_255(triton_detector, image, caplog):
    triton_detector([255 * image])
    assert "divide by 255" in caplog.text


def test_triton_pipeline_returns_probabilities_that_match_scores(triton_detector, image, caplog):
    (result,) = triton_detector([image], extras=["probabilities"])
    torch.testing.assert_close(result["probabilities"].gather(1, result["labels"][:, None])[:, 0], result["scores"])
    assert not caplog.text


def test_triton_pipeline_classifies_supplied_boxes_like_its_own(triton_detector, image, caplog):
    (expected,) = triton_detector([image])
    (actual,) = triton_detector([image], boxes=[expected["boxes"][:2]])
    assert actual["labels"].tolist() == expected["labels"][:2].tolist()
    assert not caplog.text


@pytest.mark.parametrize(("custom_stage", "triton_stage"), [("rpn", "roi_heads"), ("roi_heads", "rpn")])
def test_hybrid_detector_runs_triton_stage_beside_custom_stage(custom_stage, triton_stage, use_platform):
    use_platform(TRITON_HEADS_PLATFORM)
    model, images = reduce_workload(build_detector("mask")), make_images(1, KERNEL_DEVICE)
    model.get_submodule(custom_stage).register_forward_hook(lambda *_: None)
    detector = fpn_trt.accelerate(model, precision="fp32")
    assert list(detector.get_runtime().stages) == [f"{triton_stage}.forward"]
    assert_matches_reference(detector, model, images)
    detector.rpn._post_nms_top_n["testing"], detector.detections_per_img = 4, 1
    assert len(detector(images)[0]["masks"]) == 1


@pytest.mark.parametrize(("scale", "expected_dtype"), [(1, FLOAT16), (1e6, FLOAT32)])
def test_lower_all_keeps_box_head_in_fp32_only_when_it_overflows(scale, expected_dtype, use_platform):
    use_platform(NATIVE_PLATFORM)
    model = reduce_workload(tiny.detector())
    head = model.roi_heads.box_head
    head.fc6.weight, head.fc6.bias, head.fc7.weight = map(
        torch.nn.Parameter, (head.fc6.weight * scale, head.fc6.bias * scale, head.fc7.weight / scale)
    )
    graph = lower_networks(get_definition(model), Options(), NATIVE_PLATFORM)["boxes"].graph
    assert graph.infer_element_types()[next(graph.find_nodes("Gemm")).output[0]] == expected_dtype
    assert_matches_reference(fpn_trt.accelerate(model), model, make_images(1, KERNEL_DEVICE))


def test_lower_all_keeps_group_norm_in_fp32_when_probes_fit_fp16():
    graph = lower_networks(get_definition(build_detector("fcos")), Options(), ADA_PLATFORM)["main"].graph
    dtypes, norms = graph.infer_element_types(), list(graph.find_nodes("InstanceNormalization"))
    assert len(norms) == 40
    assert {dtypes[norm.input[0]] for norm in norms} == {FLOAT32}
