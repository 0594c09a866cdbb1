"""Run FPN detectors on TensorRT. Public names are imported lazily, so that `--help` does not import torch."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from fpn_trt.errors import AccuracyError, BundleError, EngineError, Error, InputError, ModelError

if TYPE_CHECKING:
    from fpn_trt.api import accelerate, accelerate_predictor, build, compile_backbone, export, load
    from fpn_trt.batch.predict import predict
    from fpn_trt.data.drawing import draw
    from fpn_trt.measure.benchmark import benchmark
    from fpn_trt.measure.evaluate import evaluate
    from fpn_trt.measure.sweep import sweep
    from fpn_trt.measure.verify import verify
    from fpn_trt.models.loader import load_model
    from fpn_trt.modules.backbone import CompiledBackbone
    from fpn_trt.modules.detector_base import Detector
    from fpn_trt.pickling import restore_model

# ONNX Runtime sends telemetry over the network unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = [
    "AccuracyError",
    "BundleError",
    "CompiledBackbone",
    "Detector",
    "EngineError",
    "Error",
    "InputError",
    "ModelError",
    "accelerate",
    "accelerate_predictor",
    "benchmark",
    "build",
    "compile_backbone",
    "draw",
    "evaluate",
    "export",
    "load",
    "load_model",
    "predict",
    "restore_model",
    "sweep",
    "verify",
]
_MODULES_BY_NAME = {
    **dict.fromkeys(["accelerate", "accelerate_predictor", "build", "compile_backbone", "export", "load"], "api"),
    "CompiledBackbone": "modules.backbone",
    "Detector": "modules.detector_base",
    "benchmark": "measure.benchmark",
    "draw": "data.drawing",
    "evaluate": "measure.evaluate",
    "load_model": "models.loader",
    "predict": "batch.predict",
    "restore_model": "pickling",
    "sweep": "measure.sweep",
    "verify": "measure.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'fpn_trt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fpn_trt.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    """List the lazy public names without importing them, and hide this module's own imports."""
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
