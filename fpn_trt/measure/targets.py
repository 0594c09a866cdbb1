"""Open what can be measured: a detector, a swapped model or a backbone, as a module or as a file."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fpn_trt.api import load, resolve_detector
from fpn_trt.bundle.archive import read_manifest
from fpn_trt.errors import InputError
from fpn_trt.frameworks.import_model import find_model, get_backbone
from fpn_trt.frameworks.registry import is_detector
from fpn_trt.measure.swapped import SwappedModel, get_swapped_runtime_info
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.base import InferenceModule
from fpn_trt.modules.detector_base import Detector
from fpn_trt.runtime.info import RuntimeInfo
from fpn_trt.runtime.platform import as_device, resolve_platform
from fpn_trt.schema.options import Options
from fpn_trt.schema.output_paths import is_standalone_file
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.standalone.backbone_file import BackboneFile, StandaloneBackbone, read_backbone_file
from fpn_trt.standalone.detector import StandaloneDetector, resolve_device
from fpn_trt.standalone.reader import read_bytes, read_metadata
from fpn_trt.utils.aliases import Backend
from fpn_trt.utils.filesystem import PathLike

MeasurementTarget = Detector | PathLike
type RunnableBackbone = CompiledBackbone | StandaloneBackbone
type RunnableTarget = Detector | SwappedModel | RunnableBackbone


def open_target(
    target: MeasurementTarget, device: str | torch.device | None = None, backend: Backend = "auto"
) -> Detector:
    """Return the whole detector that `target` is or names. `device` and `backend` apply to a path.

    An engine is executable code, so open only one that you trust.
    """
    if isinstance(target, nn.Module):
        detector = resolve_detector(target)
        _require_backend(detector, backend)
        return detector
    if is_standalone_file(target):
        return StandaloneDetector(target, device, backend)
    return load(target, device=device, backend=backend)


def open_any_target(target: Any, device: str | torch.device | None = None, backend: Backend = "auto") -> RunnableTarget:
    """Open `target` as `open_target` does, but also accept a swapped model, a backbone or a backbone's file."""
    if isinstance(target, SwappedModel | StandaloneBackbone):
        return target
    if file := target if isinstance(target, BackboneFile) else read_backbone_file(target):
        return StandaloneBackbone(file, resolve_target_device(file.path, device, backend))
    if isinstance(target, str | os.PathLike):
        return open_target(target, device, backend)
    model = target if isinstance(target, InferenceModule) else find_model(target)
    if isinstance(model, Detector | CompiledBackbone):
        _require_backend(model, backend)
        return model
    if not (is_detector(model) and isinstance(backbone := get_backbone(model), CompiledBackbone)):
        raise InputError(
            f"the {type(model).__name__} to measure is not compiled; expected a file's path, the result of "
            "`accelerate`, `load` or `compile_backbone`, or a detector whose `backbone` is a CompiledBackbone. "
            "Pass the PyTorch model as model=."
        )
    _require_backend(backbone, backend)
    return SwappedModel(model, backbone)


def _require_backend(module: InferenceModule, backend: Backend) -> None:
    if backend not in ("auto", module.backend):
        raise InputError(
            f"backend={backend!r} applies only to a path, and this module has backend={module.backend!r}; "
            "pass backend= to `accelerate`, `compile_backbone` or `load`."
        )


def find_runtime_info(model: object) -> RuntimeInfo | None:
    """Return the runtime info of a compiled module or of a model that contains one, or None if nothing is compiled."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if (compiled := next((module for module in modules if isinstance(module, InferenceModule)), None)) is None:
        return None
    if compiled is not model and isinstance(compiled, CompiledBackbone):
        return get_swapped_runtime_info(compiled)
    return compiled.get_runtime_info()


def read_spec(path: PathLike) -> DetectorSpec:
    """Return the spec of a bundle, or of a standalone detector."""
    if is_standalone_file(path):
        return read_metadata(Path(path), read_bytes(Path(path))).spec
    return read_manifest(path).spec


def resolve_target_device(
    path: PathLike, device: str | torch.device | None = None, backend: Backend = "auto"
) -> torch.device:
    """Validate `device` and `backend` without loading a network, and return the device that would run `path`."""
    if not is_standalone_file(path):
        return resolve_platform(as_device(device), backend, read_manifest(path).options).device
    resolved = resolve_device(Path(path), device, backend)
    return resolve_platform(resolved, "tensorrt" if resolved.type == "cuda" else "auto", Options()).device
