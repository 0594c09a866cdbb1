"""Group the uploaded images of a stream into batches, start those, and collect their results."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor

from fpn_trt.errors import InputError
from fpn_trt.runtime.streaming.job import ImageJob, ResultFuture, StreamConfig, to_image_error
from fpn_trt.utils.aliases import Detections, Shape


class Batcher:
    """Runs a full batch or a single image, so that a padded shape needs two CUDA graphs, plus its `partial_shapes`.

    A source that is slower than the GPU gets single images and the lowest latency. A faster one fills batches.
    """

    def __init__(
        self,
        config: StreamConfig,
        pool: ThreadPoolExecutor,
        window: tuple[int, int] | None,
        on_batch: Callable[[int], object] | None,
        partial_shapes: Container[Shape] = (),
    ) -> None:
        """With a `window` of (images, bytes), an image waits until its batch is full or that many have followed it."""
        self._config, self._pool, self._window, self._position = config, pool, window, (0, 0)
        self._on_batch, self._partial_shapes = on_batch, partial_shapes
        self._waiting: list[ImageJob] = []
        self.pending: deque[ImageJob] = deque()
        self.running: deque[tuple[list[ImageJob], ResultFuture]] = deque()

    @property
    def is_idle(self) -> bool:
        """Whether progress requires a new image."""
        return not self.pending or not (
            self.running or self.pending[0].image is None or self._select_batch(exhausted=False)
        )

    def add(self, jobs: Iterable[ImageJob]) -> None:
        for job in jobs:
            job.position, self._position = self._position, (self._position[0] + 1, self._position[1] + job.nbytes)
            self.pending.append(job)
            if job.image is not None:
                self._waiting.append(job)

    def advance(self, *, exhausted: bool) -> None:
        """Collect finished batches, and start new ones up to `max_in_flight`. If `exhausted`, no image follows."""
        while self.running and self.running[0][1].is_ready():
            self.collect()
        if len(self.running) < self._config.max_in_flight:
            self._drop_cancelled_jobs()
        if self._config.max_in_flight == 1 and self.pending and self.pending[0].image is None:
            return  # Such results are large, so each is yielded before the next is computed.
        while len(self.running) < self._config.max_in_flight and (batch := self._select_batch(exhausted=exhausted)):
            self._waiting = [job for job in self._waiting if job not in batch]
            try:
                self.running.append((batch, self._start_batch(batch)))
            except Exception as error:
                self._retry_individually(batch, to_image_error(error))

    def collect(self) -> None:
        """Wait for the oldest running batch, and store its results."""
        batch, future = self.running.popleft()
        self._store_results(batch, future.result)

    def pop_finished(self, *, ordered: bool, max_count: int | None) -> deque[ImageJob]:
        """Remove and return up to `max_count` finished jobs. If `ordered`, stop at the first unfinished job."""
        select = takewhile if ordered else filter
        finished = deque(islice(select(lambda job: job.image is None, self.pending), max_count))
        for job in finished:
            self.pending.remove(job)
        return finished

    def _drop_cancelled_jobs(self) -> None:
        for job in [job for job in self._waiting if job.is_cancelled and job.is_cancelled()]:
            job.image = None
            self._waiting.remove(job)

    def _select_batch(self, *, exhausted: bool) -> list[ImageJob]:
        if not self._waiting:
            return []
        first, max_batch = self._waiting[0], self._config.max_batch
        same_shape = [job for job in self._waiting if job.padded_size == first.padded_size][:max_batch]
        if len(same_shape) == max_batch and self._is_within_window(first, same_shape[-1].position):
            return same_shape
        if self._window and not exhausted and self._is_within_window(first, self._position):
            return []
        counts = (
            count for count in range(len(same_shape), 1, -1) if (count, *first.padded_size) in self._partial_shapes
        )
        return same_shape[: next(counts, 1)]

    def _is_within_window(self, first: ImageJob, position: tuple[int, int]) -> bool:
        (count, nbytes), (first_count, first_nbytes) = position, first.position
        return not self._window or (count - first_count < self._window[0] and nbytes - first_nbytes < self._window[1])

    def _start_batch(self, batch: list[ImageJob]) -> ResultFuture:
        config, images = self._config, [job.image for job in batch if job.image is not None]
        stream = torch.cuda.current_stream(config.device) if config.device.type == "cuda" else None
        for job, image in zip(batch, images, strict=True):
            if stream is not None and job.upload_event is not None:
                stream.wait_event(job.upload_event)
                image.record_stream(stream)  # Its memory belongs to the stream that uploaded it.
        if self._on_batch:
            self._on_batch(len(batch))
        if config.enqueue:
            return config.enqueue(images)
        return _ThreadFuture(self._pool.submit(_call_on_stream, stream, config.call, images))

    def _store_results(self, batch: list[ImageJob], get_results: Callable[[], list[Detections]]) -> None:
        try:
            for job, result in zip(batch, get_results(), strict=True):
                job.result, job.image = result, None
            return
        except Exception as error:
            image_error = to_image_error(error)
        self._retry_individually(batch, image_error)

    def _retry_individually(self, batch: list[ImageJob], error: InputError) -> None:
        """Run each image alone, so that only the one that caused the error fails."""
        if len(batch) == 1:
            batch[0].error, batch[0].image = error, None
        else:
            for job in batch:
                self._store_results([job], lambda: self._start_batch([job]).result())  # noqa: B023 (it is called immediately)


class _ThreadFuture:
    def __init__(self, future: Future[list[Detections]]) -> None:
        self.is_ready, self.result = future.done, future.result


def _call_on_stream(stream: torch.cuda.Stream | None, call: Any, images: list[Tensor]) -> list[Detections]:
    if stream is None:
        return call(images)
    with torch.cuda.stream(stream):
        results = call(images)
        stream.record_event().synchronize()  # Other threads read the results, on other streams.
    return results
