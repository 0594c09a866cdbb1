"""Lists of packed (score, index) sort keys, and a rank sort for them.

A key is one int64. Its high word holds the score's bits, transformed to compare as the score does, and its low word
holds the complement of the index. Keys are therefore unique: ties go to the lower index, and results never depend on
the order in which threads append.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

EMPTY_KEY = tl.constexpr(-(2**63) + 1)  # Lower than every valid key.
INT32_MAX = tl.constexpr(0x7FFFFFFF)
RANK_BLOCK_M, RANK_BLOCK_N = 8, 512  # The tile of the comparison matrix in `compute_ranks`.


@dataclass(frozen=True)
class CandidateLists:
    """Variable-length lists of keys. `keys` is (list_count, capacity), and row i has `counts[i]` valid entries."""

    keys: Tensor
    counts: Tensor

    @classmethod
    def allocate(cls, workspace: Workspace, list_count: int, capacity: int) -> Self:
        """Return uninitialized lists. A kernel must zero `counts` before the first `append_keys`."""
        return cls(workspace.empty((list_count, capacity), torch.int64), workspace.empty((list_count,), torch.int32))

    @property
    def capacity(self) -> int:
        return self.keys.shape[1]

    def __len__(self) -> int:
        return len(self.keys)


@triton.jit
def pack_key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the int64 key of an FP32 `score` and a non-negative int32 `index`. NaN ranks first, as in `torch.topk`."""
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    ordered_bits = tl.where(score != score, INT32_MAX, bits ^ ((bits >> 31) & INT32_MAX))
    return (ordered_bits.to(tl.int64) << 32) | (index ^ INT32_MAX).to(tl.int64)


@triton.jit
def unpack_score(key: tl.tensor) -> tl.tensor:
    ordered_bits = (key >> 32).to(tl.int32)
    return (ordered_bits ^ ((ordered_bits >> 31) & INT32_MAX)).to(tl.float32, bitcast=True)


@triton.jit
def unpack_index(key: tl.tensor) -> tl.tensor:
    return (key & INT32_MAX).to(tl.int32) ^ INT32_MAX


@triton.jit
def append_keys(list_ptr: tl.tensor, count_ptr: tl.tensor, keys: tl.tensor, mask: tl.tensor) -> None:
    """Append the entries of the 1D `keys` that `mask` selects to a list, with one atomic add on its count."""
    flags = mask.to(tl.int32)
    append_count = tl.sum(flags)
    if append_count > 0:
        start = tl.atomic_add(count_ptr, append_count, sem="relaxed")
        tl.store(list_ptr + start + tl.cumsum(flags, 0) - 1, keys, mask=mask)


@triton.jit
def compute_ranks(
    list_ptr: tl.tensor, count: tl.tensor, keys_m: tl.tensor, limit: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the ranks of `keys_m` in a list of `count`. A rank of `limit` or more, as for `EMPTY_KEY`, is not exact.

    A key's rank is the number of greater keys. That is quadratic, but lists are short, every rank is computed
    independently, and the loop exits as soon as all ranks of the tile reach `limit`.
    """
    ranks = tl.where(keys_m != EMPTY_KEY, 0, limit)
    start_n = 0
    while (start_n < count) & (tl.min(ranks) < limit):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        keys_n = tl.load(list_ptr + offs_n, mask=offs_n < count, other=EMPTY_KEY)
        ranks += tl.sum((keys_n[None, :] > keys_m[:, None]).to(tl.int32), axis=1)
        start_n += BLOCK_N
    return ranks


@triton.jit(do_not_specialize=["capacity", "limit"])
def _rank_sort_kernel(
    keys_ptr: tl.tensor, counts_ptr: tl.tensor, out_keys_ptr: tl.tensor, out_counts_ptr: tl.tensor,
    capacity: tl.int32, limit: tl.int32,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Store each key whose rank is below `limit` at that rank. Grid: (list, programs that stride over its tiles)."""
    list_index = tl.program_id(0).to(tl.int64)
    pdl_wait_and_trigger(USE_PDL)
    count = tl.load(counts_ptr + list_index)
    if tl.program_id(1) == 0:
        tl.store(out_counts_ptr + list_index, tl.minimum(count, limit))
    start_m = tl.program_id(1) * BLOCK_M
    while start_m < count:
        list_ptr, offs_m = keys_ptr + list_index * capacity, start_m + tl.arange(0, BLOCK_M)
        keys = tl.load(list_ptr + offs_m, mask=offs_m < count, other=EMPTY_KEY)
        ranks = compute_ranks(list_ptr, count, keys, limit, BLOCK_N)
        tl.store(out_keys_ptr + list_index * limit + ranks, keys, mask=ranks < limit)
        start_m += tl.num_programs(1) * BLOCK_M


def get_programs_per_list(workspace: Workspace, list_count: int, tile_count: int, programs_per_sm: int = 16) -> int:
    """Return how many programs share a list's tiles: enough to fill the GPU, few enough to keep empty lists cheap."""
    return min(tile_count, max(2, programs_per_sm * workspace.device_info.sm_count // list_count))


def sort_lists(workspace: Workspace, lists: CandidateLists, limit: int) -> CandidateLists:
    """Return the `limit` greatest keys of each of `lists`, in descending order."""
    output = CandidateLists.allocate(workspace, len(lists), limit)
    grid = len(lists), get_programs_per_list(workspace, len(lists), ceil_div(lists.capacity, RANK_BLOCK_M))
    workspace.launch(
        _rank_sort_kernel, grid, lists.keys, lists.counts, output.keys, output.counts,
        capacity=lists.capacity, limit=limit,
        BLOCK_M=RANK_BLOCK_M, BLOCK_N=RANK_BLOCK_N,
        num_warps=2,
    )  # fmt: skip
    return output
