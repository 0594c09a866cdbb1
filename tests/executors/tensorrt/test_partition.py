"""Compare a ResNet with its partition: the prefix on our kernels, and the rest on ONNX Runtime."""

import math

import onnxruntime
import pytest
import torch
from torch import nn

pytest.importorskip("triton")

import fpn_trt
from fpn_trt.executors.interface import InputFormat
from fpn_trt.executors.native.program import Program
from fpn_trt.executors.tensorrt import bindings, builder
from fpn_trt.executors.tensorrt.partition import partition_graph
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.graph.passes.space_to_depth import pack_images
from fpn_trt.kernels.launch.device_info import DeviceInfo
from tests.support.assertions import assert_same_levels
from tests.support.devices import KERNEL_DEVICE, make_workspace, needs_rtx
from tests.support.images import make_noise
from tests.support.models import build_resnet, lower_backbone

HOPPER = DeviceInfo(90, 1)
PROFILES = Profiles(((1, 32, 32), (1, 64, 64), (2, 128, 128)))
FP16_CASES = {
    "three_stages": ((1, 2, 3), {}, HOPPER, [4, 8]),
    "last_stage": ((3,), {}, HOPPER, [8]),
    "first_stage": ((1,), {}, HOPPER, [4]),
    "ampere": ((1, 2), {}, DeviceInfo(86, 1), [4, 4]),
    "without_fusion": ((1, 2), {}, DeviceInfo(100, 1), [4]),
    "grouped": ((1, 2), {"groups": 16, "width_per_group": 4}, HOPPER, [4]),
}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter also computes masked elements.
]


def partition_backbone(backbone, device_info=HOPPER, **lowering_options):
    return partition_graph(lower_backbone(backbone, use_fp16=True, native_io=True, **lowering_options), device_info)


def assert_partition_matches_backbone(partition, backbone, images, tolerance):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Its own fusions mishandle FP16 scales.
    session, workspace = onnxruntime.InferenceSession(partition.engine_graph.serialize(), options), make_workspace()
    packed = InputFormat(3, torch.float16, packed=True).allocate(workspace, (len(images), *images.shape[2:]))
    pack_images(images, packed)
    boundary = Program(partition.prefix, KERNEL_DEVICE, workspace.device_info).run(packed, workspace, {})
    expected_heights = [math.ceil(images.shape[2] / stride) for stride in partition.strides.values()]
    assert [tensor.shape[2] for tensor in boundary] == expected_heights
    inputs = {name: tensor.cpu().contiguous().numpy() for name, tensor in zip(partition.strides, boundary, strict=True)}
    actual = list(map(torch.from_numpy, session.run(None, inputs)))
    assert_same_levels(actual, list(backbone(images).values()), tolerance)


@pytest.fixture(scope="module", params=FP16_CASES)
def fp16_case(request):
    """Return a backbone, its partition and the expected strides of the tensors between the two parts."""
    stages, resnet_options, device_info, expected_strides = FP16_CASES[request.param]
    backbone = build_resnet(*stages, **resnet_options)
    return backbone, partition_backbone(backbone, device_info), expected_strides


@pytest.fixture(scope="module", params=[False, True], ids=["unpadded", "padded"])
def int8_case(request):
    """Return a backbone, its INT8 partition and whether the stem's consumer pads its input."""
    backbone, is_padded = build_resnet(1), request.param
    if is_padded:
        backbone.layer1 = nn.Conv2d(64, 8, 3, padding=1)
    compiled = fpn_trt.compile_backbone(backbone, precision="int8", calibration=make_noise(35, 3, 48, 48))
    return backbone, partition_backbone(backbone, quantization=compiled.definition.quantization), is_padded


def test_split_ends_prefix_at_expected_strides(fp16_case):
    _, partition, expected_strides = fp16_case
    assert list(partition.strides.values()) == expected_strides


def test_fp16_partition_matches_backbone(fp16_case):
    backbone, partition, _ = fp16_case
    assert_partition_matches_backbone(partition, backbone, make_noise(2, 3, 35, 51), 3e-3)


@needs_rtx
def test_fp16_partition_builds(fp16_case):
    assert builder.build_plan(fp16_case[1], PROFILES, "SM89")


def test_split_leaves_block_in_engine_when_it_overflows_fp16():
    backbone = build_resnet(1, 2)
    backbone.layer1[1].bn1.weight *= 1e6
    backbone.layer1[1].conv2.weight /= 1e6
    partition = partition_backbone(backbone)
    assert partition.strides == {"backbone.layer1.0.relu:Relu#2/0": 4}
    assert_partition_matches_backbone(partition, backbone, make_noise(1, 3, 40, 33), 3e-3)


def test_int8_stem_has_offset_unless_its_consumer_pads(int8_case):
    _, partition, is_padded = int8_case
    (stem,) = Program(partition.prefix, KERNEL_DEVICE, HOPPER).steps
    assert stem.scale
    assert (stem.offset == 0) == is_padded


def test_int8_partition_matches_backbone(int8_case):
    backbone, partition, _ = int8_case
    assert_partition_matches_backbone(partition, backbone, make_noise(2, 3, 35, 51), 0.05)


@needs_rtx
def test_int8_partition_builds(int8_case):
    if bindings.import_tensorrt().__version__.startswith("1.6"):
        pytest.skip("TensorRT for RTX 1.6 cannot build INT8 activations")
    assert builder.build_plan(int8_case[1], PROFILES, "SM89")
