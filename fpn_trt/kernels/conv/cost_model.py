"""Select the fastest of a convolution's candidate configs for the size of one call."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.utils.arithmetic import ceil_div

LAUNCH_CYCLES = 5000  # The cost of one more launch.


class LaunchPlan(NamedTuple):
    """One launch, or two if the last wave of large tiles would leave most SMs idle."""

    config: ConvConfig
    tail_config: ConvConfig | None = None
    tail_start: tuple[int, int] = (0, 0)  # The map index and the row at which `tail_config` takes over.


@lru_cache(4096)
def plan_launches(
    device_info: DeviceInfo,
    candidates: Sequence[ConvConfig],
    out_channels: int,
    k_bytes: int,
    row_counts: Sequence[int],
) -> LaunchPlan:
    """Return the plan with the lowest estimate. `row_counts` has the GEMM's M for each map."""

    def estimate(config: ConvConfig, counts: Sequence[int]) -> float:
        grid_m = sum(ceil_div(count, config.block_m) for count in counts)
        return _estimate_cycles(device_info, config, grid_m * ceil_div(out_channels, config.block_n), k_bytes)

    cycles = {LaunchPlan(config): estimate(config, row_counts) for config in candidates}
    unsplit = [config for config in candidates if config.split_k == 1]
    for config in unsplit[:1]:  # The first has the largest tile.
        index, row = start = _find_last_wave(device_info, config, out_channels, row_counts)
        head, tail = [*row_counts[:index], row], [row_counts[index] - row, *row_counts[index + 1 :]]
        for tail_config in unsplit[1:] if start > (0, 0) else []:
            if config.block_m % tail_config.block_m == 0:
                total = estimate(config, head) + estimate(tail_config, tail) + LAUNCH_CYCLES
                cycles[LaunchPlan(config, tail_config, start)] = total
    return min(cycles, key=cycles.__getitem__)


def _find_last_wave(
    device_info: DeviceInfo, config: ConvConfig, out_channels: int, row_counts: Sequence[int]
) -> tuple[int, int]:
    """Return the map index and the row at which the last wave of tiles starts."""
    tile_counts = [ceil_div(count, config.block_m) for count in row_counts]
    grid_n = ceil_div(out_channels, config.block_n)
    tile, index = (sum(tile_counts) * grid_n - 1) // device_info.sm_count * device_info.sm_count // grid_n, 0
    while tile >= tile_counts[index]:
        tile, index = tile - tile_counts[index], index + 1
    return index, tile * config.block_m


def _estimate_cycles(device_info: DeviceInfo, config: ConvConfig, tile_count: int, k_bytes: int) -> float:
    """In each cycle, an H100's SM multiplies 4,096 bytes, and loads 52 with its threads or 96 with the TMA."""
    wave_count: float = ceil_div(tile_count * config.split_k, device_info.sm_count)
    tile_bytes, product_cycles = config.block_m + config.block_n, config.block_m * config.block_n / 4096
    tiles_per_sm = config.programs_per_sm * config.consumer_count
    if config.use_tma:  # Programs that can share an SM often do, and one consumer group of two runs at half the speed.
        wave_count = max(wave_count, tiles_per_sm)
        cycles_per_byte = max(tile_bytes / 96, product_cycles) + tile_bytes / 96 / 4  # Loads also slow the products.
    else:
        if wave_count == 1 and tile_bytes * config.block_k_bytes * config.num_stages <= 100_000:
            wave_count = 1.6  # Such a config relies on a second program on the SM to hide its latency.
        cycles_per_byte = max(tile_bytes / 52, product_cycles)
    reduction_cycles = 3000 if config.split_k > 1 else 0
    return wave_count * (k_bytes / config.split_k * cycles_per_byte + 500 / tiles_per_sm) + reduction_cycles
