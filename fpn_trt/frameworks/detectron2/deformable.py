"""Detectron2's deformable convolutions on torchvision's operator, which runs on a CPU and can be exported."""

from typing import Any

from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn
from torchvision.ops import deform_conv2d


def _run_layer(layer: Any, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    x = deform_conv2d(x, offset, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, mask)
    x = x if layer.norm is None else layer.norm(x)
    return x if layer.activation is None else layer.activation(x)


class ExportableDeformConv(DeformConv):
    forward = _run_layer


class ExportableModulatedDeformConv(ModulatedDeformConv):
    forward = _run_layer


def substitute_deformable_layers(snapshot: nn.Module) -> None:
    """Change the class of each deformable convolution in `snapshot`, which keeps the names of its weights."""
    substitutes: dict[type, type[nn.Module]] = {
        DeformConv: ExportableDeformConv,
        ModulatedDeformConv: ExportableModulatedDeformConv,
    }
    for layer in snapshot.modules():
        if type(layer) in substitutes:
            layer.__class__ = substitutes[type(layer)]
