"""One block of GPU memory that serves every shape of a model."""

import itertools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from fpn_trt.kernels.launch.allocator import Allocator

ALIGNMENT = 512  # TensorRT requires 256 bytes; this is what torch's allocator gives.
type Layout = dict[int, tuple[int, int, Tensor]]  # The live tensors by address: start offset, end offset and tensor.


class Arena(Allocator):
    """A first-fit allocator, so that the same sequence of calls always gets the same addresses.

    A tensor that would end past the block comes from torch's allocator instead, and `needs_growth` becomes true.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._block, self._block_bytes, self._peak_bytes = torch.empty(0, dtype=torch.uint8, device=device), 0, 0
        self._typed_blocks: dict[torch.dtype, Tensor] = {}  # Views of the block.
        self.layout: Layout = {}  # Never mutated, so that it can be saved and restored.

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        byte_count, start = math.prod(shape) * dtype.itemsize, 0
        for used_start, used_end, _ in sorted(self.layout.values()):  # No two have the same start.
            if start + byte_count <= used_start:
                break
            start = used_end
        end = start + byte_count + -byte_count % ALIGNMENT
        self._peak_bytes = max(self._peak_bytes, end)
        tensor = self._view_block(start, shape, dtype) if end <= self._block_bytes else super().empty(shape, dtype)
        if byte_count:
            self.layout = self.layout | {tensor.data_ptr(): (start, end, tensor)}
        return tensor

    def _view_block(self, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a contiguous tensor at byte `start`, with one torch operator, since each one releases the GIL."""
        if (block := self._typed_blocks.get(dtype)) is None:
            block = self._typed_blocks[dtype] = self._block.view(dtype)
        strides = [*itertools.accumulate(reversed(shape), operator.mul, initial=1)][-2::-1]
        return block.as_strided(shape, strides, start // dtype.itemsize)

    def release(self, tensor: Tensor) -> None:
        self.layout = self.layout.copy()
        self.layout.pop(tensor.data_ptr(), None)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self.layout

    def release_all(self) -> None:
        self.layout = {}

    def reset(self) -> None:
        """Release all tensors and discard the peak size, which the GPU may be unable to meet after a failed call."""
        self.layout = {}
        self._peak_bytes = 0

    @property
    def needs_growth(self) -> bool:
        return self._peak_bytes > self._block_bytes

    def grow(self) -> None:
        """Replace the block, which no enqueued work may use. That invalidates all CUDA graphs, so it adds a margin."""
        byte_count = self._peak_bytes + self._peak_bytes // 8 * bool(self._block_bytes)
        self.reset()
        self._block, self._block_bytes, self._typed_blocks = self._block.new_empty(0), 0, {}
        torch.cuda.empty_cache()
        with torch.inference_mode(False):
            self._block, self._block_bytes = self._block.new_empty(byte_count), byte_count
