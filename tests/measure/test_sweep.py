import json
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import fpn_trt
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.data.photos import ImageFile
from fpn_trt.measure import sweep_images
from fpn_trt.measure.sweep import _Measurement, _select_point
from fpn_trt.measure.sweep_accuracy import AccuracyScorer, make_folds
from fpn_trt.measure.sweep_results import SweepPoint
from fpn_trt.models import tiny
from tests.support.images import make_images
from tests.support.models import build_detector

IMAGE_COUNT = 12
GRID = {"min_sizes": [192, 128, 32], "max_proposals": [100, 30]}  # At size 32, the detector finds almost nothing.
MAX_AP_DROP = 30


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return tiny.write_scenes(tmp_path_factory.mktemp("scenes"), IMAGE_COUNT)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory, device):
    return tmp_path_factory.mktemp(f"sweep-{device.type}")


@pytest.fixture(scope="module")
def result(bundle, scenes, output_directory, device):
    outputs = {"output": output_directory / "fast.fpn", "plot": output_directory / "sweep.png"}
    return fpn_trt.sweep(bundle, *scenes, max_ap_drop=MAX_AP_DROP, device=device, **GRID, **outputs)


def test_sweep_measures_each_combination(result):
    expected = [(min_size, count) for min_size in GRID["min_sizes"] for count in GRID["max_proposals"]]
    assert [(point.min_size, point.max_proposals) for point in result.points] == expected


def test_sweep_reports_precision_that_runs(result):
    assert {point.precision for point in result.points} == {"fp16" if result.throughput_batch > 1 else "fp32"}
    assert all(runtime.precision == precision for precision, runtime in result.runtimes.items())


def test_reference_agrees_with_itself(result):
    assert result.reference.agreement == 1


def test_accuracy_falls_at_too_small_size(result):
    assert result.points[-1].ap < result.reference.ap - MAX_AP_DROP
    assert result.points[-1].agreement < 0.5


def test_pareto_front_has_each_point_that_is_more_accurate_than_all_faster_ones(result):
    by_speed = sorted(result.points, key=lambda point: -point.images_per_second)
    expected = [all(point.ap > other.ap for other in by_speed[:index]) for index, point in enumerate(by_speed)]
    assert [point.is_pareto_optimal for point in by_speed] == expected


def test_selection_is_fastest_point_within_budget(result):
    within_budget = [point for point in (result.reference, *result.points) if point.min_size != 32]
    assert result.selection.point == max(within_budget, key=lambda point: point.images_per_second)


def test_saved_bundle_reproduces_selected_ap(result, scenes, output_directory, device):
    detector, point = fpn_trt.load(output_directory / "fast.fpn", device=device), result.selection.point
    assert (detector.transform.min_size, detector.max_proposals) == ((point.min_size,), point.max_proposals)
    assert fpn_trt.evaluate(detector, *scenes).scores[0].ap == pytest.approx(point.ap, abs=0.01)


def test_plot_is_written(result, output_directory):
    with Image.open(output_directory / "sweep.png") as image:
        assert image.format == "PNG"


def test_held_out_drop_equals_evaluation_if_every_fold_selects_the_same_point(bundle, scenes, tmp_path):
    options = {"min_sizes": [96], "max_proposals": [10], "max_ap_drop": 100, "output": tmp_path / "fast.fpn"}
    selection = fpn_trt.sweep(bundle, *scenes, device="cpu", **options).selection
    detectors = [fpn_trt.load(path, device="cpu") for path in (bundle, tmp_path / "fast.fpn")]
    score = fpn_trt.evaluate(detectors, *scenes).scores[1]
    assert (selection.held_out_drop, selection.margin) == pytest.approx((-score.difference, score.margin))


def test_folds_hold_out_each_image_once():
    folds = make_folds(250)
    assert sorted(index for fold in folds for index in fold.held_out) == list(range(250))
    assert all(sorted(fold.selection + fold.held_out) == list(range(250)) for fold in folds)


@pytest.mark.parametrize("fold_index", range(3))
def test_point_that_fails_on_one_fold_is_rejected_and_counted_as_held_out_drop(fold_index):
    """The fast point finds the one box of each image, except in the images that this fold holds out."""
    folds, box = make_folds(6), {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.ones(1).long()}
    expected = HostDetections.from_result(box | {"scores": torch.ones(1)})
    scorer, measurements = AccuracyScorer([expected] * 6, 0.5, None, {}), []
    for images_per_second, missed in (1, []), (2, folds[fold_index].held_out):
        detections = [expected.take(np.arange(index not in missed)) for index in range(6)]
        accuracy = scorer.score(detections)
        point = SweepPoint("fp16", 800, None, None, accuracy.agreement, 1, images_per_second)
        measurements.append(_Measurement(point, detections, [accuracy.compute_on_subset(f.selection) for f in folds]))
    selection = _select_point(measurements, 1, folds, scorer)
    assert (selection.point.images_per_second, selection.selection_drop) == (1, 0)
    assert selection.held_out_drop == pytest.approx(100 / 3)


def test_selection_is_reference_when_no_point_is_within_budget(bundle, scenes):
    result = fpn_trt.sweep(bundle, *scenes, min_sizes=[32], max_proposals=[10], max_ap_drop=1)
    assert result.selection.point == result.reference


def test_budget_applies_to_agreement_without_annotations(bundle):
    result = fpn_trt.sweep(bundle, iter(make_images(6)), min_sizes=[160, 32], max_proposals=[30], max_ap_drop=20)
    assert [point.ap for point in result.points] == [None, None]
    assert result.selection.point.agreement > 0.8


@pytest.mark.parametrize(("max_cache_bytes", "is_cached"), [(1 << 30, True), (0, False)])
def test_files_are_decoded_once_if_they_fit_in_cache(bundle, scenes, monkeypatch, max_cache_bytes, is_cached):
    decode_counts, decode = Counter(), ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda file: decode_counts.update([file.name]) or decode(file))
    monkeypatch.setattr(sweep_images, "MAX_CACHE_BYTES", max_cache_bytes)
    fpn_trt.sweep(bundle, scenes[0], min_sizes=[96], max_proposals=[10])
    assert len(decode_counts) == IMAGE_COUNT
    assert {count == 1 for count in decode_counts.values()} == {is_cached}


@pytest.mark.slow
def test_sweep_includes_int8_for_calibrated_bundle(tmp_path, scenes, device):
    bundle = fpn_trt.export(tiny.detector(), tmp_path / "int8.fpn", precision="int8", calibration=make_images(32))
    result = fpn_trt.sweep(bundle, *scenes, min_sizes=[192], max_proposals=[100], device=device)
    assert [point.precision for point in result.points] == ["fp16" if device.type == "cuda" else "fp32", "int8"]
    assert result.runtimes["int8"].precision == "int8"


@pytest.mark.slow
@pytest.mark.parametrize(("family", "expected_count"), [("fcos", None), ("mask", 100)])
def test_sweep_runs_other_head_families(tmp_path, family, expected_count):
    bundle = fpn_trt.export(build_detector(family), tmp_path / "model.fpn")
    point = fpn_trt.sweep(bundle, make_images(2), precisions=["fp32"], min_sizes=[192], device="cpu").points[0]
    assert (point.max_proposals, point.agreement) == (expected_count, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precisions": ["int8"]}, "no INT8 scales"),
        ({"precisions": ["fp8"]}, "precisions.0 is 'fp8'"),
        ({"precisions": "fp16"}, "precisions is 'fp16'"),
        ({"min_sizes": []}, "min_sizes is"),
        ({"min_sizes": [0]}, "min_sizes.0 is 0"),
        ({"min_sizes": [400]}, "max_size"),
        ({"max_proposals": range(1, 1000)}, "at most 1000"),
        ({"batch": 0}, "batch is 0"),
        ({"max_ap_drop": float("nan")}, "max_ap_drop is nan"),
        ({"output": "fast.fpn"}, "needs max_ap_drop"),
        ({"output": "fast.onnx", "max_ap_drop": 1}, r"ends in \.fpn"),
        ({"plot": "sweep.txt"}, r"ends in \.png"),
    ],
)
def test_invalid_argument_is_rejected_before_inference(bundle, scenes, monkeypatch, options, message):
    monkeypatch.setattr(fpn_trt.Detector, "open_stream", lambda *_: pytest.fail("the detector ran"))
    with pytest.raises(fpn_trt.InputError, match=message):
        fpn_trt.sweep(bundle, *scenes, **options)


def test_plot_without_matplotlib_is_rejected_before_inference(bundle, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(fpn_trt.Detector, "open_stream", lambda *_: pytest.fail("the detector ran"))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(fpn_trt.Error, match="`plots` extra"):
        fpn_trt.sweep(bundle, *scenes, plot=tmp_path / "sweep.png")


def test_output_cannot_overwrite_swept_bundle(bundle, scenes):
    with pytest.raises(fpn_trt.InputError, match="overwrite"):
        fpn_trt.sweep(bundle, *scenes, max_ap_drop=1, output=bundle)


def test_selection_rejects_too_few_images(bundle):
    with pytest.raises(fpn_trt.InputError, match="at least 6 images"):
        fpn_trt.sweep(bundle, make_images(5), max_ap_drop=1)


def test_selection_rejects_split_without_objects(bundle, scenes, tmp_path):
    fields = json.loads(scenes[1].read_text())
    (tmp_path / "one.json").write_text(json.dumps(fields | {"annotations": fields["annotations"][:1]}))
    with pytest.raises(fpn_trt.InputError, match="only 1 of the 12 images"):
        fpn_trt.sweep(bundle, scenes[0], tmp_path / "one.json", max_ap_drop=1)
