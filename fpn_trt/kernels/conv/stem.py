"""A ResNet's first convolution, ReLU and max pool as one kernel.

The half-resolution map stays in registers instead of being stored and loaded again for pooling. A program iterates over
the rows of a strip that is 64 columns wide. In the space-to-depth input, the four pixels that one output column reads
in a row are 64 contiguous values, so a row of the strip is one 64x64 matrix. It is loaded once, and feeds the four
output rows that read it.
"""

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.configs import get_stem_block_n, uses_mma_sync
from fpn_trt.kernels.conv.params import ConvParams
from fpn_trt.kernels.conv.stem_pooling import finish_output, get_upper_bound, pool_rows, split_columns
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_W, BLOCK_H = 64, 9  # Columns before pooling, and rows after it.


@triton.jit(do_not_specialize=["in_h", "in_w"])
def _stem_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    in_h: tl.int32, in_w: tl.int32, out_offset: tl.float32, out_multiplier: tl.float32,
    C_OUT: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    # Strips overlap by two columns, since the pooled column p needs the convolution's columns 2p - 1 to 2p + 1.
    start_x, start_y = tl.program_id(0) * (BLOCK_W // 2 - 1), tl.program_id(1) * BLOCK_H
    GRID_N: tl.constexpr = C_OUT // BLOCK_N
    image, start_n = (tl.program_id(2) // GRID_N).to(tl.int64), tl.program_id(2) % GRID_N * BLOCK_N
    offs_m, offs_n, offs_k = tl.arange(0, BLOCK_W)[:, None], start_n + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, 64)
    # A thread holds the accumulator rows r and r + 8. They are adjacent columns, so it can pool them by itself.
    conv_x = 2 * start_x - 1 + offs_m // 16 * 16 + offs_m % 8 * 2 + offs_m // 8 % 2
    x_ptrs = x_ptr + image * in_h * in_w * 16 + ((conv_x - 2) * 16 + offs_k[None, :])
    mask_x = (conv_x - 2 + (offs_k // 16)[None, :] >= 0) & (conv_x - 2 + (offs_k // 16)[None, :] < in_w)
    w_ptrs = w_ptr + offs_n * 256 + offs_k[:, None]
    w0, w1, w2, w3 = tl.load(w_ptrs), tl.load(w_ptrs + 64), tl.load(w_ptrs + 128), tl.load(w_ptrs + 192)
    bias, column_bound = tl.load(bias_ptr + offs_n), get_upper_bound((conv_x >= 0) & (conv_x < in_w))
    offs_pooled = tl.arange(0, BLOCK_W // 2)[:, None]
    next_index = tl.broadcast_to((offs_pooled + 1) % (BLOCK_W // 2), [BLOCK_W // 2, BLOCK_N])
    out_h, out_w = (in_h + 1) // 2, (in_w + 1) // 2
    pdl_wait_and_trigger(USE_PDL)

    # The convolution's row y reads the input rows y - 2 to y + 1. `acc1` to `acc3` have summed that many of theirs.
    acc1 = tl.zeros([BLOCK_W, BLOCK_N], tl.float32)
    acc2, acc3, previous_odd_row = acc1, acc1, acc1.to(tl.float16)
    for step in range(BLOCK_H + 2):
        y = 2 * (start_y + step - 2)
        offs_y = tl.full([1, 1], y, tl.int32)  # Triton 3.9's interpreter cannot use a scalar comparison in a mask.
        a0 = tl.load(x_ptrs + (y + 1) * in_w * 16, mask=mask_x & (offs_y + 1 >= 0) & (offs_y + 1 < in_h), other=0)
        a1 = tl.load(x_ptrs + (y + 2) * in_w * 16, mask=mask_x & (offs_y + 2 >= 0) & (offs_y + 2 < in_h), other=0)
        even_row = (tl.dot(a0, w3, acc3) + bias).to(tl.float16)
        odd_row = (tl.dot(a1, w3, tl.dot(a0, w2, acc2)) + bias).to(tl.float16)
        odd_row = tl.minimum(odd_row, get_upper_bound((y >= 0) & (y + 1 < in_h))).to(tl.float16)
        row_max = pool_rows(previous_odd_row, even_row, odd_row, column_bound)
        previous_odd_row = odd_row
        acc3 = tl.dot(a1, w2, tl.dot(a0, w1, acc1))
        acc2 = tl.dot(a1, w1, tl.dot(a0, w0))
        acc1 = tl.dot(a1, w0)
        left, center = split_columns(row_max)
        maximum = tl.maximum(tl.maximum(left, center), tl.gather(left, next_index, 0))
        output = finish_output(maximum, out_offset, out_multiplier, out_ptr.dtype.element_ty)
        store_mask = (offs_pooled < BLOCK_W // 2 - 1) & (start_x + offs_pooled < out_w) & (offs_y < in_h)
        row_ptr = out_ptr + (image * out_h + start_y + step - 2) * out_w * C_OUT
        tl.store(
            row_ptr + ((start_x + offs_pooled) * C_OUT + offs_n), output, mask=store_mask & (offs_y >= 2 * start_y)
        )


def run_stem(
    workspace: Workspace, conv: ConvParams, x: Tensor, output: Tensor, *, offset: float = 0.0, scale: float = 1.0
) -> None:
    """Run `conv`, a 4x4 FP16 convolution to 16, 32 or 64 channels, on the space-to-depth input `x`, and pool it.

    An INT8 `output` holds `(value + offset) / scale`.
    """
    batch_size, out_channels, out_h, out_w = output.shape
    arguments = {"in_h": x.shape[2], "in_w": x.shape[3], "out_offset": offset, "out_multiplier": 1 / scale}
    if out_channels == 64 and workspace.device_info.supports_tma_kernel:
        from fpn_trt.kernels.conv.launch_sm90 import launch_stem_sm90

        launch_stem_sm90(workspace, conv, x, output, **arguments)
        return
    block_n = min(out_channels, get_stem_block_n(workspace.device_info))
    grid = ceil_div(out_w, BLOCK_W // 2 - 1), ceil_div(out_h, BLOCK_H), batch_size * out_channels // block_n
    workspace.launch(
        _stem_kernel, grid, x, conv.weight, conv.bias_scale, output, **arguments,
        C_OUT=out_channels, BLOCK_W=BLOCK_W, BLOCK_H=BLOCK_H, BLOCK_N=block_n,
        num_stages=3 if uses_mma_sync(workspace.device_info) else 1,
    )  # fmt: skip
