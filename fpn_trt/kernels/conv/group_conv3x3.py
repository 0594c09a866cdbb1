"""A 3x3 stride-1 convolution with groups of up to 32 channels, as ResNeXts and small RegNets have.

An implicit GEMM reads each pixel from L2 once for each tap, and with so few channels that takes longer than the
products. Here a program iterates down the rows of 64 columns of one window. It keeps three input rows in registers, as
the tensor cores' A operands, so it loads a row once for each column shift, and L1 serves two of those three loads.
The window's weights stay in shared memory, which needs `wgmma`. Channel counts are run-time arguments.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.activation import apply_epilogue
from fpn_trt.kernels.conv.implicit_gemm import apply_scale_bias, load_bias_scale, unravel_pixel_index
from fpn_trt.kernels.conv.mma_layout import (
    acc_to_vectors,
    get_channel_permutation,
    get_vector_offsets,
    upcast_int8,
    vectors_to_operand,
)
from fpn_trt.kernels.conv.params import ConvGeometry
from fpn_trt.kernels.conv.variant_params import WINDOW_SIZE, GroupConvParams
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

GEOMETRY = ConvGeometry(3, 3, 1, 1, 1, 1, 1, 1)
BLOCK_M = 64
PROGRAMS_PER_SM = {torch.float16: 3, torch.int8: 2}  # As many as the registers allow, by input type.
MIN_STRIP_H = 3  # A strip loads two more rows than it computes.


@triton.jit
def _load_row(
    x_ptrs: tl.tensor, x: tl.tensor, y: tl.tensor, stop_y: tl.tensor, width: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the pixels left of, at and right of the columns `x` in the rows `y`. `x_ptrs` point into row 0."""
    ptrs, in_bounds = x_ptrs + (y * width).to(tl.int64) * channels, (y >= 0) & (y < stop_y)
    left = tl.load(ptrs - channels, mask=in_bounds & (x > 0), other=0)
    center = tl.load(ptrs, mask=in_bounds, other=0)
    return left, center, tl.load(ptrs + channels, mask=in_bounds & (x + 1 < width), other=0)


_RUN_TIME_INTEGERS = (
    "column_count strip_count strip_h height width window_count in_vectors out_vectors in_step out_step"
)


@triton.jit(do_not_specialize=_RUN_TIME_INTEGERS.split())
def _group_conv3x3_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_scale_ptr: tl.tensor, out_ptr: tl.tensor,
    column_count: tl.int32, strip_count: tl.int32, strip_h: tl.int32, height: tl.int32, width: tl.int32,
    window_count: tl.int32, in_vectors: tl.int32, out_vectors: tl.int32, in_step: tl.int32, out_step: tl.int32,
    activation_arguments: tl.tuple,
    APPLY_RELU: tl.constexpr, HAS_SCALE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `BLOCK_M` columns of `strip_h` rows. Columns are numbered over all strips of all images.

    Channel counts and steps are in vectors of 8 channels, from which Triton infers their alignment.
    """
    WARPS_M: tl.constexpr = BLOCK_M // 16
    window, c_in, c_out = tl.program_id(0) % window_count, 8 * in_vectors, 8 * out_vectors
    start_k, start_n = 8 * tl.minimum(window * in_step, in_vectors - BLOCK_N // 8), 8 * window * out_step
    offs_n = tl.minimum(start_n + get_channel_permutation(BLOCK_N, 8), c_out - 1)
    w_ptrs = w_ptr + (offs_n[None, :] * (9 * BLOCK_N) + tl.arange(0, BLOCK_N)[:, None])
    weights: tl.tuple = ()
    for tap in tl.static_range(9):
        weights += (tl.load(w_ptrs + tap * BLOCK_N),)
    bias_scale = load_bias_scale(bias_scale_ptr, offs_n, c_out, HAS_SCALE)
    offs_m, offs_c = get_vector_offsets(BLOCK_M, BLOCK_N, 8, WARPS_M)
    # Surplus threads repeat the last column.
    column = tl.minimum(tl.program_id(0) // window_count * BLOCK_M + offs_m, column_count - 1)
    image, strip, x = unravel_pixel_index(column, strip_count, width)
    first_pixel, start_y = (image * height).to(tl.int64) * width + x, strip * strip_h
    x_ptrs, out_ptrs = (
        x_ptr + (first_pixel * c_in + start_k + offs_c),
        out_ptr + (first_pixel * c_out + start_n + offs_c),
    )
    mask_c = (offs_c < 8 * out_step) & (start_n + offs_c < c_out)
    stop_y = tl.minimum(start_y + strip_h + 1, height)
    pdl_wait_and_trigger(USE_PDL)

    top = _load_row(x_ptrs, x, start_y - 1, stop_y, width, c_in)
    middle = _load_row(x_ptrs, x, start_y, stop_y, width, c_in)
    bottom = _load_row(x_ptrs, x, start_y + 1, stop_y, width, c_in)
    row = 0
    while row < strip_h:  # Triton 3.6's interpreter takes no tensor as the end of a range.
        y = start_y + row
        prefetched = _load_row(x_ptrs, x, y + 2, stop_y, width, c_in)
        pixels, acc = top + middle + bottom, tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for tap in tl.static_range(9):
            acc = tl.dot(vectors_to_operand(upcast_int8(pixels[tap]), BLOCK_M, 2, WARPS_M), weights[tap], acc)
        value = acc_to_vectors(apply_scale_bias(acc, bias_scale), 8, WARPS_M)
        output = apply_epilogue(value, activation_arguments, ACTIVATION, APPLY_RELU, out_ptr.dtype.element_ty)
        tl.store(out_ptrs + (y * width).to(tl.int64) * c_out, output, mask=mask_c & (y < height))
        top, middle, bottom, row = middle, bottom, prefetched, row + 1


def is_supported(device_info: DeviceInfo, params: GroupConvParams) -> bool:
    fits_tile = params.conv.in_channels == WINDOW_SIZE and params.out_step <= WINDOW_SIZE
    return device_info.is_hopper and fits_tile and params.conv.geometry == GEOMETRY


def run_group_conv3x3(workspace: Workspace, params: GroupConvParams, x: Tensor, output: Tensor) -> None:
    """Run in one wave of programs if possible, with strips as short as that allows."""
    batch_size, out_channels, height, width = output.shape
    window_count = ceil_div(out_channels, params.out_step)
    columns_per_wave = PROGRAMS_PER_SM[x.dtype] * workspace.device_info.sm_count // window_count * BLOCK_M
    strip_h = max(MIN_STRIP_H, ceil_div(height, max(1, columns_per_wave // max(1, batch_size * width))))
    strip_count = ceil_div(height, strip_h)
    column_count = batch_size * strip_count * width
    workspace.launch(
        _group_conv3x3_kernel, (ceil_div(column_count, BLOCK_M) * window_count,),
        x, params.fp16_operand_weight, params.conv.bias_scale, output,
        column_count=column_count, strip_count=strip_count, strip_h=strip_h, height=height, width=width,
        window_count=window_count, in_vectors=x.shape[1] // 8, out_vectors=out_channels // 8,
        in_step=params.in_step // 8, out_step=params.out_step // 8, **params.conv.epilogue_arguments,
        BLOCK_M=BLOCK_M, BLOCK_N=WINDOW_SIZE, num_warps=BLOCK_M // 16, num_stages=1,
    )  # fmt: skip
