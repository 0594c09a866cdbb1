"""The top k of a list as a mask, by bisection, for a `k` above the limit of TensorRT's TopK."""

import numpy as np

from fpn_trt.graph.builder import SymbolicTensor
from fpn_trt.utils.arithmetic import ceil_div

BISECTIONS_PER_LOOP_BODY = 8  # TensorRT synchronizes with the GPU to test a loop's condition.
_MAX_BISECTIONS = 25 + 149  # From an interval of 2**25 to the smallest distance between two FP32 numbers.


def mark_top_k(scores: SymbolicTensor, k: int) -> SymbolicTensor:
    """Return which of the FP32 (batch, length) `scores` are the `k` highest. Ties go to the lower index.

    A score is at most 1, and a negative one is never marked. The length must be below 2**24.
    """
    if (length := scores.shape[1]) <= k:
        return scores >= 0
    cutoff = _find_cutoff(scores, k, 2)
    tie_ranks = scores.as_operand(length - np.arange(length)).where(scores.equals(cutoff), -1)
    ranks = tie_ranks.where(scores <= cutoff, length + 1)
    return ranks >= _find_cutoff(ranks, k, 2 * length)


def _find_cutoff(values: SymbolicTensor, k: int, upper_bound: float) -> SymbolicTensor:
    """Return a (batch, 1) cutoff that exactly `k` of `values` reach or, if ties prevent that, the k-th highest value.

    It is 0 if fewer than `k` values reach 0. All values are below `upper_bound`.
    """

    def count_from(cutoff: SymbolicTensor | float) -> SymbolicTensor:
        return (values >= cutoff).to(np.float32).sum(1)

    def is_unfinished(low: SymbolicTensor, high: SymbolicTensor, low_count: SymbolicTensor) -> SymbolicTensor:
        middle = 0.5 * (low + high)
        return (low_count > k) & (low < middle) & (middle < high)

    def bisect(low: SymbolicTensor, high: SymbolicTensor, low_count: SymbolicTensor) -> tuple[SymbolicTensor, ...]:
        for _ in range(BISECTIONS_PER_LOOP_BODY):
            count = count_from(middle := 0.5 * (low + high))
            is_low = count >= k
            low, high, low_count = middle.where(is_low, low), high.where(is_low, middle), count.where(is_low, low_count)
        return is_unfinished(low, high, low_count), low, high, low_count

    total = count_from(0)
    state = [0 * total, 0 * total + upper_bound, total]
    max_iterations = ceil_div(_MAX_BISECTIONS, BISECTIONS_PER_LOOP_BODY)
    return values.builder.add_loop(bisect, is_unfinished(*state), state, max_iterations)[0]
