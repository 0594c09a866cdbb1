"""The convolution for Hopper, in Gluon: TMA loads, a producer warp, asynchronous `wgmma` and a persistent grid.

The producer warp fills a ring of shared-memory stages, with the TMA's im2col mode doing all address arithmetic and
padding. The consumer warps multiply, apply the epilogue, and store the tile through the TMA, so that one tile's store
and the next tile's loads overlap the products. With two consumer groups, one's epilogue overlaps the other's products
too. Channel counts and geometry are run-time arguments, so a few compiled kernels serve a whole network.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fpn_trt.kernels.conv.activation import apply_activation
from fpn_trt.kernels.conv.epilogue_sm90 import (
    apply_channel_values,
    copy_to_shared,
    get_copy_row_layout,
    load_channel_values,
    store_predictions,
)
from fpn_trt.kernels.conv.implicit_gemm import (
    add_residual,
    get_nchw_offsets,
    get_upsampled_index,
    prefetch_to_l2,
)
from fpn_trt.kernels.conv.mainloop_sm90 import allocate_ring, locate_tile, multiply_k_tiles, produce_tiles
from fpn_trt.kernels.conv.mma_layout import downcast_output
from fpn_trt.kernels.launch.grouped import select_item, select_size
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger

MAX_PREFETCH_BYTES = gl.constexpr(8 << 20)  # A larger weight would evict the layer's input from L2.


@gluon.jit
def _consume_tiles(
    operands: gl.tuple, problem: gl.tuple, epilogue_smem: gl.tensor, turns: gl.tuple, CONSUMER_INDEX: gl.constexpr,
    ACTIVATION: gl.constexpr, ACTIVATE_FIRST: gl.constexpr, EPILOGUE: gl.constexpr, HAS_SCALE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Multiply and store this consumer group's tiles.

    With two groups, `turns` is the barrier that admits this one to the ring, and then the other's. Otherwise a group
    would mistake an earlier phase of a stage for its own. With one group it is empty.
    """
    outputs, bias_scale_ptrs, residual, downsample, predictor, lower_bound, residual_scale, activation = operands
    ring, schedule, out_heights, out_widths, batch_size, c_out, k_tile_count = problem
    CONSUMER_COUNT: gl.constexpr = 2 if len(turns) > 0 else 1
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    IS_INT8: gl.constexpr = ring[0].dtype == gl.int8
    ACC_DTYPE: gl.constexpr = gl.int32 if IS_INT8 else gl.float32
    WARPS_M: gl.constexpr = min(gl.num_warps(), BLOCK_M // 16)
    WARPS_N: gl.constexpr = gl.num_warps() // WARPS_M
    INSTRUCTION_N: gl.constexpr = min(BLOCK_N // WARPS_N, 128 if IS_INT8 else 256)
    MMA: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [WARPS_M, WARPS_N], [16, INSTRUCTION_N, 32 if IS_INT8 else 16]
    )
    steps_per_tile = k_tile_count + (downsample[1] if len(downsample) > 0 else 0)
    first_work, iteration = gl.program_id(0) + CONSUMER_INDEX * gl.num_programs(0), 0
    for work in range(first_work, schedule[2], CONSUMER_COUNT * gl.num_programs(0)):
        step = (iteration * CONSUMER_COUNT + CONSUMER_INDEX) * steps_per_tile
        group, start_m, start_n, split = locate_tile(work, schedule, BLOCK_M, BLOCK_N)
        out_h, out_w = select_size(out_heights, group), select_size(out_widths, group)
        M, bias_scale_ptr = batch_size * out_h * out_w, select_item(bias_scale_ptrs, group)
        bias = load_channel_values(bias_scale_ptr, start_n, c_out, BLOCK_N)
        scale = load_channel_values(bias_scale_ptr + c_out, start_n, c_out, BLOCK_N) if HAS_SCALE else None
        if iteration == 0:
            pdl_wait_and_trigger(USE_PDL)

        acc = gl.zeros([BLOCK_M, BLOCK_N], ACC_DTYPE, MMA)
        if len(downsample) > 0:
            branch_bias_scale_ptr, branch_k_tile_count = downsample
            branch_bias = load_channel_values(branch_bias_scale_ptr, start_n, c_out, BLOCK_N)
            gl.static_assert(CONSUMER_COUNT == 1)
            if IS_INT8:  # The graph quantizes the residual branch, so the kernel must too.
                branch_scale = load_channel_values(branch_bias_scale_ptr + c_out, start_n, c_out, BLOCK_N)
                branch = multiply_k_tiles(ring, step, branch_k_tile_count, acc)
                branch_output = downcast_output(apply_channel_values(branch, branch_scale, branch_bias), False, gl.int8)
                tma.store_wait(0)
                epilogue_smem.store(branch_output)
            else:
                acc = multiply_k_tiles(ring, step, branch_k_tile_count, acc)
                bias += branch_bias
            step += branch_k_tile_count
        elif len(residual) > 0 or EPILOGUE == "predictor":
            ROWS: gl.constexpr = get_copy_row_layout(
                epilogue_smem.shape, epilogue_smem.dtype.primitive_bitwidth, gl.num_warps()
            )
            offs_row = gl.arange(0, epilogue_smem.shape[0], ROWS)
            if EPILOGUE == "predictor":
                copy_to_shared(epilogue_smem, select_item(predictor[0], group), offs_row, offs_row >= 0, 0, c_out)
            else:
                residual_m = start_m + offs_row
                if len(residual[1]) > 0:
                    residual_m = get_upsampled_index(residual_m, out_h, out_w, residual[1][0], residual[1][1])
                tma.store_wait(0)
                copy_to_shared(epilogue_smem, residual[0], residual_m, start_m + offs_row < M, start_n, c_out)
        if CONSUMER_COUNT > 1:
            mbarrier.wait(turns[0], (iteration + CONSUMER_INDEX + 1) & 1)
        acc = multiply_k_tiles(ring, step, k_tile_count, acc, turns)
        iteration += 1  # noqa: SIM113 (Gluon has no `enumerate`.)

        offs_m = start_m + gl.arange(0, BLOCK_M, gl.SliceLayout(1, MMA))
        offs_n = start_n + gl.arange(0, BLOCK_N, gl.SliceLayout(0, MMA))
        mask = (offs_m < M)[:, None] & (offs_n < c_out)[None, :]
        if EPILOGUE == "split_k":
            row_offs = (offs_m.to(gl.int64) * schedule[4] + split) * c_out
            gl.store(outputs[0] + (row_offs[:, None] + offs_n[None, :]), acc, mask)
        else:
            value = apply_channel_values(acc, scale, bias)
            if ACTIVATE_FIRST:
                value = apply_activation(value, activation, ACTIVATION)
            if len(residual) > 0 or (len(downsample) > 0 and IS_INT8):
                async_copy.wait_group(0)
                value = add_residual(value, epilogue_smem.load(MMA), residual_scale)
            if not ACTIVATE_FIRST:
                value = apply_activation(value, activation, ACTIVATION)
            value = gl.maximum(value, lower_bound, propagate_nan=tl.PropagateNan.ALL)
            if EPILOGUE == "nchw":
                offs = get_nchw_offsets(offs_m, offs_n, out_h * out_w, c_out)
                gl.store(select_item(outputs, group) + offs, value.to(gl.float16), mask)
            elif EPILOGUE == "predictor":
                bias_ptr, out_ptr = select_item(predictor[1], group), select_item(outputs, group)
                store_predictions(value.to(gl.float16), epilogue_smem, bias_ptr, out_ptr, start_m, M)
            else:
                output = downcast_output(value, False, epilogue_smem.dtype)
                tma.store_wait(0)
                epilogue_smem.store(output)
                hopper.fence_async_shared()
                gl.barrier()
                for index in gl.static_range(len(outputs)):
                    if group == index:
                        tma.async_store(outputs[index], [start_m, start_n], epilogue_smem)
    tma.store_wait(0)


@gluon.jit
def _prefetch_weight(w_ptr: gl.tensor, byte_count: gl.tensor) -> None:
    """Prefetch this program's share of the weight into L2, while the previous kernel ends."""
    THREAD_COUNT: gl.constexpr = 32 * gl.num_warps()
    offs = 128 * gl.arange(0, THREAD_COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    if byte_count <= MAX_PREFETCH_BYTES:
        for start in range(gl.program_id(0) * 128 * THREAD_COUNT, byte_count, gl.num_programs(0) * 128 * THREAD_COUNT):
            prefetch_to_l2(w_ptr.to(gl.pointer_type(gl.int8)) + gl.minimum(start + offs, byte_count - 1))


@gluon.jit
def _allocate_epilogue_buffer(
    outputs: gl.tuple, EPILOGUE: gl.constexpr, PREDICTOR_C_OUT: gl.constexpr, BLOCK_N: gl.constexpr
) -> gl.tensor:
    if EPILOGUE == "nhwc":
        buffer = gl.allocate_shared_memory(outputs[0].dtype, outputs[0].block_shape, outputs[0].layout)
    elif EPILOGUE == "predictor":
        buffer = gl.allocate_shared_memory(gl.float16, [PREDICTOR_C_OUT, BLOCK_N], gl.NVMMASharedLayout(128, 16))
    else:
        buffer = ()
    return buffer


@gluon.constexpr_function
def _get_descriptor_prefetch(parameter_index: int) -> str:
    """Gluon has no operation that prefetches a descriptor, so the PTX names the kernel's parameter."""
    return f"prefetch.param.tensormap [conv2d_sm90_kernel_param_{parameter_index}]; mov.b32 $0, 0;"


_RUN_TIME_INTEGERS = """batch_size first_tile work_count split_k reverse_order k_tile_count weight_bytes kernel_w stride
dilation pad_top pad_left residual_h residual_w downsample_stride downsample_k_tile_count"""


@gluon.jit(do_not_specialize=_RUN_TIME_INTEGERS.split())
def conv2d_sm90_kernel(
    x_descs: gl.tuple, outputs: gl.tuple, w_descs: gl.tuple, w_ptr: gl.tensor, bias_scale_ptrs: gl.tuple,
    residual_ptr: gl.tensor, downsample_x_desc: gl.tensor, downsample_w_desc: gl.tensor,
    downsample_bias_scale_ptr: gl.tensor, predictor_w_ptrs: gl.tuple, predictor_bias_ptrs: gl.tuple,
    tile_offsets: gl.tuple, out_heights: gl.tuple, out_widths: gl.tuple,
    batch_size: gl.int32, c_out: gl.int32, k_tile_count: gl.int32, weight_bytes: gl.int32,
    first_tile: gl.int32, work_count: gl.int32, split_k: gl.int32, reverse_order: gl.int32,
    kernel_w: gl.int32, stride: gl.int32, dilation: gl.int32, pad_top: gl.int32, pad_left: gl.int32,
    residual_h: gl.int32, residual_w: gl.int32, downsample_stride: gl.int32, downsample_k_tile_count: gl.int32,
    lower_bound: gl.float32, residual_scale: gl.float32, activation_arguments: gl.tuple,
    EPILOGUE: gl.constexpr, HAS_SCALE: gl.constexpr, UPSAMPLE_RESIDUAL: gl.constexpr, PREDICTOR_C_OUT: gl.constexpr,
    ACTIVATION: gl.constexpr, ACTIVATE_FIRST: gl.constexpr, NUM_STAGES: gl.constexpr,
    CONSUMER_COUNT: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Compute `work_count` tiles, or K splits of tiles, from the row tile `first_tile` on.

    `EPILOGUE` is "nhwc", for which `outputs` are descriptors, or "nchw", "predictor" or "split_k", for which they are
    pointers. `lower_bound` is 0 for a ReLU, and otherwise minus infinity.
    """
    BLOCK_N: gl.constexpr = w_descs[0].block_shape[0]
    if len(x_descs) == 1:  # An im2col descriptor takes 9 parameters: itself, 4 sizes and 4 strides.
        for index in gl.static_range(2 if EPILOGUE == "nhwc" else 1):
            gl.inline_asm_elementwise(_get_descriptor_prefetch(9 * index), "=r", [], gl.int32, False, 1)
    ring = allocate_ring(x_descs[0], w_descs[0], NUM_STAGES)
    epilogue_smem = _allocate_epilogue_buffer(outputs, EPILOGUE, PREDICTOR_C_OUT, BLOCK_N)
    if CONSUMER_COUNT > 1:
        second_smem = _allocate_epilogue_buffer(outputs, EPILOGUE, PREDICTOR_C_OUT, BLOCK_N)
        turns = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
        mbarrier.init(turns[0], 1)
        mbarrier.init(turns[1], 1)
    _prefetch_weight(w_ptr, weight_bytes)

    schedule = tile_offsets, first_tile, work_count, (c_out + BLOCK_N - 1) // BLOCK_N, split_k, reverse_order
    geometry = kernel_w, stride, dilation, pad_top, pad_left
    # A partition takes no None, so the operands of each fusion are a tuple, which is empty without that fusion.
    HAS_DOWNSAMPLE: gl.constexpr = downsample_x_desc is not None
    producer_downsample = (
        (downsample_x_desc, downsample_w_desc, downsample_stride, downsample_k_tile_count) if HAS_DOWNSAMPLE else ()
    )
    consumer_downsample = (downsample_bias_scale_ptr, downsample_k_tile_count) if HAS_DOWNSAMPLE else ()
    residual_size = (residual_h, residual_w) if UPSAMPLE_RESIDUAL else ()
    residual = () if residual_ptr is None or HAS_DOWNSAMPLE else (residual_ptr, residual_size)
    predictor = (predictor_w_ptrs, predictor_bias_ptrs) if EPILOGUE == "predictor" else ()
    activation = () if activation_arguments is None else activation_arguments
    operands = (
        outputs, bias_scale_ptrs, residual, consumer_downsample, predictor, lower_bound, residual_scale, activation
    )  # fmt: skip
    problem = ring, schedule, out_heights, out_widths, batch_size, c_out, k_tile_count
    inputs = x_descs, w_descs, producer_downsample, geometry
    if CONSUMER_COUNT == 1:
        gl.warp_specialize(
            [
                (_consume_tiles, (operands, problem, epilogue_smem, (), 0,
                                  ACTIVATION, ACTIVATE_FIRST, EPILOGUE, HAS_SCALE, USE_PDL)),
                (produce_tiles, (inputs, problem, USE_PDL)),
            ],
            worker_num_warps=[1], worker_num_regs=[40],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_consume_tiles, (operands, problem, epilogue_smem, turns, 0,
                                  ACTIVATION, ACTIVATE_FIRST, EPILOGUE, HAS_SCALE, USE_PDL)),
                (_consume_tiles, (operands, problem, second_smem, (turns[1], turns[0]), 1,
                                  ACTIVATION, ACTIVATE_FIRST, EPILOGUE, HAS_SCALE, USE_PDL)),
                (produce_tiles, (inputs, problem, USE_PDL)),
            ],
            worker_num_warps=[4, 1], worker_num_regs=[232, 40],
        )  # fmt: skip
