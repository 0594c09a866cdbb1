"""Optional outputs of a two-stage detector: extra fields for each detection, and scores for user-supplied boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fpn_trt.heads.detect import HeadOutputs, add_branch_outputs
from fpn_trt.heads.ops.interface import BoxNetworks, FeatureMaps, HeadOps
from fpn_trt.heads.ops.torch_ops import compute_probabilities
from fpn_trt.heads.roi_heads import run_box_stages
from fpn_trt.schema.spec import BoxStage, DetectorSpec
from fpn_trt.utils.aliases import BatchedDetections

EXTRAS = ("features", "probabilities")
HEATMAPS = "heatmaps"  # An extra field that only Detectron2's interface requests.


def compute_extra_fields(results: HeadOutputs, names: Sequence[str], stage: BoxStage | None) -> dict[str, Tensor]:
    """Return a new FP32 (batch, rows, ...) tensor for each of `names`, gathered from each detection's proposal."""
    if not (names and results.box_outputs and stage):
        return {}
    box_outputs, proposal_indices = results.box_outputs, results.detections.proposal_indices
    batch_size = len(proposal_indices)
    proposals_per_image = len(box_outputs.logits) // batch_size
    rows = proposal_indices + torch.arange(batch_size, device=proposal_indices.device)[:, None] * proposals_per_image
    fields = {}
    for name in names:
        if name == "features":
            fields[name] = box_outputs.features[rows].float()
        elif name == "probabilities":
            fields[name] = compute_probabilities([logits[rows] for logits in box_outputs.all_logits], stage)
        elif results.heatmaps is not None:
            heatmaps = results.heatmaps.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            fields[name] = heatmaps.unflatten(0, proposal_indices.shape)
    return fields


def as_proposals(boxes: Sequence[Tensor], image_info: Tensor) -> BatchedDetections:
    """Convert each image's (count, 4) `boxes`, in original coordinates, to padded proposals.

    The row count is a power of two, which limits the number of kernels that are compiled for it.
    """
    counts = [len(image_boxes) for image_boxes in boxes]
    row_count = max(16, 1 << (max(counts) - 1).bit_length())
    sequences = [*(image_boxes.to(image_info) for image_boxes in boxes), image_info.new_zeros(row_count, 4)]
    original_boxes = pad_sequence(sequences, batch_first=True)[:-1]
    resized_boxes = original_boxes / image_info[: len(boxes), None, [3, 2, 3, 2]]
    indices = torch.arange(row_count, device=image_info.device).repeat(len(boxes), 1)
    scores, labels = image_info.new_zeros(indices.shape), torch.zeros_like(indices)
    return BatchedDetections(
        resized_boxes, original_boxes, scores, labels, indices, indices.new_tensor(counts, dtype=torch.int32)
    )


def score_boxes(
    ops: HeadOps, networks: BoxNetworks, spec: DetectorSpec, boxes: Sequence[Tensor], maps: FeatureMaps
) -> HeadOutputs:
    """Return each of `boxes` unchanged, with the label and score of its highest-scoring foreground class."""
    assert spec.boxes is not None
    proposals, first_label = as_proposals(boxes, maps.image_info), int(spec.boxes.background == "first")
    _, box_outputs = run_box_stages(ops, maps, networks, proposals, spec.boxes)
    probabilities = compute_probabilities(box_outputs.all_logits, spec.boxes)
    scores, labels = probabilities[:, first_label : spec.num_classes].max(dim=1)
    detections = proposals._replace(
        scores=scores.view_as(proposals.scores), labels=labels.view_as(proposals.labels) + first_label
    )
    return add_branch_outputs(ops, maps, networks, spec, detections, box_outputs)
