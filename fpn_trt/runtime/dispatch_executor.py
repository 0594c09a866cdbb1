"""The executor of backend="auto" where an engine and the native backend each run some shapes."""

import math
from collections.abc import Mapping

from fpn_trt.executors.interface import Executor, PreparedRun
from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.executors.tensorrt.executor import TensorRtExecutor
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.utils.aliases import Shape, Size

type EngineWins = Mapping[Shape, bool]  # For each timed shape, whether the engine is the faster backend.


class DispatchExecutor:
    """Dispatches each timed shape to its faster backend.

    Another shape in the engine's profiles follows the timed shape with the nearest pixel count or, if there is none,
    goes to the engine. With `prefer_native` it goes to the native executor, as all shapes outside the profiles do.
    """

    def __init__(
        self,
        engine: TensorRtExecutor,
        native: NativeExecutor,
        engine_wins: EngineWins,
        *,
        prefer_native: bool,
        native_sample_shape: Shape | None = None,
    ) -> None:
        """`native_sample_shape` is for a network that accepts only one size, and must be dispatched to `native`."""
        self.engine, self.native, self.input = engine, native, native.input
        self._engine_wins, self._prefer_native = engine_wins, prefer_native
        self.name = f"{engine.name} and {native.name}"
        self.executions = [*engine.executions, *native.executions]
        self.sample_shapes = [
            next((shape for shape, is_faster in engine_wins.items() if is_faster), engine.profiles.optimal_shape),
            native_sample_shape or (1, *_get_size_outside_profiles(engine.profiles)),
        ]

    def select_executor(self, shape: Shape) -> Executor:
        profiles, engine_wins = self.engine.profiles, self._engine_wins
        if shape not in profiles.static_shapes and not profiles.is_in_dynamic_range(shape[1:]):
            return self.native
        if shape not in engine_wins:
            if self._prefer_native or not engine_wins:
                return self.native if self._prefer_native else self.engine
            pixel_count = math.prod(shape)
            shape = min(engine_wins, key=lambda timed: abs(math.log(math.prod(timed) / pixel_count)))
        return self.engine if engine_wins[shape] else self.native

    def get_batch_size(self, count: int, size: Size) -> int:
        return self.select_executor((count, *size)).get_batch_size(count, size)

    def prepare(self, shape: Shape) -> PreparedRun:
        return self.select_executor(shape).prepare(shape)


def _get_size_outside_profiles(profiles: Profiles) -> Size:
    max_height = max(max_shape[1] for _, _, max_shape in profiles.get_shape_ranges())
    return max_height + 64 - max_height % 64, 128
