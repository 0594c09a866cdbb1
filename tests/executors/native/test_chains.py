"""Chains of elementwise nodes, as models export them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fpn_trt.executors.native.chains import MAX_NODES
from fpn_trt.executors.native.expressions import TRANSLATIONS
from fpn_trt.executors.native.layer_steps import Elementwise
from tests.support.assertions import assert_same_levels
from tests.support.convolutions import ignore_interpreter_warnings
from tests.support.images import make_noise
from tests.support.models import lower_backbone
from tests.support.native import Layers, check_native, run_native

pytest.importorskip("triton")
pytestmark = [ignore_interpreter_warnings, pytest.mark.slow]
IMAGES = make_noise(2, 3, 9, 13)

FUNCTIONS = [
    lambda x: (x.abs() + 0.5).log() - (x * x + 1).sqrt() / x.exp(),
    lambda x: x.sin() * (-x).cos() + x.erf() + x.tanh(),
    lambda x: (x * x + 1).reciprocal() + x**3 + (x.abs() + 1) ** -0.5,
    lambda x: functional.elu(x, 0.7) + functional.leaky_relu(x, 0.2) + functional.hardsigmoid(4 * x),
    lambda x: functional.mish(4 * x) + functional.hardswish(4 * x) + functional.softplus(x) + x.sigmoid(),
    lambda x: torch.maximum(x, 2 * x) + torch.minimum(x, x * x) + x.clamp(min=0.25) + x.clamp(-0.5, 0.25).relu(),
    lambda x: torch.where((x > 0) & ~(x >= 0.5) | (x < -0.5) & (x <= -0.25), x * (x - 0.5) * (x + 0.5), 0),
    lambda x: (x == x.abs()).to(x.dtype) * x + x.sign() * x + (x * 1e-3).floor() * x + (x * 1e-3).ceil() * x * 2,
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_each_chain_of_operators_is_one_kernel():
    model = Layers(lambda x: [function(x) for function in FUNCTIONS]).eval()
    lowered = lower_backbone(model, use_fp16=True, native_io=True)
    steps, actual = run_native(lowered, IMAGES)
    assert [type(step) for step in steps[1:]] == [Elementwise] * len(FUNCTIONS)
    assert_same_levels(actual, model(IMAGES), 3e-3)
    untested = TRANSLATIONS.keys() - {node.op_type for node in lowered.graph.nodes}
    assert untested <= {"DequantizeLinear", "PRelu", "QuantizeLinear", "Sum"}


def test_chain_broadcasts_constants_and_reductions():
    norm, activation = nn.BatchNorm2d(16), nn.PReLU(16)
    for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var, activation.weight:
        nn.init.uniform_(tensor, 0.5, 2)
    model = Layers(lambda x, *_: activation(norm(x * x.amax(1, True)) - x.amax((2, 3), True)), norm, activation)
    assert check_native(model, IMAGES) == ["Convolution", "ReduceMax", "ReduceMax", "Elementwise"]


def test_chain_stores_tensor_that_another_step_reads():
    model = Layers(lambda x, conv: conv(shared := x * x.tanh()).tanh() * shared, nn.Conv2d(16, 16, 1))
    assert check_native(model, IMAGES) == ["Convolution", "Elementwise", "Convolution", "Elementwise"]


def test_chain_leaves_activation_to_convolution():
    model = Layers(lambda x, conv: functional.silu(conv(x)) * x, nn.Conv2d(16, 16, 1)).eval()
    steps, _ = run_native(lower_backbone(model, use_fp16=True, native_io=True), IMAGES)
    assert steps[-1].expression.instructions == "operand 0,operand 1,mul 0 1"


def test_chain_does_not_overwrite_input_that_it_also_reads_shifted():
    model = Layers(lambda x: torch.cat([x[:, 8:], x[:, :8]], 1) * x + torch.cat(x.chunk(3, 1)[::-1], 1))
    assert check_native(model, IMAGES) == ["Convolution", "Elementwise"]


@pytest.mark.parametrize("by_factor", [False, True], ids=["size", "factor"])
def test_chain_reads_resized_part_of_concatenation(by_factor):
    def concatenate(x, conv):
        options = {"scale_factor": (2, 3)} if by_factor else {"size": x.shape[2:]}
        return torch.cat([functional.interpolate(part, **options) for part in (conv(x), conv(x)[:, 2:])], 1).relu()

    steps = check_native(Layers(concatenate, nn.Conv2d(16, 8, 2, 2)), make_noise(2, 3, 12, 16))
    assert steps.count("Elementwise") == 1
    assert "Resize" not in steps


def test_long_chain_is_split():
    def iterate(x):
        for _ in range(MAX_NODES // 2 + 2):
            x = (x * 0.96875).sin()
        return x

    assert check_native(Layers(iterate), IMAGES).count("Elementwise") == 2


def test_node_names_do_not_reach_kernel():
    model = Layers(lambda x, _: x * x.tanh(), nn.Identity()).eval()
    lowered = lower_backbone(model, use_fp16=True, native_io=True)
    expected = run_native(lowered, IMAGES)[0][-1].expression
    lowered.graph.rename_tensors({node.output[0]: "exp 0,sin 1" for node in lowered.graph.find_nodes("Tanh")})
    assert run_native(lowered, IMAGES)[0][-1].expression == expected
