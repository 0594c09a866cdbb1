"""Layer norm over the channels of each pixel. A program holds whole pixels, so it reads and writes each value once."""

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_ELEMENTS = 4096  # Four vectors for each thread.


@triton.jit(do_not_specialize=["M"])
def _layer_norm_kernel(
    x_ptr: tl.tensor, bias_scale_ptr: tl.tensor, out_ptr: tl.tensor,
    M: tl.int32, epsilon: tl.float32,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    offs_m, offs_c = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_C)[None, :]
    offs, mask = offs_m.to(tl.int64) * C + offs_c, (offs_m < M) & (offs_c < C)
    bias = tl.load(bias_scale_ptr + offs_c, mask=offs_c < C, other=0)
    scale = tl.load(bias_scale_ptr + C + offs_c, mask=offs_c < C, other=0)
    pdl_wait_and_trigger(USE_PDL)
    value = tl.load(x_ptr + offs, mask=mask, other=0).to(tl.float32)
    centered = tl.where(offs_c < C, value - tl.sum(value, axis=1)[:, None] * (1 / C), 0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, axis=1)[:, None] * (1 / C) + epsilon)
    tl.store(out_ptr + offs, (centered * inverse_std * scale + bias).to(out_ptr.dtype.element_ty), mask=mask)


def layer_norm(workspace: Workspace, x: Tensor, bias_scale: Tensor, output: Tensor, *, epsilon: float) -> None:
    """Normalize `x` into `output`, which may alias it. Both are channels-last, with at most 4,096 channels.

    `bias_scale` is FP32 (2, channels): the biases, then the scales.
    """
    block_c = triton.next_power_of_2(channels := x.shape[1])
    row_count, block_m = x.numel() // channels, BLOCK_ELEMENTS // block_c
    workspace.launch(
        _layer_norm_kernel, (ceil_div(row_count, block_m),), x, bias_scale, output,
        M=row_count, epsilon=epsilon, C=channels, BLOCK_M=block_m, BLOCK_C=block_c,
    )  # fmt: skip
