"""The kernels of the layers other than convolutions, against PyTorch in FP64."""

import pytest
import torch
from hypothesis import given
from torch.nn import functional

from fpn_trt.kernels.launch.device_info import DeviceInfo
from tests.support.convolutions import (
    assert_map_close,
    ignore_interpreter_warnings,
    make_feature_map,
    make_poisoned_like,
    make_square_geometry,
    make_values,
    seeded,
    shapes,
)
from tests.support.devices import make_workspace

pytest.importorskip("triton")

from fpn_trt.kernels.launch.precompile import Precompiler
from fpn_trt.kernels.layers.elementwise import run_elementwise
from fpn_trt.kernels.layers.layer_norm import layer_norm
from fpn_trt.kernels.layers.params import Expression, OperandLayout
from fpn_trt.kernels.layers.pooling import pool2d, space_to_depth
from fpn_trt.kernels.layers.squeeze_excite import squeeze_excite
from tests.support.layer_kernels import launch_layer_kernels, make_squeeze_excite_params

pytestmark = ignore_interpreter_warnings
MULTIPLY_ADD = Expression("operand 0,operand 1,mul 0 1,scalar 0,add 2 3", (0.25,))


@pytest.mark.parametrize("channels", [3, 26, 328])
@pytest.mark.parametrize("axes", [(), (0,), (1,), (2, 3), (0, 2, 3), (1, 3)], ids=str)
def test_elementwise_broadcasts_operand_along_axes(channels, axes):
    x, other = (make_feature_map((2, 3, 7), channels, torch.float16, seed) for seed in range(2))
    other = other[tuple(slice(1 if axis in axes else None) for axis in range(4))].float()
    run_elementwise(make_workspace(), MULTIPLY_ADD, [x, other], [OperandLayout()] * 2, output := make_poisoned_like(x))
    assert_map_close(output, x.double() * other + 0.25)


@pytest.mark.parametrize("width", [5, 26, 52, 64])
@seeded
@given(shapes)
def test_elementwise_concatenates_slice_and_resized_map(width, shape):
    part = make_feature_map(shape, 4 * width, torch.float16)[:, width : 2 * width]
    small = make_feature_map((shape[0], 3, 5), 8, torch.float16, seed=1)
    expected = torch.cat([part, functional.interpolate(small, shape[1:])], 1)
    layouts, output = [OperandLayout(0), OperandLayout(width, is_resized=True)], make_poisoned_like(expected)
    run_elementwise(make_workspace(), Expression("operand 0,operand 1,add 0 1"), [part, small], layouts, output)
    assert torch.equal(output, expected)


@pytest.mark.parametrize("channels", [7, 96, 768])
@seeded
@given(shapes)
def test_layer_norm_keeps_variance_when_mean_is_large(channels, shape):
    x, bias_scale = (
        make_feature_map(shape, channels, torch.float16) + 300,
        make_values(2, channels, dtype=torch.float32),
    )
    expected = functional.layer_norm(x.double().movedim(1, 3), [channels], *bias_scale.double().flip(0), 1e-6)
    layer_norm(make_workspace(), x, bias_scale, x, epsilon=1e-6)
    assert_map_close(x, expected.movedim(3, 1))


def run_squeeze_excite(shape, sizes):
    """Return the kernels' result and the reference. `sizes` has the channels, and each layer's output count."""
    x, layers = make_feature_map(shape, sizes[0], torch.float16) + 1, []
    gate = x.double().mean((2, 3))
    for index, size in enumerate(sizes[1:]):
        weight = make_values(sizes[index], size, dtype=torch.float16, seed=index) / sizes[index] ** 0.5
        layers += [weight, bias := make_values(size, dtype=torch.float32, seed=2 + index)]
        gate = (functional.silu(gate) if index else gate) @ weight.double() + bias
    expected = x * gate.sigmoid()[:, :, None, None]
    squeeze_excite(make_workspace(), make_squeeze_excite_params(*layers), x, x)
    return x, expected


@pytest.mark.parametrize("sizes", [(32, 8, 32), (72, 6, 72), (20, 130, 20), (144, 144)], ids=str)
@seeded
@given(shapes)
def test_squeeze_excite_matches_reference(sizes, shape):
    assert_map_close(*run_squeeze_excite(shape, sizes))


def test_squeeze_excite_gates_chunks_of_several_tiles(monkeypatch):
    monkeypatch.setattr("fpn_trt.kernels.layers.squeeze_excite.MAX_PARTIALS", 32)
    assert_map_close(*run_squeeze_excite((2, 31, 71), (40, 8, 40)))


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "sizes"), [((2, 400, 672), (32, 8, 32)), ((3, 25, 42), (1512, 378, 1512))], ids=str)
def test_squeeze_excite_is_correct_and_deterministic_at_full_size(shape, sizes):
    (first, expected), *repeats = (run_squeeze_excite(shape, sizes) for _ in range(4))
    assert_map_close(first, expected)
    assert all(torch.equal(first, actual) for actual, _ in repeats)


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1)])
@pytest.mark.parametrize("mode", ["max", "average", "average with padding"])
@seeded
@given(shapes)
def test_pool2d_matches_reference_on_channel_slice(size, stride, mode, shape):
    x, count_padding = make_feature_map(shape, 52, torch.float16)[:, 26:] - 2, mode == "average with padding"
    if mode == "max":
        expected = functional.max_pool2d(x.double(), size, stride, size // 2)
    else:
        expected = functional.avg_pool2d(x.double().contiguous(), size, stride, size // 2, False, count_padding)
    output, geometry = make_poisoned_like(expected.half()), make_square_geometry(size, stride)
    pool2d(make_workspace(), x, output, geometry, is_max=mode == "max", count_padding=count_padding)
    assert_map_close(output, expected)


def test_space_to_depth_discards_incomplete_patches():
    x = make_feature_map((2, 11, 103), 3, torch.float16)
    expected = x.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 4, 5, 1, 2, 3).flatten(1, 3)
    space_to_depth(make_workspace(), x, output := make_poisoned_like(expected), 4)
    assert torch.equal(output, expected)


@pytest.mark.gpu
def test_new_size_needs_no_new_kernel():
    precompiler = Precompiler(torch.device("cpu"), DeviceInfo(90, 100))
    launch_layer_kernels(precompiler.workspace)
    expected = set(precompiler.launches)
    for batch_size, size in (1, 1), (3, 7), (16, 16):
        launch_layer_kernels(precompiler.workspace, batch_size, size)
    assert set(precompiler.launches) == expected
