"""Everything up to the boxes as one pipeline, for an R-CNN whose only custom modules are mask or keypoint heads.

PointRend is such a model. Compared with separate stages, the RPN and the box head join the backbone's CUDA graph, and
the box head keeps the requested precision.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, PanopticFPN
from torch import Tensor, nn

from fpn_trt.frameworks.detectron2 import convert
from fpn_trt.frameworks.detectron2.conventions import get_preprocessing
from fpn_trt.frameworks.detectron2.inputs import make_dict_preprocessing, make_instances, prepare_dict_images
from fpn_trt.frameworks.detectron2.postprocess import postprocess_batch
from fpn_trt.frameworks.detectron2.stages import BOX_STAGE
from fpn_trt.frameworks.detectron2.support import BRANCH_HEAD_CLASSES
from fpn_trt.frameworks.hybrid.detector import find_current_customizations
from fpn_trt.frameworks.hybrid.runner import StageRunner
from fpn_trt.frameworks.hybrid.stages import CompiledStage, are_children_modified, have_same_layers
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.snapshot import require_finite_weights, snapshot_module
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.static_shapes import open_detector
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.torch_internals import get_forward_hooks

_SKIPPED_CHILDREN = ("proposal_generator", *(f"roi_heads.{name}" for name in BOX_STAGE.children))


def has_only_custom_branches(source: ImportedDetector) -> bool:
    """Return whether all custom modules are in mask or keypoint branches that read only the box head's levels."""
    model, prefixes = source.model, tuple(f"roi_heads.{branch}_" for branch in BRANCH_HEAD_CLASSES)
    if isinstance(model, PanopticFPN) or not source.custom_modules:
        return False
    if not all(path.startswith(prefixes) for path in source.custom_modules):
        return False
    return _list_branch_levels(model.roi_heads) <= {*model.roi_heads.box_in_features}


def fits_box_detector(model: Any, source: ImportedDetector) -> bool:
    """Return whether `source` and `model`, its running copy, differ from a builtin R-CNN only in such branches."""
    if not (has_only_custom_branches(source) and has_only_custom_branches(find_current_customizations(model, source))):
        return False
    has_same_rpn = have_same_layers(model, source.model, ["proposal_generator.rpn_head"], ())
    return has_same_rpn and BOX_STAGE.has_same_layers(model, source.model)


def _list_branch_levels(heads: Any) -> set[str]:
    branches = [branch for branch in BRANCH_HEAD_CLASSES if getattr(heads, f"{branch}_on")]
    return {name for branch in branches for name in getattr(heads, f"{branch}_in_features")}


def convert_without_branches(model: Any, source: ImportedDetector) -> tuple[nn.Module, DetectorDefinition]:
    """Return a snapshot of `model` with its branches off, and its definition. `model` is `source.model` or a copy."""
    snapshot = snapshot_module(model, {model.backbone: source.model.backbone}, keep_hooks=False)
    snapshot.roi_heads.mask_on = snapshot.roi_heads.keypoint_on = False
    return snapshot, convert.convert_detector(snapshot, source.backbone)


def define_box_detector(model: Any, source: ImportedDetector) -> DetectorDefinition:
    """Return the traced definition of `model`, the running copy of `source.model`, without its branches."""
    snapshot, definition = convert_without_branches(model, source)
    if is_modified := are_children_modified(model, source.model, _SKIPPED_CHILDREN):
        require_finite_weights(snapshot)
    for name, network in definition.networks.items():
        if name != "backbone":
            network.is_transient = is_modified or source.backbone.network.is_transient
        network.get_graph()
    return definition


class BoxDetector(CompiledStage):
    """Replaces `GeneralizedRCNN.inference`. The model's own code runs the branches."""

    def __init__(
        self, model: Any, source: ImportedDetector, definition: DetectorDefinition, options: Options, platform: Platform
    ) -> None:
        is_applicable = partial(fits_box_detector, model, source)
        super().__init__(model, "inference", _SKIPPED_CHILDREN, self._run_inference, is_applicable)
        self._definition, self._device = definition, platform.device
        self._pipeline = open_detector(definition, options, platform)
        self._runner = StageRunner.compile(definition.spec.features, {}, platform) if platform.device_info else None
        self._last_spec: tuple[Any, DetectorSpec] = None, definition.spec
        self.executions = self._pipeline.executions

    def is_bypassed(self) -> bool:
        model = self._model
        skipped = [model.backbone, model.roi_heads]
        return any(map(get_forward_hooks, skipped)) or "forward" in vars(model.backbone) or super().is_bypassed()

    def _get_spec(self, model: Any) -> DetectorSpec:
        """Return the spec for the current settings of `model`. It is the same object while they are unchanged."""
        base, boxes = self._definition.backbone, self._definition.spec.boxes
        assert boxes is not None
        fields = convert.get_proposal_fields(model.proposal_generator)
        fields |= convert.get_box_fields(model.roi_heads, class_agnostic=boxes.class_agnostic, clip=False)
        (last_key, spec), key = self._last_spec, (fields, model.pixel_mean.tolist(), model.pixel_std.tolist())
        if key != last_key:
            base = replace(base, preprocessing=make_dict_preprocessing(get_preprocessing(model, model.backbone)))
            spec = base.make_spec(fields | {"architecture": spec.architecture, "num_classes": spec.num_classes})
            self._last_spec = key, spec
        return spec

    def _run_inference(
        self, model: Any, batched_inputs: Sequence[Mapping[str, Any]], detected_instances: Any = None,
        do_postprocess: bool = True,
    ) -> Any:  # fmt: skip
        if detected_instances is not None:
            return GeneralizedRCNN.inference(model, batched_inputs, detected_instances, do_postprocess)
        spec, runs = self._get_spec(model), list[dict[str, Tensor]]()
        images = prepare_dict_images(batched_inputs, spec.preprocessing.channels, self._device)
        detections = self._pipeline.submit(spec, images, InferenceRequest(feature_callback=runs.append)).result()
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        levels = {name: [run[name] for run in runs] for name in _list_branch_levels(model.roi_heads)}
        features = {name: torch.cat(maps) if maps[1:] else maps[0] for name, maps in levels.items()}
        instances = model.roi_heads.forward_with_given_boxes(features, list(map(make_instances, detections, sizes)))
        return postprocess_batch(self._runner, instances, batched_inputs, sizes) if do_postprocess else instances
