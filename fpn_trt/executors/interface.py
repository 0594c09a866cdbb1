"""The interface that every executor implements."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fpn_trt.graph.ir import Graph
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.graph.passes.space_to_depth import PACKED_CHANNELS, get_strided_shape
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.aliases import Precision, Shape, Size

type ExecutorKind = Literal["tensorrt", "native", "onnxruntime", "pytorch"]


class Execution(NamedTuple):
    """The executor that runs a network, or a part of one, and the narrowest precision of its layers."""

    executor: ExecutorKind
    precision: Precision | None  # None for an engine file that does not record it.

    @classmethod
    def from_onnx_runtime(cls, precision: Precision | None) -> "Execution":
        """Return the execution of a graph of `precision` on the CPU, which computes FP16 layers in FP32."""
        return cls("onnxruntime", "fp32" if precision == "fp16" else precision)


def infer_precision(graph: Graph) -> Precision:
    """Return the narrowest precision of the layers of `graph`."""
    if any(graph.find_nodes("QuantizeLinear")):
        return "int8"
    return "fp16" if any(value.dtype == np.float16 for value in graph.constants.values()) else "fp32"


class InputFormat(NamedTuple):
    channels: int
    dtype: torch.dtype = torch.float32
    packed: bool = False  # Whether each 2x2 block of pixels is stored as channels (space-to-depth).
    scale: float = 1.0  # The quantization scale, if `dtype` is INT8.
    channels_last: bool = False  # The layout of an unpacked input.

    @classmethod
    def from_lowered(cls, lowered: LoweredNetwork) -> "InputFormat":
        """Return the format of the input of `lowered`."""
        return cls(
            lowered.channels, torch.float16 if lowered.has_fp16_input else torch.float32, lowered.has_packed_input
        )

    def quantize(self, inputs: Tensor) -> Tensor:
        """Return the floating-point `inputs` in the units of `dtype`."""
        return (inputs / self.scale).round().clamp(-128, 127) if self.dtype == torch.int8 else inputs

    def allocate(self, workspace: Workspace, shape: Shape) -> Tensor:
        """Return an uninitialized input for a (batch, height, width) `shape`. A packed one is channels-last."""
        if self.packed:
            return workspace.empty_feature_map(get_strided_shape(shape, PACKED_CHANNELS, 2), self.dtype)
        allocate = workspace.empty_feature_map if self.channels_last else workspace.empty
        return allocate(get_strided_shape(shape, self.channels, 1), self.dtype)


class PreparedRun(NamedTuple):
    """An executor that is set up for one input shape."""

    # Enqueues the graph on the current stream. The workspace may own the outputs, which may have any layout.
    enqueue: Callable[[Tensor, Workspace], list[Tensor]]
    # When to capture a CUDA graph. An engine needs "always": it is correct only in a graph without PDL edges.
    # "first run" suits work that needs no warm-up at a new size, since capturing it costs no more than running it.
    capture: Literal["always", "first run", "if it recurs", "never"]


class Executor(Protocol):
    name: str  # For messages.
    executions: list[Execution]
    input: InputFormat
    sample_shapes: list[Shape]  # Running these launches every kernel that any shape needs.

    def get_batch_size(self, count: int, size: Size) -> int:
        """Return how many of `count` images of the padded `size` to run at once. Raises `InputError` if none."""

    def prepare(self, shape: Shape) -> PreparedRun:
        """Do the slow setup for a new `shape`. A CUDA graph of the result is valid only while the result is alive."""
