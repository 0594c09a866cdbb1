"""`HeadOps.find_keypoints`, against torchvision."""

import torch
from hypothesis import given
from torchvision.models.detection import roi_heads

from fpn_trt.schema.spec import KeypointStage
from tests.support.devices import KERNEL_DEVICE
from tests.support.images import make_noise
from tests.support.operations import (
    POOLING,
    deterministic_examples,
    make_image_info,
    make_random_boxes,
    make_rois,
    seeds,
    slow_with_triton,
)

pytestmark = slow_with_triton


def decode_keypoints(ops, heatmaps, boxes, **stage_fields):
    """Return the CPU keypoints and scores of four `boxes`, which are padded to 16 rows for the call."""
    stage = KeypointStage(pooling=POOLING, **stage_fields)
    padded_heatmaps = heatmaps.repeat(4, 1, 1, 1).to(KERNEL_DEVICE)
    keypoints, scores = ops.find_keypoints(padded_heatmaps, make_rois(boxes), stage, make_image_info((1, 1)))
    return keypoints[0, :4].cpu(), scores[0, :4].cpu()


@deterministic_examples
@given(seeds)
def test_find_keypoints_matches_torchvision(ops, seed):
    heatmaps, boxes = make_noise(4, 3, 56, 56, seed=seed), make_random_boxes(4, seed, 200)
    expected_keypoints, expected_scores = roi_heads.heatmaps_to_keypoints(heatmaps, boxes)
    keypoints, scores = decode_keypoints(ops, heatmaps, boxes)
    torch.testing.assert_close(scores, expected_scores, atol=1e-3, rtol=0)
    torch.testing.assert_close(keypoints, expected_keypoints, atol=1e-2, rtol=0)


def test_find_keypoints_matches_torchvision_for_peaked_heatmaps_in_large_boxes(ops):
    """The kernel searches only around the peaks. The last maximum is an overshoot, far from the highest value."""
    heatmaps = 0.01 * make_noise(4, 3, 56, 56)
    heatmaps[:, 0, 0, 55] += 10
    heatmaps[:, 1, 30, 20] += 10
    heatmaps[:, 2, 5, 5] += 10
    heatmaps[:, 2, 40:42, 47:49] += 8
    boxes = torch.tensor([[0, 0, 300, 200], [5.5, 2.2, 140, 420.7], [0, 0, 700, 30], [3, 4, 99, 99]])
    expected_keypoints, expected_scores = roi_heads.heatmaps_to_keypoints(heatmaps, boxes)
    keypoints, scores = decode_keypoints(ops, heatmaps, boxes)
    torch.testing.assert_close(scores, expected_scores, atol=1e-3, rtol=0)
    torch.testing.assert_close(keypoints, expected_keypoints, atol=1e-2, rtol=0)


@deterministic_examples
@given(seeds)
def test_find_keypoints_normalizes_scores_over_heatmap_for_probabilities(ops, seed):
    heatmaps, boxes = make_noise(4, 3, 56, 56, seed=seed), make_random_boxes(4, seed, 200)
    _, maxima = roi_heads.heatmaps_to_keypoints(heatmaps, boxes)
    _, scores = decode_keypoints(ops, heatmaps, boxes, scores="probability")
    torch.testing.assert_close(scores, maxima.exp() / heatmaps.exp().sum((2, 3)), atol=0, rtol=2e-3)
