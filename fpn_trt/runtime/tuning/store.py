"""Store measured choices in the cache. They are tied to the network, its precision and the model of the GPU."""

import importlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from fpn_trt.executors.native.executor import TunedConfigs
from fpn_trt.executors.tensorrt import bindings
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.runtime.dispatch_executor import EngineWins
from fpn_trt.runtime.info import get_device_name
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils import cache
from fpn_trt.utils.aliases import Shape


def read_configs(lowered: LoweredNetwork, platform: Platform) -> TunedConfigs:
    """Return the tuned configs of `lowered`, which are empty if it was never tuned on `platform`."""
    if lowered.network.is_transient or platform.conv_device_info is None:
        return {}
    by_shape = _decode(cache.read_entry(_make_key("configs", lowered, platform)) or b"[]")
    return {
        shape: {layer: ConvConfig(*fields) for layer, fields in configs.items()} for shape, configs in by_shape.items()
    }


def write_configs(lowered: LoweredNetwork, platform: Platform, configs: TunedConfigs) -> None:
    cache.write_entry(_make_key("configs", lowered, platform), _encode(configs))


class BackendStore:
    """The faster backend for each timed shape, for the engine that `options` and `preprocessing` describe."""

    def __init__(
        self, lowered: LoweredNetwork, platform: Platform, options: Options, preprocessing: Preprocessing
    ) -> None:
        # Only the marker's key omits TensorRT's version, which takes a slow import to read.
        self._marker_key = _make_key("engine-wins", lowered, platform, options, preprocessing)

    @property
    def _key(self) -> str:
        return cache.make_key("backends", self._marker_key, bindings.get_version())

    def has_engine_won(self) -> bool:
        """Return whether the last `write`, with any version of TensorRT, had a shape for the engine."""
        return bool(cache.read_entry(self._marker_key))

    def read(self) -> EngineWins:
        """Return the stored choices, which are empty if there are none."""
        return _decode((bindings.is_installed() and cache.read_entry(self._key)) or b"[]")

    def write(self, engine_wins: EngineWins) -> None:
        cache.write_entry(self._key, _encode(engine_wins))
        cache.write_entry(self._marker_key, b"yes" if any(engine_wins.values()) else b"")

    def get_or_measure(self, measure: Callable[[], EngineWins]) -> EngineWins:
        """Return the stored choices, or store the result of `measure`. Processes that start together get one result.

        A read-only cache gets no measurement, since each start could then make another choice and give other bits.
        """
        if not cache.is_writable():
            return self.read()
        return _decode(cache.get_or_create(self._key, lambda: _encode(measure())))


def _make_key(prefix: str, lowered: LoweredNetwork, platform: Platform, *key_fields: object) -> str:
    triton_version = platform.conv_device_info and importlib.import_module("triton").__version__
    hardware = get_device_name(platform.device), platform.conv_device_info
    network = lowered.network.fingerprint, lowered.lowering_options
    return cache.make_key(prefix, network, hardware, triton_version, *key_fields)


def _encode(by_shape: Mapping[Shape, Any]) -> bytes:
    return json.dumps([*by_shape.items()]).encode()


def _decode(data: bytes) -> dict[Shape, Any]:
    return {(batch_size, height, width): value for (batch_size, height, width), value in json.loads(data)}
