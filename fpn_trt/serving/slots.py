"""Shared memory with one slot for each accepted request, which holds its body and then its pixels."""

import ctypes
import mmap
import os
import sys
import tempfile
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpn_trt.errors import InputError
from fpn_trt.serving.limits import Limits

RETAINED_BYTES = 8 << 20  # Of each free slot, so that an image of up to 1080p causes no page faults.
_MFD_CLOEXEC = 1
_HEADER_BYTES = 64  # The first byte is nonzero once the request is canceled. The rest aligns the data.


class ImageLayout(NamedTuple):
    shape: tuple[int, ...]  # (channels, height, width).
    strides: tuple[int, ...]


class Slots:
    """A sparse file in memory, of which only the written pages exist. A new process may take it as an argument."""

    def __init__(self, limits: Limits, descriptor: int) -> None:
        """Map `descriptor`, with `limits.max_requests` slots. This owns it, and `close` closes it."""
        self._limits, self._descriptor = limits, descriptor
        data_bytes = max(limits.max_body_bytes, 3 * limits.max_pixels)
        self._slot_bytes = (data_bytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        try:
            os.ftruncate(descriptor, limits.max_requests * self._slot_bytes)
            self._memory = mmap.mmap(descriptor, 0)
        except (OSError, OverflowError) as error:
            self.close()
            raise InputError(
                f"cannot reserve address space for {limits.max_requests:,} requests of {data_bytes:,} bytes ({error}); "
                "lower --max-requests, --max-body-bytes or --max-pixels."
            ) from error

    @classmethod
    def create(cls, limits: Limits) -> "Slots":
        """Return empty slots. Unlike `multiprocessing.shared_memory`, they are not limited by the size of /dev/shm."""
        return cls(limits, create_memory_file())

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach_slots, (self._limits, DupFd(self._descriptor))

    def close(self) -> None:
        """Close the descriptor. The memory stays mapped while this object or one of its images exists."""
        os.close(self._descriptor)

    def write_body(self, slot: int, body: bytes) -> None:
        """Start a request in `slot`, with `body`."""
        self._memory[slot * self._slot_bytes] = 0
        self._get_data(slot)[: len(body)] = body

    def read_body(self, slot: int, byte_count: int) -> bytes:
        return bytes(self._get_data(slot)[:byte_count])

    def write_image(self, slot: int, image: Tensor) -> ImageLayout:
        """Copy a uint8 `image` into `slot` in its own memory order, since a transposition is slow on the host."""
        source = image.numpy()
        axes = sorted(range(source.ndim), key=lambda axis: -source.strides[axis])
        target = np.ndarray([source.shape[axis] for axis in axes], np.uint8, self._get_data(slot))
        target = target.transpose([axes.index(axis) for axis in range(source.ndim)])
        np.copyto(target, source)
        return ImageLayout(target.shape, target.strides)

    def view_image(self, slot: int, layout: ImageLayout) -> Tensor:
        """Return the image in `slot` without copying it."""
        return torch.from_numpy(np.ndarray(layout.shape, np.uint8, self._get_data(slot), strides=layout.strides))

    def cancel(self, slot: int) -> None:
        self._memory[slot * self._slot_bytes] = 1

    def is_cancelled(self, slot: int) -> bool:
        return bool(self._memory[slot * self._slot_bytes])

    def trim(self, slot: int) -> None:
        """Free the pages of `slot` beyond `RETAINED_BYTES`, in every process."""
        if (byte_count := self._slot_bytes - RETAINED_BYTES) > 0:
            with suppress(AttributeError, OSError):  # macOS and some sandboxes cannot, and keep the pages for reuse.
                self._memory.madvise(mmap.MADV_REMOVE, slot * self._slot_bytes + RETAINED_BYTES, byte_count)

    def _get_data(self, slot: int) -> memoryview:
        start = slot * self._slot_bytes
        return memoryview(self._memory)[start + _HEADER_BYTES : start + self._slot_bytes]


def create_memory_file() -> int:
    """Return the descriptor of an empty file that has no name. Only Linux keeps it off the disk."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    # Portable builds of Python lack `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"fpn-trt", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _attach_slots(limits: Limits, duplicate: Any) -> Slots:
    return Slots(limits, duplicate.detach())
