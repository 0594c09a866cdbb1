"""`HeadOps.top_k`, against a stable sort."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.images import make_noise
from tests.support.operations import deterministic_examples, image_sizes, move_to_device, seeds, slow_with_triton

SCORE_TRANSFORMS = {
    "distinct": torch.clone,
    "tied": torch.round,
    "equal": torch.zeros_like,
    "negative": lambda scores: scores - 20,
    "large": lambda scores: scores * 100,
    "nan": lambda scores: scores.where(scores < 3, torch.nan),
}


def get_level_indices(top_k):
    """Return each level's selected indices for a batch of one image, from either implementation's result."""
    if isinstance(top_k, list):
        return [indices for _, indices in top_k[0]]
    counts = top_k.counts.tolist()
    return [2**31 - 1 - (keys[:count] & (2**31 - 1)) for keys, count in zip(top_k.keys, counts, strict=True)]


@pytest.mark.slow
@slow_with_triton
@deterministic_examples
@given(image_sizes, seeds, st.sampled_from([1, 100, 1000]), st.sampled_from(list(SCORE_TRANSFORMS)))
@example((90, 120), 0, 100, "equal")
@example((90, 120), 0, 100, "negative")
@example((90, 120), 0, 100, "large")
@example((90, 120), 0, 100, "nan")
def test_top_k_matches_stable_sort(ops, size, seed, k, transform_name):
    levels = [SCORE_TRANSFORMS[transform_name](make_noise(1, 3, *shape, seed=seed)).half() for shape in (size, (2, 3))]
    actual = get_level_indices(ops.top_k(move_to_device(levels), k, 1, None, None))
    for indices, level in zip(actual, levels, strict=True):
        expected = level.permute(0, 2, 3, 1).flatten().sort(descending=True, stable=True).indices[:k]
        assert indices.tolist() == expected.tolist()
