"""A one-stage head in ONNX, with a `top_k` above the limit of TensorRT's TopK, against the eager operations."""

import numpy as np
import pytest
import torch

from fpn_trt.heads.dense import run_dense_head
from fpn_trt.heads.ops.interface import FeatureMaps
from fpn_trt.heads.ops.onnx.onnx_ops import OnnxOps
from fpn_trt.heads.ops.torch_ops import TorchOps
from fpn_trt.schema.spec import DetectorSpec
from tests.support.images import make_noise

SIZE, STRIDES, CLASS_COUNT, TOP_K = (256, 320), (8, 16, 32), 20, 4000


def make_spec(anchor_fields):
    """Return a spec whose boxes overlap so much that NMS reads every candidate, so that `TOP_K` affects the result."""
    anchors = {"cells": [[(-80, -80, 80, 80)]] * 3, "coding": {"kind": "signed distances", "strict": True}}
    return DetectorSpec(
        architecture="",
        preprocessing={},
        features={"levels": [{"name": str(stride), "channels": 1, "stride": stride} for stride in STRIDES]},
        num_classes=CLASS_COUNT,
        anchors=anchors | {"top_k": TOP_K} | anchor_fields,
        detections={"score_thresh": 0.001, "nms_thresh": 0.01, "limit": 300},
    )


@pytest.mark.parametrize(
    "anchor_fields",
    [
        {},
        {"centerness": True, "late_centerness": True},
        {"centerness": True, "cells": [[(-80, -80, 80, 80), (-90, -70, 90, 70)]] * 3, "offset": 0.5},
        {"bins": 2, "delta_scales": (0.5, 1, 2)},
    ],
    ids=["plain", "late centerness", "two anchors", "bins"],
)
def test_dense_head_with_large_top_k_matches_eager_ops(run_symbolic, anchor_fields):
    spec = make_spec(anchor_fields)
    channels = spec.get_prediction_channels()
    inputs = [
        make_noise(2, count, SIZE[0] // stride, SIZE[1] // stride, seed=count + stride)
        for count in channels.values()
        for stride in STRIDES
    ]
    for deltas in inputs[3:6]:
        deltas.mul_(0.2).add_(0.3)

    def run_head(ops, levels, spec=spec):
        predictions = {name: list(levels[3 * index : 3 * index + 3]) for index, name in enumerate(channels)}
        return run_dense_head(ops, FeatureMaps({}, predictions, SIZE, torch.tensor([[*SIZE, 1.0, 1.0]] * 2)), spec)

    def run_onnx_head(*levels):
        detections = run_head(OnnxOps(use_fp16=False), levels)
        return detections.boxes, detections.scores, detections.labels, detections.valid.to(np.float32)

    boxes, scores, labels, valid = run_symbolic(run_onnx_head, *inputs)
    expected, valid = run_head(TorchOps(), inputs), valid.bool()
    unlimited = run_head(TorchOps(), inputs, spec.replace_field("anchors.top_k", 30_000))
    assert unlimited.scores.sum() > expected.scores.sum()
    assert valid.sum(1).tolist() == expected.counts.tolist()
    is_expected = valid[:, : expected.scores.shape[1]]
    assert labels[valid].tolist() == expected.labels[is_expected].tolist()
    torch.testing.assert_close(scores[valid], expected.scores[is_expected])
    torch.testing.assert_close(boxes.transpose(1, 2)[valid], expected.boxes[is_expected], rtol=0, atol=1e-3)
