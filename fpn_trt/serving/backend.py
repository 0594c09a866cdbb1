"""Run a detector for the frontend process, and restart that process if it dies."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

from PIL import Image

from fpn_trt.errors import Error
from fpn_trt.modules.detector_base import Detector
from fpn_trt.serving import replies
from fpn_trt.serving.channel import BlockingChannel
from fpn_trt.serving.frontend import FrontendConfig, run_frontend
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.replies import Reply
from fpn_trt.serving.slots import Slots
from fpn_trt.serving.worker import Worker

log = logging.getLogger(__name__)
_RESTART_DELAY_SECONDS = 0.5


class Backend:
    """Serves one detector. Call `open`, `start`, `drain` and `close` in that order."""

    def __init__(self, detector: Detector, limits: Limits) -> None:
        self._config = FrontendConfig(
            limits, detector.class_names, detector.score_thresh, Image.MAX_IMAGE_PIXELS, os.getpid()
        )
        self._worker = Worker(detector, partial(self._send, "batch"))
        self._probe_pool = ThreadPoolExecutor(1, "fpn-trt probe")
        self._stream_task: asyncio.Task[None] | None = None
        self._channel: BlockingChannel | None = None
        self._state_lock = threading.RLock()  # Orders the changes of state, and the replacement of `_channel`.
        self._is_warm = self._has_failed = self._is_draining = self._has_started = False
        self._start_event, self._drained_event = threading.Event(), threading.Event()
        self._start_error: Exception | None = None

    def open(self, listeners: list[socket.socket]) -> None:
        """Start the frontend on `listeners`, without waiting for it. It refuses detection requests until `start`."""
        self._supervisor = threading.Thread(
            target=self._supervise_frontend, args=(listeners,), name="fpn-trt receiver", daemon=True
        )
        self._supervisor.start()

    async def start(self) -> None:
        """Warm up, and then accept detection requests."""
        await asyncio.to_thread(self._worker.warm_up)
        await asyncio.to_thread(self._start_event.wait)
        if isinstance(self._start_error, Error):
            raise self._start_error
        if not self._has_started:
            raise Error(f"the HTTP process did not start ({self._start_error or 'see the output above'}).")
        self._stream_task = asyncio.create_task(asyncio.to_thread(self._run_stream))
        self._is_warm = True
        self._send_availability()

    async def drain(self) -> None:
        """Refuse new requests, and wait up to `shutdown_timeout` for accepted ones. Any that remain get status 503."""
        with self._state_lock:
            self._is_draining = True
            self._send_availability()
            self._send("drain")
        await asyncio.to_thread(self._drained_event.wait)
        self._worker.stop(replies.SHUTTING_DOWN_REPLY)

    async def close(self) -> None:
        """Wait for the other processes, and for the worker's threads."""
        self._send("close")
        await asyncio.to_thread(self._supervisor.join)
        if self._stream_task:
            await self._stream_task
        await asyncio.to_thread(self._worker.close)
        await asyncio.to_thread(self._probe_pool.shutdown)

    def _supervise_frontend(self, listeners: list[socket.socket]) -> None:
        while not self._is_draining:
            try:
                self._run_frontend(listeners)
            except Exception as error:
                if self._has_started:
                    log.exception("The HTTP process cannot be run.")
                else:
                    self._start_error = error
            if self._is_draining or not self._has_started:
                break
            log.error("The HTTP process has died, and its requests are lost. It is restarted.")
            time.sleep(_RESTART_DELAY_SECONDS)
        self._start_event.set()
        self._drained_event.set()

    def _run_frontend(self, listeners: list[socket.socket]) -> None:
        """Start a frontend, and handle its messages until it exits. It gets new slots, since old images may yet run."""
        # A fork of this process would inherit CUDA and the model. The fork server imports torch once, for all restarts.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([run_frontend.__module__])
        connection, child_connection = socket.socketpair()
        with closing(BlockingChannel(connection)) as channel:
            with child_connection, closing(Slots.create(self._config.limits)) as slots:
                with self._state_lock:
                    if self._is_draining:
                        return
                    self._channel = channel
                    self._send_availability()
                arguments = self._config, listeners, child_connection, slots
                process = context.Process(target=run_frontend, args=arguments, name="fpn-trt frontend")
                process.start()
            try:
                self._handle_messages(channel, slots)
            finally:
                assert process.pid is not None
                with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a zombie.
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()

    def _handle_messages(self, channel: BlockingChannel, slots: Slots) -> None:
        for message in channel:
            match message:
                case "detect", call_id, slot, layout:
                    send_result = partial(channel.send_result, call_id)
                    self._worker.submit(slots.view_image(slot, layout), send_result, partial(slots.is_cancelled, slot))
                case "check_device", call_id:
                    self._probe_pool.submit(self._check_device, channel, call_id)
                case "log", record:
                    logging.getLogger(record.name).handle(record)
                case ("started",):
                    self._has_started = True
                    self._start_event.set()
                case ("drained",):
                    self._drained_event.set()

    def _send(self, *message: object) -> None:
        if self._channel:
            self._channel.send(*message)

    def _send_availability(self) -> None:
        with self._state_lock:
            self._send("availability", self._get_unavailable_reply())

    def _get_unavailable_reply(self) -> Reply | None:
        """Return the reply that says why no detection request is accepted, or None if the server is ready."""
        if self._has_failed:
            return replies.FAILED_REPLY
        if self._is_draining:
            return replies.SHUTTING_DOWN_REPLY
        return None if self._is_warm else replies.WARMING_UP_REPLY

    def _run_stream(self) -> None:
        try:
            self._worker.run()
        except Exception as error:
            self._record_failure(error)

    def _check_device(self, channel: BlockingChannel, call_id: int) -> None:
        try:
            self._worker.check_device()
        except Exception as error:
            self._record_failure(error)
        channel.send_result(call_id, replies.FAILED_REPLY if self._has_failed else replies.HEALTHY_REPLY)

    def _record_failure(self, error: Exception) -> None:
        log.error("The detector has failed. Restart the server.", exc_info=error)
        self._has_failed = True
        self._send_availability()
        self._worker.stop(replies.FAILED_REPLY)
