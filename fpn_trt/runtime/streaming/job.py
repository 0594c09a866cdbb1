"""The state of one image in a stream, and the interface through which a stream runs a detector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fpn_trt.errors import ImageError, InputError
from fpn_trt.runtime.results import PasteFunction
from fpn_trt.utils.aliases import Detections, Size


class ResultFuture(Protocol):
    """The pending results of one batch."""

    def is_ready(self) -> bool: ...

    def result(self) -> list[Detections]: ...


class StreamConfig(NamedTuple):
    """The configuration of a stream for one detector."""

    device: torch.device
    channels: int
    max_batch: int
    get_padded_size: Callable[[Size], Size]  # Images with equal padded sizes get the same results in a batch as alone.
    paste: PasteFunction | None  # Set if results hold each box's small mask, which this pastes.
    enqueue: Callable[[list[Tensor]], ResultFuture] | None = None  # Returns without waiting for the GPU.
    call: Callable[[list[Tensor]], list[Detections]] | None = None  # Without `enqueue`, runs on `thread_count` threads.
    thread_count: int = 1
    max_in_flight: int = 3  # Concurrent batches, so that the GPU has work while the host processes results.


@dataclass(eq=False, slots=True)
class ImageJob:
    """One image in a stream. A job without an image is a placeholder that keeps its position in the output."""

    key: Any
    error: InputError | None = None
    result: Detections | None = None
    image: Tensor | None = None  # On the device, until it has run.
    size: Size = (0, 0)
    padded_size: Size = (0, 0)
    nbytes: int = 0
    upload_event: torch.cuda.Event | None = None
    position: tuple[int, int] = (0, 0)  # The number of images and of bytes that precede it.
    is_error_named: bool = False  # Whether the message of `error` already names the image.
    is_cancelled: Callable[[], bool] | None = None  # If true before the image starts, it gets no result and no error.

    @classmethod
    def from_read_error(cls, key: Any, error: InputError, nbytes: int = 0) -> "ImageJob":
        """Return the job of an image that could not be read or validated. The message of `error` names the image."""
        return cls(key, to_image_error(error), nbytes=nbytes, is_error_named=True)

    def get_named_error(self, name: str) -> InputError:
        """Return `error` with `name` as its subject. A failed image has run alone, as image 0 of its call."""
        if isinstance(self.error, ImageError):
            return ImageError(name, self.error.predicate)
        return InputError(str(self.error) if self.is_error_named else f"{name}: {self.error}")


def to_image_error(error: Exception) -> InputError:
    """Return `error` without its traceback, which retains tensors. Re-raise it unless it is specific to one image."""
    if isinstance(error, ImageError):
        return ImageError(error.subject, error.predicate)
    if isinstance(error, InputError):
        return InputError(*error.args)
    # On the CPU, torch raises a plain `RuntimeError`, which only its text identifies.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return InputError("there was not enough memory for this image; free memory, or downscale the image.")
    raise error
