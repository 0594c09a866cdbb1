"""Run functions in forked processes, for an event loop.

`ProcessPoolExecutor` fails every call when one process dies, and passes each call through two threads.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from fpn_trt.serving.channel import AsyncChannel, BlockingChannel, ChannelClosedError

log = logging.getLogger(__name__)


class _Process(NamedTuple):
    pid: int
    channel: AsyncChannel


class ProcessPool:
    """Replaces a process that dies, which fails only the calls that it held. The owner must not have started CUDA."""

    def __init__(self, functions: list[Callable[..., Any]]) -> None:
        """The processes inherit `functions`, and the objects that those refer to, without pickling."""
        self._functions = functions
        self._processes, self._tasks = list[_Process](), list[asyncio.Task[None]]()
        self._has_process_event = asyncio.Event()

    async def start(self, process_count: int) -> None:
        for _ in range(process_count):
            self._tasks.append(asyncio.create_task(self._supervise(await self._start_process())))

    async def close(self) -> None:
        """Kill the processes, even if they are busy."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def run[Result](
        self, function: Callable[..., Result], *arguments: Any, on_cancel: Callable[[], object] | None = None
    ) -> Result:
        """Return `function(*arguments)` from the least busy process. `on_cancel` is as in `AsyncChannel.call`.

        The call is sent at once. If it waited here for an idle process, a busy loop would leave the processes idle.
        """
        while not self._processes:
            self._has_process_event.clear()
            await self._has_process_event.wait()
        pid, channel = min(self._processes, key=lambda process: process.channel.call_count)
        try:
            result, error = await channel.call("run", self._functions.index(function), arguments, on_cancel=on_cancel)
        except ChannelClosedError:
            raise RuntimeError(f"decoding process {pid} has died while it held this request.") from None
        if error:
            raise RuntimeError(f"decoding process {pid} has raised an exception:\n{error}")
        return result

    async def _supervise(self, process: _Process) -> None:
        while True:
            try:
                await process.channel.closed_event.wait()
            finally:
                self._processes.remove(process)
                os.kill(process.pid, signal.SIGKILL)
                exit_code = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
                process.channel.close()
            log.warning("Decoding process %d has exited with code %d, and is replaced.", process.pid, exit_code)
            process = await self._restart_process()

    async def _restart_process(self) -> _Process:
        while True:
            try:
                return await self._start_process()
            except OSError as error:  # As when memory or file descriptors are exhausted.
                log.warning("A decoding process cannot be started (%s); retrying in 1 s.", error)
                await asyncio.sleep(1)

    async def _start_process(self) -> _Process:
        connection, child_connection = socket.socketpair()
        with child_connection:
            if (pid := os.fork()) == 0:
                self._serve_calls(child_connection)
        process = _Process(pid, AsyncChannel())
        await process.channel.connect(connection)
        self._processes.append(process)
        self._has_process_event.set()
        return process

    def _serve_calls(self, connection: socket.socket) -> NoReturn:
        try:
            # An inherited socket would stay open after its owner has closed it. Its object must never be finalized.
            gc.freeze()
            os.closerange(3, connection.fileno())
            os.closerange(connection.fileno() + 1, max(int(path.name) for path in Path("/dev/fd").iterdir()) + 1)
            logging.getLogger().handlers.clear()  # They write to those sockets.
            channel = BlockingChannel(connection)
            for _, call_id, function_index, arguments in channel:
                try:
                    channel.send_result(call_id, (self._functions[function_index](*arguments), None))
                except Exception:
                    channel.send_result(call_id, (None, traceback.format_exc()))
        finally:
            os._exit(0)
