"""Which kernels a `Precompiler` records, and the keys under which they are cached."""

import pickle

import pytest
import torch

pytest.importorskip("triton")

from fpn_trt.kernels.conv.dispatch import conv2d
from fpn_trt.kernels.conv.operands import ConvOperands
from fpn_trt.kernels.conv.params import POINTWISE, ConvParams
from fpn_trt.kernels.copy import allocate_filled
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.precompile import Precompiler


def record_fill(dtype=torch.int32, value=0, element_count=8, compute_capability=90):
    precompiler = Precompiler(torch.device("cpu"), DeviceInfo(compute_capability, 100))
    allocate_filled(precompiler.workspace, (element_count,), dtype, value)
    (variant,) = precompiler.launches.values()
    return variant


def record_convolution(size):
    conv = ConvParams(torch.zeros(256, 256).half(), torch.zeros(2, 256), POINTWISE, True, torch.float16)
    precompiler = Precompiler(torch.device("cpu"), DeviceInfo(80, 100))
    x = precompiler.workspace.empty_feature_map((1, 256, size, size), torch.float16)
    conv2d(precompiler.workspace, ConvOperands([conv], [x], [x]))
    return precompiler


def get_cache_keys(variants):
    return {variant.cache_key for variant in variants}


def test_precompiler_records_the_same_configs_at_every_size():
    small, large = (record_convolution(size).launches.values() for size in (3, 160))
    assert get_cache_keys(small) == get_cache_keys(large)


def test_precompiler_requires_only_the_config_that_its_size_selects():
    small, large = record_convolution(3), record_convolution(160)
    assert len(small.get_required_variants()) < len(small.launches)
    assert get_cache_keys(small.get_required_variants()) != get_cache_keys(large.get_required_variants())


def test_cache_key_ignores_run_time_sizes():
    assert record_fill(element_count=8).cache_key == record_fill(element_count=1001).cache_key


@pytest.mark.parametrize("change", [{"dtype": torch.int64}, {"value": 1}, {"compute_capability": 100}], ids=str)
def test_cache_key_changes_with_specialization_and_architecture(change):
    assert record_fill(**change).cache_key != record_fill().cache_key


@pytest.mark.parametrize("variable", ["DISABLE_MMA_V3", "TRITON_DEBUG", "TRITON_PTXAS_PATH"])
def test_cache_key_changes_with_compiler_variable(variable, monkeypatch):
    default_key = record_fill().cache_key
    monkeypatch.setenv(variable, "1")
    assert record_fill().cache_key != default_key


def test_cache_key_changes_with_triton_version(monkeypatch):
    installed_key = record_fill().cache_key
    monkeypatch.setattr("triton.__version__", "0.0.0")
    assert record_fill().cache_key != installed_key


def test_pickled_variant_keeps_its_cache_key():
    variants = [*record_convolution(3).launches.values()]
    assert get_cache_keys(pickle.loads(pickle.dumps(variants))) == get_cache_keys(variants)
