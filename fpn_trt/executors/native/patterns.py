"""Match the subgraphs that one kernel computes. Each is matched in reverse, from the tensor that it produces."""

import numpy as np
import torch

from fpn_trt.executors.native import steps
from fpn_trt.executors.native.conv_patterns import ConvMatcher
from fpn_trt.executors.native.epilogues import Epilogue, match_epilogue
from fpn_trt.executors.native.graph_index import GraphIndex
from fpn_trt.graph.ir import Graph, get_attribute
from fpn_trt.graph.passes.insert_qdq import is_subsampling_pool
from fpn_trt.graph.passes.space_to_depth import PACKED_CHANNELS
from fpn_trt.kernels.conv.params import ConvGeometry

STEM_GEOMETRY = ConvGeometry(4, 4, pad_top=2, pad_left=2, pad_bottom=1, pad_right=1)


class Matcher:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        """Modifies `graph`: a linear layer that becomes a kernel reads its feature map without a flatten."""
        self._index, self._device = GraphIndex(graph), device
        self._convs = ConvMatcher(self._index, device)

    def match_step(self, name: str) -> steps.Step | None:
        """Return the kernel step that produces the tensor `name`, if there is one."""
        epilogue = match_epilogue(self._index, name)
        if not self._index.is_fp16(epilogue.source_name):
            return None
        matches = (self._match_stem, self._convs.match_step, self._match_group_norm, self._match_conversion)
        return next(filter(None, (match(name, epilogue) for match in matches)), None)

    def get_quantized_input(self, name: str) -> tuple[str, float] | None:
        """Return the name and scale of the INT8 form of the input `name`, if only that form is consumed."""
        node, *others = self._index.consumers[name]
        if node and not others and node.op_type == "QuantizeLinear":
            return node.output[0], self._index.get_scale(node)
        return None

    def get_stored_tensor(self, name: str) -> tuple[str, float | None]:
        """Return the INT8 tensor behind the dequantized tensor `name`, and its scale; otherwise `name` and None."""
        return self._index.get_stored_tensor(name)

    def _match_stem(self, name: str, epilogue: Epilogue) -> steps.Stem | None:
        add = (
            self._index.get_fusible_producer(epilogue.source_name, "Add") if epilogue.scale else None
        )  # The Q/DQ pass may add an offset.
        offset = self._index.graph.constants.get(add.input[1], np.zeros(1)) if add else np.zeros(())
        pool = self._index.get_fusible_producer(add.input[0] if add else epilogue.source_name, "MaxPool", result=name)
        relu = self._index.get_fusible_producer(pool.input[0], "Relu") if pool else None
        conv = self._index.get_fusible_producer(relu.input[0], "Conv") if relu else None
        if not (pool and conv) or epilogue.relu or offset.ndim or self._convs.get_dense_geometry(conv) != STEM_GEOMETRY:
            return None
        pool_geometry = [get_attribute(pool, key) for key in ("kernel_shape", "strides", "pads")]
        shape = self._index.graph.constants.get(conv.input[1], offset).shape[:2]
        if (
            pool_geometry != [[3, 3], [2, 2], [1] * 4]
            or get_attribute(pool, "ceil_mode")
            or max(get_attribute(pool, "dilations", [1])) > 1
        ):
            return None
        if shape not in [(out_channels, PACKED_CHANNELS) for out_channels in (16, 32, 64)]:
            return None
        layer = self._convs.make_params(conv, STEM_GEOMETRY, Epilogue("", relu=True))
        return steps.Stem(layer, (conv.input[0],), (name,), float(offset), epilogue.scale)

    def _match_group_norm(self, name: str, epilogue: Epilogue) -> steps.GroupNorm | None:
        """Match a group norm as PyTorch exports it, with the casts that the FP16 pass puts around its sums."""
        nodes, source_name = [], epilogue.source_name
        for op_type in "Add", "Mul", "Reshape", "Cast", "InstanceNormalization", "Cast", "Reshape":
            if (node := self._index.get_fusible_producer(source_name, op_type, result=name)) is None:
                return None
            nodes.append(node)
            source_name = node.input[0]
        bias_add, multiply, _, _, norm, _, split = nodes
        constant_names = [bias_add.input[1], multiply.input[1], *norm.input[1:], split.input[1]]
        if (
            not all(item in self._index.graph.constants for item in constant_names)
            or len(self._index.get_shape(source_name)) != 4
        ):
            return None
        biases, scales, ones, zeros, grouping = (self._index.graph.constants[item] for item in constant_names)
        channels, groups = self._index.get_shape(source_name)[1], len(ones)
        per_channel = all(item.shape[-3:] == (channels, 1, 1) for item in (biases, scales))
        if not per_channel or (ones != 1).any() or zeros.any() or grouping.tolist() != [0, groups, -1]:
            return None
        if channels & (channels - 1) or groups > 64:
            return None
        bias_scale = np.stack([biases.ravel(), scales.ravel()]).astype(np.float32) / (epilogue.scale or 1.0)
        settings = groups, get_attribute(norm, "epsilon", 1e-5), epilogue.relu, epilogue.dtype
        return steps.GroupNorm((torch.tensor(bias_scale, device=self._device),), (source_name,), (name,), *settings)

    def _match_conversion(self, name: str, epilogue: Epilogue) -> steps.Conversion | None:
        pool = self._index.get_fusible_producer(epilogue.source_name, "MaxPool", result=name)
        stride = get_attribute(pool, "strides", [1])[0] if pool and is_subsampling_pool(pool) else 0
        source, scale = self._index.get_stored_tensor(pool.input[0] if pool and stride else epilogue.source_name)
        if len(self._index.get_shape(name)) != 4 or not (stride or scale or epilogue.scale):
            return None
        scale_ratio = (scale or 1.0) / (epilogue.scale or 1.0)
        return steps.Conversion((source,), (name,), scale_ratio, stride or 1, epilogue.relu, epilogue.dtype)
