"""Collect the results of enqueued calls from the GPU."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpn_trt.errors import ImageError
from fpn_trt.utils.aliases import Detections, Size

log = logging.getLogger(__name__)
type PasteFunction = Callable[[Tensor, Tensor, Size], Tensor]  # From (masks, boxes, image size) to full-size masks.


class PixelValidator:
    """Reports invalid pixel values. Each detector has one instance, which warns at most once."""

    _has_warned = False

    def check_flags(self, image_index: int, pixel_flags: Sequence[int]) -> None:
        """Raise `ImageError` or warn, according to the (out of range, not finite) `pixel_flags` of one image."""
        is_out_of_range, is_not_finite = pixel_flags
        if is_not_finite:
            raise ImageError(
                f"image {image_index}",
                "has a pixel that is NaN or infinite; expected floats in [0, 1]. "
                "Replace such pixels first, as with `torch.nan_to_num`.",
            )
        if is_out_of_range and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Image %d has floats far outside [0, 1]. If their range is [0, 255], divide by 255 or pass uint8.",
                image_index,
            )


class StatusBuffer:
    """Host memory to which one run's kernels write each image's detection count and pixel flags.

    Waiting for this buffer's event, rather than for the stream, lets one call's host work overlap another's GPU work.
    """

    def __init__(self, device: torch.device, max_batch: int) -> None:
        is_gpu = device.type == "cuda"
        with torch.inference_mode(False):
            self.counts = torch.zeros(max_batch, dtype=torch.int32, pin_memory=is_gpu)
            self.pixel_flags = torch.zeros(max_batch, 2, dtype=torch.int32, pin_memory=is_gpu)
        self._counts_array, self._flags_array = self.counts.numpy(), self.pixel_flags.numpy()
        self._written_event = torch.cuda.Event() if is_gpu else None
        # The run's results, held until `read`: torch would reuse pinned memory that a kernel has yet to write.
        self.outputs: dict[str, Tensor] | None = None

    def record_event(self, stream: torch.cuda.Stream | None) -> None:
        """Mark the point in `stream` after which the buffer is complete."""
        if self._written_event:
            self._written_event.record(stream)

    def is_ready(self) -> bool:
        return self._written_event is None or self._written_event.query()

    def read(self, image_count: int) -> tuple[list[int], list[list[int]]]:
        """Wait for the GPU, return the counts and flags of `image_count` images, and clear the flags for reuse."""
        if self._written_event:
            self._written_event.synchronize()
        counts, pixel_flags = self._counts_array[:image_count].tolist(), self._flags_array[:image_count].tolist()
        self._flags_array.fill(0)
        self.outputs = None
        return counts, pixel_flags

    def __del__(self) -> None:
        """Wait for the GPU, whose kernels may still write here if the results were never read."""
        if suppress is not None:  # Python clears a module's globals at exit.
            with suppress(AttributeError, RuntimeError):
                self.read(0)


class StatusBufferPool:
    """One detector's reusable status buffers, since pinned memory is slow to allocate."""

    def __init__(self, device: torch.device, max_batch: int) -> None:
        self._device, self._max_batch = device, max_batch
        self._free_buffers, self._pixel_checks = list[StatusBuffer](), PixelValidator()

    def acquire(self) -> StatusBuffer:
        try:
            return self._free_buffers.pop()
        except IndexError:
            return StatusBuffer(self._device, self._max_batch)

    def read_and_release(self, status: StatusBuffer, image_count: int, first_index: int) -> list[int]:
        """Return a run's detection counts, and check its pixel flags. Messages number its images from `first_index`."""
        counts, pixel_flags = status.read(image_count)
        self._free_buffers.append(status)
        for image_index, flags in enumerate(pixel_flags, start=first_index):
            self._pixel_checks.check_flags(image_index, flags)
        return counts


class PendingBatch:
    """A call whose work is enqueued."""

    def __init__(
        self,
        status_pool: StatusBufferPool,
        runs: list[tuple[StatusBuffer, dict[str, Tensor]]],
        paste: PasteFunction | None,
        output_sizes: list[Size],
        *,
        as_arrays: bool,
    ) -> None:
        """Each of `runs` has a buffer with a recorded event, and (images, max detections, ...) tensors for the caller.

        `output_sizes` has each image's (height, width) before resizing, at which `paste` draws its masks. With
        `as_arrays`, the tensors are on the host, and results are NumPy views of them.
        """
        self._status_pool, self._runs, self._paste, self._output_sizes = status_pool, runs, paste, output_sizes
        self._read_run = _read_arrays if as_arrays else _read_tensors

    def is_ready(self) -> bool:
        """Return whether `result` would return without waiting for the GPU."""
        return all(status.is_ready() for status, _ in self._runs)

    def result(self) -> list[Detections]:
        """Wait for the GPU, and return each image's detections. Call it once, on the stream that has the work."""
        results: list[Detections] = []
        while self._runs:
            status, fields = self._runs.pop(0)
            image_count = fields["boxes"].shape[0]
            results += self._read_run(
                fields, partial(self._status_pool.read_and_release, status, image_count, len(results))
            )
        if self._paste:
            for result, size in zip(results, self._output_sizes, strict=True):
                with torch.cuda.device_of(result["masks"]):
                    result["masks"] = self._paste(result["masks"], result["boxes"], size)
        return results


def _read_tensors(fields: dict[str, Tensor], wait_for_counts: Callable[[], list[int]]) -> list[Detections]:
    """Return views of each image's valid rows. `as_strided` takes half as long as a slice, and its layout is ready."""
    layouts = [
        (key, value, tuple(value.shape)[2:], value.stride(), value.storage_offset()) for key, value in fields.items()
    ]
    return [
        {
            key: value.as_strided((count, *row_shape), strides[1:], offset + index * strides[0])
            for key, value, row_shape, strides, offset in layouts
        }
        for index, count in enumerate(wait_for_counts())
    ]


def _read_arrays(fields: dict[str, Tensor], wait_for_counts: Callable[[], list[int]]) -> list[Any]:
    arrays = {key: value.numpy() for key, value in fields.items()}
    return [
        {key: array[index, :count] for key, array in arrays.items()} for index, count in enumerate(wait_for_counts())
    ]
