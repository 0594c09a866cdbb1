"""Compilation without a GPU or a C compiler: in worker processes, in the background, and from the cache."""

import json
import subprocess

import pytest

from tests.support.devices import get_compiler_environment
from tests.support.processes import start_python, wait_for_process

psutil = pytest.importorskip("psutil")
pytest.importorskip("triton")
pytestmark = pytest.mark.slow

PRELUDE = """
import contextlib, json, os, psutil, sys, torch, triton, warnings
from concurrent.futures import ThreadPoolExecutor
from fpn_trt.kernels.copy import allocate_filled
from fpn_trt.kernels.launch import compiler_pool, kernel_store
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.precompile import KERNEL_STORE, Precompiler
from fpn_trt.kernels.launch.variant import triton_key
warnings.simplefilter("error")
kernel_store.MAX_WORKERS, compiled_here, report = 2, [], {}
triton.knobs.compilation.listener = lambda **_: compiled_here.append(1)
def record_fills(*values):
    precompiler = Precompiler(torch.device("cpu"), DeviceInfo(90, 100))
    for value in values:
        allocate_filled(precompiler.workspace, (8,), torch.int32, value)
    return precompiler
def make_variants(*values):
    return [*record_fills(*values).launches.values()]
def list_compiler_processes():
    # The compiler processes have their own group, unlike the resource tracker that tqdm's lock starts.
    return [child for child in psutil.Process().children(recursive=True) if not is_in_own_group(child)]
def is_in_own_group(process):
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(process.pid) == os.getpgid(0)
"""
COLD_START = """
report["cubins"] = [binary.cubin.hex() for binary in record_fills(1, 2, 1, 3).compile()]
report["compiled_here"] = len(compiled_here)

deferred = make_variants(*range(10, 30))
KERNEL_STORE.compile(make_variants(4), deferred)
report["ready_after_required"] = [*map(KERNEL_STORE.is_ready, deferred)]
with ThreadPoolExecutor(3) as thread_pool:
    binaries = [*thread_pool.map(KERNEL_STORE.get_binary, deferred[-1:] * 3)]
report["ready_after_request"] = [*map(KERNEL_STORE.is_ready, deferred)]
report["requested_cubins"] = [binary.cubin.hex() for binary in binaries]
report["expected_cubin"] = deferred[-1].compile().kernel.hex()

try:
    record_fills("text", 5).compile()
except kernel_store.KernelError as error:
    report["error"] = str(error)

KERNEL_STORE.compile([], make_variants(*range(100, 400)))
report["process_ids"] = [process.pid for process in list_compiler_processes()]
report["has_driver"] = bool(triton.runtime.driver._default or triton.runtime.driver._active)
print(json.dumps(report))
"""
CACHED_START = """
report["cubins"] = [binary.cubin.hex() for binary in record_fills(1, 2, 3).compile()]
report["compiler_use"] = [len(compiled_here), triton_key.cache_info().misses, len(list_compiler_processes())]

KERNEL_STORE.compile([], variants := make_variants(6, 7))
for process in list_compiler_processes():
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
KERNEL_STORE.compile(variants)
report["ready_after_kill"] = [*map(KERNEL_STORE.is_ready, variants)]

compiler_pool.IDLE_TIMEOUT_SECONDS = 0.1
record_fills(8, 9).compile()
report["idle_process_count"] = len(psutil.wait_procs(list_compiler_processes(), timeout=60)[1])
print(json.dumps(report))
"""


def start_script(code, directory, cache_name="cache", **options):
    variables = {"FPN_TRT_CACHE": str(directory / cache_name), "CC": "/nonexistent"}
    environment = get_compiler_environment(directory / f"triton-{cache_name}") | variables
    return start_python(PRELUDE + code, env=environment, **options)


def assert_processes_exit(process_ids):
    assert process_ids
    processes = [process for process in psutil.process_iter() if process.pid in process_ids]
    survivors = psutil.wait_procs(processes, timeout=0.1)[1]
    assert [process for process in survivors if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="module")
def cold_start(directory):
    return json.loads(wait_for_process(start_script(COLD_START, directory)))


@pytest.fixture(scope="module")
def cached_start(directory, cold_start):
    (directory / "cache").rename(directory / "moved")
    return json.loads(wait_for_process(start_script(CACHED_START, directory, "moved")))


def test_workers_compile_each_distinct_kernel(cold_start):
    assert len(set(cold_start["cubins"])) == len(cold_start["cubins"]) == 3
    assert cold_start["compiled_here"] == 0


def test_compile_does_not_wait_for_deferred_kernels(cold_start):
    assert not cold_start["ready_after_required"][-1]


def test_requested_kernel_goes_before_other_deferred_kernels(cold_start):
    assert cold_start["ready_after_request"][-2:] == [False, True]


def test_threads_that_request_a_deferred_kernel_all_get_that_kernel(cold_start):
    assert cold_start["requested_cubins"] == [cold_start["expected_cubin"]] * 3


def test_compile_reports_tritons_error_when_a_worker_fails(cold_start):
    assert cold_start["error"].startswith("CompilationError: ")


def test_compile_leaves_tritons_driver_uninitialized(cold_start):
    assert not cold_start["has_driver"]


def test_exit_ends_workers_with_unfinished_jobs(cold_start):
    assert_processes_exit(cold_start["process_ids"])


def test_moved_cache_supplies_kernels_without_tritons_compiler(cold_start, cached_start):
    assert cached_start["cubins"] == cold_start["cubins"]
    assert cached_start["compiler_use"] == [0, 0, 0]


def test_compile_succeeds_when_workers_are_killed(cached_start):
    assert cached_start["ready_after_kill"] == [True, True]


def test_idle_workers_exit(cached_start):
    assert cached_start["idle_process_count"] == 0


def test_workers_exit_when_their_parent_is_killed(tmp_path):
    code = """
KERNEL_STORE.compile(make_variants(1), make_variants(*range(10, 100)))
print(KERNEL_STORE._pool._process.pid, flush=True)
sys.stdin.read()
"""
    with start_script(code, tmp_path, stdin=subprocess.PIPE) as process:
        workers = psutil.Process(int(process.stdout.readline())).children()
        process.kill()
    assert workers
    assert psutil.wait_procs(workers, timeout=60)[1] == []


def test_compiling_convolution_in_process_prints_no_warning_or_leak_report(tmp_path):
    code = """
from fpn_trt.kernels.conv.dispatch import conv2d
from fpn_trt.kernels.conv.operands import ConvOperands
from fpn_trt.kernels.conv.params import POINTWISE, ConvParams
conv = ConvParams(torch.zeros(64, 64).half(), torch.zeros(2, 64), POINTWISE, True, torch.float16)
x = (precompiler := record_fills()).workspace.empty_feature_map((1, 64, 2, 2), torch.float16)
conv2d(precompiler.workspace, ConvOperands([conv], [x], [x]))
print(KERNEL_STORE.get_binary(precompiler.get_required_variants()[0]).cubin[1:4])
"""
    assert wait_for_process(start_script(code, tmp_path, stderr=subprocess.STDOUT)) == "b'ELF'\n"
