"""The second stage of an R-CNN: detections from proposals, then masks and keypoints for those detections."""

from typing import NamedTuple

from torch import Tensor

from fpn_trt.heads.ops.interface import BoxNetworks, FeatureMaps, HeadOps, compute_mean
from fpn_trt.schema.spec import BoxStage, KeypointStage, MaskStage, PoolingSpec, SelectionSpec
from fpn_trt.utils.aliases import BatchedDetections, Size


class BoxOutputs(NamedTuple):
    """The box network's outputs, with one row for each proposal of each image."""

    logits: Tensor
    deltas: Tensor
    features: Tensor
    earlier_logits: tuple[Tensor, ...] = ()  # The logits of a cascade's earlier stages.

    @property
    def all_logits(self) -> list[Tensor]:
        return [*self.earlier_logits, self.logits]


class BranchOutputs(NamedTuple):
    fields: dict[str, Tensor]  # Masks are not yet pasted.
    heatmaps: Tensor | None  # The keypoint network's output.


def _run_roi_network(
    ops: HeadOps, maps: FeatureMaps, networks: BoxNetworks, name: str, pooling: PoolingSpec, rois: BatchedDetections
) -> list[Tensor]:
    """Pool the features of `rois`, and return the outputs of `networks[name]` for them."""
    return networks[name].run(ops.roi_align(maps.get_pooled_levels(pooling), pooling, rois, networks[name].input))


def run_box_stages(
    ops: HeadOps, maps: FeatureMaps, networks: BoxNetworks, proposals: BatchedDetections, stage: BoxStage
) -> tuple[BatchedDetections, BoxOutputs]:
    """Run every stage of the box head. Return the last stage's input boxes and its outputs."""
    earlier_logits = []
    for name, coding in zip(stage.cascade_networks, stage.cascade, strict=True):
        logits, deltas, _ = _run_roi_network(ops, maps, networks, name, stage.pooling, proposals)
        earlier_logits.append(logits)
        proposals = ops.refine_boxes(deltas, proposals, coding, maps.image_info)
    logits, deltas, features = _run_roi_network(ops, maps, networks, "boxes", stage.pooling, proposals)
    return proposals, BoxOutputs(logits, deltas, features, tuple(earlier_logits))


def classify_proposals(
    ops: HeadOps,
    maps: FeatureMaps,
    networks: BoxNetworks,
    proposals: BatchedDetections,
    stage: BoxStage,
    selection: SelectionSpec,
) -> tuple[BatchedDetections, BoxOutputs]:
    """Run the box head on `proposals`. Return the detections after NMS, and the box network's outputs."""
    proposals, outputs = run_box_stages(ops, maps, networks, proposals, stage)
    candidates = ops.decode_classes(
        outputs.all_logits, outputs.deltas, proposals, stage, maps.image_info, selection.score_thresh
    )
    return ops.batched_nms(candidates, selection, maps.image_info), outputs


def run_branches(
    ops: HeadOps,
    maps: FeatureMaps,
    networks: BoxNetworks,
    detections: BatchedDetections,
    mask_stage: MaskStage | None,
    keypoint_stage: KeypointStage | None,
) -> BranchOutputs:
    """Run the mask branch and the keypoint branch on `detections`, each only if its stage is not None."""
    fields, heatmaps = {}, None
    if mask_stage:
        outputs = _run_roi_network(ops, maps, networks, "masks", mask_stage.pooling, detections)
        fields["masks"] = compute_mean([ops.select_masks(logits, detections) for logits in outputs])
    if keypoint_stage:
        (heatmaps,) = _run_roi_network(ops, maps, networks, "keypoints", keypoint_stage.pooling, detections)
        keypoints, scores = ops.find_keypoints(heatmaps, detections, keypoint_stage, maps.image_info)
        fields["keypoints"], fields["keypoints_scores"] = keypoints, scores
    return BranchOutputs(fields, heatmaps)


def paste_masks(ops: HeadOps, stage: MaskStage, masks: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
    """Paste one image's `masks` by the method of `stage`, and return a (count, 1, *image_size) tensor."""
    if stage.pasting == "sampled":
        return ops.paste_sampled(masks, boxes, image_size, stage.threshold)
    return ops.paste_resized(masks, boxes, image_size)
