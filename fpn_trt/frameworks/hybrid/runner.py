"""The heads' stages as separate calls, whose inputs and outputs are plain tensors for each image."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fpn_trt.errors import ModelError
from fpn_trt.executors.interface import InputFormat
from fpn_trt.graph.definition import BOX_PREDICTION_RANGE, check_output_shapes
from fpn_trt.graph.lower import lower_network
from fpn_trt.graph.network import TracedNetwork
from fpn_trt.graph.probes import make_probe_noise
from fpn_trt.heads.dense import run_dense_head
from fpn_trt.heads.detect import get_result_fields
from fpn_trt.heads.extras import HEATMAPS, as_proposals
from fpn_trt.heads.ops.interface import BoxNetwork, BoxNetworks, FeatureLevel, FeatureMaps, HeadOps
from fpn_trt.heads.ops.torch_ops import TorchOps
from fpn_trt.heads.roi_heads import classify_proposals, run_branches
from fpn_trt.heads.rpn import generate_proposals
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.executor_selection import create_box_executor
from fpn_trt.runtime.heads import BoxNetworkRunner, create_head_ops
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import AnchorSpec, BoxStage, DetectorSpec, FeatureSpec, KeypointStage, MaskStage, SelectionSpec
from fpn_trt.utils.aliases import BatchedDetections, Detections, Size
from fpn_trt.utils.validation import FrozenModel, translate_validation_errors

type Fields = Mapping[str, Any]  # Fields of a `DetectorSpec`, which are validated at each call.
type Levels = Mapping[str, Tensor]  # The backbone's (batch, channels, height, width) maps, by name.


class _ProposalSettings(FrozenModel):
    anchors: AnchorSpec
    proposals: SelectionSpec


class _BranchSettings(FrozenModel):
    masks: MaskStage | None = None
    keypoints: KeypointStage | None = None


class _BoxSettings(_BranchSettings):
    boxes: BoxStage
    detections: SelectionSpec


class StageRunner:
    """Each method takes the (height, width) of each resized image as `sizes`. All boxes are in those coordinates."""

    def __init__(
        self, features: FeatureSpec, traced: Mapping[str, TracedNetwork], ops: HeadOps, networks: BoxNetworks
    ) -> None:
        """`networks` run the per-box networks `traced`."""
        self.features, self._ops, self._networks = features, ops, networks
        self.output_shapes = {name: network.get_output_shapes() for name, network in traced.items()}

    @classmethod
    def compile(cls, features: FeatureSpec, traced: Mapping[str, TracedNetwork], platform: Platform) -> Self:
        """Return a runner on the Triton kernels. It is FP32, since custom code may change the feature maps' range."""
        executors, workspace = {}, Workspace(platform.device, platform.device_info)
        for name, network in traced.items():
            prediction_range = (0, 0) if name in ("masks", "keypoints") else BOX_PREDICTION_RANGE
            lowering_options = platform.get_lowering_options(Options(precision="fp32"), None, prediction_range)
            lowered = lower_network(network, lowering_options, make_probe_noise(_get_input_shape(network)))
            executors[name] = lowered, create_box_executor(lowered, platform)
        networks = BoxNetworkRunner(None, executors).bind_workspace(workspace)
        return cls(features, traced, create_head_ops(workspace, True), networks)

    @classmethod
    def from_modules(cls, features: FeatureSpec, traced: Mapping[str, TracedNetwork]) -> Self:
        """Return a runner on torch's operators, which calls the modules of `traced` and traces nothing."""
        networks = {
            name: BoxNetwork(InputFormat(_get_input_shape(network)[1]), network.module)
            for name, network in traced.items()
        }
        return cls(features, traced, TorchOps(), networks)

    def propose(
        self, fields: Fields, logits: list[Tensor], deltas: list[Tensor], padded_size: Size, sizes: Sequence[Size]
    ) -> list[Detections]:
        """Return each image's proposals as `boxes`, with their logits as `scores`.

        `fields` has `anchors` and `proposals`. `logits` and `deltas` have an NCHW map for each level.
        """
        with translate_validation_errors("the RPN", ModelError):
            settings = _ProposalSettings(**fields)
        anchors, shapes = settings.anchors, [[level.shape[1] for level in maps] for maps in (logits, deltas)]
        if shapes != [[count * len(cell) for cell in anchors.cells] for count in (1, 4)] or len(set(shapes[0])) > 1:
            raise ModelError(
                f"the RPN's head gives {shapes} channels, which do not fit its anchors; use those of its training."
            )
        maps = FeatureMaps({}, {"logits": logits, "deltas": deltas}, padded_size, _make_image_info(sizes, logits[0]))
        proposals = generate_proposals(self._ops, maps, self.features, anchors, settings.proposals)
        return _split_by_image({"boxes": proposals.boxes, "scores": proposals.scores}, proposals)

    def detect_dense(
        self, spec: DetectorSpec, predictions: Sequence[list[Tensor]], padded_size: Size, sizes: Sequence[Size]
    ) -> list[Detections]:
        """Return each image's detections, for a one-stage head's maps in the order of `get_prediction_channels`."""
        check_output_shapes(spec, "levels", [level.shape for maps in predictions for level in maps])
        by_name = dict(zip(spec.get_prediction_channels(), predictions, strict=True))
        maps = FeatureMaps({}, by_name, padded_size, _make_image_info(sizes, predictions[0][0]))
        detections = run_dense_head(self._ops, maps, spec)
        return _split_by_image(get_result_fields(detections), detections)

    def classify(
        self, fields: Fields, levels: Levels, proposals: Sequence[Tensor], sizes: Sequence[Size]
    ) -> list[Detections]:
        """Return the detections for each image's (count, 4) `proposals`.

        `fields` has `boxes` and `detections`. With `masks` or `keypoints`, those branches run too.
        """
        with translate_validation_errors("the RoI heads", ModelError):
            settings = _BoxSettings(**fields)
        maps = self._make_maps(levels, sizes)
        rois = as_proposals(proposals, maps.image_info)
        detections, _ = classify_proposals(self._ops, maps, self._networks, rois, settings.boxes, settings.detections)
        branches = run_branches(self._ops, maps, self._networks, detections, settings.masks, settings.keypoints)
        return _split_by_image(get_result_fields(detections) | branches.fields, detections)

    def run_branches(
        self, fields: Fields, levels: Levels, detections: Sequence[Detections], sizes: Sequence[Size]
    ) -> list[Detections]:
        """Return unpasted `masks`, or keypoints and their `heatmaps`, for each image's `boxes` and `labels`.

        `fields` has `masks`, `keypoints` or both.
        """
        with translate_validation_errors("the RoI heads", ModelError):
            settings = _BranchSettings(**fields)
        maps = self._make_maps(levels, sizes)
        rois = as_proposals([item["boxes"] for item in detections], maps.image_info)
        row_count = rois.labels.shape[1]
        labels = torch.stack([pad(item["labels"], (0, row_count - len(item["labels"]))) for item in detections])
        rois = rois._replace(labels=labels.to(rois.labels))
        results, heatmaps = run_branches(self._ops, maps, self._networks, rois, settings.masks, settings.keypoints)
        if heatmaps is not None:
            results[HEATMAPS] = heatmaps.contiguous().unflatten(0, labels.shape)
        return _split_by_image(results, rois)

    def paste_sampled(self, masks: Tensor, boxes: Tensor, image_size: Size, threshold: float) -> Tensor:
        """Return boolean (count, 1, *image_size) masks, for FP32 (count, 1, M, M) `masks` in (count, 4) `boxes`."""
        return self._ops.paste_sampled(masks.contiguous(), boxes.contiguous(), image_size, threshold)

    def _make_maps(self, levels: Levels, sizes: Sequence[Size]) -> FeatureMaps:
        named_levels = {
            level.name: FeatureLevel(levels[level.name], level.stride or 0)
            for level in self.features.levels
            if level.name in levels
        }
        return FeatureMaps(named_levels, {}, (0, 0), _make_image_info(sizes, next(iter(levels.values()))))


def _get_input_shape(network: TracedNetwork) -> tuple[int, ...]:
    return next(iter(network.interface.inputs.values()))


def _make_image_info(sizes: Sequence[Size], like: Tensor) -> Tensor:
    """Return (batch, 4) image info on the device of `like`. Its scale is 1, since the model rescales the boxes."""
    return torch.tensor([(*size, 1, 1) for size in sizes], dtype=torch.float32, device=like.device)


def _split_by_image(fields: Mapping[str, Tensor], detections: BatchedDetections) -> list[Detections]:
    return [
        {key: rows[image, :count] for key, rows in fields.items()}
        for image, count in enumerate(detections.counts.tolist())
    ]
