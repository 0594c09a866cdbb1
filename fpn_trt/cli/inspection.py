"""The summaries that `inspect` prints. For a bundle, only the manifest is read, and torch is not imported."""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpn_trt.schema.output_paths import is_standalone_file
from fpn_trt.utils.filesystem import require_file

if TYPE_CHECKING:
    from fpn_trt.schema.spec import DetectorSpec, FeatureSpec
    from fpn_trt.standalone.backbone_file import BackboneFile

type Summary = dict[str, Any]
CLASS_NAMES_PER_ROW = 3


def summarize_file(path: Path) -> Summary:
    """Return the model and the settings in a bundle, or in the `.onnx` or `.engine` of a detector or a backbone."""
    return _summarize_standalone_file(path) if is_standalone_file(path) else _summarize_bundle(path)


def format_summary_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yield the (name, text) rows of the table of `summary`. A value with several lines is named on its first row."""
    for name, value in summary.items():
        match value:
            case None:
                continue
            case [*class_names] if name == "class_names":
                entries = (f"{label}: {class_name}" for label, class_name in enumerate(class_names))
                lines = [", ".join(row) for row in batched(entries, CLASS_NAMES_PER_ROW)]
            case dict():
                lines = [f"{key}: {_format_value(item)}" for key, item in value.items()]
            case _:
                lines = _format_value(value).split("\n")
        yield from (("" if index else name, line) for index, line in enumerate(lines))


def _format_value(value: object) -> str:
    match value:
        case dict():
            return ", ".join(f"{key} {item}" for key, item in value.items())
        case [*items]:
            return ", ".join(str(list(item) if isinstance(item, tuple) else item) for item in items)
    return str(value)


def _summarize_bundle(path: Path) -> Summary:
    from fpn_trt.bundle.archive import read_manifest

    manifest = read_manifest(path)
    return {
        "contents": "detector",
        "format": manifest.format,
        "made_by": manifest.made_by,
        **manifest.options.model_dump(),
        **_summarize_spec(manifest.spec),
        "int8": manifest.quantization and manifest.quantization.report,
    }


def _summarize_standalone_file(path: Path) -> Summary:
    require_file(path, "the model")
    from fpn_trt.standalone.backbone_file import read_backbone_file
    from fpn_trt.standalone.reader import read_bytes, read_metadata

    if backbone_file := read_backbone_file(path):
        return _summarize_backbone_file(backbone_file)
    metadata = read_metadata(path, read_bytes(path))
    return {
        "contents": "detector",
        **metadata.model_dump(exclude={"spec"}),
        "outputs": metadata.output_names,
        **_summarize_spec(metadata.spec),
    }


def _summarize_backbone_file(file: "BackboneFile") -> Summary:
    from fpn_trt.graph.ir import get_shape

    if metadata := file.metadata:
        return {
            "contents": "backbone",
            **metadata.model_dump(exclude={"preprocessing", "features"}),
            "levels": _summarize_levels(metadata.features),
            **metadata.preprocessing.model_dump(),
        }
    if file.graph is None:
        return {"contents": "unknown: the engine has no fpn-trt metadata, and there is no .onnx of the same name"}
    return {
        "contents": "backbone",
        "precision": file.precision,
        "input_shape": [dim or None for dim in get_shape(file.graph.inputs[0])],
        "outputs": file.graph.output_names,
    }


def _summarize_levels(features: "FeatureSpec") -> Summary:
    return {level.name: {"channels": level.channels, "stride": level.stride} for level in features.levels}


def _summarize_spec(spec: "DetectorSpec") -> Summary:
    return {
        "model": spec.architecture,
        "levels": _summarize_levels(spec.features),
        **spec.preprocessing.model_dump(),
        "anchors": {  # The [width, height] of each anchor, in pixels.
            level.name: [[round(x2 - x1, 1), round(y2 - y1, 1)] for x1, y1, x2, y2 in cell]
            for level, cell in zip(spec.anchor_levels, spec.anchors.cells, strict=True)
        },
        "max_proposals": spec.proposals and spec.proposals.limit,
        "score_thresh": spec.detections.score_thresh,
        "nms_thresh": spec.detections.nms_thresh,
        "detections_per_img": spec.detections.limit,
        "classes": spec.num_classes,
        "class_names": spec.class_names,
    }
