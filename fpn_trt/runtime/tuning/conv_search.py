"""Find the fastest config for each convolution of a network, at one input shape.

Each pass gives every layer another candidate and runs the whole network, so that a layer finds the L2 cache as its
predecessors leave it. Events between the layers time them. Those events prevent launches from overlapping, so the
result is only a proposal, which must then beat the default in a comparison without them.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fpn_trt.executors.native.executor import LayerConfigs, NativeExecutor
from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.kernels.conv.tuning import PlanChoice, list_tuning_configs
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.tuning.timing import prepare_replay
from fpn_trt.utils.aliases import Shape

log = logging.getLogger(__name__)
REPEAT_COUNT = 9
# The gains that a layer must show. Small ones are often noise, or are lost once launches overlap, so each threshold
# gives one proposal.
MIN_LAYER_GAINS = (0.1, 0.02)

type LayerTimes = Mapping[str, float]  # Milliseconds, by layer.


def list_layer_candidates(native: NativeExecutor, shape: Shape, workspace: Workspace) -> dict[str, list[ConvConfig]]:
    """Return the alternatives to each layer's default plan at `shape`. `workspace` need not launch anything."""
    candidates = {}

    def record(layer: str, choice: PlanChoice) -> PlanChoice:
        candidates[layer] = list_tuning_configs(choice)
        return choice

    overrides = {step.outputs[0]: partial(record, step.outputs[0]) for step in native.program.steps}
    native.program.run(native.input.allocate(workspace, shape), workspace, {}, plan_overrides=overrides)
    return candidates


def list_passes(candidates: Mapping[str, Sequence[ConvConfig]]) -> list[LayerConfigs]:
    """Return the fewest passes that together try every candidate of every layer."""
    return [
        {layer: configs[index] for layer, configs in candidates.items() if index < len(configs)}
        for index in range(max(map(len, candidates.values()), default=0))
    ]


def propose_configs(
    passes: Sequence[LayerConfigs], time_pass: Callable[[LayerConfigs], LayerTimes]
) -> list[LayerConfigs]:
    """Return the distinct, non-empty selections of each layer's fastest config, the smallest selection first."""
    ratios: dict[str, dict[ConvConfig, float]] = {}  # Of each config's time to the default plan's.
    before, *pass_times, after = map(time_pass, [{}, *passes, {}])  # The GPU's clock may still be rising at first.
    for configs, times in zip(passes, pass_times, strict=True):
        for layer, config in configs.items():
            ratios.setdefault(layer, {})[config] = times[layer] / min(before[layer], after[layer])
    fastest = {layer: min(by_config, key=by_config.__getitem__) for layer, by_config in ratios.items()}
    proposals: list[LayerConfigs] = []
    for min_gain in MIN_LAYER_GAINS:
        proposal = {layer: config for layer, config in fastest.items() if ratios[layer][config] < 1 - min_gain}
        if proposal and proposal not in proposals:
            proposals.append(proposal)
    return proposals


def time_layers(native: NativeExecutor, platform: Platform, inputs: Tensor, configs: LayerConfigs) -> LayerTimes:
    """Return the median milliseconds of each step of `native` on the NCHW `inputs`, with `configs`."""
    layers = [step.outputs[0] for step in native.program.steps]
    # An external event is recorded by each replay of a CUDA graph.
    events = {name: torch.cuda.Event(enable_timing=True, external=True) for name in [native.program.input, *layers]}

    def record_event(name: str, _: Tensor) -> None:
        if name in events:
            events[name].record()

    executor = native.replace_configs({(len(inputs), inputs.shape[2], inputs.shape[3]): configs}, record_event)
    with torch.cuda.device(platform.device):
        replay, samples = prepare_replay(executor, platform, inputs), []
        for _ in range(REPEAT_COUNT):
            replay()
            replay()  # The first keeps the GPU busy while the host launches this one.
            events[layers[-1]].synchronize()
            samples.append([start.elapsed_time(end) for start, end in pairwise(events.values())])
    return dict(zip(layers, np.median(samples, axis=0).tolist(), strict=True))
