"""A ResNet bottleneck as one kernel: its 3x3, its expanding 1x1, the residual add, and the next block's reducing 1x1.

A program takes `BLOCK_M` pixels. The 3x3's result stays in registers, and the expanded map is computed from it in tiles
of `BLOCK_N` channels. Each tile is stored and at once fed to the next block's 1x1, so the expanded map is read once
instead of twice. All weights and maps have one type, FP16 or INT8.

`WARPS_N` must be 1 with a downsample or a next 1x1.
"""

import triton
import triton.language as tl

from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.kernels.conv.implicit_gemm import (
    add_residual,
    apply_scale_bias,
    conv_mainloop,
    dot_pointwise,
    get_tile_index,
    load_bias_scale,
    unravel_pixel_index,
)
from fpn_trt.kernels.conv.mma_layout import (
    acc_to_vectors,
    downcast_output,
    get_channel_permutation,
    get_vector_offsets,
    unpermute_channels,
    vectors_to_operand,
)
from fpn_trt.kernels.conv.operands import BottleneckOperands
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div


@triton.jit(do_not_specialize=["M", "in_h", "in_w", "out_h", "out_w", "residual_h", "residual_w", "reverse_order"])
def _bottleneck_kernel(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, out_ptr: tl.tensor, next_out_ptr: tl.tensor,
    mid_w_ptr: tl.tensor, mid_bias_scale_ptr: tl.tensor, expand_w_ptr: tl.tensor, expand_bias_scale_ptr: tl.tensor,
    downsample_w_ptr: tl.tensor, downsample_bias_scale_ptr: tl.tensor,
    next_w_ptr: tl.tensor, next_bias_scale_ptr: tl.tensor,
    M: tl.int32, in_h: tl.int32, in_w: tl.int32, out_h: tl.int32, out_w: tl.int32,
    residual_h: tl.int32, residual_w: tl.int32, residual_scale: tl.float32, reverse_order: tl.int32,
    C_MID: tl.constexpr, C_OUT: tl.constexpr, C_NEXT: tl.constexpr, GEOMETRY: tl.constexpr,
    DOWNSAMPLE_C_IN: tl.constexpr, DOWNSAMPLE_STRIDE: tl.constexpr,
    MID_RELU: tl.constexpr, EXPAND_RELU: tl.constexpr, NEXT_RELU: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    NUM_STAGES_EXPAND: tl.constexpr, WARPS_M: tl.constexpr, WARPS_N: tl.constexpr, MMA_SYNC: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    IS_INT8: tl.constexpr = tl.int8 == DTYPE
    K_WIDTH: tl.constexpr = 4 if IS_INT8 else 2  # Elements in a 32-bit register.
    VEC_SIZE: tl.constexpr = min(4 * K_WIDTH, BLOCK_N // (4 * WARPS_N))
    start_m = get_tile_index(reverse_order) * BLOCK_M
    offs_m, offs_mid = start_m + tl.arange(0, BLOCK_M), get_channel_permutation(C_MID, K_WIDTH)
    mask_m = offs_m < M
    mid_bias_scale = load_bias_scale(mid_bias_scale_ptr, offs_mid, C_MID, IS_INT8)
    pdl_wait_and_trigger(USE_PDL)
    mid_acc = conv_mainloop(
        x_ptr, mid_w_ptr, None, offs_m, mask_m, offs_mid, 0, in_h, in_w, out_h, out_w,
        C_IN=C_MID, GEOMETRY=GEOMETRY, BLOCK_K=BLOCK_K, SPLIT_K=1, MMA_SYNC=MMA_SYNC,
    )  # fmt: skip
    mid = downcast_output(unpermute_channels(apply_scale_bias(mid_acc, mid_bias_scale), K_WIDTH), MID_RELU, DTYPE)

    if downsample_w_ptr is not None:
        offs_in, residual_m = tl.arange(0, DOWNSAMPLE_C_IN), offs_m.to(tl.int64)
        if DOWNSAMPLE_STRIDE > 1:
            image, y, x = unravel_pixel_index(offs_m, out_h, out_w)
            residual_m = (image * residual_h + y * DOWNSAMPLE_STRIDE).to(tl.int64) * residual_w + x * DOWNSAMPLE_STRIDE
        block_input_ptrs = residual_ptr + residual_m[:, None] * DOWNSAMPLE_C_IN + offs_in[None, :]
        block_input = tl.load(block_input_ptrs, mask=mask_m[:, None], other=0)
    if next_w_ptr is not None:
        next_acc, offs_next = tl.zeros([BLOCK_M, C_NEXT], mid_acc.dtype), get_channel_permutation(C_NEXT, VEC_SIZE)
    store_m, store_n = get_vector_offsets(BLOCK_M, BLOCK_N, VEC_SIZE, WARPS_M, WARPS_N)
    store_m, store_mask = (start_m + store_m).to(tl.int64), start_m + store_m < M
    # With `mma.sync`, Triton gives each warp whole rows only if a loop's products depend on a common operation in it.
    # That is the multiplication by `INDEX_SCALE`. Without it, each tile would pass through shared memory twice.
    INDEX_SCALE: tl.constexpr = BLOCK_N if MMA_SYNC else 1
    for index in tl.range(0, C_OUT // INDEX_SCALE, BLOCK_N // INDEX_SCALE, num_stages=NUM_STAGES_EXPAND):
        start_n = index * INDEX_SCALE
        offs_n = start_n + get_channel_permutation(BLOCK_N, VEC_SIZE, WARPS_N)
        offs = store_m * C_OUT + start_n + store_n
        acc = dot_pointwise(mid, expand_w_ptr, None, tl.arange(0, C_MID), offs_n, C_MID)
        if downsample_w_ptr is None:
            residual = tl.load(residual_ptr + offs, mask=store_mask, other=0)
        elif IS_INT8:  # The graph quantizes the residual branch, so the kernel must too.
            branch = dot_pointwise(block_input, downsample_w_ptr, None, offs_in, offs_n, DOWNSAMPLE_C_IN)
            branch_output = apply_scale_bias(branch, load_bias_scale(downsample_bias_scale_ptr, offs_n, C_OUT, True))
            residual = downcast_output(acc_to_vectors(branch_output, VEC_SIZE, WARPS_M), False, DTYPE)
        else:
            acc = dot_pointwise(block_input, downsample_w_ptr, acc, offs_in, offs_n, DOWNSAMPLE_C_IN)
            acc += tl.load(downsample_bias_scale_ptr + offs_n)[None, :]
        bias_scale = load_bias_scale(expand_bias_scale_ptr, offs_n, C_OUT, IS_INT8)
        value = acc_to_vectors(apply_scale_bias(acc, bias_scale), VEC_SIZE, WARPS_M, WARPS_N)
        if IS_INT8:
            value = add_residual(value, residual, residual_scale)
        elif downsample_w_ptr is None:
            value += residual.to(tl.float32)
        output = downcast_output(value, EXPAND_RELU, DTYPE)
        tl.store(out_ptr + offs, output, mask=store_mask)
        if next_w_ptr is not None:
            operand = vectors_to_operand(output, BLOCK_M, K_WIDTH, WARPS_M)
            next_acc = dot_pointwise(operand, next_w_ptr, next_acc, start_n + tl.arange(0, BLOCK_N), offs_next, C_OUT)
    if next_w_ptr is not None:
        next_bias_scale = load_bias_scale(next_bias_scale_ptr, offs_next, C_NEXT, IS_INT8)
        next_value = acc_to_vectors(apply_scale_bias(next_acc, next_bias_scale), VEC_SIZE, WARPS_M)
        next_m, next_n = get_vector_offsets(BLOCK_M, C_NEXT, VEC_SIZE, WARPS_M)
        next_ptrs = next_out_ptr + ((start_m + next_m).to(tl.int64) * C_NEXT + next_n)
        tl.store(next_ptrs, downcast_output(next_value, NEXT_RELU, DTYPE), mask=start_m + next_m < M)


def launch_bottleneck(workspace: Workspace, operands: BottleneckOperands, config: ConvConfig) -> None:
    (mid, expand, downsample, next_reduce), x, residual, output, next_output = operands
    row_count = output.numel() // expand.out_channels
    workspace.launch(
        _bottleneck_kernel, (ceil_div(row_count, config.block_m),), x, residual, output, next_output,
        mid_w_ptr=mid.weight, mid_bias_scale_ptr=mid.bias_scale,
        expand_w_ptr=expand.weight, expand_bias_scale_ptr=expand.bias_scale,
        downsample_w_ptr=downsample and downsample.weight,
        downsample_bias_scale_ptr=downsample and downsample.bias_scale,
        next_w_ptr=next_reduce and next_reduce.operand_order_weight,
        next_bias_scale_ptr=next_reduce and next_reduce.bias_scale,
        M=row_count, in_h=x.shape[2], in_w=x.shape[3], out_h=output.shape[2], out_w=output.shape[3],
        residual_h=residual.shape[2], residual_w=residual.shape[3], residual_scale=expand.residual_scale,
        reverse_order=workspace.launcher.toggle_tile_order(),
        C_MID=mid.out_channels, C_OUT=expand.out_channels, C_NEXT=next_reduce and next_reduce.out_channels,
        GEOMETRY=mid.geometry, DOWNSAMPLE_C_IN=downsample and downsample.in_channels,
        DOWNSAMPLE_STRIDE=downsample and downsample.geometry.stride,
        MID_RELU=mid.relu, EXPAND_RELU=expand.relu, NEXT_RELU=next_reduce and next_reduce.relu,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k_bytes // mid.weight.itemsize,
        NUM_STAGES_EXPAND=config.num_stages_expand, WARPS_M=config.warps_m, WARPS_N=config.warps_n,
        MMA_SYNC=config.use_mma_sync, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
