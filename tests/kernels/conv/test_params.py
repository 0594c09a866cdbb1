"""The weight orders that the Hopper kernels need, which the interpreter cannot check by running them."""

import pytest
import torch

from fpn_trt.kernels.conv.params import POINTWISE, ConvParams


@pytest.mark.parametrize(("dtype", "vector_size"), [(torch.float16, 8), (torch.int8, 16)])
def test_permuted_weight_gives_each_thread_consecutive_channels(dtype, vector_size):
    weight = torch.arange(64).to(dtype)[:, None].repeat(1, 64)
    channels = ConvParams(weight, torch.zeros(2, 64), POINTWISE, False, dtype).permuted_weight[:, 0]
    by_thread = channels.view(8, 4, 2).transpose(0, 1)  # A thread holds two accumulator columns of every eight.
    expected = torch.arange(64).view(-1, 4, vector_size).transpose(0, 1)
    assert by_thread.flatten().tolist() == expected.flatten().tolist()
