"""The 64-channel bottleneck for Hopper, in Gluon. `kernels.conv.bottleneck` describes what is fused.

The portable kernel reads all weights from L2 for every tile, which is more traffic than the maps cause. Here the grid
is persistent, and they stay in shared memory. Each warpgroup computes its own tiles and issues its own TMA loads, so
that one's epilogue overlaps another's products. The other maps move between registers and global memory as 16-byte
vectors: see `kernels.conv.vectors_sm90`. `BLOCK` is the pixels of a tile, the channels of the 3x3, and those of one
step of the expansion.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fpn_trt.kernels.conv.implicit_gemm import add_residual, prefetch_to_l2, unravel_pixel_index
from fpn_trt.kernels.conv.mma_layout import downcast_output
from fpn_trt.kernels.conv.vectors_sm90 import (
    BLOCK,
    convert_to_operand,
    get_vector_layout,
    load_weight,
    make_accumulator,
    scale_accumulator,
)
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger

C_OUT = gl.constexpr(256)
TAP_COUNT = gl.constexpr(9)


@gluon.jit
def _multiply_vectors(vectors: gl.tensor, w_smem: gl.tensor, acc: gl.tensor, use_acc: gl.tensor) -> gl.tensor:
    """Return the 1x1 convolution of a tile in the vector layout, plus `acc` if `use_acc`."""
    return hopper.warpgroup_mma(convert_to_operand(vectors, acc), w_smem.permute((1, 0)), acc, use_acc=use_acc)


@gluon.jit
def _locate_vectors(
    ptr: gl.tensor, start_m: gl.tensor, M: gl.tensor, COLUMN_COUNT: gl.constexpr, ROW_SIZE: gl.constexpr
) -> gl.tuple:
    """Return the pointers to the first `COLUMN_COUNT` channels of a tile, and the mask of its rows."""
    LAYOUT: gl.constexpr = get_vector_layout(COLUMN_COUNT, ptr.dtype.element_ty.primitive_bitwidth)
    offs_m = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
    offs_n = gl.arange(0, COLUMN_COUNT, gl.SliceLayout(0, LAYOUT))[None, :]
    return ptr + start_m.to(gl.int64) * ROW_SIZE + (offs_m * ROW_SIZE + offs_n), offs_m < M - start_m


@gluon.jit
def _expand_tile(
    mid: gl.tensor, first_residual: gl.tensor, start_m: gl.tensor, M: gl.tensor,
    expand: gl.tuple, downsample: gl.tuple, next_reduce: gl.tuple,
    EXPAND_RELU: gl.constexpr, NEXT_RELU: gl.constexpr,
) -> None:  # fmt: skip
    """Store the block's output and the next block's reduction. `first_residual` is the block input's first channels."""
    w_smem, bias_ptr, residual_ptr, residual_scale, out_ptr = expand
    DTYPE: gl.constexpr = mid.dtype
    out_ptrs, mask = _locate_vectors(out_ptr, start_m, M, BLOCK, C_OUT)
    residual_ptrs, _ = _locate_vectors(residual_ptr, start_m, M, BLOCK, C_OUT)
    next_acc = make_accumulator(next_reduce[0].shape[1] if len(next_reduce) > 0 else BLOCK, DTYPE)
    residual, zeros = first_residual + 0, make_accumulator(BLOCK, DTYPE)
    for index in range(C_OUT // BLOCK):
        start_n = index * BLOCK
        if len(downsample) == 0:
            addend, is_in_bounds = residual, mask & (start_n + BLOCK < C_OUT)
            residual = gl.load(residual_ptrs + (start_n + BLOCK), is_in_bounds, cache_modifier=".cg")
            acc = _multiply_vectors(mid, w_smem.index(index), zeros, False)
        else:
            branch = _multiply_vectors(first_residual, downsample[0].index(index), zeros, False)
            if gl.int8 == DTYPE:  # The graph quantizes the residual branch, so the kernel must too.
                branch_output = scale_accumulator(branch, downsample[1] + start_n, C_OUT, DTYPE)
                addend = downcast_output(branch_output, False, DTYPE)
            else:
                addend = scale_accumulator(zeros, downsample[1] + start_n, C_OUT, DTYPE)
            acc = _multiply_vectors(mid, w_smem.index(index), branch, gl.int8 != DTYPE)
        value = add_residual(scale_accumulator(acc, bias_ptr + start_n, C_OUT, DTYPE), addend, residual_scale)
        output = downcast_output(value, EXPAND_RELU, DTYPE)
        gl.store(out_ptrs + start_n, output, mask)
        if len(next_reduce) > 0:
            next_acc = _multiply_vectors(output, next_reduce[0].index(index), next_acc, True)
    if len(next_reduce) > 0:
        C_NEXT: gl.constexpr = next_acc.shape[1]
        next_ptrs, next_mask = _locate_vectors(next_reduce[2], start_m, M, C_NEXT, C_NEXT)
        next_value = scale_accumulator(next_acc, next_reduce[1], C_NEXT, DTYPE)
        gl.store(next_ptrs, downcast_output(next_value, NEXT_RELU, DTYPE), next_mask)


@gluon.jit
def _load_stage(
    x_desc: gl.tensor, shared: gl.tuple, stage: gl.tensor, pixel: gl.tuple, first_tap: gl.tensor, is_enabled: gl.tensor
) -> None:
    """Start loading a stage's taps for the tile whose first output pixel is the (image, y, x) `pixel`."""
    x_smem, full, _ = shared
    STAGE_TAPS: gl.constexpr = x_smem.shape[0] // full.shape[0]
    mbarrier.expect(full.index(stage), STAGE_TAPS * x_desc.block_type.nbytes, is_enabled)
    corner = [pixel[0], pixel[1] - 1, pixel[2] - 1, 0]
    for index in gl.static_range(STAGE_TAPS):
        tap, smem = first_tap + index, x_smem.index(stage * STAGE_TAPS + index)
        corner, tap_offsets = (
            [pixel[0], pixel[1] - 1, pixel[2] - 1, 0],
            [(tap // 3).to(gl.int16), (tap % 3).to(gl.int16)],
        )
        tma.async_load_im2col(x_desc, corner, tap_offsets, full.index(stage), smem, is_enabled)


@gluon.jit
def _get_first_row(work: gl.tensor, tile_count: gl.tensor, reverse_order: gl.tensor) -> gl.tensor:
    tile = gl.minimum(work, tile_count - 1)
    return gl.where(reverse_order != 0, tile_count - 1 - tile, tile) * BLOCK


@gluon.jit
def _compute_tiles(
    mid: gl.tuple, expand: gl.tuple, downsample: gl.tuple, next_reduce: gl.tuple, shared: gl.tuple, sizes: gl.tuple,
    RELUS: gl.constexpr, WARPGROUP: gl.constexpr, WARPGROUP_COUNT: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Compute the tiles of one warpgroup, which owns an equal part of the stages in `shared`."""
    w_smem, bias_ptr, x_desc = mid
    x_smem, full, weights_loaded = shared
    M, out_h, out_w, reverse_order = sizes
    DTYPE: gl.constexpr = x_desc.dtype
    NUM_STAGES: gl.constexpr = full.shape[0] // WARPGROUP_COUNT
    FIRST_STAGE: gl.constexpr = WARPGROUP * NUM_STAGES
    STAGE_TAPS: gl.constexpr = x_smem.shape[0] // full.shape[0]
    C_IN: gl.constexpr = BLOCK if len(downsample) > 0 else C_OUT
    LINE_SIZE: gl.constexpr = 1024 // DTYPE.primitive_bitwidth
    tile_count, work_stride = (M + BLOCK - 1) // BLOCK, WARPGROUP_COUNT * gl.num_programs(0)
    first_work = WARPGROUP * gl.num_programs(0) + gl.program_id(0)
    first_pixel = unravel_pixel_index(_get_first_row(first_work, tile_count, reverse_order), out_h, out_w)
    pdl_wait_and_trigger(USE_PDL)
    for ahead in range(NUM_STAGES):
        _load_stage(x_desc, shared, FIRST_STAGE + ahead, first_pixel, ahead * STAGE_TAPS, first_work < tile_count)
    mbarrier.wait(weights_loaded, 0)
    step = 0
    for work in range(first_work, tile_count, work_stride):
        start_m = _get_first_row(work, tile_count, reverse_order)
        next_start_m = _get_first_row(work + work_stride, tile_count, reverse_order)
        pixel, next_pixel = unravel_pixel_index(start_m, out_h, out_w), unravel_pixel_index(next_start_m, out_h, out_w)
        residual_ptrs, mask = _locate_vectors(expand[2], start_m, M, BLOCK, C_IN)
        first_residual = gl.load(residual_ptrs, mask, cache_modifier=".cg")
        if len(downsample) == 0:  # The other channels reach L2 during the 3x3.
            offs = LINE_SIZE * gl.arange(0, BLOCK * C_IN // LINE_SIZE, gl.BlockedLayout([1], [32], [4], [0]))
            prefetch_to_l2(expand[2] + gl.minimum(start_m.to(gl.int64) * C_IN + offs, M.to(gl.int64) * C_IN - 1))
        acc = make_accumulator(BLOCK, DTYPE)
        for tap in range(0, TAP_COUNT, STAGE_TAPS):
            stage = FIRST_STAGE + step % NUM_STAGES
            mbarrier.wait(full.index(stage), step // NUM_STAGES & 1)
            pending = hopper.warpgroup_mma_init(acc)
            for index in gl.static_range(STAGE_TAPS):
                a_smem, b_smem = x_smem.index(stage * STAGE_TAPS + index), w_smem.index(tap + index).permute((1, 0))
                pending = hopper.warpgroup_mma(a_smem, b_smem, pending, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, (pending,))
            gl.barrier()  # Every warp has read the stage.
            next_tap = tap + NUM_STAGES * STAGE_TAPS
            is_same_tile = next_tap < TAP_COUNT
            _load_stage(
                x_desc, shared, stage, [gl.where(is_same_tile, pixel[axis], next_pixel[axis]) for axis in (0, 1, 2)],
                next_tap % TAP_COUNT, is_same_tile | (work + work_stride < tile_count),
            )  # fmt: skip
            step += 1
        mid_output = downcast_output(scale_accumulator(acc, bias_ptr, BLOCK, DTYPE), RELUS[0], DTYPE)
        _expand_tile(mid_output, first_residual, start_m, M, expand, downsample, next_reduce, RELUS[1], RELUS[2])


@gluon.jit(do_not_specialize=["M", "out_h", "out_w", "reverse_order"])
def bottleneck_sm90_kernel(
    x_desc: gl.tensor, residual_ptr: gl.tensor, out_ptr: gl.tensor, next_out_ptr: gl.tensor,
    w_descs: gl.tuple, bias_scale_ptrs: gl.tuple,
    M: gl.int32, out_h: gl.int32, out_w: gl.int32, residual_scale: gl.float32, reverse_order: gl.int32,
    HAS_DOWNSAMPLE: gl.constexpr, RELUS: gl.constexpr,
    WARPGROUP_COUNT: gl.constexpr, NUM_STAGES: gl.constexpr, STAGE_TAPS: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    """`w_descs` and `bias_scale_ptrs` have an item for each convolution of `BottleneckParams` that is present.

    `RELUS` is whether the 3x3, the expansion and the next reduction have one. Each warpgroup has `NUM_STAGES` stages
    of `STAGE_TAPS` taps, which together hold at most one tile.
    """
    STAGE_COUNT: gl.constexpr = WARPGROUP_COUNT * NUM_STAGES
    x_smem = gl.allocate_shared_memory(x_desc.dtype, [STAGE_COUNT * STAGE_TAPS, BLOCK, BLOCK], x_desc.layout)
    full, weights_loaded = mbarrier.allocate_mbarrier(STAGE_COUNT), mbarrier.allocate_mbarrier()
    for stage in gl.static_range(STAGE_COUNT):
        mbarrier.init(full.index(stage), 1)
    mbarrier.init(weights_loaded, len(w_descs))
    # A partition takes no None, so the operands of a convolution that is absent are an empty tuple.
    mid = load_weight(w_descs[0], weights_loaded, TAP_COUNT, 1), bias_scale_ptrs[0], x_desc
    expand = load_weight(w_descs[1], weights_loaded, 4, 0), bias_scale_ptrs[1], residual_ptr, residual_scale, out_ptr
    downsample = (load_weight(w_descs[2], weights_loaded, 4, 0), bias_scale_ptrs[2]) if HAS_DOWNSAMPLE else ()
    next_reduce = (
        (load_weight(w_descs[-1], weights_loaded, 4, 1), bias_scale_ptrs[-1], next_out_ptr)
        if next_out_ptr is not None
        else ()
    )
    shared, sizes = (x_smem, full, weights_loaded), (M, out_h, out_w, reverse_order)
    gl.warp_specialize(
        [
            (_compute_tiles, (mid, expand, downsample, next_reduce, shared, sizes, RELUS, warpgroup, WARPGROUP_COUNT,
                        USE_PDL))
            for warpgroup in (0, 1, 2, 3)[:WARPGROUP_COUNT]
        ],
        worker_num_warps=(4, 4, 4)[: WARPGROUP_COUNT - 1],
    )  # fmt: skip
