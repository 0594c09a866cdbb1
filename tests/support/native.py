"""Run whole graphs on the native executor."""

import torch
from torch import nn
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from fpn_trt.executors.arena import Arena
from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.frontend.networks import as_levels
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.transfer import TorchTransfer
from tests.support.assertions import assert_same_levels
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO
from tests.support.models import lower_backbone


def run_native(lowered, images, device_info=KERNEL_DEVICE_INFO):
    """Return the steps, and the outputs from an arena that is filled with garbage and has no spare byte."""
    executor, arena = NativeExecutor(lowered, KERNEL_DEVICE, device_info), Arena(KERNEL_DEVICE)
    workspace, shape = Workspace(KERNEL_DEVICE, device_info, allocator=arena), (len(images), *images.shape[2:])
    for is_first_run in True, False:
        batch = executor.input.allocate(workspace, shape)
        TorchTransfer(workspace, executor.input).write_batch(images.to(KERNEL_DEVICE), batch)
        outputs = executor.prepare(shape).enqueue(batch, workspace)
        assert arena.needs_growth == is_first_run
        if is_first_run:
            arena.grow()
            arena._block.fill_(255)
    return executor.program.steps, [output.cpu() for output in outputs]


class Pyramid(nn.Module):
    """An FPN with a pooled level."""

    def __init__(self, channels):
        super().__init__()
        torch.manual_seed(0)
        self.stages = nn.ModuleList(nn.Conv2d(16 if index else 3, 16, 3, 2, 1) for index in range(3))
        self.fpn = FeaturePyramidNetwork([16] * 3, channels, LastLevelMaxPool())

    def forward(self, images):
        maps = {str(index): (images := stage(images).relu()) for index, stage in enumerate(self.stages)}
        return self.fpn(maps)


class Layers(nn.Module):
    """Applies `function(x, *layers)` to the result of a stem, which makes `x` a channels-last FP16 map."""

    def __init__(self, function, *layers, channels=16):
        super().__init__()
        self.function, self.stem, self.layers = function, nn.Conv2d(3, channels, 3, 2, 1), nn.ModuleList(layers)

    def forward(self, images):
        return self.function(self.stem(images), *self.layers)


def check_native(model, images, tolerance=3e-3):
    """Compare the native executor in FP16 with `model`. Return the names of its steps, or of their torch operators."""
    steps, actual = run_native(lower_backbone(model.eval(), use_fp16=True, native_io=True), images)
    assert_same_levels(actual, list(as_levels(model(images)).values()), tolerance)
    return [getattr(step, "op_type", type(step).__name__) for step in steps]
