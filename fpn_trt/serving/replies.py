"""The status and the JSON body of each reply to a detection request."""

import logging
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

import numpy as np
from pydantic_core import to_json

from fpn_trt.data import coco
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.errors import InputError
from fpn_trt.utils.aliases import Size

log = logging.getLogger(__name__)
CLIENT_CLOSED_REQUEST = 499  # nginx's status for a request whose client has disconnected. It appears only in metrics.


class Reply(NamedTuple):
    """Threads pass this instead of an exception, whose traceback would keep the image alive in a reference cycle."""

    status: int
    body: bytes


class ImageResult(NamedTuple):
    detections: HostDetections
    size: Size  # The image's (height, width).


class RequestError(InputError):
    """A request is refused with a `status` other than 400, which any other `InputError` gets."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def make_error_reply(status: int, message: str) -> Reply:
    return Reply(status, coco.encode_compact_json({"error": message}))


def make_refusal(error: InputError) -> Reply:
    return make_error_reply(error.status if isinstance(error, RequestError) else HTTPStatus.BAD_REQUEST, str(error))


def make_exception_reply(error: Exception) -> Reply:
    """Return the refusal for an `InputError`. Log any other `error`, and return status 500."""
    if isinstance(error, InputError):
        return make_refusal(error)
    log.error("A request caused an unexpected error.", exc_info=error)
    return INTERNAL_ERROR_REPLY


def make_detections_reply(result: ImageResult, class_names: Sequence[str] | None, score_thresh: float | None) -> Reply:
    """Return the detections of `result` that score above `score_thresh`."""
    detections, size = result
    if score_thresh is not None:  # The detector compares its own threshold in FP32.
        detections = detections.take(np.flatnonzero(detections.scores > np.float32(score_thresh)))
    rows = coco.make_rows(detections, size)
    for row in rows:
        row["class_name"] = class_names[row["category_id"]] if class_names else None
    return Reply(HTTPStatus.OK, to_json({"width": size[1], "height": size[0], "detections": rows}))


HEALTHY_REPLY = Reply(HTTPStatus.OK, b'{"status":"ok"}')
DISCONNECTED_REPLY = make_error_reply(CLIENT_CLOSED_REQUEST, "the client has disconnected.")
FAILED_REPLY = make_error_reply(
    HTTPStatus.INTERNAL_SERVER_ERROR, "the detector has failed; see the server's log, and restart it."
)
INTERNAL_ERROR_REPLY = make_error_reply(
    HTTPStatus.INTERNAL_SERVER_ERROR, "the request caused an unexpected error; see the server's log."
)
WARMING_UP_REPLY = make_error_reply(HTTPStatus.SERVICE_UNAVAILABLE, "the server is warming up; retry later.")
SHUTTING_DOWN_REPLY = make_error_reply(HTTPStatus.SERVICE_UNAVAILABLE, "the server is shutting down; retry later.")
