"""Lower a network's FP32 graph to the graph that an executor runs."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from torch import Tensor

from fpn_trt.errors import InputError
from fpn_trt.graph.ir import FLOAT16, Graph, get_shape
from fpn_trt.graph.network import Network
from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.graph.passes.convert_fp16 import convert_to_fp16
from fpn_trt.graph.passes.drop_restrides import drop_restrides
from fpn_trt.graph.passes.insert_qdq import insert_qdq
from fpn_trt.graph.passes.merge_predictors import OutputSlice, merge_predictors
from fpn_trt.graph.passes.space_to_depth import pack_stem
from fpn_trt.graph.probes import FP16_GRAPH_BOUND, ActivationRanges, measure_ranges, require_close
from fpn_trt.schema.options import Quantization
from fpn_trt.utils.aliases import Size

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoweringOptions:
    """The target precision and I/O format. The defaults leave the graph unchanged."""

    use_fp16: bool = False  # Applies to the layers whose values are within FP16's range.
    quantization: Quantization | None = None
    # Pack the input if the stem allows it, and give inputs and outputs their layers' precision in place of FP32.
    native_io: bool = False
    prediction_range: tuple[int, int | None] = (0, 0)  # The range of outputs whose last layers may be merged.


@dataclass(frozen=True)
class LoweredNetwork:
    network: Network
    lowering_options: LoweringOptions
    graph: Graph
    reference: Graph  # Computes the same outputs from an unpacked input, without FP16.
    views: list[OutputSlice]  # The location of each output of `network` among the outputs of `graph`.
    examples: Tensor
    has_packed_input: bool = field(kw_only=True)

    @cached_property
    def ranges(self) -> ActivationRanges:
        """The activation ranges of the FP32 graph on `examples`."""
        examples, prediction_range = self.examples, self.lowering_options.prediction_range

        def measure() -> bytes:
            graph, _ = build_merged_graph(self.network, prediction_range)
            return json.dumps(measure_ranges(graph, examples)).encode()

        key_fields = prediction_range, examples.shape, f"{examples.max().item():.2g}", f"{examples.min().item():.2g}"
        return ActivationRanges(*json.loads(self.network.get_cached("ranges", measure, key_fields)))

    @property
    def channels(self) -> int:
        """The input's channel count before packing."""
        return get_shape(self.reference.inputs[0])[1]

    @property
    def has_fp16_input(self) -> bool:
        return self.graph.inputs[0].type.tensor_type.elem_type == FLOAT16

    def make_size_check(self) -> Callable[[Size], None]:
        """Return a function that raises an `InputError` for a size that a static graph does not accept."""
        return partial(_check_size, tuple(get_shape(self.reference.inputs[0])[2:]))

    def dequantize_output(self, output_index: int, value: Tensor) -> Tensor:
        """Convert `value`, the output at `output_index`, to FP32."""
        return value.float() * (1.0 if value.is_floating_point() else self.get_int8_scale(output_index))

    def get_int8_scale(self, output_index: int) -> float:
        """Return the scale of the output at `output_index`, for an executor that returns it in INT8."""
        node = self.reference.get_producer(self.reference.resolve_identities(self.reference.output_names[output_index]))
        return float(self.reference.constants[node.input[1]]) if node and node.op_type == "DequantizeLinear" else 1.0


def _check_size(fixed_size: tuple[int, ...], size: Size) -> None:
    if all(fixed_size) and size != fixed_size:
        raise InputError(
            f"input is {size[0]}x{size[1]}, but this model has a fixed_size and was traced at "
            f"{fixed_size[0]}x{fixed_size[1]}; change fixed_size on the PyTorch model, then compile or export it again."
        )


def build_merged_graph(network: Network, prediction_range: tuple[int, int | None]) -> tuple[Graph, list[OutputSlice]]:
    """Return the FP32 graph whose tensor names key the INT8 scales, and a slice for each original output."""
    graph = network.get_graph()
    return graph, merge_predictors(graph, *prediction_range)


def lower_network(network: Network, options: LoweringOptions, examples: Tensor) -> LoweredNetwork:
    """Apply the passes that `options` selects.

    `examples` is an input batch that produces large activations. It determines which layers must stay in FP32.
    """
    reference, views = build_merged_graph(network, options.prediction_range)
    graph = reference.copy()
    if options.native_io:
        drop_restrides(graph)
    has_packed_input = options.native_io and pack_stem(graph)
    lowered = LoweredNetwork(network, options, graph, reference, views, examples, has_packed_input=has_packed_input)
    if options.quantization:
        # The outputs before the predictions are levels, which only RoIAlign reads.
        for target in graph, reference:
            insert_qdq(target, options.quantization, int8_outputs=graph.output_names[: options.prediction_range[0]])
    if options.use_fp16:
        fp32_layers = convert_to_fp16(
            graph, lowered.ranges.peaks, fp16_input=options.native_io, fp16_outputs=options.native_io
        )
        if fp32_layers:
            log.info(
                "These layers stay in FP32, because their values are outside FP16's range: %s", ", ".join(fp32_layers)
            )
    graph.sort_and_prune_nodes()
    return lowered


def check_fp16_accuracy(lowered: LoweredNetwork) -> None:
    """Raise an `AccuracyError` if an FP16 graph with an unpacked input differs from FP32 on ONNX Runtime."""
    expected = dict(zip(lowered.reference.output_names, OrtSession(lowered.reference)(lowered.examples), strict=True))
    actual = OrtSession(lowered.graph)(lowered.examples)
    require_close("the FP16 graph against the FP32 one", actual, expected, FP16_GRAPH_BOUND)
