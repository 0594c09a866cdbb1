"""The choice of executor on GPUs and machines other than this one."""

import pytest

import fpn_trt
from fpn_trt.executors.tensorrt import bindings, builder
from fpn_trt.kernels.conv import configs
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.models import tiny
from fpn_trt.runtime import executor_selection, platform
from tests.support.assertions import assert_equal_results, assert_matches_reference
from tests.support.devices import KERNEL_DEVICE_INFO
from tests.support.images import make_images
from tests.support.mma_sync import HopperAsAda
from tests.support.models import build_detector
from tests.support.tuning import inject_timings

pytestmark = pytest.mark.gpu
SLOW_PATH_WARNING = "come more slowly"


def find_engine_shapes_on_ampere(monkeypatch, shapes, *, prefers_static_profiles):
    """Check a detector with backend="auto" on an Ampere GPU, and return which of three shapes its engine runs."""
    monkeypatch.setattr(DeviceInfo, "from_device", lambda _: HopperAsAda(*KERNEL_DEVICE_INFO))
    monkeypatch.setattr(executor_selection, "prefers_static_profiles", lambda: prefers_static_profiles)
    inject_timings(monkeypatch, lambda *_: 1.0)  # A tie goes to the engine.
    model = tiny.detector().cuda()
    detector = fpn_trt.accelerate(model, shapes=shapes, max_batch=2)
    for size in (192, 256), (256, 192):
        assert_matches_reference(detector, model, make_images(1, "cuda", size))
    executor = detector.get_runtime().executor
    return [size for size in [(192, 256), (256, 192), (640, 640)] if executor.prepare((1, *size)).capture == "always"]


def assert_mask_detector_matches_reference(gpu_target):
    model, images = build_detector("mask").cuda(), make_images(2, "cuda")
    detector = gpu_target.accelerate(model)
    for _ in range(2):
        assert_matches_reference(detector, model, images)


@pytest.mark.tensorrt
def test_auto_runs_only_tuned_shapes_on_engine_with_static_profiles(monkeypatch, caplog):
    assert find_engine_shapes_on_ampere(monkeypatch, [(192, 256)], prefers_static_profiles=True) == [(192, 256)]
    assert "failed to build" not in caplog.text


@pytest.mark.tensorrt
def test_auto_runs_model_shape_range_on_engine_with_dynamic_profile(monkeypatch, caplog):
    """This is the policy for standard TensorRT, applied to whichever TensorRT is installed."""
    assert find_engine_shapes_on_ampere(monkeypatch, None, prefers_static_profiles=False) == [(192, 256), (256, 192)]
    assert "failed to build" not in caplog.text


@pytest.mark.tensorrt
def test_auto_times_both_backends_once_and_gives_equal_bits_in_each_start(monkeypatch, empty_cache, caplog):
    monkeypatch.setattr(executor_selection, "prefers_native", lambda *_: False)
    caplog.set_level("INFO", "fpn_trt")
    model, images = tiny.detector().cuda(), make_images(1, "cuda", (192, 256))
    first, second = (fpn_trt.accelerate(model, shapes=[(192, 256)], max_batch=1) for _ in range(2))
    assert caplog.text.count("At 1x192x256") == 1
    assert_matches_reference(first, model, images)
    assert_equal_results(second(images), first(images))


@pytest.mark.tensorrt
def test_auto_falls_back_to_native_when_build_fails(monkeypatch, caplog):
    monkeypatch.setattr(builder, "build_plan", lambda *_, **__: bindings.check_result(None, "build the engine"))
    assert find_engine_shapes_on_ampere(monkeypatch, [(96, 96)], prefers_static_profiles=True) == []
    assert "failed to build" in caplog.text


def test_auto_uses_native_when_tensorrt_is_not_installed(monkeypatch):
    monkeypatch.setattr(bindings, "PACKAGES", ("no_such_package",))
    monkeypatch.setattr(bindings, "import_tensorrt", bindings.import_tensorrt.__wrapped__)
    model = tiny.detector().cuda()
    assert_matches_reference(fpn_trt.accelerate(model, precision="fp32"), model, make_images(1, "cuda"))


def test_detector_runs_without_warning_when_gpu_lacks_bottleneck_kernels(gpu_target, monkeypatch, caplog):
    monkeypatch.setattr(DeviceInfo, "is_hopper", False)
    monkeypatch.setattr(configs, "_CONFIG_CACHE", {})  # Its keys do not change with `is_hopper`.
    assert_mask_detector_matches_reference(gpu_target)
    assert SLOW_PATH_WARNING not in caplog.text


def test_detector_runs_with_one_warning_when_convolution_kernels_cannot_load(gpu_target, monkeypatch, caplog):
    monkeypatch.setattr(configs, "get_conv_configs", lambda *_: (configs.ConvConfig(128, 128, 256, num_stages=16),))
    monkeypatch.setattr("fpn_trt.kernels.conv.stem.BLOCK_W", 48)
    assert_mask_detector_matches_reference(gpu_target)
    assert caplog.text.count(SLOW_PATH_WARNING) == 1


def test_detector_runs_with_one_warning_when_triton_is_missing(gpu_target, monkeypatch, caplog):
    monkeypatch.setattr(platform, "find_missing_triton_requirement", lambda: "Triton is not installed")
    assert_mask_detector_matches_reference(gpu_target)
    assert caplog.text.count(SLOW_PATH_WARNING) == 1
