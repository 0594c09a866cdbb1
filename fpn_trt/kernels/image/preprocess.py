"""Resize, normalize, pad and lay out an image in one kernel.

A program computes `BLOCK_W` consecutive pixels of one row of the network's input, with all channels, so that its stores
are coalesced. Normalization commutes with bilinear interpolation, so it is applied once per output value.
`resize_antialias` and `resize_fixed_point` have the other resize filters, which are Pillow's and OpenCV's.

The output is contiguous NCHW, or packed: a 2 x 2 space-to-depth layout in channels-last memory, whose 16 channels are
ordered (row, column, image channel padded to 4).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.image.resize_antialias import sample_antialiased
from fpn_trt.kernels.image.resize_fixed_point import sample_fixed_point
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.arithmetic import ceil_div

TILE_ELEMENTS = 2048  # BLOCK_W * BLOCK_C.
PACKED_CHANNELS = 16


@triton.jit
def compute_bilinear_taps(out_index: tl.tensor, in_size: tl.tensor, out_size: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the two input pixels of `out_index` and the second one's weight, as for torch's `align_corners=False`."""
    coordinate = tl.maximum(tl.div_rn(in_size.to(tl.float32), out_size.to(tl.float32)) * (out_index + 0.5) - 0.5, 0)
    low = tl.minimum(coordinate.to(tl.int32), in_size - 1)
    return low, tl.minimum(low + 1, in_size - 1), coordinate - low


@triton.jit
def _sample_bilinear(
    channel_ptrs: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor,
    stride_h: tl.tensor, stride_w: tl.tensor, in_h: tl.tensor, in_w: tl.tensor, out_h: tl.tensor, out_w: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the FP32 resized values at (y, x). `channel_ptrs` points to the channels of the image's first pixel."""
    y0, y1, weight_y1 = compute_bilinear_taps(y, in_h, out_h)
    x0, x1, weight_x1 = compute_bilinear_taps(x, in_w, out_w)
    row0_ptrs, row1_ptrs = channel_ptrs + y0.to(tl.int64) * stride_h, channel_ptrs + y1.to(tl.int64) * stride_h
    row0 = (1 - weight_x1) * tl.load(row0_ptrs + x0 * stride_w, mask=mask, other=0).to(tl.float32)
    row0 += weight_x1 * tl.load(row0_ptrs + x1 * stride_w, mask=mask, other=0).to(tl.float32)
    row1 = (1 - weight_x1) * tl.load(row1_ptrs + x0 * stride_w, mask=mask, other=0).to(tl.float32)
    row1 += weight_x1 * tl.load(row1_ptrs + x1 * stride_w, mask=mask, other=0).to(tl.float32)
    return (1 - weight_y1) * row0 + weight_y1 * row1


@triton.jit
def _compute_coordinates(offs_c: tl.tensor, PACKED: tl.constexpr, BLOCK_W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the 2D row and column, in the resized image, of output channels `offs_c` of this program's pixels."""
    y, x = tl.program_id(1), tl.program_id(0) * BLOCK_W + tl.arange(0, BLOCK_W)[:, None]
    if PACKED:
        y, x = y * 2 + offs_c // 8, x * 2 + offs_c // 4 % 2
    else:
        # Triton's interpreter broadcasts a scalar comparison in the dtype of its operands, which is invalid in a mask.
        y = tl.full([1, 1], y, tl.int32)
    return y, x


@triton.jit
def _compute_tile_indices(
    batch_index: tl.tensor, out_w: tl.tensor,
    C: tl.constexpr, PACKED: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the image row, column and channel, the output offset and the store mask of each element of this tile."""
    out_y, out_h, offs_c = tl.program_id(1), tl.num_programs(1), tl.arange(0, BLOCK_C)[None, :]
    offs_w = tl.program_id(0) * BLOCK_W + tl.arange(0, BLOCK_W)[:, None]
    y, x = _compute_coordinates(offs_c, PACKED, BLOCK_W)
    if PACKED:
        channel = offs_c % 4
        out_offs = ((batch_index.to(tl.int64) * out_h + out_y) * out_w + offs_w) * BLOCK_C + offs_c
        store_mask = offs_w < out_w
    else:
        channel = offs_c
        out_offs = ((batch_index.to(tl.int64) * C + offs_c) * out_h + out_y) * out_w + offs_w
        store_mask = (offs_w < out_w) & (offs_c < C)
    return y, x, channel, out_offs, store_mask


@triton.jit
def _select_by_channel(channel: tl.tensor, VALUES: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Return `VALUES[channel]` as FP32, or zero where `channel` is `C` or more."""
    result = tl.zeros(channel.shape, tl.float32)
    for i in tl.static_range(C):
        result = tl.where(channel == i, VALUES[i], result)
    return result


@triton.jit(
    do_not_specialize=[
        "batch_index", "image_offset", "stride_c", "stride_h", "stride_w",
        "in_h", "in_w", "resized_h", "resized_w", "original_h", "original_w", "out_w",
    ],
    do_not_specialize_on_alignment=["image_ptr", "error_flags_ptr"],
)  # fmt: skip
def _preprocess_kernel(
    image_ptr: tl.tensor, out_ptr: tl.tensor, image_info_ptr: tl.tensor, error_flags_ptr: tl.tensor,
    batch_index: tl.int32, image_offset: tl.int64, stride_c: tl.int64, stride_h: tl.int64, stride_w: tl.int64,
    in_h: tl.int32, in_w: tl.int32, resized_h: tl.int32, resized_w: tl.int32,
    original_h: tl.int32, original_w: tl.int32, out_w: tl.int32,
    SCALES: tl.constexpr, BIASES: tl.constexpr, MAX_VALUE: tl.constexpr, ANTIALIAS: tl.constexpr,
    PREMULTIPLY_ALPHA: tl.constexpr, FIXED_POINT: tl.constexpr, PADDING: tl.constexpr,
    C: tl.constexpr, PACKED: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of `out[batch_index]`. Grid: (blocks of a row, output rows). See `Preprocessor.__call__`."""
    y, x, channel, out_offs, store_mask = _compute_tile_indices(batch_index, out_w, C, PACKED, BLOCK_W, BLOCK_C)
    valid = (y < resized_h) & (x < resized_w) & (channel < C)
    pdl_wait_and_trigger(USE_PDL)
    if ANTIALIAS:
        y, x = _compute_coordinates(4 * tl.arange(0, BLOCK_C // 4)[None, :], PACKED, BLOCK_W)
        values = sample_antialiased(
            image_ptr + image_offset, y, x, stride_c, stride_h, stride_w, in_h, in_w, resized_h, resized_w,
            C, PREMULTIPLY_ALPHA,
        )  # fmt: skip
    else:
        # The offsets of a view into a very large image exceed 32 bits.
        channel_ptrs = image_ptr + (image_offset + channel.to(tl.int64) * stride_c)
        if FIXED_POINT:
            values = sample_fixed_point(channel_ptrs, y, x, valid, stride_h, stride_w, in_h, in_w, resized_h, resized_w)
        else:
            values = _sample_bilinear(channel_ptrs, y, x, valid, stride_h, stride_w, in_h, in_w, resized_h, resized_w)
    normalized = values * _select_by_channel(channel, SCALES, C) + _select_by_channel(channel, BIASES, C)
    padding = 0 if PADDING is None else _select_by_channel(channel, PADDING, C)
    tl.store(out_ptr + out_offs, tl.where(valid, normalized, padding), mask=store_mask)
    if image_ptr.dtype.element_ty != tl.uint8:
        max_abs = tl.max(tl.where(values == values, tl.abs(values), float("inf")))
        if max_abs > MAX_VALUE:
            tl.store(error_flags_ptr + batch_index * 2 + (max_abs == float("inf")).to(tl.int32), 1)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        image_info_row_ptr = image_info_ptr + batch_index * 4
        clip_h = resized_h if PADDING is None else tl.num_programs(1) * (2 if PACKED else 1)
        clip_w = resized_w if PADDING is None else out_w * (2 if PACKED else 1)
        tl.store(image_info_row_ptr, clip_h.to(tl.float32))
        tl.store(image_info_row_ptr + 1, clip_w.to(tl.float32))
        tl.store(image_info_row_ptr + 2, tl.div_rn(original_h.to(tl.float32), resized_h.to(tl.float32)))
        tl.store(image_info_row_ptr + 3, tl.div_rn(original_w.to(tl.float32), resized_w.to(tl.float32)))


class Preprocessor:
    """Launches the preprocessing kernel. Its constants are computed once, since the GPU is idle until this launch."""

    def __init__(
        self, mean: tuple[float, ...], std: tuple[float, ...], max_value: float, *, packed: bool,
        white_level: float = 1.0, antialias: bool = False, premultiply_alpha: bool = False, fixed_point: bool = False,
        padding: tuple[float, ...] | None = None,
    ) -> None:  # fmt: skip
        """Floating-point pixels are divided by `white_level`, and uint8 pixels by 255, before normalization.

        `premultiply_alpha` applies only to uint8 images, and implies `antialias` for them. `fixed_point` also applies
        only to those. With `padding`, which has a value for each channel, `image_info` receives the padded size.
        """
        biases = tuple(-channel_mean / channel_std for channel_mean, channel_std in zip(mean, std, strict=True))

        def make_constants(divisor: float, *, is_uint8: bool) -> tuple[Any, ...]:
            has_alpha = premultiply_alpha and is_uint8
            scales, use_antialias = tuple(1 / (divisor * channel_std) for channel_std in std), antialias or has_alpha
            block_c = PACKED_CHANNELS if packed else triton.next_power_of_2(4 if use_antialias else len(mean))
            block_w = TILE_ELEMENTS // block_c
            resize_filter = use_antialias, has_alpha, fixed_point and is_uint8
            return scales, biases, max_value, resize_filter, padding, len(mean), packed, block_w, block_c

        self._float_constants = make_constants(white_level, is_uint8=False)
        self._uint8_constants = make_constants(255, is_uint8=True)

    def __call__(
        self, workspace: Workspace, image: Tensor, resized_size: Size, batch: Tensor, image_info: Tensor,
        error_flags: Tensor, batch_index: int, *, flip_channels: bool, original_size: Size | None = None,
    ) -> None:  # fmt: skip
        """Write the (C, H, W) `image`, resized to `resized_size`, to `batch[batch_index]`.

        `image` is uint8 or any float dtype, with any strides. `image_info[batch_index]` receives the resized size, then
        `original_size` (by default the size of `image`) divided by it. `error_flags[batch_index]` is two int32 values,
        which may be in pinned host memory: the first is set if a value exceeds `max_value`, and the second if a value
        is not finite.
        """
        (channels, in_h, in_w), (stride_c, stride_h, stride_w) = image.shape, image.stride()
        image_offset, stride_c = ((channels - 1) * stride_c, -stride_c) if flip_channels else (0, stride_c)
        original_h, original_w = original_size or (in_h, in_w)
        _, _, out_h, out_w = batch.shape
        constants = self._uint8_constants if image.dtype == torch.uint8 else self._float_constants
        scales, biases, max_value, resize_filter, padding, channel_count, packed, block_w, block_c = constants
        antialias, has_alpha, fixed_point = resize_filter
        grid = ceil_div(out_w, block_w), out_h
        workspace.launch(
            _preprocess_kernel, grid, image, batch, image_info, error_flags,
            batch_index=batch_index, image_offset=image_offset, stride_c=stride_c, stride_h=stride_h, stride_w=stride_w,
            in_h=in_h, in_w=in_w, resized_h=resized_size[0], resized_w=resized_size[1],
            original_h=original_h, original_w=original_w, out_w=out_w,
            SCALES=scales, BIASES=biases, MAX_VALUE=max_value, ANTIALIAS=antialias, PREMULTIPLY_ALPHA=has_alpha,
            FIXED_POINT=fixed_point, PADDING=padding, C=channel_count, PACKED=packed,
            BLOCK_W=block_w, BLOCK_C=block_c,
            key=(image.dtype, batch.dtype, constants),
        )  # fmt: skip


@triton.jit(
    do_not_specialize=["stride_n", "stride_c", "stride_h", "stride_w", "in_h", "in_w", "out_w"],
    do_not_specialize_on_alignment=["images_ptr"],
)
def _pack_images_kernel(
    images_ptr: tl.tensor, out_ptr: tl.tensor,
    stride_n: tl.int64, stride_c: tl.int64, stride_h: tl.int64, stride_w: tl.int64,
    in_h: tl.int32, in_w: tl.int32, out_w: tl.int32,
    C: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_C: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    batch_index = tl.program_id(2)
    y, x, channel, out_offs, store_mask = _compute_tile_indices(batch_index, out_w, C, True, BLOCK_W, BLOCK_C)
    ptrs = images_ptr + (batch_index * stride_n + channel * stride_c + y * stride_h + x * stride_w)
    pdl_wait_and_trigger(USE_PDL)
    values = tl.load(ptrs, mask=(y < in_h) & (x < in_w) & (channel < C), other=0)
    tl.store(out_ptr + out_offs, values.to(tl.float32), mask=store_mask)


def pack_images(workspace: Workspace, images: Tensor, output: Tensor) -> None:
    """Copy (N, C, H, W) `images`, of any strides and float dtype, to `output` in the packed layout."""
    (batch_size, channels, in_h, in_w), (_, _, out_h, out_w) = images.shape, output.shape
    stride_n, stride_c, stride_h, stride_w = images.stride()
    block_w = TILE_ELEMENTS // PACKED_CHANNELS
    grid = ceil_div(out_w, block_w), out_h, batch_size
    workspace.launch(
        _pack_images_kernel, grid, images, output,
        stride_n=stride_n, stride_c=stride_c, stride_h=stride_h, stride_w=stride_w, in_h=in_h, in_w=in_w, out_w=out_w,
        C=channels, BLOCK_W=block_w, BLOCK_C=PACKED_CHANNELS,
        key=(images.dtype, output.dtype, channels),
    )  # fmt: skip
