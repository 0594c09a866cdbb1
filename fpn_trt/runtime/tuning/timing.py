"""Compare the speed of two executors. Measurements alternate, so that a drifting GPU clock affects both alike."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fpn_trt.executors.interface import Executor
from fpn_trt.executors.runner import GpuRunner
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.transfer import TorchTransfer
from fpn_trt.utils.aliases import Shape

# Of two equally fast executors, one wins this many rounds with a probability of 0.4%.
ROUND_COUNT, MIN_WIN_COUNT = 15, 13
MIN_GAIN = 0.005  # As a fraction of the baseline's time.
ROUND_MS = 5.0

type Timer = Callable[[], float]  # Returns the milliseconds of one call.


class Comparison(NamedTuple):
    """The median milliseconds of two executors."""

    baseline_ms: float
    candidate_ms: float
    is_faster: bool  # Whether the candidate's gain is too consistent to be noise.


def compare_timers(baseline: Timer, candidate: Timer) -> Comparison:
    """Call both timers `ROUND_COUNT` times, in alternating order."""
    rounds = []
    for index in range(ROUND_COUNT):
        rounds.append((baseline(), candidate()) if index % 2 else (candidate(), baseline())[::-1])
    baseline_ms, candidate_ms = map(statistics.median, zip(*rounds, strict=True))
    win_count = sum(second < first for first, second in rounds)
    return Comparison(
        baseline_ms, candidate_ms, win_count >= MIN_WIN_COUNT and candidate_ms < (1 - MIN_GAIN) * baseline_ms
    )


def compare_executors(baseline: Executor, candidate: Executor, platform: Platform, inputs: Tensor) -> Comparison:
    """Time both executors on the NCHW `inputs`. Their kernels must be loaded."""
    with torch.cuda.device(platform.device):
        return compare_timers(*(_create_timer(executor, platform, inputs) for executor in (baseline, candidate)))


def prepare_replay(executor: Executor, platform: Platform, inputs: Tensor) -> Callable[[], None]:
    """Return a function that enqueues `executor` on the NCHW `inputs` as a call does: in a CUDA graph if it can."""
    runner = GpuRunner(executor, platform.device, platform.device_info, len(inputs))
    shape: Shape = len(inputs), inputs.shape[2], inputs.shape[3]
    inputs = executor.input.quantize(inputs.to(platform.device))

    def run(write_input: Callable[[Tensor], object]) -> None:
        with runner:
            runner.run(shape, write_input, list)

    for _ in range(2):  # The second call at a shape captures its graph. Later calls find the input still in place.
        run(partial(TorchTransfer(runner.workspace, executor.input).write_batch, inputs))
    return partial(run, id)


def _create_timer(executor: Executor, platform: Platform, inputs: Tensor) -> Timer:
    replay = prepare_replay(executor, platform, inputs)
    return partial(_time_replays, replay, max(1, round(ROUND_MS / _time_replays(replay, 1))))


def _time_replays(replay: Callable[[], None], call_count: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    replay()  # It replaces the other executor's weights in L2, and keeps the GPU busy while the host enqueues more.
    start.record()
    for _ in range(call_count):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / call_count
