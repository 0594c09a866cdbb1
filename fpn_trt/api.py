"""The public functions that compile, export and load a detector. Each validates its arguments, and then delegates."""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fpn_trt.bundle.archive import read_manifest
from fpn_trt.bundle.serialization import read_bundle, write_bundle
from fpn_trt.data.photos import ImageSource
from fpn_trt.errors import InputError, ModelError
from fpn_trt.executors.tensorrt import bindings, builder
from fpn_trt.frameworks import import_model
from fpn_trt.frameworks.registry import get_framework, get_framework_for_predictor
from fpn_trt.frontend.customization import format_customizations
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.metrics import MIN_AGREEMENT
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.modules.export import get_export_source
from fpn_trt.quantization.calibration import Calibration
from fpn_trt.runtime.executor_selection import initialize_triton
from fpn_trt.runtime.platform import as_device, resolve_platform, start_compiler_processes
from fpn_trt.schema.options import Options
from fpn_trt.schema.output_paths import (
    is_bundle,
    is_engine,
    is_standalone_file,
    parse_options,
    validate_build_path,
    validate_export_path,
)
from fpn_trt.schema.spec import check_class_name_count
from fpn_trt.standalone.backbone import lower_backbone, write_backbone_engine, write_backbone_onnx
from fpn_trt.standalone.metadata import ModelMetadata
from fpn_trt.standalone.writer import write_standalone
from fpn_trt.utils.aliases import Backend, Precision, Size
from fpn_trt.utils.filesystem import PathLike

log = logging.getLogger(__name__)
Shapes = Iterable[Size] | None


def compile_backbone(
    model: nn.Module,
    *,
    precision: Precision = "fp16",
    backend: Backend = "auto",
    calibration: ImageSource | None = None,
    min_agreement: float = MIN_AGREEMENT,
    shapes: Shapes = None,
    max_batch: int = 8,
) -> CompiledBackbone:
    """Return a replacement for the backbone of `model`, or for `model` itself if it is a bare backbone.

    The weights are copied, and the result runs on their device. The only change to `model` is that RoI poolers whose
    scales are still unset get them from the backbone's strides, as in a first call with an ordinary image.
    """
    model = import_model.find_uncompiled_model(model)
    options = parse_options(precision=precision, shapes=shapes, max_batch=max_batch)
    calibrator = Calibration.from_options(options, calibration, min_agreement)
    device, dtype = import_model.get_device_and_dtype(model)
    start_compiler_processes(platform := resolve_platform(device, backend, options))
    device = platform.device

    definition = _calibrate_backbone(import_model.import_backbone(model), model, calibrator, device)
    backbone_class = get_framework(import_model.get_backbone(model)).get_backbone_class()
    backbone = backbone_class(definition, options, backend, device, dtype)
    backbone.get_runtime()
    get_framework(model).set_feature_strides(model, definition.features, overwrite=False)
    return backbone


def accelerate(
    model: nn.Module,
    *,
    precision: Precision = "fp16",
    backend: Backend = "auto",
    calibration: ImageSource | None = None,
    min_agreement: float = MIN_AGREEMENT,
    shapes: Shapes = None,
    max_batch: int = 8,
) -> Detector:
    """Return a compiled detector that is called like `model`. The weights are copied, and `model` is not modified."""
    model = import_model.find_uncompiled_model(model)
    options = parse_options(precision=precision, shapes=shapes, max_batch=max_batch)
    calibrator = Calibration.from_options(options, calibration, min_agreement)
    start_compiler_processes(
        platform := resolve_platform(import_model.get_device_and_dtype(model)[0], backend, options)
    )
    device = platform.device

    framework = get_framework(model)
    source = import_model.import_checked_detector(model, "accelerate")
    source = import_model.trace_networks(source, on_gpu=device.type == "cuda")
    if source.definition is None:
        calibrate = partial(_calibrate_backbone, source.backbone, source.model, calibrator, device)
        get_quantization = (lambda: calibrate().quantization) if calibrator else None
        return framework.accelerate_custom_model(source, get_quantization, options, backend, device)
    definition = calibrator.calibrate_detector(source.definition, device) if calibrator else source.definition
    detector = framework.get_detector_class()(definition, options, backend, device, source)
    detector.get_runtime()  # Lowers the networks, opens their executors, and checks them.
    return detector


def accelerate_predictor(predictor: Any, **options: Any) -> Any:
    """Return a Detectron2 `DefaultPredictor` that also resizes on the GPU. `options` are those of `accelerate`."""
    if (framework := get_framework_for_predictor(predictor)) is None:
        raise ModelError(
            f"predictor is a {type(predictor).__name__}; expected Detectron2's DefaultPredictor. "
            "Pass a model to `accelerate`."
        )
    return framework.wrap_predictor(predictor, partial(accelerate, predictor, **options))


def export(
    model: nn.Module,
    path: PathLike,
    *,
    precision: Precision | None = None,
    calibration: ImageSource | None = None,
    min_agreement: float = MIN_AGREEMENT,
    shapes: Shapes = None,
    max_batch: int | None = None,
    class_names: Sequence[str] | None = None,
    heads: bool = False,
) -> Path:
    """Write a detector as a `.fpn` bundle, or its backbone as an `.onnx`. Needs neither a GPU nor TensorRT.

    With `heads`, an `.onnx` holds the whole detector, as a bundle always does, and so may an `.engine` for this GPU.
    `model` may be Detectron2's `DefaultPredictor`, which has the image sizes and class names that its model lacks.
    It may also be a `Detector`, whose current settings are written. Options that are left out are then the detector's
    own, and an INT8 detector needs no `calibration`. Otherwise `precision` defaults to "fp16", and `max_batch` to 8.
    """
    definition, options = get_export_source(model) if isinstance(model, Detector) else (None, Options())
    if definition is None:
        model = import_model.find_uncompiled_model(model)
    options = _override_options(options, precision=precision, shapes=shapes, max_batch=max_batch)
    path = validate_export_path(path, options, heads=heads)
    scales = definition.quantization if definition and options.precision == "int8" and calibration is None else None
    calibrator = None if scales else Calibration.from_options(options, calibration, min_agreement)
    device = model.device if isinstance(model, Detector) else import_model.get_device_and_dtype(model)[0]
    target = resolve_build_target(device if device.type == "cuda" else None, None, options) if is_engine(path) else None
    is_backbone_only, snapshot = not (is_bundle(path) or heads), None

    if definition is not None:
        definition = replace(_replace_class_names(definition, class_names), quantization=scales)
    elif is_backbone_only:
        backbone = _calibrate_backbone(import_model.import_backbone(model), model, calibrator, device)
        write_backbone_onnx(path, backbone, options)
        return path
    else:
        definition, snapshot = _import_for_export(model, path, class_names)
    # Before calibration, which is slow, since it rejects a spec that a standalone file cannot hold.
    metadata = ModelMetadata.from_spec(definition.spec, options) if heads and not is_bundle(path) else None
    if calibrator:
        definition = calibrator.calibrate_detector(definition, device)
    if is_backbone_only:
        write_backbone_onnx(path, definition.backbone, options)
        return path
    if options.precision == "fp16":
        lower_backbone(definition.backbone, use_fp16=True)  # Fails now, and not on the GPU, if FP16 is inaccurate.
    if metadata:
        write_standalone(path, definition, metadata, target, snapshot)
    else:
        write_bundle(path, definition, options)
    return path


def load(
    path: PathLike,
    *,
    device: str | torch.device | None = None,
    precision: Precision | None = None,
    backend: Backend = "auto",
    shapes: Shapes = None,
    max_batch: int | None = None,
) -> Detector:
    """Return the detector in a bundle, on CUDA when there is a GPU. Options that are left out are the bundle's own."""
    options = read_bundle_options(path, precision=precision, shapes=shapes, max_batch=max_batch)
    platform = resolve_platform(as_device(device), backend, options)
    with ThreadPoolExecutor(1) as thread_pool:
        thread_pool.submit(initialize_triton, platform)  # `get_runtime` hits any error again, and reports it.
        detector = CompiledDetector(read_bundle(path)[0], options, backend, platform.device)
        detector.get_runtime()  # It starts by lowering the networks, which needs no GPU.
    return detector


def build(
    path: PathLike,
    output: PathLike,
    *,
    device: str | torch.device | None = None,
    architecture: str | None = None,
    shapes: Shapes = None,
    max_batch: int | None = None,
    heads: bool = False,
) -> Path:
    """Write a bundle's backbone as an `.engine`: an FP32 NCHW batch in, and FP32 levels out, by name.

    With `heads`, write the whole detector, as an `.engine` or an `.onnx`. With `architecture`, such as "SM89", TensorRT
    for RTX builds without a GPU.
    """
    options = read_bundle_options(path, shapes=shapes, max_batch=max_batch)
    output = validate_build_path(output, options, heads=heads, targeted=bool(architecture or device))
    target = resolve_build_target(device, architecture, options) if is_engine(output) else None
    definition = read_bundle(path)[0]
    if heads or target is None:
        write_standalone(output, definition, ModelMetadata.from_spec(definition.spec, options), target)
    else:
        write_backbone_engine(output, definition.backbone, options, target)
    return output


def resolve_detector(detector: Detector | PathLike) -> Detector:
    """Return `detector`, or load it if it is the path of a bundle."""
    if isinstance(detector, Detector):
        return detector
    if isinstance(detector, nn.Module):
        raise InputError(
            f"got a {type(detector).__name__}; expected a bundle's path, or what `accelerate` or `load` returns."
        )
    return load(detector)


def resolve_build_target(
    device: str | torch.device | None, architecture: str | None, options: Options
) -> torch.device | str:
    """Return the GPU or the architecture to build an engine for, or raise if the installed TensorRT cannot."""
    if architecture:
        builder.require_architecture(architecture)
        if options.precision == "int8":
            bindings.require_int8()
        return architecture
    if as_device(device).type != "cuda" or not torch.cuda.is_available():
        raise InputError(
            "there is no GPU to build for; with tensorrt-rtx, name an architecture such as SM89 to `build`."
        )
    return resolve_platform(as_device(device), "tensorrt", options).device


def _override_options(options: Options, **overrides: Any) -> Options:
    """Return `options` with the `overrides` that are not None."""
    return parse_options(**dict(options) | {key: value for key, value in overrides.items() if value is not None})


def read_bundle_options(path: PathLike, **overrides: Any) -> Options:
    """Return the bundle's options with `overrides`, without reading its networks."""
    if is_standalone_file(path):
        raise InputError(
            f"{path} is for your own runtime, and for `verify`, `eval` and `bench`; expected a .fpn bundle here."
        )
    manifest = read_manifest(path)
    options = _override_options(manifest.options, **overrides)
    if options.precision == "int8" and manifest.quantization is None:
        raise InputError(f"{path} holds no INT8 scales; export it again with precision='int8' and calibration images.")
    return options


def _calibrate_backbone(
    backbone: BackboneDefinition, model: nn.Module, calibrator: Calibration | None, device: torch.device
) -> BackboneDefinition:
    """Return `backbone` with INT8 scales that are checked under the heads of `model`, if there is a `calibrator`."""
    if calibrator is None:
        return backbone
    return calibrator.calibrate_backbone(backbone, import_model.get_calibration_heads(model, backbone.features), device)


def _replace_class_names(definition: DetectorDefinition, class_names: Sequence[str] | None) -> DetectorDefinition:
    if class_names is None:
        return definition
    check_class_name_count(class_names, definition.spec.num_classes, contiguous=definition.spec.contiguous_labels)
    return replace(definition, spec=definition.spec.replace_field("class_names", class_names))


def _import_for_export(
    model: nn.Module, path: Path, class_names: Sequence[str] | None
) -> tuple[DetectorDefinition, nn.Module]:
    """Return the definition and the snapshot of `model`, or raise a `ModelError` if it has custom modules."""
    file_format = "a .fpn bundle" if is_bundle(path) else "a standalone detector"
    source = import_model.import_checked_detector(model, file_format, class_names)
    if source.definition is None:
        alternative = "" if "backbone" in source.eager_stages else ", or export the backbone alone to an .onnx file"
        raise ModelError(
            f"{file_format} holds no code, but {format_customizations(source.custom_modules)}. "
            f"Use `accelerate`, which keeps custom modules{alternative}."
        )
    for warning in get_framework(model).get_export_warnings(model):
        log.warning("%s", warning)
    return source.definition, source.model
