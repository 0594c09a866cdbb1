"""Faster R-CNN with random weights on each family of backbone."""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN, mobilenet_backbone, resnet_fpn_backbone
from torchvision.ops import Conv2dNormActivation, DeformConv2d

from tests.support.untrained import calibrate_heads, calibrate_norms

# For each of torchvision's classifiers: the index in its `features` of each stage's last layer, and its channels.
_STAGES = {
    "convnext_tiny": {1: 96, 3: 192, 5: 384, 7: 768},
    "efficientnet_b0": {2: 24, 3: 40, 5: 112, 7: 320},
    "swin_t": {1: 96, 3: 192, 5: 384, 7: 768},
}
BACKBONE_NAMES = [
    *_STAGES, "resnext101_32x8d", "mobilenet_v3_large", "regnet_y_3_2gf", "res2net50_26w_4s", "cspnext",
    "deformable_resnet50",
]  # fmt: skip


class SwinFpn(BackboneWithFPN):
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn({name: level.permute(0, 3, 1, 2) for name, level in self.body(images).items()})


def make_silu_conv(in_channels: int, out_channels: int, kernel_size: int = 1, **options: Any) -> nn.Module:
    return Conv2dNormActivation(in_channels, out_channels, kernel_size, activation_layer=nn.SiLU, **options)


class CspStage(nn.Module):
    """A stage like CSPNeXt's: a strided convolution, any pyramid pooling, and a CSP layer with channel attention."""

    def __init__(self, in_channels: int, channels: int, depth: int, pool_sizes: tuple[int, ...] = ()) -> None:
        super().__init__()
        half = channels // 2
        self.downsample = make_silu_conv(in_channels, channels, 3, stride=2)
        self.pools = nn.ModuleList(nn.MaxPool2d(size, 1, size // 2) for size in pool_sizes)
        if pool_sizes:
            self.reduce, self.mix = (
                make_silu_conv(channels, half),
                make_silu_conv(half * (len(pool_sizes) + 1), channels),
            )
        self.main, self.shortcut = make_silu_conv(channels, half), make_silu_conv(channels, half)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                make_silu_conv(half, half, 3), make_silu_conv(half, half, 5, groups=half), make_silu_conv(half, half)
            )
            for _ in range(depth)
        )
        self.attention = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, channels, 1), nn.Hardsigmoid())
        self.final = make_silu_conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.downsample(x)
        if self.pools:
            x = self.reduce(x)
            x = self.mix(torch.cat([x, *(pool(x) for pool in self.pools)], 1))
        main = self.main(x)
        for block in self.blocks:
            main = main + block(main)
        x = torch.cat([main, self.shortcut(x)], 1)
        return self.final(x * self.attention(x))


class DeformableConv(nn.Module):
    """A deformable 3x3 convolution with the layer that predicts its offsets, to replace `conv`."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(conv.in_channels, 18, 3, conv.stride, 1)
        self.conv = DeformConv2d(conv.in_channels, conv.out_channels, 3, conv.stride, 1, bias=False)
        nn.init.normal_(self.offsets.weight, std=1e-3)
        nn.init.normal_(self.offsets.bias, std=1.5)  # Offsets of a few pixels, which do not amplify rounding errors.

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x, self.offsets(x))


def _attach_fpn(body: nn.Module, channels_by_layer: dict[Any, int], fpn_class: type = BackboneWithFPN) -> nn.Module:
    layers = {str(name): str(index) for index, name in enumerate(channels_by_layer)}
    return fpn_class(body, layers, list(channels_by_layer.values()), 256)


def build_backbone(name: str) -> nn.Module:
    """Return an FPN on one of `BACKBONE_NAMES`, or on one of torchvision's ResNets."""
    if name in _STAGES:
        features = torchvision.models.get_model(name).features
        if name.startswith("convnext"):  # With no bias, padding stays below FP16's range until layer norms amplify it.
            nn.init.normal_(features[0][0].bias, std=0.02)
        return _attach_fpn(features, _STAGES[name], SwinFpn if name == "swin_t" else BackboneWithFPN)
    if name.startswith("mobilenet"):
        return mobilenet_backbone(backbone_name=name, weights=None, fpn=True, norm_layer=nn.BatchNorm2d)
    if name.startswith("regnet"):
        regnet = torchvision.models.get_model(name)
        for block in (block for stage in regnet.trunk_output for block in stage):
            nn.init.constant_(block.f.c[1].weight, 0.1)  # See `calibrate_norms`.
        return _attach_fpn(nn.Sequential(regnet.stem, *regnet.trunk_output), {1: 72, 2: 216, 3: 576, 4: 1512})
    if name.startswith("res2net"):
        import timm  # It is optional.

        return _attach_fpn(timm.create_model(name), {f"layer{stage}": 128 << stage for stage in range(1, 5)})
    if name == "cspnext":
        stem = nn.Sequential(make_silu_conv(3, 16, 3, stride=2), make_silu_conv(16, 16, 3), make_silu_conv(16, 32, 3))
        stages = CspStage(32, 64, 1), CspStage(64, 128, 2), CspStage(128, 256, 2), CspStage(256, 512, 1, (5, 9, 13))
        for norm in (layer for layer in nn.Sequential(stem, *stages).modules() if isinstance(layer, nn.BatchNorm2d)):
            nn.init.ones_(norm.bias)  # Around 0, each SiLU amplifies larger inputs more, until FP16 overflows.
        for block in (block for stage in stages for block in stage.blocks):
            nn.init.constant_(block.get_submodule("2.1").weight, 0.1)  # See `calibrate_norms`.
        return _attach_fpn(nn.Sequential(stem, *stages), {1: 64, 2: 128, 3: 256, 4: 512})
    if name.startswith("deformable_"):
        backbone = build_backbone(name.removeprefix("deformable_"))
        for block in (block for stage in (2, 3, 4) for block in backbone.body[f"layer{stage}"]):
            block.conv2 = DeformableConv(block.conv2)
        return backbone
    return resnet_fpn_backbone(backbone_name=name, weights=None, norm_layer=nn.BatchNorm2d)


def build_faster_rcnn(name: str, image: Tensor, **arguments: Any) -> nn.Module:
    """Return a Faster R-CNN on the backbone `name`, on the device of `image`, with about 100 detections on it."""
    torch.manual_seed(0)
    if name.startswith("mobilenet"):  # The three levels of torchvision's own detector.
        arguments["rpn_anchor_generator"] = AnchorGenerator(((32, 64, 128, 256, 512),) * 3, ((0.5, 1.0, 2.0),) * 3)
    model = FasterRCNN(build_backbone(name), 91, **arguments).to(image.device).eval()
    calibrate_norms(model, lambda: model([image]))
    return calibrate_heads(model, image)
