"""The `predict` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import fpn_trt
from fpn_trt.cli.common import (
    BackendOption,
    BundleArgument,
    ClassNamesOption,
    DeviceOption,
    parse_class_names,
    parse_numbers,
    split_names,
)
from fpn_trt.cli.option_groups import SettingOptions, ShapeOptions, expand_option_groups
from fpn_trt.cli.path_checks import check_images_path
from fpn_trt.errors import InputError
from fpn_trt.utils.text import escape_text, format_count

if TYPE_CHECKING:
    from fpn_trt.batch.predict import Prediction


@expand_option_groups
def predict(
    bundle: BundleArgument,
    images: Annotated[
        Path,
        Argument(
            metavar="IMAGES", callback=check_images_path, help="An image, a video or a raster, or a directory of them."
        ),
    ],
    *,
    output: Annotated[Path, Option("--output", "-o", help="A .json, .csv or .geojson file, or a directory.")],
    format: Annotated[
        str | None, Option(metavar="<coco-results|coco|csv|yolo|geojson>", help="Default: by the output's suffix.")
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="<name,...>", help="Keep only these class names or labels, such as cat,dog.")
    ] = None,
    frame_stride: Annotated[int, Option(min=1, help="Run every Nth frame of a video.")] = 1,
    draw: Annotated[Path | None, Option(help="Also save each file in this directory, with its detections.")] = None,
    tile: Annotated[int | None, Option(help="Run large images in square tiles of this size in pixels.")] = None,
    overlap: Annotated[float | None, Option(help="The tiles' overlap, as a fraction of --tile. Default: 0.2.")] = None,
    bands: Annotated[
        str | None, Option(metavar="<int,...>", help="A raster's bands, counted from 1, such as 3,2,1.")
    ] = None,
    value_range: Annotated[
        str | None, Option(metavar="<black>,<white>", help="A raster's values of black and white, such as 0,3000.")
    ] = None,
    videos: Annotated[bool, Option("--videos", help="Also run the videos in a directory of images.")] = False,
    score_thresh: Annotated[float | None, Option(help="From 0 to 1. Default: the model's.")] = None,
    settings: SettingOptions,
    class_names: ClassNamesOption = None,
    ray: Annotated[bool, Option("--ray", help="Use every GPU through Ray Data, and write Parquet.")] = False,
    workers: Annotated[int | None, Option(min=1, help="With --ray. Default: one for each GPU.")] = None,
    backend: BackendOption = "auto",
    device: DeviceOption = None,
    shapes: ShapeOptions,
) -> None:
    """Detect objects in images, videos and rasters, and write the results."""
    options: dict[str, Any] = shapes.to_arguments() | {"backend": backend}
    overrides = settings.to_arguments() | {"score_thresh": score_thresh}
    tiling: dict[str, Any] = {"tile": tile, "overlap": overlap}
    tiling["bands"] = parse_numbers(bands, "--bands", int, "3,2,1")
    tiling["value_range"] = parse_numbers(value_range, "--value-range", float, "0,3000")

    from fpn_trt.batch.tiling.grid import TilingOptions

    tiling_options = TilingOptions.from_options(**tiling)  # Validate before loading the detector, which can be slow.
    if ray:
        if draw or device or class_names or videos or output.suffix.lower() == ".geojson":
            raise InputError(
                "--draw, --device, --class-names, --videos and GeoJSON output are not supported with --ray; omit them."
            )
        if format is not None or classes is not None or frame_stride > 1 or output.suffix.lower() == ".csv":
            raise InputError(
                "--format, --classes, --frame-stride and CSV output are not supported with --ray, which writes every "
                "detection in images to Parquet; omit them, or omit --ray."
            )
        try:
            from fpn_trt.batch.ray_data import predict_with_ray
        except ImportError as error:
            raise InputError(f"--ray needs Ray Data ({error}); run: pip install 'ray[data]'") from error
        summary = predict_with_ray(bundle, images, output, workers=workers, **overrides, **tiling, **options)
    elif workers:
        raise InputError(f"--workers {workers} requires --ray; pass --ray, or omit --workers.")
    else:
        from fpn_trt.batch.predict import PredictionPlan
        from fpn_trt.schema.overrides import override_settings

        plan = PredictionPlan(
            images,
            output,
            tiling_options,
            format=format,
            classes=split_names(classes, "--classes"),
            frame_stride=frame_stride,
            draw=draw,
            videos=videos,
        )
        detector = fpn_trt.load(bundle, device=device, **options)
        override_settings(detector, class_names=parse_class_names(class_names), **overrides)
        summary = plan.run(detector)
    _print_summary(summary)
    if summary.failed:
        raise Exit(1)


def _print_summary(summary: "Prediction") -> None:
    has_parts = summary.frames or summary.tiles  # A failed video or raster may still have results.
    file_count = summary.images if has_parts else summary.images - len(summary.failed)
    files = format_count(file_count, "file" if summary.frames else "image")
    resumed = f", {summary.resumed} in an earlier run" if summary.resumed else ""
    print(f"Wrote {format_count(summary.detections, 'detection')} in {files}{resumed} to {escape_text(summary.output)}")
    if has_parts:
        part_counts = {"frames": summary.frames, "tiles": summary.tiles, "tiles without data": summary.empty_tiles}
        part_counts["done in an earlier run"] = summary.resumed_parts
        print("; ".join(f"{name}: {count}" for name, count in part_counts.items() if count).capitalize())
    if summary.skipped:
        counts = ", ".join(f"{reason}: {count}" for reason, count in summary.skipped.items())
        print(f"{sum(summary.skipped.values())} skipped ({counts})")
    if summary.failed:
        print(f"{len(summary.failed)} failed: {', '.join(map(repr, summary.failed))}")
