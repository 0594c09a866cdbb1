"""One-stage heads: RetinaNet, FCOS, ATSS, GFL and RTMDet."""

from typing import Any

from fpn_trt.heads.ops.interface import FeatureMaps, HeadOps, TwoPassOps
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import BatchedDetections

MIN_FIRST_PASS_K, FIRST_PASS_K_PER_DETECTION = 1024, 8
MIN_SECOND_PASS_RATIO = 4  # Two passes are used if `top_k` is at least this many times the first pass's k.


def run_dense_head(ops: HeadOps, maps: FeatureMaps, spec: DetectorSpec) -> BatchedDetections:
    """Select each level's top anchors, decode their boxes and run NMS.

    Greedy NMS stops at its limit, so the highest few of a very large `top_k` usually decide the result. Those run
    first, and all of `top_k` only for the images on which that could differ.
    """
    anchors, selection, predictions = spec.anchors, spec.detections, maps.predictions
    centerness = predictions.get("centerness")
    early_centerness, late_centerness = (None, centerness) if anchors.late_centerness else (centerness, None)
    logits, top_k_arguments = predictions["logits"], (spec.num_classes, selection.score_thresh, early_centerness)
    anchor_strides = maps.get_anchor_spacings(anchors, spec.features)

    def select_detections(top_k: Any) -> BatchedDetections:
        candidates = ops.decode_anchors(
            top_k, predictions["deltas"], anchors, anchor_strides, maps.image_info, spec.num_classes, None,
            late_centerness,
        )  # fmt: skip
        return ops.batched_nms(candidates, selection, maps.image_info)

    first_k = max(MIN_FIRST_PASS_K, FIRST_PASS_K_PER_DETECTION * selection.limit)
    if anchors.top_k < MIN_SECOND_PASS_RATIO * first_k or not isinstance(ops, TwoPassOps):
        return select_detections(ops.top_k(logits, anchors.top_k, *top_k_arguments))
    detections = select_detections(first_top_k := ops.top_k(logits, first_k, *top_k_arguments))
    incomplete = ops.find_incomplete_images(first_top_k, detections)
    complete_detections = select_detections(ops.top_k(logits, anchors.top_k, *top_k_arguments, incomplete))
    ops.overwrite_detections(detections, complete_detections, incomplete)
    return detections
