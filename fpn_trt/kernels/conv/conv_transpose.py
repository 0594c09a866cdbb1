"""A transposed convolution: the implicit GEMM of `TransposedConvParams`, whose epilogue scatters each pixel block."""

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.activation import apply_epilogue
from fpn_trt.kernels.conv.configs import ConvConfig, ConvProblem, fit_config
from fpn_trt.kernels.conv.implicit_gemm import (
    apply_scale_bias,
    conv_mainloop,
    get_tile_index,
    load_bias_scale,
    unravel_pixel_index,
)
from fpn_trt.kernels.conv.mma_layout import acc_to_vectors, get_channel_permutation, get_vector_offsets
from fpn_trt.kernels.conv.variant_params import TransposedConvParams
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

HOPPER_CONFIG = ConvConfig(128, 128, num_warps=8, num_stages=3)
GENERIC_CONFIG = ConvConfig(128, 64, block_k_bytes=64, num_warps=8)


@triton.jit(do_not_specialize=["M", "in_h", "in_w", "grid_h", "grid_w", "out_h", "out_w", "reverse_order"])
def _conv_transpose_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_scale_ptr: tl.tensor, out_ptr: tl.tensor,
    M: tl.int32, in_h: tl.int32, in_w: tl.int32, grid_h: tl.int32, grid_w: tl.int32, out_h: tl.int32, out_w: tl.int32,
    reverse_order: tl.int32, activation_arguments: tl.tuple,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, GEOMETRY: tl.constexpr,
    STRIDE: tl.constexpr, CROP_TOP: tl.constexpr, CROP_LEFT: tl.constexpr,
    APPLY_RELU: tl.constexpr, HAS_SCALE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WARPS_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one (BLOCK_M, BLOCK_N) tile. The GEMM's rows are the `grid_h` x `grid_w` pixel blocks of each image."""
    N: tl.constexpr = STRIDE * STRIDE * C_OUT
    GRID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    VEC_SIZE: tl.constexpr = min(8, BLOCK_N // 4)
    pid = get_tile_index(reverse_order)
    start_m, start_n = pid // GRID_N * BLOCK_M, pid % GRID_N * BLOCK_N
    offs_m = start_m + tl.arange(0, BLOCK_M)
    offs_n = tl.minimum(start_n + get_channel_permutation(BLOCK_N, VEC_SIZE), N - 1)
    bias_scale = load_bias_scale(bias_scale_ptr, offs_n, N, HAS_SCALE)
    pdl_wait_and_trigger(USE_PDL)
    acc = conv_mainloop(
        x_ptr, w_ptr, None, offs_m, offs_m < M, offs_n, 0, in_h, in_w, grid_h, grid_w,
        C_IN=C_IN, GEOMETRY=GEOMETRY, BLOCK_K=BLOCK_K, SPLIT_K=1,
    )  # fmt: skip
    value = acc_to_vectors(apply_scale_bias(acc, bias_scale), VEC_SIZE, WARPS_M)
    output = apply_epilogue(value, activation_arguments, ACTIVATION, APPLY_RELU, out_ptr.dtype.element_ty)
    store_m, store_n = get_vector_offsets(BLOCK_M, BLOCK_N, VEC_SIZE, WARPS_M)
    store_m, store_n = start_m + store_m, start_n + store_n
    image, block_y, block_x = unravel_pixel_index(store_m, grid_h, grid_w)
    phase = store_n // C_OUT
    y, x = block_y * STRIDE + phase // STRIDE - CROP_TOP, block_x * STRIDE + phase % STRIDE - CROP_LEFT
    store_mask = (store_m < M) & (store_n < N) & (y >= 0) & (y < out_h) & (x >= 0) & (x < out_w)
    pixel = (image * out_h + y).to(tl.int64) * out_w + x
    tl.store(out_ptr + ((pixel - phase) * C_OUT + store_n), output, mask=store_mask)


def run_conv_transpose(workspace: Workspace, params: TransposedConvParams, x: Tensor, output: Tensor) -> None:
    """Write the channels-last map `output` from the channels-last map `x`."""
    conv, (batch_size, block_channels, grid_h, grid_w) = params.conv, params.conv.get_output_shape(x)
    use_wide_tile = workspace.device_info.is_hopper and conv.in_channels >= 64  # With a shorter K it spills.
    config = fit_config(HOPPER_CONFIG if use_wide_tile else GENERIC_CONFIG, ConvProblem(conv))
    row_count = batch_size * grid_h * grid_w
    workspace.launch(
        _conv_transpose_kernel, (ceil_div(row_count, config.block_m) * ceil_div(block_channels, config.block_n),),
        x, conv.weight, conv.bias_scale, output,
        M=row_count, in_h=x.shape[2], in_w=x.shape[3], grid_h=grid_h, grid_w=grid_w,
        out_h=output.shape[2], out_w=output.shape[3], reverse_order=workspace.launcher.toggle_tile_order(),
        C_IN=conv.in_channels, C_OUT=output.shape[1], GEOMETRY=conv.geometry,
        STRIDE=params.stride, CROP_TOP=params.crop[0], CROP_LEFT=params.crop[1], **conv.epilogue_arguments,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k_bytes // conv.weight.itemsize,
        WARPS_M=config.warps_m, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
