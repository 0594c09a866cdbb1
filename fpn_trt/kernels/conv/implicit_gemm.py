"""The main loop and the epilogue steps that the convolution kernels share.

A convolution is a GEMM in which M is the output pixels of a batch, N the output channels, and K the kernel's taps times
the input channels. Accumulators are FP32 for FP16 inputs, and INT32 for INT8 inputs.
"""

import triton
import triton.language as tl

from fpn_trt.kernels.conv.mma_layout import INTERPRETED, upcast_int8


@triton.jit
def unravel_pixel_index(
    offs_m: tl.tensor, out_h: tl.tensor, out_w: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the image index, y and x of pixels that are numbered over a batch."""
    index, height, width = (
        offs_m.to(tl.uint32),
        out_h.to(tl.uint32),
        out_w.to(tl.uint32),
    )  # Unsigned division is faster.
    row = index // width
    return (row // height).to(tl.int32), (row % height).to(tl.int32), (index % width).to(tl.int32)


@triton.jit
def get_upsampled_index(
    offs_m: tl.tensor, out_h: tl.tensor, out_w: tl.tensor, in_h: tl.tensor, in_w: tl.tensor
) -> tl.tensor:
    """Return the input pixel that torch's nearest-neighbor resize reads for each output pixel of `offs_m`."""
    image, y, x = unravel_pixel_index(offs_m, out_h, out_w)
    y = tl.minimum((y * tl.div_rn(in_h.to(tl.float32), out_h.to(tl.float32))).to(tl.int32), in_h - 1)
    x = tl.minimum((x * tl.div_rn(in_w.to(tl.float32), out_w.to(tl.float32))).to(tl.int32), in_w - 1)
    return (image * in_h + y).to(tl.int64) * in_w + x


@triton.jit
def _get_tap_mask(
    start: tl.tensor, size: tl.tensor, TAP_COUNT: tl.constexpr, DILATION: tl.constexpr, BIT_STRIDE: tl.constexpr
) -> tl.tensor:
    """Return one bit, `BIT_STRIDE` bits apart, for each tap along one dimension that is in bounds."""
    bits = tl.zeros_like(start)
    for tap in tl.static_range(TAP_COUNT):
        bits += tl.where((start + tap * DILATION).to(tl.uint32) < size.to(tl.uint32), 1 << tap * BIT_STRIDE, 0)
    return bits


@triton.jit
def conv_mainloop(
    x_ptr: tl.tensor, w_ptr: tl.tensor, acc: tl.tensor,
    offs_m: tl.tensor, mask_m: tl.tensor, offs_n: tl.tensor, pid_k: tl.tensor,
    in_h: tl.tensor, in_w: tl.tensor, out_h: tl.tensor, out_w: tl.tensor,
    C_IN: tl.constexpr, GEOMETRY: tl.constexpr,
    BLOCK_K: tl.constexpr, SPLIT_K: tl.constexpr, OTHER_CHANNELS: tl.constexpr = 0, MMA_SYNC: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Return `acc`, which may be None, plus the (BLOCK_M, BLOCK_N) product over split `pid_k` of K.

    `GEOMETRY` is a `ConvGeometry`. A pixel also has `OTHER_CHANNELS` channels that this product does not read.
    """
    KERNEL_H: tl.constexpr = GEOMETRY.kernel_h
    KERNEL_W: tl.constexpr = GEOMETRY.kernel_w
    STRIDE: tl.constexpr = GEOMETRY.stride
    DILATION: tl.constexpr = GEOMETRY.dilation
    PADDING: tl.constexpr = GEOMETRY.pad_top + GEOMETRY.pad_left + GEOMETRY.pad_bottom + GEOMETRY.pad_right
    IS_POINTWISE: tl.constexpr = KERNEL_H * KERNEL_W * STRIDE + PADDING == 1
    K_TILES_PER_TAP: tl.constexpr = (C_IN + BLOCK_K - 1) // BLOCK_K
    K_TILES: tl.constexpr = KERNEL_H * KERNEL_W * K_TILES_PER_TAP // SPLIT_K
    if IS_POINTWISE:
        first_pixel, tap_mask = offs_m.to(tl.int64), mask_m.to(tl.int32)
    else:
        image, y, x = unravel_pixel_index(offs_m, out_h, out_w)
        y, x = y * STRIDE - GEOMETRY.pad_top, x * STRIDE - GEOMETRY.pad_left
        first_pixel = (image * in_h + y).to(tl.int64) * in_w + x
        # One bit for each tap that is in bounds, so that the loop tests a bit instead of four bounds.
        tap_mask = tl.where(mask_m, _get_tap_mask(x, in_w, KERNEL_W, DILATION, 1), 0)
        tap_mask *= _get_tap_mask(y, in_h, KERNEL_H, DILATION, KERNEL_W)
    offs_k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + (first_pixel[:, None] * (C_IN + OTHER_CHANNELS) + offs_k[None, :])
    w_ptrs = w_ptr + (offs_n[None, :] * (KERNEL_H * KERNEL_W * C_IN) + offs_k[:, None])
    if acc is None:
        ACC_DTYPE: tl.constexpr = tl.int32 if x_ptr.dtype.element_ty == tl.int8 else tl.float32
        acc = tl.zeros([offs_m.shape[0], offs_n.shape[0]], ACC_DTYPE)
    # ptxas takes seconds to unroll a loop of 9 to 16 iterations, for almost no gain. Adding the third program id, which
    # is always 0, hides the trip count from it.
    for k in range(K_TILES + tl.program_id(2) if K_TILES > 8 and K_TILES <= 16 and not INTERPRETED else K_TILES):
        k_tile = pid_k * K_TILES + k
        if IS_POINTWISE:
            tap, channel = 0, k_tile * BLOCK_K
        else:
            tap, channel = k_tile // K_TILES_PER_TAP, k_tile % K_TILES_PER_TAP * BLOCK_K
        a_ptrs = x_ptrs + ((tap // KERNEL_W * in_w + tap % KERNEL_W) * (DILATION * (C_IN + OTHER_CHANNELS)) + channel)
        b_ptrs = w_ptrs + (tap * C_IN + channel)
        in_bounds = (tap_mask >> tap & 1 != 0)[:, None]
        if C_IN % BLOCK_K == 0:
            a, b = tl.load(a_ptrs, mask=in_bounds, other=0), tl.load(b_ptrs)
        else:
            a = tl.load(a_ptrs, mask=in_bounds & (channel + offs_k < C_IN)[None, :], other=0)
            b = tl.load(b_ptrs, mask=(channel + offs_k < C_IN)[:, None], other=0)
        if MMA_SYNC and b.dtype == tl.int8 and not INTERPRETED:
            # Triton 3.9 would carry the next operands around the loop with a register for each byte, and the ptxas for
            # compute capability 8.x does not pack them again. It does not prefetch through a binary operation.
            b = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [b, b], tl.int8, True, 4)
        acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
    return acc


@triton.jit
def dot_pointwise(
    a: tl.tensor, w_ptr: tl.tensor, acc: tl.tensor, offs_k: tl.tensor, offs_n: tl.tensor, C_IN: tl.constexpr
) -> tl.tensor:
    """Return `acc`, which may be None, plus a 1x1 convolution of `a`, a tile in registers with channels `offs_k`."""
    b = tl.load(w_ptr + (offs_n[None, :] * C_IN + offs_k[:, None]))
    return tl.dot(a, b, acc, out_dtype=tl.int32 if a.dtype == tl.int8 else tl.float32)


@triton.jit
def load_bias_scale(
    bias_scale_ptr: tl.tensor, offs_n: tl.tensor, C_OUT: tl.constexpr, HAS_SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the biases and the scales of the channels `offs_n`."""
    scale = tl.load(bias_scale_ptr + C_OUT + offs_n) if HAS_SCALE else tl.full(offs_n.shape, 1, tl.float32)
    return tl.load(bias_scale_ptr + offs_n), scale


@triton.jit
def apply_scale_bias(acc: tl.tensor, bias_scale: tl.tuple) -> tl.tensor:
    """Return `acc * scale + bias` in FP32. Without the explicit FMA, configs would round differently."""
    bias, scale = bias_scale
    return tl.fma(acc.to(tl.float32), scale[None, :], bias[None, :])


@triton.jit
def add_residual(value: tl.tensor, residual: tl.tensor, residual_scale: tl.tensor) -> tl.tensor:
    return tl.fma(upcast_int8(residual).to(tl.float32), residual_scale, value)


@triton.jit
def prefetch_weight(w_ptr: tl.tensor, ELEMENT_COUNT: tl.constexpr) -> None:
    """Have each of the first programs prefetch 64 KiB of the weight into L2, while the previous kernel ends."""
    LINE_SIZE: tl.constexpr = 1024 // w_ptr.dtype.element_ty.primitive_bitwidth
    if tl.program_id(0) < (ELEMENT_COUNT + 512 * LINE_SIZE - 1) // (512 * LINE_SIZE):
        ptrs = w_ptr + tl.minimum((tl.program_id(0) * 512 + tl.arange(0, 512)) * LINE_SIZE, ELEMENT_COUNT - 1)
        prefetch_to_l2(ptrs)


@triton.jit
def prefetch_to_l2(ptrs: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [ptrs], tl.int32, False, 1)


@triton.jit
def get_nchw_offsets(offs_m: tl.tensor, offs_n: tl.tensor, plane_size: tl.tensor, c_out: tl.tensor) -> tl.tensor:
    """Return the (BLOCK_M, BLOCK_N) offsets of a tile in a contiguous NCHW tensor."""
    row_offs = (offs_m // plane_size).to(tl.int64) * (c_out - 1) * plane_size + offs_m
    return row_offs[:, None] + offs_n.to(tl.int64)[None, :] * plane_size


@triton.jit
def get_tile_index(reverse_order: tl.tensor) -> tl.tensor:
    """Return this program's tile. See `Launcher.toggle_tile_order`."""
    return tl.where(reverse_order != 0, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))
