"""A graph as a list of steps, and the loop that runs them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from onnx import NodeProto
from torch import Tensor

from fpn_trt.executors.native.fusion import fuse_steps, sort_topologically
from fpn_trt.executors.native.layer_patterns import LayerMatcher
from fpn_trt.executors.native.steps import RunContext, Step, TorchOperator
from fpn_trt.graph import torch_ops
from fpn_trt.graph.ir import Graph
from fpn_trt.kernels.conv.tuning import PlanOverride
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.workspace import Workspace


class Program:
    """Raises `UnsupportedError` for a graph with a layer that it cannot run."""

    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        device_info: DeviceInfo | None,
        *,
        int8_input: bool = False,
        implementation: Callable[[NodeProto], torch_ops.Operator] = torch_ops.get_torch_operator,
    ) -> None:
        """Without `device_info`, every layer is a torch operator.

        With it, an output that is only dequantized stays in INT8. With `int8_input`, so does the input if it is only
        quantized, and `input_scale` is its scale.
        """
        self._graph, self._device, self._implementation = graph.copy(), device, implementation
        self._graph.drop_identities()
        matcher = LayerMatcher(self._graph, device) if device_info else None
        self.input, self.input_scale = graph.input_names[0], None
        if matcher and int8_input and (quantized := matcher.get_quantized_input(self.input)):
            self.input, self.input_scale = quantized
        self.outputs = [self._graph.resolve_identities(name) for name in graph.output_names]
        if matcher:
            self.outputs = [matcher.get_stored_tensor(name)[0] for name in self.outputs]
        self.steps = self._plan_steps(matcher)
        if device_info:
            self.steps = fuse_steps(self.steps, self.outputs, device_info)
        self._schedule = self._compute_lifetimes(self.steps)
        del self._graph, self._constants

    def truncate(self, steps: list[Step], outputs: Sequence[str]) -> None:
        """Make `run` execute only `steps`, and return the tensors `outputs`."""
        self.steps, self.outputs = steps, list(outputs)
        self._schedule = self._compute_lifetimes(steps)

    def _plan_steps(self, matcher: LayerMatcher | None) -> list[Step]:
        """Iterate over the nodes in reverse, and create a step for each tensor that a later step needs."""
        graph, needed, steps = self._graph, set(self.outputs), list[Step]()
        self._producers = {name: node for node in graph.nodes for name in node.output}
        self._on_device, self._constants = set(graph.find_input_dependents()), dict[tuple[str, bool], Tensor | None]()
        for node in reversed(graph.nodes):
            if needed.intersection(node.output) - {self.input}:
                kernel = matcher.match_step(node.output[0]) if matcher and node.output[0] in self._on_device else None
                steps.append(kernel or self._make_operator_step(node))
                needed.update(steps[-1].inputs)
        return sort_topologically(steps[::-1])

    def _make_operator_step(self, node: NodeProto) -> TorchOperator:
        arguments, upload_indices = list[str | Tensor | None](), set()
        for index, name in enumerate(node.input):
            is_host_input = index in torch_ops.HOST_INPUTS.get(node.op_type, ())
            if is_host_input and name in self._on_device:
                raise torch_ops.UnsupportedError(f"the native backend cannot run {node.name}, which depends on data")
            to_device = node.output[0] in self._on_device and not is_host_input
            constant = self._get_constant(name, to_device) if name else None
            arguments.append(name if name and constant is None else constant)
            if name and constant is None and to_device and name not in self._on_device:
                upload_indices.add(index)
        return TorchOperator(
            node.op_type, self._implementation(node), tuple(arguments), (*node.output,), frozenset(upload_indices)
        )

    def _get_constant(self, name: str, to_device: bool) -> Tensor | None:
        """Return the value of a weight or of its quantization, and None for any other tensor."""
        if (name, to_device) not in self._constants:
            node, value = self._producers.get(name), None
            if name in self._graph.constants:
                value = torch.tensor(self._graph.constants[name], device=self._device if to_device else "cpu")
            elif node and node.op_type.endswith("uantizeLinear") and name not in self._on_device:
                (value,) = self._implementation(node)(*(self._get_constant(item, to_device) for item in node.input))
            if value is not None and value.ndim == 4:
                value = value.contiguous(memory_format=torch.channels_last)
            self._constants[name, to_device] = value
        return self._constants[name, to_device]

    def _compute_lifetimes(self, steps: list[Step]) -> list[tuple[Step, list[str], set[str]]]:
        """Return each step with the tensors that are dead after it, and those of them that no view aliases."""
        view_steps = [step for step in steps if isinstance(step, TorchOperator) and step.op_type in torch_ops.VIEW_OPS]
        viewed = {self.input, *(name for step in view_steps for name in (*step.inputs, *step.outputs))}
        live, schedule = set(self.outputs), []
        for step in reversed(steps):
            dead = [name for name in dict.fromkeys(step.inputs) if name not in live]
            schedule.append((step, dead, set(dead) - viewed))
            live.update(dead)
        return schedule[::-1]

    @property
    def has_kernels_for_all_layers(self) -> bool:
        """Whether every layer with weights is one of our kernels."""
        weighted_op_types = ("Conv", "DeformConv", "Gemm", "MatMul", "InstanceNormalization", "LayerNormalization")
        return not any(isinstance(step, TorchOperator) and step.op_type in weighted_op_types for step in self.steps)

    @property
    def needs_warm_up(self) -> bool:
        """Whether a step may upload a value or select a cuDNN plan at a new size. Views do neither."""
        operators = [step for step in self.steps if isinstance(step, TorchOperator)]
        return any(step.op_type not in torch_ops.VIEW_OPS or step.upload_indices for step in operators)

    @property
    def is_capturable(self) -> bool:
        """A product of two activations needs cuBLAS, which a CUDA graph must not hold; see `torch_layers.linear`."""
        if any(isinstance(step, TorchOperator) and step.op_type == "DeformConv" for step in self.steps):
            return False  # Torchvision's operator also calls cuBLAS.
        matmuls = [step for step in self.steps if isinstance(step, TorchOperator) and step.op_type == "MatMul"]
        return all(isinstance(other := step.arguments[1], Tensor) and other.ndim == 2 for step in matmuls)

    def run(
        self,
        images: Tensor,
        workspace: Workspace,
        uploaded: dict[str, Tensor],
        callback: Callable[[str, Tensor], object] | None = None,
        plan_overrides: Mapping[str, PlanOverride] | None = None,
    ) -> list[Tensor]:
        """`uploaded` is for one shape, and is filled by its first run. `callback` receives each new tensor."""
        context = RunContext(workspace, {self.input: images}, uploaded, plan_overrides=plan_overrides or {})
        for step, dead, context.last_uses in self._schedule:
            step.run(context)
            self._release(context, dead, step.outputs)
            for name in step.outputs if callback else ():
                callback(name, context.values[name])  # type: ignore[misc]
        return [context.values[name] for name in self.outputs]

    @staticmethod
    def _release(context: RunContext, names: Sequence[str], produced: Sequence[str]) -> None:
        for name in names:
            value = context.values.pop(name)
            if name in context.last_uses and all(value is not context.values.get(output) for output in produced):
                context.workspace.release(value)
