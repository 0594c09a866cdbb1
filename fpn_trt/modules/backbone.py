"""The compiled module that replaces a PyTorch backbone."""

import hashlib
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.bundle.serialization import dump_backbone
from fpn_trt.errors import InputError, ModelError
from fpn_trt.graph.definition import BackboneDefinition
from fpn_trt.graph.network import TracedNetwork
from fpn_trt.modules.base import InferenceModule
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.static_shapes import open_backbone
from fpn_trt.schema.options import Options
from fpn_trt.utils.aliases import Backend
from fpn_trt.utils.torch_internals import get_buffer


class CompiledBackbone(InferenceModule):
    """A frozen backbone on TensorRT or the native kernels, or on ONNX Runtime for the CPU.

    It takes a normalized (batch, channels, height, width) tensor of any strides and float dtype. It returns the source
    module's container of contiguous NCHW maps, in this module's dtype and on its device. The caller owns them.
    """

    _RESTORED_ATTRIBUTES = InferenceModule._RESTORED_ATTRIBUTES | {"definition", "belongs_to_detector"}

    def __init__(
        self,
        definition: BackboneDefinition,
        options: Options,
        backend: Backend,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(options, backend, device, dtype)
        self.definition = definition
        self.out_channels = getattr(self._get_source_module(), "out_channels", definition.features.levels[0].channels)
        self.belongs_to_detector = False  # Whether this is `detector.backbone`, whose weights only the detector sets.

    def forward(self, images: Tensor) -> Any:
        placement, features = get_buffer(self, "_anchor"), self.definition.features
        channels = self.definition.preprocessing.channels
        if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != channels or not images.numel():
            actual = tuple(images.shape) if isinstance(images, Tensor) else f"a {type(images).__name__}"
            raise InputError(
                f"input is {actual}; expected a (batch, {channels}, height, width) tensor with at least one image."
            )
        if not images.is_floating_point() or images.device != placement.device:
            raise InputError(
                f"input is {images.dtype} on {images.device}; expected normalized floats on {placement.device}. "
                "Convert it with `.to()`."
            )
        maps = self.get_runtime()(images.detach() if images.requires_grad else images, placement.dtype)
        match features.container:
            case "dict":
                return OrderedDict(zip(features.names, maps, strict=True))
            case "tensor":
                return maps[0]
            case container:
                return maps if container == "list" else tuple(maps)

    def set_definition(self, definition: BackboneDefinition) -> None:
        """Run `definition`, which has the same architecture, from the next call on."""
        with self._open_lock:
            if definition.network.fingerprint != self.definition.network.fingerprint:
                self.definition, self._opened = definition, None

    def extra_repr(self) -> str:
        return f"levels={self.definition.features.names}, {super().extra_repr()}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is independent of the detector that the original belongs to."""
        super().__setstate__(state | {"belongs_to_detector": False})

    def _open(self, platform: Platform) -> Any:
        return open_backbone(self.definition, self.options, platform)

    def _get_source_module(self) -> nn.Module | None:
        network = self.definition.network
        return network.module.get_submodule("backbone") if isinstance(network, TracedNetwork) else None

    def _digest(self) -> str:
        return hashlib.sha256(self.definition.network.fingerprint.encode()).hexdigest()

    def _load_weights_from(self, module: nn.Module) -> None:
        from fpn_trt.frontend.backbones import define_backbone

        if self.belongs_to_detector:
            raise ModelError(
                "cannot load weights into detector.backbone separately from its detector; call "
                "`detector.load_state_dict({f'backbone.{key}': value for key, value in state.items()}, strict=False)`."
            )
        self.definition = define_backbone(module, self.definition.preprocessing, self.definition.features)
        self.definition.network.is_transient = True

    def _get_pickle_fields(self) -> dict[str, Any]:
        source = self._get_source_module()
        return {
            "kind": "backbone",
            "source": source,
            "transient": self.definition.network.is_transient,
            **dump_backbone(self.definition, self.options, include_graphs=source is None),
        }
