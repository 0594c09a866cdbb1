"""Multi-level RoIAlign on channels-last feature maps, with all levels in one launch.

A program computes one row of one RoI's bins, or all of its rows, for one block of channels. Channels are the
innermost dimension, so each of a sample's four bilinear taps is one coalesced load, and adjacent samples hit each
other's pixels in L1. INT8 maps are summed as integers, which takes under half the instructions of converting them.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.mma_layout import INTERPRETED, downcast_output, upcast_int8
from fpn_trt.kernels.detection.box_io import load_box
from fpn_trt.kernels.detection.roi_align_adaptive import accumulate_adaptive_bins
from fpn_trt.kernels.launch.grouped import select_item
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.pyramid import Pyramid, select_feature_map
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_C_BYTES = 256
# With all rows of a RoI in one program, more loads hit L1, but only this many RoIs fill the GPU.
MIN_WHOLE_ROIS_PER_SM, MAX_WHOLE_ROI_SIZE = 16, 8

_FIXED_POINT_ONE = tl.constexpr(2**15)
_ROUNDING_OFFSET = tl.constexpr(2.0**23)  # Adding it leaves the rounded integer in the low bits of an FP32 number.
# Interleave four channels of two pixels. `dp2a` then multiplies a channel's two bytes by two 16-bit weights.
_DOT_INT8_PAIRS = tl.constexpr("""{
    .reg .b32 low, high, a, b, c;
    prmt.b32 low, $4, $5, 0x5140; prmt.b32 high, $4, $5, 0x7362;
    dp2a.lo.u32.s32 a, $6, low, $10; dp2a.hi.u32.s32 b, $7, low, $11;
    dp2a.lo.u32.s32 c, $8, high, $12; dp2a.hi.u32.s32 $3, $9, high, $13;
    mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c;
}""")


@triton.jit
def _compute_taps(coordinate: tl.tensor, map_size: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the two pixels around `coordinate` and their weights, which are zero outside [-1, map_size]."""
    in_bounds = (coordinate >= -1) & (coordinate <= map_size)
    coordinate = tl.where(in_bounds, tl.minimum(tl.maximum(coordinate, 0), map_size - 1), 0)
    low = coordinate.to(tl.int32)
    return low, tl.minimum(low + 1, map_size - 1), tl.where(in_bounds, 1 - (coordinate - low), 0), coordinate - low


@triton.jit
def _accumulate_int8_pair(
    acc: tl.tensor, left: tl.tensor, right: tl.tensor, weight_left: tl.tensor, weight_right: tl.tensor
) -> tl.tensor:
    """Return the int32 `acc` plus the weighted INT8 `left` and `right`. The FP32 weights are rounded to 16 bits."""
    bits_left = (weight_left + _ROUNDING_OFFSET).to(tl.int32, bitcast=True) & 0xFFFF
    bits_right = (weight_right + _ROUNDING_OFFSET).to(tl.int32, bitcast=True) & 0xFFFF
    if INTERPRETED:
        acc += bits_left * left.to(tl.int32) + bits_right * right.to(tl.int32)
    else:
        operands = left, right, bits_left | (bits_right << 16), acc
        acc = tl.inline_asm_elementwise(_DOT_INT8_PAIRS, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r", operands, tl.int32, True, 4)
    return acc


@triton.jit
def _accumulate_sample(
    acc: tl.tensor, channel_ptrs: tl.tensor,
    y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor,
    SAMPLE_WEIGHT: tl.constexpr, PIXEL_STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `acc` plus `SAMPLE_WEIGHT` times the bilinear sample at (y, x), computed in the dtype of `acc`."""
    y0, y1, weight_y0, weight_y1 = _compute_taps(y, height)
    x0, x1, weight_x0, weight_x1 = _compute_taps(x, width)
    for tap in tl.static_range(2):
        row_ptrs = channel_ptrs + ((y1 if tap else y0) * width).to(tl.int64) * PIXEL_STRIDE
        left, right = tl.load(row_ptrs + x0 * PIXEL_STRIDE), tl.load(row_ptrs + x1 * PIXEL_STRIDE)
        weight_y = (weight_y1 if tap else weight_y0) * SAMPLE_WEIGHT
        if acc.dtype == tl.int32:
            acc = _accumulate_int8_pair(acc, left, right, weight_y * weight_x0, weight_y * weight_x1)
        else:
            acc = tl.fma((weight_y * weight_x0).to(acc.dtype), upcast_int8(left), acc)
            acc = tl.fma((weight_y * weight_x1).to(acc.dtype), upcast_int8(right), acc)
    return acc


@triton.jit
def _average_samples(
    channel_ptrs: tl.tensor,
    bin_y: tl.tensor, bin_x: tl.tensor, bin_h: tl.tensor, bin_w: tl.tensor, height: tl.tensor, width: tl.tensor,
    scale: tl.tensor,
    SAMPLING_RATIO: tl.constexpr, PIXEL_STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `scale` times the FP32 (bins, channels) means of the samples of one row of bins."""
    DTYPE: tl.constexpr = channel_ptrs.dtype.element_ty
    IS_INT8: tl.constexpr = tl.int8 == DTYPE
    UNIT: tl.constexpr = _FIXED_POINT_ONE if IS_INT8 else 1
    acc = tl.zeros([bin_x.shape[0], channel_ptrs.shape[1]], tl.int32 if IS_INT8 else tl.float32)
    for iy in tl.static_range(SAMPLING_RATIO):
        y = bin_y + (iy + 0.5) * bin_h / SAMPLING_RATIO
        row_acc = acc if IS_INT8 else tl.zeros(acc.shape, tl.float32 if tl.float32 == DTYPE else tl.float16)
        for ix in tl.static_range(SAMPLING_RATIO):
            x = bin_x + (ix + 0.5) * bin_w / SAMPLING_RATIO
            row_acc = _accumulate_sample(
                row_acc, channel_ptrs, y, x, height, width, UNIT / SAMPLING_RATIO, PIXEL_STRIDE
            )
        acc = row_acc if IS_INT8 else acc + row_acc
    return acc * (scale / (UNIT * SAMPLING_RATIO))


@triton.jit
def _roi_align_kernel(
    map_ptrs: tl.tuple, boxes_ptr: tl.tensor, counts_ptr: tl.tensor, out_ptr: tl.tensor,
    heights: tl.tuple, widths: tl.tuple, spatial_scales: tl.tuple, value_scales: tl.tuple,
    NUM_ROIS: tl.constexpr, C: tl.constexpr, PIXEL_STRIDE: tl.constexpr, OUT_H: tl.constexpr, OUT_W: tl.constexpr,
    SAMPLING_RATIO: tl.constexpr, ALIGNED: tl.constexpr,
    MIN_LEVEL: tl.constexpr, MAX_LEVEL: tl.constexpr, CANONICAL_SIZE: tl.constexpr, CANONICAL_LEVEL: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `BLOCK_H` rows of one RoI's bins. Grid: (batch * NUM_ROIS * OUT_H / BLOCK_H, channel blocks)."""
    GRID_H: tl.constexpr = OUT_H // BLOCK_H
    roi, start_y = tl.program_id(0) // GRID_H, tl.program_id(0) % GRID_H * BLOCK_H
    batch_index = roi // NUM_ROIS
    pdl_wait_and_trigger(USE_PDL)
    valid = roi % NUM_ROIS < tl.load(counts_ptr + batch_index)
    x1, y1, x2, y2 = load_box(boxes_ptr + roi * 4, True)
    level = tl.floor(CANONICAL_LEVEL + tl.log2(tl.sqrt((x2 - x1) * (y2 - y1)) / CANONICAL_SIZE) + 1e-6)
    level = tl.where(level > MIN_LEVEL, tl.minimum(level, MAX_LEVEL), MIN_LEVEL).to(tl.int32) - MIN_LEVEL
    # If the strides skip a power of two, some boxes have no level, and torchvision returns zeros for them.
    valid &= level < len(map_ptrs)
    map_ptr, height, width = select_feature_map(map_ptrs, heights, widths, level, batch_index, PIXEL_STRIDE)
    scale, offset = select_item(spatial_scales, level), 0.5 if ALIGNED else 0.0
    bin_w = tl.maximum(x2 * scale - x1 * scale, 0 if ALIGNED else 1) / OUT_W
    bin_h = tl.maximum(y2 * scale - y1 * scale, 0 if ALIGNED else 1) / OUT_H
    offs_w = tl.arange(0, BLOCK_W)[:, None]
    offs_c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    store_mask = (offs_w < OUT_W) & (offs_c < C)
    # Out-of-range elements load in-range addresses and are not stored, since masked loads cost far more instructions.
    channel_ptrs = map_ptr + (offs_c if C % BLOCK_C == 0 else offs_c % C)
    bin_x = x1 * scale - offset + tl.minimum(offs_w, OUT_W - 1) * bin_w
    value_scale = select_item(value_scales, level)
    for row in range(BLOCK_H):
        out_y = start_y + row
        bin_y = y1 * scale - offset + out_y * bin_h
        mean = tl.zeros([BLOCK_W, BLOCK_C], tl.float32)
        if SAMPLING_RATIO > 0:
            if valid:
                mean = _average_samples(
                    channel_ptrs, bin_y, bin_x, bin_h, bin_w, height, width, value_scale, SAMPLING_RATIO, PIXEL_STRIDE
                )
        else:
            # Not `store_mask & valid`: the interpreter broadcasts a scalar comparison in the dtype of its operands.
            load_mask = tl.where(valid, store_mask, False)
            mean = accumulate_adaptive_bins(
                mean, channel_ptrs, load_mask, bin_y, bin_x, bin_h, bin_w, height, width, PIXEL_STRIDE
            )
            mean *= value_scale / tl.maximum(tl.ceil(bin_h).to(tl.int32) * tl.ceil(bin_w).to(tl.int32), 1)
        out_offs = ((roi.to(tl.int64) * OUT_H + out_y) * OUT_W + offs_w) * C + offs_c
        tl.store(out_ptr + out_offs, downcast_output(mean, False, out_ptr.dtype.element_ty), mask=store_mask)


def roi_align(
    workspace: Workspace, features: Pyramid, boxes: Tensor, counts: Tensor, output: Tensor, *,
    strides: Sequence[int], value_scales: Sequence[float], sampling_ratio: int, aligned: bool, canonical_size: int,
    canonical_level: int,
) -> None:  # fmt: skip
    """Pool (batch, rois, 4) `boxes` into the channels-last (batch * rois, C, H, W) `output`.

    An image's RoIs from `counts[image]` on get zeros. Each level's values are multiplied by its entry of
    `value_scales`, which converts between INT8 scales. A `sampling_ratio` of 0 is adaptive.
    """
    total_roi_count, channels, out_h, out_w = output.shape
    block_c = min(BLOCK_C_BYTES // features.maps[0].itemsize, triton.next_power_of_2(channels))
    can_use_whole_rois = sampling_ratio > 0 and max(out_h, out_w) <= MAX_WHOLE_ROI_SIZE
    candidates = (1, out_h) if can_use_whole_rois else (1,)
    has_many_rois = total_roi_count >= MIN_WHOLE_ROIS_PER_SM * workspace.device_info.sm_count
    for block_h in workspace.launcher.select_configs(candidates, candidates[-1] if has_many_rois else 1):
        grid = total_roi_count * out_h // block_h, ceil_div(channels, block_c)
        workspace.launch(
            _roi_align_kernel, grid, features.maps, boxes, counts, output,
            heights=features.heights, widths=features.widths,
            spatial_scales=tuple(1 / stride for stride in strides), value_scales=tuple(map(float, value_scales)),
            NUM_ROIS=boxes.shape[1], C=channels, PIXEL_STRIDE=features.pixel_stride, OUT_H=out_h, OUT_W=out_w,
            SAMPLING_RATIO=sampling_ratio, ALIGNED=aligned,
            MIN_LEVEL=strides[0].bit_length() - 1, MAX_LEVEL=strides[-1].bit_length() - 1,
            CANONICAL_SIZE=canonical_size, CANONICAL_LEVEL=canonical_level,
            BLOCK_H=block_h, BLOCK_W=triton.next_power_of_2(out_w), BLOCK_C=block_c,
            num_warps=2 if block_h == 1 else 4,
        )  # fmt: skip
