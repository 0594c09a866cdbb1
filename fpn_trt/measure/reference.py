"""The PyTorch model that a detector is measured against."""

from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.errors import InputError
from fpn_trt.frameworks.import_model import find_model, has_compiled_modules
from fpn_trt.frameworks.reference import ReferenceModel
from fpn_trt.frameworks.registry import get_framework, get_framework_for_name, is_detector
from fpn_trt.frontend import networks
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.models.config import ExportConfig
from fpn_trt.models.loader import build_model
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.schema.overrides import ModelSettings
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.standalone.detector import StandaloneDetector
from fpn_trt.utils.aliases import LevelMaps


def build_reference(model: nn.Module, device: torch.device, preprocessing: Preprocessing | None = None) -> Any:
    """Return an FP32 copy of a PyTorch detector that is called like a `Detector`.

    Its pooling scales come from its strides, and not from its first image. It is wrapped in a `ReferenceModel` only if
    its framework has another call signature. It takes the image sizes of `preprocessing` if it stores none.
    """
    reference = ReferenceModel(_snapshot_detector(model), preprocessing=preprocessing).to(device)
    return reference.model if reference.framework.has_detector_signature else reference


def build_standalone_reference(model: nn.Module, like: StandaloneDetector) -> Any:
    """Return an FP32 reference that does not resize the letterboxed images of `like`.

    `model` is a PyTorch detector, or a bundle's detector.
    """
    if isinstance(model, CompiledDetector):
        reference = model.make_fp32_reference()
        reference.spec = reference.spec.replace_field("preprocessing.resize", False)
        return reference
    snapshot = _snapshot_detector(model)
    return ReferenceModel(snapshot, like.metadata.size, preprocessing=like.preprocessing).to(like.device)


def _snapshot_detector(model: nn.Module) -> nn.Module:
    detector = find_model(model)
    if not is_detector(detector) or has_compiled_modules(detector):
        raise InputError(f"the reference is a {type(model).__name__}; expected a PyTorch detector, not compiled.")
    return snapshot_module(detector)


def compute_reference_level_maps(reference: Any, image: Tensor, like: Detector) -> LevelMaps:
    """Return the counterparts of `like.compute_level_maps(image)`. `reference` is from `build_reference`."""
    if isinstance(reference, ReferenceModel):
        model, batch = reference.model, reference.make_backbone_input(image)
    else:
        model, batch = reference, get_framework(reference).make_backbone_input(reference, image)
    framework = get_framework(model)
    levels = networks.as_levels(framework.get_backbone(model)(batch))
    level_maps = {name: {"features": level} for name, level in levels.items()}
    if not isinstance(like, CompiledDetector) or list(levels) != like.spec.features.names:
        return level_maps
    spec, anchor_names = like.spec, [level.name for level in like.spec.anchor_levels]
    head = framework.build_level_network(model, spec.features).module
    inputs = [levels[name] for name in anchor_names]
    predictions = networks.run_on_levels(head, inputs, list(spec.get_prediction_channels()))
    for index, name in enumerate(anchor_names):
        level_maps[name].update((key, maps[index]) for key, maps in predictions.items())
    used_names = {*anchor_names, *(level.name for level in spec.pooled_levels)}
    return {name: maps for name, maps in level_maps.items() if name in used_names}


def load_reference_model(spec: DetectorSpec, config: ExportConfig) -> nn.Module:
    """Return the model that `config` names. Each setting that it leaves out comes from `spec`, so none is assumed."""
    fields = config.model_dump(include=set(ModelSettings.model_fields))
    if framework := get_framework_for_name(config.model):
        fields |= framework.get_architecture_settings(spec, config)
    model = build_model(config.model, config.weights, config.key, fields).model
    if is_detector(model):
        get_framework(model).apply_spec(model, spec, keep=config.model_dump(exclude_none=True))
    return model
