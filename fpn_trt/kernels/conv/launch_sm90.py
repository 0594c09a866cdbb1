"""The host side of the Hopper kernels: their TMA descriptors and their launches."""

import atexit
import math
from functools import cache, lru_cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import _semantic
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor, TensorDescriptorIm2Col

from fpn_trt.kernels.conv.bottleneck_sm90 import bottleneck_sm90_kernel
from fpn_trt.kernels.conv.bottleneck_wide_sm90 import bottleneck_wide_sm90_kernel
from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.kernels.conv.conv2d_sm90 import conv2d_sm90_kernel
from fpn_trt.kernels.conv.operands import BottleneckOperands, ConvOperands, TileRange
from fpn_trt.kernels.conv.params import ConvGeometry, ConvParams
from fpn_trt.kernels.conv.stem_sm90 import STRIP_WIDTH, stem_sm90_kernel
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

# Once Gluon has compiled, Triton 3.9's C++ code keeps `_semantic` alive, and nanobind reports that as a leak at exit.
atexit.register(vars(_semantic).clear)


def launch_conv2d_sm90(workspace: Workspace, operands: ConvOperands, config: ConvConfig, tiles: TileRange) -> None:
    conv, downsample, residual = operands.convs[0], operands.downsample, operands.residual
    geometry, block_k = conv.geometry, config.block_k_bytes // conv.weight.itemsize
    epilogue = "split_k" if config.split_k > 1 else "predictor" if operands.predictors else "nhwc"
    epilogue = "nchw" if operands.out_nchw else epilogue
    outputs: Any = tuple(operands.outputs)
    if epilogue == "nhwc":
        outputs = tuple(_describe_matrix(y, conv.out_channels, config.block_m, config.block_n) for y in outputs)

    def describe_weight(weight: Tensor) -> TensorDescriptor:
        return _describe_matrix(weight, weight.shape[1], config.block_n, block_k)

    work_count = tiles.count * ceil_div(conv.out_channels, config.block_n) * config.split_k
    constants = {
        "EPILOGUE": epilogue,
        "HAS_SCALE": conv.has_scale,
        "UPSAMPLE_RESIDUAL": operands.upsample_residual,
        "PREDICTOR_C_OUT": operands.predictors[0].out_channels if operands.predictors else None,
    }
    dtypes = conv.weight.dtype, operands.outputs[0].dtype
    variant = len(outputs), residual is None, downsample is None, conv.out_channels % 16 == 0
    workspace.launch(
        conv2d_sm90_kernel, (min(work_count, workspace.device_info.sm_count * config.programs_per_sm),),
        x_descs=tuple(_describe_im2col(x, geometry, config.block_m, block_k) for x in operands.inputs),
        w_descs=tuple(describe_weight(item.weight) for item in operands.convs), w_ptr=conv.weight, outputs=outputs,
        downsample_x_desc=downsample and _describe_im2col(residual, downsample.geometry, config.block_m, block_k),
        downsample_w_desc=downsample and describe_weight(downsample.weight),
        downsample_stride=downsample.geometry.stride if downsample else 0,
        downsample_k_tile_count=downsample.k_bytes // config.block_k_bytes if downsample else 0,
        c_out=conv.out_channels, k_tile_count=ceil_div(conv.k_bytes, config.block_k_bytes) // config.split_k,
        weight_bytes=conv.weight.nbytes, work_count=work_count, split_k=config.split_k,
        kernel_w=geometry.kernel_w, stride=geometry.stride, dilation=geometry.dilation,
        pad_top=geometry.pad_top, pad_left=geometry.pad_left, lower_bound=0.0 if conv.relu else -math.inf,
        **operands.get_common_arguments(tiles), **constants, NUM_STAGES=config.num_stages,
        CONSUMER_COUNT=config.consumer_count, num_warps=config.num_warps,
        maxnreg=128 if config.programs_per_sm > 1 else None,
        key=(config, *dtypes, *variant, conv.activation, *constants.values()),
    )  # fmt: skip


def launch_bottleneck_sm90(workspace: Workspace, operands: BottleneckOperands, config: ConvConfig) -> None:
    mid, expand, _, next_reduce = operands.params
    launch = _launch_wide_bottleneck if mid.out_channels > 64 else _launch_narrow_bottleneck
    launch(workspace, operands, config, (mid.relu, expand.relu, bool(next_reduce and next_reduce.relu)))


def _launch_wide_bottleneck(
    workspace: Workspace, operands: BottleneckOperands, config: ConvConfig, relus: tuple[bool, ...]
) -> None:
    (mid, expand, *_), x, *maps = operands
    convs, block_k = [*filter(None, operands.params)], config.block_k_bytes // x.itemsize
    block_m, c_mid = config.block_m, mid.out_channels
    residual_desc, *out_descs = (_describe_matrix(y, y.shape[1], block_m, c_mid) for y in maps if y is not None)
    tile_count = ceil_div(x.numel() // c_mid, block_m)
    workspace.launch(
        bottleneck_wide_sm90_kernel, (min(tile_count, workspace.device_info.sm_count),),
        _describe_im2col(x, mid.geometry, block_m, block_k), residual_desc, tuple(out_descs),
        w_descs=tuple(_describe_matrix(conv.weight, conv.weight.shape[1], c_mid, block_k) for conv in convs),
        bias_ptrs=tuple(conv.bias_scale for conv in convs), tile_count=tile_count,
        reverse_order=workspace.launcher.toggle_tile_order(), out_h=x.shape[2], out_w=x.shape[3],
        residual_scale=expand.residual_scale, RELUS=relus, NUM_STAGES=config.num_stages, num_warps=config.num_warps,
        key=(config, len(convs), relus),
    )  # fmt: skip


def _launch_narrow_bottleneck(
    workspace: Workspace, operands: BottleneckOperands, config: ConvConfig, relus: tuple[bool, ...]
) -> None:
    (mid, expand, downsample, next_reduce), x, residual, output, next_output = operands
    convs, block = [*filter(None, operands.params)], mid.out_channels
    row_count = x.numel() // block
    weights = mid.permuted_weight, *(conv.permuted_operand_order_weight for conv in convs[1:])
    block_rows = tuple(conv.out_channels if conv is next_reduce else block for conv in convs)
    workspace.launch(
        bottleneck_sm90_kernel, (min(ceil_div(row_count, block), workspace.device_info.sm_count),),
        _describe_im2col(x, mid.geometry, block, block), residual, output, next_output,
        w_descs=tuple(map(_describe_matrix, weights, (w.shape[1] for w in weights), block_rows, repeat(block))),
        bias_scale_ptrs=tuple(conv.bias_scale for conv in convs), M=row_count, out_h=x.shape[2], out_w=x.shape[3],
        residual_scale=expand.residual_scale, reverse_order=workspace.launcher.toggle_tile_order(),
        HAS_DOWNSAMPLE=downsample is not None, RELUS=relus, WARPGROUP_COUNT=config.num_warps // 4,
        NUM_STAGES=config.num_stages, STAGE_TAPS=config.block_k_bytes // (block * x.itemsize), num_warps=4,
        key=(config, x.dtype, block_rows, downsample is None, relus),
    )  # fmt: skip


def launch_stem_sm90(workspace: Workspace, conv: ConvParams, x: Tensor, output: Tensor, **arguments: Any) -> None:
    """`arguments` are the parameters that the kernel shares with the portable one."""
    batch_size, channels, out_h, out_w = output.shape
    strip_count = ceil_div(out_w, STRIP_WIDTH.value)
    block_h = _select_stem_block_h(out_h, batch_size * strip_count, 2 * workspace.device_info.sm_count)
    w_desc = _describe_matrix(conv.permuted_operand_order_weight, conv.weight.shape[1], channels, channels)
    workspace.launch(
        stem_sm90_kernel, (strip_count, ceil_div(out_h, block_h), batch_size), x, w_desc, conv.bias_scale, output,
        block_h=block_h, **arguments, key=output.dtype,
    )  # fmt: skip


@lru_cache(1024)
def _select_stem_block_h(out_h: int, strip_count: int, wave_size: int) -> int:
    """Return the rows for each program that minimize the waves times their length. A program's start costs two rows."""
    return min(range(1, 33), key=lambda rows: ceil_div(strip_count * ceil_div(out_h, rows), wave_size) * (rows + 2))


@cache
def _get_shared_layout(row_count: int, column_count: int, dtype: torch.dtype) -> gl.NVMMASharedLayout:
    element_type = gl.int8 if dtype == torch.int8 else gl.float16
    return gl.NVMMASharedLayout.get_default_for([row_count, column_count], element_type)


def _make_descriptor[D](descriptor_class: type[D], base: Tensor, block_shape: list[int], **fields: Any) -> D:
    """Skip the constructor's validation, which takes longer than the launch. `configs` admits only valid operands."""
    descriptor = object.__new__(descriptor_class)
    layout = _get_shared_layout(*block_shape, base.dtype)
    vars(descriptor).update(fields, base=base, block_shape=block_shape, layout=layout)
    return descriptor


def _describe_matrix(tensor: Tensor, row_size: int, block_rows: int, block_columns: int) -> TensorDescriptor:
    """Describe the memory of `tensor` as a row-major matrix."""
    shape = [tensor.numel() // row_size, row_size]
    return _make_descriptor(TensorDescriptor, tensor, [block_rows, block_columns], shape=shape, strides=[row_size, 1])


def _describe_im2col(x: Any, geometry: ConvGeometry, block_m: int, block_k: int) -> TensorDescriptorIm2Col:
    """Describe the channels-last map `x` such that a load traverses the top left tap of each output pixel."""
    batch_size, channels, height, width = x.shape
    return _make_descriptor(
        TensorDescriptorIm2Col, x, [block_m, block_k],
        shape=[batch_size, height, width, channels],
        strides=[height * width * channels, width * channels, channels, 1],
        element_strides=[1, geometry.stride, geometry.stride, 1],
        pixel_box_lower_corner=[-geometry.pad_top, -geometry.pad_left],
        pixel_box_upper_corner=[
            geometry.pad_bottom - geometry.dilation * (geometry.kernel_h - 1),
            geometry.pad_right - geometry.dilation * (geometry.kernel_w - 1),
        ],
    )  # fmt: skip
