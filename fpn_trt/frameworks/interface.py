"""The interface between a detection framework and the rest of the package."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from fpn_trt.checkpoint.loading import load_and_describe_mismatch
from fpn_trt.errors import ModelError
from fpn_trt.frameworks.hybrid.stages import Stage
from fpn_trt.frontend.customization import format_customizations
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.graph.network import TracedNetwork
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.schema.options import Options, Quantization
from fpn_trt.schema.overrides import ModelSettings
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec, FeatureSpec
from fpn_trt.utils.aliases import Backend, Detections, Size
from fpn_trt.utils.filesystem import PathLike

log = logging.getLogger(__name__)
# Maps an RGB (channels, height, width) image, uint8 or floats in [0, 1], to a model input.
type InputConverter = Callable[[Tensor], Any]


class LoadedModel(NamedTuple):
    model: nn.Module
    assumed_settings: Mapping[str, Any] | None = None  # The defaults that stand in for what a checkpoint lacks.


class DetectionLimit(NamedTuple):
    value: int
    counts_candidates: bool  # Whether it limits anchors or proposals, as opposed to final detections.
    assign: Callable[[int], None]


@runtime_checkable
class HasModuleLimits(Protocol):
    """A `Detector` whose limits are attributes of PyTorch heads, as opposed to fields of a spec."""

    def list_limits(self) -> list[DetectionLimit]: ...

    def copy_heads(self) -> Self:
        """Return a copy that has its own heads and limits, and shares the backbone."""


class Framework(ABC):
    """An adapter for one library's detectors. Its module defines an instance as `FRAMEWORK`.

    The module of an optional library must be importable without that library, so that `is_model_name` can run.
    Methods that are not abstract have defaults for a framework that lacks the feature.
    """

    name: ClassVar[str]
    model_name_description: ClassVar[str]  # The names that `load_model` accepts, for error messages.
    has_detector_signature: ClassVar[bool] = False  # Whether its models are called like a `Detector`.

    # Recognition

    @abstractmethod
    def is_detector(self, model: nn.Module) -> bool: ...

    def is_backbone(self, module: nn.Module) -> bool:
        return False

    def is_predictor(self, value: object) -> bool:
        """Return whether `value` is the framework's wrapper that preprocesses an image and calls a model."""
        return False

    def is_config(self, name: object) -> bool:
        """Return whether the model `name` is the path of one of the framework's config files."""
        return False

    def is_model_name(self, name: object) -> bool:
        return self.is_config(name)

    def check_wrapper(self, module: nn.Module) -> None:  # noqa: B027 (optional)
        """Raise a `ModelError` if `module` is one of the framework's wrappers that cannot hold a compiled detector."""

    # Loading and configuration

    @abstractmethod
    def load_model(
        self, name: PathLike, weights: PathLike | None, key: str | None, settings: ModelSettings
    ) -> LoadedModel:
        """Build the model `name` on the CPU, load the state dict `key` of `weights`, and apply `settings`."""

    def load_weights(self, model: nn.Module, state_dict: dict[str, Tensor], error_prefix: str) -> None:
        """Load `state_dict` strictly, or raise a `ModelError` that starts with `error_prefix`."""
        if mismatch := load_and_describe_mismatch(model, state_dict):
            raise ModelError(f"{error_prefix}: {mismatch}. Build the model as it was built for training.")

    @abstractmethod
    def apply_overrides(self, model: Any, settings: ModelSettings) -> None:
        """Set each of `settings` that is not None on `model`, or raise an `InputError` if one does not apply."""

    @abstractmethod
    def apply_spec(self, model: Any, spec: DetectorSpec, keep: Collection[str]) -> None:
        """Set the sizes and thresholds of `spec` on `model`, except for the `ModelSettings` fields in `keep`."""

    def get_architecture_settings(self, spec: DetectorSpec, settings: ModelSettings) -> dict[str, Any]:
        """Return the fields that `load_model` needs, and `settings` lacks, to build the architecture of `spec`."""
        return {}

    # Conversion

    def substitute_layers(self, snapshot: nn.Module) -> None:  # noqa: B027 (optional)
        """Make the library's layers in `snapshot` that need a GPU or cannot be traced use equivalent operators."""

    def get_backbone(self, model: Any) -> nn.Module:
        """Return the module of the detector `model` that maps a normalized batch to the feature levels."""
        return model.backbone

    @abstractmethod
    def get_preprocessing(self, model: nn.Module, backbone: nn.Module) -> Preprocessing:
        """Return the preprocessing of `model`, or the framework's default if `model` is a bare backbone.

        `backbone` is a snapshot of the model's backbone.
        """

    def require_supported(self, model: Any, caller: str) -> None:  # noqa: B027 (optional)
        """Raise a `ModelError` that names `caller` if the architecture of `model` cannot be converted."""

    @abstractmethod
    def find_custom_modules(self, model: Any, features: FeatureSpec) -> dict[str, str]:
        """Return the reason, by path, for each module outside the backbone that only its own code can run."""

    @abstractmethod
    def convert_detector(
        self, model: Any, backbone: BackboneDefinition, class_names: Sequence[str] | None = None
    ) -> DetectorDefinition:
        """Return the definition of `model`, a snapshot without custom modules whose backbone is `backbone`."""

    @abstractmethod
    def build_level_network(self, model: Any, features: FeatureSpec) -> TracedNetwork:
        """Return the network that maps the feature levels to the predictions for their anchors."""

    @abstractmethod
    def get_stage_path(self, model: Any, network_name: str) -> str:
        """Return the path of the child of `model` that holds the head network `network_name`."""

    def list_stages(self, source: ImportedDetector) -> list[Stage]:
        """Return the builtin methods that are compiled on a GPU although `source` has custom modules."""
        return []

    def find_parity_error(self, model: Any, definition: DetectorDefinition) -> str | None:
        """Return how the results of the snapshot `model` differ from those of its `definition`, if they do."""
        return None

    def find_stage_errors(self, source: ImportedDetector) -> dict[str, str]:
        """Return the reason, by module path, for each of `list_stages(source)` whose results are not the model's."""
        return {}

    def get_export_warnings(self, model: Any) -> list[str]:
        """Return a message for each thing that an export of `model` assumes or omits."""
        return []

    def set_feature_strides(self, model: nn.Module, features: FeatureSpec, *, overwrite: bool) -> None:  # noqa: B027
        """Set the strides of `features` on the heads of `model` that would otherwise infer them from a batch."""

    # Compiled modules

    def get_backbone_class(self) -> type[CompiledBackbone]:
        """Return the class that has the interface of the framework's backbones."""
        return CompiledBackbone

    def get_detector_class(self) -> type[CompiledDetector]:
        """Return the class that has the interface of the framework's detectors."""
        return CompiledDetector

    def accelerate_custom_model(
        self,
        source: ImportedDetector,
        calibrate: Callable[[], Quantization | None] | None,
        options: Options,
        backend: Backend,
        device: torch.device,
    ) -> Detector:
        """Return the result of `accelerate` for a `source` with custom modules. `calibrate` is None except for INT8."""
        if calibrate and "backbone" in source.eager_stages:
            raise ModelError(
                f"INT8 needs a compiled backbone, but {format_customizations(source.custom_backbone_modules)}; "
                "change that, or use precision='fp16'."
            )
        detector = self.build_hybrid_detector(source, calibrate() if calibrate else None, options, backend, device)
        log.warning(
            "These keep running as your PyTorch modules, without a CUDA graph: %s.",
            format_customizations(source.custom_modules),
        )
        detector.get_runtime()
        return detector

    def build_hybrid_detector(
        self,
        source: ImportedDetector,
        quantization: Quantization | None,
        options: Options,
        backend: Backend,
        device: torch.device,
        model: nn.Module | None = None,
    ) -> Detector:
        """Return an unopened `HybridDetector` that runs the custom modules of `source`. `model` comes from a pickle."""
        raise ModelError(
            f"this {self.name} model cannot be compiled whole, since {format_customizations(source.custom_modules)}; "
            "use `compile_backbone`."
        )

    # Predictors. Only a framework whose `is_predictor` can be true implements these.

    def unwrap_predictor(self, predictor: Any) -> nn.Module:
        """Return a shallow copy of the model of `predictor`, with its image sizes and class names."""
        raise NotImplementedError

    def wrap_predictor(self, predictor: Any, accelerate: Callable[[], nn.Module]) -> Any:
        """Validate `predictor`, and return a replacement whose model is `accelerate()`."""
        raise NotImplementedError

    def get_predictor_class(self) -> type:
        """Return the class of the result of `wrap_predictor`."""
        raise NotImplementedError

    # The PyTorch model as a reference

    @abstractmethod
    def prepare_reference(
        self, model: Any, input_size: Size | None, preprocessing: Preprocessing | None, features: FeatureSpec | None
    ) -> InputConverter:
        """Configure the snapshot `model` in place, and return its input converter. See `ReferenceModel`.

        The converter runs the framework's own preprocessing code. Of `preprocessing`, it may use only the sizes.
        """

    def run_reference(self, model: Any, model_inputs: list[Any]) -> list[Any]:
        """Return the output of `model` for each of `model_inputs`, which come from its input converter."""
        return model(model_inputs)

    @abstractmethod
    def make_backbone_input(self, model: Any, model_input: Any) -> Tensor:
        """Return the normalized (1, channels, height, width) batch that `model` makes of one `model_input`."""

    @abstractmethod
    def convert_output(self, output: Any) -> Detections:
        """Return a model's `output` for one image in the format of a `Detector`."""

    def get_score_threshold(self, model: Any) -> float:
        """Return the score threshold of `model`. Only a framework with `has_detector_signature` implements this."""
        raise NotImplementedError

    @abstractmethod
    def disable_score_threshold(self, model: Any) -> None: ...
