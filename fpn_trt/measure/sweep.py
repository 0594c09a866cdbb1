"""`sweep`: the accuracy and speed of a bundle over precisions, input sizes and proposal counts."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import NamedTuple

import torch

from fpn_trt.api import export, load
from fpn_trt.bundle.archive import read_manifest
from fpn_trt.data.categories import LabelNumbering
from fpn_trt.data.coco import read_annotations
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.data.image.formats import import_optional
from fpn_trt.data.photos import ImageSource
from fpn_trt.errors import AccuracyError, EngineError, InputError
from fpn_trt.graph.torch_ops import UnsupportedError
from fpn_trt.measure.average_precision import compute_jackknife, compute_margin
from fpn_trt.measure.evaluate import match_detector_labels
from fpn_trt.measure.plots import plot_pareto_front
from fpn_trt.measure.sweep_accuracy import AccuracyScorer, Fold, make_folds
from fpn_trt.measure.sweep_grid import PointSettings, make_grid
from fpn_trt.measure.sweep_images import SweepImages
from fpn_trt.measure.sweep_results import Selection, Sweep, SweepPoint
from fpn_trt.modules.detector_base import Detector
from fpn_trt.runtime.platform import as_device, resolve_platform
from fpn_trt.schema.output_paths import BUNDLE_SUFFIX, is_standalone_file, parse_options, require_writable_path
from fpn_trt.utils.aliases import Backend, Precision
from fpn_trt.utils.filesystem import PathLike, open_atomic
from fpn_trt.utils.progress import make_progress_bar

log = logging.getLogger(__name__)


class _Measurement(NamedTuple):
    point: SweepPoint
    detections: list[HostDetections]
    fold_accuracies: list[float]  # On each fold's selection images.


def sweep(
    bundle: PathLike,
    images: ImageSource,
    annotations: PathLike | None = None,
    *,
    precisions: Iterable[Precision] | None = None,
    min_sizes: Iterable[int] | None = None,
    max_proposals: Iterable[int] | None = None,
    batch: int = 1,
    max_ap_drop: float | None = None,
    output: PathLike | None = None,
    plot: PathLike | None = None,
    device: str | torch.device | None = None,
    backend: Backend = "auto",
    upright: bool | None = None,
    labels: LabelNumbering | None = None,
) -> Sweep:
    """Measure accuracy and speed at each combination of `precisions`, `min_sizes` and `max_proposals`.

    Accuracy is box AP or, without `annotations`, the agreement in percent with FP32 at the bundle's own settings.
    Latency is for calls on `batch` images. Throughput is for the bundle's `max_batch`, or `batch` if that is larger.
    `max_ap_drop` selects the point with the highest throughput that loses at most that much accuracy, and estimates the
    drop on new images by cross-validation. `output` saves that point as a bundle, and `plot` a chart of all points.
    `upright` and `labels` are as for `evaluate`.
    """
    _validate_arguments(bundle, batch, max_ap_drop, output, plot)
    manifest = read_manifest(bundle)
    options = parse_options(**dict(manifest.options) | {"max_batch": max(int(batch), manifest.options.max_batch)})
    device = resolve_platform(as_device(device), backend, options.model_copy(update={"precision": "fp32"})).device
    has_int8_scales = manifest.quantization is not None
    grid = make_grid(manifest.spec, device, precisions, min_sizes, max_proposals, has_int8_scales=has_int8_scales)
    ground_truth = None if annotations is None else read_annotations(annotations)
    sweep_images = SweepImages.open(images, ground_truth, upright=upright)
    folds = [] if max_ap_drop is None else make_folds(len(sweep_images))
    load_bundle = partial(load, bundle, device=device, backend=backend, max_batch=options.max_batch)

    sweeps_fp32 = any(settings.precision == "fp32" for settings in grid)
    detector = _load_reference(load_bundle, prefer_native=device.type == "cuda" and not sweeps_fp32)
    label_map = match_detector_labels(detector, str(bundle), ground_truth, labels) if ground_truth else {}
    runtimes, throughput_batch = {"fp32": detector.get_runtime_info()}, max(int(batch), detector.max_batch)
    reference_settings = PointSettings.from_spec(manifest.spec, "fp32")
    with make_progress_bar("Sweeping", total=len({reference_settings, *grid})) as progress_bar:
        reference_detections = sweep_images.detect(detector)
        scorer = AccuracyScorer(reference_detections, detector.score_thresh, ground_truth, label_map)
        scorer.require_objects(folds)

        def measure_point(detector: Detector, settings: PointSettings, results: list[HostDetections]) -> _Measurement:
            speed, accuracy = sweep_images.measure_speed(detector, int(batch)), scorer.score(results)
            progress_bar.update()
            point = SweepPoint(*settings, accuracy.ap, accuracy.agreement, *speed)
            return _Measurement(point, results, [accuracy.compute_on_subset(fold.selection) for fold in folds])

        reference, measurements = measure_point(detector, reference_settings, reference_detections), []
        for settings, configured in _configure_each(grid, detector, load_bundle, skip_failures=precisions is None):
            runtimes[settings.precision] = configured.get_runtime_info()
            if settings == reference_settings:
                measurements.append(reference)
            else:
                measurements.append(measure_point(configured, settings, sweep_images.detect(configured)))

    points = [measurement.point for measurement in measurements]
    reference, *measurements = (
        measurement._replace(point=_mark_pareto_optimal(measurement.point, points))
        for measurement in (reference, *measurements)
    )
    points = [measurement.point for measurement in measurements]
    result = Sweep(len(sweep_images), int(batch), throughput_batch, reference.point, points, runtimes)
    if max_ap_drop is not None:
        result = replace(result, selection=_select_point([reference, *measurements], max_ap_drop, folds, scorer))
    _write_outputs(result, load_bundle, output, plot)
    return result


def _validate_arguments(
    bundle: PathLike, batch: int, max_ap_drop: float | None, output: PathLike | None, plot: PathLike | None
) -> None:
    if isinstance(bundle, torch.nn.Module) or is_standalone_file(bundle):
        description = f"a {type(bundle).__name__}" if isinstance(bundle, torch.nn.Module) else repr(str(bundle))
        raise InputError(f"bundle is {description}; expected the path of a .fpn bundle, which `export` writes.")
    if not isinstance(batch, Integral) or batch < 1:
        raise InputError(f"batch is {batch!r}; expected an integer of at least 1.")
    if max_ap_drop is not None and not (isinstance(max_ap_drop, Real) and 0 <= max_ap_drop <= 100):
        raise InputError(f"max_ap_drop is {max_ap_drop!r}; expected AP points from 0 to 100.")
    if output is not None:
        if max_ap_drop is None:
            raise InputError("output needs max_ap_drop (--max-ap-drop), which selects the point to save.")
        if require_writable_path(output, BUNDLE_SUFFIX).resolve() == Path(bundle).resolve():
            raise InputError(f"output is {str(output)!r}, which would overwrite the swept bundle; choose another path.")
    if plot is not None:
        require_writable_path(plot, ".png", ".svg", ".pdf")
        import_optional("matplotlib", "plots", "plot (--plot)")


def _load_reference(load_bundle: Callable[..., Detector], *, prefer_native: bool) -> Detector:
    """Load the bundle in FP32. `prefer_native` avoids building an engine, which takes minutes, for one pass."""
    if prefer_native:
        try:
            return load_bundle(precision="fp32", backend="native")
        except UnsupportedError as error:
            log.info("The FP32 reference needs an engine: %s", error)
    return load_bundle(precision="fp32")


def _configure_each(
    grid: list[PointSettings], fp32_detector: Detector, load_bundle: Callable[..., Detector], *, skip_failures: bool
) -> Iterator[tuple[PointSettings, Detector]]:
    """Yield each point of `grid` with a detector that has its settings, loading each precision once."""
    for precision, precision_grid in itertools.groupby(grid, lambda settings: settings.precision):
        try:
            detector = fp32_detector if precision == "fp32" else load_bundle(precision=precision)
        except (AccuracyError, EngineError) as error:
            if not skip_failures:
                raise
            log.warning("The sweep skips precision=%r, which cannot run here: %s", precision, error)
            continue
        for settings in precision_grid:
            yield settings, _apply_settings(detector, settings)


def _apply_settings(detector: Detector, settings: PointSettings | SweepPoint) -> Detector:
    detector.transform.min_size = settings.min_size  # type: ignore[union-attr]
    if settings.max_proposals is not None:
        detector.max_proposals = settings.max_proposals
    return detector


def _mark_pareto_optimal(point: SweepPoint, points: Sequence[SweepPoint]) -> SweepPoint:
    """Return a copy of `point` whose `is_pareto_optimal` is relative to `points`."""
    accuracy, throughput = objectives = point.accuracy, point.images_per_second
    others = {(other.accuracy, other.images_per_second) for other in points} - {objectives}
    return replace(
        point, is_pareto_optimal=not any(other[0] >= accuracy and other[1] >= throughput for other in others)
    )


def _select_point(
    measurements: list[_Measurement], max_ap_drop: float, folds: list[Fold], scorer: AccuracyScorer
) -> Selection:
    """Select on all images, and cross-validate that choice. The first measurement is the reference."""

    def select_fastest(accuracies: list[float]) -> _Measurement:
        candidates = itertools.compress(measurements, (value >= accuracies[0] - max_ap_drop for value in accuracies))
        return max(candidates, key=lambda item: item.point.images_per_second)

    reference, selected = measurements[0], select_fastest([item.point.accuracy for item in measurements])
    held_out_detections, indices = list(reference.detections), range(len(reference.detections))
    for fold_index, fold in enumerate(folds):
        fold_selected = select_fastest([item.fold_accuracies[fold_index] for item in measurements])
        for index in fold.held_out:
            held_out_detections[index] = fold_selected.detections[index]
    metrics = [scorer.score(item).compute_on_subset for item in (reference.detections, held_out_detections)]
    margin = compute_margin(*(compute_jackknife(metric, indices) for metric in metrics))
    assert margin is not None
    return Selection(
        point=selected.point,
        selection_images=len(indices),
        selection_drop=reference.point.accuracy - selected.point.accuracy,
        held_out_images=len(indices),
        held_out_drop=metrics[0](indices) - metrics[1](indices),
        margin=margin,
    )


def _write_outputs(
    result: Sweep, load_bundle: Callable[..., Detector], output: PathLike | None, plot: PathLike | None
) -> None:
    if output is not None and result.selection:
        point = result.selection.point
        export(_apply_settings(load_bundle(precision=point.precision), point), output)
    if plot is not None:
        with open_atomic(Path(plot)) as file:
            plot_pareto_front(result).savefig(file, format=Path(plot).suffix[1:].lower())
