"""The `compile` command, and starts from the cache that it fills."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

import fpn_trt
from fpn_trt.bundle.serialization import read_bundle
from fpn_trt.executors.tensorrt import builder
from fpn_trt.executors.tensorrt import executor as tensorrt_executor
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.runtime import ahead_of_time, executor_selection
from fpn_trt.runtime.pipeline import lower_networks
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.options import Options
from fpn_trt.utils import cache
from tests.support.devices import get_compiler_environment, needs_rtx
from tests.support.engines import MIN_PLAN_BYTES
from tests.support.processes import run_cli, start_python, wait_for_process

OPTIONS, SHAPE_ARGUMENTS = Options(shapes=[(192, 256)], max_batch=2), ["--shape", "192x256", "--max-batch", "2"]
# Compiles for another GPU of the same architecture, and so adds the entries that a start on it would lack.
DRY_START = """
from dataclasses import replace
from fpn_trt.bundle.serialization import read_bundle
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.runtime import ahead_of_time

definition, options = read_bundle(sys.argv[1])
platform = replace(ahead_of_time.resolve_architecture("SM89", "native", options), device_info=DeviceInfo(89, 24))
ahead_of_time.compile_for_architecture(definition, options, platform)
"""
GPU_START = """
import fpn_trt
from tests.support.images import make_images

detector = fpn_trt.load(sys.argv[1], backend=sys.argv[2], shapes=[(192, 256)], max_batch=2)
for count, size in (1, (192, 256)), (2, (192, 256)):
    print([result["scores"].tolist() for result in detector(make_images(count, "cuda", size))])
"""


def compile_and_move(directory, bundle, *arguments):
    """Run `compile` in a new process, and move its cache. Return its output, and the environment of a start."""
    environment = get_compiler_environment(directory / "triton") | {"FPN_TRT_CACHE": str(directory / "built")}
    command = [sys.executable, "-m", "fpn_trt", "compile", bundle, *SHAPE_ARGUMENTS, *arguments]
    output = subprocess.check_output(command, env=environment, text=True)
    moved = (directory / "built").rename(directory / "moved")
    return output, environment | {"FPN_TRT_CACHE": str(moved), "TRITON_CACHE_DIR": str(directory / "unused")}


def run_start(code, environment, *arguments):
    """Run `code` without a C compiler. Return its output, and the prefixes of the entries that it adds."""

    def count_entries():
        names = os.listdir(environment["FPN_TRT_CACHE"])  # noqa: PTH208
        return Counter(name.partition("-")[0] for name in names if name.endswith(".entry"))

    before = count_entries()
    output = wait_for_process(start_python(code, *arguments, env=environment | {"CC": "/nonexistent"}))
    return output, set(count_entries() - before)


@pytest.fixture
def compile_without_kernels(bundle, empty_cache, monkeypatch, capsys):
    """Return a function that runs `compile` with everything but the Triton kernels, which take long to compile."""
    monkeypatch.setattr(ahead_of_time, "_compile_kernels", lambda *_: None)
    return lambda *arguments: run_cli(capsys, "compile", bundle, *SHAPE_ARGUMENTS, *arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--architecture", "SM89", "--tune"], "--tune uses a GPU"),
        (["--architecture", "SM89", "--device", "cuda"], "--device uses a GPU"),
        (["--architecture", "ada"], "expected one of SM75"),
        (["--architecture", ""], "expected one of SM75"),
        (["--architecture", "SM89", "--backend", "fast"], "backend is 'fast'"),
        (["--architecture", "SM89", "--precision", "int8"], "no INT8 scales"),
        (["--device", "cpu"], "--architecture SM89"),
    ],
)
def test_compile_rejects_invalid_arguments(compile_without_kernels, empty_cache, arguments, message):
    exit_code, _, error = compile_without_kernels(*arguments)
    assert exit_code == 2
    assert message in error
    assert not empty_cache.exists()


def test_compile_fails_when_cache_cannot_be_written(compile_without_kernels, empty_cache):
    empty_cache.touch()
    assert "cannot write to the cache" in compile_without_kernels("--architecture", "SM90")[2]


def test_require_stored_entries_fails_when_entry_is_evicted(empty_cache, monkeypatch):
    monkeypatch.setenv("FPN_TRT_CACHE_MB", "1")
    with pytest.raises(fpn_trt.InputError, match="FPN_TRT_CACHE_MB"), ahead_of_time.require_stored_entries(0o600):
        [cache.write_entry(name, bytes(600_000)) for name in "ab"]


def test_compile_reports_engine_build_that_needs_gpu(compile_without_kernels, monkeypatch):
    monkeypatch.setattr(ahead_of_time.bindings, "is_installed", lambda: True)
    monkeypatch.setattr(builder, "is_rtx", lambda: False)
    monkeypatch.setattr(builder, "get_version", lambda: "TensorRT 11")
    assert "- build the engine" in compile_without_kernels("--architecture", "SM89")[1]


@needs_rtx
@pytest.mark.slow
def test_start_on_architecture_finds_prebuilt_plan(compile_without_kernels, bundle, monkeypatch):
    """Only the lookup is under test: the plan is built, but cannot be loaded without its GPU."""
    assert "compile the engine's kernels" in compile_without_kernels("--architecture", "sm89")[1]
    definition, plans = read_bundle(bundle)[0], []
    platform = Platform(torch.device("cpu"), "auto", DeviceInfo(89, 24), use_conv_kernels=True)
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(executor_selection, "require_tensorrt", lambda *_: None)
    monkeypatch.setattr(builder, "get_platform_key", lambda _: ())
    monkeypatch.setattr(builder, "build_plan", None)
    monkeypatch.setattr(tensorrt_executor, "Engine", lambda plan, _: plans.append(plan) or 1 / 0)
    main = lower_networks(definition, OPTIONS, platform)["main"]
    with pytest.raises(ZeroDivisionError):
        executor_selection.create_auto_engine(main, platform, OPTIONS, definition.spec.preprocessing)
    assert len(plans[0]) > MIN_PLAN_BYTES


@pytest.mark.slow
def test_compile_without_gpu_serves_any_gpu_of_architecture_from_moved_cache(bundle, tmp_path):
    output, environment = compile_and_move(tmp_path, bundle, "--architecture", "SM89", "--backend", "native")
    assert output.endswith("will:\n- compare the networks' outputs with the stored FP32 ones\n")
    assert output.startswith(f"{len(list(tmp_path.glob('moved/*.entry')))} entries")
    assert len(list(tmp_path.glob("moved/kernel-*.entry"))) > 10
    assert run_start(DRY_START, environment, bundle)[1] == set()


@pytest.mark.gpu
@pytest.mark.slow
def test_start_after_compile_without_gpu_adds_only_its_checks(bundle, tmp_path):
    architecture = "SM{}{}".format(*torch.cuda.get_device_capability())
    _, environment = compile_and_move(tmp_path, bundle, "--architecture", architecture, "--backend", "native")
    assert run_start(GPU_START, environment, bundle, "native")[1] == {"checked"}


@pytest.mark.gpu
@pytest.mark.slow
def test_starts_after_tuning_add_nothing_and_give_equal_bits(bundle, tmp_path):
    _, environment = compile_and_move(tmp_path, bundle, "--tune")
    output, new_entries = run_start(GPU_START, environment, bundle, "auto")
    assert new_entries == set()
    assert run_start(GPU_START, environment, bundle, "auto")[0] == output
