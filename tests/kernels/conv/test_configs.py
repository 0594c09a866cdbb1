import pytest
import torch

from fpn_trt.kernels.conv.configs import ConvProblem, get_tma_configs
from tests.support.convolutions import make_conv, make_square_geometry


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "expected"), [(16, 96, False), (40, 240, False), (96, 24, False), (72, 40, True)]
)
def test_pointwise_convolution_uses_tma_only_with_enough_channels(in_channels, out_channels, expected):
    conv = make_conv(in_channels, out_channels, make_square_geometry(1), torch.float16)
    assert bool(get_tma_configs(ConvProblem(conv))) == expected
