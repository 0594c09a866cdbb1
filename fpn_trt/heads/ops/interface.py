"""The interface that the heads are written against, and its inputs.

The heads only pass intermediate values from one operation to the next, so each implementation chooses their types.
`image_info` is (batch, 4): each resized image's height and width, then the original size divided by each of them. With
a `square_color`, the first two are the square's. Box arithmetic is FP32.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from fpn_trt.executors.interface import InputFormat
from fpn_trt.schema.spec import AnchorSpec, BoxCoding, BoxStage, FeatureSpec, KeypointStage, PoolingSpec, SelectionSpec
from fpn_trt.utils.aliases import BatchedDetections, LevelMaps, Size


class FeatureLevel(NamedTuple):
    """One level of the feature pyramid."""

    tensor: Tensor  # (batch, channels, height, width).
    stride: int
    scale: float = 1.0  # The quantization scale, if the map is INT8.

    def copy_as_float(self) -> Tensor:
        """Return a contiguous FP32 copy of the map, dequantized if it is INT8."""
        copied = self.tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return copied if self.scale == 1 else copied.mul_(self.scale)


@dataclass(frozen=True)
class FeatureMaps:
    """The main network's outputs for one batch."""

    levels: dict[str, FeatureLevel]  # Only the levels that RoIAlign reads.
    predictions: dict[str, list[Tensor]]  # "logits", "deltas" and any "centerness": an NCHW map for each level.
    padded_size: Size
    image_info: Tensor  # The batch's `image_info`.
    prediction_levels: Sequence[str] | None = None  # The level names of `predictions`, if not all of the backbone's.

    def to_level_maps(self, features: FeatureSpec) -> LevelMaps:
        """Return FP32 copies of the feature maps and predictions, by level name in the order of `features`."""
        level_maps = {name: {"features": level.tensor.float() * level.scale} for name, level in self.levels.items()}
        for index, name in enumerate(self.prediction_levels or features.names):
            predictions = {key: maps[index].float().clone() for key, maps in self.predictions.items()}
            level_maps.setdefault(name, {}).update(predictions)
        return {name: level_maps[name] for name in features.names if name in level_maps}

    def get_pooled_levels(self, pooling: PoolingSpec) -> list[FeatureLevel]:
        """Return the levels that `pooling` reads."""
        return [level for name, level in self.levels.items() if name in pooling.levels]

    def get_anchor_spacings(self, anchors: AnchorSpec, features: FeatureSpec) -> list[Size]:
        """Return each level's vertical and horizontal anchor stride, in pixels."""
        if anchors.spacing == "stride":
            return [(level.stride or 0, level.stride or 0) for level in anchors.select_levels(features)]
        height, width = self.padded_size
        return [(height // level.shape[2], width // level.shape[3]) for level in self.predictions["logits"]]


class BoxNetwork(NamedTuple):
    """A network whose input is pooled RoI features."""

    input: InputFormat
    run: Callable[[Tensor], list[Tensor]]


type BoxNetworks = Mapping[str, BoxNetwork]


def compute_mean(tensors: Sequence[Any]) -> Any:
    """Return the elementwise mean of eager or symbolic `tensors`. A single tensor is returned as it is."""
    first, *others = tensors
    return sum(others, first) * (1 / len(tensors)) if others else first


def compute_distances(deltas: Any, coding: BoxCoding) -> Any:
    """Return the edge distances, in box sizes, that eager or symbolic `deltas` encode."""
    if coding.kind == "signed distances":
        return deltas
    return deltas.exp() if coding.kind == "log distances" else deltas.relu()


class HeadOps(Protocol):
    def top_k(
        self, logits: list[Tensor], k: int, num_classes: int, score_thresh: float | None,
        centerness: list[Tensor] | None,
    ) -> Any:  # fmt: skip
        """Select each level's `k` highest scores, in order. Ties go to the lower index in (height, width, channels).

        If `score_thresh` is None, the scores are the logits. Otherwise they are the sigmoids above `score_thresh`,
        combined with any `centerness` by a geometric mean.
        """

    def decode_anchors(
        self, top_k: Any, deltas: list[Tensor], anchors: AnchorSpec, anchor_strides: list[Size], image_info: Tensor,
        num_classes: int, score_thresh: float | None, centerness: list[Tensor] | None = None,
    ) -> Any:  # fmt: skip
        """Decode the anchors that `top_k` selected, and return them as NMS candidates.

        With `score_thresh`, the candidates are proposals: those with a lower probability are dropped, and only those
        of the same level suppress each other. With `centerness`, each score is multiplied by its sigmoid.
        """

    def refine_boxes(
        self, deltas: Tensor, proposals: BatchedDetections, coding: BoxCoding, image_info: Tensor
    ) -> BatchedDetections:
        """Return `proposals` with (batch * rows, 4) `deltas` applied to `boxes`. An invalid box becomes zeros."""

    def decode_classes(
        self, logits: Sequence[Tensor], deltas: Tensor, proposals: BatchedDetections, stage: BoxStage,
        image_info: Tensor,
        score_thresh: float,
    ) -> Any:  # fmt: skip
        """Return NMS candidates: each proposal's box for each class whose score is above `score_thresh`.

        `logits` has one tensor for each stage of a cascade, and `stage` says how they are averaged.
        """

    def batched_nms(self, candidates: Any, selection: SelectionSpec, image_info: Tensor) -> BatchedDetections:
        """Run exact greedy NMS within each label or level, keep each image's top boxes, then apply any clipping."""

    def roi_align(
        self, levels: list[FeatureLevel], pooling: PoolingSpec, rois: BatchedDetections, input_format: InputFormat
    ) -> Tensor:
        """Return the (batch * rows, channels, height, width) RoIAlign of `rois`, in `input_format`."""

    def select_masks(self, logits: Tensor, detections: BatchedDetections) -> Tensor:
        """Return the (batch, rows, 1, M, M) mask probabilities of each detection's label."""

    def find_keypoints(
        self, heatmaps: Tensor, detections: BatchedDetections, stage: KeypointStage, image_info: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return (batch, rows, keypoints, 3) keypoints in the original image, and their scores."""

    def paste_resized(self, masks: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        """Resize each of one image's `masks` to its box, and return a new (count, 1, *image_size) tensor."""

    def paste_sampled(self, masks: Tensor, boxes: Tensor, image_size: Size, threshold: float | None) -> Tensor:
        """Paste `masks` by sampling them at the pixel centers. With a `threshold`, the result is boolean."""


@runtime_checkable
class TwoPassOps(HeadOps, Protocol):
    """Operations that can skip images according to (batch,) flags on the device, without a wait on the host."""

    def top_k(
        self, logits: list[Tensor], k: int, num_classes: int, score_thresh: float | None,
        centerness: list[Tensor] | None, enabled: Tensor | None = None,
    ) -> Any:  # fmt: skip
        """As in `HeadOps`, but select nothing for an image whose flag in `enabled` is zero."""

    def find_incomplete_images(self, top_k: Any, detections: BatchedDetections) -> Tensor:
        """Return a flag for each image whose `detections` a larger `k` than that of `top_k` could change."""

    def overwrite_detections(self, target: BatchedDetections, source: BatchedDetections, enabled: Tensor) -> None:
        """Copy `source` to `target`, which has the same shapes, for each image whose flag in `enabled` is set."""
