"""Traces and engines are built once, and never reused after a change that affects them."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fpn_trt
from fpn_trt.executors.tensorrt import bindings, builder, executor
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.frameworks.import_model import import_backbone
from fpn_trt.graph import network
from fpn_trt.graph.ir import set_attributes
from fpn_trt.utils import cache
from tests.support import small_backbone
from tests.support.assertions import assert_same_levels
from tests.support.images import make_noise
from tests.support.models import lower_backbone
from tests.support.processes import start_python, wait_for_process
from tests.support.small_backbone import ONE_SHAPE, SmallBackbone


@pytest.mark.slow
def test_trace_is_reused_only_when_weights_alone_change(device, empty_cache, monkeypatch):
    trace_calls, trace, images = [], network.trace_module, make_noise(1, 3, 64, 64, device=device)
    monkeypatch.setattr(network, "trace_module", lambda *arguments: trace_calls.append(1) or trace(*arguments))
    backbone = SmallBackbone().to(device)
    changes = [
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: backbone[0].bias.data.add_(1), 1),
        (lambda: setattr(backbone[1], "negative_slope", 0.5), 2),
        (lambda: monkeypatch.setattr(small_backbone, "SCALE", 3.0), 3),
        (lambda: monkeypatch.setattr(small_backbone, "SCALE", torch.tensor(2.0)), 4),
        (lambda: small_backbone.SCALE.add_(1), 5),
    ]
    for apply_change, expected_trace_count in changes:
        apply_change()
        assert_same_levels(fpn_trt.compile_backbone(backbone, **ONE_SHAPE)(images), backbone(images))
        assert len(trace_calls) == expected_trace_count


def test_fingerprint_is_independent_of_rounding(monkeypatch):
    """The thread count changes the order of a convolution's sums."""
    expected = import_backbone(SmallBackbone()).network.fingerprint
    conv_forward = nn.Conv2d._conv_forward

    def perturb_conv_forward(*arguments):
        result = conv_forward(*arguments)
        with torch._C.DisableTorchFunction():
            return result.mul_(1 + 1e-6)

    monkeypatch.setattr(nn.Conv2d, "_conv_forward", perturb_conv_forward)
    assert import_backbone(SmallBackbone()).network.fingerprint == expected


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_engine_is_rejected_and_not_cached_when_it_differs_from_graph(empty_cache, monkeypatch, precision):
    build_plan = builder.build_plan

    def build_altered_plan(parts, *arguments, **options):
        set_attributes(next((graph := parts.engine_graph.copy()).find_nodes("LeakyRelu")), alpha=0.9)
        return build_plan(parts._replace(engine_graph=graph), *arguments, **options)

    monkeypatch.setattr(builder, "build_plan", build_altered_plan)
    with pytest.raises(fpn_trt.AccuracyError, match="TensorRT built it incorrectly"):
        fpn_trt.compile_backbone(SmallBackbone().cuda(), precision=precision, backend="tensorrt", **ONE_SHAPE)
    assert not list(empty_cache.glob("engine-*.entry"))


def test_engine_key_depends_on_gpu_version_precision_and_shape(monkeypatch):
    """Only the key is under test: nothing is built."""
    graphs = {
        use_fp16: lower_backbone(SmallBackbone(), use_fp16=use_fp16, native_io=True) for use_fp16 in (False, True)
    }
    names = set()
    monkeypatch.setattr(cache, "get_or_create", lambda name, _: names.add(name) or 1 / 0)
    monkeypatch.setattr(bindings, "get_version", lambda: "")
    cases = [("11.0", "H100", True, 64), ("11.1", "H100", True, 64), ("11.0", "L4", True, 64)]
    cases += [("11.0", "H100", True, 64), ("11.0", "H100", False, 64), ("11.0", "H100", True, 96)]
    for version, gpu_name, use_fp16, size in cases:
        properties = SimpleNamespace(name=gpu_name, major=9, minor=0, multi_processor_count=1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, result=properties: result)
        monkeypatch.setattr(builder, "get_version", lambda result=version: result)
        with pytest.raises(ZeroDivisionError):
            executor.TensorRtExecutor(graphs[use_fp16], Profiles(None, ((1, size, size),)), -1, None, False, print)
    assert len(names) == len(set(cases))


WORKER_SCRIPT = f"""
import os, time, torch, fpn_trt
from pathlib import Path
import {network.__name__} as network
from tests.support.small_backbone import ONE_SHAPE, SmallBackbone

directory, device, trace = Path(sys.argv[1]), sys.argv[2], network.trace_module
def trace_after_release(*arguments):
    (directory / f"builder-{{os.getpid()}}").touch()
    while (directory / "hold").exists():
        time.sleep(0.05)
    return trace(*arguments)
network.trace_module = trace_after_release
(directory / f"ready-{{os.getpid()}}").touch()
backbone = fpn_trt.compile_backbone(SmallBackbone().to(device), **ONE_SHAPE)
print(backbone(torch.ones(1, 3, 64, 64, device=device)).sum().item())
"""


@pytest.mark.slow
def test_exactly_one_waiting_worker_builds_when_builder_is_killed(device, empty_cache, tmp_path):
    (tmp_path / "hold").touch()
    workers = {worker.pid: worker for worker in (start_python(WORKER_SCRIPT, tmp_path, device) for _ in range(6))}
    try:
        deadline = time.monotonic() + 400
        while len(list(tmp_path.glob("ready-*"))) < 6 or not list(tmp_path.glob("builder-*")):
            assert time.monotonic() < deadline
            assert all(worker.poll() is None for worker in workers.values())
            time.sleep(0.1)
        (builder_marker,) = tmp_path.glob("builder-*")
        with workers.pop(int(builder_marker.name.removeprefix("builder-"))) as first_builder:
            first_builder.kill()
        (tmp_path / "hold").unlink()
        outputs = [float(wait_for_process(worker)) for worker in workers.values()]
    finally:
        for worker in workers.values():
            worker.kill()
    assert outputs == pytest.approx([SmallBackbone()(torch.ones(1, 3, 64, 64)).sum().item()] * 5, rel=1e-2)
    assert len(list(tmp_path.glob("builder-*"))) == 2
