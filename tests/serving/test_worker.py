"""The batching of a `Worker`, and its one reply to each request."""

import threading
from queue import SimpleQueue

import pytest
import torch

import fpn_trt
from fpn_trt.data import coco
from fpn_trt.serving import replies
from fpn_trt.serving.worker import Worker
from tests.support.assertions import assert_same_detections
from tests.support.predictions import rows_to_detections
from tests.support.serving import IMAGES, TIMEOUT_SECONDS

TENSORS = [torch.from_numpy(image).permute(2, 0, 1) for image in IMAGES]
LANDSCAPE_INDICES = [index for index in range(len(IMAGES)) if index % 3][:7]


@pytest.mark.slow
def test_worker_batches_fewer_than_max_batch_images_at_warm_shape(bundle, device, monkeypatch):
    monkeypatch.setattr(fpn_trt.Detector, "max_batch", 8)  # On a CPU, it is otherwise 1.
    detector = fpn_trt.load(bundle, device=device, backend="native" if device.type == "cuda" else "auto")
    batch_sizes, upload_count = [], threading.Semaphore(0)
    create_job = Worker._create_job

    def count_upload(*arguments):
        job = create_job(*arguments)
        upload_count.release()
        return job

    def record_batch_size(batch_size):
        """Delay the first batch until all images have arrived."""
        for _ in [] if batch_sizes else LANDSCAPE_INDICES:
            assert upload_count.acquire(timeout=TIMEOUT_SECONDS)
        batch_sizes.append(batch_size)

    monkeypatch.setattr(Worker, "_create_job", count_upload)
    worker, reply_queues = Worker(detector, record_batch_size), [SimpleQueue() for _ in LANDSCAPE_INDICES]
    worker.warm_up()
    (thread := threading.Thread(target=worker.run)).start()
    try:
        for index, reply_queue in zip(LANDSCAPE_INDICES, reply_queues, strict=True):
            worker.submit(TENSORS[index], reply_queue.put)
        results = [reply_queue.get(timeout=TIMEOUT_SECONDS) for reply_queue in reply_queues]
    finally:
        worker.stop(replies.SHUTTING_DOWN_REPLY)
        thread.join()
        worker.close()
    assert max(batch_sizes) in (2, 4)
    expected = [rows_to_detections(coco.rows(detector([IMAGES[index]])[0])) for index in LANDSCAPE_INDICES]
    assert_same_detections([rows_to_detections(coco.make_rows(*result)) for result in results], expected, share=0.9)


def test_worker_answers_each_request_once_when_stopped(bundle):
    worker, sent_replies = Worker(fpn_trt.load(bundle, device="cpu")), []
    for image in TENSORS:
        worker.submit(image, sent_replies.append)
    worker.stop(replies.SHUTTING_DOWN_REPLY)
    worker.close()
    worker.submit(TENSORS[0], sent_replies.append)
    assert sent_replies == [replies.SHUTTING_DOWN_REPLY] * (len(TENSORS) + 1)
