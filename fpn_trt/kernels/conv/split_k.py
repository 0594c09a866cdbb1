"""Split-K: a long K over few rows is divided among programs, and this kernel sums their partial accumulators."""

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.activation import apply_epilogue
from fpn_trt.kernels.conv.implicit_gemm import apply_scale_bias, load_bias_scale
from fpn_trt.kernels.conv.params import ConvParams
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_M, BLOCK_N = 8, 128


@triton.jit(do_not_specialize=["M"])
def _split_k_reduce_kernel(
    partials_ptr: tl.tensor, bias_scale_ptr: tl.tensor, out_ptr: tl.tensor,
    M: tl.int32, activation_arguments: tl.tuple, N: tl.constexpr,
    APPLY_RELU: tl.constexpr, HAS_SCALE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLIT_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add up `partials_ptr`, of shape (M, SPLIT_K, N), always in the same order, and apply the epilogue."""
    offs_m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait_and_trigger(USE_PDL)
    ptrs = partials_ptr + offs_m * (SPLIT_K * N) + offs_n[None, :]
    acc = tl.load(ptrs, mask=offs_m < M, other=0)
    for split in tl.static_range(1, SPLIT_K):
        acc += tl.load(ptrs + split * N, mask=offs_m < M, other=0)
    output = apply_scale_bias(acc, load_bias_scale(bias_scale_ptr, offs_n, N, HAS_SCALE))
    output = apply_epilogue(output, activation_arguments, ACTIVATION, APPLY_RELU, out_ptr.dtype.element_ty)
    tl.store(out_ptr + offs_m * N + offs_n[None, :], output, mask=offs_m < M)


def reduce_split_k(workspace: Workspace, conv: ConvParams, partials: Tensor, output: Tensor) -> None:
    """Write `output` from `partials`, a channels-last map with the channels of every split."""
    row_count = output.numel() // conv.out_channels
    workspace.launch(
        _split_k_reduce_kernel, (ceil_div(row_count, BLOCK_M), conv.out_channels // BLOCK_N),
        partials, conv.bias_scale, output,
        M=row_count, N=conv.out_channels, **conv.epilogue_arguments,
        BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, SPLIT_K=partials.shape[1] // conv.out_channels,
    )  # fmt: skip
