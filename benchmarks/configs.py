"""Time candidate configs for each convolution of a bundle, inside a CUDA graph of the whole network.

The tables in `kernels/conv/configs.py` are set from this. Each pass gives every convolution one candidate, so that it
finds the caches as the preceding layers leave them. Launches overlap, so a kernel's time is the interval between the
end of its predecessor and its own end.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fpn_trt.bundle import serialization
from fpn_trt.executors.arena import Arena
from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.graph.probes import make_probe_images, make_probe_noise
from fpn_trt.kernels.conv import configs
from fpn_trt.kernels.conv.configs import ConvConfig, ConvProblem
from fpn_trt.kernels.conv.tuning import TMA_CONFIGS
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.launcher import Launcher
from fpn_trt.kernels.launch.precompile import Precompiler
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.metrics import compute_relative_error
from fpn_trt.runtime.pipeline import lower_networks
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.transfer import TorchTransfer
from fpn_trt.schema.options import Options

DEVICE = torch.device("cuda:0")
# "portable" selects from the portable kernel's table, and "tma" from the Hopper kernel's.
PASSES: list[ConvConfig | str] = ["portable", "tma", *TMA_CONFIGS]
SHAPES = [(1, 800, 1344), (8, 800, 1344), (2, 800, 1088), (1, 544, 736), (1, 320, 320)]
REPEAT_COUNT = 5
type Network = Callable[[Workspace], list[Tensor]]


class LabelingLauncher(Launcher):
    """Records the layer that each launch belongs to."""

    def __init__(self, device_info: DeviceInfo) -> None:
        super().__init__(DEVICE, device_info)
        self.labels, self.layer, self.layer_index = list[tuple[str, int]](), "", 0

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **keywords: Any) -> None:
        super().launch(kernel, grid, *arguments, **keywords)
        is_conv2d = "conv2d" in kernel.__name__ or "split_k" in kernel.__name__
        self.layer_index += not is_conv2d
        self.labels.append((self.layer if is_conv2d else kernel.__name__, self.layer_index))


def describe_problem(problem: ConvProblem) -> str:
    conv, geometry = problem.conv, problem.conv.geometry
    flags = [name for name, value in problem._asdict().items() if value and name != "conv"]
    return " ".join([f"{conv.in_channels}>{conv.out_channels} k{geometry.kernel_h}s{geometry.stride}", *flags])


@contextmanager
def force_candidate(candidate: ConvConfig | str, launcher: Any) -> Iterator[None]:
    def get_configs(device_info: DeviceInfo, problem: ConvProblem) -> tuple[ConvConfig, ...]:
        launcher.layer, launcher.layer_index = describe_problem(problem), getattr(launcher, "layer_index", 0) + 1
        if isinstance(candidate, ConvConfig) and configs.can_use_tma(problem):
            config = configs.fit_config(candidate, problem)
            if config.num_stages > 1 and config.block_m * config.block_n <= 4096 * config.num_warps:
                if config.block_n * config.programs_per_sm <= 256:
                    return (config,)
        tma_configs = () if candidate == "portable" else configs.get_tma_configs(problem)
        return tma_configs or configs.get_portable_configs(device_info, problem)

    with mock.patch.object(configs, "get_conv_configs", get_configs):
        yield


def load_networks(bundle: Path, precision: str, device_info: DeviceInfo) -> Callable[[Any], Network]:
    """Return a function that takes a shape, and returns one run of the main network and the per-box ones."""
    definition, _ = serialization.read_bundle(bundle)
    spec, workspace = definition.spec, Workspace(DEVICE, device_info)
    lowered = lower_networks(definition, Options(precision=precision), Platform(DEVICE, "native", device_info, True))
    executors = {
        name: NativeExecutor(graph, DEVICE, device_info, int8_input=name != "main") for name, graph in lowered.items()
    }

    def bind_inputs(shape: Any) -> Network:
        inputs = {}
        for name, executor in executors.items():
            if name == "main":
                inputs[name] = executor.input.allocate(workspace, shape)
                images = make_probe_images(spec.preprocessing, shape[1:])[:1].to(DEVICE).expand(shape[0], -1, -1, -1)
                TorchTransfer(workspace, executor.input).write_batch(images.contiguous(), inputs[name])
            else:
                box_count = shape[0] * (spec.proposals if name == "boxes" else spec.detections).limit
                noise = make_probe_noise((8, executor.input.channels, *spec.poolings[name].size)) / executor.input.scale
                pooled = noise.clamp(-127, 127).to(DEVICE, executor.input.dtype)[torch.arange(box_count) % 8]
                inputs[name] = pooled.contiguous(memory_format=torch.channels_last)
        return lambda target: [y for name, x in inputs.items() for y in executors[name].program.run(x, target, {})]

    return bind_inputs


def time_pass(
    network: Network, candidate: ConvConfig | str, device_info: DeviceInfo
) -> tuple[dict[str, float], list[Tensor]]:
    """Return the microseconds of each layer, summed over equal layers, and the network's outputs."""
    arena, launcher, graph = Arena(DEVICE), LabelingLauncher(device_info), torch.cuda.CUDAGraph()
    workspace = Workspace(DEVICE, device_info, allocator=arena, launcher=launcher)
    with force_candidate(candidate, launcher):
        network(workspace)
        torch.cuda.synchronize()
        arena.grow()
        launcher.labels.clear()
        with torch.cuda.graph(graph):
            outputs = network(workspace)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPEAT_COUNT):
            graph.replay()
        torch.cuda.synchronize()
    events = [event.time_range for event in profile.events() if event.name.endswith("_kernel")]
    events.sort(key=lambda interval: interval.end)
    samples = defaultdict[str, list[float]](lambda: [0.0] * REPEAT_COUNT)
    for index, (event, (layer, _)) in enumerate(zip(events, launcher.labels * REPEAT_COUNT, strict=True)):
        repeat, position = divmod(index, len(launcher.labels))
        duration = event.end - (events[index - 1].end if position else event.start)
        samples[layer][repeat] += duration
        samples["total"][repeat] += duration
    return {layer: round(statistics.median(values), 1) for layer, values in samples.items()}, outputs


def precompile(network: Network, device_info: DeviceInfo) -> None:
    precompiler = Precompiler(DEVICE, device_info)
    for candidate in PASSES:
        with force_candidate(candidate, precompiler):
            network(precompiler.workspace)
    precompiler.load()


def sweep_configs(network: Network, device_info: DeviceInfo) -> dict[str, dict[str, float]]:
    """Return the microseconds by layer and candidate."""
    times, expected = defaultdict[str, dict[str, float]](dict), None
    for candidate in PASSES:
        name = candidate
        if isinstance(candidate, ConvConfig):
            name = f"{candidate.block_m}x{candidate.block_n}p{candidate.programs_per_sm}k{candidate.split_k}"
            name += f"c{candidate.consumer_count}"
        layer_times, outputs = time_pass(network, candidate, device_info)
        expected = expected or [output.float() for output in outputs]
        if not (error := max(map(compute_relative_error, [output.float() for output in outputs], expected))) < 5e-3:
            print(f"{name} differs from the portable kernel by {error:.2g}.")
        for layer, microseconds in layer_times.items():
            times[layer][name] = microseconds
    return times


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    arguments, device_info, results = parser.parse_args(), DeviceInfo.from_device(DEVICE), {}
    bind_inputs = load_networks(arguments.bundle, arguments.precision, device_info)
    precompile(bind_inputs(SHAPES[-1]), device_info)
    for shape in SHAPES:
        results[str(shape)] = times = sweep_configs(bind_inputs(shape), device_info)
        for layer, row in times.items():
            print(shape, layer, *(f"{name} {row[name]}" for name in sorted(row, key=row.__getitem__)[:3]))
        arguments.output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
