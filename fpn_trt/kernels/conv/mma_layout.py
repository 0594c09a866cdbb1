"""Move an accumulator tile between the tensor cores' register layout and global memory, bypassing shared memory.

The MMA layout gives each thread two columns of every eight, but a thread loads and stores 16-byte vectors. So the
weights' rows are permuted such that each thread's columns are `VEC_SIZE` consecutive channels. The reshapes here tell
Triton so, and it then moves no data between threads. Only speed depends on that, never results.

With `wgmma`, `WARPS_M` warps hold 16 rows each in turn. With `mma.sync`, `WARPS_N` warps also hold 8 columns each.
"""

import triton
import triton.language as tl

# The interpreter runs no inline assembly, and Triton 3.6's takes no tensor as the end of a range.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# ptxas fuses each pair of conversions with its packing into one instruction.
_FP32_TO_INT8 = tl.constexpr("""{
    .reg .s32 a, b, c, d, high;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0;
    cvt.pack.sat.s8.s32.b32 $0, b, a, high;
}""")
# A byte plus 128, under the high byte of the FP16 number 1024, is that value plus 1152. `cvt` is much slower.
_INT8_TO_FP16 = tl.constexpr("""{
    .reg .b32 bytes, low, high, offset;
    xor.b32 bytes, $2, 0x80808080; mov.b32 offset, 0x64806480;
    prmt.b32 low, bytes, 0x64646464, 0x4140; prmt.b32 high, bytes, 0x64646464, 0x4342;
    sub.f16x2 $0, low, offset; sub.f16x2 $1, high, offset;
}""")


@triton.jit
def downcast_output(value: tl.tensor, APPLY_RELU: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Apply any ReLU to FP32 `value` and convert it to `DTYPE`. INT8 saturates, and rounds half to even."""
    if tl.int8 != DTYPE:
        result = (tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL) if APPLY_RELU else value).to(DTYPE)
    elif INTERPRETED:
        result = (tl.clamp(value, 0.0 if APPLY_RELU else -128.0, 127.0) + 12582912.0 - 12582912.0).to(tl.int8)
    else:
        activated = tl.maximum(value, 0.0) if APPLY_RELU else value
        result = tl.inline_asm_elementwise(_FP32_TO_INT8, "=r,f,f,f,f", [activated], tl.int8, True, 4)
    return result


@triton.jit
def upcast_int8(value: tl.tensor) -> tl.tensor:
    """Convert INT8 `value` to FP16. Floats are returned unchanged."""
    if value.dtype != tl.int8:
        result = value
    elif INTERPRETED:
        result = value.to(tl.float16)
    else:
        result = tl.inline_asm_elementwise(_INT8_TO_FP16, "=r,=r,r", [value], tl.float16, True, 4)
    return result


@triton.jit
def get_channel_permutation(BLOCK_N: tl.constexpr, VEC_SIZE: tl.constexpr, WARPS_N: tl.constexpr = 1) -> tl.tensor:
    """Return the output channel that each accumulator column computes. Four threads share a row."""
    column = tl.arange(0, BLOCK_N)
    if WARPS_N > 1:  # Renumber the columns so that each warp has `4 * VEC_SIZE` consecutive ones.
        SPAN: tl.constexpr = 4 * VEC_SIZE * WARPS_N
        warp_start = column // SPAN * SPAN + column // 8 % WARPS_N * (4 * VEC_SIZE)
        column = warp_start + column % SPAN // (8 * WARPS_N) * 8 + column % 8
    group_start = column // (4 * VEC_SIZE) * (4 * VEC_SIZE)
    channel = group_start + column % 8 // 2 * VEC_SIZE + column % (4 * VEC_SIZE) // 8 * 2 + column % 2
    return tl.max_contiguous(tl.multiple_of(channel, 2), 2)


@triton.jit
def unpermute_channels(tile: tl.tensor, VEC_SIZE: tl.constexpr) -> tl.tensor:
    """Undo `get_channel_permutation`."""
    split = tile.reshape(tile.shape[0], tile.shape[1] // (4 * VEC_SIZE), VEC_SIZE // 2, 4, 2)
    return split.permute(0, 1, 3, 2, 4).reshape(tile.shape[0], tile.shape[1])


@triton.jit
def get_vector_offsets(
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, VEC_SIZE: tl.constexpr,
    WARPS_M: tl.constexpr, WARPS_N: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the tile row and the channel of each element of a result of `acc_to_vectors`."""
    index = tl.arange(0, BLOCK_M * BLOCK_N // (4 * VEC_SIZE))[:, None]
    channel = tl.arange(0, 4 * VEC_SIZE)[None, :]
    if WARPS_N > 1:  # Without the hint, Triton widens a vector of 8 bytes by moving data between threads.
        channel = tl.max_contiguous(tl.arange(0, 4 * VEC_SIZE), VEC_SIZE)[None, :]
        channel += index // 8 % WARPS_N * (4 * VEC_SIZE)
        index = index // (8 * WARPS_N) * 8 + index % 8
    row = index % BLOCK_M // (16 * WARPS_M) * (16 * WARPS_M) + index // 8 % WARPS_M * 16
    row += index // (8 * WARPS_M) % 2 * 8 + index % 8
    return row, index // BLOCK_M * (4 * VEC_SIZE * WARPS_N) + channel


@triton.jit
def acc_to_vectors(
    tile: tl.tensor, VEC_SIZE: tl.constexpr, WARPS_M: tl.constexpr, WARPS_N: tl.constexpr = 1
) -> tl.tensor:
    """Rearrange a channel-permuted tile for a coalesced store."""
    GROUP_COUNT: tl.constexpr = tile.shape[1] // (4 * VEC_SIZE * WARPS_N)
    split = tile.reshape(tile.shape[0] // (16 * WARPS_M), WARPS_M, 2, 8, GROUP_COUNT, VEC_SIZE // 2, WARPS_N, 4, 2)
    return split.permute(4, 0, 2, 1, 6, 3, 7, 5, 8).reshape(GROUP_COUNT * WARPS_N * tile.shape[0], 4 * VEC_SIZE)


@triton.jit
def vectors_to_operand(
    vectors: tl.tensor, BLOCK_M: tl.constexpr, K_WIDTH: tl.constexpr, WARPS_M: tl.constexpr
) -> tl.tensor:
    """Rearrange `vectors` as the A operand of a dot, in which a thread holds `K_WIDTH` consecutive columns.

    With a `K_WIDTH` of 2 this undoes `acc_to_vectors`.
    """
    GROUP_COUNT: tl.constexpr = vectors.shape[0] // BLOCK_M
    REGISTER_COUNT: tl.constexpr = vectors.shape[1] // (4 * K_WIDTH)
    split = vectors.reshape(GROUP_COUNT, BLOCK_M // (16 * WARPS_M), 2, WARPS_M, 8, 4, REGISTER_COUNT, K_WIDTH)
    return split.permute(1, 3, 2, 4, 0, 6, 5, 7).reshape(BLOCK_M, GROUP_COUNT * vectors.shape[1])


@triton.jit
def flatten_in_thread_order(tile: tl.tensor, WARPS_M: tl.constexpr, WARPS_N: tl.constexpr = 1) -> tl.tensor:
    """Flatten a tile so that consecutive elements are in consecutive threads of the MMA layout.

    That is the layout that Triton gives a scalar store of a 1D tensor. For 2D, it depends on the version.
    """
    split = tile.reshape(tile.shape[0] // (16 * WARPS_M), WARPS_M, 2, 8, tile.shape[1] // (8 * WARPS_N), WARPS_N, 4, 2)
    return split.permute(4, 7, 0, 2, 1, 5, 3, 6).reshape(tile.shape[0] * tile.shape[1])
