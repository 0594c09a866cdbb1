"""Run a sequence of images: prefetch and upload them, batch equal shapes, and yield the results in order.

A prefetch thread reads images from the source and uploads them on a separate CUDA stream. The caller's thread enqueues
batches and collects results, and blocks only when it has no other work. Every bulk run uses this module.
"""

import math
from collections.abc import Callable, Container, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import cache
from typing import Any

import torch

from fpn_trt.data.image.arrays import ImageView
from fpn_trt.runtime.streaming.batcher import Batcher
from fpn_trt.runtime.streaming.job import ImageJob, StreamConfig, to_image_error
from fpn_trt.runtime.streaming.prefetcher import NewestItemPrefetcher, Prefetcher
from fpn_trt.runtime.upload import CHUNK_BYTES, upload_image
from fpn_trt.utils.aliases import Shape
from fpn_trt.utils.torch_internals import get_current_stream_handle

MAX_HELD_BYTES = 512 << 20  # Of images that have been read, and whose results have not been consumed.
MAX_LIVE_BATCHES, MAX_BULK_BATCHES = 5, 16  # The prefetch limits, in batches.
SOURCE_CLOSE_TIMEOUT_SECONDS = 2.0  # Seconds that closing waits for a user's source, which may block indefinitely.


class InferenceStream:
    """Uploads, batches and runs the images of one detector. With `to_host`, results are returned on the CPU."""

    def __init__(self, config: StreamConfig, *, to_host: bool) -> None:
        self.config, self.to_host = config, to_host
        self._upload_stream = _get_upload_stream(config.device) if config.device.type == "cuda" else None

    def use_upload_stream(self) -> AbstractContextManager[Any]:
        """Return a context in which the upload stream is the current CUDA stream."""
        stream = self._upload_stream
        if stream is None or get_current_stream_handle(stream.device_index) == stream.cuda_stream:
            return nullcontext()
        return torch.cuda.stream(stream)

    def set_upload_stream(self) -> None:
        """Make the upload stream current for the rest of this thread, which saves two switches for each image."""
        if self._upload_stream is not None:
            torch.cuda.set_stream(self._upload_stream)

    def create_job(
        self,
        key: Any,
        view: ImageView,
        *,
        borrowed: bool = False,
        serial: bool = False,
        pageable: bool = False,
        retained_bytes: int = 0,
    ) -> ImageJob:
        """Start uploading `view`, and return its job. Any thread may call this.

        A `borrowed` image is copied, since its source may overwrite it with the next frame. That copy uses torch's
        threads unless `serial`: they are faster on average, but occasionally take several milliseconds.
        With `pageable`, the driver stages an image of up to `CHUNK_BYTES`, which must not be pinned. That takes one
        torch call instead of several, each of which waits for the GIL if other threads are busy.
        `retained_bytes` is the memory that `key` retains.
        """
        config, job = self.config, ImageJob(key, size=view.size, nbytes=view.data.nbytes + retained_bytes)
        try:
            job.padded_size = config.get_padded_size(job.size)
            # The current stream may still be writing an image that is already on a GPU.
            with self.use_upload_stream() if view.data.is_cpu else nullcontext():
                if pageable and view.data.nbytes <= CHUNK_BYTES:
                    view = view._replace(data=view.data.to(config.device, non_blocking=True))
                parallel = borrowed and not serial
                job.image = upload_image(view, config.device, config.channels, copy=borrowed, parallel=parallel)
                if self._upload_stream is not None:
                    stream = self._upload_stream if view.data.is_cpu else torch.cuda.current_stream(config.device)
                    job.upload_event = stream.record_event()
        except Exception as error:
            job.error = to_image_error(error)
        if self._upload_stream is None:
            job.nbytes += 4 * math.prod(job.size)  # A resize on the CPU may need an FP32 copy of one channel.
        return job

    def run(
        self,
        jobs: Iterator[ImageJob],
        *,
        live: bool,
        ordered: bool = True,
        on_batch: Callable[[int], object] | None = None,
        partial_shapes: Container[Shape] = (),
    ) -> Generator[ImageJob, None, None]:
        """Yield each job with its result or its error: in order if `ordered`, and otherwise once it has finished.

        A source's exception follows all earlier jobs.
        With `live`, an image never waits for others. Without it, batches depend only on the sequence of images, so
        that a repeated run is bitwise identical. `on_batch` receives the size of each batch that starts. A batch
        that is not full runs only if its (batch size, padded height, padded width) is in `partial_shapes`.
        """
        max_count = self.config.max_batch * (MAX_LIVE_BATCHES if live else MAX_BULK_BATCHES)
        timeout = SOURCE_CLOSE_TIMEOUT_SECONDS if live else None
        prefetcher = Prefetcher(
            jobs, lambda job: job.nbytes, max_count=max_count, max_bytes=MAX_HELD_BYTES, close_timeout=timeout
        )
        with ExitStack() as stack:
            stack.callback(prefetcher.close)
            pool = ThreadPoolExecutor(self.config.thread_count, "fpn-trt detector")  # Its threads start on first use.
            stack.callback(pool.shutdown, cancel_futures=True)
            # Half of the limits, so that the prefetcher can fill the window while earlier images are running.
            window = None if live else (max_count // 2, MAX_HELD_BYTES // 2)
            batcher = Batcher(self.config, pool, window, on_batch, partial_shapes)
            while batcher.pending or not prefetcher.exhausted:
                batcher.add(prefetcher.take(block=batcher.is_idle))
                batcher.advance(exhausted=prefetcher.exhausted)
                # Each yielded job admits one more image. If a live run advanced after each, that image would start
                # alone, and under load the backlog would consist of finished jobs, which cannot be batched.
                finished = batcher.pop_finished(ordered=ordered, max_count=None if live else 1)
                if not finished and batcher.running:
                    batcher.collect()
                while finished:
                    nbytes = finished[0].nbytes
                    yield finished.popleft()
                    prefetcher.release(nbytes)
        if prefetcher.source_error:
            raise prefetcher.source_error

    def run_newest(self, job_factories: Iterator[Callable[[], ImageJob]]) -> Generator[ImageJob, None, None]:
        """Run the job of the newest of `job_factories` whenever the consumer asks for one, and drop the older jobs.

        Nothing runs ahead, since a result that waited for the consumer or behind another batch would be stale.
        """
        prefetcher = NewestItemPrefetcher(job_factories, close_timeout=SOURCE_CLOSE_TIMEOUT_SECONDS)
        with closing(prefetcher), ThreadPoolExecutor(1, "fpn-trt detector") as pool:
            batcher = Batcher(self.config, pool, window=None, on_batch=None)
            for job in prefetcher:
                batcher.add([job])
                batcher.advance(exhausted=False)
                if batcher.running:
                    batcher.collect()
                yield batcher.pending.popleft()
        if prefetcher.source_error:
            raise prefetcher.source_error


@cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one upload stream of `device`, since torch caches freed memory separately for each stream."""
    return torch.cuda.Stream(device)
