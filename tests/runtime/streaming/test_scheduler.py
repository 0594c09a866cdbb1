"""The batching of an `InferenceStream`."""

import itertools
import pickle
import threading
from queue import SimpleQueue

import pytest
import torch

from fpn_trt.data.image.arrays import ImageView
from fpn_trt.errors import ImageError, InputError
from fpn_trt.runtime.streaming.job import ImageJob, StreamConfig, to_image_error
from fpn_trt.runtime.streaming.scheduler import InferenceStream
from tests.support.assertions import assert_no_stream_threads

TIMEOUT_SECONDS = 120  # Only a failing test waits this long.
OUT_OF_MEMORY_VALUE = 255


class LazyFuture:
    """A batch that is never ready before it is waited for. Its results are the first values of its images."""

    def __init__(self, images):
        self.values = [int(image[0, 0, 0]) for image in images]

    def is_ready(self):
        return False

    def result(self):
        if OUT_OF_MEMORY_VALUE in self.values:
            raise torch.OutOfMemoryError()
        return self.values


class ReadyFuture(LazyFuture):
    def is_ready(self):
        return True


def run_stream(widths, *, live, values=None, **options):
    """Return the finished jobs, and the values in each batch. Images of equal width may share a batch of four."""
    batches, source_exhausted = [], threading.Event()

    def enqueue(images):
        if live:
            assert source_exhausted.wait(TIMEOUT_SECONDS)
        future = LazyFuture(images)
        batches.append(future.values)
        return future

    def generate_jobs():
        for value, width in zip(values or itertools.count(), widths, strict=False):
            yield stream.create_job(value, ImageView(torch.full((1, 1, width), value, dtype=torch.uint8)))
        source_exhausted.set()

    stream = InferenceStream(StreamConfig(torch.device("cpu"), 1, 4, lambda size: size, None, enqueue), to_host=True)
    jobs = list(stream.run(generate_jobs(), live=live, **options))
    assert_no_stream_threads()
    return jobs, batches


@pytest.mark.parametrize("live", [False, True])
def test_scheduler_runs_full_batches_of_equal_shape_or_single_images(live):
    widths = [3, 1, 2, 1, 2, 1, 1, 2, 1, 1, 1, 1, 1, 1, 1, 2, 2, 1]
    jobs, batches = run_stream(widths, live=live)
    assert [job.result for job in jobs] == list(range(18))
    assert sorted(itertools.chain(*batches)) == list(range(18))
    assert {len(batch) for batch in batches} <= {1, 4}
    assert all(len({widths[index] for index in batch}) == 1 for batch in batches)
    assert sum(len(batch) == 4 for batch in batches) >= 3


def test_scheduler_runs_partial_batches_only_at_listed_shapes():
    """The first three images fill `max_in_flight`, so the others have all arrived when the next batch is selected."""
    widths = [3, 3, 3, 1, 2, 1, 2, 1, 2]
    jobs, batches = run_stream(widths, live=True, partial_shapes={(2, 1, 1)})
    assert [job.result for job in jobs] == list(range(9))
    assert batches == [[0], [1], [2], [3, 5], [4], [6], [7], [8]]


def test_unordered_stream_yields_whole_batch_before_earlier_image_that_runs_later():
    jobs, _ = run_stream([3, 3, 3, 1, 2, 1, 1, 1], live=True, ordered=False)
    assert [job.result for job in jobs] == [0, 1, 2, 3, 5, 6, 7, 4]


@pytest.mark.parametrize("ordered", [False, True])
def test_live_stream_fills_batches_when_each_result_triggers_one_request(ordered):
    """The device is faster than the host, so each batch is ready as soon as it is enqueued."""
    client_count, request_count = 16, 200
    requests, read_count, batch_sizes = SimpleQueue(), threading.Semaphore(0), []

    def generate_jobs():
        for index in iter(requests.get, None):
            yield stream.create_job(index, ImageView(torch.zeros(1, 1, 1, dtype=torch.uint8)))
            read_count.release()

    for index in range(client_count):
        requests.put(index)
    stream = InferenceStream(
        StreamConfig(torch.device("cpu"), 1, 4, lambda size: size, None, ReadyFuture), to_host=True
    )
    jobs = stream.run(generate_jobs(), live=True, ordered=ordered, on_batch=batch_sizes.append)
    for index, _ in enumerate(jobs, start=client_count):
        requests.put(index if index < request_count else None)
        if index < request_count:  # Wait until the stream has read every request so far.
            for _ in range(client_count + 1 if index == client_count else 1):
                assert read_count.acquire(timeout=TIMEOUT_SECONDS)
    assert sum(batch_sizes) == request_count
    assert request_count / len(batch_sizes) > 2


def test_bulk_batches_depend_only_on_image_sequence():
    """The second image of width 2 is outside the first one's window."""
    _, batches = run_stream([2, *[1] * 40, 2, 2, 2, 2], live=False)
    assert batches == [[0], *(list(range(first, first + 4)) for first in range(1, 45, 4))]


def test_scheduler_retries_failed_batch_one_image_at_a_time():
    jobs, batches = run_stream([1] * 4, live=False, values=[7, OUT_OF_MEMORY_VALUE, 8, 9])
    assert batches == [[7, OUT_OF_MEMORY_VALUE, 8, 9], [7], [OUT_OF_MEMORY_VALUE], [8], [9]]
    assert [job.result for job in jobs] == [7, None, 8, 9]
    assert "not enough memory" in str(jobs[1].error)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (ImageJob(0, to_image_error(ImageError("image 0", "has a NaN."))), "a has a NaN."),
        (ImageJob(0, InputError("an error from a hook.")), "a: an error from a hook."),
        (ImageJob.from_read_error(0, InputError("cannot decode a.")), "cannot decode a."),
    ],
)
def test_named_error_names_image_once(job, expected):
    assert str(job.get_named_error("a")) == expected


def test_image_error_survives_pickling():
    assert str(pickle.loads(pickle.dumps(ImageError("image 0", "has a NaN.")))) == "image 0 has a NaN."
