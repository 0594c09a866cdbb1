"""Linear layers, layer norm, squeeze-excite and pooling, as models export them."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models.convnext import LayerNorm2d
from torchvision.ops import SqueezeExcitation

from tests.support.convolutions import ignore_interpreter_warnings
from tests.support.images import make_noise
from tests.support.native import Layers, check_native

pytest.importorskip("triton")
pytestmark = [ignore_interpreter_warnings, pytest.mark.slow]
IMAGES = make_noise(2, 3, 11, 15)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randomize(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def test_channels_last_linear_layers_run_as_convolutions():
    def run_block(x, norm, expand, project):
        x = x.permute(0, 2, 3, 1)
        return (x + project(functional.gelu(expand(norm(x)))) * norm.weight).permute(0, 3, 1, 2)

    model = Layers(run_block, randomize(nn.LayerNorm(16)), nn.Linear(16, 40), nn.Linear(40, 16, bias=False))
    assert check_native(model, IMAGES) == ["Convolution", "LayerNorm", "Convolution", "Convolution"]


def test_channels_last_reductions_keep_their_axes():
    def normalize_response(x, linear):
        x = linear(x.permute(0, 2, 3, 1))
        norms = x.norm(dim=(1, 2), keepdim=True)
        return (x * norms / norms.mean(-1, True)).softmax(2).permute(0, 3, 1, 2)

    check_native(Layers(normalize_response, nn.Linear(16, 16)), IMAGES)


def normalize_with_sqrt(x, norm):
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
    return norm.weight[:, None, None] * x + norm.bias[:, None, None]


def normalize_with_rsqrt(x, _):
    centered = x - x.mean(1, keepdim=True)
    return centered * torch.rsqrt((centered * centered).mean(1, keepdim=True) + 0.1)


@pytest.mark.parametrize("function", [lambda x, norm: norm(x), normalize_with_sqrt, normalize_with_rsqrt])
def test_layer_norm_over_channels_is_one_kernel(function):
    assert check_native(Layers(function, randomize(LayerNorm2d(16))), IMAGES) == ["Convolution", "LayerNorm"]


def test_normalization_over_another_axis_is_not_layer_norm():
    def normalize_rows(x):
        centered = x - x.mean(3, keepdim=True)
        return centered / torch.sqrt(centered.pow(2).mean(1, keepdim=True) + 0.1)

    assert "LayerNorm" not in check_native(Layers(normalize_rows), IMAGES)


def gate_with_linear_layers(x, squeeze, excite):
    mean = functional.adaptive_avg_pool2d(x, 1).view(x.shape[:2])
    return x * excite(squeeze(mean).relu()).sigmoid().view(*x.shape[:2], 1, 1).expand_as(x)


def gate_with_one_layer(x, conv):
    return functional.hardsigmoid(conv(x.mean((2, 3), keepdim=True))) * x


SQUEEZE_EXCITES = {
    "convolutions": lambda: Layers(lambda x, layer: layer(x), SqueezeExcitation(16, 4, nn.SiLU)),
    "linear layers": lambda: Layers(gate_with_linear_layers, nn.Linear(16, 4, bias=False), nn.Linear(4, 16)),
    "one layer": lambda: Layers(gate_with_one_layer, nn.Conv2d(16, 16, 1)),
}


@pytest.mark.parametrize("name", SQUEEZE_EXCITES)
def test_squeeze_excite_is_one_step(name):
    assert check_native(randomize(SQUEEZE_EXCITES[name]()), IMAGES)[1:] == ["SqueezeExcite"]


def test_gate_from_another_map_is_not_squeeze_excite():
    model = Layers(lambda x, conv: x * conv((x * x).mean((2, 3), keepdim=True)).sigmoid(), nn.Conv2d(16, 16, 1))
    assert "SqueezeExcite" not in check_native(randomize(model), IMAGES, 1e-2)


@pytest.mark.parametrize("size", [(11, 15), (13, 17)], ids=str)
def test_pooling_matches_pytorch_with_ceil_mode(size):
    pools = [
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.MaxPool2d(2, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d((3, 5), 1, (1, 2)),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    ]
    model = Layers(lambda x, *_: [pool(x) for pool in pools], *pools)
    assert check_native(model, make_noise(2, 3, *size)) == ["Convolution", *["Pooling"] * len(pools)]


def test_patch_embedding_runs_as_pointwise_convolution():
    assert check_native(nn.Conv2d(3, 24, 4, 4), IMAGES) == ["SpaceToDepth", "Convolution"]
