"""The sizes and the runs of a call, which are cached, since the GPU is idle while the host computes them."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from fpn_trt.executors.runner import Runner
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import Shape, Size

MAX_CACHED_PLANS = 256


class RunPlan(NamedTuple):
    """One run of the networks."""

    image_slice: slice  # Its images among those of the call.
    shape: Shape  # (batch, padded height, padded width).


class CallPlan(NamedTuple):
    input_sizes: Sequence[Size]
    resized_sizes: Sequence[Size]
    runs: Sequence[RunPlan]


class CallPlanner:
    """Plans the calls with one `spec`. `plan_call` takes a tuple of the images' (channels, height, width) shapes."""

    def __init__(self, spec: DetectorSpec, runner: Runner, check_size: Callable[[Size], object]) -> None:
        self.spec = spec
        # The settings that are constants in a captured graph.
        self.graph_key = repr((spec.anchors.top_k, spec.anchors.coding, spec.proposals, spec.detections))
        self.plan_call = lru_cache(MAX_CACHED_PLANS)(partial(_plan_call, spec.preprocessing, runner, check_size))


def _plan_call(
    preprocessing: Preprocessing,
    runner: Runner,
    check_size: Callable[[Size], object],
    image_shapes: tuple[Sequence[int], ...],
) -> CallPlan:
    input_sizes = tuple((height, width) for _, height, width in image_shapes)
    resized_sizes = [preprocessing.get_resized_size(*size) for size in input_sizes]
    runs = plan_runs(runner, check_size, len(input_sizes), preprocessing.get_padded_size(resized_sizes))
    return CallPlan(input_sizes, resized_sizes, runs)


def plan_runs(runner: Runner, check_size: Callable[[Size], object], image_count: int, size: Size) -> list[RunPlan]:
    """Check the padded `size`, and return the runs that `image_count` images of that size need."""
    check_size(size)
    return [RunPlan(batch, (batch.stop - batch.start, *size)) for batch in runner.split_batch(image_count, size)]
