"""Run a detector over image files: decode on threads before its stream, and convert the results after it."""

import gc
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from fpn_trt.batch.bounded_map import MAX_STAGE_BYTES, THREAD_COUNT, map_bounded, open_thread_pool
from fpn_trt.data import coco
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.data.image.arrays import as_image_view
from fpn_trt.data.photos import ImageFile
from fpn_trt.errors import InputError
from fpn_trt.modules.detector_base import Detector
from fpn_trt.modules.input_validation import DownscaleWarning
from fpn_trt.runtime.streaming.job import ImageJob, to_image_error
from fpn_trt.runtime.streaming.scheduler import InferenceStream
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.text import escape_text


class FileResult[Key](NamedTuple):
    """The final result of a file: the rows that no `PartialResult` held, and its error message, if any."""

    key: Key
    rows: list[coco.Row]
    error: str | None = None


class PartialResult(NamedTuple):
    """The rows of one video frame or one row of tiles. A whole file's rows may not fit in memory."""

    key: str
    part_index: int
    rows: list[coco.Row]


class _ImageTask(NamedTuple):
    key: Any
    file: ImageFile | None = None
    image: Tensor | None = None


def detect_images[Key](
    detector: Detector,
    keys: Iterable[Key],
    open_image: Callable[[Key], ImageFile],
    callback: Callable[[Key, Tensor, HostDetections], object] | None = None,
    hint: DownscaleWarning | None = None,
    *,
    labels: Sequence[int] | None = None,
    save_size: Callable[[Key, Size], object] | None = None,
) -> Generator[FileResult[Key], None, None]:
    """Yield a `FileResult` for each of `keys`, in any order.

    `callback` receives each key with its (channels, height, width) image and its detections. `callback` and
    `open_image` run on worker threads, and an `InputError` from either becomes that image's error. With `labels`,
    other detections are dropped. `save_size` receives the (height, width) of each image that ran, before its result.
    """
    stream, preprocessing = detector.open_stream(), detector.preprocessing

    def read_header(key: Key) -> _ImageTask | ImageJob:
        """Open the file. Decode a small image immediately, which saves a handoff to another thread."""
        try:
            task = _ImageTask(key, file := open_image(key))
        except InputError as error:
            return ImageJob.from_read_error(_ImageTask(key), error)
        return task if file.peak_decode_bytes > MAX_STAGE_BYTES // 32 else decode_image(task)

    def decode_image(task: _ImageTask) -> _ImageTask | ImageJob:
        assert task.file is not None
        if task.file.peak_decode_bytes > MAX_STAGE_BYTES:
            gc.collect()  # Imports during the first call leave cycles of stack frames that reference its image.
        try:
            return task._replace(image=task.file.decode())
        except InputError as error:
            return ImageJob.from_read_error(task, error)

    def upload_image(task: _ImageTask | ImageJob) -> ImageJob:
        if isinstance(task, ImageJob):
            return task
        assert task.file is not None
        try:
            view = as_image_view(task.image, task.file.name, preprocessing.channels)
        except InputError as error:
            return ImageJob.from_read_error(task._replace(image=None), error)
        if hint:
            hint.check(task.file.name, view.size, preprocessing)
        return stream.create_job(task if callback else task._replace(image=None), view)

    def finish_job(job: ImageJob) -> FileResult[Key]:
        (key, file, image), detections = job.key, take_detections(stream, job)
        job.key = None  # The stream's reference to the job must not keep the image alive.
        if detections is None:
            return FileResult(key, [], escape_text(job.get_named_error(file.name) if file else job.error))
        if save_size:
            save_size(key, job.size)
        detections = detections.filter_labels(labels)
        rows = coco.make_rows(detections, job.size)
        try:
            if callback:
                callback(key, image, detections)
        except InputError as error:
            return FileResult(key, rows, escape_text(error))
        return FileResult(key, rows)

    def get_decoding_bytes(task: _ImageTask | ImageJob) -> int | None:
        """Count 4 times the bytes on a CPU, which needs less prefetching and more memory for its networks."""
        if isinstance(task, ImageJob) or task.file is None or task.image is not None:
            return None
        return task.file.peak_decode_bytes * (1 if detector.device.type == "cuda" else 4)

    def make_jobs(pool: ThreadPoolExecutor) -> Iterator[ImageJob]:
        stream.set_upload_stream()  # This generator runs on the prefetch thread, which ends with it.
        # A loop variable here would keep each image alive while the next one is decoded.
        yield from map(
            upload_image, map_bounded(pool, decode_image, map_bounded(pool, read_header, keys), get_decoding_bytes)
        )

    with run_stream(stream, make_jobs) as (pool, jobs):
        if callback or detector.has_masks:
            yield from map_bounded(
                pool, finish_job, jobs, lambda job: estimate_result_bytes(job) + 2 * job.nbytes * bool(callback)
            )
        else:
            yield from map(finish_job, jobs)


@contextmanager
def run_stream(
    stream: InferenceStream,
    make_jobs: Callable[[ThreadPoolExecutor], Iterator[ImageJob]],
    max_threads: int = THREAD_COUNT,
) -> Iterator[tuple[ThreadPoolExecutor, Iterator[ImageJob]]]:
    """Run `make_jobs(pool)` through `stream`, and provide the thread pool and the completed jobs.

    The stream closes before the pool, since its prefetching thread submits to that pool.
    """
    with open_thread_pool(max_threads) as pool, closing(stream.run(make_jobs(pool), live=False)) as completed_jobs:
        yield pool, completed_jobs


def take_detections(stream: InferenceStream, job: ImageJob) -> HostDetections | None:
    """Move the result out of `job` and return it as host detections. On failure, return None with `job.error` set."""
    result, job.result = job.result, None
    try:
        return None if result is None else HostDetections.from_result(result, job.size, stream.config.paste)
    except Exception as error:
        job.error = to_image_error(error)
        return None


def estimate_result_bytes(job: ImageJob) -> int:
    """Return the peak bytes of converting the result of `job`: its masks, and two image-sized FP32 masks."""
    masks = (job.result or {}).get("masks")
    return 0 if masks is None else masks.nbytes + 8 * job.size[0] * job.size[1]
