"""Convert a user's model to a definition, through its framework's adapter."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from fpn_trt.errors import EngineError, InputError, ModelError
from fpn_trt.frameworks.registry import (
    get_framework,
    get_framework_for_predictor,
    is_detector,
    list_frameworks,
    substitute_layers,
)
from fpn_trt.frontend.backbones import define_backbone
from fpn_trt.frontend.customization import find_hooked_modules, format_customizations
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.snapshot import require_finite_weights, snapshot_module, strip_hooks
from fpn_trt.frontend.unwrap import unwrap_model
from fpn_trt.graph import torch_ops
from fpn_trt.graph.definition import BackboneDefinition
from fpn_trt.graph.network import Network
from fpn_trt.graph.tracing.signature import DynamicShapeError
from fpn_trt.modules.base import InferenceModule
from fpn_trt.quantization.targets import BackboneHeads
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import FeatureSpec
from fpn_trt.utils.dtypes import use_float32_default


def _unwrap_predictor(value: object) -> object:
    framework = get_framework_for_predictor(value)
    return framework.unwrap_predictor(value) if framework else value


def find_model(model: object) -> nn.Module:
    """Return the detector or bare backbone inside `model`, which may be a predictor or a training wrapper."""
    model = _unwrap_predictor(model)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}; expected an nn.Module. `load_model` reads checkpoints."
        )
    for framework in list_frameworks():
        framework.check_wrapper(model)
    require_finite_weights(unwrapped := unwrap_model(model, is_detector))
    return unwrapped


def find_uncompiled_model(model: object) -> nn.Module:
    """Return `find_model(model)`, or raise a `ModelError` if any of its modules is compiled."""
    model = _unwrap_predictor(model)
    if isinstance(model, nn.Module) and has_compiled_modules(model):
        raise ModelError("this model's backbone is already compiled; pass the PyTorch model as it was before the swap.")
    return find_model(model)


def has_compiled_modules(model: nn.Module) -> bool:
    return any(isinstance(module, InferenceModule) for module in model.modules())


def get_backbone(model: nn.Module) -> nn.Module:
    """Return the backbone of a detector, or `model` itself if it is a bare backbone."""
    if is_detector(model):
        return get_framework(model).get_backbone(model)
    children = dict(model.named_children())
    return children["backbone"] if {"backbone", "transform"} <= children.keys() else model


def get_device_and_dtype(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device of the weights, and the dtype of the feature maps that the heads expect."""
    backbone_weights = set(get_backbone(model).parameters())
    head_weights = [weight for weight in model.parameters() if weight not in backbone_weights]
    weight = next(itertools.chain(head_weights, model.parameters()), torch.empty(0, dtype=torch.float32))
    return weight.device, weight.dtype


def _get_preprocessing(model: nn.Module, backbone: nn.Module) -> Preprocessing:
    return get_framework(model if is_detector(model) else backbone).get_preprocessing(model, backbone)


def import_backbone(model: nn.Module) -> BackboneDefinition:
    """Return the definition of a detector's backbone, or of a bare backbone."""
    if hooked := find_hooked_modules(get_backbone(model), "backbone"):
        raise ModelError(
            f"{format_customizations(hooked)}, and a graph cannot call hooks; remove them, or use `accelerate`."
        )
    backbone = substitute_layers(snapshot_module(unwrap_model(get_backbone(model))))
    return define_backbone(backbone, _get_preprocessing(model, backbone))


def get_calibration_heads(model: nn.Module, features: FeatureSpec) -> BackboneHeads:
    """Return the part of `model` that runs around its backbone during INT8 calibration."""
    if is_detector(model) and (framework := get_framework(model)).has_detector_signature:
        attach = partial(_copy_with_backbone, model, features)
        return BackboneHeads(takes_raw_images=True, attach=attach, score_thresh=framework.get_score_threshold(model))
    return BackboneHeads(takes_raw_images=get_backbone(model) is not model)


def _copy_with_backbone(model: nn.Module, features: FeatureSpec, backbone: nn.Module) -> nn.Module:
    copied = snapshot_module(model, replacements={get_backbone(model): backbone}, keep_hooks=False)
    get_framework(model).set_feature_strides(copied, features, overwrite=True)
    return copied


def import_detector(model: nn.Module, caller: str, class_names: Sequence[str] | None = None) -> ImportedDetector:
    """Snapshot and convert `model`, without tracing it. Error messages name `caller`."""
    if not is_detector(model):
        names = " or ".join(framework.name for framework in reversed(list_frameworks()))
        raise ModelError(
            f"{caller} needs a Faster, Mask or Keypoint R-CNN, RetinaNet or FCOS, from {names}; "
            f"got a {type(model).__name__}. Use `compile_backbone`, or export the backbone to an .onnx file."
        )
    framework = get_framework(model)
    framework.require_supported(model, caller)
    snapshot: Any = substitute_layers(snapshot_module(model))
    custom_modules = find_hooked_modules(framework.get_backbone(snapshot), "backbone")
    backbone_module = strip_hooks(unwrap_model(framework.get_backbone(snapshot)))
    backbone = define_backbone(backbone_module, framework.get_preprocessing(snapshot, backbone_module))
    custom_modules |= framework.find_custom_modules(snapshot, backbone.features)
    if class_names is None:
        class_names = getattr(model, "class_names", None)
    definition = None if custom_modules else framework.convert_detector(snapshot, backbone, class_names)
    return ImportedDetector(
        snapshot, backbone, custom_modules, definition, framework.get_backbone, framework.convert_detector
    )


def import_checked_detector(
    model: nn.Module, caller: str, class_names: Sequence[str] | None = None
) -> ImportedDetector:
    """Return `import_detector(...)`. A model or stage that fails its framework's parity check is marked as custom."""
    source = import_detector(model, caller, class_names)
    framework = get_framework(model)
    with use_float32_default():  # A framework's heads may create tensors in the default dtype.
        if source.definition and (reason := framework.find_parity_error(source.model, source.definition)):
            source = source.add_custom_modules({"": reason})
        return source if source.definition else source.add_custom_modules(framework.find_stage_errors(source))


def trace_networks(source: ImportedDetector, *, on_gpu: bool) -> ImportedDetector:
    """Trace each network of `source`. A stage whose network cannot be traced or run is marked as custom."""
    failures: dict[str, str] = {}
    for name, network in _list_compiled_networks(source, on_gpu=on_gpu).items():
        try:
            graph = network.get_graph()
            if on_gpu and name not in ("backbone", "levels"):  # Per-box networks never run on TensorRT.
                for node in graph.nodes:
                    torch_ops.get_torch_operator(node)
        except (ModelError, EngineError) as error:
            is_backbone = name == "backbone"
            if (
                is_backbone
                and isinstance(error, DynamicShapeError)
                and not source.backbone.preprocessing.has_static_shape
            ):
                continue  # It is traced for each static shape instead.
            path = "backbone" if is_backbone else get_framework(source.model).get_stage_path(source.model, name)
            failures[path] = f"cannot be compiled ({str(error).rstrip('.')})"
    return trace_networks(source.add_custom_modules(failures), on_gpu=on_gpu) if failures else source


def _list_compiled_networks(source: ImportedDetector, *, on_gpu: bool) -> dict[str, Network]:
    if source.definition:
        return dict(source.definition.networks)
    networks: dict[str, Network] = {} if "backbone" in source.eager_stages else {"backbone": source.backbone.network}
    if on_gpu:
        for stage in get_framework(source.model).list_stages(source):
            networks.update(stage.get_networks(source))
    return networks
