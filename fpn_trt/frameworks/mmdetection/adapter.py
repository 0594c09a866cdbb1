"""The `Framework` for MMDetection. The library is optional, so each method imports the modules that need it."""

import importlib.util
import os
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.errors import InputError
from fpn_trt.frameworks.hybrid.stages import Stage
from fpn_trt.frameworks.interface import Framework, InputConverter, LoadedModel
from fpn_trt.frameworks.mmdetection import conventions
from fpn_trt.frameworks.mmdetection.operators import install_missing_operators
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.graph.network import TracedNetwork
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.schema.options import Options, Quantization
from fpn_trt.schema.overrides import ModelSettings
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec, FeatureSpec
from fpn_trt.utils.aliases import Backend, Detections, Size
from fpn_trt.utils.filesystem import PathLike

# Detectron2's lazy configs are .py files too. They have no `_base_`, and their model is not a plain dict.
_CONFIG_PATTERN = re.compile(rb"^(_base_\s*=|model\s*=\s*(dict\(|\{)|with read_base\()", re.MULTILINE)
_MAX_CONFIG_BYTES = 1 << 22


class MMDetectionFramework(Framework):
    name = "MMDetection"
    model_name_description = "an MMDetection config or checkpoint"

    def is_detector(self, model: nn.Module) -> bool:
        detectors = sys.modules.get("mmdet.models.detectors.base")
        return detectors is not None and isinstance(model, detectors.BaseDetector)

    def is_config(self, name: object) -> bool:
        """A checkpoint counts too, since it holds its config."""
        if not isinstance(name, str | os.PathLike):
            return False
        if (suffix := Path(name).suffix.lower()) == ".py":
            if importlib.util.find_spec("mmdet") and not importlib.util.find_spec("detectron2"):
                return True  # So that a missing or unusual file gets an error about this framework.
            with suppress(OSError, ValueError), Path(name).open("rb") as file:
                return bool(_CONFIG_PATTERN.search(file.read(_MAX_CONFIG_BYTES)))
        return suffix == ".pth"

    def load_model(
        self, name: PathLike, weights: PathLike | None, key: str | None, settings: ModelSettings
    ) -> LoadedModel:
        if not all(map(importlib.util.find_spec, ["mmdet", "mmcv", "mmengine"])):
            raise InputError(
                f"{name} can be the model only as an MMDetection config or checkpoint, but MMDetection is not "
                "installed; export the model where it is, since the bundle runs without it. For another framework, "
                "name the model, and pass its checkpoint as weights (--weights)."
            )
        install_missing_operators()
        from fpn_trt.frameworks.mmdetection.loader import load_model

        return LoadedModel(load_model(name, weights, key, settings))

    def apply_overrides(self, model: Any, settings: ModelSettings) -> None:
        from fpn_trt.frameworks.mmdetection.settings import apply_overrides

        apply_overrides(model, settings)

    def apply_spec(self, model: Any, spec: DetectorSpec, keep: Collection[str]) -> None:
        from fpn_trt.frameworks.mmdetection.settings import apply_spec

        apply_spec(model, spec, keep)

    def get_backbone(self, model: Any) -> nn.Module:
        return conventions.get_backbone(model)

    def get_preprocessing(self, model: nn.Module, backbone: nn.Module) -> Preprocessing:
        return conventions.get_preprocessing(model)

    def require_supported(self, model: Any, caller: str) -> None:
        from fpn_trt.frameworks.mmdetection.support import require_supported

        require_supported(model, caller)

    def find_custom_modules(self, model: Any, features: FeatureSpec) -> dict[str, str]:
        from fpn_trt.frameworks.mmdetection.support import find_custom_modules

        return find_custom_modules(model, features)

    def convert_detector(
        self, model: Any, backbone: BackboneDefinition, class_names: Sequence[str] | None = None
    ) -> DetectorDefinition:
        from fpn_trt.frameworks.mmdetection.convert import convert_detector

        return convert_detector(model, backbone, class_names)

    def build_level_network(self, model: Any, features: FeatureSpec) -> TracedNetwork:
        from fpn_trt.frameworks.mmdetection.convert import get_first_stage
        from fpn_trt.frameworks.mmdetection.networks import build_level_network

        return build_level_network(get_first_stage(model), features)

    def get_stage_path(self, model: Any, network_name: str) -> str:
        if network_name == "levels":
            return "rpn_head" if hasattr(model, "rpn_head") else "bbox_head"
        return "roi_head.mask_head" if network_name == "masks" else "roi_head.bbox_head"

    def list_stages(self, source: ImportedDetector) -> list[Stage]:
        from fpn_trt.frameworks.mmdetection.hybrid import list_stages

        return list_stages(source)

    def find_parity_error(self, model: Any, definition: DetectorDefinition) -> str | None:
        from fpn_trt.frameworks.mmdetection.parity_check import find_parity_error

        return find_parity_error(model, definition)

    def find_stage_errors(self, source: ImportedDetector) -> dict[str, str]:
        from fpn_trt.frameworks.mmdetection.parity_check import find_stage_errors

        return find_stage_errors(source)

    def get_export_warnings(self, model: Any) -> list[str]:
        if conventions.find_test_pipeline(getattr(model, "cfg", None)):
            return []
        return [
            f"The model has no test pipeline in `cfg`, so it is assumed to resize to {conventions.DEFAULT_SCALE} with "
            "keep_ratio=True. To use your own, export what `init_detector` returns."
        ]

    def get_detector_class(self) -> type[CompiledDetector]:
        from fpn_trt.frameworks.mmdetection.detector import MMDetectionDetector

        return MMDetectionDetector

    def build_hybrid_detector(
        self,
        source: ImportedDetector,
        quantization: Quantization | None,
        options: Options,
        backend: Backend,
        device: torch.device,
        model: nn.Module | None = None,
    ) -> Detector:
        from fpn_trt.frameworks.mmdetection.hybrid import MMDetectionHybridDetector

        return MMDetectionHybridDetector(source, quantization, options, backend, device, model)

    def prepare_reference(
        self, model: Any, input_size: Size | None, preprocessing: Preprocessing | None, features: FeatureSpec | None
    ) -> InputConverter:
        from fpn_trt.frameworks.mmdetection.reference import build_input_converter

        return build_input_converter(model, resize=input_size is None)

    def run_reference(self, model: Any, model_inputs: list[Any]) -> list[Any]:
        from fpn_trt.frameworks.mmdetection.reference import run_test_step

        return run_test_step(model, model_inputs)

    def make_backbone_input(self, model: Any, model_input: Any) -> Tensor:
        from fpn_trt.frameworks.mmdetection.reference import make_backbone_input

        return make_backbone_input(model, model_input)

    def convert_output(self, output: Any) -> Detections:
        return conventions.as_detections(output)

    def disable_score_threshold(self, model: Any) -> None:
        from fpn_trt.frameworks.mmdetection.settings import set_thresholds

        set_thresholds(model, {"score_thresh": 0.0})


FRAMEWORK = MMDetectionFramework()
