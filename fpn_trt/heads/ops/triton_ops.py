"""The heads' operations as Triton kernels. All except mask pasting can be captured in a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fpn_trt.executors.interface import InputFormat
from fpn_trt.heads.ops.interface import FeatureLevel
from fpn_trt.kernels.detection import box_decode, paste_masks, two_pass
from fpn_trt.kernels.detection.box_clip import clip_detections
from fpn_trt.kernels.detection.box_coder import BoxCoderParams
from fpn_trt.kernels.detection.box_decode import BoxCandidates
from fpn_trt.kernels.detection.keypoints import decode_keypoints
from fpn_trt.kernels.detection.nms import batched_nms
from fpn_trt.kernels.detection.roi_align import roi_align
from fpn_trt.kernels.detection.sort_keys import CandidateLists
from fpn_trt.kernels.detection.topk import select_top_k
from fpn_trt.kernels.launch.pyramid import Pyramid
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.schema.spec import AnchorSpec, BoxCoding, BoxStage, KeypointStage, PoolingSpec, SelectionSpec
from fpn_trt.utils.aliases import BatchedDetections, Size


def _get_coder_params(coding: BoxCoding) -> BoxCoderParams:
    return BoxCoderParams(
        coding.kind, *coding.weights, coding.min_log_size, coding.max_log_size, coding.clip, coding.min_kept_size
    )


class TritonOps:
    """Implements `TwoPassOps`. Results other than pasted masks are allocated from `workspace`."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._cell_anchors: dict[object, Tensor] = {}

    def top_k(
        self, logits: list[Tensor], k: int, num_classes: int, score_thresh: float | None,
        centerness: list[Tensor] | None, enabled: Tensor | None = None,
    ) -> CandidateLists:  # fmt: skip
        return select_top_k(
            self._workspace, Pyramid(logits), k,
            num_classes=num_classes, score_thresh=score_thresh, centerness=Pyramid(centerness) if centerness else None,
            enabled=enabled,
        )  # fmt: skip

    def find_incomplete_images(self, top_k: CandidateLists, detections: BatchedDetections) -> Tensor:
        return two_pass.find_incomplete_images(self._workspace, top_k, detections)

    def overwrite_detections(self, target: BatchedDetections, source: BatchedDetections, enabled: Tensor) -> None:
        two_pass.overwrite_detections(self._workspace, target, source, enabled)

    def decode_anchors(
        self, top_k: CandidateLists, deltas: list[Tensor], anchors: AnchorSpec, anchor_strides: list[Size],
        image_info: Tensor, num_classes: int, score_thresh: float | None, centerness: list[Tensor] | None = None,
    ) -> BoxCandidates:  # fmt: skip
        # A warm-up run precedes every graph capture, so this host-to-device copy is never captured.
        if anchors.cells not in self._cell_anchors:
            cell_anchors = torch.tensor(anchors.cells, dtype=torch.float32, device=image_info.device)
            self._cell_anchors[anchors.cells] = cell_anchors
        return box_decode.decode_anchors(
            self._workspace, top_k, Pyramid(deltas), self._cell_anchors[anchors.cells], image_info,
            anchor_strides=anchor_strides, anchor_offset=anchors.offset, coder=_get_coder_params(anchors.coding),
            num_classes=num_classes, score_thresh=score_thresh, delta_scales=anchors.delta_scales,
            bin_count=anchors.bins, centerness=Pyramid(centerness) if centerness else None,
        )  # fmt: skip

    def refine_boxes(
        self, deltas: Tensor, proposals: BatchedDetections, coding: BoxCoding, image_info: Tensor
    ) -> BatchedDetections:
        boxes = box_decode.refine_boxes(self._workspace, deltas, proposals, image_info, coder=_get_coder_params(coding))
        return proposals._replace(boxes=boxes)

    def decode_classes(
        self, logits: Sequence[Tensor], deltas: Tensor, proposals: BatchedDetections, stage: BoxStage,
        image_info: Tensor,
        score_thresh: float,
    ) -> BoxCandidates:  # fmt: skip
        first_label = int(stage.background == "first")
        return box_decode.decode_classes(
            self._workspace, logits, deltas, proposals, image_info,
            coder=_get_coder_params(stage.coding), first_label=first_label, score_thresh=score_thresh,
            average_logits=stage.average_logits,
        )  # fmt: skip

    def batched_nms(self, candidates: BoxCandidates, selection: SelectionSpec, image_info: Tensor) -> BatchedDetections:
        detections = batched_nms(
            self._workspace, candidates, image_info, iou_thresh=selection.nms_thresh, limit=selection.limit
        )
        return clip_detections(self._workspace, detections, image_info) if selection.clip else detections

    def roi_align(
        self, levels: list[FeatureLevel], pooling: PoolingSpec, rois: BatchedDetections, input_format: InputFormat
    ) -> Tensor:
        if len({level.tensor.dtype for level in levels}) > 1:  # All maps of one launch must have the same dtype.
            levels = [level._replace(tensor=level.tensor.half()) for level in levels]
        shape = rois.boxes.shape[:2].numel(), input_format.channels, *pooling.size
        output = self._workspace.empty_feature_map(shape, input_format.dtype)
        roi_align(
            self._workspace, Pyramid([level.tensor for level in levels]), rois.boxes, rois.counts, output,
            strides=[level.stride for level in levels],
            value_scales=[level.scale / input_format.scale for level in levels],
            sampling_ratio=pooling.samples, aligned=pooling.aligned,
            canonical_size=pooling.canonical_size, canonical_level=pooling.canonical_level,
        )  # fmt: skip
        return output

    def select_masks(self, logits: Tensor, detections: BatchedDetections) -> Tensor:
        return paste_masks.select_masks(self._workspace, logits, detections.labels)

    def find_keypoints(
        self, heatmaps: Tensor, detections: BatchedDetections, stage: KeypointStage, image_info: Tensor
    ) -> tuple[Tensor, Tensor]:
        apply_softmax = stage.scores == "probability"
        return decode_keypoints(self._workspace, heatmaps, detections, image_info, apply_softmax=apply_softmax)

    def paste_resized(self, masks: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        return paste_masks.paste_resized(self._workspace, masks, boxes, image_size)

    def paste_sampled(self, masks: Tensor, boxes: Tensor, image_size: Size, threshold: float | None) -> Tensor:
        return paste_masks.paste_sampled(self._workspace, masks, boxes, image_size, threshold)
