"""A small network whose convolutions have several configs, and injected timings."""

from types import SimpleNamespace

import torch
from torch import nn

from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.kernels.launch.precompile import Precompiler
from fpn_trt.runtime.tuning import conv_search, timing
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO
from tests.support.models import lower_backbone
from tests.support.native import Layers


def lower_residual_block():
    """Return a lowered network with a 3x3 convolution that can split K, and a 1x1 that adds a residual."""
    torch.manual_seed(0)
    layers = nn.Conv2d(128, 128, 3, padding=1), nn.Conv2d(128, 128, 1)
    model = Layers(lambda x, first, second: second(first(x).relu()) + x, *layers, channels=128)
    return lower_backbone(model.eval(), use_fp16=True, native_io=True)


def list_passes(lowered, shape, device_info=KERNEL_DEVICE_INFO):
    """Return a native executor of `lowered`, and the passes that a tuner would time at `shape`."""
    native = NativeExecutor(lowered, KERNEL_DEVICE, device_info)
    candidates = conv_search.list_layer_candidates(native, shape, Precompiler(KERNEL_DEVICE, device_info).workspace)
    return native, conv_search.list_passes(candidates)


def inject_timings(monkeypatch, get_milliseconds):
    """Make each comparison use `get_milliseconds(executor, shape)`. Return the list of compared shapes."""
    shapes = []

    def compare_executors(baseline, candidate, platform, inputs):
        shapes.append(shape := (len(inputs), *inputs.shape[2:]))
        return timing.compare_timers(
            lambda: get_milliseconds(baseline, shape), lambda: get_milliseconds(candidate, shape)
        )

    monkeypatch.setattr(timing, "compare_executors", compare_executors)
    return shapes


def make_engine_stub(profiles):
    """Return the attributes of an engine that the selection reads. It cannot run."""
    return SimpleNamespace(name="the engine", profiles=profiles, executions=[], sample_shapes=[])
