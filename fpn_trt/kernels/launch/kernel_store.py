"""Get compiled kernels: from the cache directory, from the compiler processes, or else by compiling them here.

This module imports without Triton.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fpn_trt.kernels.launch.binary import CACHE_PREFIX, KernelBinary
from fpn_trt.kernels.launch.compiler_pool import CAN_START_WORKERS, CompilerPool
from fpn_trt.kernels.launch.errors import KernelError
from fpn_trt.utils import cache
from fpn_trt.utils.cpu_count import count_usable_cores
from fpn_trt.utils.progress import make_progress_bar

if TYPE_CHECKING:
    from fpn_trt.kernels.launch.loaded_kernel import LoadedKernel
    from fpn_trt.kernels.launch.variant import KernelVariant

log = logging.getLogger(__name__)
MAX_WORKERS = 16


class KernelStore:
    """The kernels of this process. Any thread may use it."""

    def __init__(self) -> None:
        self._binaries: dict[str, bytes] = {}  # Serialized, by cache key.
        self._loaded: dict[tuple[str, int], LoadedKernel] = {}  # By cache key and device index.
        self._function_handles: set[int] = set()  # Of the loaded kernels.
        self._pool: CompilerPool | None = None
        self._lock = threading.Lock()

    @property
    def is_compiling(self) -> bool:
        """Whether the worker processes have unfinished kernels."""
        return self._pool is not None and self._pool.has_jobs

    def is_ready(self, variant: KernelVariant) -> bool:
        """Return whether `variant` needs no compiling. If it is in the cache directory, this reads it."""
        if (key := variant.cache_key) not in self._binaries and (data := cache.read_entry(key)):
            self._binaries[key] = data
        return key in self._binaries

    def start_workers(self) -> CompilerPool | None:
        """Return the pool of compiler processes, started if necessary, or None if this process cannot have one."""
        with self._lock:
            if CAN_START_WORKERS and not (self._pool and self._pool.is_open):
                try:
                    self._pool = CompilerPool(min(MAX_WORKERS, count_usable_cores()), self._binaries)
                except OSError as error:
                    log.debug("The compiler processes cannot start: %s", error)
                    self._pool = None
            return self._pool

    def start_workers_if_cache_is_empty(self) -> None:
        """Start the compiler processes if the cache directory has no kernel."""
        if not any(path.name.startswith(f"{CACHE_PREFIX}-") for path, _ in cache.list_entries()):
            self.start_workers()

    def compile(self, required: Collection[KernelVariant], deferred: Collection[KernelVariant] = ()) -> None:
        """Compile `required`, and leave `deferred` to the background. Raises `KernelError` if one cannot be compiled.

        A single kernel is compiled in this process. So are all, `deferred` included, if no workers can be started.
        """
        required, deferred = ([item for item in group if not self.is_ready(item)] for group in (required, deferred))
        missing = required + deferred
        is_queued = self._pool is not None and any(map(self._pool.has_job, missing))
        if (len(missing) > 1 or is_queued) and (pool := self.start_workers()):
            futures = pool.submit(required, is_urgent=True)
            pool.submit(deferred, is_urgent=False)
            _wait_with_progress(futures)
            missing = [item for item in required if not self.is_ready(item)]
        if missing:
            self._compile_here(missing)

    def _compile_here(self, variants: list[KernelVariant]) -> None:
        def compile_variant(variant: KernelVariant) -> None:
            with _raise_as_kernel_error():
                self._binaries[variant.cache_key] = variant.compile_to_cache()

        thread_pool = ThreadPoolExecutor(min(MAX_WORKERS, count_usable_cores()))
        try:
            _wait_with_progress([thread_pool.submit(compile_variant, variant) for variant in variants])
        finally:
            thread_pool.shutdown(cancel_futures=True)

    def get_binary(self, variant: KernelVariant) -> KernelBinary:
        """Return the compiled `variant`, after waiting for it or compiling it if necessary."""
        self.compile([variant])
        return KernelBinary.deserialize(self._binaries[variant.cache_key])

    def save(self, variant: KernelVariant) -> None:
        """Make sure that the cache directory has `variant`, which is compiled. It may have been cleared or changed."""
        cache.get_or_create(variant.cache_key, lambda: self._binaries[variant.cache_key])

    def load(self, variant: KernelVariant, device_index: int) -> LoadedKernel:
        """Return `variant` on the GPU `device_index`. Raises `KernelError` if it cannot be compiled or does not fit."""
        if (key := (variant.cache_key, device_index)) not in self._loaded:
            binary = self.get_binary(variant)
            with _raise_as_kernel_error():
                from fpn_trt.kernels.launch.loaded_kernel import LoadedKernel  # Compiling needs no `cuda-bindings`.

                loaded = LoadedKernel(binary, variant.kernel.arg_names, device_index)
            self._function_handles.add(loaded.function_handle)
            self._loaded.setdefault(key, loaded)
        return self._loaded[key]

    def has_function(self, handle: int) -> bool:
        """Return whether `handle` is the driver's `CUfunction` of a kernel that `load` returned."""
        return handle in self._function_handles

    def reset_after_fork(self) -> None:
        """Forget the parent's workers and their jobs, since a forked child has none of the pool's threads."""
        if self._pool:
            self._pool.detach_after_fork()
        self._pool, self._lock = None, threading.Lock()


def _wait_with_progress(futures: Collection[Future[None]]) -> None:
    if futures:
        with make_progress_bar("Compiling kernels", as_completed(futures), len(futures)) as completed:
            for future in completed:
                future.result()


@contextmanager
def _raise_as_kernel_error() -> Iterator[None]:
    try:
        yield
    except KernelError:
        raise
    except Exception as error:  # Triton's own errors, and those of ptxas and the driver.
        raise KernelError(f"{type(error).__name__}: {str(error).strip()[-300:]}") from error


KERNEL_STORE = KernelStore()
if CAN_START_WORKERS:
    os.register_at_fork(after_in_child=KERNEL_STORE.reset_after_fork)
