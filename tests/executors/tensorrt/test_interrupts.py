"""Real signals, delivered inside the callbacks of TensorRT for RTX's builder."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tqdm import tqdm

from fpn_trt.executors.tensorrt import bindings, builder
from fpn_trt.executors.tensorrt.interrupts import defer_interrupts
from fpn_trt.models import tiny
from fpn_trt.runtime import executor_selection
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from tests.support.devices import needs_rtx
from tests.support.engines import ADA_PLATFORM, MIN_PLAN_BYTES, build_ada_plan
from tests.support.models import lower_backbone

CALLBACKS = ["log", "phase_start", "step_complete", "phase_finish"]


@pytest.fixture(autouse=True)
def default_signal_handlers():
    """Install Python's SIGINT handler, which a background process lacks, and restore both handlers afterwards."""
    originals = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in originals.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def lowered():
    return lower_backbone(tiny.detector(), use_fp16=True, native_io=True)


def signal_in_callback(monkeypatch, callback_name, signal_number=signal.SIGINT):
    """Raise the signal once, when the build first calls `callback_name` after the progress monitor is created."""
    create_monitor, pending_signals = builder._create_progress_monitor, [signal_number]

    def create_signaling_monitor(*arguments):
        monitor = create_monitor(*arguments)
        owner_class = type(bindings.get_logger() if callback_name == "log" else monitor)
        callback = getattr(owner_class, callback_name)

        def signal_and_call(*callback_arguments):
            if pending_signals:
                signal.raise_signal(pending_signals.pop())
            return callback(*callback_arguments)

        monkeypatch.setattr(owner_class, callback_name, signal_and_call)
        return monitor

    monkeypatch.setattr(builder, "_create_progress_monitor", create_signaling_monitor)


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize("callback_name", CALLBACKS)
def test_build_plan_raises_keyboard_interrupt_for_sigint_in_callback(lowered, callback_name, monkeypatch, capfd):
    signal_in_callback(monkeypatch, callback_name)
    with pytest.raises(KeyboardInterrupt):
        build_ada_plan(lowered)
    assert "Exception caught" not in capfd.readouterr().err


@needs_rtx
@pytest.mark.slow
def test_build_plan_stops_early_after_sigint(lowered, monkeypatch):
    steps = []
    monkeypatch.setattr(tqdm, "update", lambda _: steps.append(None))
    build_ada_plan(lowered)
    full_step_count = len(steps)
    steps.clear()
    signal_in_callback(monkeypatch, "phase_start")
    with pytest.raises(KeyboardInterrupt):
        build_ada_plan(lowered)
    assert len(steps) < full_step_count


@needs_rtx
@pytest.mark.slow
def test_build_plan_raises_exception_of_custom_sigterm_handler(lowered, monkeypatch):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    signal_in_callback(monkeypatch, "log", signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        build_ada_plan(lowered)


@needs_rtx
@pytest.mark.slow
def test_build_plan_finishes_when_custom_handler_does_not_raise(lowered, monkeypatch):
    received = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    signal_in_callback(monkeypatch, "phase_start")
    assert len(build_ada_plan(lowered)) > MIN_PLAN_BYTES
    assert received == [signal.SIGINT]


@needs_rtx
@pytest.mark.slow
def test_auto_backend_does_not_fall_back_to_native_after_sigint(lowered, monkeypatch):
    monkeypatch.setattr(
        executor_selection, "require_tensorrt", lambda *_: None
    )  # It needs a GPU, which the build does not.
    monkeypatch.setattr(executor_selection, "_create_tensorrt_executor", lambda *_, **__: build_ada_plan(lowered))
    signal_in_callback(monkeypatch, "step_complete")
    with pytest.raises(KeyboardInterrupt):
        executor_selection.create_auto_engine(lowered, ADA_PLATFORM, Options(), Preprocessing())


def test_defer_interrupts_restores_handler_after_interrupt():
    with pytest.raises(KeyboardInterrupt), defer_interrupts():
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_defer_interrupts_passes_interrupt_to_outermost_block_when_nested():
    with pytest.raises(KeyboardInterrupt), defer_interrupts() as interrupts, defer_interrupts():
        signal.raise_signal(signal.SIGINT)
    assert len(interrupts) == 1


def test_defer_interrupts_runs_block_on_worker_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(defer_interrupts()(sum), [1, 2]).result() == 3
