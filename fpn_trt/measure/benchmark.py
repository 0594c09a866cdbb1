"""`benchmark`: measure a compiled model's speed and memory on this machine, and PyTorch's for comparison."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fpn_trt.data.photos import ImageSource, as_float, each_image
from fpn_trt.data.synthetic import generate_scene
from fpn_trt.errors import InputError
from fpn_trt.measure.backbone_reference import copy_backbone, find_detector_preprocessing
from fpn_trt.measure.reference import build_reference
from fpn_trt.measure.targets import RunnableTarget, open_any_target, read_spec, resolve_target_device
from fpn_trt.measure.timing import GpuMemoryMeter, describe_environment, time_calls
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.input_validation import prepare_images
from fpn_trt.runtime.info import RuntimeInfo
from fpn_trt.runtime.transfer import make_normalized_batch
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.standalone.backbone_file import read_backbone_file
from fpn_trt.standalone.detector import StandaloneDetector
from fpn_trt.utils.aliases import Backend
from fpn_trt.utils.filesystem import PathLike
from fpn_trt.utils.text import format_count

MAX_IMAGES = 32
SYNTHETIC_IMAGE_SIZE = 600, 1000


@dataclass(frozen=True)
class Speed:
    median_ms: float
    p99_ms: float
    images_per_second: float
    gpu_megabytes: float | None  # For a module that was already loaded, only the memory that its calls added.


@dataclass(frozen=True)
class Benchmark:
    environment: dict[str, str]
    batch: int
    images: str
    speeds: dict[str, Speed]
    runtime: RuntimeInfo


class _LazyTarget(NamedTuple):
    """A target that is opened while its memory is measured, and what its inputs need before that."""

    open: Callable[[], RunnableTarget]
    device: torch.device
    preprocessing: Preprocessing
    is_backbone: bool


def wrap_in_autocast(model: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return torch.autocast("cuda", torch.float16)(model)


def benchmark(
    detector: nn.Module | PathLike,
    images: ImageSource | None = None,
    *,
    model: nn.Module | None = None,
    batch: int = 1,
    seconds: float = 2.0,
    device: str | torch.device | None = None,
    backend: Backend = "auto",
) -> Benchmark:
    """Measure the wall time from tensors on the device to results, on the first 32 `images` or on a synthetic one.

    `detector` is anything that `verify` takes, and `device` and `backend` apply to a path. A standalone detector is
    also timed without letterboxing and decoding. A backbone is timed on normalized batches, as is that of `model`.
    """
    if batch < 1:
        raise InputError(f"batch is {batch}; expected at least 1.")
    target = _prepare_target(detector, model, device, backend)
    device, preprocessing = target.device, target.preprocessing
    tensors = _load_images(images, preprocessing.channels, device)
    repeated = itertools.cycle(tensors)
    batches: list[Any] = [list(itertools.islice(repeated, batch)) for _ in range(max(1, len(tensors) // batch))]
    if target.is_backbone:
        batches = [_normalize_batch(batch_images, preprocessing) for batch_images in batches]

    def measure_speed(create_model: Callable[[], Callable[[Any], Any]], inputs: Sequence[Any] = batches) -> Speed:
        meter = GpuMemoryMeter(device) if device.type == "cuda" else None
        call = create_model()
        timing = time_calls(call, inputs, device, seconds)
        megabytes = meter.get_peak_megabytes() if meter else None
        return Speed(timing.median_ms, timing.p99_ms, 1e3 * batch / timing.mean_ms, megabytes)

    def create_reference() -> Callable[[Any], Any]:
        assert model is not None
        return copy_backbone(model).to(device) if target.is_backbone else build_reference(model, device, preprocessing)

    speeds = {"fpn-trt": measure_speed(target.open)}
    if isinstance(opened := target.open(), StandaloneDetector):
        letterboxed = [
            torch.stack(list(map(opened.letterbox_image, batch_images))).split(opened.max_batch)
            for batch_images in batches[:4]
        ]
        run_file = opened.get_runtime()
        file_speed = measure_speed(lambda: lambda chunks: list(map(run_file, chunks)), letterboxed)
        speeds["the file alone"] = replace(file_speed, gpu_megabytes=None)
    if model is not None:
        speeds["PyTorch FP32"] = measure_speed(create_reference)
        if device.type == "cuda":
            speeds["PyTorch FP16"] = measure_speed(lambda: wrap_in_autocast(create_reference()))
    description = (
        "a synthetic {}x{} image".format(*SYNTHETIC_IMAGE_SIZE)
        if images is None
        else format_count(len(tensors), "image")
    )
    return Benchmark(describe_environment(device), batch, description, speeds, opened.get_runtime_info())


def _prepare_target(
    detector: object, model: nn.Module | None, device: str | torch.device | None, backend: Backend
) -> _LazyTarget:
    if not isinstance(detector, str | os.PathLike):
        if device is not None:
            raise InputError(f"device={device!r} applies only to a path; move the module with `.to()` instead.")
        module: Any = open_any_target(detector, backend=backend)
        if not isinstance(module, CompiledBackbone):
            return _LazyTarget(lambda: module, module.device, module.preprocessing, is_backbone=False)
        return _LazyTarget(lambda: module, module.device, module.definition.preprocessing, is_backbone=True)
    device, file = resolve_target_device(detector, device, backend), read_backbone_file(detector)
    if file is None:
        preprocessing = read_spec(detector).preprocessing
    else:
        preprocessing = (model is not None and find_detector_preprocessing(model)) or file.guess_preprocessing()
    open_file = cache(partial(open_any_target, file or detector, device, backend))
    return _LazyTarget(open_file, device, preprocessing, is_backbone=file is not None)


def _load_images(images: ImageSource | None, channels: int, device: torch.device) -> list[Tensor]:
    """Return up to `MAX_IMAGES` (channels, height, width) float images on `device`."""
    if images is None:
        return [generate_scene(0, *SYNTHETIC_IMAGE_SIZE)[0].repeat(channels, 1, 1)[:channels].to(device)]
    if not (tensors := prepare_images(itertools.islice(each_image(images), MAX_IMAGES), channels, device)):
        raise InputError("images is empty; expected a directory of images or a non-empty iterable.")
    return list(map(as_float, tensors))


def _normalize_batch(images: list[Tensor], preprocessing: Preprocessing) -> Tensor:
    """Return the backbone's (N, C, H, W) input for `images`, which are padded to a common size."""
    normalized = [make_normalized_batch(image, preprocessing) for image in images]
    height, width = (max(image.shape[dim] for image in normalized) for dim in (2, 3))
    return torch.cat([pad(image, (0, width - image.shape[3], 0, height - image.shape[2])) for image in normalized])
