"""The `demo`, `verify` and `bench` commands."""

import math
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import fpn_trt
from fpn_trt.cli.common import (
    BackendOption,
    DeviceOption,
    ExportedFileArgument,
    ImagesArgument,
    JsonOption,
    load_reference_from_options,
    print_json,
    print_table,
)
from fpn_trt.cli.option_groups import ReferenceOptions, SettingOptions, expand_option_groups
from fpn_trt.cli.path_checks import check_images_path
from fpn_trt.errors import InputError
from fpn_trt.schema.output_paths import is_bundle, is_standalone_file, parse_options, require_writable_path
from fpn_trt.utils.filesystem import open_atomic, require_file
from fpn_trt.utils.text import format_count

if TYPE_CHECKING:
    from fpn_trt.measure.benchmark import Benchmark
    from fpn_trt.measure.verify import Verification
    from fpn_trt.runtime.info import RuntimeInfo


def demo(
    image_path: Annotated[
        Path | None,
        Argument(metavar="IMAGE", callback=check_images_path, help="Run torchvision's COCO weights on this image."),
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The PNG file to write.")] = Path("demo.png"),
    device: DeviceOption = None,
    backend: BackendOption = "auto",
) -> None:
    """Export a detector and compare it with the PyTorch model."""
    require_writable_path(output)
    if image_path:
        require_file(image_path, "the image")

    import torch

    from fpn_trt.data import drawing, photos
    from fpn_trt.measure.reference import build_reference
    from fpn_trt.models import tiny
    from fpn_trt.runtime.platform import as_device, resolve_platform

    resolve_platform(as_device(device), backend, parse_options())  # type: ignore[arg-type]
    if image_path:
        images = [photos.as_float(photos.read(image_path))]
        model = fpn_trt.load_model("fasterrcnn_resnet50_fpn", "DEFAULT")
    else:
        images, model = [tiny.scene(seed, 384, 512)[0] for seed in range(8)], tiny.detector()
    with tempfile.TemporaryDirectory() as directory:
        bundle = fpn_trt.export(model, Path(directory, "demo.fpn"), class_names=None if image_path else tiny.CLASSES)
        detector = fpn_trt.load(bundle, device=device, backend=backend)  # type: ignore[arg-type]
    verification = fpn_trt.verify(detector, images, model=model)
    _print_verification(verification)
    _print_benchmark(fpn_trt.benchmark(detector, images, model=model, seconds=0.5))
    image, reference = images[0].to(detector.device), build_reference(model, detector.device)
    with torch.no_grad():
        results = [*reference([image]), *detector([image])]
    drawings = [drawing.draw(images[0], detections, detector.class_names) for detections in results]
    with open_atomic(output) as file:
        drawing.side_by_side(drawings).save(file, "PNG")
    print(f"Wrote {output}: PyTorch on the left, fpn-trt on the right.")
    raise Exit(0 if verification.passed else 1)


@expand_option_groups
def verify(
    path: ExportedFileArgument,
    images: ImagesArgument,
    *,
    reference_options: ReferenceOptions,
    settings: SettingOptions,
    min_agreement: Annotated[float, Option(help="The fraction of confident detections that must be matched.")] = 0.98,
    limit: Annotated[int, Option(help="The maximum number of images.")] = 100,
    device: DeviceOption = None,
    backend: BackendOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Check that an exported model matches the PyTorch model."""
    if not 0 <= min_agreement <= 1:
        raise InputError(f"--min-agreement is {min_agreement}; expected a number from 0 to 1.")
    if limit < 1:
        raise InputError(f"--limit is {limit}; expected at least 1.")
    model_arguments = reference_options.to_arguments() | settings.to_arguments()
    model = model_arguments.pop("model")
    if is_standalone_file(path) and not (model or reference_options.config):
        raise InputError(f"{path} cannot be its own reference; pass --model, with the model or its .fpn bundle.")
    is_bundle_reference = model and is_bundle(model) and is_standalone_file(path)
    if is_bundle_reference and any(value is not None for value in model_arguments.values()):
        raise InputError(
            f"--model is the bundle {model}, which contains its weights and settings; omit --weights, --config, --key, "
            "--min-size, --max-size, --max-proposals and --max-detections."
        )
    require_usable_targets([path], images, device, backend)
    from fpn_trt.measure.targets import open_any_target

    if model and is_bundle_reference:
        reference = fpn_trt.load(model, device="cpu", precision="fp32")
    else:
        reference = _load_reference(path, model, **model_arguments)
    target: Any = open_any_target(path, device, backend)  # type: ignore[arg-type]
    report = fpn_trt.verify(target, images, model=reference, min_agreement=min_agreement, limit=limit)
    print_json(report) if as_json else _print_verification(report)
    raise Exit(0 if report.passed else 1)


@expand_option_groups
def bench(
    path: ExportedFileArgument,
    images: Annotated[
        Path | None,
        Argument(
            metavar="IMAGES",
            callback=check_images_path,
            help="A directory of images, or one image. Default: a synthetic image.",
        ),
    ] = None,
    *,
    reference_options: ReferenceOptions,
    settings: SettingOptions,
    batch: Annotated[int, Option(help="The number of images in each call.")] = 1,
    seconds: Annotated[float, Option(help="The duration of each model's measurement.")] = 2.0,
    device: DeviceOption = None,
    backend: BackendOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Measure speed and memory on this machine."""
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds is {seconds}; expected a positive number.")
    if batch < 1:
        raise InputError(f"--batch is {batch}; expected at least 1.")
    require_usable_targets([path], images, device, backend)
    reference = _load_reference(path, **reference_options.to_arguments(), **settings.to_arguments())
    report = fpn_trt.benchmark(
        path,
        images,
        model=reference,
        batch=batch,
        seconds=seconds,
        device=device,
        backend=backend,  # type: ignore[arg-type]
    )
    print_json(report) if as_json else _print_benchmark(report)


def require_usable_targets(paths: list[Path], images: Path | None, device: str | None, backend: Any) -> None:
    """Reject a missing file before torch is imported, and an invalid device or backend before any model is loaded."""
    for path in paths:
        require_file(path, "the model" if is_standalone_file(path) else "the bundle")
    if images and not os.path.exists(images):  # noqa: PTH110 (`Path.exists` can raise)
        raise InputError(f"{str(images)!r} does not exist; expected a directory of images.")
    from fpn_trt.measure.targets import resolve_target_device

    for path in paths:
        resolve_target_device(path, device, backend)


def _load_reference(path: Path, model: str | None, weights: str | None, config: str | None, **settings: Any) -> Any:
    """Return the PyTorch model that the options name, or None. A backbone's file gives no default for a setting."""
    from fpn_trt.standalone.backbone_file import read_backbone_file

    if not ((model or config) and read_backbone_file(path)):
        return load_reference_from_options(path, model, weights, config, **settings)
    from fpn_trt.models.config import read_config

    return read_config(config, model=model, weights=weights, **settings).load_model()


def _format_runtime(runtime: "RuntimeInfo") -> str:
    precision = runtime.precision.upper() if runtime.precision else "an unknown precision"
    return f"Ran on {' and '.join(runtime.executors)} in {precision}, on {runtime.device} ({runtime.device_name})."


def _print_verification(report: "Verification") -> None:
    rows = [[f"relative error of level {name}", f"{error:.2g}"] for name, error in report.level_errors.items()]
    if report.min_score is not None:
        rows.append([f"detections that score {report.min_score:.2g} or more", str(report.confident_detections)])
        rows += [[f"matched at IoU {iou}", f"{rate:.1%}"] for iou, rate in report.found_again.items()]
        rows.append(["extra detections", str(report.extra_detections)])
    means = {
        "score difference": report.score_drift,
        "mask IoU": report.mask_iou,
        "keypoint distance": report.keypoint_distance,
    }
    rows += [[f"mean {name}", f"{value:.3g}"] for name, value in means.items() if value is not None]
    print_table([f"Against {report.reference}, on {format_count(report.images, 'image')}", ""], rows)
    print(_format_runtime(report.runtime))
    print("Passed." if report.passed else f"Failed: {'; '.join(report.faults)}.")


def _print_benchmark(report: "Benchmark") -> None:
    rows = [
        [
            name,
            f"{speed.median_ms:.2f}",
            f"{speed.p99_ms:.2f}",
            f"{speed.images_per_second:.1f}",
            "" if speed.gpu_megabytes is None else f"{speed.gpu_megabytes:.0f}",
        ]
        for name, speed in report.speeds.items()
    ]
    print_table([f"Batch {report.batch}", "Median ms", "p99 ms", "Images/s", "GPU MB"], rows)
    print(_format_runtime(report.runtime))
    print(f"Timed on {report.images}, with {report.environment['runtime']}.")
