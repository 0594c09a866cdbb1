"""Which bottlenecks are fused on each GPU, and with which tile configs."""

from collections.abc import Sequence
from functools import partial

import torch

from fpn_trt.kernels.conv.configs import ConvConfig, split_warps, uses_mma_sync
from fpn_trt.kernels.conv.params import POINTWISE, BottleneckParams, ConvGeometry
from fpn_trt.kernels.launch.device_info import DeviceInfo

_config = partial(ConvConfig, num_stages_expand=3)
# By the 3x3's channels, whether there is a downsample, and whether the maps are INT8. The second is for small maps.
_BOTTLENECK_CONFIGS = {
    (64, True, False): [_config(128, 32, num_stages=3), _config(64, 32, num_stages=3)],
    (64, False, False): [_config(128, 32, num_stages_expand=4), _config(64, 64, num_stages=3)],
    (128, True, False): [_config(128, 32, num_warps=8, num_stages=6, num_stages_expand=4), _config(64, 32)],
    (128, False, False): [_config(128, 64, num_warps=8, num_stages=6), _config(64, 32)],
    (64, True, True): [_config(block_m, 64, block_k_bytes=64, num_stages=3) for block_m in (128, 64)],
    (64, False, True): [_config(block_m, 64, block_k_bytes=64, num_stages=3) for block_m in (128, 64)],
    (128, True, True): [_config(128, 64, num_warps=8, num_stages=6), _config(64, 64, num_stages_expand=2)],
    (128, False, True): [_config(64, 64)],
}
_mma_sync_config = partial(_config, num_stages=3, use_mma_sync=True)
# By the 3x3's channels, the downsample's input channels or 0, and whether the maps are INT8.
_MMA_SYNC_BOTTLENECK_CONFIGS = {
    (64, 64, False): [_mma_sync_config(block_m, 32) for block_m in (128, 64)],
    (64, 0, False): [_mma_sync_config(block_m, 32) for block_m in (128, 64)],
    (128, 0, False): [_mma_sync_config(128, 32, num_warps=8), _mma_sync_config(64, 32)],
    (64, 64, True): [_mma_sync_config(64, 64, block_k_bytes=64, num_stages=4, num_stages_expand=4)],  # Others spill.
    (64, 0, True): [_mma_sync_config(block_m, 64, block_k_bytes=64, num_stages=4) for block_m in (128, 64)],
    (128, 256, True): [_mma_sync_config(64, 64, num_stages_expand=2)],
    (128, 0, True): [_mma_sync_config(64, 64, num_stages_expand=2)],
}
# Warpgroups, stages for each, and taps in a stage. By whether the maps are INT8, whether there is a downsample, and
# whether the next reduction has 128 channels, whose accumulator leaves too few registers for a third warpgroup.
# The portable kernel is faster for the INT8 cases that are absent.
_TMA_BOTTLENECK_CONFIGS = {
    (False, True, False): (3, 2, 1),
    (False, False, False): (3, 1, 3),
    (False, False, True): (2, 1, 3),
    (True, False, True): (2, 1, 9),
}


def get_bottleneck_configs(device_info: DeviceInfo, params: BottleneckParams) -> list[ConvConfig]:
    """Return no config where the convolutions run faster unfused."""
    mid, _, downsample, next_reduce = params
    if uses_mma_sync(device_info):
        return _get_mma_sync_bottleneck_configs(params)
    if not device_info.is_hopper or (downsample and downsample.in_channels not in (64, 128, 256)):
        return []
    if next_reduce and next_reduce.out_channels not in (64, 128):
        return []
    if device_info.supports_tma_kernel and (tma_configs := get_tma_bottleneck_configs(params)):
        return tma_configs
    if device_info.supports_tma_kernel and downsample and mid.out_channels > 64 and mid.out_dtype == torch.float16:
        return []
    return get_portable_bottleneck_configs(params)


def get_portable_bottleneck_configs(params: BottleneckParams) -> list[ConvConfig]:
    mid, _, downsample, next_reduce = params
    candidates = _BOTTLENECK_CONFIGS.get((mid.out_channels, downsample is not None, mid.out_dtype == torch.int8), [])
    if next_reduce and next_reduce.out_channels > mid.out_channels:  # Its accumulator spills at 32 rows a warp.
        return candidates[-1:]
    return candidates


def _get_mma_sync_bottleneck_configs(params: BottleneckParams) -> list[ConvConfig]:
    mid, _, downsample, next_reduce = params
    key = mid.out_channels, downsample.in_channels if downsample else 0, mid.out_dtype == torch.int8
    candidates = _MMA_SYNC_BOTTLENECK_CONFIGS.get(key, [])
    if next_reduce is None:  # With 128 channels, fusing only two convolutions is not faster.
        return [config if downsample else split_warps(config) for config in candidates if mid.out_channels == 64]
    if next_reduce.out_channels not in (64, 128):
        return []
    return candidates[-1:] if next_reduce.out_channels > mid.out_channels else candidates


def get_tma_bottleneck_configs(params: BottleneckParams) -> list[ConvConfig]:
    """Return the configs that include a Hopper kernel, or none if neither of those kernels fits and is faster."""
    mid, _, downsample, next_reduce = params
    next_channels = next_reduce.out_channels if next_reduce else 0
    if mid.geometry != ConvGeometry(3, 3, 1, 1, 1, 1, 1, 1):
        return []
    if mid.out_channels == 128 and mid.out_dtype == torch.float16 and not downsample and next_channels in (0, 128):
        return [ConvConfig(128, 128, num_warps=8, use_tma=True), *get_portable_bottleneck_configs(params)[-1:]]
    if mid.out_channels != 64:
        return []
    if downsample and (downsample.geometry != POINTWISE or downsample.in_channels != 64):
        return []
    key = mid.out_dtype == torch.int8, downsample is not None, next_channels > 64
    if key not in _TMA_BOTTLENECK_CONFIGS:
        return []
    warpgroup_count, num_stages, stage_taps = _TMA_BOTTLENECK_CONFIGS[key]
    return [ConvConfig(64, 64, stage_taps * 64 * mid.weight.itemsize, 4 * warpgroup_count, num_stages, use_tma=True)]


def select_bottleneck_config(device_info: DeviceInfo, candidates: Sequence[ConvConfig], row_count: int) -> ConvConfig:
    """The first candidate has the larger tile, which needs enough rows to occupy every SM."""
    return candidates[0 if row_count * candidates[0].num_warps > 512 * device_info.sm_count else -1]
