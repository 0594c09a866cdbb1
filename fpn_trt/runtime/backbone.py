"""The runtime of a compiled backbone without heads."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.executors.native.nchw_outputs import NchwOutputLayers
from fpn_trt.graph.definition import BackboneDefinition
from fpn_trt.graph.lower import lower_network
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.call_plan import MAX_CACHED_PLANS, plan_runs
from fpn_trt.runtime.executor_selection import (
    check_native_accuracy,
    create_main_executor,
    create_runner,
    precompile_kernels,
    run_sample_shapes,
)
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.transfer import TorchTransfer, create_transfer
from fpn_trt.schema.options import Options


class BackboneRuntime:
    def __init__(self, definition: BackboneDefinition, options: Options, platform: Platform) -> None:
        lowered = lower_network(
            definition.network,
            platform.get_lowering_options(options, definition.quantization),
            definition.make_examples(),
        )
        self.executor = executor = create_main_executor(lowered, platform, options, definition.preprocessing)
        self.executions = executor.executions
        self._platform, self._channels = platform, lowered.channels
        self._output_layers: NchwOutputLayers | None = None
        if isinstance(executor, NativeExecutor):
            self._output_layers = NchwOutputLayers.split_from(executor.program)
        self._compiled_dtypes = {torch.float32}  # The output dtypes whose kernels are compiled.
        # Reloaded weights use the kernels that are already compiled.
        launch_kernels = None if definition.network.is_transient else partial(self.launch_all_kernels, torch.float32)
        check_native_accuracy(
            executor, lowered, platform, definition.preprocessing, self._output_layers, launch_kernels=launch_kernels
        )
        self.runner = create_runner(executor, platform, options.max_batch)
        self._plan_runs = lru_cache(MAX_CACHED_PLANS)(partial(plan_runs, self.runner, lowered.make_size_check()))
        self._transfer = create_transfer(
            self.runner.workspace, executor.input, use_triton=platform.device_info is not None
        )

    def __call__(self, images: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Return contiguous feature maps of `dtype`, which the caller owns.

        `images` is a normalized (N, C, H, W) batch with any strides and floating-point dtype.
        """
        (image_count, _, height, width), runner, outputs = images.shape, self.runner, []
        runs = self._plan_runs(image_count, (height, width))
        with runner:
            if self._output_layers and dtype not in self._compiled_dtypes:
                with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
                    precompile_kernels(self._platform, partial(self.launch_all_kernels, dtype))
                self._compiled_dtypes.add(dtype)
            for image_slice, shape in runs:
                batch = images if len(runs) == 1 else images[image_slice]
                feature_maps = runner.run(shape, partial(self._transfer.write_batch, batch), list)
                outputs.append(self._write_outputs(runner.workspace, self._transfer, feature_maps, dtype))
        return outputs[0] if len(outputs) == 1 else [torch.cat(chunks) for chunks in zip(*outputs, strict=True)]

    def _write_outputs(
        self, workspace: Workspace, transfer: TorchTransfer, feature_maps: list[Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        """Return new NCHW tensors of `dtype`, written by the output layers, or else copied from `feature_maps`."""
        if self._output_layers:
            return self._output_layers(workspace, feature_maps, dtype)
        return transfer.copy_maps(feature_maps, dtype)

    def launch_all_kernels(self, dtype: torch.dtype, workspace: Workspace) -> None:
        """Launch, on `workspace`, each kernel that a call with the output `dtype` needs."""
        transfer = create_transfer(workspace, self.executor.input, use_triton=True)
        images = workspace.empty((1, self._channels, 2, 2), torch.float32)
        transfer.write_batch(images, self.executor.input.allocate(workspace, (1, 2, 2)))
        for _, feature_maps in run_sample_shapes(self.executor, workspace):
            self._write_outputs(workspace, transfer, feature_maps, dtype)
