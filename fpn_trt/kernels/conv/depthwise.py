"""A depthwise convolution with its epilogue. It has no GEMM, so it runs on the FP32 units.

A thread computes a strip of `BLOCK_W` pixels in one row, for one vector of channels. It loads and converts each input
pixel of a kernel row once, and reuses it from registers for every tap. Consecutive threads take a chunk of channels and
then consecutive rows, so the rows that they share come from L1. A strip's pixels are `dilation` apart, which gives a
dilated convolution the same reuse. Channels, padding and dilation are run-time arguments, so few kernels are compiled.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.activation import apply_epilogue
from fpn_trt.kernels.conv.mma_layout import upcast_int8
from fpn_trt.kernels.conv.params import ConvGeometry
from fpn_trt.kernels.conv.variant_params import DepthwiseParams
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div


class DepthwiseConfig(NamedTuple):
    block_w: int
    vec_size: int = 8  # Channels for each thread: 4 or 8.
    unroll_rows: bool = False  # Whether the loop over the kernel's rows is unrolled, so that their loads overlap.
    num_warps: int = 4


def get_depthwise_config(geometry: ConvGeometry) -> DepthwiseConfig:
    """A 3x3 is bound by memory. A wider kernel is bound by arithmetic, and its longer strip fits only 4 channels."""
    if geometry.kernel_w <= 3:
        return DepthwiseConfig(max(1, 4 // geometry.stride), unroll_rows=geometry.kernel_h <= 3)
    return DepthwiseConfig(max(1, 8 // geometry.stride), vec_size=4)


_RUN_TIME_INTEGERS = "thread_count chunk_size chunk_count strip_count in_h in_w out_h out_w dilation pad_top pad_left"


@triton.jit(do_not_specialize=_RUN_TIME_INTEGERS.split())
def _depthwise_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_scale_ptr: tl.tensor, out_ptr: tl.tensor,
    thread_count: tl.int32, chunk_size: tl.int32, chunk_count: tl.int32, strip_count: tl.int32,
    in_h: tl.int32, in_w: tl.int32, out_h: tl.int32, out_w: tl.int32,
    dilation: tl.int32, pad_top: tl.int32, pad_left: tl.int32, activation_arguments: tl.tuple,
    KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, STRIDE: tl.constexpr,
    APPLY_RELU: tl.constexpr, HAS_SCALE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_THREADS: tl.constexpr, BLOCK_W: tl.constexpr, VEC_SIZE: tl.constexpr, UNROLL_FACTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Every tensor has one row for each thread. A pixel has `chunk_count` chunks of `chunk_size` vectors."""
    # Surplus threads repeat the last one's work, so only the map's edges need masks.
    index = tl.minimum(tl.program_id(0) * BLOCK_THREADS + tl.arange(0, BLOCK_THREADS), thread_count - 1)[:, None]
    index, vector = _divmod(index, chunk_size)
    index, out_y = _divmod(index, out_h)
    index, chunk = _divmod(index, chunk_count)
    image, strip = _divmod(index, strip_count)
    block, phase = _divmod(strip, dilation)
    out_x, channels = block * BLOCK_W * dilation + phase, chunk_count * chunk_size * VEC_SIZE
    offs_c = (chunk * chunk_size + vector) * VEC_SIZE + tl.arange(0, VEC_SIZE)[None, :]
    start_y, start_x = out_y * STRIDE - pad_top, out_x * STRIDE - pad_left
    x_ptrs = x_ptr + (((image * in_h).to(tl.int64) * in_w + start_x) * channels + offs_c)
    pdl_wait_and_trigger(USE_PDL)

    accs: tl.tuple = ()
    for _ in tl.static_range(BLOCK_W):
        accs += (tl.zeros([BLOCK_THREADS, VEC_SIZE], tl.float32),)
    # Each iteration loads the next one's operands. Otherwise ptxas moves each load down to its first use.
    COLUMN_COUNT: tl.constexpr = (BLOCK_W - 1) * STRIDE + KERNEL_W
    pixels = _load_pixels(x_ptrs, start_x, start_y, in_h, in_w, channels, dilation, COLUMN_COUNT)
    weights = _load_weights(w_ptr + offs_c, 0, channels, KERNEL_W)
    for next_row in tl.range(1, KERNEL_H + 1, loop_unroll_factor=UNROLL_FACTOR, num_stages=1):
        for tap in tl.static_range(KERNEL_W):
            weight = _to_fp32(weights[tap])
            sums: tl.tuple = ()
            for column in tl.static_range(BLOCK_W):
                sums += (tl.fma(_to_fp32(pixels[column * STRIDE + tap]), weight, accs[column]),)
            accs = sums
        y = tl.where(next_row < KERNEL_H, start_y + next_row * dilation, -1)
        pixels = _load_pixels(x_ptrs, start_x, y, in_h, in_w, channels, dilation, COLUMN_COUNT)
        weights = _load_weights(w_ptr + offs_c, tl.minimum(next_row, KERNEL_H - 1), channels, KERNEL_W)

    bias = tl.load(bias_scale_ptr + offs_c)
    scale = tl.load(bias_scale_ptr + channels + offs_c) if HAS_SCALE else tl.full(bias.shape, 1, tl.float32)
    out_ptrs = out_ptr + (((image * out_h + out_y).to(tl.int64) * out_w + out_x) * channels + offs_c)
    for column in tl.static_range(BLOCK_W):
        value = tl.fma(accs[column], scale, bias)
        output = apply_epilogue(value, activation_arguments, ACTIVATION, APPLY_RELU, out_ptr.dtype.element_ty)
        tl.store(out_ptrs + column * (dilation * channels), output, mask=out_x + column * dilation < out_w)


@triton.jit
def _load_pixels(
    x_ptrs: tl.tensor, start_x: tl.tensor, y: tl.tensor,
    in_h: tl.tensor, in_w: tl.tensor, channels: tl.tensor, dilation: tl.tensor, COLUMN_COUNT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return `COLUMN_COUNT` pixels of the rows `y`, `dilation` apart. `x_ptrs` point to the first ones in row 0."""
    ptrs = x_ptrs + (y * in_w).to(tl.int64) * channels
    pixels: tl.tuple = ()
    row_width = tl.where((y >= 0) & (y < in_h), in_w, 0).to(tl.uint32)
    for column in tl.static_range(COLUMN_COUNT):
        in_bounds = (start_x + column * dilation).to(tl.uint32) < row_width
        pixels += (tl.load(ptrs + column * (dilation * channels), mask=in_bounds, other=0),)
    return pixels


@triton.jit
def _load_weights(w_ptrs: tl.tensor, row: tl.tensor, channels: tl.tensor, KERNEL_W: tl.constexpr) -> tl.tuple:
    weights: tl.tuple = ()
    for tap in tl.static_range(KERNEL_W):
        weights += (tl.load(w_ptrs + (row * KERNEL_W + tap) * channels),)
    return weights


@triton.jit
def _divmod(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    quotient = (index.to(tl.uint32) // size.to(tl.uint32)).to(tl.int32)  # Unsigned division is faster.
    return quotient, index - quotient * size


@triton.jit
def _to_fp32(value: tl.tensor) -> tl.tensor:
    return upcast_int8(value).to(tl.float32)


@cache
def _get_chunk_size(channels: int, vec_size: int) -> int:
    """Return the fewest vectors that divide a pixel, span an L1 line of FP16 values, and are whole sectors."""
    return next((size for size in range(64, channels, 16) if channels % size == 0), channels) // vec_size


def run_depthwise(workspace: Workspace, params: DepthwiseParams, x: Tensor, output: Tensor) -> None:
    """Write the channels-last map `output` from the channels-last map `x`."""
    conv, (batch_size, channels, out_h, out_w) = params.conv, output.shape
    geometry, config = conv.geometry, get_depthwise_config(conv.geometry)
    strip_count = ceil_div(out_w, config.block_w * geometry.dilation) * geometry.dilation
    vector_count, chunk_size = channels // config.vec_size, _get_chunk_size(channels, config.vec_size)
    thread_count, block_threads = batch_size * strip_count * out_h * vector_count, 32 * config.num_warps
    workspace.launch(
        _depthwise_kernel, (ceil_div(thread_count, block_threads),), x, params.weight_by_tap, conv.bias_scale, output,
        thread_count=thread_count, chunk_size=chunk_size, chunk_count=vector_count // chunk_size,
        strip_count=strip_count, in_h=x.shape[2], in_w=x.shape[3], out_h=out_h, out_w=out_w,
        dilation=geometry.dilation, pad_top=geometry.pad_top, pad_left=geometry.pad_left,
        KERNEL_H=geometry.kernel_h, KERNEL_W=geometry.kernel_w, STRIDE=geometry.stride, **conv.epilogue_arguments,
        BLOCK_THREADS=block_threads, BLOCK_W=config.block_w, VEC_SIZE=config.vec_size,
        UNROLL_FACTOR=geometry.kernel_h if config.unroll_rows else 1, num_warps=config.num_warps,
    )  # fmt: skip
