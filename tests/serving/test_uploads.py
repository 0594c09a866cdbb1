"""The forms of a request that are accepted, and the status and message of each that is refused."""

import asyncio
import gzip
import io
import zlib

import pytest
from PIL import Image

import fpn_trt
from tests.support.serving import BODIES, encode_png, run_client

BODY = BODIES[0]
GZIP, FORM = {"Content-Encoding": "gzip"}, {"Content-Type": "multipart/form-data; boundary=x"}
FORM_PREFIX = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'


def make_png_header(width, height):
    """Return a small PNG file that declares `width` and `height`."""
    chunk = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + BODY[24:29]
    return BODY[:12] + chunk + zlib.crc32(chunk).to_bytes(4) + BODY[33:]


async def stream_chunks(*chunks):
    for chunk in chunks:
        yield chunk


def make_accepted_requests():
    return {
        "raw": {"data": BODY},
        "chunked": {"data": stream_chunks(BODY[:100], BODY[100:])},
        "expect": {"data": BODY, "expect100": True},
        "form": {"data": {"file": io.BytesIO(BODY)}},
        "gzip": {"data": gzip.compress(BODY), "headers": GZIP},
        "deflate": {"data": zlib.compress(BODY), "headers": {"Content-Encoding": "deflate"}},
    }


def make_refused_requests():
    """Return the options, the status and a part of the message of each request, under the limits of `replies`."""
    large_form = stream_chunks(FORM_PREFIX, bytes(300_000), b"\r\n--x--\r\n")
    return {
        "empty": ({"data": b""}, 400, "is empty"),
        "not an image": ({"data": b"<html>"}, 400, "not in a format"),
        "truncated image": ({"data": BODY[:900]}, 400, "cannot be decoded"),
        "extreme aspect ratio": ({"data": encode_png(Image.new("RGB", (3000, 1)))}, 400, "1x3000"),
        "many pixels": ({"data": encode_png(Image.new("RGB", (400, 400)))}, 413, "100,000 pixels"),
        "210 megapixels": ({"data": make_png_header(15_000, 14_000)}, 413, "100,000 pixels"),
        "2,500 megapixels": ({"data": make_png_header(50_000, 50_000)}, 413, "100,000 pixels"),
        "large body": ({"data": bytes(300_000)}, 413, "200,000 bytes"),
        "large chunked body": ({"data": stream_chunks(bytes(300_000))}, 413, "200,000 bytes"),
        "large chunked form": ({"data": large_form, "headers": FORM}, 413, "200,000 bytes"),
        "large after gzip": ({"data": gzip.compress(bytes(300_000)), "headers": GZIP}, 413, "200,000 bytes"),
        "invalid gzip": ({"data": BODY, "headers": GZIP}, 400, "cannot be decompressed"),
        "truncated gzip": ({"data": gzip.compress(BODY)[:-4], "headers": GZIP}, 400, "truncated"),
        "unknown encoding": ({"data": BODY, "headers": {"Content-Encoding": "br"}}, 415, "'br'"),
        "two fields": ({"data": {"file": io.BytesIO(BODY), "score_thresh": "0.5"}}, 400, "exactly one field"),
        "no field": ({"data": b"--x--\r\n", "headers": FORM}, 400, "exactly one field"),
        "no boundary": ({"data": BODY, "headers": {"Content-Type": "multipart/form-data"}}, 400, "cannot be parsed"),
        "truncated form": ({"data": FORM_PREFIX + BODY[:900], "headers": FORM}, 400, "cannot be parsed"),
        "unknown parameter": ({"params": {"threshold": "0.5"}}, 400, "'threshold'"),
        "repeated parameter": ({"params": [("score_thresh", "0.5")] * 2}, 400, "at most once"),
        **{
            f"score_thresh={text}": ({"params": {"score_thresh": text}}, 400, f"score_thresh is {text!r}")
            for text in ("", "high", "nan", "1.5", "0.001")
        },
    }


@pytest.fixture(scope="module")
def detector(bundle):
    return fpn_trt.load(bundle, device="cpu")


@pytest.fixture(scope="module")
def replies(detector):
    """Send all accepted and refused requests concurrently. Return each one's status and JSON, by name."""
    requests = make_accepted_requests() | {name: case[0] for name, case in make_refused_requests().items()}

    async def send_requests(client):
        return await asyncio.gather(*(client.detect(**options) for options in requests.values()))

    results = run_client(detector, send_requests, max_body_bytes=200_000, max_pixels=100_000)
    return dict(zip(requests, results, strict=True))


@pytest.mark.parametrize("name", list(make_accepted_requests()))
def test_detect_returns_same_reply_for_each_upload_form(replies, name):
    status, payload = replies[name]
    assert status == 200
    assert payload["detections"]
    assert payload == replies["raw"][1]


@pytest.mark.parametrize("name", list(make_refused_requests()))
def test_detect_refuses_invalid_request_in_json(replies, name):
    _, expected_status, expected_message = make_refused_requests()[name]
    status, payload = replies[name]
    assert expected_message in payload["error"]
    assert status == expected_status


def test_detect_returns_413_above_decoder_pixel_limit_when_pillow_has_none(detector, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert run_client(detector, lambda client: client.detect(make_png_header(25_000, 25_000)))[0] == 413


def test_detect_times_out_stalled_upload(detector):
    async def stall_upload():
        yield BODY[:100]
        await asyncio.Event().wait()

    assert run_client(detector, lambda client: client.detect(stall_upload()), upload_timeout=0.01)[0] == 408
