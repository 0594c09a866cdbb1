"""The frontend process, which serves HTTP on the sockets that the detector's process has opened."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Sequence
from functools import partial
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import NamedTuple

import torch
from aiohttp import web

from fpn_trt.data.image.limits import override_pillow_limit
from fpn_trt.serving.channel import AsyncChannel, Message
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.pipeline import Pipeline
from fpn_trt.serving.service import Service
from fpn_trt.serving.slots import Slots

LISTEN_BACKLOG = 1024  # A client whose connection overflows the backlog waits a second before it can be refused.
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_CLOSE_TIMEOUT_SECONDS = 1  # For the last replies to be sent. aiohttp may wait twice this long.


class FrontendConfig(NamedTuple):
    limits: Limits
    class_names: Sequence[str] | None
    min_score_thresh: float
    pillow_pixel_limit: int | None
    backend_pid: int


def run_frontend(
    config: FrontendConfig, listeners: list[socket.socket], connection: socket.socket, slots: Slots
) -> None:
    """Serve on `listeners` until the detector's process, at the other end of `connection`, says to close or exits."""
    os.setsid()  # The detector's process can then kill this one and its children as a group.
    for signal_number in STOP_SIGNALS:  # A service manager may signal every process, but requests must still finish.
        signal.signal(signal_number, signal.SIG_IGN)
    torch.set_num_threads(1)
    with override_pillow_limit(config.pillow_pixel_limit):
        asyncio.run(_Frontend(config, slots).run(listeners, connection))


class _Frontend:
    def __init__(self, config: FrontendConfig, slots: Slots) -> None:
        self._backend = AsyncChannel(self._handle_message)
        self._pipeline = Pipeline(self._backend, slots, config.limits, config.class_names)
        self._service = Service(self._pipeline, config.limits, config.min_score_thresh, config.backend_pid)
        self._drain_event, self._close_event = asyncio.Event(), asyncio.Event()

    async def run(self, listeners: list[socket.socket], connection: socket.socket) -> None:
        await self._backend.connect(connection)
        log_queue = SimpleNamespace(put_nowait=partial(self._backend.send, "log"))
        logging.getLogger().addHandler(QueueHandler(log_queue))
        gc.freeze()  # A full collection of torch's objects would pause every request.
        await self._pipeline.start()
        tasks = asyncio.create_task(self._serve(listeners)), asyncio.create_task(self._backend.closed_event.wait())
        finished_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await self._pipeline.close()
        for task in finished_tasks:
            task.result()
        os._exit(0)  # Handlers may still wait for a client, or for a process that has exited.

    async def _serve(self, listeners: list[socket.socket]) -> None:
        runner = web.AppRunner(
            self._service.create_app(),
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=_CLOSE_TIMEOUT_SECONDS,
        )
        await runner.setup()
        for listener in listeners:
            await web.SockSite(runner, listener, backlog=LISTEN_BACKLOG).start()
        self._backend.send("started")
        await self._drain_event.wait()
        await self._service.wait_until_idle()  # First, because aiohttp's shutdown stops reading uploads in progress.
        self._backend.send("drained")
        await self._close_event.wait()
        await runner.cleanup()

    def _handle_message(self, message: Message) -> None:
        match message:
            case "batch", batch_size:
                self._service.metrics.batch_size.observe(batch_size)
            case "availability", unavailable_reply:
                self._service.unavailable_reply = unavailable_reply
            case ("drain",):
                self._drain_event.set()
            case ("close",):
                self._close_event.set()
