"""Capture GPU work as a CUDA graph while other threads continue to use the GPU."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from fpn_trt.errors import EngineError
from fpn_trt.executors.cuda_graph_edges import remove_pdl_edges
from fpn_trt.utils.torch_internals import stop_allocating_to_pool

CAPTURE_LOCK = threading.RLock()  # Torch allows one capture at a time in a process.
_FAILED_GRAPHS: list[torch.cuda.CUDAGraph] = []  # Torch's allocators keep pointers to these.
_CUDA_ERROR_CAPTURE_INVALIDATED = 901


class CaptureError(EngineError):
    """CUDA invalidated a capture. Torch will not capture into its memory pool again."""


@cache
def _get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Return a private stream. Torch reuses a few streams for each priority, so this one has an unusual priority."""
    return torch.cuda.Stream(device, priority=-2)


def get_aux_streams(device: torch.device, count: int) -> list[int]:
    """Return the handles of `count` streams on which captured work may run parallel branches.

    TensorRT's own auxiliary streams are blocking streams, shared by an engine's contexts. While one of those is being
    captured, no other thread can use the default stream or create a context.
    """
    return [_get_stream(device, 1 + index).cuda_stream for index in range(count)]


def warm_up(enqueue: Callable[[], object], device: torch.device) -> None:
    """Call `enqueue` on the capture stream, so that libraries select their kernels and create their handles."""
    stream, caller_stream = _get_stream(device, 0), torch.cuda.current_stream(device)
    with CAPTURE_LOCK, torch.cuda.stream(stream):
        stream.wait_stream(caller_stream)
        try:
            enqueue()
        finally:
            stream.synchronize()


def capture_graph[Result](
    enqueue: Callable[[], Result], device: torch.device, pool: Any, *, strict: bool
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Capture `enqueue` into the memory `pool`, or a new one for None. Returns the graph and the call's result.

    With `strict`, no library's kernel starts before its predecessors have finished. After any exception, `pool` must
    not be used again. `torch.cuda.graph` would also synchronize the whole device and empty the allocator's cache.
    """
    graph, pool = torch.cuda.CUDAGraph(keep_graph=True), pool or torch.cuda.graph_pool_handle()
    with CAPTURE_LOCK, torch.cuda.stream(_get_stream(device, 0)):
        with _disable_garbage_collection():  # Destroying an engine or a graph on this thread invalidates the capture.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = enqueue()
            except BaseException as error:
                _end_capture(graph, device, pool, error)
                raise
            _end_capture(graph, device, pool, None)
        if strict:
            remove_pdl_edges(graph)
        graph.instantiate()
    return graph, result


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _end_capture(
    graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any, enqueue_error: BaseException | None
) -> None:
    """End the capture. If CUDA invalidated it, raise `CaptureError`, unless `enqueue_error` should propagate."""
    try:
        graph.capture_end()
    except RuntimeError as end_error:
        _FAILED_GRAPHS.append(graph)
        stop_allocating_to_pool(device, pool)
        first_error = enqueue_error or end_error
        # Torch, Triton and our TensorRT calls all report a failed launch as a RuntimeError.
        if isinstance(first_error, RuntimeError) and not isinstance(first_error, torch.OutOfMemoryError):
            raise CaptureError(describe_capture_failure(first_error)) from first_error


def describe_capture_failure(error: RuntimeError) -> str:
    """Return a message that quotes `error`, the first exception of a failed capture.

    It names other threads as a possible cause unless `error.error_code` shows that the captured call itself failed.
    """
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    message = f"CUDA graph capture failed: {first_line}."
    if getattr(error, "error_code", _CUDA_ERROR_CAPTURE_INVALIDATED) != _CUDA_ERROR_CAPTURE_INVALIDATED:
        return message
    return (
        f"{message} One possible cause is that another thread called `torch.cuda.synchronize()`. In that case, retry "
        "the call, and use `warm_up` before such threads start."
    )
