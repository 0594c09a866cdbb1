"""Implement `Detector.stream`: run a user's image source through an `InferenceStream`."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial

import torch

from fpn_trt.data.image.arrays import as_image_view
from fpn_trt.errors import InputError
from fpn_trt.runtime.streaming.job import ImageJob
from fpn_trt.runtime.streaming.scheduler import InferenceStream
from fpn_trt.utils.aliases import Detections, Size


def stream_results(
    stream: InferenceStream,
    images: Iterator[object],
    check_size: Callable[[str, Size], None],
    *,
    return_errors: bool,
    drop_stale: bool,
) -> Generator[Detections | InputError, None, None]:
    """Yield each image's detections in order. With `return_errors`, yield an image's error instead of raising it.

    With `drop_stale`, run only the newest image each time, and add its position in `images` to its result as "index".
    """

    def create_job(index: int, image: object) -> ImageJob:
        name = f"image {index}"
        try:
            view = as_image_view(image, name, stream.config.channels)
        except InputError as error:
            return ImageJob(index, error, is_error_named=True)
        check_size(name, view.size)
        return stream.create_job(index, view, borrowed=True, serial=drop_stale)

    if drop_stale:
        completed_jobs = stream.run_newest(partial(create_job, index, image) for index, image in enumerate(images))
    else:
        completed_jobs = stream.run(map(create_job, itertools.count(), images), live=True)
    with closing(completed_jobs):
        for job in completed_jobs:
            if job.error is None:
                yield _take_result(stream, job) | ({"index": job.key} if drop_stale else {})
            elif return_errors:
                yield job.get_named_error(f"image {job.key}")
            else:
                raise job.get_named_error(f"image {job.key}") from job.error.__cause__


def _take_result(stream: InferenceStream, job: ImageJob) -> Detections:
    """Remove the result from `job`. Masks are pasted only here, so that only one image's full-size masks exist."""
    assert job.result is not None
    result, job.result = job.result, None
    if stream.to_host:  # Copy, since results that a user keeps must not retain pinned memory.
        is_pinned = stream.config.enqueue is not None
        result = {
            key: value.to("cpu", copy=is_pinned) if isinstance(value, torch.Tensor) else value
            for key, value in result.items()
        }
    if stream.config.paste:
        with torch.cuda.device_of(result["masks"]):
            result["masks"] = stream.config.paste(result["masks"], result["boxes"], job.size)
    return result
