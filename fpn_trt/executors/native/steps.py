"""The launches that a graph is compiled into. Each step reads and writes tensors by name.

Steps import their kernels when they run, so that a graph can be planned where Triton is not installed.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from fpn_trt.errors import ModelError
from fpn_trt.graph.torch_ops import Operator
from fpn_trt.kernels.conv.params import BottleneckParams, ConvGeometry, ConvParams
from fpn_trt.kernels.conv.tuning import PlanOverride
from fpn_trt.kernels.conv.variant_params import DepthwiseParams, GroupConvParams, TransposedConvParams, VariantParams
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div


@dataclass
class RunContext:
    """The state of one run of a graph."""

    workspace: Workspace
    values: dict[str, Tensor]
    uploaded: dict[str, Tensor]  # Device copies of values that depend only on the shape. They outlive the run.
    last_uses: Collection[str] = ()  # The current step is the last consumer of these, so it may overwrite them.
    plan_overrides: Mapping[str, PlanOverride] = field(default_factory=dict)  # By the name of a step's first output.

    def get_feature_map(self, name: str) -> Tensor:
        """Return a tensor as a channels-last map. The rows of a linear layer's input become maps of one pixel."""
        value = self.values[name]
        value = (value[:, :, None, None] if value.ndim == 2 else value).contiguous(memory_format=torch.channels_last)
        return value.clone() if value.data_ptr() % 16 else value  # The TMA cannot read a misaligned view.

    def allocate_output(self, name: str, shape: Sequence[int], dtype: torch.dtype, alias: str | None = None) -> Tensor:
        """Return the map `name`. It takes the memory of the tensor `alias` if that is dead afterwards and fits."""
        dead = self.values[alias] if alias and alias in self.last_uses else None
        if dead is not None and self.workspace.allocator.owns(dead) and (dead.shape, dead.dtype) == (shape, dtype):
            self.values[name] = dead
        else:
            self.values[name] = self.workspace.empty_feature_map(shape, dtype)
        return self.values[name]


class Step(Protocol):
    @property
    def inputs(self) -> Sequence[str]: ...

    @property
    def outputs(self) -> Sequence[str]: ...

    def run(self, context: RunContext) -> None: ...


def _concatenate_fields[S: (Convolution, GroupNorm)](first: S, second: S, names: Sequence[str]) -> S:
    return replace(first, **{name: getattr(first, name) + getattr(second, name) for name in names})


def _broadcast_to(residual: Tensor, output: Tensor) -> Tensor:
    if residual.shape == output.shape:
        return residual
    return residual.expand_as(output).contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True)
class Convolution:
    """One convolution, or convolutions of one signature on several maps. See `kernels.conv.operands`."""

    convs: tuple[ConvParams, ...]
    sources: tuple[str, ...]
    outputs: tuple[str, ...]
    is_linear: bool = False  # It flattens its source in NHWC order, and returns a matrix.
    residual: str | None = None
    upsample_residual: bool = False
    downsample: ConvParams | None = None
    predictors: tuple[ConvParams, ...] = ()

    @property
    def inputs(self) -> Sequence[str]:
        return (*self.sources, self.residual) if self.residual else self.sources

    @property
    def stride(self) -> int:
        return self.convs[0].geometry.stride

    @property
    def is_fusible(self) -> bool:
        """Whether it can share a kernel with the convolution before or after it."""
        return not (self.is_linear or self.convs[0].has_extended_epilogue)

    @property
    def group_key(self) -> Hashable:
        """Equal for steps that can share a launch, and None for one that cannot."""
        if self.residual or self.is_linear:
            return None
        return self.convs[0].signature, *(predictor.signature for predictor in self.predictors[:1])

    def merge(self, other: "Convolution") -> "Convolution":
        return _concatenate_fields(self, other, ("convs", "sources", "outputs", "predictors"))

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.conv.dispatch import conv2d
        from fpn_trt.kernels.conv.operands import ConvOperands

        conv, last_conv = self.convs[0], (self.predictors or self.convs)[0]
        inputs = list(map(context.get_feature_map, self.sources))
        if self.is_linear:
            inputs = [x.permute(0, 2, 3, 1).reshape(len(x), -1, 1, 1) for x in inputs]
        adds_directly = not (self.upsample_residual or self.downsample)
        alias = self.residual if adds_directly and self.residual not in self.sources else None
        shapes = [(x.shape[0], last_conv.out_channels, *conv.geometry.get_output_size(*x.shape[2:])) for x in inputs]
        outputs = [
            context.allocate_output(name, shape, last_conv.out_dtype, alias)
            for name, shape in zip(self.outputs, shapes, strict=True)
        ]
        if self.is_linear:
            context.values[self.outputs[0]] = outputs[0].flatten(1)
        residual = context.get_feature_map(self.residual) if self.residual else None
        if residual is not None and adds_directly:
            residual = _broadcast_to(residual, outputs[0])
        fused = residual, self.upsample_residual, self.downsample, self.predictors
        operands = ConvOperands(self.convs, inputs, outputs, *fused)
        conv2d(context.workspace, operands, context.plan_overrides.get(self.outputs[0]))


@dataclass(frozen=True)
class ConvolutionVariant:
    """A depthwise, group or transposed convolution. See `kernels.conv.variant_params`."""

    params: VariantParams
    inputs: tuple[str]
    outputs: tuple[str]

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.conv.conv_transpose import run_conv_transpose
        from fpn_trt.kernels.conv.depthwise import run_depthwise
        from fpn_trt.kernels.conv.group_conv import run_group_conv

        params, x = self.params, context.get_feature_map(self.inputs[0])
        output = context.allocate_output(self.outputs[0], params.get_output_shape(x), params.conv.out_dtype)
        match params:
            case DepthwiseParams():
                run_depthwise(context.workspace, params, x, output)
            case GroupConvParams():
                run_group_conv(context.workspace, params, x, output)
            case TransposedConvParams():
                run_conv_transpose(context.workspace, params, x, output)


@dataclass(frozen=True)
class DeformableConvolution:
    """See `kernels.conv.deform_sample`."""

    product: Step  # The 1x1 convolution of the samples, with the epilogue.
    inputs: tuple[str, ...]  # The map, the offsets, and any mask.
    geometry: ConvGeometry
    group_count: int
    offset_group_count: int

    @property
    def outputs(self) -> Sequence[str]:
        return self.product.outputs

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.conv.deform_sample import sample_deformed

        x, offsets, *masks = map(context.get_feature_map, self.inputs)
        size, tap_count = self.geometry.get_output_size(*x.shape[2:]), self.geometry.tap_count
        sample_count, (samples_name,) = self.offset_group_count * tap_count, self.product.inputs
        expected = [(len(x), 2 * sample_count, *size), *[(len(x), sample_count, *size)] * len(masks)]
        if (shapes := [tuple(item.shape) for item in (offsets, *masks)]) != expected:
            raise ModelError(
                f"the offsets and mask of {self.outputs[0]} have the shapes {shapes}; expected {expected}."
            )
        samples = context.allocate_output(samples_name, (len(x), tap_count * x.shape[1], *size), x.dtype)
        sample_deformed(
            context.workspace, x, offsets, masks[0] if masks else None, samples,
            geometry=self.geometry, group_count=self.group_count,
        )  # fmt: skip
        self.product.run(context)
        context.workspace.release(context.values.pop(samples_name))


@dataclass(frozen=True)
class Bottleneck:
    """See `kernels.conv.bottleneck`. The outputs are the block's, then that of any `params.next_reduce`."""

    params: BottleneckParams
    inputs: tuple[str, str]  # The 3x3's input, and the block's input.
    outputs: tuple[str, ...]

    @property
    def stride(self) -> int:
        return self.params.mid.geometry.stride

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.conv.dispatch import run_bottleneck
        from fpn_trt.kernels.conv.operands import BottleneckOperands

        (mid, expand, downsample, next_reduce), (x, residual) = self.params, map(context.get_feature_map, self.inputs)
        shape = len(x), expand.out_channels, *mid.geometry.get_output_size(*x.shape[2:])
        alias, next_output = None if downsample else self.inputs[1], None
        output = context.allocate_output(self.outputs[0], shape, expand.out_dtype, alias)
        if next_reduce:
            next_output = context.allocate_output(self.outputs[1], next_reduce.get_output_shape(output), output.dtype)
        residual = residual if downsample else _broadcast_to(residual, output)
        operands = BottleneckOperands(self.params, x, residual, output, next_output)
        run_bottleneck(context.workspace, operands, context.plan_overrides.get(self.outputs[0]))


@dataclass(frozen=True)
class Stem:
    """See `kernels.conv.stem`."""

    conv: ConvParams
    inputs: tuple[str]
    outputs: tuple[str]
    offset: float
    scale: float | None  # Of an INT8 output.

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.conv.stem import run_stem

        batch_size, _, height, width = (x := context.get_feature_map(self.inputs[0])).shape
        shape = batch_size, self.conv.out_channels, ceil_div(height, 2), ceil_div(width, 2)
        output = context.allocate_output(self.outputs[0], shape, torch.int8 if self.scale else torch.float16)
        run_stem(context.workspace, self.conv, x, output, offset=self.offset, scale=self.scale or 1.0)


@dataclass(frozen=True)
class GroupNorm:
    """See `kernels.conv.group_norm`."""

    bias_scales: tuple[Tensor, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    group_count: int
    epsilon: float
    relu: bool
    dtype: torch.dtype

    @property
    def group_key(self) -> Hashable:
        return self.bias_scales[0].shape, self.group_count, self.epsilon, self.relu, self.dtype

    def merge(self, other: "GroupNorm") -> "GroupNorm":
        return _concatenate_fields(self, other, ("bias_scales", "inputs", "outputs"))

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.conv.group_norm import group_norm

        inputs = list(map(context.get_feature_map, self.inputs))
        outputs = [
            context.allocate_output(name, x.shape, self.dtype) for name, x in zip(self.outputs, inputs, strict=True)
        ]
        group_norm(
            context.workspace, inputs, self.bias_scales, outputs,
            group_count=self.group_count, epsilon=self.epsilon, relu=self.relu,
        )  # fmt: skip


@dataclass(frozen=True)
class Conversion:
    """Subsamples, rescales and converts one map."""

    inputs: tuple[str]
    outputs: tuple[str]
    scale: float
    stride: int
    relu: bool
    dtype: torch.dtype

    def run(self, context: RunContext) -> None:
        from fpn_trt.kernels.copy import convert_feature_map

        batch_size, channels, height, width = (x := context.get_feature_map(self.inputs[0])).shape
        shape = batch_size, channels, ceil_div(height, self.stride), ceil_div(width, self.stride)
        output = context.allocate_output(self.outputs[0], shape, self.dtype)
        convert_feature_map(context.workspace, x, output, scale=self.scale, stride=self.stride, relu=self.relu)


@dataclass(frozen=True)
class TorchOperator:
    """One node. Shape arithmetic runs on the host, and a result of it that a GPU operator needs is uploaded once."""

    op_type: str
    operator: Operator
    arguments: tuple[str | Tensor | None, ...]  # A name, a constant, or None for an omitted input.
    outputs: tuple[str, ...]
    upload_indices: frozenset[int] = field(default_factory=frozenset)  # The arguments to copy from the host.

    @property
    def inputs(self) -> Sequence[str]:
        return [item for item in self.arguments if isinstance(item, str)]

    def run(self, context: RunContext) -> None:
        arguments = [context.values[item] if isinstance(item, str) else item for item in self.arguments]
        for index in self.upload_indices:
            if (name := str(self.arguments[index])) not in context.uploaded:
                context.uploaded[name] = context.values[name].to(context.workspace.device)
            arguments[index] = context.uploaded[name]
        context.values.update(zip(self.outputs, self.operator(*arguments), strict=False))
