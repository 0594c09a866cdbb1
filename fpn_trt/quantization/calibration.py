"""Calibrate INT8 scales, and check their accuracy on held-out images."""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fpn_trt.data.photos import ImageSource, as_float, each_image, find_images
from fpn_trt.errors import AccuracyError, InputError
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.graph.ir import Graph
from fpn_trt.graph.passes.insert_qdq import find_weighted_layers, get_layer_name
from fpn_trt.metrics import (
    MAX_INT8_LEVEL_ERROR,
    MIN_AGREEMENT,
    MIN_DETECTION_COUNT,
    AgreementAccumulator,
    compute_max_level_errors,
)
from fpn_trt.modules.input_validation import prepare_images
from fpn_trt.quantization.layer_selection import find_int8_candidates, find_observed_tensors
from fpn_trt.quantization.observers import HistogramObserver, rank_by_sensitivity
from fpn_trt.quantization.targets import BackboneHeads, BackboneTarget, CalibrationTarget, DetectorTarget, RunFunction
from fpn_trt.schema.options import Options, Quantization
from fpn_trt.utils import cache
from fpn_trt.utils.progress import make_progress_bar
from fpn_trt.utils.text import format_count

log = logging.getLogger(__name__)
MIN_IMAGE_COUNT = 32
HOLD_OUT_INTERVAL = 5  # One image in this many is held out for the accuracy check.


@dataclass(frozen=True)
class Calibration:
    """The user's calibration images, and the fraction of detections that INT8 must preserve."""

    images: ImageSource
    min_agreement: float

    @classmethod
    def from_options(cls, options: Options, images: ImageSource | None, min_agreement: float) -> "Calibration | None":
        """Validate the arguments before any slow work, and return None unless `options.precision` is "int8"."""
        if (options.precision == "int8") != (images is not None):
            raise InputError(
                f"precision is {options.precision!r} and calibration is {'missing' if images is None else 'given'}; "
                "INT8 requires a directory or an iterable of images as calibration, and other precisions accept none."
            )
        if not isinstance(min_agreement, int | float) or not 0 <= min_agreement <= 1:
            raise InputError(
                f"min_agreement is {min_agreement!r}; expected a fraction from 0 to 1, such as {MIN_AGREEMENT}."
            )
        if isinstance(images, str | os.PathLike):
            _check_image_count(sum(1 for _ in find_images(images)))
        return None if images is None else cls(images, min_agreement)

    def calibrate_detector(self, definition: DetectorDefinition, device: torch.device) -> DetectorDefinition:
        return replace(definition, quantization=self._get_quantization(DetectorTarget(definition, device)))

    def calibrate_backbone(
        self, definition: BackboneDefinition, heads: BackboneHeads, device: torch.device
    ) -> BackboneDefinition:
        return replace(definition, quantization=self._get_quantization(BackboneTarget(definition, heads, device)))

    def _get_quantization(self, target: CalibrationTarget) -> Quantization:
        """Return the quantization of `target`. The result for a directory is cached until one of its files changes."""
        if not isinstance(directory := self.images, str | os.PathLike):
            quantization = self._search_quantization(target)
        elif not target.takes_raw_images:
            raise InputError(
                "calibration is a directory, but a bare backbone has no preprocessing for image files; "
                "pass preprocessed batches, or pass the detector."
            )
        else:
            files = [
                (name, (stat := Path(directory, name).stat()).st_size, stat.st_mtime_ns)
                for name in find_images(directory)
            ]
            cache_key = cache.make_key(
                "scales",
                target.get_fingerprint(),
                os.path.realpath(directory),
                files,
                self.min_agreement,
                target.device.type,
            )
            quantization = Quantization.model_validate_json(
                cache.get_or_create(cache_key, lambda: self._search_quantization(target).model_dump_json().encode())
            )
        log.log(logging.WARNING if quantization.kept_in_fp16 else logging.INFO, "%s", quantization.report)
        return quantization

    @torch.no_grad()
    def _search_quantization(self, target: CalibrationTarget) -> Quantization:
        """Try every layer in INT8, and move the most sensitive ones back to FP16 until the accuracy check passes."""
        graphs = target.get_graphs()
        layers = {name: find_int8_candidates(name, graph) for name, graph in graphs.items()}
        observer = _TensorObservers(
            {
                tensor: graph.resolve_identities(tensor)
                for network_name, graph in graphs.items()
                for tensor in find_observed_tensors(graph, layers[network_name])
            }
        )
        reference = target.make_fp32_runner(observer.observe)
        with tempfile.TemporaryDirectory() as directory, torch.autocast(target.device.type, enabled=False):
            held_out = list(_run_or_hold_out(target, reference, self.images, Path(directory)))
            histograms = observer.finish()
            scales = {name: histogram.compute_scale() for name, histogram in histograms.items()}
            eligible = [layer for names in layers.values() for layer in names]
            ranked = [name for name in rank_by_sensitivity(graphs.values(), histograms, scales) if name in eligible]
            fp16_network_layers, fp16_count, summary = list[str](), 0, "The model has no layer that can run in INT8."
            while int8_layers := [name for name in ranked[fp16_count:] if name not in fp16_network_layers]:
                fp16_layers = [name for name in ranked if name not in int8_layers]
                quantization = Quantization(scales=scales, layers=tuple(int8_layers), kept_in_fp16=tuple(fp16_layers))
                failures, summary = self._check_accuracy(
                    target, target.make_int8_runner(quantization), reference, held_out
                )
                if not failures:
                    return quantization.model_copy(update={"report": _format_report(quantization, graphs, summary)})
                log.info("%s Moving more layers back to FP16.", summary)
                # If only masks or keypoints fail, first move the whole network that computes them to FP16.
                failed_network_layers = [
                    name for key in failures for name in layers.get(key, []) if name in int8_layers
                ]
                if failed_network_layers and failures <= {"masks", "keypoints"}:
                    fp16_network_layers += failed_network_layers
                else:
                    fp16_count = max(1, 2 * fp16_count)
        raise AccuracyError(
            f"INT8 loses too much, even with the {fp16_count // 2} most sensitive of {len(ranked)} layers in FP16. "
            f"{summary} Calibrate on more representative images, or use precision='fp16'."
        )

    def _check_accuracy(
        self, target: CalibrationTarget, candidate: RunFunction, reference: RunFunction, held_out: list[Path]
    ) -> tuple[set[str], str]:
        """Compare `candidate` with `reference` on the `held_out` images, and return the failed keys and a summary."""
        accumulator = AgreementAccumulator()
        for path in make_progress_bar("Checking INT8", held_out):
            image = torch.load(path, weights_only=True).to(target.device)
            actual_maps, actual = candidate(image)
            expected_maps, expected = reference(image)
            accumulator.add_level_errors(compute_max_level_errors(actual_maps, expected_maps))
            if actual is not None and expected is not None:
                accumulator.add(actual, expected)
        agreement = accumulator.compute_agreement(target.score_thresh)
        errors = accumulator.get_mean_level_errors()
        prefix = f"On {len(held_out)} held-out images,"
        if accumulator.image_count and not agreement.reference_count:
            raise AccuracyError(
                f"{prefix} the model detects nothing, so INT8 cannot be checked; "
                "calibrate on images that show its objects."
            )
        failures = agreement.find_failures(self.min_agreement) if accumulator.image_count and self.min_agreement else {}
        measurements = []
        if accumulator.image_count:
            measurements.append(
                f"{agreement.get_match_rate(0.5):.1%} of {format_count(agreement.reference_count, 'detection')} "
                f"matched, with {agreement.extra_count} extra"
            )
        if agreement.reference_count < MIN_DETECTION_COUNT:
            level = max(errors, key=errors.__getitem__)
            measurements.append(
                f"the worst level, {level!r}, has a relative error of {errors[level]:.3f} "
                f"(allowed: {MAX_INT8_LEVEL_ERROR})"
            )
            failures |= {"levels": measurements[-1]} if errors[level] > MAX_INT8_LEVEL_ERROR else {}
        return set(failures), f"{prefix} {'; '.join(failures.values() or measurements)}."


class _TensorObservers:
    """Collects a histogram of each observed tensor until `finish` is called."""

    def __init__(self, sources: dict[str, str]) -> None:
        """Observe the values of `sources`, which maps each tensor's name to its name after Identity removal."""
        self._sources, self._histograms = sources, {source: HistogramObserver() for source in sources.values()}

    def observe(self, name: str, tensor: Tensor) -> None:
        if name in self._histograms:
            self._histograms[name].add(tensor)

    def finish(self) -> dict[str, HistogramObserver]:
        histograms, self._histograms = self._histograms, {}
        return {name: histograms[source] for name, source in self._sources.items()}


def _check_image_count(count: int) -> None:
    if count < MIN_IMAGE_COUNT:
        raise InputError(
            f"calibration has {format_count(count, 'image')}; expected at least {MIN_IMAGE_COUNT}, "
            "representative of real inputs."
        )


def _run_or_hold_out(
    target: CalibrationTarget, run: Callable[[Tensor], object], images: ImageSource, directory: Path
) -> Iterator[Path]:
    """Call `run` on `images`, except for the held-out ones, whose paths in `directory` are yielded.

    Held-out images are stored on disk, so that memory does not grow with their number.
    """
    count = 0
    for count, source in enumerate(make_progress_bar("Calibrating", each_image(images)), start=1):
        (image,) = prepare_images([source], target.channels, target.device)
        peak = 1 if image.dtype == torch.uint8 else as_float(image).abs().max().item()
        if not math.isfinite(peak) or peak > target.max_pixel_value:
            raise InputError(
                f"calibration image {count} has a magnitude of {peak:.3g}; expected uint8, or floats in [0, 1]."
            )
        if count % HOLD_OUT_INTERVAL == 0:
            torch.save(image.cpu().clone(), path := directory / f"{count}.pt")
            yield path
        else:
            run(image)
    _check_image_count(count)


def _format_report(quantization: Quantization, graphs: dict[str, Graph], summary: str) -> str:
    layer_count = len({get_layer_name(node) for graph in graphs.values() for node in find_weighted_layers(graph)})
    lines = [f"{len(quantization.layers)} of {layer_count} layers are INT8.", summary]
    if quantization.kept_in_fp16:
        lines.append(f"Kept in FP16, the most sensitive first: {', '.join(quantization.kept_in_fp16)}.")
    if 3 * len(quantization.kept_in_fp16) > len(quantization.layers):
        lines.append("With this many conversions, INT8 may be slower; compare it with FP16 using `fpn-trt bench`.")
    return " ".join(lines)
