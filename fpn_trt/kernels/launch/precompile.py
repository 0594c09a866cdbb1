"""Find the kernels that some work launches, and compile them before their first call."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fpn_trt.kernels.launch.allocator import Allocator
from fpn_trt.kernels.launch.binary import KernelBinary
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.kernel_store import KERNEL_STORE
from fpn_trt.kernels.launch.launcher import Launcher
from fpn_trt.kernels.launch.variant import KernelVariant, get_binder
from fpn_trt.kernels.launch.workspace import Workspace


class _ZeroAllocator(Allocator):
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return zeros, since no kernel writes them and torch's own operators may use them as indices."""
        return torch.zeros(shape, dtype=dtype, device=self.device)


class Precompiler(Launcher):
    """Records launches instead of making them. Run the work once on `workspace`, then call `compile` or `load`."""

    def __init__(self, device: torch.device, device_info: DeviceInfo) -> None:
        super().__init__(device, device_info)
        self.use_pdl = device_info.supports_pdl
        self.launches: dict[Hashable, KernelVariant] = {}  # One for each specialization.
        self._required_keys: set[Hashable] = set()  # Those that the work needs at its own sizes.
        self._is_alternative_config = False

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.device, self._device_info, allocator=_ZeroAllocator(self.device), launcher=self)

    def select_configs[Config](self, candidates: Sequence[Config], best: Config) -> Iterator[Config]:
        yield best
        self._is_alternative_config = True
        yield from (config for config in candidates if config != best)
        self._is_alternative_config = False

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, key: Hashable = None, **keywords: Any) -> None:
        _, specialization, options = get_binder(kernel)(*arguments, **keywords, USE_PDL=self.use_pdl)
        lookup_key = kernel.fn, *specialization, *options.items()
        if lookup_key not in self.launches:
            self.launches[lookup_key] = self._make_variant(kernel, specialization, options)
        if not self._is_alternative_config:
            self._required_keys.add(lookup_key)

    def get_required_variants(self) -> list[KernelVariant]:
        """Return the kernels that the recorded work needs at its own sizes."""
        return [variant for key, variant in self.launches.items() if key in self._required_keys]

    def compile(self) -> list[KernelBinary]:
        """Compile the kernels for all sizes into the cache directory, which needs no GPU. Raises `KernelError`."""
        KERNEL_STORE.compile(self.launches.values())
        for variant in self.launches.values():
            KERNEL_STORE.save(variant)
        return [*map(KERNEL_STORE.get_binary, self.launches.values())]

    def load(self, *, in_background: bool = False) -> None:
        """Compile the kernels, and load them onto the GPU, which checks that they fit there. Raises `KernelError`.

        With `in_background`, this does not wait for the configs that only other sizes need.
        """
        if in_background and not all(map(KERNEL_STORE.is_ready, self.launches.values())):
            KERNEL_STORE.start_workers()  # Even for one kernel: others follow, and the workers' imports take seconds.
        deferred = [item for key, item in self.launches.items() if in_background and key not in self._required_keys]
        KERNEL_STORE.compile([item for item in self.launches.values() if item not in deferred], deferred)
        for variant in filter(KERNEL_STORE.is_ready, self.launches.values()):
            KERNEL_STORE.load(variant, self._get_device_index())


def compile_missing_kernels(workspace: Workspace, launch_kernels: Callable[[Workspace], object]) -> None:
    """Wait for all kernels that `launch_kernels` needs, which then go before those that compile in the background.

    The launches themselves would wait for one kernel at a time. `launch_kernels` must have no other effect.
    """
    launcher = workspace.launcher
    if not (launcher.is_interpreted or isinstance(launcher, Precompiler) or torch.cuda.is_current_stream_capturing()):
        launch_kernels((precompiler := Precompiler(workspace.device, workspace.device_info)).workspace)
        KERNEL_STORE.compile(precompiler.get_required_variants())
