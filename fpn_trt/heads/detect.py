"""Run the heads that a detector's spec describes."""

from typing import NamedTuple

from torch import Tensor

from fpn_trt.heads.dense import run_dense_head
from fpn_trt.heads.ops.interface import BoxNetworks, FeatureLevel, FeatureMaps, HeadOps
from fpn_trt.heads.roi_heads import BoxOutputs, classify_proposals, run_branches
from fpn_trt.heads.rpn import generate_proposals
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import BatchedDetections


class HeadOutputs(NamedTuple):
    """A batch's padded results. Only the first `found.counts[i]` rows of image i are valid."""

    fields: dict[str, Tensor]  # (batch, rows, ...), with torchvision's keys in torchvision's order.
    detections: BatchedDetections
    box_outputs: BoxOutputs | None = None
    heatmaps: Tensor | None = None
    levels: dict[str, FeatureLevel] | None = None  # The maps that RoIAlign read, if a request needs them.


def run_detection_heads(ops: HeadOps, maps: FeatureMaps, networks: BoxNetworks, spec: DetectorSpec) -> HeadOutputs:
    """Return the detections of a one-stage or two-stage detector, from the main network's outputs `maps`."""
    if not (spec.proposals and spec.boxes):
        detections = run_dense_head(ops, maps, spec)
        fields = {"boxes": detections.original_boxes, "scores": detections.scores, "labels": detections.labels}
        return HeadOutputs(fields, detections)
    proposals = generate_proposals(ops, maps, spec.features, spec.anchors, spec.proposals)
    detections, box_outputs = classify_proposals(ops, maps, networks, proposals, spec.boxes, spec.detections)
    return add_branch_outputs(ops, maps, networks, spec, detections, box_outputs)


def add_branch_outputs(
    ops: HeadOps,
    maps: FeatureMaps,
    networks: BoxNetworks,
    spec: DetectorSpec,
    detections: BatchedDetections,
    box_outputs: BoxOutputs,
) -> HeadOutputs:
    """Run any mask and keypoint branches on `detections`, and return all results."""
    branch_outputs = run_branches(ops, maps, networks, detections, spec.masks, spec.keypoints)
    return HeadOutputs(
        get_result_fields(detections) | branch_outputs.fields, detections, box_outputs, branch_outputs.heatmaps
    )


def get_result_fields(detections: BatchedDetections) -> dict[str, Tensor]:
    """Return the boxes, labels and scores, in the key order of torchvision's R-CNNs."""
    return {"boxes": detections.original_boxes, "labels": detections.labels, "scores": detections.scores}
