"""Cache the outcome of an engine build: the plan, or the reason why the accuracy check rejected it."""

from collections.abc import Callable
from functools import partial

import torch

from fpn_trt.errors import AccuracyError
from fpn_trt.executors.tensorrt import bindings, builder
from fpn_trt.executors.tensorrt.partition import GraphPartition
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.utils import cache


def fetch_plan(cache_key: str, build_and_check: Callable[[], bytes]) -> bytes:
    """Return the plan under `cache_key`, calling `build_and_check` if the cache has no outcome for that key.

    A build can take minutes, so an `AccuracyError` is cached and raised again without a build. Other errors, such as
    running out of memory, depend on the state of the machine and are not cached.
    """
    rejection_key = cache.make_key("rejected", cache_key)

    def build_unless_rejected() -> bytes:
        if (reason := cache.read_entry(rejection_key)) is not None:
            raise AccuracyError(
                f"{reason.decode()} This result is cached; run `fpn-trt cache --clear` to build the engine again."
            )
        try:
            return build_and_check()
        except AccuracyError as error:
            cache.write_entry(rejection_key, str(error).encode())
            raise

    return cache.get_or_create(cache_key, build_unless_rejected)


def store_prebuilt_plan(
    lowered: LoweredNetwork, partition: GraphPartition, profiles: Profiles, architecture: str, channels_last: bool
) -> None:
    """Build and cache a plan for `architecture`, such as "SM89", without a GPU. It is checked when it is first used."""
    key = _make_prebuilt_key(lowered, partition, profiles, architecture, channels_last)
    cache.get_or_create(key, partial(builder.build_plan, partition, profiles, architecture, channels_last))


def read_prebuilt_plan(
    lowered: LoweredNetwork, partition: GraphPartition, profiles: Profiles, device: torch.device, channels_last: bool
) -> bytes | None:
    """Return the plan that `store_prebuilt_plan` cached for the architecture of `device`, or None."""
    if lowered.network.is_transient:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return cache.read_entry(_make_prebuilt_key(lowered, partition, profiles, f"SM{major}{minor}", channels_last))


def _make_prebuilt_key(lowered: LoweredNetwork, partition: GraphPartition, *build_settings: object) -> str:
    network = lowered.network.fingerprint, lowered.lowering_options
    return cache.make_key("prebuilt", network, partition.strides, bindings.get_version(), *build_settings)
