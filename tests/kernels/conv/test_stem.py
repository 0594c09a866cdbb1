"""The fused stem against PyTorch in FP64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.convolutions import (
    DEVICE_INFOS,
    assert_map_close,
    both_dtypes,
    compute_reference,
    ignore_interpreter_warnings,
    make_conv,
    make_feature_map,
    make_poisoned_like,
    round_to,
    seeded,
)
from tests.support.devices import KERNEL_DEVICE

pytest.importorskip("triton")

from fpn_trt.kernels.conv.params import ConvGeometry
from fpn_trt.kernels.conv.stem import run_stem
from fpn_trt.kernels.launch.workspace import Workspace

pytestmark = ignore_interpreter_warnings


@both_dtypes
@pytest.mark.parametrize("device_info", DEVICE_INFOS, ids=lambda info: f"sm_{info.compute_capability}")
@seeded
@given(st.tuples(st.integers(1, 2), st.integers(8, 60), st.integers(8, 150)), st.sampled_from([16, 64]))
def test_stem_matches_convolution_and_max_pool(device_info, dtype, shape, out_channels):
    conv = make_conv(16, out_channels, ConvGeometry(4, 4, 1, 1, 2, 2, 1, 1), torch.float16)
    x = make_feature_map(shape, 16, torch.float16)
    pooled = torch.max_pool2d(compute_reference(conv, x).float(), 3, 2, 1)
    expected = round_to((pooled - 2) / 0.02 if dtype == torch.int8 else pooled, dtype)
    workspace = Workspace(KERNEL_DEVICE, device_info)
    run_stem(workspace, conv, x, actual := make_poisoned_like(expected), offset=-2.0, scale=0.02)
    assert_map_close(actual, expected, int8_tolerance=1)
