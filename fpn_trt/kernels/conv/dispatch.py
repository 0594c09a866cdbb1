"""Run a convolution: select its configs, and launch the kernel that each config names."""

import itertools
from collections.abc import Sequence

import torch

from fpn_trt.kernels.conv import bottleneck_configs, configs
from fpn_trt.kernels.conv.bottleneck import launch_bottleneck
from fpn_trt.kernels.conv.configs import ConvConfig, ConvProblem
from fpn_trt.kernels.conv.conv2d import launch_conv2d
from fpn_trt.kernels.conv.cost_model import LaunchPlan, plan_launches
from fpn_trt.kernels.conv.operands import BottleneckOperands, ConvOperands, TileRange
from fpn_trt.kernels.conv.split_k import reduce_split_k
from fpn_trt.kernels.conv.tuning import PlanChoice, PlanOverride
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div


def conv2d(workspace: Workspace, operands: ConvOperands, override: PlanOverride | None = None) -> None:
    """Enqueue the convolutions of `operands`. A grouped launch covers all of their maps."""
    residual_dtype = None if operands.residual is None else operands.residual.dtype
    problem = ConvProblem(
        operands.convs[0], len(operands.convs) > 1, residual_dtype, operands.downsample,
        bool(operands.predictors), operands.out_nchw,
    )  # fmt: skip
    candidates: Sequence[ConvConfig] = configs.get_conv_configs(workspace.device_info, problem)
    row_counts = tuple(output.numel() // output.shape[1] for output in operands.outputs)
    best = plan_launches(workspace.device_info, candidates, problem.conv.out_channels, problem.conv.k_bytes, row_counts)
    if override:
        candidates, best, _ = override(PlanChoice(candidates, best, problem))
    for plan in workspace.launcher.select_configs([*map(LaunchPlan, candidates)], best):
        if plan.tail_config is None:
            _launch_rows(workspace, operands, plan.config, row_counts)
        else:
            _launch_rows(workspace, operands, plan.config, row_counts, stop=plan.tail_start)
            _launch_rows(workspace, operands, plan.tail_config, row_counts, start=plan.tail_start)


def run_bottleneck(workspace: Workspace, operands: BottleneckOperands, override: PlanOverride | None = None) -> None:
    """Enqueue a fused bottleneck, for which `bottleneck_configs.get_bottleneck_configs` must have a config."""
    candidates: Sequence[ConvConfig] = bottleneck_configs.get_bottleneck_configs(workspace.device_info, operands.params)
    row_count = operands.output.numel() // operands.params.expand.out_channels
    best = bottleneck_configs.select_bottleneck_config(workspace.device_info, candidates, row_count)
    if override:
        candidates, (best, _, _), _ = override(PlanChoice(candidates, LaunchPlan(best)))
    for config in workspace.launcher.select_configs(candidates, best):
        launch = launch_bottleneck
        if config.use_tma:
            from fpn_trt.kernels.conv.launch_sm90 import launch_bottleneck_sm90 as launch
        launch(workspace, operands, config)


def _launch_rows(
    workspace: Workspace,
    operands: ConvOperands,
    config: ConvConfig,
    row_counts: Sequence[int],
    start: tuple[int, int] = (0, 0),
    stop: tuple[int, int] | None = None,
) -> None:
    """Compute the rows from `start` to `stop`. Each is a map index, and a row that starts a tile of that map."""
    *map_offsets, tile_count = itertools.accumulate((ceil_div(m, config.block_m) for m in row_counts), initial=0)
    first = map_offsets[start[0]] + start[1] // config.block_m
    last = map_offsets[stop[0]] + stop[1] // config.block_m if stop else tile_count
    tiles = TileRange(map_offsets, first, last - first, workspace.launcher.toggle_tile_order())
    launch = launch_conv2d
    if config.use_tma:
        from fpn_trt.kernels.conv.launch_sm90 import launch_conv2d_sm90 as launch  # Older Tritons cannot import it.
    if config.split_k == 1:
        launch(workspace, operands, config, tiles)
        return
    conv, (output,) = operands.convs[0], operands.outputs
    shape = len(output), config.split_k * conv.out_channels, *output.shape[2:]
    partials = workspace.empty_feature_map(shape, torch.int32 if conv.weight.dtype == torch.int8 else torch.float32)
    launch(workspace, operands._replace(outputs=[partials]), config, tiles)
    reduce_split_k(workspace, conv, partials, output)
    workspace.release(partials)
