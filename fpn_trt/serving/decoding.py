"""Decompress and decode an uploaded image, within the server's limits."""

import math
import zlib
from http import HTTPStatus
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image
from torch import Tensor

from fpn_trt.data.image.decoder import EncodedImage, ImageFile
from fpn_trt.errors import InputError
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.replies import RequestError

_ZLIB_OR_GZIP_WBITS = zlib.MAX_WBITS + 32


class Upload(NamedTuple):
    data: bytes
    is_compressed: bool = False


def decode_upload(upload: Upload, limits: Limits) -> Tensor:
    """Return `upload` as a uint8 (3, height, width) image. Of one above `limits.max_pixels`, read only the header."""
    data = _decompress(upload.data, limits) if upload.is_compressed else upload.data
    try:
        file = ImageFile(data)
    except InputError as error:  # The decoder has a pixel limit of its own, and so has Pillow.
        is_refused_by_pillow = isinstance(error.__context__, Image.DecompressionBombError)
        if not is_refused_by_pillow and math.prod(EncodedImage(data).read_header().size) <= limits.max_pixels:
            raise
    else:
        if math.prod(file.size) <= limits.max_pixels:
            return file.decode()
    raise RequestError(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"the image has more than {limits.max_pixels:,} pixels (--max-pixels); scale it down.",
    )


def warm_up_decoder() -> None:
    """Load the JPEG decoder."""
    decode_upload(Upload(simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))), Limits())


def _decompress(data: bytes, limits: Limits) -> bytes:
    """Decompress here, since aiohttp would block the event loop, and answer an unknown encoding in plain text."""
    decompressor = zlib.decompressobj(_ZLIB_OR_GZIP_WBITS)
    try:
        data = decompressor.decompress(data, limits.max_body_bytes + 1)
    except zlib.error as error:
        raise InputError(f"the body cannot be decompressed ({error}); check its Content-Encoding.") from None
    if len(data) > limits.max_body_bytes:
        raise make_body_size_error(limits)
    if not decompressor.eof or decompressor.unused_data:
        raise InputError("the body cannot be decompressed: it is truncated, or has trailing data; send it again.")
    return data


def make_body_size_error(limits: Limits) -> RequestError:
    return RequestError(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"the body has more than {limits.max_body_bytes:,} bytes (--max-body-bytes); send a smaller file.",
    )
