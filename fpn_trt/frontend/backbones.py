"""Infer a backbone's inputs and outputs by running it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fpn_trt.errors import ModelError
from fpn_trt.frontend.networks import BackboneLevels, as_levels
from fpn_trt.graph.definition import BackboneDefinition
from fpn_trt.graph.ir import INPUT_NAME
from fpn_trt.graph.network import TracedNetwork
from fpn_trt.graph.probes import get_probe_size, make_probe_images, make_probe_noise
from fpn_trt.graph.tracing.trace import TraceInterface
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import FeatureSpec, LevelSpec
from fpn_trt.utils.aliases import Size

TRACE_SIZE = (384, 448)
_PROBE_SIZE, _TALL_PROBE_SIZE, _UNALIGNED_PROBE_SIZE = (256, 128), (512, 128), (101, 150)
_CONTAINER_NAMES = {Mapping: "dict", list: "list", tuple: "tuple", Tensor: "tensor"}


def infer_input_channels(backbone: nn.Module, preprocessing: Preprocessing) -> int:
    """Return the first channel count that `backbone` runs on: that of `preprocessing`, of its first convolution, or 3.

    A `preprocessing` with one mean applies it to any number of channels, so its count is skipped.
    """
    conv_channels = next((layer.in_channels for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), 3)
    preferred = preprocessing.channels if preprocessing.channels > 1 else conv_channels
    *candidates, fallback = dict.fromkeys([preferred, conv_channels, 3])
    for channels in candidates:
        try:
            _run_on_noise(backbone, channels, get_probe_size(preprocessing, _PROBE_SIZE))
        except ModelError:
            continue
        return channels
    return fallback


def _run_on_noise(backbone: nn.Module, channels: int, size: Size) -> Any:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return backbone(make_probe_noise((1, channels, *size)))
    except Exception as error:
        raise ModelError(
            f"{type(backbone).__name__} failed on a 1x{channels}x{size[0]}x{size[1]} batch ({error}); expected a "
            "detector with a `.backbone`, or a backbone that takes (batch, channels, height, width) of any size."
        ) from error


def infer_features(backbone: nn.Module, preprocessing: Preprocessing) -> FeatureSpec:
    """Return the levels and the container that `backbone` outputs. It must be FP32 and on the CPU.

    A level's `stride` is None unless two input heights give the same one.
    """
    sizes = list(dict.fromkeys(get_probe_size(preprocessing, size) for size in [_PROBE_SIZE, _TALL_PROBE_SIZE]))
    outputs, levels = [_run_on_noise(backbone, preprocessing.channels, size) for size in sizes], []
    for name, feature_map in as_levels(outputs[0]).items():
        heights = (as_levels(output)[name].shape[2] for output in outputs)
        stride, *others = {2 ** round(math.log2(size[0] / height)) for size, height in zip(sizes, heights, strict=True)}
        has_stride = not others and stride >= 1
        levels.append(LevelSpec(name=name, channels=feature_map.shape[1], stride=stride if has_stride else None))
    container = next(name for output_type, name in _CONTAINER_NAMES.items() if isinstance(outputs[0], output_type))
    return FeatureSpec.model_validate({"levels": levels, "container": container})


def define_backbone(
    backbone: nn.Module, preprocessing: Preprocessing, features: FeatureSpec | None = None
) -> BackboneDefinition:
    """Return the definition of `backbone`, which must be a snapshot. `features` is inferred if it is None.

    The trace is checked at sizes other than `TRACE_SIZE`, one of which is not a multiple of any stride.
    """
    features = features or infer_features(backbone, preprocessing)
    shape = 2, preprocessing.channels, *get_probe_size(preprocessing, TRACE_SIZE)
    dynamic_axes = (0,) if preprocessing.has_static_shape else (0, 2, 3)
    interface = TraceInterface("backbone", {INPUT_NAME: shape}, tuple(features.names), dynamic_axes)
    if preprocessing.has_static_shape:
        probes = [make_probe_images(preprocessing, preprocessing.get_max_padded_size())[:1]]
    else:
        probes = [make_probe_images(preprocessing, size) for size in [_PROBE_SIZE, _UNALIGNED_PROBE_SIZE]]
    network = TracedNetwork(BackboneLevels(backbone).eval(), interface, [[batch] for batch in probes])
    return BackboneDefinition(features, preprocessing, network)
