"""The tile configs of the convolution kernels.

A convolution has up to four candidate configs, and a call takes the one that a cost model rates fastest at its size.
All are compiled ahead of time, so a new size compiles nothing. Hopper's were measured with `benchmarks.configs`. Those
for `mma.sync` were also measured on Hopper, in the mode of `benchmarks.ampere`. The generic ones are unmeasured. All
but Hopper's fit the 99 KiB of shared memory that every GPU from compute capability 8.0 has.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fpn_trt.kernels.conv.params import ConvParams
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.utils.arithmetic import ceil_div


class ConvConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int = 128
    num_warps: int = 4
    num_stages: int = 4
    split_k: int = 1
    num_stages_expand: int = 0  # For a bottleneck's second loop.
    use_tma: bool = False  # Whether it is for the Hopper kernel.
    programs_per_sm: int = 1  # Of that kernel's persistent grid.
    consumer_count: int = 1  # Groups of `num_warps` warps in a program, which take alternate tiles.
    use_mma_sync: bool = False  # Whether it is for a GPU that `uses_mma_sync`.
    warps_n: int = 1  # The number of warps along N.

    @property
    def warps_m(self) -> int:
        """The number of warps along M."""
        return min(self.num_warps // self.warps_n, self.block_m // 16)


class ConvProblem(NamedTuple):
    """A convolution, and what is fused with it."""

    conv: ConvParams
    is_grouped: bool = False  # Whether one launch runs it on several feature maps.
    residual_dtype: torch.dtype | None = None
    downsample: ConvParams | None = None
    has_predictor: bool = False
    out_nchw: bool = False

    @property
    def has_residual(self) -> bool:
        return self.residual_dtype is not None


# A call without a CUDA graph looks up the configs of every convolution, so they are cached by signature.
_CONFIG_CACHE: dict[object, tuple[ConvConfig, ...]] = {}


def get_conv_configs(device_info: DeviceInfo, problem: ConvProblem) -> tuple[ConvConfig, ...]:
    """Return the candidates for `problem`. The first has the largest tile."""
    conv, is_grouped, residual_dtype, downsample, *flags = problem
    key = device_info, conv.signature, is_grouped, residual_dtype, downsample and downsample.signature, *flags
    if key not in _CONFIG_CACHE:
        tma_configs = get_tma_configs(problem) if device_info.supports_tma_kernel else ()
        _CONFIG_CACHE[key] = tma_configs or get_portable_configs(device_info, problem)
    return _CONFIG_CACHE[key]


def get_tma_configs(problem: ConvProblem) -> tuple[ConvConfig, ...]:
    """Return the candidates of the Hopper kernel, or none if it cannot run `problem` or is the slower one."""
    if problem.conv.in_channels * problem.conv.weight.itemsize < 128:
        return ()  # Below one K tile, the portable kernel is up to 7x faster.
    return _fit_all(_list_tma_configs(problem), problem) if can_use_tma(problem) else ()


def get_portable_configs(device_info: DeviceInfo, problem: ConvProblem) -> tuple[ConvConfig, ...]:
    if uses_mma_sync(device_info):
        return tuple(split_warps(config) for config in _fit_all(_list_mma_sync_configs(problem), problem))
    return _fit_all((_list_hopper_configs if device_info.is_hopper else _list_generic_configs)(problem), problem)


def uses_mma_sync(device_info: DeviceInfo) -> bool:
    """Return whether Triton multiplies with `mma.sync`: the GPU has neither `wgmma` nor tensor memory."""
    has_tensor_memory = 100 <= device_info.compute_capability < 120
    return device_info.supports_tensor_cores and not (device_info.is_hopper or has_tensor_memory)


def _fit_all(candidates: Sequence[ConvConfig], problem: ConvProblem) -> tuple[ConvConfig, ...]:
    return tuple(dict.fromkeys(fit_config(config, problem) for config in candidates))


def can_use_tma(problem: ConvProblem) -> bool:
    """Return whether the channel counts and the geometry are within the limits of the Hopper kernel and of the TMA."""
    conv = problem.conv
    # The TMA fills the rest of a tile with zeros, so a layer with one tap needs only rows of whole vectors.
    is_pointwise = conv.geometry.tap_count == 1 and not (problem.downsample or problem.has_predictor)
    in_alignment, min_out_channels = (
        (8, 32) if is_pointwise and conv.weight.itemsize == 2 else (128 // conv.weight.itemsize, 64)
    )
    for item in filter(None, [conv, problem.downsample]):
        geometry = item.geometry
        extent = geometry.dilation * max(geometry.kernel_h, geometry.kernel_w)
        if item.in_channels % in_alignment or geometry.stride > 8 or max(extent, *geometry[4:]) > 127:
            return False
    shares_output_buffer = problem.residual_dtype in (None, conv.out_dtype)  # The residual is staged in it.
    row_alignment = 16 if problem.has_residual else 16 // conv.out_dtype.itemsize
    return shares_output_buffer and conv.out_channels >= min_out_channels and conv.out_channels % row_alignment == 0


def make_tma_config(block_m: int, block_n: int, num_warps: int = 4, **fields: Any) -> ConvConfig:
    return ConvConfig(block_m, block_n, num_warps=num_warps, num_stages=8, use_tma=True, **fields)


def _list_tma_configs(problem: ConvProblem) -> list[ConvConfig]:
    large, medium, small = make_tma_config(128, 256, 8), make_tma_config(128, 128, 8), make_tma_config(64, 128)
    # With a short K the epilogue dominates, and a second program on the SM multiplies meanwhile.
    paired = [make_tma_config(64, block_n, programs_per_sm=2) for block_n in (128, 64)]
    if problem.has_predictor:
        return [large, make_tma_config(64, 256)]
    if problem.downsample:
        return [large, *paired]
    conv, alternating = problem.conv, make_tma_config(128, 128, consumer_count=2)
    is_int8 = conv.weight.dtype == torch.int8
    can_alternate = conv.out_channels >= 256 and not (conv.has_extended_epilogue or problem.out_nchw)
    if conv.k_bytes <= (2048 if problem.has_residual else 1024):
        if is_int8:
            return [make_tma_config(128, 128, programs_per_sm=2), *paired]
        return [alternating, *paired] if can_alternate else paired
    if conv.k_bytes > 12000 and not (problem.is_grouped or problem.has_residual):
        return [large, medium, medium._replace(split_k=2), small._replace(split_k=2)]
    # INT8 products take half the time, so hiding the epilogue gains more than a wider tile does.
    return [alternating if is_int8 and can_alternate else large, medium, small, make_tma_config(64, 64)]


def _count_tma_stages(config: ConvConfig, problem: ConvProblem) -> int:
    """Return how many stages fit in the shared memory that the epilogue's buffer and the barriers leave."""
    if problem.has_predictor:
        epilogue_bytes = 32 * config.block_n * 2
    elif problem.out_nchw or config.split_k > 1:
        epilogue_bytes = 0
    else:
        epilogue_bytes = config.block_m * config.block_n * problem.conv.out_dtype.itemsize
    epilogue_bytes *= config.consumer_count
    # An SM has 228 KiB, of which CUDA reserves 1 KiB for each program. The barriers and the biases take another.
    free_bytes = (
        1024 * (228 // config.programs_per_sm - 2) - 4 * config.block_n * (config.block_n > 128) - epilogue_bytes
    )
    return min(config.num_stages, free_bytes // ((config.block_m + config.block_n) * config.block_k_bytes))


def _list_generic_configs(problem: ConvProblem) -> list[ConvConfig]:
    """The large tile needs 8 warps to avoid spills, and half its width if it also holds a quantized residual."""
    block_n = 64 if problem.downsample and problem.conv.has_scale else 128
    return [ConvConfig(128, block_n, block_k_bytes=64, num_warps=8), ConvConfig(64, 64)]


def _list_mma_sync_configs(problem: ConvProblem) -> list[ConvConfig]:
    conv, medium, small = problem.conv, ConvConfig(64, 128, num_stages=5), ConvConfig(64, 64)
    if problem.has_predictor and conv.out_channels > 128:
        return [ConvConfig(64, 256, num_stages=3)]
    if problem.downsample and conv.k_bytes >= 512 and not conv.has_scale:  # Both products share one accumulator.
        return [ConvConfig(128, 128, block_k_bytes=64), small if conv.k_bytes > 2048 else medium._replace(num_stages=3)]
    if problem.downsample or (problem.has_residual and conv.k_bytes <= 2048):
        return [medium._replace(num_stages=3), small._replace(num_stages=3)]
    large, is_int8 = ConvConfig(128, 128, num_warps=8, num_stages=3), conv.weight.dtype == torch.int8
    # A warp is fastest with a 64x64 tile. That spills with a larger epilogue, and in a 1x1 or a loop that is unrolled.
    has_partial_tile = conv.out_channels > 64 and conv.out_channels % 128 != 0
    has_large_epilogue = problem.has_residual or problem.out_nchw or conv.has_extended_epilogue or has_partial_tile
    if not has_large_epilogue and conv.geometry.tap_count > 1 and conv.k_bytes > 1024:
        large = ConvConfig(128, 128, block_k_bytes=64) if is_int8 else large._replace(num_warps=4)
    if is_int8 or conv.k_bytes < 8192 or has_large_epilogue or problem.is_grouped or problem.has_predictor:
        return [large, medium, small]
    if conv.k_bytes > 16384:
        return [large, medium, ConvConfig(128, 256, num_warps=8, num_stages=3, split_k=4)]
    return [large, medium, ConvConfig(128, 128, num_warps=8, split_k=3)]


def _list_hopper_configs(problem: ConvProblem) -> list[ConvConfig]:
    is_int8, k_bytes = problem.conv.weight.dtype == torch.int8, problem.conv.k_bytes
    large, small = ConvConfig(128, 256, num_warps=8), ConvConfig(64, 64, num_stages=6)
    if problem.has_predictor:
        return [large, ConvConfig(64, 256)]
    if k_bytes <= 2048 and problem.has_residual and not is_int8:
        return [large, ConvConfig(64, 128, num_stages=3), *([] if problem.downsample else [small])]
    if (k_bytes <= 2048 and problem.has_residual) or k_bytes < (512 if is_int8 else 1024):
        if problem.downsample:  # With 4 warps, a 128x128 tile and its residual spill.
            return [ConvConfig(128, 128, num_warps=8, num_stages=3), ConvConfig(64, 128, num_stages=3)]
        return [ConvConfig(128, 128, num_stages=3), small]
    if is_int8:  # Triton waits for each INT8 `wgmma`, so an SM needs two programs to stay busy.
        split = [ConvConfig(64, 128, split_k=2 if k_bytes > 8192 else 3)] if k_bytes > 4096 else []
        deep = ConvConfig(64, 64, block_k_bytes=256, num_stages=3)
        return [ConvConfig(128, 128, num_stages=3), ConvConfig(64, 128), deep, *split]
    medium = ConvConfig(128, 128, num_warps=8, num_stages=6)
    if k_bytes >= 8192 and not problem.has_residual:
        finest = large._replace(split_k=4) if k_bytes > 16384 else medium._replace(split_k=3)
        return [large, large._replace(split_k=2), medium._replace(split_k=2), finest]
    return [large, medium, ConvConfig(64, 128, block_k_bytes=256), small._replace(block_k_bytes=256)]


def fit_config(config: ConvConfig, problem: ConvProblem) -> ConvConfig:
    """Return `config` shrunk for a convolution with few channels, and without a split that the kernel cannot make."""
    conv, itemsize = problem.conv, problem.conv.weight.itemsize
    min_block_k_bytes, min_block_n = (
        (128, 64) if config.use_tma else (32, 16)
    )  # Layers share the Hopper kernel's tiles.
    block_k_bytes = min(
        config.block_k_bytes, _round_up_to_power_of_2(conv.in_channels * itemsize, minimum=min_block_k_bytes)
    )
    k_tiles = conv.geometry.kernel_h * conv.geometry.kernel_w * ceil_div(conv.in_channels * itemsize, block_k_bytes)
    is_fused = problem.is_grouped or problem.has_residual or problem.has_predictor
    can_split = not (is_fused or k_tiles % config.split_k or conv.out_channels % 128)
    block_n = min(config.block_n, _round_up_to_power_of_2(conv.out_channels, minimum=min_block_n))
    block_n = conv.out_channels if problem.has_predictor else block_n
    config = config._replace(block_k_bytes=block_k_bytes, split_k=config.split_k if can_split else 1)
    if config.use_tma:
        config = config._replace(block_n=block_n, consumer_count=1 if problem.downsample else config.consumer_count)
        return config._replace(num_stages=_count_tma_stages(config, problem))
    if problem.has_residual and conv.has_extended_epilogue:  # A wider tile spills.
        block_n = min(block_n, 128)
    num_stages = config.num_stages if block_n <= config.block_n else min(config.num_stages, 4)
    if problem.downsample and (k_tiles == 1 or problem.downsample.k_bytes <= block_k_bytes):
        num_stages = max(2, num_stages - 1)  # A loop of one iteration keeps its shared memory during the other loop.
    return config._replace(block_n=block_n, num_stages=num_stages)


def split_warps(config: ConvConfig) -> ConvConfig:
    """Return `config` for `mma.sync`, with the `warps_n` that Triton gives a product that is alone in its loop."""
    rows, columns, warps_n = config.block_m // 16, config.block_n // 8, 1  # Of a warp, in instructions.
    for _ in range(config.num_warps.bit_length() - 1):
        if rows >= columns:
            rows = ceil_div(rows, 2)
        else:
            columns, warps_n = columns // 2, 2 * warps_n
    return config._replace(use_mma_sync=True, warps_n=warps_n)


def can_fuse_predictor(device_info: DeviceInfo, conv: ConvParams, predictor: ConvParams) -> bool:
    """Return whether one tile can hold all output channels of `conv`, so that the 1x1 `predictor` can follow it."""
    block_sizes = (16, 32, 64, 128, 256) if device_info.is_hopper or uses_mma_sync(device_info) else (16, 32, 64, 128)
    return conv.out_channels in block_sizes and predictor.out_channels in (16, 32)


def get_stem_block_n(device_info: DeviceInfo) -> int:
    """Without `wgmma` the stem holds its weights in registers, where those of more channels would spill."""
    if device_info.is_hopper:
        return 64
    return 32 if device_info.compute_capability < 120 else 16


def _round_up_to_power_of_2(value: int, *, minimum: int) -> int:
    return max(minimum, 1 << (value - 1).bit_length())
