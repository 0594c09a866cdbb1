"""The detectors that a `DetectorSpec` describes."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.bundle.serialization import dump_detector
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.detector_base import Detector
from fpn_trt.modules.input_validation import prepare_images
from fpn_trt.modules.settings_proxy import ONE_STAGE_SETTINGS, SETTING_PATHS, THRESHOLD_PATHS, SettingsProxy
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.results import PendingBatch
from fpn_trt.runtime.static_shapes import open_detector
from fpn_trt.runtime.streaming.job import StreamConfig
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import Backend, Detections, LevelMaps


def _make_spec_property(getter: Callable[[DetectorSpec], Any]) -> Any:
    return property(lambda self: getter(self.spec))


class SpecDetector(Detector):
    """A detector that a `DetectorSpec` describes. `transform`, `rpn` and `roi_heads` are proxies for its settings."""

    spec: DetectorSpec
    preprocessing = _make_spec_property(lambda spec: spec.preprocessing)
    num_classes = _make_spec_property(lambda spec: spec.num_classes)
    has_background_label = _make_spec_property(lambda spec: spec.boxes is not None and spec.boxes.background == "first")
    contiguous_labels = _make_spec_property(lambda spec: spec.contiguous_labels)
    has_masks = _make_spec_property(lambda spec: spec.masks is not None)
    has_keypoints = _make_spec_property(lambda spec: spec.keypoints is not None)

    @property  # type: ignore[override]
    def class_names(self) -> Sequence[str] | None:
        return self.spec.class_names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self.spec = self.spec.replace_field("class_names", names)

    def _get_threshold(self, name: str) -> float:
        return getattr(SettingsProxy(self, THRESHOLD_PATHS), name)

    def _set_threshold(self, name: str, value: Any) -> None:
        setattr(SettingsProxy(self, THRESHOLD_PATHS), name, value)

    def __getattr__(self, name: str) -> Any:
        if name in SETTING_PATHS and (name == "transform" or self.spec.boxes):
            return SettingsProxy(self, SETTING_PATHS[name])
        if name in ONE_STAGE_SETTINGS and not self.spec.boxes:
            return getattr(SettingsProxy(self, ONE_STAGE_SETTINGS), name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ONE_STAGE_SETTINGS and not self.spec.boxes:
            setattr(SettingsProxy(self, ONE_STAGE_SETTINGS), name, value)
        else:
            super().__setattr__(name, value)


class CompiledDetector(SpecDetector):
    """A detector in which every network is compiled. `source` is None if it was loaded from a bundle."""

    _supports_extras = _make_spec_property(lambda spec: spec.boxes is not None)
    _RESTORED_ATTRIBUTES = Detector._RESTORED_ATTRIBUTES | {"spec", "_definition", "_source", "_backbone"}

    def __init__(
        self,
        definition: DetectorDefinition,
        options: Options,
        backend: Backend,
        device: torch.device,
        source: ImportedDetector | None = None,
    ) -> None:
        super().__init__(options, backend, device)
        self.spec, self._definition, self._source = definition.spec, definition, source

    def _open(self, platform: Platform) -> Any:
        return open_detector(self._definition, self.options, platform)

    def _detect(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        return self._submit(images, request).result()

    def _submit(self, images: list[Tensor], request: InferenceRequest) -> PendingBatch:
        return self.get_runtime().submit(self.spec, images, request)

    def _make_stream_config(self, request: InferenceRequest) -> StreamConfig:
        paste = partial(self.get_runtime().paste, self.spec) if self.has_masks else None
        config = StreamConfig(self.device, self.preprocessing.channels, self.max_batch, self._get_padded_size, paste)
        if self.device.type == "cuda":
            return config._replace(enqueue=partial(self._submit, request=request))
        # A second thread uses the cores that the heads leave idle.
        return config._replace(call=partial(self._detect, request=request), thread_count=2)

    def __getattr__(self, name: str) -> Any:
        if name != "backbone":
            return super().__getattr__(name)
        if vars(self).get("_backbone") is None:  # Not a child, since its weights are already in this module's state.
            vars(self)["_backbone"] = CompiledBackbone(
                self._definition.backbone, self.options, self.backend, self.device, torch.float32
            )
        backbone = vars(self)["_backbone"]
        backbone.belongs_to_detector = True
        return backbone.to(self.device)

    def get_definition(self) -> DetectorDefinition:
        """Return the definition with the current settings. Later assignments do not change it."""
        return replace(self._definition, spec=self.spec)

    def get_export_warnings(self) -> list[str]:
        """Return a message for each output that `get_definition` omits."""
        return []

    def get_fingerprint(self) -> str:
        return repr((self._digest(), self.spec, self._definition.quantization, self.options.precision))

    def compute_level_maps(self, image: Tensor) -> LevelMaps:
        (image,) = prepare_images([image], self.preprocessing.channels, self.device)
        return self.get_runtime().compute_level_maps(self.spec, image)

    def make_fp32_reference(self) -> "CompiledDetector":
        options = self.options.model_copy(update={"precision": "fp32"})
        return CompiledDetector(self.get_definition(), options, "auto", torch.device("cpu"))

    def _get_source_module(self) -> nn.Module | None:
        return self._source.model if self._source else None

    def _digest(self) -> str:
        return hashlib.sha256(
            repr([network.fingerprint for network in self._definition.networks.values()]).encode()
        ).hexdigest()

    def _load_weights_from(self, module: nn.Module) -> None:
        assert self._source is not None
        self._source = self._source.replace_weights(module)
        assert self._source.definition is not None
        self._definition, vars(self)["_backbone"] = self._source.definition, None

    def _get_pickle_fields(self) -> dict[str, Any]:
        source, definition = self._get_source_module(), self.get_definition()
        return {
            "kind": "detector",
            "source": source,
            "transient": definition.networks["backbone"].is_transient,
            "exported_spec": self._definition.spec.model_dump_json(),
            **dump_detector(definition, self.options, include_graphs=source is None),
        }

    def extra_repr(self) -> str:
        return f"{self.spec.architecture}, {super().extra_repr()}"
