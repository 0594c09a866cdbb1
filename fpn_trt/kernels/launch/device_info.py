"""The properties of a GPU that select kernels and their configs."""

from typing import NamedTuple, Self

import torch

# Gluon is experimental, so the Hopper kernels are used only with the versions on which they passed the GPU tests.
GLUON_TRITON_VERSIONS = ("3.9.",)


class DeviceInfo(NamedTuple):
    compute_capability: int  # 90 for compute capability 9.0.
    sm_count: int

    @classmethod
    def from_device(cls, device: torch.device) -> Self:
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def supports_tensor_cores(self) -> bool:
        """Whether Triton compiles `tl.dot` to tensor-core instructions, which the convolution kernels need."""
        return self.compute_capability >= 80

    @property
    def supports_pdl(self) -> bool:
        """Whether a kernel can start before its predecessor ends: programmatic dependent launch."""
        return self.compute_capability >= 90

    @property
    def is_hopper(self) -> bool:
        """Whether the GPU has `wgmma` and 227 KiB of shared memory for a block. The configs were measured on it."""
        return self.compute_capability == 90

    @property
    def supports_tma_kernel(self) -> bool:
        """Whether the Gluon kernels can run. Triton's interpreter cannot run Gluon."""
        import triton

        is_tested_version = triton.__version__.startswith(GLUON_TRITON_VERSIONS)
        return self.is_hopper and is_tested_version and not triton.knobs.runtime.interpret
