"""Give MMDetection's heads the inputs and outputs of a `DetectorDefinition`'s networks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from mmdet.models import dense_heads
from torch import Tensor, nn

from fpn_trt.frontend import networks
from fpn_trt.graph.network import TracedNetwork
from fpn_trt.graph.probes import make_probe_noise
from fpn_trt.schema.spec import FeatureSpec, PoolingSpec
from fpn_trt.utils.torch_internals import shallow_copy

_PREDICTION_NAMES = ("logits", "deltas", "centerness")


class SharedTowers(networks.Towers):
    """A head whose `forward_single` takes only one level's map."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__(head, {})

    def forward(self, level: Tensor) -> tuple[Tensor, ...]:
        return self.head.forward_single(level)


class UnscaledTowers(SharedTowers):
    """ATSS's or GFL's head without each level's `Scale`, which the spec applies in FP32."""

    def forward(self, level: Tensor) -> tuple[Tensor, ...]:
        return self.head.forward_single(level, lambda deltas: deltas)


class FcosTowers(SharedTowers):
    """FCOS's head without each level's `Scale` and the activation after it, which the spec applies in FP32."""

    def forward(self, level: Tensor) -> tuple[Tensor, ...]:
        head = self.head
        logits, deltas, class_features, box_features = dense_heads.AnchorFreeHead.forward_single(head, level)
        return logits, deltas, head.conv_centerness(box_features if head.centerness_on_reg else class_features)


class RtmdetTowers(networks.ProposalHead):
    """RTMDet's head, which has layers for each level, without the exponential and the stride of its distances."""

    def forward(self, *levels: Tensor) -> tuple[Tensor, ...]:
        head: Any = self.head
        outputs = []
        for towers, predictors in (head.cls_convs, head.rtm_cls), (head.reg_convs, head.rtm_reg):
            for features, tower, predictor in zip(levels, towers, predictors, strict=True):
                for layer in tower:
                    features = layer(features)
                outputs.append(predictor(features))
        return tuple(outputs)


_TOWER_CLASSES = {
    dense_heads.RPNHead: SharedTowers,
    dense_heads.RetinaHead: SharedTowers,
    dense_heads.ATSSHead: UnscaledTowers,
    dense_heads.GFLHead: UnscaledTowers,
    dense_heads.FCOSHead: FcosTowers,
    dense_heads.RTMDetSepBNHead: RtmdetTowers,
}


def get_tower_class(head: Any) -> type[nn.Module]:
    """Return the wrapper of a dense `head`. One with another `forward` is traced whole, on all levels."""
    for head_class, tower_class in _TOWER_CLASSES.items():
        methods = ((getattr(head, name, None), getattr(head_class, name)) for name in ("forward", "forward_single"))
        if all(getattr(method, "__func__", None) is builtin for method, builtin in methods):
            return networks.ProposalHead if getattr(head, "with_objectness", False) else tower_class
    return networks.ProposalHead


def list_predictions(head: Any, features: FeatureSpec) -> list[str]:
    """Return the names of the outputs of a dense `head`. MMDetection takes a third one as a factor on the scores."""
    weight = next(head.parameters())
    with torch.no_grad():  # The levels halve in size, since a head may fuse them.
        sizes = [2 << index for index in reversed(range(len(features.levels)))]
        outputs = head(
            [
                weight.new_zeros(1, level.channels, size, size)
                for level, size in zip(features.levels, sizes, strict=True)
            ]
        )
    return list(_PREDICTION_NAMES[: len(outputs)])


def build_level_network(head: Any, features: FeatureSpec) -> TracedNetwork:
    return networks.build_level_network(get_tower_class(head)(head), features, list_predictions(head, features))


class BoxHead(nn.Module):
    """Return the logits and deltas of a box head, and the input of its classifier."""

    def __init__(self, prefix: str, head: Any) -> None:
        """`prefix` starts each layer name."""
        super().__init__()
        self.names = f"{prefix}_head", f"{prefix}_classifier"
        self.add_module(self.names[0], shallow_copy(head, {"fc_cls": nn.Identity()}))
        self.add_module(self.names[1], head.fc_cls)

    def forward(self, pooled: Tensor) -> tuple[Tensor, ...]:
        head, classifier = map(self.get_submodule, self.names)
        features, deltas = head(pooled)
        return classifier(features), deltas, features


def build_box_network(name: str, head: Any, features: FeatureSpec, pooling: PoolingSpec) -> TracedNetwork:
    module = BoxHead(networks.BOX_NETWORK_PREFIXES.get(name, name), head)
    return networks.build_pooled_network(name, module, features, pooling)


class MaskHeads(nn.Module):
    """Return the logits of each mask head. A cascade has one for each stage."""

    def __init__(self, heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.mask_head = nn.ModuleList(heads)

    def forward(self, pooled: Tensor) -> tuple[Tensor, ...]:
        return tuple(head(pooled) for head in self.mask_head)


def build_mask_network(heads: Sequence[nn.Module], features: FeatureSpec, pooling: PoolingSpec) -> TracedNetwork:
    network = networks.build_pooled_network("masks", MaskHeads(heads), features, pooling)
    (output,), (shape,) = network.interface.outputs, network.interface.inputs.values()
    interface = replace(network.interface, outputs=tuple(f"{output}{index}" for index in range(len(heads))))
    return TracedNetwork(network.module, interface, [[make_probe_noise((3, *shape[1:]))]])
