"""Real engines, which TensorRT for RTX builds without a GPU. They run where there is one."""

import sys

import pytest
import torch

import fpn_trt
from fpn_trt.executors.tensorrt import bindings, builder
from fpn_trt.executors.tensorrt.partition import partition_graph
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.models import tiny
from fpn_trt.runtime.pipeline import lower_networks
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from tests.support.assertions import assert_same_levels
from tests.support.devices import needs_rtx
from tests.support.engines import ADA_PLATFORM, MIN_PLAN_BYTES, SMALL_PROFILES, build_ada_plan
from tests.support.images import make_noise
from tests.support.models import FAMILIES, build_detector, build_overflowing_detector, get_definition, lower_backbone
from tests.support.processes import run_cli


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize(("use_fp16", "dynamic"), [(False, True), (True, True), (True, False)])
def test_build_plan_builds_backbone(use_fp16, dynamic):
    lowered = lower_backbone(build_overflowing_detector(), use_fp16=use_fp16, native_io=True)
    profiles = Profiles.choose(
        Preprocessing(), Options(), lowered.ranges.max_elements_per_pixel, prefer_static=True, dynamic=dynamic
    )
    assert len(build_ada_plan(lowered, profiles)) > MIN_PLAN_BYTES


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize(("family", "precision"), [("faster", "fp32"), *((family, "fp16") for family in FAMILIES[1:])])
def test_build_plan_builds_main_network_of_each_family(family, precision):
    lowered = lower_networks(get_definition(build_detector(family)), Options(precision=precision), ADA_PLATFORM)["main"]
    partition = partition_graph(lowered, ADA_PLATFORM.device_info)
    assert bool(partition.prefix) == (precision == "fp16")
    assert len(builder.build_plan(partition, SMALL_PROFILES, "SM89", channels_last=True)) > MIN_PLAN_BYTES


@needs_rtx
@pytest.mark.slow
def test_build_plan_accepts_shapes_that_differ_from_fixed_size():
    model = tiny.detector()
    model.transform.fixed_size = (256, 192)
    lowered, options = lower_backbone(model), Options(shapes=[(256, 192)])
    profiles = Profiles.choose(
        Preprocessing(fixed_size=(256, 192)), options, lowered.ranges.max_elements_per_pixel, prefer_static=False
    )
    assert len(build_ada_plan(lowered, profiles)) > MIN_PLAN_BYTES


@needs_rtx
def test_build_plan_raises_engine_error_for_unknown_operator():
    lowered = lower_backbone(tiny.detector())
    next(lowered.graph.find_nodes("Relu")).op_type = "Unknown"
    with pytest.raises(fpn_trt.EngineError, match="cannot read the graph"):
        build_ada_plan(lowered)


@needs_rtx
@pytest.mark.slow
def test_build_command_writes_engine_for_lowercase_architecture(bundle, tmp_path, capsys):
    exit_code, _, _ = run_cli(capsys, "build", bundle, "-o", tmp_path / "a.engine", "--architecture", "sm86")
    assert exit_code == 0
    assert (tmp_path / "a.engine").stat().st_size > MIN_PLAN_BYTES


@needs_rtx
def test_build_command_lists_architectures_when_architecture_is_unknown(bundle, tmp_path, capsys):
    exit_code, _, stderr = run_cli(capsys, "build", bundle, "-o", tmp_path / "a.engine", "--architecture", "SM1")
    assert exit_code == 2
    assert "SM89" in stderr


@pytest.mark.gpu
@pytest.mark.tensorrt
def test_backbone_engine_runs_with_tensorrt_alone(bundle, tmp_path):
    plan = fpn_trt.build(bundle, tmp_path / "plain.engine").read_bytes()
    images = make_noise(2, 3, 100, 150, device="cuda")
    runtime = bindings.import_tensorrt().Runtime(bindings.get_logger())
    engine = runtime.deserialize_cuda_engine(plan)
    context, expected = engine.create_execution_context(), tiny.detector().cuda().backbone(images)
    actual = {name: torch.empty_like(level) for name, level in expected.items()}
    assert context.set_input_shape("images", images.shape)
    for name, tensor in (actual | {"images": images}).items():
        assert context.set_tensor_address(name, tensor.data_ptr())
    assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    assert_same_levels(actual, expected)


def test_architecture_without_tensorrt_advises_the_rtx_package(monkeypatch):
    for package in bindings.PACKAGES:
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(bindings, "import_tensorrt", bindings.import_tensorrt.__wrapped__)
    with pytest.raises(fpn_trt.EngineError, match=r"pip install tensorrt-rtx$"):
        builder.require_architecture("SM89")
