"""Read and validate the parameters and the image of a detection request."""

import asyncio
import math
from http import HTTPStatus

from aiohttp import BodyPartReader, HttpVersion11, hdrs, web
from aiohttp.http import HttpProcessingError

from fpn_trt.errors import InputError
from fpn_trt.serving.decoding import Upload, make_body_size_error
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.replies import RequestError


def parse_score_thresh(request: web.Request, min_score_thresh: float) -> float | None:
    """Return the `score_thresh` in the query of `request`, or None. Any other parameter is an error."""
    if not request.query_string:
        return None
    if (names := list(request.query.keys())) != ["score_thresh"] or len(request.query) > 1:
        raise InputError(f"the query has the parameters {names!r:.200}; expected only score_thresh, at most once.")
    text = request.query["score_thresh"]
    try:
        score_thresh = float(text)
    except ValueError:
        score_thresh = math.nan
    if not min_score_thresh <= score_thresh <= 1:
        raise InputError(
            f"score_thresh is {text!r:.60}; expected a number from {min_score_thresh}, the server's --score-thresh, "
            "to 1."
        )
    return score_thresh


async def defer_expectation(_: web.Request) -> None:
    """Leave `Expect: 100-continue` to `read_upload`, so that a client that is refused does not send its body."""


async def read_upload(request: web.Request, limits: Limits) -> Upload:
    """Return the body of `request`, or the one file in its form. The application enforces `limits.max_body_bytes`."""
    if (request.content_length or 0) > limits.max_body_bytes:
        raise make_body_size_error(limits)
    is_form = request.content_type.startswith("multipart/")
    encoding = request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower()
    if encoding != "identity" and (is_form or encoding not in ("gzip", "deflate")):
        raise RequestError(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"Content-Encoding is {encoding!r:.60}; expected none, or gzip or deflate for a body that is not a form.",
        )
    try:
        async with asyncio.timeout(limits.upload_timeout):
            if request.version >= HttpVersion11 and request.headers.get(hdrs.EXPECT, "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return Upload(await (_read_form(request) if is_form else request.read()), encoding != "identity")
    except web.HTTPRequestEntityTooLarge:
        raise make_body_size_error(limits) from None
    except TimeoutError:
        raise RequestError(
            HTTPStatus.REQUEST_TIMEOUT,
            f"the image did not arrive within {limits.upload_timeout:g} s (--upload-timeout); send it again.",
        ) from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise InputError(f"the body cannot be read ({str(error)!r:.200}); send it again.") from None


async def _read_form(request: web.Request) -> bytes:
    try:
        reader = await request.multipart()
        if isinstance(part := await reader.next(), BodyPartReader):
            data = bytes(await part.read(decode=True))
            if await reader.next() is None:
                return data
    except (ValueError, RuntimeError, AssertionError) as error:  # aiohttp raises each for some malformed form.
        raise InputError(f"the form cannot be parsed ({str(error)!r:.200}); expected multipart/form-data.") from None
    raise InputError("the form must have exactly one field, the image file; pass score_thresh in the URL's query.")
