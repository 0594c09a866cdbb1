"""`Detector.stream` with `drop_stale=True`."""

import queue
import threading

import numpy as np
import pytest

import fpn_trt
from fpn_trt.runtime import upload
from tests.support.assertions import assert_no_stream_threads, assert_same_detections
from tests.support.images import make_arrays

TIMEOUT_SECONDS = 60  # Only a failing test waits this long.
FRAMES = [make_arrays(1, (192, 256), seed)[0] for seed in range(10)]


class Camera:
    """A source that reuses one buffer, and yields frames only when the test captures them."""

    def __init__(self):
        self._frames, self._read_count = queue.SimpleQueue(), threading.Semaphore(0)

    def __iter__(self):
        buffer = np.empty_like(FRAMES[0])
        while (frame := self._frames.get(timeout=TIMEOUT_SECONDS)) is not None:
            buffer[:] = frame
            yield buffer
            self._read_count.release()

    def start(self):
        self._frames.put(FRAMES[0])

    def capture(self, frames):
        """Return once the stream has read all of `frames`, and the frame of `start`, if it had not yet."""
        self._read_count.acquire(timeout=TIMEOUT_SECONDS)
        for frame in frames:
            self._frames.put(frame)
            assert self._read_count.acquire(timeout=TIMEOUT_SECONDS)
        self._read_count.release()

    def stop(self):
        self._frames.put(None)


@pytest.fixture(scope="module")
def detector(target):
    return target.accelerate()


@pytest.fixture
def camera():
    camera = Camera()
    camera.start()
    yield camera
    assert_no_stream_threads()


def test_stream_runs_newest_frame_when_consumer_is_slow(detector, camera):
    stream = detector.stream(camera, drop_stale=True)
    results = [next(stream)]
    camera.capture(FRAMES[1:6])
    results.append(next(stream))
    camera.capture(FRAMES[6:])
    camera.stop()
    results += stream
    assert [result.pop("index") for result in results] == [0, 5, 9]
    expected = [{key: value.cpu() for key, value in detector([FRAMES[index]])[0].items()} for index in (0, 5, 9)]
    assert_same_detections(results, expected)


def test_stream_runs_newest_frame_when_three_arrive_during_each_inference(bundle, camera):
    detector, starts = fpn_trt.load(bundle, device="cpu"), iter([1, 4, 7])

    def capture_frames(*_):
        if (start := next(starts, None)) is None:
            camera.stop()
        else:
            camera.capture(FRAMES[start : start + 3])

    detector.register_forward_hook(capture_frames)
    assert [result["index"] for result in detector.stream(camera, drop_stale=True)] == [0, 3, 6, 9]


def test_stream_raises_source_error_after_last_frame(detector):
    def read_frames():
        yield FRAMES[0]
        raise OSError("the camera is unplugged")

    stream = detector.stream(read_frames(), drop_stale=True)
    assert next(stream)["index"] == 0
    with pytest.raises(OSError, match="unplugged"):
        next(stream)


def test_stream_names_invalid_frame_by_index(detector):
    *_, error = detector.stream([FRAMES[0], FRAMES[1], None], drop_stale=True, return_errors=True)
    assert isinstance(error, fpn_trt.InputError)
    assert "image 2" in str(error)


@pytest.mark.parametrize(("drop_stale", "expected_count"), [(False, 1), (True, 0)])
def test_stream_copies_frame_in_parallel_only_without_drop_stale(detector, monkeypatch, drop_stale, expected_count):
    copies = []
    monkeypatch.setattr(upload, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(upload._PARALLEL_COPIER, "copy", lambda source, target: copies.append(target.copy_(source)))
    list(detector.stream(FRAMES[:1], drop_stale=drop_stale))
    assert len(copies) == expected_count
