"""The FP16 128-channel bottleneck for Hopper, in Gluon. `kernels.conv.bottleneck` describes what is fused.

Its weights do not fit in shared memory, so a producer warp streams them through the ring of `mainloop_sm90`. The 3x3's
output stays in shared memory. The expansion runs in four chunks of `C_MID` channels: each is added to its residual in
one of two buffers, from which the TMA stores it and the next block's reduction reads it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fpn_trt.kernels.conv.epilogue_sm90 import apply_channel_values, load_channel_values
from fpn_trt.kernels.conv.implicit_gemm import add_residual, unravel_pixel_index
from fpn_trt.kernels.conv.mainloop_sm90 import allocate_ring, load_k_tiles, multiply_k_tiles
from fpn_trt.kernels.conv.mma_layout import downcast_output
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger

CHUNK_COUNT = gl.constexpr(4)


@gluon.jit
def _get_tile_start(work: gl.tensor, schedule: gl.tuple, BLOCK_M: gl.constexpr) -> gl.tensor:
    tile_count, reverse_order = schedule
    return gl.where(reverse_order != 0, tile_count - 1 - work, work) * BLOCK_M


@gluon.jit
def _load_weight_chunk(
    w_desc: gl.tensor, start_n: gl.tensor, start_k: gl.tensor, ring: gl.tuple, step: gl.tensor
) -> gl.tensor:
    """Load a square block of a 1x1 weight into the ring's B operands. Returns the new `step`."""
    _, b_smem, full, empty = ring
    for k in range(0, b_smem.shape[1], b_smem.shape[2]):
        stage = step % b_smem.shape[0]
        mbarrier.wait(empty.index(stage), step // b_smem.shape[0] & 1 ^ 1)
        mbarrier.expect(full.index(stage), w_desc.block_type.nbytes)
        tma.async_load(w_desc, [start_n, start_k + k], full.index(stage), b_smem.index(stage))
        step += 1
    return step


@gluon.jit
def _produce_tiles(
    x_desc: gl.tensor, w_descs: gl.tuple, ring: gl.tuple, schedule: gl.tuple, out_h: gl.tensor, out_w: gl.tensor,
    USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    C_MID: gl.constexpr = ring[1].shape[1]
    step, zero, k_tile_count = 0, 0, 9 * C_MID // ring[1].shape[2]
    for work in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        image, y, x = unravel_pixel_index(_get_tile_start(work, schedule, ring[0].shape[1]), out_h, out_w)
        step = load_k_tiles(
            x_desc, w_descs[0], ring, step, image, y - 1, x - 1, zero, zero, k_tile_count, 3, 1, USE_PDL
        )
        for channel in range(0, CHUNK_COUNT * C_MID, C_MID):
            step = _load_weight_chunk(w_descs[1], channel, zero, ring, step)
            if len(w_descs) > 2:
                step = _load_weight_chunk(w_descs[2], zero, channel, ring, step)


@gluon.jit
def _multiply_chunk(a_smem: gl.tensor, ring: gl.tuple, step: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Return `acc` plus the product of `a_smem` and the ring's next weight chunk, and release its stages."""
    _, b_smem, full, empty = ring
    NUM_STAGES: gl.constexpr = b_smem.shape[0]
    BLOCK_K: gl.constexpr = b_smem.shape[2]
    K_TILE_COUNT: gl.constexpr = a_smem.shape[1] // BLOCK_K
    pending = hopper.warpgroup_mma_init(acc)
    for k in gl.static_range(K_TILE_COUNT):
        stage = (step + k) % NUM_STAGES
        mbarrier.wait(full.index(stage), (step + k) // NUM_STAGES & 1)
        a, b = a_smem.slice(k * BLOCK_K, BLOCK_K, 1), b_smem.index(stage).permute((1, 0))
        pending = hopper.warpgroup_mma(a, b, pending, is_async=True)
        if k > 0:
            pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
            mbarrier.arrive(empty.index((step + k - 1) % NUM_STAGES))
    result = hopper.warpgroup_mma_wait(0, (pending,))
    mbarrier.arrive(empty.index((step + K_TILE_COUNT - 1) % NUM_STAGES))
    return result


@gluon.jit
def _store_to_shared(smem: gl.tensor, value: gl.tensor, APPLY_RELU: gl.constexpr) -> None:
    """Store `value` such that `wgmma` and the TMA can read it."""
    smem.store(downcast_output(value, APPLY_RELU, smem.dtype))
    hopper.fence_async_shared()
    gl.barrier()


@gluon.jit
def _consume_tiles(
    residual_desc: gl.tensor, out_descs: gl.tuple, bias_ptrs: gl.tuple, buffers: gl.tuple, ring: gl.tuple,
    schedule: gl.tuple, residual_scale: gl.tensor, RELUS: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    mid_smem, chunk_smem, residual_ready = buffers
    BLOCK_M: gl.constexpr = mid_smem.shape[0]
    C_MID: gl.constexpr = mid_smem.shape[1]
    CHUNK_STEPS: gl.constexpr = C_MID // ring[1].shape[2]
    WARPS_N: gl.constexpr = gl.num_warps() * 16 // BLOCK_M
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [BLOCK_M // 16, WARPS_N], [16, C_MID // WARPS_N, 16])
    pdl_wait_and_trigger(USE_PDL)
    step = 0
    for work in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        start_m, zeros = _get_tile_start(work, schedule, BLOCK_M), gl.zeros([BLOCK_M, C_MID], gl.float32, MMA)
        tma.store_wait(0)
        mbarrier.expect(residual_ready.index(0), residual_desc.block_type.nbytes)
        tma.async_load(residual_desc, [start_m, 0], residual_ready.index(0), chunk_smem.index(0))
        bias = load_channel_values(bias_ptrs[0], 0, C_MID, C_MID)
        acc = multiply_k_tiles(ring, step, 9 * CHUNK_STEPS, zeros)
        step += 9 * CHUNK_STEPS
        _store_to_shared(mid_smem, apply_channel_values(acc, None, bias), RELUS[0])

        next_acc = zeros
        for chunk in range(CHUNK_COUNT):
            bias = load_channel_values(bias_ptrs[1], chunk * C_MID, CHUNK_COUNT * C_MID, C_MID)
            smem, has_next = chunk_smem.index(chunk & 1), chunk < CHUNK_COUNT - 1
            next_smem, next_ready = chunk_smem.index(chunk & 1 ^ 1), residual_ready.index(chunk & 1 ^ 1)
            tma.store_wait(0)  # The previous chunk's store reads `next_smem`.
            mbarrier.expect(next_ready, residual_desc.block_type.nbytes, pred=has_next)
            tma.async_load(residual_desc, [start_m, (chunk + 1) * C_MID], next_ready, next_smem, pred=has_next)
            acc = _multiply_chunk(mid_smem, ring, step, zeros)
            step += CHUNK_STEPS
            mbarrier.wait(residual_ready.index(chunk & 1), chunk >> 1)  # Each barrier has two phases in a tile.
            value = add_residual(apply_channel_values(acc, None, bias), smem.load(MMA), residual_scale)
            _store_to_shared(smem, value, RELUS[1])
            tma.async_store(out_descs[0], [start_m, chunk * C_MID], smem)
            if len(out_descs) > 1:
                next_acc = _multiply_chunk(smem, ring, step, next_acc)
                step += CHUNK_STEPS

        if len(out_descs) > 1:
            bias = load_channel_values(bias_ptrs[2], 0, C_MID, C_MID)
            _store_to_shared(mid_smem, apply_channel_values(next_acc, None, bias), RELUS[2])
            tma.async_store(out_descs[1], [start_m, 0], mid_smem)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tile_count", "reverse_order", "out_h", "out_w"])
def bottleneck_wide_sm90_kernel(
    x_desc: gl.tensor, residual_desc: gl.tensor, out_descs: gl.tuple, w_descs: gl.tuple, bias_ptrs: gl.tuple,
    tile_count: gl.int32, reverse_order: gl.int32, out_h: gl.int32, out_w: gl.int32, residual_scale: gl.float32,
    RELUS: gl.constexpr, NUM_STAGES: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    """`w_descs` and `bias_ptrs` are the 3x3's, the expansion's and any next reduction's. `out_descs` omits the 3x3."""
    ring = allocate_ring(x_desc, w_descs[0], NUM_STAGES)
    mid_smem = gl.allocate_shared_memory(gl.float16, residual_desc.block_shape, residual_desc.layout)
    chunk_smem = gl.allocate_shared_memory(gl.float16, [2] + residual_desc.block_shape, residual_desc.layout)  # noqa: RUF005
    residual_ready = mbarrier.allocate_mbarrier(2)
    for index in gl.static_range(2):
        mbarrier.init(residual_ready.index(index), 1)
    buffers, schedule = (mid_smem, chunk_smem, residual_ready), (tile_count, reverse_order)
    gl.warp_specialize(
        [
            (_consume_tiles, (residual_desc, out_descs, bias_ptrs, buffers, ring, schedule, residual_scale, RELUS,
                              USE_PDL)),
            (_produce_tiles, (x_desc, w_descs, ring, schedule, out_h, out_w, USE_PDL)),
        ],
        worker_num_warps=[1], worker_num_regs=[40],
    )  # fmt: skip
