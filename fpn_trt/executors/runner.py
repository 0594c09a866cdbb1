"""Run an executor from any thread. Locking, memory and CUDA graphs are managed here for all executors."""

import logging
import os
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpn_trt.errors import EngineError
from fpn_trt.executors import cuda_graph
from fpn_trt.executors.arena import Arena, Layout
from fpn_trt.executors.interface import Executor, PreparedRun
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import Shape, Size
from fpn_trt.utils.torch_internals import get_current_stream_handle, is_forked_after_cuda_init

log = logging.getLogger(__name__)
MAX_SHAPES = 64  # With a CUDA graph. The same limit applies to shapes that have run without one.
MAX_CAPTURE_ATTEMPTS = 3  # For one shape. A failed capture discards all of the runner's graphs, and leaks its own.

type _GraphKey = tuple[Shape, Hashable]


def check_not_forked(device: torch.device) -> None:
    """Raise `EngineError` if `device` is a GPU and this process was forked after CUDA was initialized."""
    if is_forked_after_cuda_init() and device.type == "cuda":
        raise EngineError(
            "this process was forked after CUDA had started, and cannot use the GPU. Start workers with "
            "multiprocessing's 'spawn' method, or load the model only after the fork."
        )


class Runner:
    """Runs each call directly, which suits the CPU. Call `run`, and copy its result, inside `with runner:`."""

    stream: torch.cuda.Stream | None = None  # On a GPU, inside `with runner:`, the caller's current stream.

    def __init__(self, executor: Executor, workspace: Workspace, max_batch: int) -> None:
        self.executor, self.workspace, self._max_batch = executor, workspace, max_batch

    def __enter__(self) -> None:
        """Do nothing: calls share no state here."""

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        pass

    def split_batch(self, image_count: int, size: Size) -> list[slice]:
        """Return one slice for each run that `image_count` images of the padded `size` need."""
        slices, start = [], 0
        while start < image_count:
            stop = start + self.executor.get_batch_size(min(image_count - start, self._max_batch), size)
            slices.append(slice(start, stop))
            start = stop
        return slices

    def run[Result](
        self,
        shape: Shape,
        write_input: Callable[[Tensor], object],
        postprocess: Callable[[list[Tensor]], Result],
        key: Hashable = None,
    ) -> Result:
        """Call `write_input` on the executor's input tensor, run the executor, and return `postprocess(outputs)`.

        `postprocess` may be captured in a CUDA graph, so it must not synchronize, and must launch the same work for
        calls with equal `shape` and `key`. The result is valid until the next run.
        """
        return self._enqueue(self.executor.prepare(shape), shape, write_input, postprocess)[1]

    def _enqueue[Result](
        self,
        prepared: PreparedRun,
        shape: Shape,
        write_input: Callable[[Tensor], object],
        postprocess: Callable[..., Result],
    ) -> tuple[Tensor, Result]:
        write_input(images := self.executor.input.allocate(self.workspace, shape))
        return images, postprocess(prepared.enqueue(images, self.workspace))


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input: Tensor
    result: Any
    arena_layout: Layout  # The allocations that are live after a replay.
    prepared: PreparedRun  # Keeps alive what the graph points to.


class _ThreadState(threading.local):
    """What one thread has run. Torch keeps cuDNN's handle and execution plans for each thread."""

    def __init__(self) -> None:
        self.has_used_capture_stream = False
        self.enqueued_keys: deque[_GraphKey] = deque(maxlen=MAX_SHAPES)

    def has_warmed_up(self, prepared: PreparedRun, graph_key: _GraphKey) -> bool:
        """Return whether a direct run has done the work of a warm-up, which would also wait for the GPU."""
        if prepared.capture != "first run":
            return graph_key in self.enqueued_keys
        # `postprocess` may use torch's layers, whose shapes depend only on the batch size and the key. A larger size
        # may exceed the arena, and during a capture torch cannot free its cached memory to allocate the excess.
        (batch_size, height, width), key = graph_key
        return any(
            (shape[0], enqueued_key) == (batch_size, key) and shape[1] * shape[2] >= height * width
            for shape, enqueued_key in self.enqueued_keys
        )


class GpuRunner(Runner):
    """Serializes calls: on the host with a lock, and on the GPU with an event, for which the host does not wait."""

    stream: torch.cuda.Stream

    def __init__(
        self, executor: Executor, device: torch.device, device_info: DeviceInfo | None, max_batch: int
    ) -> None:
        self._arena = Arena(device)
        super().__init__(executor, Workspace(device, device_info, allocator=self._arena), max_batch)
        self._device, self._process_id, self._lock = device, os.getpid(), threading.Lock()
        self._graphs: OrderedDict[_GraphKey, _CapturedGraph] = OrderedDict()
        self._uncaptured: OrderedDict[_GraphKey, PreparedRun] = OrderedDict()
        self._capture_failures: Counter[_GraphKey] = Counter()
        self._thread_state = _ThreadState()
        self.stream, self._finished_event = torch.cuda.current_stream(device), torch.cuda.Event()
        self._finished_event.record(self.stream)  # The first call may use another stream than the weights' upload.

    def __enter__(self) -> None:
        check_not_forked(self._device)
        self._lock.acquire()
        try:
            self._caller_device = torch.cuda.current_device()
            if self._caller_device != self._device.index:
                torch.cuda.set_device(self._device)
            if get_current_stream_handle(self._device.index) != self.stream.cuda_stream:
                self.stream = torch.cuda.current_stream(self._device)
                self.stream.wait_event(self._finished_event)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._finished_event.record(self.stream)
            if exception_type:
                self._arena.reset()
            elif self._arena.needs_growth:
                self._grow_arena()
            if self._caller_device != self._device.index:
                torch.cuda.set_device(self._caller_device)
        finally:
            self._lock.release()

    def run[Result](
        self,
        shape: Shape,
        write_input: Callable[[Tensor], object],
        postprocess: Callable[[list[Tensor]], Result],
        key: Hashable = None,
    ) -> Result:
        """Run as `Runner.run` does. A captured shape replays a CUDA graph, whose results are bitwise identical."""
        graph_key = shape, key
        if (captured := self._graphs.get(graph_key)) is None:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False):
                is_recurring = graph_key in self._uncaptured
                prepared = self._uncaptured.pop(graph_key) if is_recurring else self._prepare(shape)
                is_capturable = prepared.capture != "never" and self._capture_failures[graph_key] < MAX_CAPTURE_ATTEMPTS
                # A shape that may never recur must not evict a graph.
                should_capture = is_recurring or (
                    len(self._graphs) < MAX_SHAPES and self._thread_state.has_warmed_up(prepared, graph_key)
                )
                if prepared.capture == "always" or (should_capture and is_capturable):
                    captured = self._capture(prepared, graph_key, postprocess)
                if captured is None:
                    self._uncaptured[graph_key] = prepared
                    if len(self._uncaptured) > MAX_SHAPES:
                        self._evict_oldest(self._uncaptured)
                    _, result = self._enqueue(prepared, shape, write_input, postprocess)
                    self._thread_state.enqueued_keys.append(graph_key)
                    return result
        write_input(captured.input)  # The GPU is idle until this launch, so the bookkeeping follows it.
        captured.graph.replay()
        self._graphs.move_to_end(graph_key)
        self._arena.layout = captured.arena_layout
        return captured.result

    def _prepare(self, shape: Shape) -> PreparedRun:
        self.stream.query()  # A new thread has no CUDA context until it makes a call that needs one.
        matches = (captured.prepared for (graph_shape, _), captured in self._graphs.items() if graph_shape == shape)
        return next(matches, None) or self.executor.prepare(shape)

    def _enqueue[Result](
        self,
        prepared: PreparedRun,
        shape: Shape,
        write_input: Callable[[Tensor], object],
        postprocess: Callable[..., Result],
    ) -> tuple[Tensor, Result]:
        self._arena.release_all()
        return super()._enqueue(prepared, shape, write_input, postprocess)

    def _capture(
        self, prepared: PreparedRun, graph_key: _GraphKey, postprocess: Callable[..., Any]
    ) -> _CapturedGraph | None:
        """Capture and store a graph. Returns None if the capture failed and `prepared` can run without one."""
        shape, is_required = graph_key[0], prepared.capture == "always"
        state = self._thread_state
        if is_required or not (state.has_used_capture_stream and state.has_warmed_up(prepared, graph_key)):
            cuda_graph.warm_up(lambda: self._enqueue(prepared, shape, Tensor.zero_, postprocess), self._device)
            state.has_used_capture_stream = True
        if self._arena.needs_growth:
            self._grow_arena()
        if len(self._graphs) >= MAX_SHAPES:
            self._evict_oldest(self._graphs)
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        try:
            graph, (images, result) = cuda_graph.capture_graph(
                lambda: self._enqueue(prepared, shape, id, postprocess), self._device, pool, strict=is_required
            )
        except BaseException as error:
            state.has_used_capture_stream = False  # The next attempt gets a warm-up.
            self.drop_graphs()  # The next capture needs a new memory pool.
            if is_required or not isinstance(error, cuda_graph.CaptureError):
                raise
            self._capture_failures[graph_key] += 1
            if self._capture_failures[graph_key] == MAX_CAPTURE_ATTEMPTS:
                log.warning("The input shape %s now runs without a CUDA graph, which is slower: %s", shape, error)
            return None
        del self._capture_failures[graph_key]
        self._graphs[graph_key] = _CapturedGraph(graph, images, result, self._arena.layout, prepared)
        return self._graphs[graph_key]

    def _evict_oldest(self, entries: OrderedDict[_GraphKey, Any]) -> None:
        self.stream.synchronize()  # Enqueued work may still use it.
        with cuda_graph.CAPTURE_LOCK:
            entries.popitem(last=False)

    def drop_graphs(self) -> None:
        """Destroy all CUDA graphs. The next call at each of their shapes captures it again."""
        self.stream.synchronize()
        with cuda_graph.CAPTURE_LOCK:
            self._uncaptured.update((graph_key, captured.prepared) for graph_key, captured in self._graphs.items())
            self._graphs.clear()

    def _grow_arena(self) -> None:
        self.drop_graphs()
        with cuda_graph.CAPTURE_LOCK:
            self._arena.grow()

    def __del__(self) -> None:
        if cuda_graph is None or cuda_graph.CAPTURE_LOCK is None:  # Python clears a module's globals at exit.
            return
        if hasattr(self, "_finished_event") and os.getpid() == self._process_id:
            with suppress(RuntimeError), cuda_graph.CAPTURE_LOCK:
                self._finished_event.synchronize()
                self._graphs.clear()
                self._uncaptured.clear()
                del self.executor
