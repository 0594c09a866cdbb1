"""A convolution with several groups on the tensor cores, as an implicit GEMM for each window of `GroupConvParams`."""

import math

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv import group_conv3x3
from fpn_trt.kernels.conv.activation import apply_epilogue
from fpn_trt.kernels.conv.configs import ConvConfig, ConvProblem, fit_config
from fpn_trt.kernels.conv.implicit_gemm import apply_scale_bias, conv_mainloop, get_tile_index, load_bias_scale
from fpn_trt.kernels.conv.mma_layout import acc_to_vectors, get_channel_permutation, get_vector_offsets
from fpn_trt.kernels.conv.variant_params import GroupConvParams
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

CONFIG = ConvConfig(128, 64, num_stages=3)


@triton.jit(do_not_specialize=["M", "in_h", "in_w", "out_h", "out_w", "reverse_order"])
def _group_conv_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_scale_ptr: tl.tensor, out_ptr: tl.tensor,
    M: tl.int32, in_h: tl.int32, in_w: tl.int32, out_h: tl.int32, out_w: tl.int32,
    reverse_order: tl.int32, activation_arguments: tl.tuple,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, GEOMETRY: tl.constexpr,
    WINDOW_SIZE: tl.constexpr, IN_STEP: tl.constexpr, OUT_STEP: tl.constexpr, IN_ALIGNMENT: tl.constexpr,
    APPLY_RELU: tl.constexpr, HAS_SCALE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WARPS_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one (BLOCK_M, BLOCK_N) tile of one window."""
    TILES_PER_WINDOW: tl.constexpr = (OUT_STEP + BLOCK_N - 1) // BLOCK_N
    GRID_N: tl.constexpr = (C_OUT + OUT_STEP - 1) // OUT_STEP * TILES_PER_WINDOW
    VEC_SIZE: tl.constexpr = min(8, BLOCK_N // 4)
    pid = get_tile_index(reverse_order)
    start_m, window = pid // GRID_N * BLOCK_M, pid % GRID_N // TILES_PER_WINDOW
    start_n = window * OUT_STEP + pid % TILES_PER_WINDOW * BLOCK_N
    start_k = tl.minimum(window * (IN_STEP // IN_ALIGNMENT), (C_IN - WINDOW_SIZE) // IN_ALIGNMENT) * IN_ALIGNMENT
    offs_m = start_m + tl.arange(0, BLOCK_M)
    offs_n = tl.minimum(start_n + get_channel_permutation(BLOCK_N, VEC_SIZE), C_OUT - 1)
    bias_scale = load_bias_scale(bias_scale_ptr, offs_n, C_OUT, HAS_SCALE)
    pdl_wait_and_trigger(USE_PDL)
    acc = conv_mainloop(
        x_ptr + start_k, w_ptr, None, offs_m, offs_m < M, offs_n, 0, in_h, in_w, out_h, out_w,
        C_IN=WINDOW_SIZE, GEOMETRY=GEOMETRY, BLOCK_K=BLOCK_K, SPLIT_K=1, OTHER_CHANNELS=C_IN - WINDOW_SIZE,
    )  # fmt: skip
    value = acc_to_vectors(apply_scale_bias(acc, bias_scale), VEC_SIZE, WARPS_M)
    output = apply_epilogue(value, activation_arguments, ACTIVATION, APPLY_RELU, out_ptr.dtype.element_ty)
    store_m, store_n = get_vector_offsets(BLOCK_M, BLOCK_N, VEC_SIZE, WARPS_M)
    store_m, store_n = start_m + store_m, start_n + store_n
    store_mask = (store_m < M) & (store_n < (window + 1) * OUT_STEP) & (store_n < C_OUT)
    tl.store(out_ptr + store_m.to(tl.int64) * C_OUT + store_n, output, mask=store_mask)


def run_group_conv(workspace: Workspace, params: GroupConvParams, x: Tensor, output: Tensor) -> None:
    """Write the channels-last map `output` from the channels-last map `x`."""
    if group_conv3x3.is_supported(workspace.device_info, params):
        group_conv3x3.run_group_conv3x3(workspace, params, x, output)
        return
    conv, row_count = params.conv, output.numel() // output.shape[1]
    config = fit_config(CONFIG, ConvProblem(conv))
    block_n = min(config.block_n, max(16, triton.next_power_of_2(params.out_step)))
    grid_n = ceil_div(conv.out_channels, params.out_step) * ceil_div(params.out_step, block_n)
    workspace.launch(
        _group_conv_kernel, (ceil_div(row_count, config.block_m) * grid_n,), x, conv.weight, conv.bias_scale, output,
        M=row_count, in_h=x.shape[2], in_w=x.shape[3], out_h=output.shape[2], out_w=output.shape[3],
        reverse_order=workspace.launcher.toggle_tile_order(),
        C_IN=x.shape[1], C_OUT=conv.out_channels, GEOMETRY=conv.geometry,
        WINDOW_SIZE=conv.in_channels, IN_STEP=params.in_step, OUT_STEP=params.out_step,
        IN_ALIGNMENT=math.gcd(16, params.in_step, x.shape[1] - conv.in_channels), **conv.epilogue_arguments,
        BLOCK_M=config.block_m, BLOCK_N=block_n, BLOCK_K=config.block_k_bytes // conv.weight.itemsize,
        WARPS_M=config.warps_m, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
