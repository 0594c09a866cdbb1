"""The `export` and `build` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fpn_trt
from fpn_trt.cli.common import BundleArgument, ClassNamesOption, DeviceOption, PrecisionOption, parse_class_names
from fpn_trt.cli.option_groups import CheckpointOptions, SettingOptions, ShapeOptions, expand_option_groups
from fpn_trt.cli.path_checks import check_model_name
from fpn_trt.errors import InputError
from fpn_trt.schema.options import Options
from fpn_trt.schema.output_paths import (
    BUNDLE_SUFFIX,
    ONNX_SUFFIX,
    is_engine,
    parse_options,
    validate_build_path,
    validate_export_path,
)
from fpn_trt.utils.filesystem import require_file

HeadsOption = Annotated[
    bool, Option("--heads", help="Write the whole detector to an .onnx or .engine file, not only the backbone.")
]


@expand_option_groups
def export(
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            callback=check_model_name,
            help="A torchvision detector's name, a config file, an MMDetection checkpoint, or package.module:function.",
        ),
    ] = None,
    *,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="<path>", help="A .fpn bundle, an .onnx file or, with --heads, an .engine."),
    ] = None,
    checkpoint: CheckpointOptions,
    settings: SettingOptions,
    class_names: ClassNamesOption = None,
    precision: PrecisionOption = None,
    calibration: Annotated[
        str | None, Option(metavar="<path>", help="For int8: a directory of at least 32 images.")
    ] = None,
    min_agreement: Annotated[
        float | None, Option(help="For int8: the fraction of confident detections that must match. Default: 0.98.")
    ] = None,
    device: DeviceOption = None,
    shapes: ShapeOptions,
    heads: HeadsOption = False,
) -> None:
    """Export a detector from its checkpoint."""
    if model is None and checkpoint.config is None:
        raise InputError("MODEL is missing; name one, such as fasterrcnn_resnet50_fpn, or pass --config.")
    options = shapes.to_arguments() | {"precision": precision}
    parsed_options = _parse_passed_options(options)  # Validate before importing torch, which takes seconds.
    if output is not None:
        validate_export_path(output, parsed_options, heads=heads)

    from fpn_trt.api import resolve_build_target
    from fpn_trt.frameworks.registry import is_config
    from fpn_trt.models.config import read_config
    from fpn_trt.quantization.calibration import Calibration
    from fpn_trt.runtime.platform import as_device, resolve_platform

    config = read_config(
        checkpoint.config,
        model=model,
        weights=checkpoint.weights,
        key=checkpoint.key,
        class_names=parse_class_names(class_names),
        output=output,
        calibration=calibration,
        min_agreement=min_agreement,
        **settings.to_arguments(),
        **options,
    )
    output = config.output
    weights = config.weights or (config.model if config.model.lower().endswith(".pth") else None)
    if output is None and weights and is_config(config.model):
        output = Path(weights).stem + (ONNX_SUFFIX if heads else BUNDLE_SUFFIX)
    if output is None:
        raise InputError("--output is missing; pass -o model.fpn, or set `output` in the config.")
    validate_export_path(output, config, heads=heads)
    Calibration.from_options(config, config.calibration, config.min_agreement or 0)
    if is_engine(output):
        resolve_build_target(device, None, config)
    elif device:
        resolve_platform(as_device(device), "auto", config)
    loaded_model = config.load_model().to(as_device(device) if device or config.calibration else "cpu")
    print(f"Wrote {fpn_trt.export(loaded_model, output, heads=heads, **config.get_export_options())}")


@expand_option_groups
def build(
    bundle: BundleArgument,
    *,
    output: Annotated[Path, Option("--output", "-o", help="An .engine file or, with --heads, an .onnx file.")],
    architecture: Annotated[
        str | None,
        Option(metavar="SM<number>", help="With TensorRT for RTX, build without a GPU for this one, such as SM89."),
    ] = None,
    device: DeviceOption = None,
    shapes: ShapeOptions,
    heads: HeadsOption = False,
) -> None:
    """Write a bundle as a TensorRT engine or an ONNX file."""
    options = shapes.to_arguments()
    parsed_options = _parse_passed_options(options)
    require_file(bundle, "the bundle")
    validate_build_path(output, parsed_options, heads=heads, targeted=bool(architecture or device))
    print(f"Wrote {fpn_trt.build(bundle, output, device=device, architecture=architecture, heads=heads, **options)}")


def _parse_passed_options(options: dict[str, Any]) -> Options:
    return parse_options(**{key: value for key, value in options.items() if value is not None})
