"""The runner's handling of threads, streams, forks and memory."""

import gc
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fpn_trt
from fpn_trt.executors import cuda_graph, runner
from fpn_trt.executors.interface import PreparedRun
from fpn_trt.kernels.launch.kernel_store import KERNEL_STORE
from fpn_trt.models import tiny
from tests.support.assertions import assert_equal_results, assert_matches_reference
from tests.support.images import make_images
from tests.support.models import FAMILIES, build_detector
from tests.support.processes import start_python

SIZES = [(192, 256), (256, 192), (192, 192), (180, 320)]
HOLD_DETECTOR_UNTIL_EXIT = """
import torch, fpn_trt
detector = fpn_trt.load(sys.argv[1], device=sys.argv[2])
detector([torch.zeros(3, 64, 64)])
torch.held = fpn_trt, detector
"""


def count_graphs(detector):
    return len(detector.get_runtime().runner._graphs)


@pytest.mark.slow
@pytest.mark.parametrize("stream_per_thread", [False, True])
def test_concurrent_calls_equal_sequential_calls(target, stream_per_thread):
    is_gpu = target.device.type == "cuda"
    if stream_per_thread and not is_gpu:
        pytest.skip("only a GPU has streams")
    batches = [make_images(1 + index // 4, target.device, SIZES[index % 4], first=index) for index in range(8)]
    expected = list(map(target.accelerate(), batches))
    shared_detector = target.accelerate()  # It has not run any shape yet.

    def run_batches(start):
        with torch.cuda.stream(torch.cuda.Stream() if stream_per_thread else None):
            for step in range(start, start + (100 if is_gpu else 4)):
                assert_equal_results(shared_detector(batches[step % 8]), expected[step % 8])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_batches, range(8)))


def test_opening_one_detector_does_not_block_another(bundle, monkeypatch):
    slow_detector, other_detector = (fpn_trt.load(bundle, device="cpu") for _ in range(2))
    slow_detector._opened = other_detector._opened = None
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(
            slow_detector, "_open", lambda _: pool.submit(other_detector, make_images(1)).result(timeout=100)
        )
        assert len(slow_detector.get_runtime()[0]["boxes"])


def test_call_on_another_stream_waits_for_previous_call(gpu_target):
    """The shapes differ, since CUDA itself orders the replays of one graph."""
    backbone = gpu_target.compile_backbone()
    batches = [make_images(1, "cuda", size)[0][None] for size in SIZES[:2]]
    streams = [torch.cuda.Stream() for _ in range(2)]
    for stream, images in 3 * list(zip(streams, batches, strict=True)):
        with torch.cuda.stream(stream):
            torch.cuda.synchronize()
            backbone(images)
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(10**9)
        (sleep_finished := torch.cuda.Event()).record()
        backbone(batches[0])
    with torch.cuda.stream(streams[1]):
        backbone(batches[1])
    streams[1].synchronize()
    assert sleep_finished.query()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_new_size_compiles_no_kernel_and_replays_bitwise_equal(family, monkeypatch):
    pytest.importorskip("triton")
    model, requested_keys, compile_kernels = build_detector(family).cuda(), set(), KERNEL_STORE.compile

    def record_requests(required, deferred=()):
        requested_keys.update(variant.cache_key for variant in [*required, *deferred])
        compile_kernels(required, deferred)

    monkeypatch.setattr(KERNEL_STORE, "compile", record_requests)
    detector = fpn_trt.accelerate(model, backend="native", max_batch=3)
    keys_at_open = set(requested_keys)
    detector.transform.max_size = 1400
    for image_count, min_size, size in (3, 1100, (190, 240)), (1, 33, (51, 40)), (4, 192, (192, 256)):
        detector.transform.min_size, images = min_size, make_images(image_count, "cuda", size)
        with monkeypatch.context() as without_capture:
            without_capture.setattr(runner, "MAX_CAPTURE_ATTEMPTS", 0)
            graph_count, first_results = count_graphs(detector), detector(images)
        assert count_graphs(detector) <= graph_count
        for _ in range(2):
            torch.testing.assert_close(detector(images), first_results, rtol=0, atol=0)
    assert requested_keys == keys_at_open
    assert count_graphs(detector) == 4
    assert_matches_reference(detector, model, images, 0.9)


@pytest.mark.parametrize(
    ("capture", "graph_key", "expected"),
    [
        ("first run", ((2, 96, 64), "a"), True),
        ("first run", ((2, 96, 96), "a"), False),
        ("first run", ((1, 64, 64), "a"), False),
        ("first run", ((2, 64, 64), "b"), False),
        ("if it recurs", ((2, 96, 64), "a"), False),
        ("if it recurs", ((2, 64, 96), "a"), True),
    ],
)
def test_direct_run_warms_up_only_equal_batch_size_and_key_at_no_larger_size(capture, graph_key, expected):
    state = runner._ThreadState()
    state.enqueued_keys.append(((2, 64, 96), "a"))
    assert state.has_warmed_up(PreparedRun(id, capture), graph_key) == expected


@pytest.mark.gpu
def test_first_call_at_new_size_captures_graph_without_warm_up(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(type(KERNEL_STORE), "is_compiling", False)
    detector = fpn_trt.accelerate(model := tiny.detector().cuda(), backend="native")
    for _ in range(2):
        detector(make_images(1, "cuda", (180, 320)))
    monkeypatch.setattr(cuda_graph, "warm_up", None)
    detector(images := make_images(1, "cuda", (192, 192)))
    assert count_graphs(detector) == 2
    assert_matches_reference(detector, model, images, 0.9)


@pytest.mark.gpu
def test_first_call_at_new_size_evicts_no_graph(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(type(KERNEL_STORE), "is_compiling", False)
    monkeypatch.setattr(runner, "MAX_SHAPES", 1)
    detector = fpn_trt.accelerate(tiny.detector().cuda(), backend="native")
    for _ in range(2):
        detector(make_images(1, "cuda", (180, 320)))
    (first_key,) = graphs = detector.get_runtime().runner._graphs
    expected = detector(images := make_images(1, "cuda", (192, 192)))
    assert list(graphs) == [first_key]
    assert_equal_results(detector(images), expected)
    assert [shape for shape, _ in graphs] == [(1, 192, 192)]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")  # From `set_sync_debug_mode`.
def test_call_after_warm_up_neither_captures_nor_synchronizes(gpu_target, monkeypatch):
    detector = gpu_target.accelerate()
    detector.warm_up([(192, 256)], batches=(1, 2))
    monkeypatch.setattr(cuda_graph, "capture_graph", None)
    images = make_images(3, "cuda", (301, 397))
    try:
        torch.cuda.set_sync_debug_mode("error")
        results = detector(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(len(result["boxes"]) for result in results)


def test_graph_eviction_keeps_memory_constant_when_shapes_exceed_limit(gpu_target, monkeypatch):
    monkeypatch.setattr(runner, "MAX_SHAPES", 3)
    detector, batches = gpu_target.accelerate(), [make_images(1, "cuda", size) for size in SIZES]
    expected, reserved_bytes = list(map(detector, batches)), []
    for _ in range(4):
        for images, results in zip(batches, expected, strict=True):
            for _ in range(2):
                assert_equal_results(detector(images), results)
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert count_graphs(detector) == 3
    assert len(set(reserved_bytes[1:])) == 1


def test_deleting_detector_frees_memory_without_garbage_collection(gpu_target):
    images, model = make_images(2, "cuda"), tiny.detector().cuda()
    gpu_target.accelerate(model)(images)
    gc.collect()
    baseline_bytes, detector = torch.cuda.memory_allocated(), gpu_target.accelerate(model)
    gc.collect()
    for _ in range(2):
        detector(images)
    assert torch.cuda.memory_allocated() > baseline_bytes + 2**20
    gc.disable()
    try:
        del detector
        assert torch.cuda.memory_allocated() == baseline_bytes
    finally:
        gc.enable()


def test_smaller_call_succeeds_after_out_of_memory_error(gpu_target):
    detector = gpu_target.accelerate(max_batch=64)
    expected = detector(images := make_images(1, "cuda"))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**23) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            detector(images * 64)
        assert_equal_results(detector(images), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_call_raises_engine_error_in_process_forked_after_cuda_init():
    detector, images = fpn_trt.accelerate(tiny.detector().cuda()), make_images(1)
    if (child_id := os.fork()) == 0:
        try:
            detector(images)
        except fpn_trt.EngineError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child_id, 0)[1] == 0
    assert len(detector(images)[0]["boxes"])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_detector_on_second_gpu_returns_results_on_that_gpu():
    (result,) = fpn_trt.accelerate(tiny.detector().to("cuda:1"))(make_images(1, "cuda:1"))
    assert result["boxes"].device == torch.device("cuda:1")
    assert len(result["boxes"])


@pytest.mark.slow
def test_interpreter_exits_cleanly_when_detector_outlives_package(bundle, device):
    process = start_python(HOLD_DETECTOR_UNTIL_EXIT, bundle, device, stderr=subprocess.PIPE)
    assert "Exception ignored" not in process.communicate()[1]
    assert process.returncode == 0
