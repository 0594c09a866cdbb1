"""Torch implementations of ONNX's convolution, linear, pooling, resize and normalization operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def require_supported(condition: object) -> None:
    """Reject a node's attributes unless `condition` is true. `get_torch_operator` reports the node."""
    if not condition:
        raise NotImplementedError


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute a linear layer. On a GPU, use a 1x1 convolution, whose cuDNN workspace belongs to the CUDA graph.

    cuBLAS keeps one workspace per stream, which all graphs captured on it would share and which `torch.compile` frees.
    """
    if not x.is_cuda:
        return functional.linear(x, weight, bias)
    pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return torch.conv2d(pixels, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _make_conv(
    strides: Any = (1, 1), pads: Any = (0,) * 4, dilations: Any = (1, 1), group: int = 1, **_: Any
) -> Callable[..., Tensor]:
    require_supported(len(pads) == 4)
    top, left, bottom, right = pads

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if (top, left) == (bottom, right):
            return torch.conv2d(x, weight, bias, strides, (top, left), dilations, group)
        return torch.conv2d(functional.pad(x, (left, right, top, bottom)), weight, bias, strides, 0, dilations, group)

    return run


def _make_conv_transpose(
    strides: Any = (1, 1), pads: Any = (0,) * 4, dilations: Any = (1, 1), group: int = 1, output_padding: Any = (0, 0),
    kernel_shape: Any = None,
) -> Callable[..., Tensor]:  # fmt: skip
    require_supported(len(pads) == 4 and pads[:2] == pads[2:])
    return lambda x, w, b=None: torch.conv_transpose2d(x, w, b, strides, pads[:2], output_padding, group, dilations)


def _make_deform_conv(
    strides: Any = (1, 1), pads: Any = (0,) * 4, dilations: Any = (1, 1), **_: Any
) -> Callable[..., Tensor]:
    from torchvision.ops import deform_conv2d  # Slow to import, and few graphs need it.

    require_supported(len(pads) == 4 and pads[:2] == pads[2:])
    return lambda x, w, offset, b=None, mask=None: deform_conv2d(x, offset, w, b, strides, pads[:2], dilations, mask)


def _make_gemm(transA: int = 0, transB: int = 0, alpha: float = 1, beta: float = 1) -> Callable[..., Tensor]:
    require_supported((transA, alpha, beta) == (0, 1, 1))

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = linear(x, weight if transB else weight.T)
        return result if bias is None else result + bias

    return run


def _make_pool(
    function: Callable[..., Tensor], kernel_shape: Any, strides: Any = (1, 1), pads: Any = (0,) * 4, ceil_mode: int = 0,
    dilations: Any = (1, 1), storage_order: int = 0, **attributes: int,
) -> Callable[[Tensor], Tensor]:  # fmt: skip
    require_supported(len(kernel_shape) == 2 and pads[:2] == pads[2:] and set(dilations) == {1})
    options = (
        {"count_include_pad": bool(attributes.get("count_include_pad"))} if function is functional.avg_pool2d else {}
    )
    return lambda x: function(x, kernel_shape, strides, pads[:2], ceil_mode=bool(ceil_mode), **options)


def _make_resize(
    mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel", nearest_mode: str = "round_prefer_floor",
    antialias: int = 0, axes: Any = None, **_: Any,
) -> Callable[..., Tensor]:  # fmt: skip
    require_supported(not antialias and axes is None)
    if mode == "nearest":
        require_supported((coordinate_transformation_mode, nearest_mode) == ("asymmetric", "floor"))
        options: dict[str, Any] = {"mode": "nearest"}
    else:
        align_corners = {"align_corners": True, "half_pixel": False, "pytorch_half_pixel": False}
        options = {"mode": f"bi{mode}", "align_corners": align_corners[coordinate_transformation_mode]}

    def run(x: Tensor, _: object = None, scales: Tensor | None = None, sizes: Tensor | None = None) -> Tensor:
        if sizes is not None:
            return functional.interpolate(x, sizes.tolist()[2:], **options)
        assert scales is not None
        return functional.interpolate(x, scale_factor=scales.tolist()[2:], **options)

    return run


def _make_layer_norm(axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Callable[..., Tensor]:
    return lambda x, weight, bias=None: functional.layer_norm(x, x.shape[axis:], weight, bias, epsilon)


def _make_batch_norm(epsilon: float = 1e-5, momentum: float = 0, training_mode: int = 0) -> Callable[..., Tensor]:
    require_supported(not training_mode)
    return lambda x, weight, bias, mean, variance: functional.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


# Each factory takes the node's attributes as keyword arguments, and returns the function.
LAYER_FACTORIES: dict[str, Callable[..., Callable[..., Tensor]]] = {
    "AveragePool": functools.partial(_make_pool, functional.avg_pool2d),
    "BatchNormalization": _make_batch_norm,
    "Conv": _make_conv,
    "ConvTranspose": _make_conv_transpose,
    "DeformConv": _make_deform_conv,
    "Gemm": _make_gemm,
    "InstanceNormalization": lambda epsilon=1e-5: lambda x, w, b: functional.group_norm(x, x.shape[1], w, b, epsilon),
    "LayerNormalization": _make_layer_norm,
    "MaxPool": functools.partial(_make_pool, functional.max_pool2d),
    "Resize": _make_resize,
}
