"""The native executor, which runs a `Program`. It accepts any shape without per-shape setup."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Self

import torch
from torch import Tensor

from fpn_trt.executors.interface import Execution, InputFormat, PreparedRun, infer_precision
from fpn_trt.executors.native.program import Program
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.kernels.conv.tuning import PlanOverride, override_plan
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.kernel_store import KERNEL_STORE
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import Shape, Size

type LayerConfigs = dict[str, ConvConfig]  # By the name of a step's first output.
type TunedConfigs = Mapping[Shape, LayerConfigs]  # By input shape. Absent shapes and layers use the cost model.


class NativeExecutor:
    name = "the native backend"

    def __init__(
        self, lowered: LoweredNetwork, device: torch.device, device_info: DeviceInfo | None, *, int8_input: bool = False
    ) -> None:
        """Create the program. If `device_info` is None, torch's operators run every layer."""
        self.executions = [Execution("native" if device_info else "pytorch", infer_precision(lowered.graph))]
        self.program = Program(lowered.graph, device, device_info, int8_input=int8_input)
        self.input = InputFormat.from_lowered(lowered)
        if self.program.input_scale:
            self.input = self.input._replace(dtype=torch.int8, scale=self.program.input_scale)
        self.sample_shapes: list[Shape] = [(1, lowered.examples.shape[2], lowered.examples.shape[3])]
        self.tuned_configs: TunedConfigs = {}
        self._callback: Callable[[str, Tensor], object] | None = None

    def replace_configs(self, configs: TunedConfigs, callback: Callable[[str, Tensor], object] | None = None) -> Self:
        """Return an executor with the same weights and `configs`. `callback` receives the input and each new tensor."""
        executor = copy.copy(self)
        executor.tuned_configs, executor._callback = configs, callback
        return executor

    def get_batch_size(self, count: int, size: Size) -> int:
        return count

    def prepare(self, shape: Shape) -> PreparedRun:
        uploaded, overrides = dict[str, Tensor](), self._get_plan_overrides(shape)
        program, callback = self.program, self._callback

        def enqueue(images: Tensor, workspace: Workspace) -> list[Tensor]:
            if KERNEL_STORE.is_compiling:
                from fpn_trt.kernels.launch.precompile import compile_missing_kernels  # Imports Triton.

                compile_missing_kernels(workspace, partial(program.run, images, uploaded={}, plan_overrides=overrides))
            if callback:
                callback(program.input, images)
            return program.run(images, workspace, uploaded, callback, overrides)

        if not (program.needs_warm_up or KERNEL_STORE.is_compiling):
            return PreparedRun(enqueue, "first run")
        return PreparedRun(enqueue, "if it recurs" if program.is_capturable else "never")

    def _get_plan_overrides(self, shape: Shape) -> dict[str, PlanOverride]:
        """Select the configs of `shape`. Those of all shapes become candidates, so that a sample run compiles them."""
        selected, by_layer = self.tuned_configs.get(shape, {}), dict[str, list[ConvConfig]]()
        for configs in self.tuned_configs.values():
            for layer, config in configs.items():
                by_layer.setdefault(layer, []).append(config)
        return {layer: partial(override_plan, configs, selected.get(layer)) for layer, configs in by_layer.items()}
