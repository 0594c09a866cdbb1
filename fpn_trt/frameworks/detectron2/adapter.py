"""The `Framework` for Detectron2. The library is optional, so each method imports the modules that need it."""

import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fpn_trt.errors import InputError, ModelError
from fpn_trt.frameworks.detectron2.conventions import (
    PANOPTIC_EXPORT_WARNING,
    as_detections,
    get_preprocessing,
    get_size_range,
)
from fpn_trt.frameworks.hybrid.stages import Stage
from fpn_trt.frameworks.interface import Framework, InputConverter, LoadedModel
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.networks import BOX_NETWORK_PREFIXES
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.graph.network import TracedNetwork
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.schema.overrides import ModelSettings
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec, FeatureSpec
from fpn_trt.utils.aliases import Detections, Size
from fpn_trt.utils.filesystem import PathLike


class Detectron2Framework(Framework):
    name = "Detectron2"
    model_name_description = "a Detectron2 config"

    def is_detector(self, model: nn.Module) -> bool:
        if isinstance(model, Detector):  # It has the members of its source model.
            return False
        return hasattr(model, "pixel_mean") and self.is_backbone(getattr(model, "backbone", model))

    def is_backbone(self, module: nn.Module) -> bool:
        modeling = sys.modules.get("detectron2.modeling")
        return modeling is not None and isinstance(module, modeling.Backbone)

    def is_predictor(self, value: object) -> bool:
        defaults = sys.modules.get("detectron2.engine.defaults")
        return defaults is not None and isinstance(value, defaults.DefaultPredictor)

    def is_config(self, name: object) -> bool:
        return isinstance(name, str | os.PathLike) and Path(name).suffix.lower() in (".yaml", ".yml", ".py")

    def check_wrapper(self, module: nn.Module) -> None:
        modeling = sys.modules.get("detectron2.modeling")
        if modeling is not None and isinstance(module, modeling.GeneralizedRCNNWithTTA):
            raise ModelError(
                f"this {type(module).__name__} calls the stages of its model separately, so only the backbone can be "
                "replaced; write `model.model.backbone = fpn_trt.compile_backbone(model.model)`."
            )

    def load_model(
        self, name: PathLike, weights: PathLike | None, key: str | None, settings: ModelSettings
    ) -> LoadedModel:
        if importlib.util.find_spec("detectron2") is None:
            raise InputError(
                f"{name} has the suffix of a Detectron2 config, but Detectron2 is not installed; export the model "
                "where it is, since the bundle runs without it. A config of fpn-trt's goes with --config, and your "
                "own model is named as package.module:function."
            )
        from fpn_trt.frameworks.detectron2.loader import load_model

        return LoadedModel(load_model(name, weights, key, settings))

    def apply_overrides(self, model: Any, settings: ModelSettings) -> None:
        if not (names := list(settings.model_dump(exclude_none=True))):
            return
        if not self.is_detector(model):
            raise InputError(f"{', '.join(names)} apply to detectors, not to a {type(model).__name__}.")
        from fpn_trt.frameworks.detectron2.settings import apply_overrides

        apply_overrides(model, settings)

    def apply_spec(self, model: Any, spec: DetectorSpec, keep: Collection[str]) -> None:
        from fpn_trt.frameworks.detectron2.settings import apply_spec

        apply_spec(model, spec, keep)

    def substitute_layers(self, snapshot: nn.Module) -> None:
        if sys.modules.get("detectron2.layers"):
            from fpn_trt.frameworks.detectron2.deformable import substitute_deformable_layers

            substitute_deformable_layers(snapshot)

    def get_backbone(self, model: Any) -> nn.Module:
        return getattr(model, "backbone", model)

    def get_preprocessing(self, model: nn.Module, backbone: nn.Module) -> Preprocessing:
        return get_preprocessing(model, backbone)

    def require_supported(self, model: Any, caller: str) -> None:
        from fpn_trt.frameworks.detectron2.support import require_supported

        require_supported(model, caller)

    def find_custom_modules(self, model: Any, features: FeatureSpec) -> dict[str, str]:
        from fpn_trt.frameworks.detectron2.support import find_custom_modules

        return find_custom_modules(model, features)

    def convert_detector(
        self, model: Any, backbone: BackboneDefinition, class_names: Sequence[str] | None = None
    ) -> DetectorDefinition:
        from fpn_trt.frameworks.detectron2.convert import convert_detector

        return convert_detector(model, backbone, class_names)

    def build_level_network(self, model: Any, features: FeatureSpec) -> TracedNetwork:
        from fpn_trt.frameworks.detectron2.convert import build_level_network

        return build_level_network(model, features)

    def get_stage_path(self, model: Any, network_name: str) -> str:
        if network_name != "levels":
            return f"roi_heads.{BOX_NETWORK_PREFIXES.get(network_name, 'box')}_head"
        return "proposal_generator.rpn_head" if hasattr(model, "proposal_generator") else "head"

    def list_stages(self, source: ImportedDetector) -> list[Stage]:
        from fpn_trt.frameworks.detectron2.stages import list_stages

        return list_stages(source)

    def find_stage_errors(self, source: ImportedDetector) -> dict[str, str]:
        from fpn_trt.frameworks.detectron2.stage_parity import find_stage_errors

        return find_stage_errors(source)

    def find_parity_error(self, model: Any, definition: DetectorDefinition) -> str | None:
        from fpn_trt.frameworks.detectron2.parity_check import find_parity_error

        return find_parity_error(model, definition)

    def get_export_warnings(self, model: Any) -> list[str]:
        assumptions, warnings = [], []
        if not hasattr(model, "test_size"):
            assumptions.append("min_size: {}, max_size: {}".format(*get_size_range(model)))
        if getattr(model, "input_format", None) is None:
            assumptions.append("BGR input")
        if assumptions:
            warnings.append(
                f"The model does not store these settings, so they are assumed: {', '.join(assumptions)}. "
                "To use your own, export a DefaultPredictor, or a config that has them."
            )
        if hasattr(model, "sem_seg_head"):
            warnings.append(PANOPTIC_EXPORT_WARNING)
        return warnings

    def get_backbone_class(self) -> type[CompiledBackbone]:
        from fpn_trt.frameworks.detectron2.backbone import Detectron2Backbone

        return Detectron2Backbone

    def get_detector_class(self) -> type[CompiledDetector]:
        from fpn_trt.frameworks.detectron2.detector import Detectron2Detector

        return Detectron2Detector

    def build_hybrid_detector(self, *arguments: Any, **options: Any) -> Detector:
        from fpn_trt.frameworks.detectron2.hybrid import Detectron2HybridDetector

        return Detectron2HybridDetector(*arguments, **options)

    def unwrap_predictor(self, predictor: Any) -> nn.Module:
        from fpn_trt.frameworks.detectron2.settings import get_predictor_model

        return get_predictor_model(predictor)

    def wrap_predictor(self, predictor: Any, accelerate: Callable[[], nn.Module]) -> Any:
        from fpn_trt.frameworks.detectron2.predictor import AcceleratedPredictor, require_no_extra_members

        require_no_extra_members(predictor)
        return AcceleratedPredictor(predictor, accelerate())

    def get_predictor_class(self) -> type:
        from fpn_trt.frameworks.detectron2.predictor import AcceleratedPredictor

        return AcceleratedPredictor

    def prepare_reference(
        self, model: Any, input_size: Size | None, preprocessing: Preprocessing | None, features: FeatureSpec | None
    ) -> InputConverter:
        from fpn_trt.frameworks.detectron2.reference import make_predictor_input, make_unresized_input

        if preprocessing and not hasattr(model, "test_size"):
            model.test_size = preprocessing.min_size * preprocessing.resize, preprocessing.max_size
        return partial(make_predictor_input if input_size is None else make_unresized_input, model)

    def make_backbone_input(self, model: Any, model_input: Any) -> Tensor:
        return model.preprocess_image([model_input]).tensor

    def convert_output(self, output: Any) -> Detections:
        return as_detections(output["instances"])

    def disable_score_threshold(self, model: Any) -> None:
        from fpn_trt.frameworks.detectron2.settings import set_thresholds

        set_thresholds(model, {"score_thresh": 0.0})


FRAMEWORK = Detectron2Framework()
