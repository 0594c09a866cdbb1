"""Max and average pooling, and the patch extraction that makes a patchify stem a 1x1 convolution."""

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.params import ConvGeometry
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.kernels.layers.elementwise import (
    get_row_grid,
    get_row_tile,
    get_vec_size,
    get_vector_pointers,
    pack_strides,
)

BLOCK_VECTORS = 128  # One for each thread, which has a load in flight for each tap of a row.
PATCH_BLOCK_SIZE = 1024


@triton.jit(do_not_specialize=["in_h", "in_w", "out_h", "out_w", "vectors_per_pixel"])
def _pool_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor,
    strides: tl.tuple, in_h: tl.int32, in_w: tl.int32, out_h: tl.int32, out_w: tl.int32, vectors_per_pixel: tl.int32,
    GEOMETRY: tl.constexpr, IS_MAX: tl.constexpr, COUNT_PADDING: tl.constexpr,
    VEC_SIZE: tl.constexpr, BLOCK_VECTORS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    image, y, x, vector = get_row_tile(out_h, out_w, vectors_per_pixel, BLOCK_VECTORS)
    top, left = y * GEOMETRY.stride - GEOMETRY.pad_top, x * GEOMETRY.stride - GEOMETRY.pad_left
    KERNEL_W: tl.constexpr = GEOMETRY.kernel_w
    INITIAL: tl.constexpr = float("-inf") if IS_MAX else 0.0
    acc = tl.full([BLOCK_VECTORS, VEC_SIZE], INITIAL, x_ptr.dtype.element_ty if IS_MAX else tl.float32)
    pdl_wait_and_trigger(USE_PDL)
    in_y = tl.maximum(top, 0)
    while in_y < tl.minimum(top + GEOMETRY.kernel_h, in_h):
        for tap in tl.static_range(KERNEL_W):
            ptrs = get_vector_pointers(x_ptr, strides, image, in_y, left + tap, vector, VEC_SIZE)
            value = tl.load(ptrs, mask=(left + tap >= 0) & (left + tap < in_w), other=INITIAL).to(acc.dtype)
            acc = tl.maximum(acc, value, propagate_nan=tl.PropagateNan.ALL).to(acc.dtype) if IS_MAX else acc + value
        in_y += 1
    if not IS_MAX:
        tap_count = _count_taps(top, in_h, GEOMETRY.kernel_h, GEOMETRY.pad_top if COUNT_PADDING else 0)
        tap_count *= _count_taps(left, in_w, KERNEL_W, GEOMETRY.pad_left if COUNT_PADDING else 0)
        acc *= 1 / tap_count.to(tl.float32)
    row_ptr = out_ptr + (image * out_h + y).to(tl.int64) * out_w * vectors_per_pixel * VEC_SIZE
    offs = (x * vectors_per_pixel + vector) * VEC_SIZE + tl.arange(0, VEC_SIZE)[None, :]
    tl.store(row_ptr + offs, acc.to(out_ptr.dtype.element_ty), mask=x < out_w)


@triton.jit
def _count_taps(start: tl.tensor, size: tl.tensor, KERNEL_SIZE: tl.constexpr, PADDING: tl.constexpr) -> tl.tensor:
    return tl.minimum(start + KERNEL_SIZE, size + PADDING) - tl.maximum(start, -PADDING)


def pool2d(
    workspace: Workspace, x: Tensor, output: Tensor, geometry: ConvGeometry, *, is_max: bool, count_padding: bool
) -> None:
    """Pool `x`, which has a channel stride of 1, into channels-last `output`. `geometry` has symmetric padding.

    With `count_padding`, an average's divisor includes the taps that are in the padding.
    """
    vec_size = get_vec_size([x, output])
    workspace.launch(
        _pool_kernel, get_row_grid(output, vec_size, BLOCK_VECTORS), x, output,
        strides=pack_strides(x, vec_size), in_h=x.shape[2], in_w=x.shape[3],
        out_h=output.shape[2], out_w=output.shape[3], vectors_per_pixel=x.shape[1] // vec_size,
        GEOMETRY=geometry, IS_MAX=is_max, COUNT_PADDING=count_padding, VEC_SIZE=vec_size, BLOCK_VECTORS=BLOCK_VECTORS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["in_h", "in_w", "out_h", "out_w"])
def _space_to_depth_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor,
    in_h: tl.int32, in_w: tl.int32, out_h: tl.int32, out_w: tl.int32,
    C_IN: tl.constexpr, PATCH_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Copy part of one row of patches. An image's pixels have too few channels for aligned vector loads."""
    PATCH_ROW: tl.constexpr = PATCH_SIZE * C_IN
    C_OUT: tl.constexpr = PATCH_SIZE * PATCH_ROW
    grid_x = (out_w * C_OUT + BLOCK_SIZE - 1) // BLOCK_SIZE
    row, offs = tl.program_id(0) // grid_x, tl.program_id(0) % grid_x * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x_ptr += (row // out_h * in_h + row % out_h * PATCH_SIZE).to(tl.int64) * in_w * C_IN
    in_offs = offs % C_OUT // PATCH_ROW * (in_w * C_IN) + offs // C_OUT * PATCH_ROW + offs % PATCH_ROW
    pdl_wait_and_trigger(USE_PDL)
    values = tl.load(x_ptr + in_offs, mask=offs < out_w * C_OUT)
    tl.store(out_ptr + row.to(tl.int64) * out_w * C_OUT + offs, values, mask=offs < out_w * C_OUT)


def space_to_depth(workspace: Workspace, x: Tensor, output: Tensor, patch_size: int) -> None:
    """Write each whole patch of `x` as one pixel of `output`, in (y, x, channel) order. Both are channels-last."""
    workspace.launch(
        _space_to_depth_kernel, get_row_grid(output, 1, PATCH_BLOCK_SIZE), x, output,
        in_h=x.shape[2], in_w=x.shape[3], out_h=output.shape[2], out_w=output.shape[3],
        C_IN=x.shape[1], PATCH_SIZE=patch_size, BLOCK_SIZE=PATCH_BLOCK_SIZE,
    )  # fmt: skip
