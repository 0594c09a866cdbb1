"""Specialize and compile Triton kernels. All use of Triton's compiler internals is in this module.

Nothing here touches Triton's driver, which is process-wide, needs a GPU, and builds C code when it is initialized.
"""

import importlib
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.runtime.cache import triton_key
from triton.runtime.jit import create_function_from_signature

from fpn_trt.kernels.launch.binary import CACHE_PREFIX, KernelBinary
from fpn_trt.utils import cache

# These change the machine code, like the variables that Triton lists itself.
_COMPILER_VARIABLES = "TRITON_DEBUG", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "PTXAS_OPTIONS"

# For each parameter, its type and either its constant value or its known divisibility. Both are tuples for a tuple.
type Specialization = tuple[tuple[Any, Any], ...]
type _Binder = Callable[..., tuple[dict[str, Any], list[tuple[Any, Any]], dict[str, Any]]]
_BINDERS: dict[Callable[..., None], _Binder] = {}  # By `kernel.fn`, since hashing a kernel parses its source.


def get_binder(kernel: Any) -> _Binder:
    """Return a function that maps a launch's arguments to their values by name, specialization and compiler options."""
    if (binder := _BINDERS.get(kernel.fn)) is None:
        if not isinstance(kernel, triton.JITFunction):  # Triton's interpreter does not parse the parameters.
            kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
        binder = _BINDERS[kernel.fn] = create_function_from_signature(kernel.signature, kernel.params, CUDABackend)
    return binder


@dataclass(frozen=True, eq=False)
class KernelVariant:
    """All that determines one compiled kernel. It is pickled with the kernel's name, for a compiler process."""

    kernel: Any
    compute_capability: int
    specialization: Specialization
    options: dict[str, Any]  # Triton's, such as `num_warps`.

    @property
    def module(self) -> str:
        return self.kernel.fn.__module__

    @property
    def kernel_name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def keywords(self) -> dict[str, Any]:
        """The value of each constant parameter and option, and the type of each run-time parameter."""
        values = (value if type_name == "constexpr" else type_name for type_name, value in self.specialization)
        return dict(zip(self.kernel.arg_names, values, strict=True)) | self.options

    @cached_property
    def cache_key(self) -> str:
        """The name of the cache entry. `make_key` covers this package's source, so Triton hashes only other kernels."""
        source_hash = None if self.module.startswith("fpn_trt.") else self.kernel.cache_key
        variables = get_cache_invalidating_env_vars() | {name: os.environ.get(name) for name in _COMPILER_VARIABLES}
        return cache.make_key(
            CACHE_PREFIX, self.module, self.kernel_name, source_hash, self.compute_capability,
            self.specialization, sorted(self.options.items()), triton.__version__, sorted(variables.items()),
        )  # fmt: skip

    def compile(self) -> Any:
        """Return Triton's `CompiledKernel`, which has the intermediate representations too."""
        kernel, target = self.kernel, GPUTarget("cuda", self.compute_capability, 32)
        _hash_callees_first(kernel)
        keywords = {"debug": triton.knobs.runtime.debug, "enable_fp_fusion": True} | self.options
        constants = dict(zip(kernel.arg_names, (value for _, value in self.specialization), strict=True))
        options, *signature = kernel._pack_args(CUDABackend(target), keywords, constants, self.specialization, None)
        source_class = ASTSource
        if kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource  # A slow import.

            source_class = GluonASTSource
        return triton.compile(source_class(kernel, *signature), target, vars(options))

    def compile_to_cache(self) -> bytes:
        """Return the serialized `KernelBinary`. On a miss in the cache directory, compile it and store it there."""
        return cache.get_or_create(self.cache_key, lambda: KernelBinary.from_triton(self.compile()).serialize())

    def __reduce__(self) -> tuple[Any, ...]:
        values = [getattr(self, field.name) for field in fields(self)[1:]]
        return self._from_kernel_name, (self.module, self.kernel_name, *values)

    @classmethod
    def _from_kernel_name(cls, module: str, kernel_name: str, *values: Any) -> Self:
        return cls(getattr(importlib.import_module(module), kernel_name), *values)


def _hash_callees_first(function: Any) -> None:
    """Triton 3.6's cache key covers a callee's constants only if it was hashed before, so processes would differ."""
    if isinstance(function, triton.JITFunction) and function.hash is None:
        for callee in inspect.getclosurevars(function.fn).globals.values():
            _hash_callees_first(callee)
        _ = function.cache_key


def hash_compiler() -> None:
    """Compute the hash of Triton's 500 MB of binaries, which the first compilation in each process needs."""
    triton_key()
