"""Run the images of concurrent requests through one inference stream, which batches them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from fpn_trt.batch.bounded_map import THREAD_COUNT
from fpn_trt.batch.image_job import take_detections
from fpn_trt.data.image.arrays import ImageView, as_image_view
from fpn_trt.executors.runner import MAX_SHAPES
from fpn_trt.modules.detector_base import Detector
from fpn_trt.modules.input_validation import DownscaleWarning
from fpn_trt.runtime.streaming.job import ImageJob
from fpn_trt.serving import replies
from fpn_trt.serving.replies import ImageResult, Reply
from fpn_trt.utils.aliases import Shape

# (height, width) at 4:3, 3:2, 16:9 and 1:1, in both orientations.
COMMON_IMAGE_SIZES = ((480, 640), (640, 480), (480, 720), (720, 480), (720, 1280), (1280, 720), (640, 640))
# With mixed aspect ratios, few images fill a batch, and single images would each pay the host's cost of a run.
PARTIAL_BATCH_SIZES = (2, 4)
_MAX_PARTIAL_BATCH_SHAPES = MAX_SHAPES // 8  # At four batch sizes each, half of the CUDA graphs stay free.
_IMAGE_NAME = "the image"


@dataclass(eq=False, slots=True)
class _Task:
    is_cancelled: Callable[[], bool]
    send_result: Callable[[ImageResult | Reply], object]


class Worker:
    """An image passes through the stream's uploading thread and the thread that calls `run`."""

    def __init__(self, detector: Detector, record_batch_size: Callable[[int], object] | None = None) -> None:
        self._detector, self._record_batch_size = detector, record_batch_size
        self._stream = detector.open_stream()
        self._preprocessing = detector.preprocessing
        self._pool, self._downscale_warning = ThreadPoolExecutor(THREAD_COUNT, "fpn-trt worker"), DownscaleWarning()
        self._decoded = SimpleQueue[tuple[_Task, ImageView] | None]()
        self._unanswered, self._warm_shapes = set[_Task](), set[Shape]()
        self._final_reply: Reply | None = None  # The reply to every request after `stop`.

    def warm_up(self) -> None:
        """Run the detector's `shapes` or else common sizes, at each batch size."""
        config, sizes = self._stream.config, self._detector.options.shapes or COMMON_IMAGE_SIZES
        sizes = sizes if config.device.type == "cuda" else sizes[:1]  # A CPU prepares nothing for each shape.
        batch_sizes = {1, config.max_batch}
        has_engine = "tensorrt" in self._detector.get_runtime_info().executors  # It is tuned for those two sizes only.
        if not has_engine and len(sizes) <= _MAX_PARTIAL_BATCH_SHAPES:
            batch_sizes |= {batch_size for batch_size in PARTIAL_BATCH_SIZES if batch_size < config.max_batch}
        self._detector.warm_up(sizes, batch_sizes)
        self._warm_shapes = {(count, *config.get_padded_size(size)) for size in sizes for count in batch_sizes}

    def run(self) -> None:
        """Run the stream on this thread until `stop`. Raise the detector's error if it is not specific to an image."""
        jobs, has_masks = self._create_jobs(), self._detector.has_masks
        completed_jobs = self._stream.run(
            jobs, live=True, ordered=False, on_batch=self._record_batch_size, partial_shapes=self._warm_shapes
        )
        with closing(completed_jobs):
            for job in completed_jobs:
                run_stage = partial(self._run_stage, job.key, partial(self._take_result, job))
                if has_masks:  # Encoding them here would leave the GPU idle.
                    self._pool.submit(run_stage)
                else:
                    run_stage()

    def check_device(self) -> None:
        """Run one kernel and wait for it, which raises if the GPU is lost. It does not queue behind any batch."""
        with self._stream.use_upload_stream(), suppress(torch.OutOfMemoryError):
            torch.ones(1, device=self._stream.config.device).item()

    def submit(
        self,
        image: Tensor,
        send_result: Callable[[ImageResult | Reply], object],
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Queue a (3, height, width) `image`, and call `send_result` exactly once, with its result or an error reply.

        `image` must not change until then. Any thread may call either callback, so neither may block for long.
        If `is_cancelled` returns True before the image has started, the image is dropped.
        """
        task = _Task(lambda: bool(self._final_reply) or is_cancelled(), send_result)
        self._unanswered.add(task)  # Before the check, so that a concurrent `stop` cannot miss it.
        self._run_stage(task, partial(self._queue_image, task, image))

    def stop(self, reply: Reply) -> None:
        """Answer all pending and later requests with `reply`, and let `run` return."""
        self._final_reply = self._final_reply or reply
        for task in self._unanswered.copy():
            self._answer_task(task, reply)
        self._decoded.put(None)

    def close(self) -> None:
        """Wait for the thread pool. Call this after `run` has returned."""
        self._pool.shutdown(cancel_futures=True)

    def _run_stage(self, task: _Task, stage: Callable[[], ImageResult | Reply | None]) -> None:
        """Call `stage`, and answer `task` if that returns an answer or raises."""
        try:
            answer = (self._final_reply or replies.DISCONNECTED_REPLY) if task.is_cancelled() else stage()
        except Exception as error:
            answer = replies.make_exception_reply(error)
        if answer:
            self._answer_task(task, answer)

    def _answer_task(self, task: _Task, answer: ImageResult | Reply) -> None:
        try:
            self._unanswered.remove(task)
        except KeyError:  # `stop` has answered it.
            return
        task.send_result(answer)

    def _queue_image(self, task: _Task, image: Tensor) -> None:
        view = as_image_view(image, _IMAGE_NAME, self._preprocessing.channels)
        self._downscale_warning.check("an image", view.size, self._preprocessing)
        self._decoded.put((task, view))

    def _create_jobs(self) -> Iterator[ImageJob]:
        self._stream.set_upload_stream()  # This generator runs on the prefetch thread, which ends with it.
        yield from map(self._create_job, iter(self._decoded.get, None))

    def _create_job(self, item: tuple[_Task, ImageView]) -> ImageJob:
        task, view = item
        job = self._stream.create_job(task, view, pageable=True)
        job.is_cancelled = task.is_cancelled
        return job

    def _take_result(self, job: ImageJob) -> ImageResult | Reply:
        if (detections := take_detections(self._stream, job)) is None:
            return replies.make_refusal(job.get_named_error(_IMAGE_NAME))
        return ImageResult(detections, job.size)
