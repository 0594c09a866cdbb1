"""The portable convolution: an implicit GEMM in FP16 or INT8, with the following layers fused into its epilogue.

A grouped launch runs convolutions of one signature on several feature maps, so that a pyramid's small levels need no
launches of their own.
"""

import triton
import triton.language as tl

from fpn_trt.kernels.conv.activation import apply_activation
from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.kernels.conv.implicit_gemm import (
    add_residual,
    apply_scale_bias,
    conv_mainloop,
    dot_pointwise,
    get_nchw_offsets,
    get_tile_index,
    get_upsampled_index,
    load_bias_scale,
    prefetch_weight,
)
from fpn_trt.kernels.conv.mma_layout import (
    acc_to_vectors,
    downcast_output,
    flatten_in_thread_order,
    get_channel_permutation,
    get_vector_offsets,
)
from fpn_trt.kernels.conv.operands import ConvOperands, TileRange
from fpn_trt.kernels.launch.grouped import get_group_index, pack_sizes, select_item, select_size
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div


@triton.jit(do_not_specialize=["batch_size", "residual_h", "residual_w", "first_tile", "reverse_order"])
def _conv2d_kernel(
    x_ptrs: tl.tuple, w_ptrs: tl.tuple, bias_scale_ptrs: tl.tuple, out_ptrs: tl.tuple,
    residual_ptr: tl.tensor, downsample_w_ptr: tl.tensor, downsample_bias_scale_ptr: tl.tensor,
    predictor_w_ptrs: tl.tuple, predictor_bias_ptrs: tl.tuple,
    tile_offsets: tl.tuple, in_heights: tl.tuple, in_widths: tl.tuple, out_heights: tl.tuple, out_widths: tl.tuple,
    batch_size: tl.int32, residual_h: tl.int32, residual_w: tl.int32, residual_scale: tl.float32,
    first_tile: tl.int32, reverse_order: tl.int32, activation_arguments: tl.tuple,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, GEOMETRY: tl.constexpr,
    DOWNSAMPLE_C_IN: tl.constexpr, DOWNSAMPLE_GEOMETRY: tl.constexpr, PREDICTOR_C_OUT: tl.constexpr,
    APPLY_RELU: tl.constexpr, HAS_SCALE: tl.constexpr, UPSAMPLE_RESIDUAL: tl.constexpr, OUT_NCHW: tl.constexpr,
    ACTIVATION: tl.constexpr, ACTIVATE_FIRST: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLIT_K: tl.constexpr,
    WARPS_M: tl.constexpr, WARPS_N: tl.constexpr, MMA_SYNC: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one (BLOCK_M, BLOCK_N) tile of one feature map. Each tuple has an item for each map; see
    `ConvOperands`.
    """
    GRID_N: tl.constexpr = (C_OUT + BLOCK_N - 1) // BLOCK_N
    OUT_DTYPE: tl.constexpr = out_ptrs[0].dtype.element_ty
    IS_VECTORIZED: tl.constexpr = predictor_w_ptrs is None and not OUT_NCHW
    THREAD_COLUMNS: tl.constexpr = max(2, BLOCK_N // (4 * WARPS_N))
    VEC_SIZE: tl.constexpr = min(128 // OUT_DTYPE.primitive_bitwidth, THREAD_COLUMNS) if IS_VECTORIZED else 2
    pid = get_tile_index(reverse_order)
    group, pid_m = get_group_index(tile_offsets, first_tile + pid // GRID_N)
    out_h, out_w = select_size(out_heights, group), select_size(out_widths, group)
    M, start_m, start_n = batch_size * out_h * out_w, pid_m * BLOCK_M, pid % GRID_N * BLOCK_N
    offs_m, offs_n = start_m + tl.arange(0, BLOCK_M), start_n + get_channel_permutation(BLOCK_N, VEC_SIZE, WARPS_N)
    store_m, store_n = get_vector_offsets(BLOCK_M, BLOCK_N, VEC_SIZE, WARPS_M, WARPS_N)
    store_m, store_n = start_m + store_m, start_n + store_n
    mask_m, store_mask = offs_m < M, store_m < M
    if C_OUT % BLOCK_N != 0:
        offs_n, store_mask = tl.minimum(offs_n, C_OUT - 1), store_mask & (store_n < C_OUT)
    # The epilogue's loads are issued before the main loop, which hides their latency.
    bias_scale = load_bias_scale(select_item(bias_scale_ptrs, group), offs_n, C_OUT, HAS_SCALE)
    if downsample_w_ptr is not None:
        downsample_bias_scale = load_bias_scale(downsample_bias_scale_ptr, offs_n, C_OUT, HAS_SCALE)
    if USE_PDL and len(w_ptrs) == 1:
        prefetch_weight(w_ptrs[0], C_OUT * C_IN * GEOMETRY.kernel_h * GEOMETRY.kernel_w)
    pdl_wait_and_trigger(USE_PDL)

    acc, residual = None, None
    if downsample_w_ptr is not None:
        acc = conv_mainloop(
            residual_ptr, downsample_w_ptr, None, offs_m, mask_m, offs_n, 0, residual_h, residual_w, out_h, out_w,
            C_IN=DOWNSAMPLE_C_IN, GEOMETRY=DOWNSAMPLE_GEOMETRY, BLOCK_K=BLOCK_K, SPLIT_K=1, MMA_SYNC=MMA_SYNC,
        )  # fmt: skip
        if HAS_SCALE:  # The graph quantizes the residual branch, so the kernel must too.
            residual = acc_to_vectors(apply_scale_bias(acc, downsample_bias_scale), VEC_SIZE, WARPS_M, WARPS_N)
            acc, residual = None, downcast_output(residual, False, residual_ptr.dtype.element_ty)
        else:
            bias_scale = bias_scale[0] + downsample_bias_scale[0], bias_scale[1]
    elif residual_ptr is not None:
        residual_m = store_m.to(tl.int64)
        if UPSAMPLE_RESIDUAL:
            residual_m = get_upsampled_index(store_m, out_h, out_w, residual_h, residual_w)
        residual = tl.load(residual_ptr + residual_m * C_OUT + store_n, mask=store_mask, other=0)
    acc = conv_mainloop(
        select_item(x_ptrs, group), select_item(w_ptrs, group), acc, offs_m, mask_m, offs_n,
        tl.program_id(1) if SPLIT_K > 1 else 0, select_size(in_heights, group), select_size(in_widths, group),
        out_h, out_w, C_IN=C_IN, GEOMETRY=GEOMETRY, BLOCK_K=BLOCK_K, SPLIT_K=SPLIT_K, MMA_SYNC=MMA_SYNC,
    )  # fmt: skip

    out_ptr = select_item(out_ptrs, group)
    if SPLIT_K > 1:
        offs = (store_m.to(tl.int64) * SPLIT_K + tl.program_id(1)) * C_OUT + store_n
        tl.store(out_ptr + offs, acc_to_vectors(acc, VEC_SIZE, WARPS_M, WARPS_N), mask=store_mask)
    elif OUT_NCHW:
        output = apply_activation(apply_scale_bias(acc, bias_scale), activation_arguments, ACTIVATION)
        output = downcast_output(output, APPLY_RELU, tl.float16)
        _store_nchw(out_ptr, output, offs_m, start_n, M, out_h * out_w, C_OUT, BLOCK_N, WARPS_M, WARPS_N)
    elif predictor_w_ptrs is None:
        output = acc_to_vectors(apply_scale_bias(acc, bias_scale), VEC_SIZE, WARPS_M, WARPS_N)
        if ACTIVATE_FIRST:
            output = apply_activation(output, activation_arguments, ACTIVATION)
        if residual is not None:
            output = add_residual(output, residual, residual_scale)
        if not ACTIVATE_FIRST:
            output = apply_activation(output, activation_arguments, ACTIVATION)
        output = downcast_output(output, APPLY_RELU, OUT_DTYPE)
        tl.store(out_ptr + store_m.to(tl.int64) * C_OUT + store_n, output, mask=store_mask)
    else:
        offs_p = tl.arange(0, PREDICTOR_C_OUT)
        hidden = downcast_output(apply_scale_bias(acc, bias_scale), APPLY_RELU, tl.float16)
        logits = dot_pointwise(hidden, select_item(predictor_w_ptrs, group), None, tl.arange(0, BLOCK_N), offs_p, C_OUT)
        predictor_bias = load_bias_scale(select_item(predictor_bias_ptrs, group), offs_p, PREDICTOR_C_OUT, False)
        output = apply_scale_bias(logits, predictor_bias).to(tl.float16)
        tl.store(out_ptr + offs_m.to(tl.int64)[:, None] * PREDICTOR_C_OUT + offs_p[None, :], output, mask_m[:, None])


@triton.jit
def _store_nchw(
    out_ptr: tl.tensor, tile: tl.tensor,
    offs_m: tl.tensor, start_n: tl.tensor, M: tl.tensor, plane_size: tl.tensor,
    C_OUT: tl.constexpr, BLOCK_N: tl.constexpr, WARPS_M: tl.constexpr, WARPS_N: tl.constexpr,
) -> None:  # fmt: skip
    """Store `tile` straight from the MMA layout, in which a warp holds eight consecutive pixels of four channels."""
    offs_n = start_n + tl.arange(0, BLOCK_N)
    offs = get_nchw_offsets(offs_m, offs_n, plane_size, C_OUT)
    mask = tl.broadcast_to((offs_m < M)[:, None], tile.shape)
    if C_OUT % BLOCK_N != 0:
        mask &= (offs_n < C_OUT)[None, :]
    ptrs = out_ptr + flatten_in_thread_order(offs, WARPS_M, WARPS_N)
    tl.store(
        ptrs, flatten_in_thread_order(tile, WARPS_M, WARPS_N), mask=flatten_in_thread_order(mask, WARPS_M, WARPS_N)
    )


def launch_conv2d(workspace: Workspace, operands: ConvOperands, config: ConvConfig, tiles: TileRange) -> None:
    conv, downsample, inputs = operands.convs[0], operands.downsample, operands.inputs
    workspace.launch(
        _conv2d_kernel, (tiles.count * ceil_div(conv.out_channels, config.block_n), config.split_k),
        x_ptrs=tuple(inputs), w_ptrs=tuple(item.weight for item in operands.convs), out_ptrs=tuple(operands.outputs),
        downsample_w_ptr=downsample and downsample.weight,
        in_heights=pack_sizes(x.shape[2] for x in inputs), in_widths=pack_sizes(x.shape[3] for x in inputs),
        **operands.get_common_arguments(tiles),
        C_IN=conv.in_channels, C_OUT=conv.out_channels, GEOMETRY=conv.geometry,
        DOWNSAMPLE_C_IN=downsample and downsample.in_channels, DOWNSAMPLE_GEOMETRY=downsample and downsample.geometry,
        PREDICTOR_C_OUT=operands.predictors[0].out_channels if operands.predictors else None,
        APPLY_RELU=conv.relu, HAS_SCALE=conv.has_scale,
        UPSAMPLE_RESIDUAL=operands.upsample_residual, OUT_NCHW=operands.out_nchw,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k_bytes // conv.weight.itemsize,
        SPLIT_K=config.split_k, WARPS_M=config.warps_m, WARPS_N=config.warps_n, MMA_SYNC=config.use_mma_sync,
        num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
