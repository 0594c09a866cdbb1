"""A `Detector` that runs a standalone file, so that `verify`, `evaluate` and `benchmark` accept one."""

import hashlib
import itertools
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.errors import InputError, ModelError
from fpn_trt.executors.interface import Execution
from fpn_trt.executors.tensorrt.standalone_engine import StandaloneEngine
from fpn_trt.modules.detector import SpecDetector
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.platform import Platform, as_device, resolve_platform
from fpn_trt.runtime.results import PixelValidator
from fpn_trt.runtime.streaming.job import StreamConfig
from fpn_trt.runtime.transfer import compute_pixel_flags
from fpn_trt.schema.output_paths import is_engine
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.standalone import client, reader
from fpn_trt.standalone.validation import BatchFunction, make_ort_runner
from fpn_trt.utils.aliases import Backend, Detections, LevelMaps
from fpn_trt.utils.filesystem import PathLike


def resolve_device(path: Path, device: str | torch.device | None, backend: Backend) -> torch.device:
    """Return the device for the file at `path`: a GPU for an engine, and the CPU (ONNX Runtime) for an ONNX file."""
    needs_gpu = is_engine(path)
    if backend not in (("auto", "tensorrt") if needs_gpu else ("auto",)):
        raise InputError(f"backend={backend!r} is invalid for {path}, whose format selects it; leave the backend out.")
    resolved = as_device(device or (None if needs_gpu else "cpu"))
    if needs_gpu and resolved.type != "cuda":
        raise InputError(f"{path} is an engine, which needs a GPU, but device='{resolved}'; use the .onnx file.")
    if not needs_gpu and resolved.type != "cpu":
        raise InputError(f"{path} runs on the CPU, but device='{resolved}'; for a GPU, build an .engine file.")
    return resolved


class StandaloneDetector(SpecDetector):
    """Letterboxes each image to the file's input size, and scales the detections back.

    An engine is executable code, so `path` must be trusted.
    """

    _supports_extras = False

    def __init__(self, path: PathLike, device: str | torch.device | None = None, backend: Backend = "auto") -> None:
        data = reader.read_bytes(path := Path(path))
        metadata = reader.read_metadata(path, data)
        device, backend = resolve_device(path, device, backend), "tensorrt" if is_engine(path) else "auto"
        super().__init__(metadata.options, backend, resolve_platform(device, backend, metadata.options).device)
        self.metadata, self._path, self._data, self._pixel_validator = metadata, path, data, PixelValidator()
        self.get_runtime()

    @property
    def spec(self) -> DetectorSpec:
        return self.metadata.spec

    @spec.setter
    def spec(self, spec: DetectorSpec) -> None:
        if spec.replace_field("class_names", None) != self.spec.replace_field("class_names", None):
            raise InputError(
                f"{self._path} has its sizes and thresholds built in; change them on the model, and export it again."
            )
        self.metadata = self.metadata.model_copy(update={"spec": spec})

    def _open(self, platform: Platform) -> BatchFunction:
        resolve_device(self._path, platform.device, "auto")
        if not is_engine(self._path):
            return make_ort_runner(reader.read_graph(self._path, self._data, self.metadata))
        engine = StandaloneEngine(self._data, platform.device)
        reader.require_interface(self._path, self.metadata, engine.inputs, engine.outputs)
        # Another tool may have built the engine with a different batch range than the metadata's.
        max_batch = max(profile_max for _, profile_max in engine.batch_ranges)
        self.options = self.options.model_copy(update={"max_batch": max_batch})
        return engine

    def get_executions(self) -> list[Execution]:
        precision = self.metadata.precision
        return [Execution("tensorrt", precision) if is_engine(self._path) else Execution.from_onnx_runtime(precision)]

    def letterbox_image(self, image: Tensor) -> Tensor:
        """Return the (channels, height, width) `image` at the file's input size, which a call does not resize again."""
        return client.letterbox_image(self.metadata, image)

    def _detect(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        for index, image in enumerate(images):
            self._pixel_validator.check_flags(index, compute_pixel_flags(image, self.preprocessing))
        detections = []
        for batch in itertools.batched(images, self.max_batch):
            inputs = [self.letterbox_image(image.flip(0) if request.bgr else image) for image in batch]
            outputs = self.get_runtime()(torch.stack(inputs))
            for index, image in enumerate(batch):
                original_size = image.shape[1], image.shape[2]
                detections.append(client.decode_outputs(self.metadata, outputs, index, original_size))
        return detections

    def _make_stream_config(self, request: InferenceRequest) -> StreamConfig:
        channels, detect = self.preprocessing.channels, partial(self._detect, request=request)
        return StreamConfig(self.device, channels, self.max_batch, lambda _: self.metadata.size, None, call=detect)

    def make_fp32_reference(self) -> Any:
        raise InputError(
            f"{self._path} holds one precision, so it cannot be its own reference; pass --model, with the PyTorch "
            "model or the .fpn bundle that it was exported from."
        )

    def compute_level_maps(self, image: Tensor) -> LevelMaps:
        raise ModelError(f"{self._path} outputs only detections; for feature maps, load its .fpn bundle.")

    def _load_weights_from(self, module: nn.Module) -> None:
        raise ModelError(f"{self._path} has its weights built in; export the model with the new weights.")

    def _get_pickle_fields(self) -> dict[str, Any]:
        raise ModelError(f"a detector that runs {self._path} cannot be pickled; pass its path instead.")

    def get_fingerprint(self) -> str:
        return repr((self._digest(), self.class_names))

    def _get_source_module(self) -> None:
        return None

    def _digest(self) -> str:
        return hashlib.sha256(self._data).hexdigest()
