"""Every kernel of real models, compiled ahead of time for each GPU that the tests cannot run on."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

from fpn_trt.kernels.launch.device_info import GLUON_TRITON_VERSIONS
from tests.support.devices import get_compiler_environment

pytestmark = pytest.mark.slow
GLUON_KERNELS = {"conv2d_sm90_kernel", "bottleneck_sm90_kernel", "bottleneck_wide_sm90_kernel", "stem_sm90_kernel"}
# The most shared memory that one block can have, in KiB, from the CUDA Programming Guide.
SHARED_MEMORY_LIMITS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
CONV_VARIANT_KERNELS = {"_depthwise_kernel", "_group_conv_kernel", "_conv_transpose_kernel", "_deform_sample_kernel"}
LAYER_KERNELS = {
    f"_{name}_kernel" for name in ("elementwise", "excite", "layer_norm", "pool", "space_to_depth", "squeeze")
}


@pytest.mark.parametrize("compute_capabilities", [(80, 86, 89, 120), (75, 90, 100)], ids=str)
def test_kernels_fit_each_gpu_and_convolutions_do_not_spill(compute_capabilities, tmp_path):
    """It is one test, because compiling takes minutes and parallel test workers share no fixture."""
    command = [sys.executable, "-m", "tests.support.compile_kernels", *map(str, compute_capabilities)]
    resources = json.loads(subprocess.check_output(command, env=get_compiler_environment(tmp_path)).splitlines()[-1])
    for compute_capability in compute_capabilities:
        kernels, limit = resources[str(compute_capability)], 1024 * SHARED_MEMORY_LIMITS[compute_capability]
        names = {kernel["name"] for kernel in kernels}
        assert {"_preprocess_kernel", "_roi_align_kernel"} <= names
        assert names >= LAYER_KERNELS
        assert ("_bottleneck_kernel" in names) == (compute_capability not in (75, 100))
        assert (names >= CONV_VARIANT_KERNELS) == (compute_capability >= 80)
        assert ("_group_conv3x3_kernel" in names) == (compute_capability == 90)
        uses_gluon = compute_capability == 90 and version("triton").startswith(GLUON_TRITON_VERSIONS)
        assert ("_stem_kernel" in names) == (compute_capability >= 80 and not uses_gluon)
        assert names & GLUON_KERNELS == (GLUON_KERNELS if uses_gluon else set())
        assert [kernel for kernel in kernels if kernel["shared_bytes"] > limit] == []
        assert [kernel for kernel in kernels if kernel["is_convolution"] and kernel["stack_bytes"]] == []
        assert [kernel for kernel in kernels if kernel["name"] in LAYER_KERNELS and kernel["stack_bytes"]] == []
