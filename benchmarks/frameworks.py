"""The arguments and the report that the benchmarks against Detectron2 and MMDetection share."""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fpn_trt
from benchmarks import common
from fpn_trt.data import photos
from fpn_trt.measure.reference import build_reference

TIMED_IMAGE_COUNT = 8


def parse_arguments(description: str | None, *, config_help: str, weights_help: str) -> argparse.Namespace:
    parser = common.create_parser(description, loads_model=False)
    parser.add_argument("--config", required=True, help=config_help)
    parser.add_argument("--weights", required=True, help=weights_help)
    parser.add_argument("--annotations", type=Path, help="COCO annotations of the images, for AP")
    parser.add_argument("--size", type=int, nargs=2, default=common.IMAGE_SIZE, metavar=("HEIGHT", "WIDTH"))
    return parser.parse_args()


def _report_accuracy(report: common.Report, arguments: argparse.Namespace, model: Any) -> None:
    """Compare a bundle of `model` with `model` itself in FP32. Labels must count the annotations' categories."""
    with tempfile.TemporaryDirectory() as directory:
        detector = fpn_trt.load(fpn_trt.export(model, Path(directory, "model.fpn")))
    # uint8, since a framework rounds resized pixels to bytes and the detector does that only for uint8 images.
    images = [photos.read(path).to(common.DEVICE) for path in common.list_images(arguments.images)]
    models = {"FP32 PyTorch": model, "fpn-trt": detector}
    with common.disable_tf32():
        expected = common.detect_each(build_reference(model, common.DEVICE), images)
        evaluation = fpn_trt.evaluate(models, arguments.images, arguments.annotations)
    actual = common.detect_each(detector, images)
    report.add_row("agreement", "fpn-trt", common.compute_match_rates(actual, expected))
    for score in evaluation.scores:
        report.add_row(f"accuracy, {score.kind}", score.detector, {"ap": score.ap})


def report_comparisons(
    report: common.Report, arguments: argparse.Namespace, model: Any, comparisons: Mapping[str, common.Comparison]
) -> None:
    """Add the timings of `comparisons` and, given annotations, the accuracy of a bundle of `model`."""
    if arguments.annotations:
        _report_accuracy(report, arguments, model)
    common.warm_up(comparisons)
    report.add_timings(comparisons)
