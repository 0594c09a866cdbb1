"""The images of a sweep: decoded once, and then detected on and timed at every point."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from torch import Tensor

from fpn_trt.batch.bounded_map import map_bounded
from fpn_trt.batch.image_job import run_stream, take_detections
from fpn_trt.data.coco import Annotations
from fpn_trt.data.coco_images import AnnotatedImages
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.data.image.arrays import ImageView, as_image_view
from fpn_trt.data.photos import ImageFile, ImageSource, each_image, find_images
from fpn_trt.errors import InputError
from fpn_trt.measure.timing import time_calls
from fpn_trt.modules.detector_base import Detector
from fpn_trt.runtime.streaming.job import ImageJob
from fpn_trt.runtime.upload import upload_image
from fpn_trt.utils.aliases import Size

MAX_CACHE_BYTES = 2 << 30  # Of decoded files. Those beyond it are decoded again at each point.
TIMING_SAMPLE_COUNT = 8
TIMING_SECONDS = 0.03  # For each sample at each batch size.


class SweepImages:
    """A sequence of files and in-memory images. The first `MAX_CACHE_BYTES` of the files are decoded only once."""

    def __init__(self, sources: Sequence[ImageFile | Tensor]) -> None:
        if not sources:
            raise InputError("images is empty; expected a directory of images, or a non-empty iterable.")
        self._sources, self._decoded = sources, dict[int, Tensor]()
        self._names = [item.name if isinstance(item, ImageFile) else f"image {i}" for i, item in enumerate(sources)]
        self._sizes = list[Size]()  # The first `detect` sets these, since decoding may rotate an image.
        file_bytes = [3 * item.size[0] * item.size[1] if isinstance(item, ImageFile) else 0 for item in sources]
        self._is_cacheable = np.cumsum(file_bytes) <= MAX_CACHE_BYTES

    @classmethod
    def open(cls, images: ImageSource, annotations: Annotations | None, *, upright: bool | None) -> "SweepImages":
        """Return the images that `annotations` list under the directory `images`, or without them all of `images`."""
        if not isinstance(images, str | os.PathLike):
            if annotations:
                raise InputError(f"images is a {type(images).__name__}; with annotations, expected a directory.")
            return cls([image.to("cpu", copy=True) for image in each_image(images)])  # A source may reuse its buffer.
        if annotations:
            annotated = AnnotatedImages(images, annotations, upright)
            return cls([annotated.open(index) for index in range(len(annotated))])
        paths = [images] if Path(images).is_file() else [Path(images, name) for name in find_images(images)]
        return cls([ImageFile(path) for path in paths])

    def __len__(self) -> int:
        return len(self._sources)

    def detect(self, detector: Detector) -> list[HostDetections]:
        """Return each image's boxes. As in `evaluate`, only images with equal padded sizes share a batch."""
        stream, channels = detector.open_stream(), detector.preprocessing.channels

        def make_jobs(pool: ThreadPoolExecutor) -> Iterator[ImageJob]:
            views = map_bounded(pool, lambda index: self._read(index, channels), range(len(self)), self._get_nbytes)
            return map(stream.create_job, self._names, views)

        results, sizes = [], []
        with run_stream(stream, make_jobs) as (_, jobs):
            for job in jobs:
                job.result = job.result and {key: job.result[key] for key in ("boxes", "labels", "scores")}
                if (detections := take_detections(stream, job)) is None:
                    raise job.get_named_error(job.key)
                results.append(detections)
                sizes.append(job.size)
        self._sizes = sizes
        return results

    def measure_speed(self, detector: Detector, batch: int) -> tuple[float, float]:
        """Return the median milliseconds of a call on `batch` images, and the images a second in full batches.

        The samples are evenly spaced quantiles of the aspect ratio, which determines the padded size. A batch repeats
        one sample, so it has no more padding than the batches of `Detector.stream`. Call `detect` first.
        """
        by_ratio = sorted(self._sizes, key=lambda size: (size[0] / size[1], size))
        quantiles = (np.arange(TIMING_SAMPLE_COUNT) + 0.5) / TIMING_SAMPLE_COUNT
        sample_counts = Counter(by_ratio[int(quantile * len(by_ratio))] for quantile in quantiles)
        channels, full_batch = detector.preprocessing.channels, max(batch, detector.max_batch)
        milliseconds = {full_batch: list[float](), batch: list[float]()}
        for size, sample_count in sample_counts.items():
            image = upload_image(self._read(self._sizes.index(size), channels), detector.device, channels)
            for batch_size, medians in milliseconds.items():
                # With one input, the warm-up calls include the one that captures the CUDA graph.
                timing = time_calls(detector, [[image] * batch_size], detector.device, TIMING_SECONDS)
                medians += [timing.median_ms] * sample_count
        return float(np.median(milliseconds[batch])), 1e3 * full_batch / float(np.mean(milliseconds[full_batch]))

    def _get_nbytes(self, index: int) -> int:
        """Return the memory that `_read(index)` allocates."""
        source = self._sources[index]
        return source.peak_decode_bytes if isinstance(source, ImageFile) and index not in self._decoded else 0

    def _read(self, index: int, channels: int) -> ImageView:
        image = self._decoded.get(index, self._sources[index])
        if isinstance(image, ImageFile):
            image = image.decode()
            if self._is_cacheable[index]:
                self._decoded[index] = image
        return as_image_view(image, self._names[index], channels)
