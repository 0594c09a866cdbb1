"""Adapt a PyTorch model to the interface that `evaluate` needs."""

import torch
from torch import Tensor, nn

from fpn_trt.data.photos import as_float
from fpn_trt.executors.runner import check_not_forked
from fpn_trt.frameworks import import_model
from fpn_trt.frameworks.reference import ReferenceModel
from fpn_trt.frameworks.registry import get_framework
from fpn_trt.measure.reference import build_reference
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.runtime.streaming.job import StreamConfig
from fpn_trt.runtime.streaming.scheduler import InferenceStream
from fpn_trt.schema.options import Options
from fpn_trt.utils.aliases import Detections


class EagerDetector:
    """An `Evaluable` that runs a copy of the model's own code in FP32, one image at a time, on the model's device."""

    def __init__(self, model: nn.Module) -> None:
        model = import_model.find_model(model)
        self.device = import_model.get_device_and_dtype(model)[0]
        self._model = build_reference(model, self.device)
        self.described = detector = _create_uncompiled_detector(model)
        self.preprocessing = detector.preprocessing
        self.has_masks, self.has_keypoints = detector.has_masks, detector.has_keypoints

    def open_stream(self) -> InferenceStream:
        check_not_forked(self.device)
        config = StreamConfig(self.device, self.preprocessing.channels, 1, lambda size: size, None, call=self._run)
        return InferenceStream(config._replace(max_in_flight=1) if self.has_masks else config, to_host=True)

    @torch.no_grad()
    def _run(self, images: list[Tensor]) -> list[Detections]:
        return self._model(images if isinstance(self._model, ReferenceModel) else [*map(as_float, images)])


def _create_uncompiled_detector(model: nn.Module) -> Detector:
    """Return a `Detector` with the classes and settings of `model`. It never runs, so nothing is traced."""
    options = Options(precision="fp32", max_batch=1)
    source, cpu = import_model.import_detector(model, "evaluate"), torch.device("cpu")
    if source.definition:
        return CompiledDetector(source.definition, options, "auto", cpu)
    return get_framework(model).build_hybrid_detector(source, None, options, "auto", cpu)
