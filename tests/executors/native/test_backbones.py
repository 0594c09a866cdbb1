"""Each family of backbone on the native executor: two blocks in the interpreter, and whole detectors on a GPU."""

from functools import partial

import pytest
import torch
from torch import nn
from torchvision.models import convnext, efficientnet, mobilenetv3, regnet, resnet

import fpn_trt
from fpn_trt.executors.native.program import Program
from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.kernels.launch.device_info import DeviceInfo
from tests.support.assertions import assert_equal_results, assert_matches_reference, assert_same_levels
from tests.support.backbones import BACKBONE_NAMES, CspStage, build_faster_rcnn, make_silu_conv
from tests.support.convolutions import ignore_interpreter_warnings
from tests.support.images import make_images, make_noise
from tests.support.models import lower_backbone
from tests.support.native import check_native, run_native
from tests.support.untrained import calibrate_norms

pytest.importorskip("triton")
pytestmark = [ignore_interpreter_warnings, pytest.mark.slow]


def build_convnext():
    blocks = [convnext.CNBlockConfig(24, 40, 1), convnext.CNBlockConfig(40, None, 1)]
    features = convnext.ConvNeXt(blocks).features
    nn.init.normal_(features[1][0].layer_scale, std=10)  # The other block keeps its initial 1e-6.
    return features


def build_efficientnet():
    blocks = [efficientnet.MBConvConfig(1, 3, 1, 16, 16, 1), efficientnet.MBConvConfig(3, 5, 2, 16, 24, 1)]
    return efficientnet.EfficientNet(blocks, 0).features[:-1]


def build_mobilenet():
    configure = partial(mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [configure(16, 3, 40, 16, False, "RE", 1), configure(16, 5, 72, 24, True, "HS", 2)]
    return mobilenetv3.MobileNetV3(blocks, 8).features[:-1]


def build_regnet():
    model = regnet.RegNet(regnet.BlockParams([2], [48], [24], [1.0], [2], se_ratio=0.25), stem_width=16)
    return nn.Sequential(model.stem, model.trunk_output)


def build_resnext():
    return nn.Sequential(make_silu_conv(3, 64, 3, stride=2), resnet.Bottleneck(64, 16, groups=8, base_width=32))


def build_res2net():
    res2net = pytest.importorskip("timm.models.res2net")
    make_block = partial(res2net.Bottle2neck, 32, 8, base_width=80, scale=4, norm_layer=nn.BatchNorm2d)
    strided = make_block(stride=2, downsample=nn.Conv2d(32, 32, 1, 2))
    return nn.Sequential(make_silu_conv(3, 32, 3, stride=2), strided, make_block())


def build_cspnext():
    return nn.Sequential(make_silu_conv(3, 16, 3, stride=2), CspStage(16, 32, 1, (3, 5)))


def prepare_model(build):
    torch.manual_seed(0)
    model = build().eval()
    calibrate_norms(model, lambda: model(make_noise(8, 3, 32, 32)))
    return model


@pytest.mark.parametrize(
    "build",
    [build_convnext, build_cspnext, build_efficientnet, build_mobilenet, build_regnet, build_res2net, build_resnext],
)
def test_backbone_runs_entirely_on_kernels(build):
    steps = check_native(prepare_model(build), make_noise(2, 3, 17, 22), 1e-2)
    kernels = {
        "Convolution",
        "ConvolutionVariant",
        "Elementwise",
        "LayerNorm",
        "Pooling",
        "SpaceToDepth",
        "SqueezeExcite",
    }
    assert set(steps) <= kernels


@pytest.mark.parametrize("build", [build_cspnext, build_mobilenet])
def test_int8_backbone_is_as_accurate_as_on_onnx_runtime(build):
    """A value that rounds to another INT8 step spreads, so the two differ by about the error of INT8 itself."""
    model, images = prepare_model(build), make_noise(2, 3, 17, 22)
    compiled = fpn_trt.compile_backbone(model, precision="int8", calibration=make_noise(35, 3, 32, 32))
    lowered = lower_backbone(model, use_fp16=True, native_io=True, quantization=compiled.definition.quantization)
    steps, actual = run_native(lowered, images)
    assert "SqueezeExcite" in [type(step).__name__ for step in steps]
    (reference,), expected = OrtSession(lowered.reference)(images), model(images)
    assert (actual[0] - expected).norm() < 1.2 * (reference - expected).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in BACKBONE_NAMES if name != "swin_t"])
def test_detector_matches_pytorch_and_repeats_its_bits(name):
    if name.startswith("res2net"):
        pytest.importorskip("timm")
    images = make_images(2, "cuda")
    model = build_faster_rcnn(name, images[0], min_size=320, max_size=448)
    detector, batch = fpn_trt.accelerate(model, backend="native"), model.transform(images)[0].tensors
    assert detector.get_runtime().executor.program.has_kernels_for_all_layers
    assert_same_levels(detector.backbone(batch), model.backbone(batch), 2e-2)
    assert_matches_reference(detector, model, images, share=0.7)
    first, _, replayed = (detector(images) for _ in range(3))
    assert_equal_results(replayed, first)


@pytest.mark.parametrize("build", [partial(make_silu_conv, 3, 16, 3, stride=2), build_resnext, build_convnext])
def test_hopper_has_kernels_for_all_layers(build):
    graph = lower_backbone(prepare_model(build), use_fp16=True, native_io=True).graph
    assert Program(graph, torch.device("cpu"), DeviceInfo(90, 132)).has_kernels_for_all_layers
