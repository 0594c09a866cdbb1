"""Which configs a tuner keeps, for injected timings and errors, and that later starts use them."""

from dataclasses import replace

import pytest
import torch

import fpn_trt
from fpn_trt.bundle.serialization import read_bundle
from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.precompile import Precompiler
from fpn_trt.runtime import accuracy, executor_selection
from fpn_trt.runtime.accuracy import Reference
from fpn_trt.runtime.pipeline import open_pipeline
from fpn_trt.runtime.tuning import tuner
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from tests.support.assertions import assert_equal_results, assert_same_detections
from tests.support.devices import KERNEL_DEVICE_INFO, NATIVE_PLATFORM
from tests.support.images import make_images
from tests.support.processes import ROOT
from tests.support.tuning import inject_timings, lower_residual_block

SHAPE, FIRST, SECOND = (2, 8, 8), {"layer": ConvConfig(64, 64)}, {"layer": ConvConfig(128, 64)}


@pytest.fixture(scope="module")
def lowered():
    return lower_residual_block()


@pytest.fixture
def tune(lowered, empty_cache, monkeypatch):
    """Return a function that tunes with values for (default, FIRST, SECOND), and returns a new start's configs."""
    monkeypatch.setattr(executor_selection, "precompile_executors", lambda *_: None)
    monkeypatch.setattr(tuner, "search_configs", lambda *_: [FIRST, SECOND])

    def run_tuner(milliseconds, errors=(1e-3,) * 3, shape=SHAPE):
        def get_index(executor):
            return [{}, FIRST, SECOND].index(executor.tuned_configs.get(shape, {}))

        inject_timings(monkeypatch, lambda executor, _: milliseconds[get_index(executor)])
        monkeypatch.setattr(accuracy, "measure_error", lambda executor, *_: errors[get_index(executor)])
        native = executor_selection.create_native_executor(lowered, NATIVE_PLATFORM)
        tuner.tune_configs(
            "main", native, lowered, NATIVE_PLATFORM, [shape], lambda size: Reference(torch.zeros(1, 3, *size), [])
        )
        return executor_selection.create_native_executor(lowered, NATIVE_PLATFORM).tuned_configs

    return run_tuner


@pytest.mark.parametrize(
    ("milliseconds", "expected"),
    [((1, 0.9, 0.8), SECOND), ((1, 0.8, 0.9), FIRST), ((1, 1.1, 0.9), SECOND), ((1, 1, 1.1), {})],
)
def test_tune_configs_stores_only_fastest_whole_network(tune, milliseconds, expected):
    assert tune(milliseconds) == {SHAPE: expected}


@pytest.mark.parametrize("errors", [(1e-3, 1e-3, 0.02), (0.04, 0.04, 0.06), (1e-3, 1e-3, float("inf"))])
def test_tune_configs_discards_faster_proposal_when_it_is_inaccurate(tune, errors, caplog):
    assert tune((1, 0.9, 0.5), errors) == {SHAPE: FIRST}
    assert "discards faster configs" in caplog.text


def test_tune_configs_keeps_earlier_result_when_nothing_beats_it(tune):
    tune((1, 1, 0.8))
    assert tune((1, 0.8, 0.8)) == {SHAPE: SECOND}


def test_tune_configs_keeps_results_of_other_shapes(tune):
    tune((1, 0.9, 1))
    assert tune((1, 1, 0.9), shape=(1, 8, 8)) == {SHAPE: FIRST, (1, 8, 8): SECOND}


def test_tuned_configs_are_not_used_on_another_gpu(tune, lowered):
    tune((1, 0.9, 1))
    platform = replace(NATIVE_PLATFORM, device_info=DeviceInfo(KERNEL_DEVICE_INFO.compute_capability, 7))
    assert executor_selection.create_native_executor(lowered, platform).tuned_configs == {}


def test_list_tuning_shapes_has_each_size_at_smallest_and_largest_batch():
    options = Options(shapes=[(64, 96), (32, 32)], max_batch=4)
    assert tuner.list_tuning_shapes(Preprocessing(), options) == [(1, 64, 96), (4, 64, 96), (1, 32, 32), (4, 32, 32)]


@pytest.mark.parametrize("family", ["mask", "keypoint", "detectron2_cascade"])
def test_list_box_shapes_matches_shapes_that_pipeline_runs(family, monkeypatch):
    definition, options = read_bundle(ROOT / f"tests/fixtures/format_2/{family}.fpn")
    pipeline_shapes, prepare = set(), NativeExecutor.prepare

    def record_shape(executor, shape):
        pipeline_shapes.add(shape)
        return prepare(executor, shape)

    monkeypatch.setattr(NativeExecutor, "prepare", record_shape)
    pipeline = open_pipeline(definition, options, replace(NATIVE_PLATFORM, device=torch.device("cpu")))
    pipeline.launch_all_kernels(Precompiler(torch.device("cpu"), KERNEL_DEVICE_INFO).workspace)
    for name in definition.spec.poolings:
        assert set(tuner.list_box_shapes(definition.spec, name, [(1, 256, 256)])) <= pipeline_shapes


@pytest.mark.gpu
@pytest.mark.slow
def test_tuned_detector_matches_default_and_gives_equal_bits_in_each_start(bundle, empty_cache, monkeypatch):
    """Every proposal is declared faster, so that the starts run tuned configs."""
    options, images = {"backend": "native", "shapes": [(192, 256)], "max_batch": 1}, make_images(1, "cuda", (192, 256))
    expected = fpn_trt.load(bundle, **options)(images)
    inject_timings(monkeypatch, lambda executor, shape: 1 / (1 + len(executor.tuned_configs[shape])))
    monkeypatch.setattr(tuner.conv_search, "MIN_LAYER_GAINS", [-float("inf")])

    tuner.tune_detector(read_bundle(bundle)[0], Options(shapes=options["shapes"], max_batch=1), NATIVE_PLATFORM)
    first, second = (fpn_trt.load(bundle, **options) for _ in range(2))
    assert first.get_runtime().executor.tuned_configs[1, 192, 256]
    assert_same_detections(first(images), expected)
    assert_equal_results(second(images), first(images))
