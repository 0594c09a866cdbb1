"""The framework-independent description of a detector, as validated data.

A spec holds everything but the networks: the conventions that frameworks differ on, and the settings that a user may
change. It is also the `spec` of a bundle's manifest, so a new field needs a default that keeps old bundles' meaning.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fpn_trt.errors import InputError
from fpn_trt.schema.fields import ClassName, Count, Positive, Threshold, optional_field
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.text import format_count
from fpn_trt.utils.validation import DimSize, FrozenModel

Box = tuple[float, float, float, float]
_FP32_EPSILON, _FP32_MIN_NORMAL = 2.0**-23, 2.0**-126


class LevelSpec(FrozenModel):
    """One feature map. It has no stride if its size does not follow the image's, as after a global pool."""

    name: str
    channels: DimSize
    stride: DimSize | None


class FeatureSpec(FrozenModel):
    """A backbone's outputs, in order, and the container that it returns them in."""

    levels: Annotated[tuple[LevelSpec, ...], Field(min_length=1, max_length=64)]
    container: Literal["dict", "list", "tuple", "tensor"] = "dict"

    @property
    def names(self) -> list[str]:
        return [level.name for level in self.levels]

    def select_levels(self, names: tuple[str, ...]) -> list[LevelSpec]:
        return [level for level in self.levels if level.name in names]


class BoxCoding(FrozenModel):
    """The decoding of four regression outputs relative to a reference box, and the filter on the decoded boxes."""

    # "deltas" are R-CNN's offsets and log sizes. The others are distances from the center to the edges, in box sizes:
    # after a ReLU, unchanged, and after an exponential.
    kind: Literal["deltas", "distances", "signed distances", "log distances"] = "deltas"
    weights: tuple[Positive, Positive, Positive, Positive] = (1.0, 1.0, 1.0, 1.0)  # Deltas are divided by these.
    max_log_size: float = 0.0
    min_log_size: float | None = optional_field(None)
    clip: bool = True  # Whether boxes are clipped to the image before NMS.
    min_size: float = 0.0  # A box with a smaller width or height is dropped.
    strict: bool = False  # Whether a box with a width or height of exactly `min_size` is dropped too.

    @property
    def min_kept_size(self) -> float:
        """The minimum FP32 width and height of a box that is kept."""
        return (
            max(self.min_size * (1 + _FP32_EPSILON), _FP32_MIN_NORMAL)
            if self.strict and self.min_size >= 0
            else self.min_size
        )


class AnchorSpec(FrozenModel):
    """The stage that scores and decodes anchors on every level: an RPN, or a one-stage detector's head."""

    levels: tuple[str, ...] | None = None  # The levels with anchors, in the order of `cells`. None means all.
    cells: tuple[Annotated[tuple[Box, ...], Field(min_length=1, max_length=4096)], ...]  # For each level, around 0.
    offset: float = 0.0  # Of the first cell's center, in strides.
    # torchvision divides the padded size by the map's size, which need not equal the level's stride.
    spacing: Literal["padded size", "stride"] = "padded size"
    coding: BoxCoding
    top_k: Count  # The number of top-scoring anchors that are decoded on each level.
    centerness: bool = False  # Whether a third prediction weights the scores, as in FCOS.
    # If true, the threshold and `top_k` apply to the class score alone, which is then multiplied by the centerness.
    # Otherwise they apply to the geometric mean of the two.
    late_centerness: bool = optional_field(False)
    delta_scales: tuple[float, ...] | None = optional_field(None)  # Each level's factor on its regression outputs.
    # If above 1, each of the four regression values is the expected index under a softmax of this many outputs.
    bins: int = optional_field(1, gt=0, le=256)

    @model_validator(mode="after")
    def _check_level_fields(self) -> Self:
        if self.delta_scales is not None and len(self.delta_scales) != len(self.cells):
            raise ValueError(f"delta_scales has {len(self.delta_scales)} values; expected {len(self.cells)}")
        if self.late_centerness and not self.centerness:
            raise ValueError("late_centerness=True requires centerness=True")
        return self

    @property
    def anchors_per_cell(self) -> int:
        return len(self.cells[0])

    def select_levels(self, features: FeatureSpec) -> list[LevelSpec]:
        by_name = {level.name: level for level in features.levels}
        return [by_name[name] for name in self.levels or by_name if name in by_name]


class SelectionSpec(FrozenModel):
    """The score threshold, NMS threshold and count limit that select boxes."""

    score_thresh: Threshold
    nms_thresh: Threshold
    limit: Count  # For each image.
    clip: bool = False  # Whether the selected boxes are then clipped to the original image, and the empty ones dropped.


class PoolingSpec(FrozenModel):
    """RoIAlign over several levels."""

    levels: Annotated[tuple[str, ...], Field(min_length=1)]
    size: tuple[Annotated[int, Field(gt=0, le=64)], Annotated[int, Field(gt=0, le=64)]]
    samples: Annotated[int, Field(ge=0, le=16)]  # Along each axis of a bin. 0 means about one for each pixel.
    aligned: bool = False  # Whether pixel centers are at +0.5. If not, boxes are also at least one pixel wide.
    canonical_size: DimSize = 224  # A box of this size is pooled from the level whose stride is 2 ** canonical_level.
    canonical_level: Annotated[int, Field(ge=0, le=16)] = 4


class BoxStage(FrozenModel):
    """The second stage, which classifies and refines proposals."""

    pooling: PoolingSpec
    coding: BoxCoding
    # "first": label 0 is the background, and has deltas too. "last": the background is an extra logit with no label.
    background: Literal["first", "last"] = "first"
    class_agnostic: bool = False  # Whether all classes share one set of deltas.
    # The stages of a cascade before its last. Each moves the proposals with class-agnostic deltas, and the classes'
    # probabilities are the mean of all the stages'.
    cascade: Annotated[tuple[BoxCoding, ...], Field(max_length=16)] = ()
    average_logits: bool = optional_field(False)  # Whether the probabilities are instead a softmax of the mean logits.

    @property
    def cascade_networks(self) -> list[str]:
        return [f"cascade{index}" for index in range(len(self.cascade))]


class MaskStage(FrozenModel):
    pooling: PoolingSpec
    # "resized": a mask is resized to whole pixels around its box. "sampled": it is read at each pixel's center.
    pasting: Literal["resized", "sampled"] = "resized"
    # If set, sampled masks are booleans: probability >= threshold.
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    head_count: int = optional_field(1, gt=0, le=16)  # The network's outputs, whose probabilities are averaged.

    @model_validator(mode="after")
    def _check_threshold_pasting(self) -> Self:
        if self.threshold is not None and self.pasting != "sampled":
            raise ValueError(f"threshold={self.threshold} requires pasting='sampled', but it is {self.pasting!r}")
        return self


class KeypointStage(FrozenModel):
    pooling: PoolingSpec
    scores: Literal["logit", "probability"] = "logit"  # The peak logit, or its softmax probability over the heat map.


def check_class_name_count(names: Sequence[str] | None, label_count: int, *, contiguous: bool = False) -> None:
    """Raise an `InputError` unless `names` is None or has `label_count` items."""
    if names is not None and len(names) != label_count:
        first_label = (
            "the first class, since the background has no label" if contiguous else "the background in most models"
        )
        raise InputError(
            f"got {format_count(len(names), 'class name')} for {format_count(label_count, 'label')}; "
            f"name each one from label 0, which is {first_label}."
        )


class DetectorSpec(FrozenModel):
    architecture: str  # For display only.
    preprocessing: Preprocessing
    features: FeatureSpec
    num_classes: Count  # The number of labels, which count from 0.
    class_names: tuple[ClassName, ...] | None = None
    contiguous_labels: bool = False  # Whether labels are known to count a dataset's categories, in order and from 0.
    norm_epsilon: float | None = None  # The backbone's norms are folded. Only a reference model needs this.
    anchors: AnchorSpec
    detections: SelectionSpec
    proposals: SelectionSpec | None = None  # A two-stage detector has this and `boxes`.
    boxes: BoxStage | None = None
    masks: MaskStage | None = None
    keypoints: KeypointStage | None = None

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        counts, levels = [len(cell) for cell in self.anchors.cells], self.anchor_levels
        if self.anchors.levels and len({level.name for level in levels}) != len(self.anchors.levels):
            raise ValueError(f"anchors.levels is {self.anchors.levels}; expected distinct levels of the backbone")
        if counts != counts[:1] * len(levels) or not counts:
            raise ValueError(
                f"the anchor counts per position are {counts}, for {format_count(len(levels), 'level')}; "
                "expected the same count for "
                "each level. Give the anchor generator sizes for every level"
            )
        check_class_name_count(self.class_names, self.num_classes, contiguous=self.contiguous_labels)
        if (self.proposals is None) != (self.boxes is None) or (self.poolings and not self.boxes):
            raise ValueError("proposals and boxes must both be set or both be null, and masks and keypoints need both")
        if self.anchors.spacing == "stride" and not all(level.stride for level in levels):
            raise ValueError("anchors.spacing is 'stride', but a level with anchors has no stride")
        for pooling in self.poolings.values():
            pooled = self.features.select_levels(pooling.levels)
            if len(pooled) != len(pooling.levels) or len({level.channels for level in pooled}) != 1:
                raise ValueError(f"{pooling.levels} are pooled; expected levels of the backbone with equal channels")
            if not all(level.stride for level in pooled):
                raise ValueError(f"{pooling.levels} are pooled, but one of them has no stride")
        return self

    @property
    def poolings(self) -> dict[str, PoolingSpec]:
        """The pooling that feeds each per-box network, by the network's name."""
        stages = {"boxes": self.boxes, "masks": self.masks, "keypoints": self.keypoints}
        stages |= dict.fromkeys(self.boxes.cascade_networks if self.boxes else [], self.boxes)
        return {name: stage.pooling for name, stage in stages.items() if stage}

    @property
    def anchor_levels(self) -> list[LevelSpec]:
        return self.anchors.select_levels(self.features)

    @property
    def pooled_levels(self) -> list[LevelSpec]:
        return self.features.select_levels(tuple(name for pooling in self.poolings.values() for name in pooling.levels))

    def get_prediction_channels(self) -> dict[str, int]:
        """Return the channel count of each map that the per-level network outputs, in order."""
        anchor_count = self.anchors.anchors_per_cell
        class_count, delta_count = 1 if self.boxes else self.num_classes, 4 * self.anchors.bins
        channels = {"logits": anchor_count * class_count, "deltas": anchor_count * delta_count}
        return channels | ({"centerness": anchor_count} if self.anchors.centerness else {})
