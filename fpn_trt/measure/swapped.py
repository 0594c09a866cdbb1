"""Run a PyTorch detector with a compiled backbone, and observe or replace the feature maps that its heads receive."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.data.photos import as_float
from fpn_trt.executors.interface import Execution
from fpn_trt.frameworks.import_model import get_backbone
from fpn_trt.frameworks.reference import ReferenceModel
from fpn_trt.frameworks.registry import get_framework
from fpn_trt.frontend.networks import as_levels
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.runtime.info import RuntimeInfo
from fpn_trt.utils.aliases import Detections
from fpn_trt.utils.torch_internals import shallow_copy

type Levels = dict[str, Tensor]  # (N, C, H, W) feature maps by level name.
_SCORE_THRESH_NAMES = ("score_thresh", "test_score_thresh")


class SwappedModel:
    """A copy of a detector whose backbone is compiled, called like a torchvision detector whatever its framework.

    The copy has the heads, settings and dtype of the original, and shares its backbone's runtime.
    """

    def __init__(self, model: nn.Module, backbone: CompiledBackbone) -> None:
        """`backbone` is the backbone of `model`."""
        self.backbone, self.device, self.preprocessing = backbone, backbone.device, backbone.definition.preprocessing
        backbone.get_runtime()
        self.module = snapshot_module(model, {backbone: shallow_copy(backbone, {})})
        self.module.to(self.device, backbone.output_dtype)
        if not get_framework(model).has_detector_signature:
            features = backbone.definition.features
            self.module = ReferenceModel(self.module, preprocessing=self.preprocessing, features=features)

    def __call__(self, images: list[Tensor]) -> list[Detections]:
        """Return the detections for (channels, height, width) RGB `images`, uint8 or in [0, 1], on `self.device`."""
        if isinstance(self.module, ReferenceModel) and all(image.dtype == torch.uint8 for image in images):
            return self.module(images)  # A framework may resize uint8 differently from floats.
        return self.module([as_float(image).to(self.backbone.output_dtype) for image in images])

    def get_runtime_info(self) -> RuntimeInfo:
        return get_swapped_runtime_info(self.backbone)


def get_swapped_runtime_info(backbone: CompiledBackbone) -> RuntimeInfo:
    """Return the runtime info of `backbone` with PyTorch heads, which have the dtype of its feature maps."""
    heads = Execution("pytorch", "fp16" if backbone.output_dtype == torch.float16 else "fp32")
    return RuntimeInfo.from_executions(backbone.device, [*backbone.get_executions(), heads])


class BackboneProbe:
    """Intercepts the backbone calls of a detector. It modifies the backbone, so the detector must be a copy."""

    def __init__(self, detector: nn.Module | SwappedModel) -> None:
        self._detector, module = detector, detector.module if isinstance(detector, SwappedModel) else detector
        backbone = get_backbone(module.model if isinstance(module, ReferenceModel) else module)
        self._run_backbone, backbone.forward = backbone.forward, self._forward  # type: ignore[method-assign]
        self._replacement: Levels | None = None
        # A detection near the threshold may be missing from one side. Heads name the threshold in one of two ways.
        thresholds = [vars(part).get(name) for part in module.modules() for name in _SCORE_THRESH_NAMES]
        self.score_thresh: float = max((value for value in thresholds if isinstance(value, float)), default=0.0)

    def detect(self, image: Tensor) -> tuple[Tensor, Levels, Detections]:
        """Return the backbone's input batch, its feature maps and the detections, for one (C, H, W) `image`."""
        self._replacement = None
        detections = self._run_detector(image)
        return self._batch, self._levels, detections

    def detect_with_levels(self, image: Tensor, levels: Levels) -> Detections:
        """Return the detections for the `image` of the last `detect` call, if the backbone returned `levels`."""
        self._replacement = {name: levels[name].to(level, copy=True) for name, level in self._levels.items()}
        return self._run_detector(image)

    def _run_detector(self, image: Tensor) -> Detections:
        """Keep a uint8 `image` for each detector that accepts it, since the dtype may select the resize filter."""
        accepts_uint8 = isinstance(self._detector, SwappedModel | ReferenceModel)
        return self._detector([image if accepts_uint8 else as_float(image)])[0]

    def _forward(self, images: Tensor) -> Any:
        if self._replacement is None:  # Both the backbone and the heads may work in place.
            self._batch = images.clone()
            self._output = self._run_backbone(images)
            self._levels = {name: level.clone() for name, level in as_levels(self._output).items()}
            return self._output
        if isinstance(self._output, Mapping):
            return OrderedDict(self._replacement)
        feature_maps = list(self._replacement.values())
        return feature_maps[0] if isinstance(self._output, Tensor) else type(self._output)(feature_maps)
