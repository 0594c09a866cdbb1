"""Rerun crowded tiles with higher limits on detections and proposals.

The caller's detector is never modified: a rerun uses a copy that shares its weights. A tile's result depends only on
that tile, so a resumed run gives the same output as an uninterrupted one.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from fpn_trt.data.host_detections import to_array
from fpn_trt.frameworks.interface import DetectionLimit, HasModuleLimits
from fpn_trt.metrics import CONFIDENT_SCORE
from fpn_trt.modules.detector import CompiledDetector, SpecDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.runtime.streaming.job import ResultFuture, StreamConfig
from fpn_trt.runtime.streaming.scheduler import InferenceStream
from fpn_trt.utils.aliases import Detections
from fpn_trt.utils.torch_internals import shallow_copy

# Several anchors score high on each object, so a top-k or proposal limit truncates long before it has as many objects.
CANDIDATES_PER_OBJECT = 8
# The object counts that reruns provide for. Each one compiles its own NMS kernels and captures its own CUDA graph.
# The maximum bounds NMS's bit matrix, which takes (8 * 2048) ** 2 / 8 bytes, or 34 MB, for each class.
CAPACITIES = (64, 256, 1024, 2048)


class TileLimits:
    """The detector's object capacity for one tile, and copies of the detector with higher capacities."""

    def __init__(self, detector: Detector) -> None:
        self._detector, self._rerun_configs = detector, dict[int, StreamConfig]()
        capacities = [limit.value // _get_count_per_object(limit) for limit in _list_limits(detector)]
        self._capacity = max(1, min(capacities, default=CAPACITIES[-1]))
        # A `forward` that was set on the instance is bound to the original detector, and ignores a copy's limits.
        is_adjustable = isinstance(detector, CompiledDetector | HasModuleLimits) and "forward" not in vars(detector)
        self.max_capacity = max(self._capacity, CAPACITIES[-1]) if is_adjustable else self._capacity

    def open_stream(self) -> InferenceStream:
        """Return a stream like `detector.open_stream()` that reruns each tile that reaches a limit."""
        stream = self._detector.open_stream()
        if enqueue := stream.config.enqueue:
            stream.config = stream.config._replace(enqueue=lambda tiles: self._with_reruns(tiles, enqueue(tiles)))
        elif call := stream.config.call:
            stream.config = stream.config._replace(call=lambda tiles: self._rerun_saturated(tiles, call(tiles)))
        return stream

    def is_at_maximum(self, scores: np.ndarray) -> bool:
        """Return whether a tile with these final `scores` may still have lost objects to a limit."""
        return _count_confident(scores) >= self.max_capacity

    def describe_maximum(self, tile_count: int) -> str:
        """Return the error message for `tile_count` tiles that reached `max_capacity`."""
        return (
            f"{tile_count} of its tiles reached the maximum of {self.max_capacity} confident detections per tile, so "
            "objects may be missing; pass a smaller tile (--tile)."
        )

    def _with_reruns(self, tiles: list[Tensor], future: ResultFuture) -> ResultFuture:
        return _MappedFuture(future, partial(self._rerun_saturated, tiles))

    def _rerun_saturated(self, tiles: list[Tensor], results: list[Detections]) -> list[Detections]:
        """Return `results`, with those of saturated `tiles` replaced by a rerun at a sufficient capacity."""
        results, capacities = list(results), [self._capacity] * len(tiles)
        while True:
            pending = dict[int, Callable[[], list[Detections]]]()
            for index, result in enumerate(results):
                count = _count_confident(to_array(result["scores"]))
                if capacities[index] <= count and capacities[index] < self.max_capacity:
                    capacities[index] = next((value for value in CAPACITIES if value >= 2 * count), self.max_capacity)
                    pending[index] = self._start_rerun(tiles[index], capacities[index])
            if not pending:
                return results
            for index, get_results in pending.items():  # All are enqueued by now, so a GPU does not idle between them.
                (results[index],) = get_results()

    def _start_rerun(self, tile: Tensor, capacity: int) -> Callable[[], list[Detections]]:
        """Start `tile` as a batch of one, which bounds memory, and return a function that waits for its results."""
        if capacity not in self._rerun_configs:
            self._rerun_configs[capacity] = _copy_with_capacity(self._detector, capacity).open_stream().config
        config = self._rerun_configs[capacity]
        if config.enqueue:
            return config.enqueue([tile]).result
        assert config.call is not None
        return partial(config.call, [tile])


class _MappedFuture:
    """A future whose results pass through `function`."""

    def __init__(self, future: ResultFuture, function: Callable[[list[Detections]], list[Detections]]) -> None:
        self._future, self._function = future, function

    def is_ready(self) -> bool:
        return self._future.is_ready()

    def result(self) -> list[Detections]:
        return self._function(self._future.result())


def _count_confident(scores: np.ndarray) -> int:
    return int(np.count_nonzero(scores >= CONFIDENT_SCORE))


def _get_count_per_object(limit: DetectionLimit) -> int:
    return CANDIDATES_PER_OBJECT if limit.counts_candidates else 1


def _list_limits(detector: Detector) -> list[DetectionLimit]:
    if not isinstance(detector, SpecDetector):
        return detector.list_limits() if isinstance(detector, HasModuleLimits) else []

    def assign(path: str, value: int) -> None:
        detector.spec = detector.spec.replace_field(path, value)

    paths = ["detections.limit", "anchors.top_k", *(["proposals.limit"] if detector.spec.proposals else [])]
    return [
        DetectionLimit(attrgetter(path)(detector.spec), path != "detections.limit", partial(assign, path))
        for path in paths
    ]


def _copy_with_capacity(detector: Detector, capacity: int) -> Detector:
    """Return a copy of `detector` whose limits fit `capacity` objects. No limit is lowered.

    A compiled detector's copy shares the runtime, which keeps a CUDA graph for each combination of shape and limits.
    A hybrid detector's limits are attributes of its heads, so its copy shares only the backbone.
    """
    copy: Any = detector.copy_heads() if isinstance(detector, HasModuleLimits) else shallow_copy(detector, {})
    for limit in _list_limits(copy):
        limit.assign(max(limit.value, capacity * _get_count_per_object(limit)))
    return copy
