"""The device on which kernels run: the GPU, or else the CPU under Triton's interpreter."""

import os
import sys

import pytest
import torch

from fpn_trt.executors.tensorrt import bindings
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.platform import Platform
from tests.support.mma_sync import MMA_SYNC_ENVIRONMENT, HopperAsAda

KERNEL_DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
# Under the interpreter, one multiprocessor makes small maps take the large tilings too, and keeps grids small.
KERNEL_DEVICE_INFO = DeviceInfo.from_device(KERNEL_DEVICE) if KERNEL_DEVICE.type == "cuda" else DeviceInfo(90, 1)
if MMA_SYNC_ENVIRONMENT.items() <= os.environ.items():
    KERNEL_DEVICE_INFO = HopperAsAda(*KERNEL_DEVICE_INFO)
NATIVE_PLATFORM = Platform(KERNEL_DEVICE, "native", KERNEL_DEVICE_INFO, use_conv_kernels=True)
needs_rtx = pytest.mark.skipif(not (bindings.is_installed() and bindings.is_rtx()), reason="needs TensorRT for RTX")


def make_workspace():
    return Workspace(KERNEL_DEVICE, KERNEL_DEVICE_INFO)


def get_compiler_environment(cache_directory):
    """Return the environment of a subprocess in which Triton compiles kernels instead of interpreting them."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    return environment | {"TRITON_CACHE_DIR": str(cache_directory), "PYTHONPATH": os.pathsep.join(sys.path)}
