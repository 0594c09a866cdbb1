"""The two-pass selection of a one-stage head with a very large `top_k`, against one pass in PyTorch."""

import pytest
import torch

from fpn_trt.heads import dense
from fpn_trt.heads.ops.interface import FeatureMaps
from fpn_trt.heads.ops.torch_ops import TorchOps
from fpn_trt.runtime.heads import create_head_ops
from fpn_trt.schema.spec import DetectorSpec
from tests.support.devices import KERNEL_DEVICE, make_workspace
from tests.support.images import make_noise
from tests.support.operations import FEATURES, assert_rows_match, make_image_info, unpad_detections

nms = pytest.importorskip("fpn_trt.kernels.detection.nms")
pytestmark = pytest.mark.slow
FIRST_K, LIMIT = 16, 12
# The edge distances of each image's boxes, in cells. NMS keeps all small boxes, and few large ones.
SMALL_DISTANCE, LARGE_DISTANCE = 0.4, 2.5


def make_spec(limit):
    anchors = {"levels": ["0", "1"], "cells": [[(-2, -2, 2, 2)]] * 2, "spacing": "stride", "top_k": 150}
    anchors |= {"coding": {"kind": "signed distances"}, "centerness": True, "late_centerness": True}
    detections = {"score_thresh": 0.1, "nms_thresh": 0.2, "limit": limit}
    fields = {"preprocessing": {}, "features": FEATURES, "anchors": anchors, "detections": detections}
    return DetectorSpec(architecture="test", num_classes=2, **fields)


def make_maps():
    """Return the predictions for two images. In the second, the highest scores are in one cluster."""
    logits = [make_noise(2, 2, length, length, seed=length, device=KERNEL_DEVICE) for length in (12, 6)]
    for level in logits:
        level[1, :, :3, :3] += 5
    distances = logits[0].new_tensor([SMALL_DISTANCE, LARGE_DISTANCE])[:, None, None, None]
    deltas = [distances + 0.01 * level.repeat(1, 2, 1, 1) for level in logits]
    predictions = {"logits": logits, "deltas": deltas, "centerness": [0.3 * level[:, :1] + 8 for level in logits]}
    return FeatureMaps({}, predictions, (48, 48), make_image_info((48, 48), (48, 48)))


def assert_kernels_match_torch(spec):
    actual, expected = (
        unpad_detections(dense.run_dense_head(ops, make_maps(), spec))
        for ops in (create_head_ops(make_workspace(), True), TorchOps())
    )
    for actual_image, expected_image in zip(actual, expected, strict=True):
        assert_rows_match(actual_image, expected_image)


@pytest.fixture
def small_first_pass(monkeypatch):
    monkeypatch.setattr(dense, "MIN_FIRST_PASS_K", FIRST_K)
    monkeypatch.setattr(dense, "FIRST_PASS_K_PER_DETECTION", 1)


def test_two_passes_match_one_pass(small_first_pass):
    assert_kernels_match_torch(make_spec(LIMIT))


def test_second_pass_runs_only_for_image_whose_first_pass_is_incomplete():
    ops, maps, spec = create_head_ops(make_workspace(), True), make_maps(), make_spec(LIMIT)
    detections = dense.run_dense_head(ops, maps, spec.replace_field("anchors.top_k", FIRST_K))
    flags = ops.find_incomplete_images(ops.top_k(maps.predictions["logits"], FIRST_K, 2, 0.1, None), detections)
    assert flags.tolist() == [0, 1]
    counts = ops.top_k(maps.predictions["logits"], 20, 2, 0.1, None, flags).counts
    assert torch.equal(counts.cpu(), torch.tensor([0, 0, 20, 20], dtype=torch.int32))


@pytest.mark.parametrize("limit", [LIMIT, 70])
def test_sequential_nms_matches_torchvision(limit, monkeypatch):
    monkeypatch.setattr(nms, "MAX_MATRIX_CAPACITY", 0)
    assert_kernels_match_torch(make_spec(limit))
