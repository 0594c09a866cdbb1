"""The FP32 backbone that a compiled one is measured against, and the preprocessing of their common input."""

from dataclasses import replace

import torch
from torch import nn

from fpn_trt.errors import InputError
from fpn_trt.frameworks.import_model import find_model, get_backbone, has_compiled_modules
from fpn_trt.frameworks.registry import get_framework, is_detector, substitute_layers
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.schema.preprocessing import Preprocessing


def make_fp32_backbone(backbone: CompiledBackbone) -> CompiledBackbone:
    """Return the same network in FP32 on the CPU, with no engine and no Triton kernel."""
    options = backbone.options.model_copy(update={"precision": "fp32"})
    definition = replace(backbone.definition, quantization=None)
    return CompiledBackbone(definition, options, "auto", torch.device("cpu"), torch.float32)


def find_detector_preprocessing(model: nn.Module) -> Preprocessing | None:
    """Return the preprocessing of a PyTorch detector, or None if `model` is a bare backbone."""
    if not is_detector(model := find_model(model)):
        return None
    return get_framework(model).get_preprocessing(model, copy_backbone(model))


def copy_backbone(model: nn.Module) -> nn.Module:
    """Return an FP32 copy on the CPU, without hooks, of a PyTorch detector's backbone or of a bare backbone."""
    if has_compiled_modules(model := find_model(model)):
        raise InputError(
            f"model is a {type(model).__name__} that is already compiled; expected the PyTorch model as it was before "
            "the swap. Keep it with `copy.deepcopy`, or load it again."
        )
    return substitute_layers(snapshot_module(get_backbone(model), keep_hooks=False))
