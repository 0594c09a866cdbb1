"""64x64 tiles that one warpgroup moves between global memory and `wgmma` as 16-byte vectors, in Gluon.

This is `kernels.conv.mma_layout` with explicit layouts. It needs the permuted weights of `ConvParams`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fpn_trt.kernels.conv.mma_layout import unpermute_channels

BLOCK = gl.constexpr(64)


@gluon.constexpr_function
def _get_mma_layout(column_count: int, element_bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, column_count, 256 // element_bits])


@gluon.constexpr_function
def get_vector_layout(column_count: int, element_bits: int) -> gl.DistributedLinearLayout:
    """Return the layout in which a thread has the rows of the MMA layout, and 16-byte vectors of channels."""
    vector_size = 128 // element_bits
    columns = [[0, 1 << bit] for bit in range(column_count.bit_length() - 1)]
    lane_columns = [[0, vector_size], [0, 2 * vector_size]]
    registers = [*(basis for basis in columns if basis not in lane_columns), [8, 0]]
    lanes = [*lane_columns, [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, column_count])


@gluon.jit
def make_accumulator(COLUMN_COUNT: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = _get_mma_layout(COLUMN_COUNT, DTYPE.primitive_bitwidth)
    return gl.zeros([BLOCK, COLUMN_COUNT], gl.int32 if gl.int8 == DTYPE else gl.float32, LAYOUT)


@gluon.jit
def convert_to_operand(vectors: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Return a tile in the vector layout as the A operand of a product with the accumulator `acc`."""
    K_WIDTH: gl.constexpr = 32 // vectors.dtype.primitive_bitwidth
    words = vectors.reshape(BLOCK, BLOCK // (16 * K_WIDTH), 4, 4, K_WIDTH).permute(0, 1, 3, 2, 4)
    return gl.convert_layout(words.reshape(BLOCK, BLOCK), gl.DotOperandLayout(0, acc.type.layout, K_WIDTH), True)


@gluon.jit
def scale_accumulator(
    acc: gl.tensor, bias_ptr: gl.tensor, CHANNEL_COUNT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """Return `acc * scale + bias` in the vector layout. The scales follow the `CHANNEL_COUNT` biases."""
    LAYOUT: gl.constexpr = get_vector_layout(acc.shape[1], DTYPE.primitive_bitwidth)
    value = gl.convert_layout(unpermute_channels(acc, 128 // DTYPE.primitive_bitwidth), LAYOUT, True)
    bias_ptrs = bias_ptr + gl.arange(0, acc.shape[1], gl.SliceLayout(0, LAYOUT))
    if gl.int8 == DTYPE:
        result = gl.fma(value.to(gl.float32), gl.load(bias_ptrs + CHANNEL_COUNT)[None, :], gl.load(bias_ptrs)[None, :])
    else:
        result = value + gl.load(bias_ptrs)[None, :]
    return result


@gluon.jit
def load_weight(w_desc: gl.tensor, barrier: gl.tensor, TILE_COUNT: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """Start loading `TILE_COUNT` tiles along `AXIS`, and return their shared memory. It arrives once at `barrier`."""
    smem = gl.allocate_shared_memory(w_desc.dtype, [TILE_COUNT] + w_desc.block_shape, w_desc.layout)  # noqa: RUF005
    mbarrier.expect(barrier, TILE_COUNT * w_desc.block_type.nbytes)
    for index in gl.static_range(TILE_COUNT):
        tma.async_load(w_desc, [index * BLOCK * (1 - AXIS), index * BLOCK * AXIS], barrier, smem.index(index))
    return smem
