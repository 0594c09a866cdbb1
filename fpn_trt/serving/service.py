"""The routes of the server, its admission control and its health."""

import asyncio
import logging
import time
from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client.aiohttp import make_aiohttp_handler

from fpn_trt.errors import InputError
from fpn_trt.serving import replies
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.metrics import Metrics
from fpn_trt.serving.pipeline import Pipeline
from fpn_trt.serving.replies import Reply
from fpn_trt.serving.uploads import defer_expectation, parse_score_thresh, read_upload
from fpn_trt.utils.text import format_count

log = logging.getLogger(__name__)
_ROUTES_HINT = "expected POST /detect, or GET /health/live, /health/ready or /metrics"


class Service:
    """Create it, and call its methods, on the frontend's event loop. A disconnect must cancel its handlers."""

    def __init__(self, pipeline: Pipeline, limits: Limits, min_score_thresh: float, backend_pid: int) -> None:
        self._pipeline, self._limits, self._min_score_thresh = pipeline, limits, min_score_thresh
        self._active_count, self._idle_event = 0, asyncio.Event()
        self._idle_event.set()
        self.metrics = Metrics(lambda: self._active_count, backend_pid)
        # The reply that says why no detection request is accepted, or None if the detector is ready.
        self.unavailable_reply: Reply | None = replies.WARMING_UP_REPLY
        self._overloaded_reply = replies.make_error_reply(
            HTTPStatus.SERVICE_UNAVAILABLE,
            f"the server is at its limit of {format_count(limits.max_requests, 'request')} (--max-requests); "
            "retry later.",
        )

    def create_app(self) -> web.Application:
        app = web.Application(client_max_size=self._limits.max_body_bytes, middlewares=[self._convert_errors])
        app.router.add_post("/detect", self._handle_detect, expect_handler=defer_expectation)
        app.router.add_get("/health/live", self._handle_live)
        app.router.add_get("/health/ready", self._handle_ready)
        app.router.add_get("/metrics", make_aiohttp_handler(self.metrics.registry))
        return app

    async def wait_until_idle(self) -> None:
        """Wait up to `shutdown_timeout` for the accepted requests."""
        try:
            await asyncio.wait_for(self._idle_event.wait(), self._limits.shutdown_timeout)
        except TimeoutError:
            log.warning("%s did not finish within --shutdown-timeout.", format_count(self._active_count, "request"))

    async def _handle_live(self, _: web.Request) -> web.Response:
        if not self.unavailable_reply:  # An idle server would not notice otherwise that its GPU is lost.
            return _make_response(await self._pipeline.check_device())
        has_failed = self.unavailable_reply == replies.FAILED_REPLY
        return _make_response(replies.FAILED_REPLY if has_failed else replies.HEALTHY_REPLY)

    async def _handle_ready(self, _: web.Request) -> web.Response:
        return _make_response(self.unavailable_reply or replies.HEALTHY_REPLY)

    async def _handle_detect(self, request: web.Request) -> web.Response:
        start = time.perf_counter()
        reply = self.unavailable_reply or await self._detect(request)
        self.metrics.record_reply(reply.status, time.perf_counter() - start)
        response = _make_response(reply)
        if hdrs.EXPECT in request.headers and not request.content.is_eof():
            response.force_close()  # The body may never follow, and the next request would be read in its place.
        return response

    async def _detect(self, request: web.Request) -> Reply:
        """Refuse `request` before its body is read, or count it until its image is freed, even after a disconnect."""
        if self._active_count >= self._limits.max_requests:
            return self._overloaded_reply
        self._active_count += 1
        self._idle_event.clear()
        try:
            score_thresh = parse_score_thresh(request, self._min_score_thresh)
            return await self._pipeline.detect(await read_upload(request, self._limits), score_thresh)
        except InputError as error:
            return replies.make_refusal(error)
        except (OSError, asyncio.CancelledError):  # The client has disconnected.
            return replies.DISCONNECTED_REPLY
        finally:
            self._active_count -= 1
            if not self._active_count:
                self._idle_event.set()

    @web.middleware
    async def _convert_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answer in JSON where aiohttp would answer in plain text."""
        try:
            return await handler(request)
        except web.HTTPError as error:
            message = f"{request.method} {request.path!r:.200}: {error.reason}; {_ROUTES_HINT}."
            response = _make_response(replies.make_error_reply(error.status, message))
            if hdrs.ALLOW in error.headers:
                response.headers[hdrs.ALLOW] = error.headers[hdrs.ALLOW]
        except Exception as error:
            response = _make_response(replies.make_exception_reply(error))
        self.metrics.record_reply(response.status, 0)
        return response


def _make_response(reply: Reply) -> web.Response:
    headers = {"Retry-After": "1"} if reply.status == HTTPStatus.SERVICE_UNAVAILABLE else None
    return web.Response(status=reply.status, body=reply.body, content_type="application/json", headers=headers)
