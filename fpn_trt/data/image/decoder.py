"""Read one image file. The header is read first, so that a file that is too large is refused before it is decoded."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from fpn_trt.data.directory import get_suffix
from fpn_trt.data.image import formats, jpeg2000, limits, pillow_formats, tiff
from fpn_trt.data.image.pixels import (
    RGB_FORMAT,
    MaskedPixels,
    PixelFormat,
    apply_orientation,
    convert_samples,
    to_tensor,
)
from fpn_trt.data.image.samples import Header, SampleTags
from fpn_trt.errors import InputError
from fpn_trt.utils.filesystem import PathLike, require_regular_file
from fpn_trt.utils.text import escape_text

Source = PathLike | bytes | bytearray | memoryview | BinaryIO
_TILE_HINT = "`predict` with --tile reads a TIFF of any size, if rasterio is installed"
_CONVERT_HINT = "convert it to JPEG, PNG or TIFF"
_RETRY_HINT = f"If other programs open it, {_CONVERT_HINT}; if not, copy it again"


class EncodedImage:
    """A path or the bytes of an image file, with its `name` for messages. It keeps no file open."""

    def __init__(self, source: Source) -> None:
        self._path, self._data = None, b""
        if isinstance(source, str | os.PathLike):
            self._path, self.name = source if isinstance(source, Path) else Path(source), escape_text(source)
            if get_suffix(str(self._path)) in formats.RAW_SUFFIXES:
                raise InputError(f"{self.name} is a camera's raw file; develop it, and {_CONVERT_HINT}.")
            require_regular_file(self._path)
        else:
            file_name = getattr(source, "name", None)
            self._data, self.name = (
                _read_bytes(source),
                escape_text(file_name) if isinstance(file_name, str) else "the image",
            )

    def read_header(self) -> Header:
        with self.open() as file:
            signature, header = file.read(8), None
            if signature.startswith(tiff.SIGNATURES):
                header = tiff.read_header(file, self.name)
            elif signature.startswith(jpeg2000.SIGNATURES):
                header = jpeg2000.read_header(file)
            if header and header.raster_tags:
                return header._replace(raster_tags=self._apply_sidecar(header.raster_tags))
            return pillow_formats.read_header(file, self.name)

    def _apply_sidecar(self, tags: SampleTags) -> SampleTags:
        """Override the roles and the no-data value in `tags` from the `.aux.xml` file that GIS tools write."""
        if self._path is None or not (sidecar := Path(f"{self._path}.aux.xml")).is_file():
            return tags
        try:
            bands = {band.get("band"): band for band in ElementTree.parse(sidecar).iterfind("PAMRasterBand")}
        except ElementTree.ParseError as error:
            raise InputError(f"{escape_text(sidecar)} is not valid XML ({error}); restore or delete it.") from error
        roles, nodata = list(tags.roles), tags.nodata
        for index, role in enumerate(tags.roles):
            if (band := bands.get(str(index + 1))) is not None:
                roles[index] = band.findtext("ColorInterp", role).lower()
                nodata = float(text) if (text := band.findtext("NoDataValue")) else nodata
        return tags._replace(roles=tuple(roles), nodata=nodata)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file at its start, and convert a decoder's exception to an InputError that names the file."""
        try:
            file = self._path.open("rb") if self._path else io.BytesIO(self._data)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(f"{self.name} cannot be opened ({reason}); check its path and permissions.") from error
        with file:
            try:
                yield file
            except InputError:
                raise
            except Image.DecompressionBombError:
                raise _make_pixel_limit_error(self.name) from None
            except UnidentifiedImageError:
                raise _make_format_error(file, self.name) from None
            except MemoryError:
                raise InputError(f"{self.name} does not fit in memory; scale it down or use smaller tiles.") from None
            except Exception as error:  # Each decoder has its own exception classes.
                reason = escape_text(error).strip()
                raise InputError(f"{self.name} cannot be decoded ({reason}). {_RETRY_HINT}.") from error


class ImageFile:
    """An image whose header has been read and checked against the size limits. It keeps no file open."""

    size: tuple[int, int]  # (width, height) as stored, before any EXIF orientation.
    peak_decode_bytes: int  # An estimate of the peak memory of `decode`.

    def __init__(self, source: Source, *, upright: bool = True) -> None:
        """Read the header of `source`. With `upright=False`, `decode` ignores the EXIF orientation."""
        self._file, self._upright = EncodedImage(source), upright
        self._header = header = self._file.read_header()
        self.name, self.size, self.peak_decode_bytes = self._file.name, header.size[::-1], header.decoding_bytes
        if math.prod(self.size) > limits.get_max_pixels():
            raise _make_pixel_limit_error(self.name)
        if self.peak_decode_bytes > limits.MAX_DECODING_BYTES:
            raise InputError(
                f"{self.name} would take {self.peak_decode_bytes / 1e9:.1f} GB to decode, and the limit is "
                f"{limits.MAX_DECODING_BYTES / 1e9:.1f} GB; split it into tiles, or save it as an 8-bit JPEG or PNG. "
                f"{_TILE_HINT}."
            )

    def get_orientation(self) -> int:
        """Return the EXIF orientation. A PNG may store it after its pixels, so this can decode the file."""
        if (orientation := self._header.orientation) is None:
            with self._file.open() as file:
                orientation = pillow_formats.read_orientation(file)
            self._header = self._header._replace(orientation=orientation)
        return orientation

    def decode(self) -> Tensor:
        """Return a uint8 (3, height, width) tensor."""
        return to_tensor(self.decode_masked(RGB_FORMAT)[0])

    def decode_masked(self, pixel_format: PixelFormat) -> MaskedPixels:
        """Return uint8 (height, width, channels) pixels, and a mask that is False where there is no data, or None."""
        orientation = self.get_orientation() if self._upright else 1
        with self._file.open() as file:
            samples = self._header.decode(file)
            samples = samples._replace(tags=self._header.raster_tags or samples.tags)
            pixels, valid = convert_samples(samples, self.name, pixel_format)
        del samples
        if orientation == 1:
            return pixels, valid
        if valid is not None:
            valid = apply_orientation(torch.from_numpy(valid)[None], orientation)[0].numpy()
        return apply_orientation(to_tensor(pixels), orientation).permute(1, 2, 0).numpy(), valid


def read(source: Source, upright: bool = True) -> Tensor:
    """Read a path, encoded bytes or a binary file object into a uint8 (3, height, width) tensor.

    The result is the image that a viewer shows. With `upright=False`, the EXIF orientation is not applied.
    """
    return ImageFile(source, upright=upright).decode()


def _read_bytes(source: Any) -> bytes:
    if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)  # As Pillow does, so that a buffer that was just written can be read.
        source = source.read()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"source is a {type(source).__name__}; expected a path, bytes, or a file in binary mode.")
    return bytes(source)


def _make_pixel_limit_error(name: str) -> InputError:
    max_pixels, hint = limits.get_max_pixels(), "scale it down or split it into tiles"
    if max_pixels < limits.MAX_PIXELS:
        hint += f", or raise Pillow's limit: PIL.Image.MAX_IMAGE_PIXELS = {limits.MAX_PIXELS:_}"
    return InputError(f"{name} has more than {max_pixels:,} pixels; {hint}. {_TILE_HINT}.")


def _make_format_error(file: BinaryIO, name: str) -> InputError:
    file.seek(0)
    if not (signature := file.read(12)):
        return InputError(f"{name} is empty; copy it again.")
    if signature[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") and "HEIF" not in formats.get_readable_formats():
        return InputError(f"{name} is a HEIC image; run `pip install pillow-heif`, or {_CONVERT_HINT}.")
    return InputError(f"{name} is not in a format that can be read. {_RETRY_HINT}.")
