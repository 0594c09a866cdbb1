"""The `eval` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fpn_trt
from fpn_trt.cli.common import (
    BackendOption,
    ClassNamesOption,
    DeviceOption,
    JsonOption,
    load_reference_from_options,
    parse_class_names,
    print_json,
    print_table,
)
from fpn_trt.cli.measure import require_usable_targets
from fpn_trt.cli.option_groups import ReferenceOptions, SettingOptions, expand_option_groups
from fpn_trt.cli.path_checks import check_exported_path
from fpn_trt.errors import InputError
from fpn_trt.schema.overrides import RuntimeOverrides, override_settings
from fpn_trt.utils.filesystem import require_file
from fpn_trt.utils.text import escape_text, format_count
from fpn_trt.utils.validation import translate_validation_errors

if TYPE_CHECKING:
    from fpn_trt.measure.evaluate import Evaluation, Score

UprightOption = Annotated[
    bool | None, Option("--upright/--as-stored", help="Whether images were annotated after their EXIF rotation.")
]
LabelsOption = Annotated[
    str | None,
    Option(
        metavar="<ids|order>",
        help="ids if labels are the category ids, or order if they index the categories in order.",
    ),
]
_OBJECT_SIZES = ("small", "medium", "large")


@expand_option_groups
def evaluate(
    leading_paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="FILE",
            help="A .fpn bundle, or an .onnx or .engine file from --heads. Further ones are compared with the first.",
        ),
    ] = None,
    *,
    last_path: Annotated[Path, Argument(metavar="IMAGES", help="The directory of the annotated images.")],
    annotations: Annotated[Path, Option(help="A COCO annotations file.")],
    upright: UprightOption = None,
    labels: LabelsOption = None,
    reference: ReferenceOptions,
    settings: SettingOptions,
    class_names: ClassNamesOption = None,
    images: Annotated[Path | None, Option(help="Replaces the IMAGES argument.")] = None,
    device: DeviceOption = None,
    backend: BackendOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Measure COCO AP and AR, precision and recall, and the threshold with the best F1."""
    bundles, images = _split_paths([*(leading_paths or []), last_path], images)
    if labels not in (None, "ids", "order"):
        raise InputError(f"--labels is {labels!r}; expected 'ids' or 'order'.")
    overrides: dict[str, Any] = settings.to_arguments() | {"class_names": parse_class_names(class_names)}
    with translate_validation_errors("bad settings"):
        RuntimeOverrides(**overrides)
    require_file(annotations, "the annotations file")
    require_usable_targets(bundles, images, device, backend)
    detectors = _open_detectors(bundles, reference, overrides, device, backend)
    evaluation = fpn_trt.evaluate(detectors, images, annotations, upright=upright, labels=labels)  # type: ignore[arg-type]
    print_json(evaluation) if as_json else _print_evaluation(evaluation)


def _split_paths(paths: list[Path], images: Path | None) -> tuple[list[Path], Path]:
    """Return the models among `paths`, and the image directory, which is `images` or else the last of `paths`."""
    if images is None:
        *paths, images = paths
    if not (paths and os.path.isdir(images)):  # noqa: PTH112 (`Path.is_dir` can raise)
        reason = f"IMAGES is {str(images)!r}, which is not a directory" if paths else "FILE or IMAGES is missing"
        raise InputError(f"{reason}; expected one or more models, and then the directory of the annotated images.")
    return list(map(check_exported_path, paths)), images


def _open_detectors(
    bundles: list[Path], reference: ReferenceOptions, overrides: dict[str, Any], device: str | None, backend: Any
) -> Any:
    """Return the `detectors` argument of `evaluate`. Bundles that need no changes stay paths, to load one at a time."""
    from fpn_trt.measure.targets import open_target, read_spec
    from fpn_trt.runtime.platform import as_device

    detectors: Any = bundles
    if device or backend != "auto" or any(value is not None for value in overrides.values()):
        detectors = {str(bundle): open_target(bundle, device, backend) for bundle in bundles}
        for detector in detectors.values():
            override_settings(detector, **overrides)
    model_overrides = overrides if reference.model or reference.config else {}
    if (model := load_reference_from_options(bundles[0], **reference.to_arguments(), **model_overrides)) is None:
        return detectors
    model.class_names = overrides["class_names"] or read_spec(bundles[0]).class_names
    named = detectors if isinstance(detectors, dict) else {str(bundle): bundle for bundle in bundles}
    return {"the PyTorch model": model.to(as_device(device))} | named


def _print_evaluation(evaluation: "Evaluation") -> None:
    """Print the per-class tables first, so that the summary stays on the screen."""
    for score in evaluation.scores:
        print(f"{escape_text(score.detector)}, {score.kind}:")
        print_table(
            ["Category", "Name", "Objects", "AP", "AP50"],
            ([c.category_id, c.name, c.object_count, *_format_points(c.ap, c.ap50)] for c in score.classes),
        )
    threshold_rows = [
        [score.detector, score.kind, name, f"{item.score_thresh:.6g}"]
        + [f"{value:.3f}" for value in (item.precision, item.recall, item.f1)]
        for score in evaluation.scores
        for name, item in {"current": score.at_threshold, "best F1": score.best_f1}.items()
    ]
    print_table(["At IoU 0.5", "Kind", "Threshold", "Score", "Precision", "Recall", "F1"], threshold_rows)
    size_rows = [
        [score.detector, score.kind, *_format_points(*map(score.ap_by_size.get, _OBJECT_SIZES), score.ar)]
        for score in evaluation.scores
    ]
    print_table(["By object size", "Kind", *(f"AP {size}" for size in _OBJECT_SIZES), "AR, all"], size_rows)
    summary_rows = [
        [score.detector, score.kind, *_format_points(score.ap, score.ap50, score.ap75), _format_difference(score)]
        for score in evaluation.scores
    ]
    title = f"On {format_count(evaluation.images, 'image')}"
    print_table([title, "Kind", "AP", "AP50", "AP75", "AP change (95%)"], summary_rows)


def _format_points(*values: float | None) -> list[str]:
    return ["" if value is None else f"{value:.2f}" for value in values]


def _format_difference(score: "Score") -> str:
    if score.difference is None:
        return ""
    if score.margin is None:
        return f"{score.difference:+.2f}"
    return f"{score.difference:+.2f} +/- {score.margin:.2f}" + " (noise)" * (abs(score.difference) <= score.margin)
