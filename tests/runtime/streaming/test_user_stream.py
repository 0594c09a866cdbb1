"""`Detector.stream`."""

import itertools
import queue
import threading

import numpy as np
import pytest
import torch

import fpn_trt
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.streaming import scheduler
from tests.support.assertions import assert_no_stream_threads, assert_same_detections
from tests.support.images import make_arrays
from tests.support.models import build_detector
from tests.support.processes import start_python, wait_for_process

TIMEOUT_SECONDS = 120  # Only a failing test waits this long.


@pytest.fixture(scope="module")
def detector(target):
    return target.accelerate()


@pytest.fixture(autouse=True)
def assert_no_leaked_threads():
    yield
    assert_no_stream_threads()


def move_to_host(results):
    return [{key: value.cpu() for key, value in result.items()} for result in results]


def assert_matches_single_calls(detector, actual, images):
    assert_same_detections(
        actual, move_to_host(detector([image])[0] for image in images), 1 if detector.max_batch == 1 else 0.97
    )


def test_stream_yields_mixed_sizes_in_order_on_host(detector):
    images = [make_arrays(1, [(192, 256), (256, 192), (96, 128)][seed % 5 // 2], seed)[0] for seed in range(25)]
    actual = list(detector.stream(iter(images)))
    assert_matches_single_calls(detector, actual, images)
    assert all(value.is_cpu for result in actual for value in result.values())
    assert detector.device.type == "cpu" or not actual[0]["boxes"].is_pinned()


def test_stream_yields_nothing_for_empty_source(detector):
    assert list(detector.stream([])) == []


@pytest.mark.parametrize("buffer_type", ["array", "tensor on the device", "side stream"])
def test_stream_copies_images_when_source_reuses_buffer(buffer_type, detector):
    on_gpu, images = detector.device.type == "cuda", make_arrays(12)
    if buffer_type == "side stream" and not on_gpu:
        pytest.skip("only a GPU has streams")

    def generate_images():
        buffer = torch.empty(
            192, 256, 3, dtype=torch.uint8, device="cpu" if buffer_type == "array" else detector.device
        )
        for image in images:
            if buffer.is_cuda:
                torch.cuda._sleep(10**6)
            buffer.copy_(torch.from_numpy(image), non_blocking=True)
            yield buffer.numpy() if buffer_type == "array" else buffer.permute(2, 0, 1)

    with torch.cuda.stream(torch.cuda.Stream() if buffer_type == "side stream" else None):
        actual = list(detector.stream(generate_images()))
    assert_matches_single_calls(detector, actual, images)


def test_stream_yields_result_before_next_image_arrives(detector):
    """The source yields each image only after the result of the previous one has arrived."""
    images, acknowledgements = make_arrays(4), queue.Queue()

    def generate_images():
        for image in images:
            yield image
            acknowledgements.get(timeout=TIMEOUT_SECONDS)

    actual = [acknowledgements.put(None) or result for result in detector.stream(generate_images())]
    assert_matches_single_calls(detector, actual, images)


@pytest.mark.parametrize("max_image_count", [None, 2])
def test_stream_bounds_prefetch_from_infinite_source(max_image_count, detector, monkeypatch):
    (image,), read_counter = make_arrays(1), itertools.count()
    if max_image_count:
        monkeypatch.setattr(scheduler, "MAX_HELD_BYTES", max_image_count * image.nbytes)
    for index, result in enumerate(detector.stream(image for _ in read_counter)):
        assert len(result["boxes"])
        if index == 19:
            break
    assert 20 <= next(read_counter) <= 19 + (max_image_count or scheduler.MAX_LIVE_BATCHES * detector.max_batch)


def test_stream_close_times_out_when_source_blocks(detector, monkeypatch):
    monkeypatch.setattr(scheduler, "SOURCE_CLOSE_TIMEOUT_SECONDS", 0.01)
    blocked, released = threading.Event(), threading.Event()

    def generate_images():
        yield from make_arrays(1)
        blocked.set()
        released.wait(TIMEOUT_SECONDS)

    results = detector.stream(generate_images())
    assert len(next(results)["boxes"])
    assert blocked.wait(TIMEOUT_SECONDS)
    results.close()
    (reader,) = (thread for thread in threading.enumerate() if thread.name == "fpn-trt reader")
    released.set()
    reader.join(TIMEOUT_SECONDS)


@pytest.mark.slow
def test_process_exits_cleanly_with_open_stream(bundle):
    code = "import itertools, fpn_trt, numpy\n"
    code += "source = itertools.repeat(numpy.zeros((1500, 2000, 3), 'uint8'))\n"
    code += "results = fpn_trt.load(sys.argv[1], device='cpu').stream(source)\nprint(list(next(results)))"
    assert wait_for_process(start_python(code, bundle)) == "['boxes', 'labels', 'scores']\n"


def test_stream_raises_source_error_after_earlier_results(detector):
    def generate_images():
        yield from make_arrays(5)
        raise ConnectionError("the camera is gone")

    actual = []
    with pytest.raises(ConnectionError, match="camera"):
        actual.extend(detector.stream(generate_images()))
    assert_matches_single_calls(detector, actual, make_arrays(5))


INVALID_IMAGES = [
    (np.full((192, 256, 3), np.nan), "image 3 has a pixel that is NaN"),
    (np.zeros((1, 3000, 3), np.uint8), "image 3: a 1x3000 image"),
    (None, "image 3 is a NoneType"),
]


@pytest.mark.parametrize(("invalid_image", "message"), INVALID_IMAGES)
def test_stream_raises_for_invalid_image_after_earlier_results(invalid_image, message, detector):
    images, actual = make_arrays(6), []
    with pytest.raises(fpn_trt.InputError, match=message):
        actual.extend(detector.stream([*images[:3], invalid_image, *images[3:]]))
    assert_matches_single_calls(detector, actual, images[:3])


@pytest.mark.parametrize(("invalid_image", "message"), INVALID_IMAGES)
def test_stream_yields_error_at_index_of_invalid_image_with_return_errors(invalid_image, message, detector):
    images = make_arrays(6)
    actual = list(detector.stream([*images[:3], invalid_image, *images[3:]], return_errors=True))
    assert message in str(actual.pop(3))
    assert_matches_single_calls(detector, actual, images)


def test_stream_refuses_invalid_arguments_before_iteration(detector):
    for images, options in (make_arrays(1)[0], {}), (5, {}), ([], {"extras": ["logits"]}):
        with pytest.raises(fpn_trt.InputError):
            detector.stream(images, **options)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("name", ["mask", "keypoint", "mask with custom module"])
@pytest.mark.slow
def test_stream_matches_call_for_masks_keypoints_and_extras(name, on_device, target):
    model, options = build_detector(name.split()[0]), {"extras": ["features"]}
    if "custom" in name:
        options = {}
        model.rpn.register_forward_hook(lambda *_: None)
    detector, images = target.accelerate(model, max_batch=1), make_arrays(3)
    expected = [detector([image], **options)[0] for image in images]
    actual = list(detector.stream(images, on_device=on_device, **options))
    assert len(expected[0]["boxes"])
    assert list(actual[0]) == list(expected[0])
    torch.testing.assert_close(actual, expected if on_device else move_to_host(expected), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_stream_applies_forward_hook_of_detector(target):
    detector = target.accelerate(build_detector("mask"))
    detector.register_forward_hook(lambda _, __, results: [{k: v[:1] for k, v in r.items()} for r in results])
    assert [result["masks"].shape for result in detector.stream(make_arrays(3))] == [(1, 1, 192, 256)] * 3


@pytest.mark.slow
def test_stream_matches_call_when_batches_are_enqueued(monkeypatch):
    """A GPU enqueues batches, where a CPU runs them on threads."""
    detector, images = fpn_trt.accelerate(build_detector("mask")), make_arrays(5)
    request = InferenceRequest(paste=False, to_host=True)
    work = detector._make_stream_config(request)._replace(
        max_batch=2, enqueue=lambda batch: detector._submit(batch, request)
    )
    monkeypatch.setattr(detector, "_make_stream_config", lambda _: work)
    torch.testing.assert_close(list(detector.stream(images)), detector(images), atol=1e-2, rtol=0)


@pytest.mark.slow
def test_stream_keeps_results_and_bounds_memory_when_gpu_lags(gpu_target):
    """Uploads run far ahead of a periodically stalled GPU, while CUDA graphs are captured and memory is reused."""
    detector, small_images = gpu_target.accelerate(max_batch=4), make_arrays(7)
    images = [image.repeat(6, axis=0).repeat(6, axis=1) for image in small_images]
    expected, reserved = move_to_host(gpu_target.accelerate()([image])[0] for image in images), []
    for _ in range(3):
        actual = []
        for index, result in enumerate(detector.stream(images * 20)):
            actual.append(result)
            if index % 25 == 0:
                torch.cuda._sleep(3 * 10**7)
        assert_same_detections(actual, expected * 20, 0.97)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 60 * images[0].nbytes
