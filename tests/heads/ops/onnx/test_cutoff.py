"""The top k by bisection, against a stable sort."""

import pytest
import torch

from fpn_trt.heads.ops.onnx.cutoff import mark_top_k
from tests.support.images import make_noise


@pytest.mark.parametrize("k", [1, 5000, 19_999, 20_000])
def test_mark_top_k_matches_stable_sort(run_symbolic, k):
    noise = make_noise(20_000)
    distinct, tied, tiny, saturated = noise.sigmoid(), noise.round().sigmoid(), (noise - 60).sigmoid(), noise * 0 + 1
    scores = torch.stack([distinct, tied, tiny, saturated, distinct.where(noise > 1, -1), -saturated])
    (actual,) = run_symbolic(lambda values: [mark_top_k(values, k).to("float32")], scores)
    ranks = scores.argsort(descending=True, stable=True).argsort()
    assert actual.bool().equal((ranks < k) & (scores >= 0))
