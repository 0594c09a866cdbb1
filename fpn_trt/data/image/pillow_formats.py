"""Read headers with Pillow, and samples too, except where Pillow would drop bits or hide corruption."""

import math
import re
from functools import partial
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from fpn_trt.data.image import formats, jpeg
from fpn_trt.data.image.samples import Header, Samples, Window, get_default_tags, select_bands
from fpn_trt.errors import InputError

_JPEG_FORMATS = ("JPEG", "MPO")  # Phones save MPO: a JPEG followed by its depth or gain maps.
_LAYERED_FORMATS = ("PSD", "TIFF")  # Their further frames are layers or overviews.
# Peak bytes for each pixel while decoding. These decoders keep whole planes or canvases beside Pillow's own copy.
_BYTES_PER_PIXEL = {"AVIF": 24, "HEIF": 24, "JPEG2000": 24, "WEBP": 24}
_DEFAULT_BYTES_PER_PIXEL = 10
_PNG_ORIENTATION_KEYS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def read_header(file: BinaryIO, name: str) -> Header:
    """Identify `file` and choose its decoder. `name` is for error messages."""
    file.seek(0)
    frame = jpeg.parse_plain_header(file.read(jpeg.PLAIN_HEADER_BYTES))
    if frame and frame.height * frame.width <= (Image.MAX_IMAGE_PIXELS or math.inf):  # Pillow warns of a larger one.
        return _make_jpeg_header(frame, orientation=1)
    with _open_image(file) as image:
        if image.format in _JPEG_FORMATS:
            frame = jpeg.JpegFrame(image.height, image.width, image.mode, bool(image.info.get("progressive")))
            return _make_jpeg_header(frame, get_orientation(image))
        if image.format not in _LAYERED_FORMATS and getattr(image, "is_animated", False):
            raise InputError(f"{name} has several frames, and only one would be used; save each frame as its own file.")
        bytes_per_pixel, orientation = _BYTES_PER_PIXEL.get(str(image.format), _DEFAULT_BYTES_PER_PIXEL), None
        decode: Any = _decode_with_pillow
        band_count = len(image.getbands())
        if image.format == "TIFF":  # Pillow applies the orientation itself, and reports the size after it.
            orientation = 1
        elif image.format == "PNG" and _is_16_bit(image):
            decode, bytes_per_pixel = _decode_16_bit_png, max(10, 4 * band_count)
        elif image.format == "PNG":
            decode = _decode_png
        elif image.format == "SGI" and _is_16_bit(image):
            decode = _decode_16_bit_sgi
        elif image.format == "PPM" and image.mode == "RGB" and _get_ppm_white_level(image) > 255:
            decode = _decode_16_bit_ppm
        return Header((image.height, image.width), bytes_per_pixel * image.height * image.width, decode, orientation)


def _make_jpeg_header(frame: jpeg.JpegFrame, orientation: int) -> Header:
    bytes_per_pixel = 4 if frame.mode == "RGB" and not frame.is_progressive else _DEFAULT_BYTES_PER_PIXEL
    decoding_bytes = bytes_per_pixel * frame.height * frame.width
    return Header((frame.height, frame.width), decoding_bytes, partial(_decode_jpeg, mode=frame.mode), orientation)


def read_orientation(file: BinaryIO) -> int:
    """Return the EXIF orientation of `file`. A PNG is decoded only if a chunk after its pixels may hold one."""
    with _open_image(file) as image:
        if image.format == "PNG":
            file.seek(image.tile[0].offset)
            if not any(map(file.read().__contains__, _PNG_ORIENTATION_KEYS)):
                return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        return get_orientation(image)


def get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def get_samples(image: Image.Image) -> Samples:
    """Wrap a loaded `image`. Palettes, color keys and other color spaces are expanded to gray or RGB, with alpha."""
    mode = image.mode
    if not mode.startswith(("I", "F")):  # `convert` would clip these at 255.
        mode = ("L" if Image.getmodebase(mode) == "L" else "RGB") + "A" * image.has_transparency_data

    def read_bands(window: Window, band_indices: list[int]) -> np.ndarray:
        box = window.left, window.top, window.left + window.width, window.top + window.height
        crop = image if box == (0, 0, *image.size) else image.crop(box)
        return select_bands(np.atleast_3d(np.asarray(crop if crop.mode == mode else crop.convert(mode))), band_indices)

    dtype = np.asarray(Image.new(mode, (1, 1))).dtype
    return Samples((image.height, image.width), dtype, get_default_tags(Image.getmodebands(mode)), read_bands)


def _open_image(file: BinaryIO) -> Any:
    return Image.open(file, formats=formats.get_readable_formats())


def _is_16_bit(image: Any) -> bool:
    tile = image.tile[0]
    return "16" in f"{tile.codec_name} {tile.args}"


def _get_ppm_white_level(image: Any) -> int:
    return 255 if image.tile[0].codec_name == "raw" else image.tile[0].args[-1]


def _decode_with_pillow(file: BinaryIO) -> Samples:
    (image := _open_image(file)).load()
    return get_samples(image)


def _decode_jpeg(file: BinaryIO, mode: str) -> Samples:
    try:
        array = jpeg.decode_jpeg(file.read(), "GRAY" if mode == "L" else mode)
    except jpeg.UnsupportedJpegError:
        return _decode_with_pillow(file)
    if mode == "CMYK":  # Stored inverted, as Adobe's programs write it.
        np.invert(array, out=array)
        return get_samples(Image.frombuffer(mode, array.shape[1::-1], array, "raw", mode, 0, 1))
    return Samples.from_array(array, get_default_tags(array.shape[2]))


def _decode_png(file: BinaryIO) -> Samples:
    _open_image(file).verify()  # `load` skips the checksums of the pixel data.
    return _decode_with_pillow(file)


def _decode_16_bit_png(file: BinaryIO) -> Samples:
    """Skip the metadata before the pixels, since libpng logs harmless flaws in it, such as a known bad sRGB profile."""
    chunks = [file.read(8)]
    while (chunk_header := file.read(8))[4:] not in (b"IDAT", b""):
        chunk = chunk_header + file.read(int.from_bytes(chunk_header[:4]) + 4)
        chunks += [chunk] if chunk_header[4:] in (b"IHDR", b"tRNS") else []
    array = np.atleast_3d(imagecodecs.png_decode(b"".join([*chunks, chunk_header, file.read()])))
    return Samples.from_array(array, get_default_tags(array.shape[2]))


def _decode_16_bit_sgi(file: BinaryIO) -> Samples:
    """Widen the high bytes, which are all that Pillow keeps, so that the bit depth is checked."""
    samples = _decode_with_pillow(file)
    return samples._replace(
        dtype=np.dtype(np.uint16), read_bands=lambda *arguments: samples.read_bands(*arguments) * np.uint16(257)
    )


def _decode_16_bit_ppm(file: BinaryIO) -> Samples:
    image = _open_image(file)
    white_level, count = _get_ppm_white_level(image), 3 * image.height * image.width
    file.seek(image.tile[0].offset)
    if image.tile[0].codec_name == "ppm_plain":
        array = np.fromstring(re.sub(rb"#.*", b"", file.read()), np.uint16, sep=" ")[:count]
    else:
        array = np.frombuffer(file.read(2 * count), ">u2")
    tags = get_default_tags(3)._replace(white_level=None if white_level == 65535 else white_level)
    return Samples.from_array(array.reshape(image.height, image.width, 3), tags)
