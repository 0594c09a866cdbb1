"""Trace a PyTorch module to an FP32 graph whose weights are inputs, so that one trace serves any weights."""

import ast
import re
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor, nn

from fpn_trt.errors import ModelError
from fpn_trt.graph.ir import OPSET, Graph, get_shape, make_value_info
from fpn_trt.graph.passes.fold import fold_constants, fold_norms, replace_frozen_norms
from fpn_trt.graph.tracing.fast_tracer import record_graph
from fpn_trt.graph.tracing.signature import DynamicShapeError, check_no_size_branches, get_named_weights

_EXPORT_LOCK = threading.Lock()  # `torch.export` modifies process-wide state.
EXPORT_TIMEOUT_SECONDS = 30  # CPU time allowed for the first of an export's three passes.
DEFORM_CONV_OPSET = 19  # The first that has DeformConv.
AXIS_NAMES = ("batch", "channels", "height", "width")


@dataclass(frozen=True)
class TraceInterface:
    """The inputs and outputs of a module to trace, each of which is one tensor."""

    name: str
    inputs: dict[str, tuple[int, ...]]  # The shapes to trace at.
    outputs: tuple[str, ...]
    dynamic_axes: tuple[int, ...]  # The input axes whose sizes may vary.


def trace_module(module: nn.Module, interface: TraceInterface) -> bytes:
    """Return the serialized graph of a CPU FP32 `module` in eval mode, without modifying `module`.

    Its weights become additional named inputs.
    """
    if conflicts := set(interface.inputs) & set(interface.outputs):
        raise ModelError(f"the backbone has a level named {conflicts.pop()!r}, which is the graph's input; rename it.")
    traceable, shapes = replace_frozen_norms(module).eval(), list(interface.inputs.values())
    graph = record_graph(traceable, shapes, interface.dynamic_axes)
    if graph is None:
        check_no_size_branches(traceable, shapes, interface.dynamic_axes)
        graph = Graph(model := _export_with_torch(traceable, interface))
        _link_resizes_to_laterals(graph, {value.name: value.type for value in model.graph.value_info})
        for node in graph.nodes:
            node.doc_string = _get_module_path(node.metadata_props)
    _name_by_module(graph, interface)
    return graph.serialize()


def bind_weights(serialized: bytes, module: nn.Module, interface: TraceInterface) -> Graph:
    """Return the folded graph with the weights of `module`, given the `serialized` trace of an equivalent module."""
    graph, weights = Graph.parse(serialized), get_named_weights(replace_frozen_norms(module))
    for name in graph.input_names[len(interface.inputs) :]:
        graph.add_constant(name, weights[name].detach().contiguous().numpy())
    del graph.inputs[len(interface.inputs) :]
    fold_constants(graph)
    fold_norms(graph)
    graph.sort_and_prune_nodes()
    return graph


def _make_examples(interface: TraceInterface) -> tuple[Tensor, ...]:
    return tuple(torch.zeros(shape, dtype=torch.float32) for shape in interface.inputs.values())


def _export_with_torch(module: nn.Module, interface: TraceInterface) -> onnx.ModelProto:
    from onnxscript import optimizer  # Takes a second to import, which a cache hit should not pay.

    examples, dynamic_shapes = _make_examples(interface), torch.export.ShapesCollection()
    for example in examples:
        dynamic_shapes[example] = dict.fromkeys(interface.dynamic_axes, torch.export.Dim.DYNAMIC)
    try:
        with _EXPORT_LOCK, torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            with warnings.catch_warnings(action="ignore"):
                with _enforce_timeout(module):
                    program = torch.export.export(module, examples, dynamic_shapes=dynamic_shapes, strict=False)
                is_deformable = any("deform_conv2d" in str(node.target) for node in program.graph.nodes)
                opset = DEFORM_CONV_OPSET if is_deformable else OPSET
                exported = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
    except DynamicShapeError:
        raise
    except Exception as error:
        raise ModelError(
            f"{_describe_failed_module(module, interface, error)} cannot be exported: {_summarize_error(error)} "
            "A network's operations must not depend on its input's values or size; "
            "rewrite that module without the branch or operation."
        ) from error
    assert exported is not None
    graph = exported.model.graph
    for name in [name for name in get_named_weights(module) if name in graph.initializers]:
        value = graph.initializers.pop(name)
        value.const_value = None
        graph.inputs.append(value)
    optimizer.fold_constants(exported.model)
    return exported.model_proto


@contextmanager
def _enforce_timeout(module: nn.Module) -> Iterator[None]:
    """Raise a `DynamicShapeError` from the next submodule call after `EXPORT_TIMEOUT_SECONDS`.

    Repeated padding to a multiple of a window size produces symbolic shapes that take hours to simplify.
    """
    deadline = time.thread_time() + EXPORT_TIMEOUT_SECONDS

    def check_deadline(*_: object) -> None:
        if time.thread_time() > deadline:
            raise DynamicShapeError(f"working out its sizes took more than {EXPORT_TIMEOUT_SECONDS} seconds")

    with ExitStack() as hooks:
        for submodule in module.modules():
            hooks.enter_context(submodule.register_forward_pre_hook(check_deadline))
        yield


def _summarize_error(error: BaseException) -> str:
    """Return the type and the first line of the root cause of `error`."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200].rstrip('.')}."


def _describe_failed_module(network: nn.Module, interface: TraceInterface, error: BaseException) -> str:
    """Return the path and class of the innermost module that raised `error` or that uses the operator it names."""
    names = {id(module): name for name, module in network.named_modules()}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    paths = [names[id(owner)] for owner in owners if id(owner) in names]
    if not paths and (operator := re.search(r"op='\w+\.(\w+)'", "".join(traceback.format_exception(error)))):
        paths = _find_operator_callers(network, interface, operator[1])
    name = next(filter(None, reversed(paths)), None) or next(network.named_children())[0]
    return f"{name} ({type(network.get_submodule(name)).__name__})"


def _find_operator_callers(network: nn.Module, interface: TraceInterface, operator: str) -> list[str]:
    """Return the module paths, outermost first, of the first call to `operator`."""
    with _EXPORT_LOCK:
        nodes = torch.export.export(network, _make_examples(interface), strict=False).graph.nodes
    stacks = [node.meta["nn_module_stack"] for node in nodes if operator.lstrip("_") in str(node.target)]
    return [path for stack in stacks[:1] for path, _ in stack.values()]


def _link_resizes_to_laterals(graph: Graph, types: dict[str, onnx.TypeProto]) -> None:
    """Make each top-down Resize take its output shape from the lateral map that it is added to.

    The exporter derives that shape from the input's shape, which would prevent a change of the input's layout.
    """
    for resize in graph.find_nodes("Resize"):
        add = graph.get_sole_consumer(resize.output[0])
        if add is None or add.op_type != "Add" or len(resize.input) < 4:
            continue
        lateral = next((name for name in add.input if name != resize.output[0]), "")
        if lateral in types and types[lateral] == types.get(resize.output[0]):
            resize.input[3] = graph.add_node("Shape", [lateral], f"{resize.name}.shape")


def _name_by_module(graph: Graph, interface: TraceInterface) -> None:
    """Name nodes and tensors after the user's modules, so that reports and INT8 scales have stable names.

    Each node's `doc_string` must be its module's path.
    """
    graph.sort_and_prune_nodes()
    names, name_counts = dict(zip(graph.input_names, interface.inputs, strict=False)), Counter[str]()
    for node in graph.nodes:
        module, node.doc_string = node.doc_string or interface.name, ""
        base = module if node.op_type in ("Conv", "Gemm") else f"{module}:{node.op_type}"
        node.name = f"{base}#{name_counts[base]}" if name_counts[base] else base
        name_counts[base] += 1
        names |= {name: f"{node.name}/{index}" for index, name in enumerate(node.output) if name}
        del node.metadata_props[:]  # These contain stack traces with the user's file paths.
        if any(item.HasField("g") for item in node.attribute):
            raise ModelError(f"{module} has data-dependent control flow; rewrite it with `torch.where`.")
    graph.rename_tensors(names)
    for index, (name, shape) in enumerate(interface.inputs.items()):
        suffix = f"_{name}" if len(interface.inputs) > 1 else ""
        graph.inputs[index] = _make_named_value_info(
            name, [0 if axis in interface.dynamic_axes else dim for axis, dim in enumerate(shape)], suffix
        )
    for weight in graph.inputs:
        del weight.metadata_props[:]
    for index, name in enumerate(interface.outputs):
        graph.add_node("Identity", [names.get(source := graph.outputs[index].name, source)], name)
        graph.outputs[index] = _make_named_value_info(name, get_shape(graph.outputs[index]), f"_{name}")


def _make_named_value_info(name: str, shape: list[int], suffix: str) -> onnx.ValueInfoProto:
    """Return a value info in which each 0 of `shape` is a named dynamic dimension."""
    return make_value_info(name, [dim or AXIS_NAMES[axis] + (suffix if axis else "") for axis, dim in enumerate(shape)])


def _get_module_path(metadata: Iterable[onnx.StringStringEntryProto]) -> str:
    scopes: list[str] = next(
        (ast.literal_eval(item.value) for item in metadata if item.key.endswith("name_scopes")), []
    )
    return next((scope for scope in reversed(scopes[:-1]) if scope), "")
