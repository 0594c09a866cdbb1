"""The processes of a server, and its recovery when one of them dies."""

import asyncio
import io
import multiprocessing
from contextlib import closing

import pytest
from PIL import ExifTags, Image

import fpn_trt
from fpn_trt.data import coco, photos
from tests.support.serving import BODIES, IMAGES, TIMEOUT_SECONDS, aiohttp, is_alive, psutil, run_client


@pytest.fixture(scope="module")
def detector(bundle):
    return fpn_trt.load(bundle, device="cpu")


def get_frontend():
    (process,) = (child for child in multiprocessing.active_children() if child.name == "fpn-trt frontend")
    return psutil.Process(process.pid)


async def wait_until(condition):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("mode", "orientation"), [("RGB", 1), ("RGB", 6), ("L", 1)])
def test_reply_equals_direct_call_for_each_pixel_layout(detector, mode, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(IMAGES[0]).convert(mode).save(file := io.BytesIO(), "JPEG", exif=exif)
    _, payload = run_client(detector, lambda client: client.detect(file.getvalue()))
    expected = coco.rows(detector([photos.read(file)])[0])
    assert expected
    assert [{key: row[key] for key in row if key != "class_name"} for row in payload["detections"]] == expected


def test_decoder_crash_fails_only_its_request(detector, caplog):
    async def scenario(client):
        decoders = get_frontend().children()
        for decoder in decoders:
            decoder.suspend()
        tasks = [asyncio.create_task(client.detect()) for _ in decoders]
        await client.wait_for_metric("fpn_trt_queue_length", 2)
        await client.get_status("/health/live")  # Both bodies have been read once the server answers this.
        decoders[0].kill()
        decoders[1].resume()
        return sorted(status for status, _ in await asyncio.gather(*tasks))

    assert run_client(detector, scenario, decode_processes=2) == [200, 500]
    assert "has exited with code -9" in caplog.text


def test_replaced_decoder_serves_requests_and_holds_no_connection(detector):
    async def scenario(client):
        frontend = get_frontend()
        _, writer = await asyncio.open_connection("127.0.0.1", client.port)
        with closing(writer):
            await client.get_status("/health/ready")  # The frontend has accepted the connection once it answers this.
            (decoder,) = frontend.children()
            decoder.kill()
            await wait_until(lambda: not decoder.is_running())
            status, _ = await client.detect()
            return status, frontend.children()[0].net_connections("tcp")

    assert run_client(detector, scenario, decode_processes=1) == (200, [])


def test_frontend_crash_fails_its_request_and_is_followed_by_restart(detector, caplog):
    async def scenario(client):
        frontend = get_frontend()
        (decoder,) = frontend.children()
        decoder.suspend()
        task = asyncio.create_task(client.detect())
        await client.wait_for_metric("fpn_trt_queue_length", 1)
        frontend.kill()
        with pytest.raises(aiohttp.ClientConnectionError):
            await task
        await wait_until(lambda: not is_alive(decoder))
        return await client.get_status("/health/ready"), (await client.detect(BODIES[1]))[0]

    assert run_client(detector, scenario, decode_processes=1) == (200, 200)
    assert "The HTTP process has died" in caplog.text


def test_start_reports_limits_beyond_address_space(detector):
    with pytest.raises(fpn_trt.InputError, match="lower --max-requests"):
        run_client(detector, lambda client: client.detect(), max_requests=10**10)
