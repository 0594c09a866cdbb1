"""The Hopper convolution's main loop: a producer warp and the consumer warps share a ring of shared-memory stages.

`ring` is the stages of the A and B operands, and a "full" and an "empty" barrier for each stage. `schedule` is the
arguments that map a work item to its tile, in the order in which `locate_tile` unpacks them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fpn_trt.kernels.conv.implicit_gemm import (
    unravel_pixel_index,
)
from fpn_trt.kernels.launch.grouped import get_group_index, select_size
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger


@gluon.jit
def allocate_ring(x_desc: gl.tensor, w_desc: gl.tensor, NUM_STAGES: gl.constexpr) -> gl.tuple:
    a_smem = gl.allocate_shared_memory(x_desc.dtype, [NUM_STAGES] + x_desc.block_shape, x_desc.layout)  # noqa: RUF005
    b_smem = gl.allocate_shared_memory(w_desc.dtype, [NUM_STAGES] + w_desc.block_shape, w_desc.layout)  # noqa: RUF005
    full, empty = mbarrier.allocate_mbarrier(NUM_STAGES), mbarrier.allocate_mbarrier(NUM_STAGES)
    for stage in gl.static_range(NUM_STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 1)
    return a_smem, b_smem, full, empty


@gluon.jit
def locate_tile(work: gl.tensor, schedule: gl.tuple, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tuple:
    """Return the map index, the first row, the first column and the K split of the work item `work`."""
    tile_offsets, first_tile, work_count, grid_n, split_k, reverse_order = schedule
    work = gl.where(reverse_order != 0, work_count - 1 - work, work)
    tile = work // split_k
    group, pid_m = get_group_index(tile_offsets, first_tile + tile // grid_n)
    return group, pid_m * BLOCK_M, tile % grid_n * BLOCK_N, work % split_k


@gluon.jit
def load_k_tiles(
    x_desc: gl.tensor, w_desc: gl.tensor, ring: gl.tuple, step: gl.tensor,
    image: gl.tensor, y: gl.tensor, x: gl.tensor, start_n: gl.tensor, first_k: gl.tensor, k_tile_count: gl.tensor,
    kernel_w: gl.tensor, dilation: gl.tensor,
    USE_PDL: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Load `k_tile_count` tiles of both operands into the ring. `step` counts the loaded tiles, and is returned."""
    a_smem, b_smem, full, empty = ring
    NUM_STAGES: gl.constexpr = a_smem.shape[0]
    BLOCK_K: gl.constexpr = a_smem.shape[2]
    STAGE_BYTES: gl.constexpr = x_desc.block_type.nbytes + w_desc.block_type.nbytes
    c_in = x_desc.shape[3]
    tap, channel = first_k * BLOCK_K // c_in, first_k * BLOCK_K % c_in
    tap_y, tap_x = tap // kernel_w, tap % kernel_w
    prefetch_count = gl.where(step == 0, gl.minimum(k_tile_count, NUM_STAGES), 0)
    for k in range(prefetch_count):  # Weights do not depend on the previous kernel, so they load while it still runs.
        mbarrier.expect(full.index(k), STAGE_BYTES)
        tma.async_load(w_desc, [start_n, (first_k + k) * BLOCK_K], full.index(k), b_smem.index(k))
    for k in range(k_tile_count):
        if step + k == 0:  # Inside the loop, so that the compiler does not move the index arithmetic after the wait.
            pdl_wait_and_trigger(USE_PDL)
        stage = (step + k) % NUM_STAGES
        if k >= prefetch_count:
            mbarrier.wait(empty.index(stage), (step + k) // NUM_STAGES & 1 ^ 1)
            mbarrier.expect(full.index(stage), STAGE_BYTES)
            tma.async_load(w_desc, [start_n, (first_k + k) * BLOCK_K], full.index(stage), b_smem.index(stage))
        tap_offsets = [(tap_y * dilation).to(gl.int16), (tap_x * dilation).to(gl.int16)]
        tma.async_load_im2col(x_desc, [image, y, x, channel], tap_offsets, full.index(stage), a_smem.index(stage))
        channel += BLOCK_K
        tap_x += (channel == c_in).to(gl.int32)
        tap_y += (tap_x == kernel_w).to(gl.int32)
        channel, tap_x = gl.where(channel == c_in, 0, channel), gl.where(tap_x == kernel_w, 0, tap_x)
    return step + k_tile_count


@gluon.jit
def produce_tiles(inputs: gl.tuple, problem: gl.tuple, USE_PDL: gl.constexpr) -> None:
    x_descs, w_descs, downsample, geometry = inputs
    ring, schedule, out_heights, out_widths, _, _, k_tile_count = problem
    kernel_w, stride, dilation, pad_top, pad_left = geometry
    step = 0
    for work in range(gl.program_id(0), schedule[2], gl.num_programs(0)):
        group, start_m, start_n, split = locate_tile(work, schedule, ring[0].shape[1], ring[1].shape[1])
        image, y, x = unravel_pixel_index(start_m, select_size(out_heights, group), select_size(out_widths, group))
        if len(downsample) > 0:
            branch_x_desc, branch_w_desc, branch_stride, branch_k_tile_count = downsample
            step = load_k_tiles(
                branch_x_desc, branch_w_desc, ring, step, image, y * branch_stride, x * branch_stride, start_n,
                split, branch_k_tile_count, 1, 1, USE_PDL,
            )  # fmt: skip
        for index in gl.static_range(len(x_descs)):
            if group == index:
                step = load_k_tiles(
                    x_descs[index], w_descs[index], ring, step, image, y * stride - pad_top, x * stride - pad_left,
                    start_n, split * k_tile_count, k_tile_count, kernel_w, dilation, USE_PDL,
                )  # fmt: skip


@gluon.jit
def multiply_k_tiles(
    ring: gl.tuple, step: gl.tensor, k_tile_count: gl.tensor, acc: gl.tensor, turns: gl.tuple = ()
) -> gl.tensor:
    """Return `acc` plus the products of the ring's next `k_tile_count` stages, and release each stage.

    With `turns`, signal the other consumer group as soon as the last product is issued.
    """
    a_smem, b_smem, full, empty = ring
    NUM_STAGES: gl.constexpr = a_smem.shape[0]
    pending = hopper.warpgroup_mma_init(acc)
    for k in range(step, step + k_tile_count):
        stage = k % NUM_STAGES
        mbarrier.wait(full.index(stage), k // NUM_STAGES & 1)
        pending = hopper.warpgroup_mma(a_smem.index(stage), b_smem.index(stage).permute((1, 0)), pending, is_async=True)
        pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
        mbarrier.arrive(empty.index((k + NUM_STAGES - 1) % NUM_STAGES), pred=k > step)
    if len(turns) > 0:
        mbarrier.arrive(turns[1])
    result = hopper.warpgroup_mma_wait(0, (pending,))
    mbarrier.arrive(empty.index((step + k_tile_count - 1) % NUM_STAGES))
    return result
