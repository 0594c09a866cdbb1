"""Activations and per-channel scales after a convolution, as models export them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fpn_trt
from fpn_trt.executors.native.steps import Convolution, TorchOperator
from fpn_trt.graph.ort_session import OrtSession
from tests.support.assertions import assert_same_levels
from tests.support.convolutions import ignore_interpreter_warnings
from tests.support.images import make_noise
from tests.support.models import lower_backbone
from tests.support.native import run_native

pytest.importorskip("triton")
pytestmark = [ignore_interpreter_warnings, pytest.mark.slow]

ACTIVATIONS = [
    ("silu", functional.silu),
    ("gelu", functional.gelu),
    ("gelu", lambda x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5))),
    ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
    ("mish", functional.mish),
    ("sigmoid", torch.sigmoid),
    ("hard_swish", functional.hardswish),
    ("hard_swish", lambda x: x * functional.relu6(x + 3) / 6),
    ("hard_sigmoid", functional.hardsigmoid),
    ("clip", functional.relu6),
    ("clip", lambda x: x.clamp(max=0.5)),
    ("leaky_relu", lambda x: functional.leaky_relu(x, 0.1)),
]


class Branches(nn.Module):
    """A stem, then one output for each function of a 1x1 convolution's output, the stem's output and this module."""

    def __init__(self, functions):
        super().__init__()
        torch.manual_seed(0)
        self.functions, self.stem = functions, nn.Conv2d(3, 24, 3, 2, 1)
        self.convs = nn.ModuleList(nn.Conv2d(24, 24, 1) for _ in functions)
        self.scale, self.shift = (nn.Parameter(torch.randn(24, 1, 1)) for _ in range(2))
        self.initial_layer_scale = nn.Parameter(torch.full((24, 1, 1), 1e-6))
        self.last = nn.Conv2d(24, 24, 1)
        for conv in self.convs:
            nn.init.normal_(conv.weight)

    def forward(self, images):
        x = self.stem(images)
        return [function(conv(x), x, self) for function, conv in zip(self.functions, self.convs, strict=True)]


def run_branches(functions):
    """Return the steps of `Branches(functions)`, after comparing its outputs with PyTorch's."""
    model, images = Branches(functions).eval(), make_noise(1, 3, 9, 11)
    steps, actual = run_native(lower_backbone(model, use_fp16=True, native_io=True), images)
    assert_same_levels(actual, model(images), 3e-3)
    return steps


def test_activations_are_fused_into_convolution():
    steps = run_branches([lambda y, *_, function=function: function(y) for _, function in ACTIVATIONS])
    assert all(isinstance(step, Convolution) for step in steps)
    names = [conv.activation.name for step in steps[1:] for conv in step.convs]
    assert sorted(names) == sorted(name for name, _ in ACTIVATIONS)


def test_scales_and_residuals_are_fused_in_graph_order():
    steps = run_branches(
        [
            lambda y, x, model: x + model.scale * y,
            lambda y, x, model: x + model.initial_layer_scale * y,
            lambda y, x, model: functional.silu((y + model.shift) * model.scale / 2 - 1),
            lambda y, x, model: functional.silu(x + y),
            lambda y, x, model: x + functional.silu(y),
            lambda y, x, model: (x + y.relu()).relu(),
            lambda y, x, model: x + model.last(y) * model.scale,
            lambda y, x, model: functional.gelu(y) + model.last(x),
        ]
    )
    assert all(isinstance(step, Convolution) for step in steps)


def test_similar_expressions_are_not_matched_as_activations():
    steps = run_branches(
        [
            lambda y, x, model: x * y.sigmoid(),
            lambda y, x, model: 0.5 * y * (1 + torch.erf(y * 0.6)),
            lambda y, x, model: functional.silu(y) * y,
            lambda y, x, model: 1 - y,
        ]
    )
    convs = [conv for step in steps if isinstance(step, Convolution) for conv in step.convs]
    assert [conv.activation.name for conv in convs if conv.activation] == ["sigmoid"]


def test_activations_are_requantized_in_int8():
    functions = [
        lambda y, x, model: model.last(functional.silu(y * model.scale)),
        lambda y, x, model: model.last(functional.hardswish(x + y)),
        lambda y, x, model: model.last(x + functional.gelu(y)),
    ]
    model, images = Branches(functions).eval(), make_noise(1, 3, 9, 11)
    compiled = fpn_trt.compile_backbone(model, precision="int8", calibration=make_noise(35, 3, 16, 16))
    lowered = lower_backbone(model, use_fp16=True, native_io=True, quantization=compiled.definition.quantization)
    steps, actual = run_native(lowered, images)
    assert not any(isinstance(step, TorchOperator) for step in steps)
    assert_same_levels(actual, OrtSession(lowered.reference)(images), 0.02)
