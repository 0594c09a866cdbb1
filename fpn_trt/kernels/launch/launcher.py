"""Launch Triton kernels on the current stream."""

import importlib.util
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.kernel_store import KERNEL_STORE

if TYPE_CHECKING:
    from fpn_trt.kernels.launch.loaded_kernel import LoadedKernel
    from fpn_trt.kernels.launch.variant import KernelVariant


@cache
def find_missing_triton_requirement() -> str | None:
    """Return why this machine cannot run Triton kernels, or None if it can."""
    return "Triton is not installed" if importlib.util.find_spec("triton") is None else None


class Launcher:
    """Launches kernels whose last parameter is `USE_PDL`. On the CPU they run under Triton's interpreter."""

    def __init__(self, device: torch.device, device_info: DeviceInfo | None) -> None:
        self.device, self._device_info = device, device_info
        self.use_pdl = device.type == "cuda" and device_info is not None and device_info.supports_pdl
        self._kernels: dict[Hashable, LoadedKernel] = {}  # By function, and a launch's key or its specialization.
        self._reverse_order, self.is_interpreted = 0, True
        if device_info is not None:  # Triton is optional.
            import triton

            from fpn_trt.kernels.launch.variant import get_binder

            self._get_binder = get_binder
            self.is_interpreted = device.type != "cuda" or triton.knobs.runtime.interpret

    def toggle_tile_order(self) -> int:
        """Return `reverse_order` for the next launch, alternating between 1 and 0.

        A kernel that reverses its predecessor's tile order first reads the tiles that are still in L2.
        """
        self._reverse_order ^= 1
        return self._reverse_order

    def select_configs[Config](self, candidates: Sequence[Config], best: Config) -> Iterable[Config]:
        """Return the configs to launch: `best` here, and all `candidates` when compiling ahead of time."""
        return (best,)

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, key: Hashable = None, **keywords: Any) -> None:
        """Enqueue `kernel`. `keywords` are its remaining parameters, and Triton's options such as `num_warps`.

        Launches with an equal `key` must need the same compiled kernel. They skip Triton's specialization of the
        arguments, which takes longer than a small kernel runs. Raises `KernelError` if the kernel cannot be compiled or
        loaded, and a `RuntimeError` if the launch fails.
        """
        if self.is_interpreted:
            kernel[tuple(grid)](*arguments, **keywords, USE_PDL=False)
            return
        if key is None or (loaded := self._kernels.get((kernel.fn, key))) is None:
            _, specialization, options = self._get_binder(kernel)(*arguments, **keywords, USE_PDL=self.use_pdl)
            lookup_key = kernel.fn, (*specialization, *options.items()) if key is None else key
            if (loaded := self._kernels.get(lookup_key)) is None:
                loaded = self._kernels[lookup_key] = self._load_kernel(kernel, specialization, options)
        loaded.launch(grid, arguments, keywords)

    def _make_variant(self, kernel: Any, specialization: Sequence[Any], options: dict[str, Any]) -> "KernelVariant":
        from fpn_trt.kernels.launch.variant import KernelVariant  # Imports Triton, which is optional.

        assert self._device_info is not None
        options = options | {"launch_pdl": self.use_pdl}
        return KernelVariant(kernel, self._device_info.compute_capability, tuple(specialization), options)

    def _load_kernel(self, kernel: Any, specialization: Sequence[Any], options: dict[str, Any]) -> "LoadedKernel":
        return KERNEL_STORE.load(self._make_variant(kernel, specialization, options), self._get_device_index())

    def _get_device_index(self) -> int:
        return torch.cuda.current_device() if self.device.index is None else self.device.index
