"""One kernel for any chain of elementwise operations. Triton unrolls an `Expression` into it at compile time.

Sizes and strides are run-time arguments, so an operand may be a channel slice, or broadcast along any dimension. A
program computes part of one row of pixels, which leaves one integer division for each 16-byte vector.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.launch.grouped import pack_sizes
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.kernels.layers.params import Expression, OperandLayout
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_VECTORS = 256  # Two for each thread.
MAX_VEC_SIZE = 8


@triton.constexpr_function
def _count_instructions(instructions: str) -> int:
    return len(instructions.split(","))


@triton.constexpr_function
def _get_field(instructions: str, index: int, position: int) -> str | int:
    """Return an instruction's operation for `position` 0, and otherwise one of its indices, or 0 if it has fewer."""
    field = (*instructions.split(",")[index].split(), "0", "0")[position]
    return int(field) if position else field


@triton.jit
def evaluate_expression(operands: tl.tuple, scalars: tl.tuple, INSTRUCTIONS: tl.constexpr) -> tl.tensor:
    """Return the value of an `Expression` on the 2D FP32 blocks `operands`."""
    values: tl.tuple = ()
    for index in tl.static_range(_count_instructions(INSTRUCTIONS)):
        values += (_execute_instruction(operands, scalars, values, INSTRUCTIONS, index),)
    return values[_count_instructions(INSTRUCTIONS) - 1]


@triton.jit
def _execute_instruction(
    operands: tl.tuple, scalars: tl.tuple, values: tl.tuple, INSTRUCTIONS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    OPERATION: tl.constexpr = _get_field(INSTRUCTIONS, INDEX, 0)
    A: tl.constexpr = _get_field(INSTRUCTIONS, INDEX, 1)
    B: tl.constexpr = _get_field(INSTRUCTIONS, INDEX, 2)
    C: tl.constexpr = _get_field(INSTRUCTIONS, INDEX, 3)
    if OPERATION == "operand":
        result = operands[A]
    elif OPERATION == "scalar":
        result = tl.full([1, 1], scalars[A], tl.float32)
    elif OPERATION == "abs":
        result = tl.abs(values[A])
    elif OPERATION == "ceil":
        result = tl.ceil(values[A])
    elif OPERATION == "cos":
        result = tl.cos(values[A])
    elif OPERATION == "erf":
        result = tl.erf(values[A])
    elif OPERATION == "exp":
        result = tl.exp(values[A])
    elif OPERATION == "floor":
        result = tl.floor(values[A])
    elif OPERATION == "log":
        result = tl.log(values[A])
    elif OPERATION == "round":  # Half to even, for magnitudes below 2 ** 22: the sum has no fractional bits.
        result = values[A] + 12582912.0 - 12582912.0
    elif OPERATION == "sigmoid":
        result = 1 / (1 + tl.exp(-values[A]))
    elif OPERATION == "sin":
        result = tl.sin(values[A])
    elif OPERATION == "sqrt":
        result = tl.sqrt(values[A])
    elif OPERATION == "add":
        result = values[A] + values[B]
    elif OPERATION == "div":
        result = values[A] / values[B]
    elif OPERATION == "equal":
        result = (values[A] == values[B]).to(tl.float32)
    elif OPERATION == "less":
        result = (values[A] < values[B]).to(tl.float32)
    elif OPERATION == "max":
        result = tl.maximum(values[A], values[B], propagate_nan=tl.PropagateNan.ALL)
    elif OPERATION == "min":
        result = tl.minimum(values[A], values[B], propagate_nan=tl.PropagateNan.ALL)
    elif OPERATION == "mul":
        result = values[A] * values[B]
    elif OPERATION == "sub":
        result = values[A] - values[B]
    else:
        tl.static_assert(OPERATION == "where")
        result = tl.where(values[A] != 0, values[B], values[C])
    return result


@triton.jit
def get_row_tile(
    out_h: tl.tensor, out_w: tl.tensor, vectors_per_pixel: tl.tensor, BLOCK_VECTORS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's image and y, and the (BLOCK_VECTORS, 1) x and vector index within the pixel."""
    grid_x = (out_w * vectors_per_pixel + BLOCK_VECTORS - 1) // BLOCK_VECTORS
    row = tl.program_id(0) // grid_x
    offs = tl.program_id(0) % grid_x * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)[:, None]
    x = (offs.to(tl.uint32) // vectors_per_pixel.to(tl.uint32)).to(tl.int32)
    return row // out_h, row % out_h, x, offs - x * vectors_per_pixel


@triton.jit
def get_vector_pointers(
    base_ptr: tl.tensor, strides: tl.tuple, image: tl.tensor, y: tl.tensor, x: tl.tensor, vector: tl.tensor,
    VEC_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return (BLOCK_VECTORS, VEC_SIZE) pointers into a map. `strides` is from `pack_strides`."""
    row_offset = image.to(tl.int64) * (strides[0] // 16) + y.to(tl.int64) * (strides[1] // 16)
    offs = (x * (strides[2] // 16) + vector) * VEC_SIZE + tl.arange(0, VEC_SIZE)[None, :]
    ptrs = base_ptr + row_offset * VEC_SIZE + offs
    # Triton knows only whether `base_ptr` is a multiple of 16 bytes, and a channel slice may be aligned to fewer.
    return tl.multiple_of(ptrs, [1, min(16, VEC_SIZE * base_ptr.dtype.element_ty.primitive_bitwidth // 8)])


@triton.jit(do_not_specialize=["out_h", "out_w", "vectors_per_pixel"])
def _elementwise_kernel(
    x_ptrs: tl.tuple, out_ptr: tl.tensor,
    strides: tl.tuple, extents: tl.tuple, scalars: tl.tuple,
    out_h: tl.int32, out_w: tl.int32, vectors_per_pixel: tl.int32,
    INSTRUCTIONS: tl.constexpr, ACCESSES: tl.constexpr,
    VEC_SIZE: tl.constexpr, BLOCK_VECTORS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`strides`, `extents` and `ACCESSES` have an item for each operand; see `_load_operand`."""
    image, y, x, vector = get_row_tile(out_h, out_w, vectors_per_pixel, BLOCK_VECTORS)
    pdl_wait_and_trigger(USE_PDL)
    operands: tl.tuple = ()
    for index in tl.static_range(len(x_ptrs)):
        operands += (
            _load_operand(
                x_ptrs[index], strides[index], extents[index], image, y, x, vector, out_h, out_w,
                VEC_SIZE, *ACCESSES[index],
            ),
        )  # fmt: skip
    result = evaluate_expression(operands, scalars, INSTRUCTIONS)
    row_ptr = out_ptr + (image * out_h + y).to(tl.int64) * out_w * vectors_per_pixel * VEC_SIZE
    offs = (x * vectors_per_pixel + vector) * VEC_SIZE + tl.arange(0, VEC_SIZE)[None, :]
    tl.store(row_ptr + offs, result.to(out_ptr.dtype.element_ty), mask=x < out_w)


@triton.jit
def _load_operand(
    x_ptr: tl.tensor, strides: tl.tuple, extent: tl.tuple,
    image: tl.tensor, y: tl.tensor, x: tl.tensor, vector: tl.tensor, out_h: tl.tensor, out_w: tl.tensor,
    VEC_SIZE: tl.constexpr, HAS_ONE_CHANNEL: tl.constexpr, IS_PART: tl.constexpr, IS_RESIZED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a block in FP32. `extent` is `pack_sizes` of the operand's height, width, first vector and vectors."""
    mask = x < out_w
    if IS_RESIZED:
        y, x = _get_nearest_index(y, extent[0] // 16, out_h), _get_nearest_index(x, extent[1] // 16, out_w)
    if IS_PART:
        vector -= extent[2] // 16
        mask &= (vector >= 0) & (vector < extent[3] // 16)
    if HAS_ONE_CHANNEL:
        ptrs = get_vector_pointers(x_ptr, strides, image, y, x, 0, 1)
    else:
        ptrs = get_vector_pointers(x_ptr, strides, image, y, x, vector, VEC_SIZE)
    return tl.load(ptrs, mask=mask, other=0).to(tl.float32)


@triton.jit
def _get_nearest_index(index: tl.tensor, in_size: tl.tensor, out_size: tl.tensor) -> tl.tensor:
    return tl.minimum((index * tl.div_rn(in_size.to(tl.float32), out_size.to(tl.float32))).to(tl.int32), in_size - 1)


def _get_strides(x: Tensor) -> list[int]:
    """Return the strides of the batch, height and width. A dimension of size 1 broadcasts, so its stride is 0."""
    return [x.stride(axis) if x.shape[axis] > 1 else 0 for axis in (0, 2, 3)]


def get_vec_size(maps: Sequence[Tensor], *channel_counts: int) -> int:
    """Return the most channels that can be one aligned vector in all `maps`, and that divide `channel_counts`."""
    counts = [count for x in maps for count in (x.shape[1], x.data_ptr() // x.itemsize, *_get_strides(x))]
    return math.gcd(MAX_VEC_SIZE, *counts, *channel_counts)


def pack_strides(x: Tensor, vec_size: int) -> tuple[int, ...]:
    return pack_sizes(stride // vec_size for stride in _get_strides(x))


def get_row_grid(output: Tensor, vec_size: int, block_vectors: int) -> tuple[int]:
    """Return the grid of a kernel that calls `get_row_tile`."""
    batch_size, channels, height, width = output.shape
    return (batch_size * height * ceil_div(width * channels // vec_size, block_vectors),)


def run_elementwise(
    workspace: Workspace,
    expression: Expression,
    operands: Sequence[Tensor],
    layouts: Sequence[OperandLayout],
    output: Tensor,
) -> None:
    """Write `expression` of the (N, C, H, W) `operands`, which have a channel stride of 1, to channels-last `output`.

    An operand that is not resized broadcasts to `output`, and may alias it.
    """
    _, channels, out_h, out_w = output.shape
    first_channels = [layout.first_channel or 0 for layout in layouts]
    accesses = tuple(
        (x.shape[1] == 1 and layout.first_channel is None, layout.first_channel is not None, layout.is_resized)
        for x, layout in zip(operands, layouts, strict=True)
    )
    vectorized = [x for x, (has_one_channel, *_) in zip(operands, accesses, strict=True) if not has_one_channel]
    vec_size = get_vec_size([output, *vectorized], *first_channels)
    block_vectors = BLOCK_VECTORS * (1 if vec_size > 2 else 2)
    workspace.launch(
        _elementwise_kernel, get_row_grid(output, vec_size, block_vectors), tuple(operands), output,
        strides=tuple(
            pack_strides(x, 1 if access[0] else vec_size) for x, access in zip(operands, accesses, strict=True)
        ),
        extents=tuple(
            pack_sizes((*x.shape[2:], first // vec_size, x.shape[1] // vec_size))
            for x, first in zip(operands, first_channels, strict=True)
        ),
        scalars=expression.scalars or None, out_h=out_h, out_w=out_w, vectors_per_pixel=channels // vec_size,
        INSTRUCTIONS=expression.instructions, ACCESSES=accesses, VEC_SIZE=vec_size, BLOCK_VECTORS=block_vectors,
    )  # fmt: skip
