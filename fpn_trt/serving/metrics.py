"""The Prometheus metrics of one server."""

from collections.abc import Callable
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fpn_trt.serving.replies import CLIENT_CLOSED_REQUEST

_LATENCY_BUCKETS_SECONDS = (0.002, 0.004, 0.006, 0.01, 0.02, 0.04, 0.06, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZE_BUCKETS = tuple(2**exponent for exponent in range(9))
_ERROR_STATUSES = (400, 404, 405, 408, 413, 415, CLIENT_CLOSED_REQUEST, 500, 503)


class Metrics:
    def __init__(self, get_queue_length: Callable[[], int], backend_pid: int) -> None:
        """Memory and CPU time are those of `backend_pid`, the detector's process."""
        self.registry = registry = CollectorRegistry()
        ProcessCollector(pid=lambda: backend_pid, registry=registry)
        self.batch_size = Histogram(
            "fpn_trt_batch_size", "Images in each run of the detector.", buckets=_BATCH_SIZE_BUCKETS, registry=registry
        )
        self._latency = Histogram(
            "fpn_trt_request_duration_seconds",
            "Time from the headers of a successful detection request to its reply.",
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._errors = Counter("fpn_trt_errors", "Failed requests, by HTTP status.", ["status"], registry=registry)
        for status in _ERROR_STATUSES:  # Prometheus computes no rate for the first increment of an absent series.
            self._errors.labels(status)
        queue_length = Gauge("fpn_trt_queue_length", "Accepted requests that have no reply yet.", registry=registry)
        queue_length.set_function(get_queue_length)

    def record_reply(self, status: int, seconds: float) -> None:
        if status == HTTPStatus.OK:
            self._latency.observe(seconds)
        else:
            self._errors.labels(int(status)).inc()
