"""A compiled kernel as the cache stores it: machine code, launch settings and the layout of its parameters."""

import json
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

CACHE_PREFIX = "kernel"
TENSOR_MAP_FORMAT = "128s"
_SCALAR_FORMATS = {
    "i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q",
    "u1": "B", "u8": "B", "u16": "H", "u32": "I", "u64": "Q",
    "fp32": "f", "fp64": "d",
}  # fmt: skip
_SCRATCH_FORMATS = ["P", "P"]  # Triton appends a pointer to global scratch memory, and one for its profiler.
_PTX_PARAMETER = re.compile(r"\.param [^,)]*?\.[bsuf](\d+) [^,)]*?_param_\d+(?:\[(\d+)\])?")


class Argument(NamedTuple):
    """A run-time argument of a kernel, or one item of a tuple."""

    path: list[Any]  # The parameter's name, then the index in each enclosing tuple.
    type_name: str  # Triton's, such as "i32", "*fp16" or "tensordesc<...>".
    tensor_map: dict[str, Any] | None = None  # For a TMA descriptor, the settings that the compiler chose.

    @property
    def formats(self) -> list[str]:
        """The `struct` formats of the kernel's parameters. A descriptor is a tensor map, its shape and its strides."""
        if self.tensor_map is None:
            return ["P" if self.type_name.startswith("*") else _SCALAR_FORMATS[self.type_name]]
        input_rank = re.search(r"input_rank=(\d+)", self.type_name)  # An im2col block has fewer dimensions.
        rank = int(input_rank[1]) if input_rank else len(self.tensor_map["block_size"])
        return [TENSOR_MAP_FORMAT, *"i" * rank, *"q" * rank]


class KernelBinary(NamedTuple):
    name: str
    thread_count: int
    shared_bytes: int
    cluster_size: int
    scratch_bytes: int  # Of global memory, for each block.
    use_pdl: bool
    is_cooperative: bool
    arguments: list[Argument]
    cubin: bytes

    @classmethod
    def from_triton(cls, compiled: Any) -> Self:
        """Convert a `CompiledKernel`. Raises `TypeError` if its parameters are not laid out as expected."""
        metadata = compiled.metadata
        tensor_maps = iter(metadata.tensordesc_meta or ())
        arguments = [
            Argument(path, type_name, next(tensor_maps) if type_name.startswith("tensordesc") else None)
            for name, parameter_type in compiled.src.signature.items()
            for path, type_name in _flatten_type([name], parameter_type)
        ]
        binary = cls(
            metadata.name, 32 * metadata.num_warps, metadata.shared, metadata.num_ctas,
            metadata.global_scratch_size or 0, metadata.launch_pdl, metadata.launch_cooperative_grid,
            arguments, compiled.kernel,
        )  # fmt: skip
        if "ptx" in compiled.asm:  # TRITON_STORE_BINARY_ONLY discards it.
            binary.check_parameter_sizes(compiled.asm["ptx"])
        return binary

    @property
    def parameter_formats(self) -> list[str]:
        return [item for argument in self.arguments for item in argument.formats] + _SCRATCH_FORMATS

    def check_parameter_sizes(self, ptx: str) -> None:
        """Raise `TypeError` unless the entry point in `ptx` declares the parameters that a launch passes."""
        declarations = ptx.partition(f".entry {self.name}(")[2].partition(")")[0]
        declared = [int(bits) // 8 * int(count or 1) for bits, count in _PTX_PARAMETER.findall(declarations)]
        if declared != (passed := [*map(struct.calcsize, self.parameter_formats)]):
            raise TypeError(
                f"this version of Triton gives {self.name} parameters of {declared} bytes, but fpn-trt passes {passed}"
            )

    def serialize(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.cubin

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        header, _, cubin = data.partition(b"\n")
        *settings, arguments = json.loads(header)
        return cls._make([*settings, [*map(Argument._make, arguments)], cubin])


def _flatten_type(path: list[Any], parameter_type: Any) -> Iterator[tuple[list[Any], str]]:
    """Yield the path and the type of each value in `parameter_type` that is not a compile-time constant."""
    if isinstance(parameter_type, tuple):
        for index, item_type in enumerate(parameter_type):
            yield from _flatten_type([*path, index], item_type)
    elif parameter_type != "constexpr":
        yield path, parameter_type
