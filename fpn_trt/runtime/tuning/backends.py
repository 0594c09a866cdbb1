"""Time an engine against the native backend."""

import logging
from collections.abc import Callable, Iterable

import torch

from fpn_trt.errors import EngineError
from fpn_trt.executors.interface import Executor
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.graph.probes import make_probe_images
from fpn_trt.runtime.dispatch_executor import EngineWins
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.tuning import timing
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Shape
from fpn_trt.utils.progress import make_progress_bar

log = logging.getLogger(__name__)


def list_engine_shapes(profiles: Profiles, extra_shapes: Iterable[Shape] = ()) -> list[Shape]:
    """Return the shapes that an engine is tuned for, its largest batch, and the `extra_shapes` that it accepts."""
    shapes = list(profiles.static_shapes)
    if profiles.dynamic:
        _, (_, *size), (max_batch, _, _) = profiles.dynamic
        candidates = [profiles.optimal_shape, (max_batch, size[0], size[1]), *extra_shapes]
        shapes += [shape for shape in candidates if shape[0] <= max_batch and profiles.is_in_dynamic_range(shape[1:])]
    return list(dict.fromkeys(shapes))


def measure_backends(
    engine: Executor,
    native: Executor,
    platform: Platform,
    preprocessing: Preprocessing,
    shapes: Iterable[Shape],
    is_engine_default: Callable[[Shape], bool],
) -> EngineWins:
    """Return, for each of `shapes` that both backends can run, whether `engine` should run it.

    A shape leaves its default backend only for one that is measurably faster.
    """
    engine_wins = {}
    for shape in make_progress_bar("Timing the backends", list(shapes)):
        inputs = make_probe_images(preprocessing, shape[1:])[:1].expand(shape[0], -1, -1, -1)
        default, other = (engine, native) if is_engine_default(shape) else (native, engine)
        try:
            result = timing.compare_executors(default, other, platform, inputs)
        except (torch.OutOfMemoryError, EngineError) as error:  # No call may ever have this shape.
            log.info("The backends are not timed at %s: %s", format_shape(shape), error)
            continue
        engine_wins[shape] = (other if result.is_faster else default) is engine
        message = "At %s, %s takes %.3f ms and %s %.3f ms."
        log.info(message, format_shape(shape), default.name, result.baseline_ms, other.name, result.candidate_ms)
    torch.cuda.empty_cache()  # The largest batch may be far larger than any call.
    return engine_wins


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))
