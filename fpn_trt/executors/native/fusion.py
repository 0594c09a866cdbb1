"""Fuse adjacent convolutions into one launch, and sort the steps."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from typing import Any

import torch

from fpn_trt.executors.native.steps import Bottleneck, Convolution, Step
from fpn_trt.kernels.conv import bottleneck_configs, configs
from fpn_trt.kernels.conv.params import POINTWISE, BottleneckParams, ConvParams
from fpn_trt.kernels.launch.device_info import DeviceInfo

type Fusion = tuple[Step, ...] | None  # The fused step, then the other steps that it absorbs.


def fuse_steps(steps: list[Step], outputs: Collection[str], device_info: DeviceInfo) -> list[Step]:
    """`steps` are in topological order, and so is the result."""
    for try_fusion in _fuse_downsample, _fuse_bottleneck, _fuse_predictor:
        graph = _StepGraph(steps, outputs)
        for step in steps:
            if isinstance(step, Convolution) and step.is_fusible and id(step) not in graph.replacements:
                if fusion := try_fusion(step, graph, device_info):
                    graph.replace(step, *fusion)
        steps = graph.get_steps()
    plans = [steps]
    for reverse in False, True:
        with suppress(CycleError):  # Each of two groups needs a result of the other.
            plans.append(sort_topologically(_group_launches(steps, reverse=reverse)))
    return min(plans, key=len)


class _StepGraph:
    def __init__(self, steps: list[Step], outputs: Collection[str]) -> None:
        self._steps, self.replacements = steps, dict[int, Step | None]()
        self._producers = {name: step for step in steps for name in step.outputs}
        self._use_counts = Counter([*outputs, *(name for step in steps for name in step.inputs)])

    def get_sole_use_producer(self, name: str) -> Convolution | None:
        """Return the unfused convolution that produces the tensor `name`, if that has one consumer."""
        return self._as_unfused(self._producers.get(name)) if self._use_counts[name] == 1 else None

    def get_consumers(self, name: str) -> list[Convolution]:
        return [step for step in map(self._as_unfused, self._steps) if step and step.sources == (name,)]

    def _as_unfused(self, step: Step | None) -> Convolution | None:
        if not isinstance(step, Convolution) or id(step) in self.replacements:
            return None
        return None if step.residual or not step.is_fusible or step.predictors else step

    def replace(self, step: Step, fused: Step, *absorbed: Step) -> None:
        self.replacements |= {id(step): fused} | {id(other): None for other in absorbed}

    def get_steps(self) -> list[Step]:
        return [kept for step in self._steps if (kept := self.replacements.get(id(step), step))]


def _fuse_downsample(step: Convolution, graph: _StepGraph, device_info: DeviceInfo) -> Fusion:
    """Absorb a 1x1 convolution whose result is only the residual of `step`."""
    branch = graph.get_sole_use_producer(step.residual) if step.residual and not step.upsample_residual else None
    if branch is None or (conv := branch.convs[0]).relu or conv.geometry._replace(stride=1) != POINTWISE:
        return None
    if len({conv.out_dtype, conv.weight.dtype, step.convs[0].weight.dtype}) > 1:
        return None
    return replace(step, residual=branch.sources[0], downsample=conv), branch


def _fuse_bottleneck(step: Convolution, graph: _StepGraph, device_info: DeviceInfo) -> Fusion:
    """Where `step` is a bottleneck's expanding 1x1, absorb the 3x3 before it and any reducing 1x1 after it."""
    expand, producer = step.convs[0], graph.get_sole_use_producer(step.sources[0])
    if not (step.residual and producer) or step.upsample_residual or step.residual == producer.sources[0]:
        return None
    mid = producer.convs[0]

    def has_same_dtype(conv: ConvParams) -> bool:
        return conv.out_dtype == conv.weight.dtype == expand.out_dtype

    can_add_residual = expand.out_dtype == torch.int8 or expand.residual_scale == 1
    if not (expand.geometry == POINTWISE and has_same_dtype(expand) and has_same_dtype(mid) and can_add_residual):
        return None
    if mid.in_channels != mid.out_channels or expand.out_channels != 4 * mid.out_channels:
        return None
    consumers = [
        consumer
        for consumer in graph.get_consumers(step.outputs[0])
        if consumer.convs[0].geometry == POINTWISE and has_same_dtype(consumer.convs[0])
    ]
    for consumer in [*consumers, None]:
        params = BottleneckParams(mid, expand, step.downsample, consumer.convs[0] if consumer else None)
        if bottleneck_configs.get_bottleneck_configs(device_info, params):
            outputs = step.outputs + (consumer.outputs if consumer else ())
            fused = Bottleneck(params, (producer.sources[0], step.residual), outputs)
            return fused, producer, *filter(None, [consumer])
    return None


def _fuse_predictor(step: Convolution, graph: _StepGraph, device_info: DeviceInfo) -> Fusion:
    """Where `step` is an FP16 1x1 to few channels, and its input's only consumer, fuse it into the producer."""
    conv, producer = step.convs[0], graph.get_sole_use_producer(step.sources[0])
    if not producer or step.residual or conv.relu or conv.has_scale or conv.geometry != POINTWISE:
        return None
    if not configs.can_fuse_predictor(device_info, producer.convs[0], conv):
        return None
    return replace(producer, outputs=step.outputs, predictors=(conv,)), producer


def _group_launches(steps: list[Step], *, reverse: bool) -> list[Step]:
    """Merge the steps that have one `group_key` and follow equally many steps with that key.

    Such steps cannot depend on each other. With `reverse`, the steps that they precede are counted instead.
    """
    depths, keys = defaultdict[str, Counter[Hashable]](Counter), dict[int, Hashable]()
    for step in reversed(steps) if reverse else steps:
        upstream, downstream = (step.outputs, step.inputs) if reverse else (step.inputs, step.outputs)
        depth = reduce(Counter.__or__, (depths[name] for name in upstream), Counter[Hashable]())
        if (group_key := getattr(step, "group_key", None)) is not None:
            depth[group_key] += 1
        keys[id(step)] = id(step) if group_key is None else (group_key, depth[group_key])
        depths |= {name: depths[name] | depth for name in downstream}
    groups = defaultdict[Hashable, list[Any]](list)
    for step in steps:
        groups[keys[id(step)]].append(step)
    return [reduce(lambda first, second: first.merge(second), group) for group in groups.values()]


def sort_topologically(steps: list[Step]) -> list[Step]:
    """Return `steps` with each after its producers, and otherwise in their given order."""
    producers = {name: index for index, step in enumerate(steps) for name in step.outputs}
    sorter = TopologicalSorter(
        {index: [producers[name] for name in step.inputs if name in producers] for index, step in enumerate(steps)}
    )
    sorter.prepare()
    ready, ordered = list[int](), []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        ordered.append(steps[index])
    return ordered
