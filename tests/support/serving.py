"""A server on loopback whose detector is in this process, and requests to it."""

import asyncio
import io
import threading
from contextlib import asynccontextmanager, suppress

import pytest
from PIL import Image

from tests.support.images import make_arrays

aiohttp = pytest.importorskip("aiohttp")
metrics_parser = pytest.importorskip("prometheus_client.parser")
psutil = pytest.importorskip("psutil")

from fpn_trt.serving.backend import Backend  # noqa: E402
from fpn_trt.serving.limits import Limits  # noqa: E402
from fpn_trt.serving.server import listen  # noqa: E402

TIMEOUT_SECONDS = 60


def encode_png(pil_image):
    pil_image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


IMAGES = [make_arrays(1, (192, 256) if seed % 3 else (256, 192), seed)[0] for seed in range(12)]
BODIES = [encode_png(Image.fromarray(image)) for image in IMAGES]


class Client:
    def __init__(self, session, backend, port):
        self.session, self.backend, self.port = session, backend, port

    async def request(self, method, path, **options):
        """Return the reply's status and JSON. A reply of another content type raises."""
        async with self.session.request(method, path, **options) as response:
            return response.status, await response.json()

    async def detect(self, data=BODIES[0], **options):
        return await self.request("POST", "/detect", data=data, **options)

    async def get_status(self, path):
        return (await self.request("GET", path))[0]

    async def read_metric(self, name, **labels):
        async with self.session.get("/metrics") as response:
            families = metrics_parser.text_string_to_metric_families(await response.text())
        samples = (sample for family in families for sample in family.samples)
        return next(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))

    async def wait_for_metric(self, name, expected, **labels):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while await self.read_metric(name, **labels) != expected:
                await asyncio.sleep(0.01)


@asynccontextmanager
async def open_client(detector, *, start=True, **limits):
    backend = Backend(detector, Limits(**limits))
    async with listen(backend, "127.0.0.1", 0) as url:
        async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as session:
            if start:
                await backend.start()
            yield Client(session, backend, int(url.rpartition(":")[2]))


def run_client(detector, scenario, **options):
    """Serve `detector` with the `options` of `open_client`, and return the result of `await scenario(client)`."""

    async def run_scenario():
        async with open_client(detector, **options) as client:
            return await scenario(client)

    return asyncio.run(run_scenario())


def is_alive(process):
    """Return whether a psutil `process` exists and is not a zombie, which a container's init may never reap."""
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class CallGate:
    """A forward pre-hook that counts a detector's images, and blocks its calls while `is_open` is clear."""

    def __init__(self, detector):
        self.image_count, self.is_open = 0, threading.Event()
        self.is_open.set()
        detector.register_forward_pre_hook(self._wait_until_open)

    def close(self):
        self.image_count = 0
        self.is_open.clear()

    def _wait_until_open(self, _, arguments):
        self.image_count += len(arguments[0])
        assert self.is_open.wait(TIMEOUT_SECONDS)
