"""The search for each layer's config, and the results of the configs that it tries."""

import math

import pytest
import torch

from fpn_trt.kernels.conv.configs import ConvConfig
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.precompile import Precompiler
from fpn_trt.runtime.accuracy import Reference
from fpn_trt.runtime.executor_selection import run_sample_shapes
from fpn_trt.runtime.transfer import TorchTransfer
from fpn_trt.runtime.tuning import conv_search
from tests.support.assertions import assert_same_levels
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO, NATIVE_PLATFORM, make_workspace
from tests.support.tuning import list_passes, lower_residual_block

SMALL, LARGE, SHAPE = ConvConfig(64, 64), ConvConfig(128, 128), (2, 10, 14)


@pytest.fixture(scope="module")
def lowered():
    return lower_residual_block()


def propose(milliseconds):
    """Return the proposals for `milliseconds[layer][config]`. Each layer's default plan takes 1."""
    passes = conv_search.list_passes({layer: list(times) for layer, times in milliseconds.items()})
    return conv_search.propose_configs(
        passes, lambda configs: {layer: times.get(configs.get(layer), 1.0) for layer, times in milliseconds.items()}
    )


def record_launches(executor, shape):
    """Return the compiled kernels that a run at `shape` launches, without their alternatives."""
    precompiler = Precompiler(KERNEL_DEVICE, KERNEL_DEVICE_INFO)
    precompiler.select_configs = lambda _, best: [best]
    workspace = precompiler.workspace
    executor.prepare(shape).enqueue(executor.input.allocate(workspace, shape), workspace)
    return set(precompiler.launches)


def test_propose_configs_selects_fastest_config_of_each_layer():
    milliseconds = {"a": {SMALL: 0.8, LARGE: 0.5}, "b": {SMALL: 0.5, LARGE: 0.8}, "c": {SMALL: 1.2}}
    assert propose(milliseconds) == [{"a": LARGE, "b": SMALL}]


def test_propose_configs_leaves_small_gains_to_second_proposal():
    assert propose({"a": {SMALL: 0.5}, "b": {LARGE: 0.95}}) == [{"a": SMALL}, {"a": SMALL, "b": LARGE}]


def test_propose_configs_is_empty_when_candidates_tie_or_fail():
    assert propose({"a": {SMALL: 0.999, LARGE: math.inf}}) == []


def test_tuned_configs_apply_only_to_their_shape(lowered):
    native, passes = list_passes(lowered, SHAPE)
    tuned, other_shape = native.replace_configs({SHAPE: passes[-1]}), (2, 14, 10)
    assert record_launches(tuned, SHAPE) != record_launches(native, SHAPE)
    assert record_launches(tuned, other_shape) == record_launches(native, other_shape)


def test_sample_run_compiles_tuned_configs(lowered):
    native, passes = list_passes(lowered, SHAPE)
    tuned, precompiler = native.replace_configs({SHAPE: passes[-1]}), Precompiler(KERNEL_DEVICE, KERNEL_DEVICE_INFO)
    run_sample_shapes(tuned, precompiler.workspace)
    assert record_launches(tuned, SHAPE) <= set(precompiler.launches)


@pytest.mark.slow
@pytest.mark.parametrize("device_info", [KERNEL_DEVICE_INFO, DeviceInfo(86, 1)], ids=["this GPU", "Ampere"])
def test_every_pass_matches_fp32_graph(lowered, device_info):
    (native, passes), workspace = list_passes(lowered, SHAPE, device_info), make_workspace()
    reference = Reference.compute(lowered, torch.randn(SHAPE[0], 3, *SHAPE[1:]))
    batch = native.input.allocate(workspace, SHAPE)
    TorchTransfer(workspace, native.input).write_batch(reference.inputs.to(KERNEL_DEVICE), batch)
    assert len(passes) > 3
    for configs in passes:
        outputs = native.replace_configs({SHAPE: configs}).prepare(SHAPE).enqueue(batch, workspace)
        assert_same_levels([output.cpu() for output in outputs], reference.outputs, 3e-3)


@pytest.mark.gpu
def test_time_layers_reads_an_event_for_each_step_of_a_graph(lowered):
    native, passes = list_passes(lowered, SHAPE)
    times = conv_search.time_layers(native, NATIVE_PLATFORM, torch.zeros(SHAPE[0], 3, *SHAPE[1:]), passes[0])
    assert list(times) == [step.outputs[0] for step in native.program.steps]
    assert min(times.values()) > 0
