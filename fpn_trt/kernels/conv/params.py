"""A convolution's weights and geometry, in the form that the kernels take."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpn_trt.utils.aliases import Size

MAX_TAPS = 31  # The limit on kernel_h * kernel_w. The main loop keeps one validity bit for each tap.


class ConvGeometry(NamedTuple):
    kernel_h: int = 1
    kernel_w: int = 1
    stride: int = 1
    dilation: int = 1
    pad_top: int = 0
    pad_left: int = 0
    pad_bottom: int = 0
    pad_right: int = 0

    @property
    def tap_count(self) -> int:
        return self.kernel_h * self.kernel_w

    def get_output_size(self, height: int, width: int) -> Size:
        span_h = height + self.pad_top + self.pad_bottom - self.dilation * (self.kernel_h - 1) - 1
        span_w = width + self.pad_left + self.pad_right - self.dilation * (self.kernel_w - 1) - 1
        return span_h // self.stride + 1, span_w // self.stride + 1


POINTWISE = ConvGeometry()


class Activation(NamedTuple):
    """A function of `kernels.conv.activation`."""

    name: str
    alpha: float = 0.0  # The slope of "leaky_relu", "hard_sigmoid" and "hard_swish"; the lower bound of "clip".
    beta: float = 0.0  # The offset of "hard_sigmoid" and "hard_swish"; the upper bound of "clip".
    precedes_residual: bool = False
    out_multiplier: float = 1.0  # Converts its result to the units of an INT8 output.


@dataclass(frozen=True)
class ConvParams:
    """Computes `relu(activation(acc * scale + bias + residual * residual_scale))` in the units of `out_dtype`."""

    weight: Tensor  # (out_channels, kernel_h * kernel_w * in_channels), FP16 or INT8 like the input.
    bias_scale: Tensor  # FP32 (2, out_channels): the biases, then the scales.
    geometry: ConvGeometry
    relu: bool
    out_dtype: torch.dtype
    residual_scale: float = 1.0
    activation: Activation | None = None
    has_channel_scale: bool = False  # Whether the scales include a factor of the model's, such as a layer scale.

    @cached_property
    def out_channels(self) -> int:
        return len(self.weight)

    @cached_property
    def in_channels(self) -> int:
        return self.weight.shape[1] // (self.geometry.kernel_h * self.geometry.kernel_w)

    @cached_property
    def k_bytes(self) -> int:
        """The size of the GEMM's K dimension, in bytes."""
        return self.weight.shape[1] * self.weight.itemsize

    @cached_property
    def has_scale(self) -> bool:
        """Whether the scales can differ from 1."""
        return self.has_channel_scale or torch.int8 in (self.weight.dtype, self.out_dtype)

    @cached_property
    def has_extended_epilogue(self) -> bool:
        """Whether it has an epilogue step that the kernels of fused convolutions lack."""
        return self.activation is not None or self.has_channel_scale

    @cached_property
    def activation_arguments(self) -> dict[str, Any]:
        """The kernel arguments for `apply_activation`. Only the function's name selects a compiled kernel."""
        if self.activation is None:
            return {"activation_arguments": None, "ACTIVATION": ""}
        name, alpha, beta, _, out_multiplier = self.activation
        values = (alpha, beta, out_multiplier) if self.out_dtype == torch.int8 else (alpha, beta)
        return {"activation_arguments": tuple(map(float, values)), "ACTIVATION": name}

    @cached_property
    def epilogue_arguments(self) -> dict[str, Any]:
        """The kernel arguments for `load_bias_scale` and `apply_epilogue`."""
        return {"APPLY_RELU": self.relu, "HAS_SCALE": self.has_scale, **self.activation_arguments}

    @cached_property
    def activates_before_residual(self) -> bool:
        return self.activation is not None and self.activation.precedes_residual

    @cached_property
    def operand_order_weight(self) -> Tensor:
        """`weight` in the channel order of `vectors_to_operand`: each 64 bytes are transposed as 4x4 words."""
        words = self.weight.view(torch.int32).unflatten(1, (-1, 4, 4))
        return words.transpose(2, 3).flatten(1).view(self.weight.dtype)

    @cached_property
    def permuted_weight(self) -> Tensor:
        """`weight` with its rows in the order of `get_channel_permutation`, for 16-byte vectors."""
        return _permute_rows(self.weight)

    @cached_property
    def permuted_operand_order_weight(self) -> Tensor:
        return _permute_rows(self.operand_order_weight)

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for convolutions that one compiled kernel can run."""
        epilogue = self.activation, self.has_scale
        return self.weight.shape, self.weight.dtype, self.geometry, self.relu, self.out_dtype, *epilogue

    def get_output_shape(self, x: Tensor) -> tuple[int, int, int, int]:
        return len(x), self.out_channels, *self.geometry.get_output_size(*x.shape[2:])


def _permute_rows(weight: Tensor) -> Tensor:
    """Permute on the host. Kernels read weights before their PDL wait, so the preceding kernel must not write them."""
    rows = weight.cpu().unflatten(0, (-1, 4, 8 // weight.itemsize, 2))
    return rows.transpose(1, 2).flatten(0, 3).to(weight.device)


class BottleneckParams(NamedTuple):
    """The convolutions of a fused ResNet bottleneck."""

    mid: ConvParams  # The 3x3.
    expand: ConvParams  # The 1x1 to four times the channels, which adds the residual.
    downsample: ConvParams | None  # The 1x1 on the residual branch.
    next_reduce: ConvParams | None  # The first 1x1 of the next block.
