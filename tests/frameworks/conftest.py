import pytest

from fpn_trt.kernels.launch.launcher import find_missing_triton_requirement
from fpn_trt.modules import base
from fpn_trt.runtime.platform import Platform
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO


@pytest.fixture
def use_kernels(monkeypatch):
    """Compile a hybrid detector's stages as on a GPU."""
    if find_missing_triton_requirement():
        pytest.skip("needs Triton")
    monkeypatch.setattr(base, "resolve_platform", lambda *_: Platform(KERNEL_DEVICE, "native", KERNEL_DEVICE_INFO))
