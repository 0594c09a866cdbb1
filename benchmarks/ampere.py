"""Run a bundle on the kernels and configs that Ampere and Ada get, and report their time and their memory traffic.

On Hopper, Triton is made to use `mma.sync` as those GPUs do, so the time is only a proxy. The traffic is the same on
every GPU: the bytes that each launch of the main and per-box networks must read and write, even if L2 holds them.
"""

import argparse
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import fpn_trt
from benchmarks.common import IMAGE_SIZE
from benchmarks.configs import DEVICE, load_networks
from fpn_trt.kernels.conv import bottleneck_configs
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.launcher import Launcher
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.measure.timing import time_calls
from tests.support.mma_sync import MMA_SYNC_ENVIRONMENT, HopperAsAda

PADDED_SHAPE = 1, 800, 1344


class TrafficRecorder(Launcher):
    """Adds up the sizes of each launch's tensors instead of launching it."""

    launch_count = byte_count = 0

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **keywords: Any) -> None:
        self.launch_count += 1
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        if values.get("first_tile"):  # It continues the previous launch, which counted the whole maps.
            return
        geometry = values.get("DOWNSAMPLE_GEOMETRY")
        residual_stride = geometry.stride if geometry else values.get("DOWNSAMPLE_STRIDE") or 1
        for name, value in values.items():
            byte_count = sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
            self.byte_count += byte_count // residual_stride**2 if name == "residual_ptr" else byte_count


def record_traffic(bundle: Path, precision: str, device_info: DeviceInfo) -> TrafficRecorder:
    recorder = TrafficRecorder(DEVICE, device_info)
    load_networks(bundle, precision, device_info)(PADDED_SHAPE)(Workspace(DEVICE, device_info, launcher=recorder))
    return recorder


def time_detector(bundle: Path, precision: str, device_info: DeviceInfo, seconds: float) -> float:
    """Return the median milliseconds of a call with one image."""
    with mock.patch.object(DeviceInfo, "from_device", return_value=device_info):
        detector = fpn_trt.load(bundle, precision=precision, backend="native")
        return time_calls(detector, [[torch.rand(3, *IMAGE_SIZE, device=DEVICE)]], DEVICE, seconds).median_ms


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--precisions", nargs="+", default=["fp16"])
    parser.add_argument("--seconds", type=float, default=0.5, help="the minimum duration of each timing")
    arguments = parser.parse_args()
    os.environ.update(MMA_SYNC_ENVIRONMENT)
    device_info = HopperAsAda.from_device(DEVICE)
    disable_fusion = partial(mock.patch.object, bottleneck_configs, "get_bottleneck_configs", return_value=[])
    for precision in arguments.precisions:
        for name, make_context in {"fused": nullcontext, "unfused": disable_fusion}.items():
            with make_context():
                traffic = record_traffic(arguments.bundle, precision, device_info)
                milliseconds = time_detector(arguments.bundle, precision, device_info, arguments.seconds)
            print(
                f"{precision}, {name} bottlenecks: {milliseconds:.3f} ms, "
                f"{traffic.byte_count / 1e6:.0f} MB in {traffic.launch_count} launches"
            )


if __name__ == "__main__":
    main()
