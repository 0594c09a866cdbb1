"""The backend that "auto" selects for each shape, for injected timings. No engine is built or run."""

from dataclasses import replace

import pytest
import torch

from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.executors.tensorrt import bindings
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.runtime import accuracy, executor_selection
from fpn_trt.runtime.accuracy import Reference
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.tuning import tuner
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils import cache
from tests.support.tuning import inject_timings, lower_residual_block, make_engine_stub

ADA = Platform(torch.device("cpu"), "auto", DeviceInfo(89, 58), use_conv_kernels=True)
HOPPER = replace(ADA, device_info=DeviceInfo(90, 132))
ONE_IMAGE, FULL_BATCH, OPTIONS = (1, 64, 96), (8, 64, 96), Options(shapes=[(64, 96)])
DYNAMIC_PROFILES = Profiles(((1, 32, 32), ONE_IMAGE, (8, 128, 128)))


@pytest.fixture(scope="module")
def lowered():
    return lower_residual_block()


class Machine:
    """Starts and tunes a network. The native backend takes 1 ms, and the engine `engine_ms[batch_size]`."""

    def __init__(self, lowered, monkeypatch):
        self.lowered, self.engine, self.engine_count = lowered, make_engine_stub(DYNAMIC_PROFILES), 0
        self.engine_ms, self.engine_error, self.version = {1: 0.5, 8: 0.5}, 0.0, "1"
        self.timed_shapes = inject_timings(monkeypatch, self.get_milliseconds)
        monkeypatch.setattr(executor_selection, "create_auto_engine", self.create_engine)
        monkeypatch.setattr(executor_selection, "precompile_executors", lambda *_: None)
        monkeypatch.setattr(accuracy, "measure_error", lambda *_: self.engine_error)
        monkeypatch.setattr(bindings, "is_installed", lambda: True)
        monkeypatch.setattr(bindings, "get_version", lambda: self.version)
        monkeypatch.setattr("fpn_trt.executors.native.program.Program.has_kernels_for_all_layers", True)

    def get_milliseconds(self, executor, shape):
        if shape[0] not in self.engine_ms:
            raise torch.OutOfMemoryError
        return self.engine_ms[shape[0]] if executor is self.engine else 1.0

    def create_engine(self, *_):
        self.engine_count += 1
        return self.engine

    def start(self, platform=ADA, shapes=(ONE_IMAGE, FULL_BATCH)):
        """Return those of `shapes` that a new start runs on the engine."""
        executor = executor_selection.create_main_executor(self.lowered, platform, OPTIONS, Preprocessing())
        if isinstance(executor, NativeExecutor):
            return []
        return [shape for shape in shapes if executor.select_executor(shape) is self.engine]

    def tune(self, platform):
        native = executor_selection.create_native_executor(self.lowered, platform)
        reference = Reference(torch.zeros(1, 3, 64, 96), [])
        tuner.tune_backends(native, self.lowered, platform, OPTIONS, Preprocessing(), lambda _: reference)


@pytest.fixture
def machine(lowered, empty_cache, monkeypatch):
    return Machine(lowered, monkeypatch)


@pytest.mark.parametrize(
    ("engine_ms", "expected"),
    [({1: 0.5, 8: 1.0}, [ONE_IMAGE, FULL_BATCH]), ({1: 2, 8: 0.5}, [FULL_BATCH]), ({1: 2, 8: 2}, [])],
)
def test_auto_selects_faster_backend_for_each_shape(machine, engine_ms, expected):
    machine.engine_ms = engine_ms
    assert machine.start() == expected


def test_auto_remembers_choice_when_timings_change(machine):
    machine.engine_ms = {1: 2, 8: 0.5}
    machine.start()
    machine.engine_ms = {1: 0.5, 8: 2}
    assert machine.start() == [FULL_BATCH]
    assert machine.timed_shapes == [ONE_IMAGE, FULL_BATCH]


def test_auto_loads_no_engine_once_native_backend_has_won_every_shape(machine):
    machine.engine_ms = {1: 2, 8: 2}
    machine.start()
    machine.start()
    assert machine.engine_count == 1


def test_auto_times_again_with_another_tensorrt_version(machine):
    machine.engine_ms = {1: 2, 8: 2}
    machine.start()
    machine.engine_ms, machine.version = {1: 0.5, 8: 2}, "2"
    assert machine.start() == [ONE_IMAGE]


def test_auto_dispatches_untimed_shape_like_nearest_timed_one_inside_profiles(machine):
    machine.engine_ms = {1: 2, 8: 0.5}
    assert machine.start(shapes=[(2, 64, 64), (4, 96, 96), (8, 256, 256)]) == [(4, 96, 96)]


def test_auto_skips_timing_of_batch_that_exceeds_memory(machine):
    machine.engine_ms = {1: 2}
    assert machine.start() == []


def test_auto_does_not_time_when_cache_is_read_only(machine, monkeypatch):
    monkeypatch.setattr(cache, "is_writable", lambda: False)
    machine.engine_ms = {1: 2, 8: 2}
    assert machine.start() == [ONE_IMAGE, FULL_BATCH]
    assert machine.timed_shapes == []


def test_auto_uses_stored_choice_when_cache_is_read_only(machine, monkeypatch):
    machine.engine_ms = {1: 2, 8: 0.5}
    machine.start()
    monkeypatch.setattr(cache, "is_writable", lambda: False)
    assert machine.start() == [FULL_BATCH]


def test_auto_builds_no_engine_on_hopper_without_tuning(machine):
    assert machine.start(HOPPER) == []
    assert machine.engine_count == 0


def test_tune_backends_moves_only_faster_timed_shapes_to_engine_on_hopper(machine):
    machine.engine_ms = {1: 1.0, 8: 0.5}
    machine.tune(HOPPER)
    assert machine.start(HOPPER, [ONE_IMAGE, FULL_BATCH, (7, 64, 96)]) == [FULL_BATCH]


def test_tune_backends_keeps_earlier_choice_on_tie(machine):
    machine.engine_ms = {1: 2, 8: 0.5}
    machine.start()
    machine.engine_ms = {1: 1.0, 8: 1.0}
    machine.tune(ADA)
    assert machine.start() == [FULL_BATCH]


def test_tune_backends_rejects_faster_engine_when_it_is_inaccurate(machine):
    machine.engine_error = 0.5
    machine.tune(ADA)
    assert machine.start() == []
