"""`HybridDetector`: the base class of each framework's detector for a model with custom modules."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fpn_trt.bundle.serialization import dump_backbone
from fpn_trt.executors.interface import Execution
from fpn_trt.frameworks.hybrid.overrides import override_methods
from fpn_trt.frameworks.hybrid.stages import CompiledStage, Stage, compile_stage
from fpn_trt.frameworks.interface import DetectionLimit
from fpn_trt.frameworks.registry import get_framework
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.networks import BackboneLevels, as_levels
from fpn_trt.frontend.snapshot import compute_fingerprint, snapshot_module
from fpn_trt.graph.definition import BackboneDefinition
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.detector_base import Detector, make_replacement_error
from fpn_trt.modules.input_validation import prepare_images
from fpn_trt.runtime.executor_selection import initialize_triton
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.results import PixelValidator
from fpn_trt.runtime.streaming.job import StreamConfig
from fpn_trt.runtime.torch_fallback import is_fp16_usable, run_in_fp16
from fpn_trt.runtime.transfer import compute_pixel_flags
from fpn_trt.schema.options import Options, Quantization
from fpn_trt.utils.aliases import Backend, Detections, LevelMaps
from fpn_trt.utils.torch_internals import get_children, shallow_copy


class HybridRuntime(NamedTuple):
    stages: dict[str, CompiledStage]  # By the path of the method that each replaces.
    executions: list[Execution]
    platform: Platform


class HybridDetector(Detector):
    """Runs a copy of the model, whose members it exposes, without a CUDA graph around the whole.

    The copy's `backbone` is compiled. On a GPU, so is each method that `Framework.list_stages` returns.
    """

    _supports_extras = False
    _RESTORED_ATTRIBUTES = Detector._RESTORED_ATTRIBUTES | {"_source", "_quantization", "_pixel_validator", "_model"}
    _model: Any

    def __init__(
        self,
        source: ImportedDetector,
        quantization: Quantization | None,
        options: Options,
        backend: Backend,
        device: torch.device,
        model: nn.Module | None = None,
    ) -> None:
        """`model` is the module that runs, when it comes from a pickle. By default it is built from `source`."""
        super().__init__(options, backend, device)
        self._source, self._quantization, self._pixel_validator = source, quantization, PixelValidator()
        self.class_names = getattr(source.model, "class_names", None)
        # Not a child, since `_get_source_module` gives this module's state.
        vars(self)["_model"] = (self._build_model() if model is None else model).to(device)
        self._claim_backbone()

    # What each framework implements, beside the thresholds and the attributes that `Detector` lists.

    @abstractmethod
    def _run_model(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        """Call `_get_staged_model()` on RGB (channels, height, width) `images`, uint8 or floats in [0, 1]."""

    @abstractmethod
    def _compute_levels(self, model: Any, image: Tensor) -> Any:
        """Return the feature maps of `model` for one `image`, which is as for `_run_model`."""

    @abstractmethod
    def list_limits(self) -> list[DetectionLimit]:
        """Return the limits on detections and candidates. A custom head may lack some of the framework's."""

    def _copy_with_backbone(self, backbone: CompiledBackbone) -> nn.Module:
        """Return a snapshot of the source model that has `backbone` as its child of that name."""
        return snapshot_module(self._source.model, {self._source.get_backbone(self._source.model): backbone})

    def _make_stream_config(self, request: InferenceRequest) -> StreamConfig:
        """Return a configuration that batches only equal sizes, since custom code may pad in any way."""
        call = partial(self._detect, request=request)
        return StreamConfig(
            self.device, self.preprocessing.channels, self.max_batch, lambda size: size, None, call=call
        )

    # The model that runs

    def get_model(self) -> Any:
        """Return the copy of the model that runs. A direct call to it compiles nothing but the backbone."""
        return self._model

    def _build_model(self) -> nn.Module:
        source, framework = self._source, get_framework(self._source.model)
        if "backbone" in source.eager_stages:
            model = snapshot_module(source.model)
        else:
            arguments = self._get_backbone_definition(), self.options, self.backend, self.device, torch.float32
            model = self._copy_with_backbone(framework.get_backbone_class()(*arguments))
        framework.set_feature_strides(model, source.backbone.features, overwrite=True)
        return model

    def _get_backbone_definition(self) -> BackboneDefinition:
        return replace(self._source.backbone, quantization=self._quantization)

    def _claim_backbone(self) -> None:
        if isinstance(backbone := self._model.backbone, CompiledBackbone):
            backbone.belongs_to_detector = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_backbone()

    def _is_model_member(self, name: str) -> bool:
        """Return whether `name` is a public member of the model that runs, which the user's code may read."""
        if name.startswith("_") or name in vars(self) or hasattr(type(self), name) or "_model" not in vars(self):
            return False
        return hasattr(self._model, name)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_model" not in vars(self):
                raise
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_model_member(name):
            super().__setattr__(name, value)
        elif name in get_children(self._model):
            raise make_replacement_error(name)
        else:
            setattr(self._model, name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._model.to(fn(self._anchor).device)
        return super()._apply(fn, recurse)

    # Execution

    def _open(self, platform: Platform) -> HybridRuntime:
        model, stages, executions = self._model, self._compile_stages(platform), [Execution("pytorch", "fp32")]
        stage_executions = [Execution("native", "fp32")] * len(stages)
        if isinstance(model.backbone, CompiledBackbone):
            executions = [*model.backbone.get_executions(), *executions]
        elif platform.device.type == "cuda" and self._source.get_backbone(model) is model.backbone:
            levels_module = BackboneLevels(snapshot_module(model.backbone, keep_hooks=False)).to(platform.device)
            if is_fp16_usable(levels_module, self._source.backbone.make_examples().to(platform.device), self.options):
                method = partial(_run_backbone_in_fp16, model.backbone.forward)
                stages["backbone.forward"] = CompiledStage(model, "backbone.forward", (), method)
                executions = [Execution("pytorch", "fp16")]
        return HybridRuntime(stages, [*executions, *stage_executions], platform)

    def _compile_stages(self, platform: Platform, skipped_paths: Collection[str] = ()) -> dict[str, CompiledStage]:
        if not platform.device_info:
            return {}
        initialize_triton(platform)
        model, source = self._model, self._source
        return {
            stage.path: compile_stage(stage, model, source, platform, is_applicable)
            for stage in get_framework(source.model).list_stages(source)
            if stage.path not in skipped_paths
            if (is_applicable := partial(_is_stage_applicable, stage, model, source))()
        }

    def get_runtime(self) -> HybridRuntime:
        """Return the runtime. It is compiled again if the weights of one of its stages have changed."""
        if any(stage.is_stale() for stage in super().get_runtime().stages.values()):
            self._opened = None
        return super().get_runtime()

    def _get_staged_model(self, overrides: Mapping[str, Callable[..., Any]] | None = None) -> Any:
        """Return a view of the model that runs its compiled stages, and further `overrides` for `override_methods`."""
        methods = {path: stage.method for path, stage in self.get_runtime().stages.items() if not stage.is_bypassed()}
        return override_methods(self._model, methods | dict(overrides or {}))

    def _detect(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        preprocessing = self.preprocessing
        for index, image in enumerate(images):
            self._pixel_validator.check_flags(index, compute_pixel_flags(image, preprocessing))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), torch.cuda.device_of(images[0]):
            return self._run_model([image.flip(0) if request.bgr else image for image in images], request)

    def compute_level_maps(self, image: Tensor) -> LevelMaps:
        (image,) = prepare_images([image], self.preprocessing.channels, self.device)
        levels = as_levels(self._compute_levels(self._get_staged_model(), image))
        return {name: {"features": level} for name, level in levels.items()}

    # Copies and weights

    def copy_heads(self) -> Self:
        """Return a copy that has its own heads and limits, and shares the backbone."""
        copied, backbone = shallow_copy(self, {}), self._model.backbone
        vars(copied).update(_model=snapshot_module(self._model, {backbone: backbone}).to(self.device), _opened=None)
        return copied

    def get_fingerprint(self) -> str:
        modules = self._model, self._source.get_backbone(self._source.model)
        return repr((*map(compute_fingerprint, modules), self.class_names, self._quantization, self.options.precision))

    def make_fp32_reference(self) -> Self:
        copied = copy.deepcopy(self).cpu()
        for module in filter(lambda item: hasattr(item, "options"), [copied, copied._model.backbone]):
            module.options = self.options.model_copy(update={"precision": "fp32"})
        return copied

    def _get_weights(self) -> dict[str, Tensor]:
        """Return the weights of the model that runs. They differ from the source's after a write to a submodule."""
        current, weights = self._model.state_dict(), self._source.model.state_dict()  # Keeps the modules' versions.
        weights.update({key: current[key].cpu() for key in weights.keys() & current.keys()})
        return weights

    def _get_source_module(self) -> nn.Module:
        module = snapshot_module(self._source.model)
        module.load_state_dict(self._get_weights())
        return module

    def _digest(self) -> str:
        return compute_fingerprint(self._source.model)

    def _load_weights_from(self, module: nn.Module) -> None:
        """Update the weights of the model that runs, which keeps its settings."""
        self._source, weights = self._source.replace_weights(module), module.state_dict()
        if isinstance(backbone := self._model.backbone, CompiledBackbone):
            backbone.set_definition(self._get_backbone_definition())
            weights.update(backbone.state_dict(prefix="backbone."))  # It may also hold the source's neck.
        self._model.load_state_dict(weights, strict=False)

    def _get_pickle_fields(self) -> dict[str, Any]:
        return {
            "kind": "hybrid_detector",
            "source": self._source.model,
            "transient": self._source.backbone.network.is_transient,
            "custom_parts": self._source.custom_modules,
            "model": self._model,
            **dump_backbone(self._get_backbone_definition(), self.options, include_graphs=False),
        }


def find_current_customizations(model: nn.Module, source: ImportedDetector) -> ImportedDetector:
    """Return `source` for `model`, its running copy, with the modules that have been customized in that since."""
    reasons = get_framework(source.model).find_custom_modules(model, source.backbone.features)
    return replace(source, model=model).add_custom_modules(reasons)


def _is_stage_applicable(stage: Stage, model: nn.Module, source: ImportedDetector) -> bool:
    stages = get_framework(source.model).list_stages(find_current_customizations(model, source))
    return stage in stages and stage.has_same_layers(model, source.model)


def _run_backbone_in_fp16(forward: Callable[[Tensor], Any], _: nn.Module, images: Tensor) -> Any:
    output = run_in_fp16(forward, images)
    if isinstance(output, Tensor):
        return output.float()
    levels = {name: level.float() for name, level in as_levels(output).items()}
    return levels if isinstance(output, Mapping) else type(output)(levels.values())
