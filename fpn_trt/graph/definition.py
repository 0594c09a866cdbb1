"""The complete definition of a detector or a backbone: its validated data and its networks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from torch import Tensor

from fpn_trt.errors import ModelError
from fpn_trt.graph.joined_network import JoinedNetwork
from fpn_trt.graph.network import Network
from fpn_trt.graph.probes import get_probe_size, make_probe_images
from fpn_trt.schema.options import Quantization
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec, FeatureSpec
from fpn_trt.utils.text import format_count
from fpn_trt.utils.validation import translate_validation_errors

BOX_PREDICTION_RANGE = (0, 2)  # The box network returns logits, deltas and features.


@dataclass(frozen=True)
class BackboneDefinition:
    features: FeatureSpec
    preprocessing: Preprocessing
    network: Network
    quantization: Quantization | None = None

    def make_examples(self) -> Tensor:
        """Return a normalized FP32 (batch, channels, height, width) probe batch."""
        return make_probe_images(self.preprocessing, get_probe_size(self.preprocessing, (256, 256)))

    def make_spec(self, fields: Mapping[str, Any]) -> DetectorSpec:
        """Return the spec of a detector with this backbone and the remaining `fields`."""
        with translate_validation_errors("the model", ModelError):
            return DetectorSpec(preprocessing=self.preprocessing, features=self.features, **fields)


@dataclass(frozen=True)
class DetectorDefinition:
    spec: DetectorSpec
    # "backbone"; "levels", which returns `spec.get_prediction_channels()`; and one for each of `spec.poolings`.
    networks: Mapping[str, Network]
    quantization: Quantization | None = None

    @classmethod
    def create_validated(
        cls, spec: DetectorSpec, networks: Mapping[str, Network], quantization: Quantization | None = None
    ) -> "DetectorDefinition":
        """Return a definition, or raise a `ModelError` if the outputs of `networks` do not match `spec`."""
        for name, network in networks.items():
            if name != "backbone":
                check_output_shapes(spec, name, network.get_output_shapes())
        return cls(spec, networks, quantization)

    @property
    def backbone(self) -> BackboneDefinition:
        return BackboneDefinition(
            self.spec.features, self.spec.preprocessing, self.networks["backbone"], self.quantization
        )

    def build_main_network(self) -> Network:
        """Return the network that maps images to the pooled levels and each anchor level's predictions."""
        pooled_names = [level.name for level in self.spec.pooled_levels]
        return JoinedNetwork(self.networks["backbone"], self.networks["levels"], pooled_names, self.spec.anchors.levels)

    def get_prediction_range(self, name: str) -> tuple[int, int | None]:
        """Return the (start, stop) indices of the predictions among the outputs of "main" or a per-box network."""
        if name == "main":
            return len(self.spec.pooled_levels), None
        return (0, 0) if name in ("masks", "keypoints") else BOX_PREDICTION_RANGE


def check_output_shapes(spec: DetectorSpec, name: str, shapes: Sequence[Sequence[int]]) -> None:
    """Raise a `ModelError` unless the output `shapes` of the network `name` match `spec`. A dimension of 0 is unknown.

    The kernels would otherwise read out of bounds.
    """
    anchor_count, class_count = spec.anchors.anchors_per_cell, spec.num_classes
    expected: list[tuple[str, int, tuple[int, ...]]]  # For each output: its name, rank and allowed channel counts.
    if name == "levels":
        predictions = spec.get_prediction_channels()
        repeats = len(spec.anchors.cells) if len(shapes) > len(predictions) else 1
        expected = [(key, 4, (channels,)) for key, channels in predictions.items() for _ in range(repeats)]
    elif name not in ("masks", "keypoints") and spec.boxes:
        logits = class_count + (spec.boxes.background == "last")
        deltas = 4 if spec.boxes.class_agnostic or name != "boxes" else 4 * class_count
        expected = [("logits", 2, (logits,)), ("deltas", 2, (deltas,)), ("features", 2, ())]
    else:
        expected = [("maps", 4, (class_count, 1) if name == "masks" else ())]
        expected *= spec.masks.head_count if spec.masks and name == "masks" else 1
    if len(shapes) != len(expected):
        raise ModelError(f"the {name} network has {format_count(len(shapes), 'output')}; expected {len(expected)}.")
    for (key, rank, channels), shape in zip(expected, shapes, strict=True):
        if len(shape) != rank or (name in ("masks", "keypoints") and shape[2] != shape[3]):
            raise ModelError(
                f"the {name} network gives {key} of shape {list(shape)}; expected rank {rank}, with square maps."
            )
        if shape[1] and channels and shape[1] not in channels:
            raise ModelError(
                f"the {name} network gives {shape[1]} {key}; expected {channels[0]}, for "
                f"{format_count(anchor_count, 'anchor')} and {format_count(class_count, 'class', 'classes')}. "
                "Use the anchors and the predictors that the model was trained with."
            )
    if name == "levels":
        sizes = [(shape[0], *shape[2:]) for shape in shapes]
        if any(size != first for size, first in zip(sizes, cycle(sizes[:repeats])) if all(size[1:] + first[1:])):
            raise ModelError(f"the levels network gives maps of sizes {sizes}; expected one size per level.")
