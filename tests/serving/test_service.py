"""Replies, admission control, health, metrics and draining."""

import asyncio
from contextlib import closing

import pytest

import fpn_trt
from fpn_trt.data import coco
from fpn_trt.models import tiny
from tests.support.assertions import assert_same_detections
from tests.support.models import build_detector
from tests.support.predictions import rows_to_detections
from tests.support.serving import BODIES, IMAGES, TIMEOUT_SECONDS, CallGate, run_client

QUEUE_LENGTH, ERRORS = "fpn_trt_queue_length", "fpn_trt_errors_total"


@pytest.fixture
def detector(bundle):
    return fpn_trt.load(bundle, device="cpu")


async def send_bodies(client, bodies=BODIES):
    return await asyncio.gather(*map(client.detect, bodies))


async def start_requests(client, count):
    """Return the tasks of `count` requests, once the service has accepted them all."""
    tasks = [asyncio.create_task(client.detect()) for _ in range(count)]
    await client.wait_for_metric(QUEUE_LENGTH, count)
    return tasks


def raise_device_error(*_, **__):
    raise RuntimeError("CUDA error: unspecified launch failure")


def test_detect_returns_each_concurrent_request_its_own_detections(target):
    detector = target.accelerate()
    actual = [rows_to_detections(payload["detections"]) for _, payload in run_client(detector, send_bodies)]
    expected = [rows_to_detections(coco.rows(detector([image])[0])) for image in IMAGES]
    assert_same_detections(actual, expected, share=0.97)


def test_live_succeeds_on_working_device(target):
    assert run_client(target.accelerate(), lambda client: client.get_status("/health/live")) == 200


def test_detect_returns_image_size_and_class_names(detector):
    _, payload = run_client(detector, lambda client: client.detect())
    assert (payload["height"], payload["width"]) == IMAGES[0].shape[:2]
    expected = [tiny.CLASSES[label] for label in detector([IMAGES[0]])[0]["labels"]]
    assert [row["class_name"] for row in payload["detections"]] == expected


@pytest.mark.slow
def test_detect_returns_masks_at_image_size():
    detector = fpn_trt.accelerate(build_detector("mask"))
    _, payload = run_client(detector, lambda client: client.detect())
    expected = [row["segmentation"] for row in coco.rows(detector([IMAGES[0]])[0])]
    assert expected
    assert [row["segmentation"] for row in payload["detections"]] == expected


def test_detect_applies_score_thresh_as_detector_does(detector):
    scores = detector([IMAGES[0]])[0]["scores"]
    score_thresh = scores[1:3].mean().item()
    _, payload = run_client(detector, lambda client: client.detect(params={"score_thresh": score_thresh}))
    detector.score_thresh = score_thresh
    expected = coco.rows(detector([IMAGES[0]])[0])
    assert 0 < len(expected) < len(scores)
    assert [row["bbox"] for row in payload["detections"]] == [row["bbox"] for row in expected]


@pytest.mark.parametrize(("method", "path", "expected"), [("GET", "/detect", 405), ("POST", "/predict", 404)])
def test_unknown_route_is_refused_in_json(detector, method, path, expected):
    status, payload = run_client(detector, lambda client: client.request(method, path), start=False)
    assert status == expected
    assert "POST /detect" in payload["error"]


def test_service_is_live_but_not_ready_until_warmed_up(detector):
    gate = CallGate(detector)

    async def scenario(client):
        gate.close()
        start_task = asyncio.create_task(client.backend.start())
        statuses = [await client.get_status("/health/live"), await client.get_status("/health/ready")]
        statuses.append((await client.detect())[0])
        gate.is_open.set()
        await start_task
        return [*statuses, await client.get_status("/health/ready")]

    assert run_client(detector, scenario, start=False) == [200, 503, 503, 200]
    assert gate.image_count > 0


def test_metrics_count_replies_batches_and_errors(detector):
    async def scenario(client):
        await send_bodies(client, [*BODIES[:3], b""])
        names = "fpn_trt_request_duration_seconds_count", "fpn_trt_batch_size_sum", QUEUE_LENGTH
        return [*[await client.read_metric(name) for name in names], await client.read_metric(ERRORS, status="400")]

    assert run_client(detector, scenario) == [3, 3, 0, 1]


def test_detect_refuses_excess_requests_while_detector_is_busy_and_recovers(detector):
    gate = CallGate(detector)

    async def scenario(client):
        gate.close()
        accepted = await start_requests(client, 2)
        refused = await send_bodies(client, BODIES[:1] * 20)
        gate.is_open.set()
        return [status for status, _ in [*refused, *await asyncio.gather(*accepted), await client.detect()]]

    assert run_client(detector, scenario, max_requests=2) == [503] * 20 + [200] * 3


@pytest.mark.parametrize(("byte_count", "is_ready", "expected"), [(100, False, b"503"), (1 << 30, True, b"413")])
def test_detect_refuses_expectation_without_asking_for_body(detector, byte_count, is_ready, expected):
    async def scenario(client):
        reader, writer = await asyncio.open_connection("127.0.0.1", client.port)
        with closing(writer):
            writer.write(
                b"POST /detect HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % byte_count
            )
            return await reader.readuntil(b"\r\n\r\n")

    headers = run_client(detector, scenario, start=is_ready)
    assert headers.split()[1] == expected
    assert b"Connection: close" in headers


def test_detect_drops_queued_requests_of_disconnected_clients(detector, caplog):
    gate = CallGate(detector)

    async def scenario(client):
        gate.close()
        running = await start_requests(client, 1)
        await client.wait_for_metric("fpn_trt_batch_size_count", 1)  # The stream now waits for that batch.
        abandoned = [asyncio.create_task(client.detect()) for _ in range(5)]
        await client.wait_for_metric(QUEUE_LENGTH, 6)
        for task in abandoned:
            task.cancel()
        await asyncio.wait(abandoned)
        await client.get_status("/health/ready")  # The server has seen the disconnects once it answers this.
        gate.is_open.set()
        await asyncio.gather(*running)
        await client.wait_for_metric(QUEUE_LENGTH, 0)
        return await client.read_metric(ERRORS, status="499")

    assert run_client(detector, scenario) == 5
    assert gate.image_count == 1
    assert caplog.text == ""


def test_detect_logs_nothing_when_client_disconnects_during_upload(detector, caplog):
    async def stall_upload():
        yield BODIES[0][:100]
        await asyncio.Event().wait()

    async def scenario(client):
        task = asyncio.create_task(client.detect(stall_upload()))
        await client.wait_for_metric(QUEUE_LENGTH, 1)
        task.cancel()
        await client.wait_for_metric(ERRORS, 1, status="499")

    run_client(detector, scenario)
    assert caplog.text == ""


def test_service_fails_requests_and_health_checks_after_detector_raises(detector, monkeypatch):
    monkeypatch.setattr("fpn_trt.runtime.streaming.scheduler.SOURCE_CLOSE_TIMEOUT_SECONDS", 0.01)
    CallGate(detector)  # With a hook, the stream calls the module.

    async def scenario(client):
        detector.register_forward_hook(raise_device_error)
        statuses = [status for status, _ in [*await send_bodies(client, BODIES[:3]), await client.detect()]]
        return [*statuses, await client.get_status("/health/live"), await client.get_status("/health/ready")]

    assert run_client(detector, scenario) == [500] * 6


def test_live_fails_when_device_raises_while_idle(detector, monkeypatch):
    async def scenario(client):
        monkeypatch.setattr("torch.ones", raise_device_error)
        return [await client.get_status("/health/live"), (await client.detect())[0]]

    assert run_client(detector, scenario) == [500, 500]


def test_drain_finishes_upload_in_progress_and_refuses_new_requests(detector):
    async def scenario(client):
        resume_event = asyncio.Event()

        async def pause_upload():
            yield BODIES[0][:100]
            await resume_event.wait()
            yield BODIES[0][100:]

        accepted = asyncio.create_task(client.detect(pause_upload()))
        await client.wait_for_metric(QUEUE_LENGTH, 1)
        drain_task = asyncio.create_task(client.backend.drain())
        async with asyncio.timeout(TIMEOUT_SECONDS):  # The HTTP process learns of the drain through a message.
            while await client.get_status("/health/ready") != 503:
                await asyncio.sleep(0.01)
        refused_status, _ = await client.detect()
        resume_event.set()
        await drain_task
        return refused_status, (await accepted)[0]

    assert run_client(detector, scenario) == (503, 200)


def test_drain_refuses_requests_that_outlast_shutdown_timeout(detector):
    gate = CallGate(detector)

    async def scenario(client):
        gate.close()
        (task,) = await start_requests(client, 1)
        await client.backend.drain()
        gate.is_open.set()
        return (await task)[0]

    assert run_client(detector, scenario, shutdown_timeout=0.01) == 503
