"""The code path of Ampere and Ada. Hopper can run it, if Triton is told not to use `wgmma`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.devices import KERNEL_DEVICE_INFO
from tests.support.mma_sync import MMA_SYNC_ENVIRONMENT

ROOT = Path(__file__).parents[3]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not KERNEL_DEVICE_INFO.is_hopper, reason="other GPUs run these tests with their own instructions")
@pytest.mark.parametrize(
    "node_id",
    [
        "kernels/conv/test_bottleneck.py",
        "kernels/conv/test_conv2d.py",
        "kernels/conv/test_stem.py",
        "executors/native/test_program.py::test_resnet_runs_entirely_on_kernels",
    ],
)
def test_kernels_match_reference_with_mma_sync(node_id):
    """It needs a new process, because `KERNEL_DEVICE_INFO` is selected at import."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/{node_id}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | MMA_SYNC_ENVIRONMENT, check=True)
