"""The interface through which a tuner replaces the cost model's choice, and the configs that a tuner tries."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fpn_trt.kernels.conv.configs import ConvConfig, ConvProblem, fit_config, make_tma_config, split_warps
from fpn_trt.kernels.conv.cost_model import LaunchPlan


class PlanChoice(NamedTuple):
    """The configs of one convolution or fused bottleneck, and the plan for one call's size."""

    candidates: Sequence[ConvConfig]  # These are compiled ahead of time.
    best: LaunchPlan
    problem: ConvProblem | None = None  # None for a bottleneck.


type PlanOverride = Callable[[PlanChoice], PlanChoice]

TMA_CONFIGS = [
    *(make_tma_config(*tile, num_warps=8) for tile in [(128, 256), (256, 128), (128, 128)]),
    *(make_tma_config(*tile) for tile in [(64, 256), (64, 128), (64, 64)]),
    *(make_tma_config(*tile, programs_per_sm=2) for tile in [(128, 128), (64, 128), (128, 64), (64, 64)]),
    make_tma_config(128, 128, consumer_count=2),
    make_tma_config(128, 256, num_warps=8, split_k=2),
    make_tma_config(128, 128, num_warps=8, split_k=2),
]
# Each fits in 99 KiB of shared memory. Every convolution compiles its own copy, so the list is short.
_PORTABLE_CONFIGS = [
    ConvConfig(128, 128, num_warps=8, num_stages=3),
    ConvConfig(128, 64, block_k_bytes=64),
    ConvConfig(64, 128, num_stages=3),
    ConvConfig(64, 128, num_stages=3, split_k=2),
]


def list_tuning_configs(choice: PlanChoice) -> list[ConvConfig]:
    """Return the configs to time against `choice.best`: the default candidates, then other tiles of their kernel."""
    problem, configs = choice.problem, list(choice.candidates)
    if problem and not problem.has_predictor:  # A fused predictor fixes the tile's width.
        if configs[0].use_tma:
            configs += filter(_is_launchable_with_tma, (fit_config(config, problem) for config in TMA_CONFIGS))
        elif not problem.downsample:  # Its second main loop needs more shared memory.
            fitted = [fit_config(config, problem) for config in _PORTABLE_CONFIGS]
            configs += map(split_warps, fitted) if configs[0].use_mma_sync else fitted
    return [config for config in dict.fromkeys(configs) if LaunchPlan(config) != choice.best]


def _is_launchable_with_tma(config: ConvConfig) -> bool:
    """Return whether the output buffer of `config` leaves shared memory for a pipeline of at least two stages."""
    return config.num_stages > 1


def override_plan(configs: Sequence[ConvConfig], selected: ConvConfig | None, choice: PlanChoice) -> PlanChoice:
    """Return `choice` with `configs` among its candidates, and with `selected` as its plan unless that is None."""
    candidates = [*dict.fromkeys([*choice.candidates, *configs])]
    return choice._replace(candidates=candidates, best=LaunchPlan(selected) if selected else choice.best)
