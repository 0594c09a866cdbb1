"""Convert the samples of any decoder to 8-bit pixels: band order, bit depth, inversion, alpha and no-data.

Large images are converted a strip of rows at a time, so that no step makes another full-size copy.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpn_trt.data.image import levels
from fpn_trt.data.image.samples import RGB, Samples, SampleTags, Window
from fpn_trt.errors import InputError
from fpn_trt.utils.text import format_count

log = logging.getLogger(__name__)
STRIP_PIXELS = 1 << 18
# For each EXIF orientation, the dimensions to flip. From 5 on, height and width are swapped first.
_FLIP_DIMS = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}
MaskedPixels = tuple[np.ndarray, np.ndarray | None]
_Blocks = list[tuple[np.ndarray, np.ndarray]]  # The color and alpha samples of each window.


class PixelFormat(NamedTuple):
    """The model's channel count, and the user's overrides of a file's tags."""

    channels: int = 3
    bands: tuple[int, ...] | None = None  # Counted from 1.
    value_range: tuple[float, float] | None = None  # The sample values of black and white.


RGB_FORMAT = PixelFormat()


class PixelConverter:
    """Decides once what an image's samples mean, so that every window of it is converted alike."""

    def __init__(self, samples: Samples, name: str, pixel_format: PixelFormat = RGB_FORMAT) -> None:
        """Raise InputError if the bands or the white level are ambiguous. `name` is for messages."""
        tags, dtype = samples.tags, samples.dtype
        if dtype.kind == "c":
            raise InputError(f"{name} has complex values; save their magnitudes as a separate file.")
        self._tags, self._name = tags, name
        self._bands = _choose_bands(tags.roles, pixel_format, name)
        self.color_band_count = len(self._bands)
        self._palette = tags.palette if self._bands == [0] else None
        alpha_bands = [index for index, role in enumerate(tags.roles) if role == "alpha" and index not in self._bands]
        self._alpha_bands = alpha_bands[:1]
        white = 255 if self._palette is not None else tags.white_level or (255 if dtype == np.uint8 else None)
        self._value_range = pixel_format.value_range or (0, white or 1)
        self._opaque: float = tags.white_level or (1 if dtype.kind == "f" else np.iinfo(dtype).max)
        needs_white_level = not (white or pixel_format.value_range)
        if needs_white_level or (self._alpha_bands and tags.ambiguous_alpha):
            blocks = self._read_blocks(samples)
            if self._alpha_bands and tags.ambiguous_alpha:
                blocks = self._check_alpha(samples, blocks)
            if needs_white_level and blocks:
                self._value_range = 0, levels.infer_white_level([color for color, _ in blocks], name)

    def read(self, samples: Samples, window: Window) -> MaskedPixels:
        """Return uint8 (height, width, channels) pixels with transparency on white, and a boolean (height, width) mask.

        The mask is False where there is no data, or None if there is data everywhere. Gray has one channel.
        """
        color, alpha, valid = self._read_samples(samples, window)
        tags = self._tags
        if self._palette is not None:
            pixels = self._palette.take(color[..., 0], axis=0)
        else:
            pixels = _scale(color, *self._value_range)
            pixels = ~pixels if tags.inverted else pixels
        if alpha is not None and not (alpha >= self._opaque).all():
            pixels = _composite_on_white(pixels, alpha, self._opaque, premultiplied=tags.premultiplied)
            valid = alpha > 0 if valid is None else valid & (alpha > 0)
        return pixels, valid

    def _read_samples(
        self, samples: Samples, window: Window
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """Return the color bands, the alpha band, and where the mask, the no-data value and NaN leave data."""
        array = samples.read_bands(window, self._bands + self._alpha_bands)
        color = array[..., : len(self._bands)]
        planes = color.transpose(2, 0, 1)
        conditions = [samples.read_mask(window) > 0] if samples.read_mask else []
        if (nodata := samples.tags.nodata) is not None:
            with np.errstate(over="ignore"):  # A Python int or float is compared in the samples' own, faster dtype.
                value = int(nodata) if color.dtype.kind != "f" and nodata.is_integer() else nodata
                conditions.append(np.logical_or.reduce([plane != value for plane in planes]))
        if color.dtype.kind == "f":
            conditions += map(np.isfinite, planes)
        valid = np.logical_and.reduce(conditions) if conditions else None
        return color, array[..., -1] if self._alpha_bands else None, valid

    def _read_blocks(self, samples: Samples) -> _Blocks:
        """Return the color and alpha samples that have data in up to BLOCK_COUNT scattered windows."""
        blocks = []
        for window in levels.scatter_windows(samples.size, tiled=self._tags.tiled):
            try:
                color, alpha, valid = self._read_samples(samples, window)
            except InputError:  # A corrupt block, which the tiles that contain it report.
                continue
            if alpha is None:
                alpha = color[..., 0]  # Unused.
            else:
                valid = alpha > 0 if valid is None else valid & (alpha > 0)
            if valid is None or valid.all():
                blocks.append((color, alpha))
            elif valid.any():
                blocks.append((color[valid], alpha[valid]))
            if len(blocks) == levels.BLOCK_COUNT:
                break
        return blocks

    def _check_alpha(self, samples: Samples, blocks: _Blocks) -> _Blocks:
        """Set the opaque level, or drop an alpha band that is not transparency. Return the blocks with data."""
        alpha_bands, self._alpha_bands = self._alpha_bands, []
        if blocks:
            opaque = levels.infer_opaque_level([alpha for _, alpha in blocks], self._tags.white_level)
        else:  # An alpha band of zeros is an empty image only if it hides nothing.
            opaque = None if any(color.min() < color.max() for color, _ in self._read_blocks(samples)) else self._opaque
        if opaque is not None:
            self._alpha_bands, self._opaque = alpha_bands, opaque
            return blocks
        log.warning(
            "%s tags band %d as alpha, but it is all zero, or mostly neither opaque nor transparent, as an infrared "
            "band is. That band was ignored.",
            self._name,
            alpha_bands[0] + 1,
        )
        return blocks or self._read_blocks(samples)


def convert_samples(samples: Samples, name: str, pixel_format: PixelFormat = RGB_FORMAT) -> MaskedPixels:
    """Convert a whole image as `PixelConverter.read` does, but repeat gray if `pixel_format` has three channels."""
    is_plain_rgb = samples.dtype == np.uint8 and samples.tags.palette is None and samples.tags == SampleTags(RGB)
    if is_plain_rgb and samples.array is not None and pixel_format == RGB_FORMAT:  # As most JPEGs are.
        return samples.array, None
    converter, (height, width) = PixelConverter(samples, name, pixel_format), samples.size
    pixels, valid = None, None
    for rows in iter_row_slices(height, width):
        strip, strip_valid = converter.read(samples, Window(rows.start, 0, rows.stop - rows.start, width))
        if pixels is None:
            pixels = np.empty((height, width, max(strip.shape[2], pixel_format.channels)), np.uint8)
        if strip.flags.c_contiguous and strip.shape[2] == pixels.shape[2]:
            pixels[rows] = strip
        else:  # NumPy copies a plane several times faster than it loops over a short last dimension.
            for channel in range(pixels.shape[2]):
                pixels[rows, :, channel] = strip[..., channel % strip.shape[2]]
        if strip_valid is not None and not strip_valid.all():
            valid = np.ones((height, width), bool) if valid is None else valid
            valid[rows] = strip_valid
    if pixels is None:
        raise InputError(f"{name} has size {samples.size}; expected a height and a width of at least 1.")
    return pixels, valid


def iter_row_slices(height: int, width: int) -> Iterator[slice]:
    """Yield slices of rows that each hold about STRIP_PIXELS pixels."""
    row_count = max(1, STRIP_PIXELS // max(1, width))
    return (slice(top, min(top + row_count, height)) for top in range(0, height if width else 0, row_count))


def apply_orientation(image: Tensor, orientation: int) -> Tensor:
    """Apply an EXIF `orientation` to a (channels, height, width) `image`."""
    image = image.transpose(1, 2) if orientation in range(5, 9) else image
    return image.flip(_FLIP_DIMS[orientation]) if orientation in _FLIP_DIMS else image


def to_tensor(pixels: np.ndarray) -> Tensor:
    """View (height, width, channels) `pixels` as a (channels, height, width) tensor."""
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _choose_bands(roles: tuple[str, ...], pixel_format: PixelFormat, name: str) -> list[int]:
    """Return the index of the band for each channel, or of one gray band that stands for three."""
    channels, bands, _ = pixel_format
    if bands:
        if max(bands) > len(roles):
            raise InputError(f"{name} has {format_count(len(roles), 'band')}, so there is no band {max(bands)}.")
        return [band - 1 for band in bands]
    if channels == 3 and set(RGB) <= set(roles):
        return [roles.index(color) for color in RGB]
    measured_bands = [index for index, role in enumerate(roles) if role != "alpha"]
    if len(measured_bands) == channels == 3:
        log.warning("%s has three bands but does not name their colors, so they were read as red, green, blue.", name)
    if len(measured_bands) == channels or (len(measured_bands), channels) == (1, 3):
        return measured_bands
    if len(roles) == channels != 3:
        return list(range(channels))
    expected = "red, green and blue" if channels == 3 else f"the {channels} that the model takes"
    raise InputError(
        f"{name} has {len(roles)} bands, and does not say which are {expected}; list them from 1 with `predict`'s "
        f"--bands (bands=), such as --bands {','.join(map(str, range(channels, 0, -1)))}."
    )


def _scale(color: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map the samples from `low` to `high` onto uint8, and clip the others. NaN becomes 0."""
    if color.dtype == np.uint8 and (low, high) == (0, 255):
        return color
    pixels = np.empty_like(color, np.uint8)
    for rows in iter_row_slices(*color.shape[:2]):
        values = color[rows].astype(np.result_type(color.dtype, np.float32))
        if color.dtype.kind == "f":
            values[np.isnan(values)] = low
        values.clip(low, high, out=values)
        values -= low
        values *= 255 / (high - low)
        pixels[rows] = np.rint(values, out=values)
    return pixels


def _composite_on_white(pixels: np.ndarray, alpha: np.ndarray, opaque: float, *, premultiplied: bool) -> np.ndarray:
    """Return uint8 (height, width, channels) `pixels` over white, given (height, width) `alpha` up to `opaque`."""
    result = np.empty((pixels.shape[2], *alpha.shape), np.uint8)
    for rows in iter_row_slices(*alpha.shape):
        opacity = _scale(alpha[rows], 0, opaque).astype(np.uint16)
        for plane, result_plane in zip(pixels[rows].transpose(2, 0, 1), result[:, rows], strict=True):
            if premultiplied:
                result_plane[:] = np.minimum(plane + (255 - opacity), 255)
            else:
                result_plane[:] = 255 - (~plane * opacity + 127) // 255
    return result.transpose(1, 2, 0)
