"""Grouped launches, in which one kernel runs several problems, such as the levels of a feature pyramid."""

from collections.abc import Iterable

import triton
import triton.language as tl


def pack_sizes(values: Iterable[int]) -> tuple[int, ...]:
    """Return `values` as one kernel argument, for `select_size`.

    Triton always specializes on whether a tuple's integers are 1 or multiples of 16, so each is multiplied by 16.
    """
    return tuple([16 * value for value in values])


@triton.jit
def select_item(items: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Return `items[index]` for a run-time `index`."""
    selected = items[0]
    for position in tl.static_range(1, len(items)):
        selected = tl.where(index == position, items[position], selected)
    return selected


@triton.jit
def select_size(packed_sizes: tl.tuple, index: tl.tensor) -> tl.tensor:
    return select_item(packed_sizes, index) // 16


@triton.jit
def get_group_index(tile_offsets: tl.tuple, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the index of the problem that `tile` belongs to, and the tile's index within that problem.

    `tile_offsets` is `pack_sizes` of each problem's first tile.
    """
    group = 0
    for position in tl.static_range(1, len(tile_offsets)):
        group += (tile >= tile_offsets[position] // 16).to(tl.int32)
    return group, tile - select_size(tile_offsets, group)
