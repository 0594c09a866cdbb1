"""Load `fpn-trt serve` on loopback, beside the same service on stock torchvision, and check every reply."""

import asyncio
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import psutil

import fpn_trt
from benchmarks import common, peers
from fpn_trt.data import coco, photos
from fpn_trt.measure.timing import time_calls
from fpn_trt.metrics import compute_agreement
from fpn_trt.serving.backend import Backend
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.server import listen
from fpn_trt.serving.worker import PARTIAL_BATCH_SIZES
from tests.support.predictions import rows_to_detections
from tests.support.server_process import start_server

REPLY_TIMEOUT_SECONDS = 60
MEMORY_INTERVAL_SECONDS = 0.5  # A sample walks each process's page tables, which takes milliseconds.
MIN_MATCH_RATE = 0.8  # FP16's rounding leaves at least this fraction of an image's best detections.
# The first round times a refusal. In the others, most of that time is spent behind the other connections' refusals, and
# the server's memory is flat if they have the same peak.
OVERLOAD_CONNECTION_COUNTS = (Limits.max_requests + 4, *[10 * Limits.max_requests] * 3)

type ExpectedRows = list[list[list[coco.Row]]]  # Each image's rows from a direct call, at each batch size.


class Reply(NamedTuple):
    image_index: int
    status: int | None  # None if no reply arrived.
    body: bytes
    seconds: float


class Run(NamedTuple):
    replies: list[Reply]
    seconds: float


async def read_reply(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    """Return the status and the body of the next reply, which must have a Content-Length."""
    headers = await reader.readuntil(b"\r\n\r\n")
    byte_count = int(headers.partition(b"Content-Length:")[2].split(maxsplit=1)[0])
    return int(headers.split(maxsplit=2)[1]), await reader.readexactly(byte_count)


async def send_requests(url: str, bodies: list[bytes], indices: Iterable[int], connection_count: int) -> Run:
    """Post one of `bodies`, in rotation, for each of `indices`. A connection ends at its first lost request.

    The requests are serialized in advance. aiohttp's client takes more CPU time for a request than the server takes to
    refuse it, so the latencies would measure the client's queue.
    """
    address, request_indices, replies = urlsplit(url), iter(indices), []
    headers = f"POST /detect HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: "
    requests = [f"{headers}{len(body)}\r\n\r\n".encode() + body for body in bodies]

    async def run_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            for request_index in request_indices:
                image_index, start = request_index % len(bodies), time.perf_counter()
                try:
                    writer.write(requests[image_index])
                    status, body = await asyncio.wait_for(read_reply(reader), REPLY_TIMEOUT_SECONDS)
                except (OSError, EOFError):
                    replies.append(Reply(image_index, None, b"", time.perf_counter() - start))
                    return
                replies.append(Reply(image_index, status, body, time.perf_counter() - start))

    connections = [await asyncio.open_connection(address.hostname, address.port) for _ in range(connection_count)]
    start = time.perf_counter()
    await asyncio.gather(*itertools.starmap(run_connection, connections))
    return Run(replies, time.perf_counter() - start)


def run_client(url: str, bodies: list[bytes], count: int, connection_count: int) -> Run:
    """Send `count` requests, or one for each of `bodies` if that is more, after a warm-up at their shapes."""
    asyncio.run(send_requests(url, bodies, range(max(count // 10, 2 * len(bodies))), connection_count))
    return asyncio.run(send_requests(url, bodies, range(max(count, len(bodies))), connection_count))


@lru_cache(maxsize=1)
def measure_megabytes(server: psutil.Process, interval_index: int) -> int:
    """Return the memory of `server` and its descendants, once for each `interval_index`. A shared page counts once."""
    return sum(process.memory_full_info().pss for process in [server, *server.children(recursive=True)]) >> 20


def measure_overload(
    url: str, server: psutil.Process, bodies: list[bytes], seconds: float, connection_count: int, expected: ExpectedRows
) -> dict[str, float]:
    """Send requests for `seconds`, over more connections than `server` accepts, none of which backs off."""
    deadline, runs = time.perf_counter() + seconds, []
    indices = itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.count())
    usage = common.measure_call(
        lambda: runs.append(asyncio.run(send_requests(url, bodies, indices, connection_count))),
        lambda: measure_megabytes(server, int(time.perf_counter() / MEMORY_INTERVAL_SECONDS)),
    )
    return summarize_run(runs[0], expected) | {"peak_host_megabytes": usage["peak_host_megabytes"]}


async def serve_stock_model(model: Any, images: list[Any], *client_arguments: Any) -> Run:
    """Serve `model`, which the command cannot, while `run_client` runs in another process with its own GIL."""
    # A stream calls an instance's own `forward`, so the stock model gets the same uploads and batching.
    stock = fpn_trt.accelerate(model)
    stock.forward = peers.TorchFrameDetector(model)  # type: ignore[assignment]
    common.warm_up({"stock": common.Comparison({"stock": stock}, [[image] for image in images])})
    backend = Backend(stock, Limits())
    async with listen(backend, "127.0.0.1", 0) as url:
        await backend.start()
        return await asyncio.to_thread(common.run_in_new_process, run_client, url, *client_arguments)


def summarize_run(run: Run, expected: ExpectedRows) -> dict[str, float]:
    """Count and time the replies of `run`. A request that got neither detections nor status 503 is lost."""
    accepted = [reply for reply in run.replies if reply.status == HTTPStatus.OK]
    refused = [reply for reply in run.replies if reply.status == HTTPStatus.SERVICE_UNAVAILABLE]
    figures: dict[str, float] = {"requests": len(run.replies), "refused": len(refused)}
    figures |= {"lost": len(run.replies) - len(accepted) - len(refused), "wrong": 0, "identical": 0}
    for (index, body), count in Counter((reply.image_index, reply.body) for reply in accepted).items():
        rows = [{key: row[key] for key in row if key != "class_name"} for row in json.loads(body)["detections"]]
        if rows in expected[index]:
            figures["identical"] += count
        else:
            agreement = compute_agreement([rows_to_detections(rows)], [rows_to_detections(expected[index][0])])
            figures["wrong"] += 0 if agreement.get_match_rate(0.5) >= MIN_MATCH_RATE else count
    figures["per_second"] = len(accepted) / run.seconds
    for prefix, replies in ("", accepted), ("refusal_", refused):
        if replies:
            median, p99 = 1e3 * np.percentile([reply.seconds for reply in replies], [50, 99])
            figures |= {f"{prefix}median_ms": median, f"{prefix}p99_ms": p99}
    return figures


def measure_staleness(detector: fpn_trt.Detector, frame: np.ndarray, seconds: float) -> dict[str, float]:
    """Return the age of each frame at its result, in inference times, for a source that pauses for a third of one."""
    inference_ms = time_calls(lambda image: detector([image]), [frame], detector.device, seconds / 4).median_ms
    capture_times: list[float] = []

    def capture_frames() -> Iterator[np.ndarray]:
        while len(capture_times) < 2 or capture_times[-1] - capture_times[0] < seconds:
            time.sleep(inference_ms / 3e3)
            capture_times.append(time.perf_counter())
            yield frame

    results = detector.stream(capture_frames(), drop_stale=True)
    ages = [1e3 * (time.perf_counter() - capture_times[result["index"]]) / inference_ms for result in results]
    median, p99 = np.percentile(ages, [50, 99])
    counts = {"frames": len(capture_times), "results": len(ages)}
    return counts | {"inference_ms": inference_ms, "median_age": median, "p99_age": p99}


def compute_expected_rows(bundle: Path, images: list[Any]) -> ExpectedRows:
    detector = fpn_trt.load(bundle)
    batch_sizes = [size for size in sorted({1, *PARTIAL_BATCH_SIZES, detector.max_batch}) if size <= detector.max_batch]
    return [[coco.rows(detector([image] * size)[0]) for size in batch_sizes] for image in images]


def main() -> None:
    parser = common.create_parser(__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="one connection sends 1 in 10; stock gets 1 in 40")
    parser.add_argument("--connections", type=int, default=32)
    parser.add_argument("--overload-seconds", type=float, default=3, help="the duration of each round of overload")
    arguments = parser.parse_args()
    model, report = common.load_reference(arguments), common.Report(arguments)
    paths, count, connection_count = common.list_images(arguments.images, 24), arguments.requests, arguments.connections
    images, bodies = list(map(photos.read, paths)), [path.read_bytes() for path in paths]
    main_case = f"HTTP, {connection_count} connections"
    with tempfile.TemporaryDirectory() as directory:
        bundle = fpn_trt.export(fpn_trt.accelerate(model), Path(directory, "model.fpn"))
        expected = compute_expected_rows(bundle, images)
        frame = images[0].permute(1, 2, 0).numpy()
        report.add_row("drop_stale", "fpn-trt", measure_staleness(fpn_trt.load(bundle), frame, 4 * arguments.seconds))
        with start_server(bundle, "--port", 0) as (process, url):

            def add_row(case: str, *client_arguments: int) -> None:
                report.add_row(case, "fpn-trt", summarize_run(run_client(url, bodies, *client_arguments), expected))

            add_row(main_case, count, connection_count)
            add_row("HTTP, 1 connection", count // 10, 1)
            for index, overload_count in enumerate(OVERLOAD_CONNECTION_COUNTS):
                server = psutil.Process(process.pid)
                figures = measure_overload(url, server, bodies, arguments.overload_seconds, overload_count, expected)
                report.add_row("HTTP, overload", f"round {index + 1}, {overload_count} connections", figures)
            add_row(f"{main_case}, after the overload", count // 5, connection_count)
    run = asyncio.run(serve_stock_model(model, images, bodies, count // 40, connection_count))
    report.add_row(main_case, "stock", summarize_run(run, expected))


if __name__ == "__main__":
    main()
