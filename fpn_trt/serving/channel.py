"""Exchange messages between the server's own processes: pickled tuples on a socket pair, each after its length."""

import asyncio
import itertools
import pickle
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

type Message = tuple[Any, ...]  # A name, and then its arguments.
_LENGTH = struct.Struct("Q")


class ChannelClosedError(Exception):
    """The other process has exited before it answered a call."""


def _encode_message(message: Message) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class BlockingChannel:
    """The end that answers calls. One thread may iterate over its messages, and any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._send_lock = connection, threading.Lock()

    def __iter__(self) -> Iterator[Message]:
        """Yield each message, until the other process has closed its end or exited."""
        with suppress(ConnectionError), self._connection.makefile("rb") as file:
            while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(header)
                if len(data := file.read(length)) == length:
                    yield pickle.loads(data)

    def send(self, *message: Any) -> None:
        """Send `message`, or discard it if either end is closed."""
        data = _encode_message(message)
        with self._send_lock, suppress(OSError):
            self._connection.sendall(data)

    def send_result(self, call_id: int, result: object) -> None:
        self.send("result", call_id, result)

    def close(self) -> None:
        with self._send_lock:
            self._connection.close()


@dataclass(slots=True)
class _Call:
    finished_event: asyncio.Event = field(default_factory=asyncio.Event)
    result: Any = None


class AsyncChannel(asyncio.Protocol):
    """The end that makes calls, on an event loop."""

    _transport: asyncio.Transport

    def __init__(self, handle_message: Callable[[Message], object] = lambda _: None) -> None:
        """`handle_message` receives each message that is not the result of a call."""
        self.closed_event = asyncio.Event()
        self._handle_message, self._buffer = handle_message, bytearray()
        self._calls, self._call_ids = dict[int, _Call](), itertools.count()

    @property
    def call_count(self) -> int:
        """The number of calls that have no result yet."""
        return len(self._calls)

    async def connect(self, connection: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)

    def send(self, *message: Any) -> None:
        """Send `message` without blocking, or discard it if either end is closed."""
        if not self._transport.is_closing():
            self._transport.write(_encode_message(message))

    async def call(self, name: str, *arguments: Any, on_cancel: Callable[[], object] | None = None) -> Any:
        """Send (`name`, a call ID, *`arguments`), and return the result that the other process sends for that ID.

        With `on_cancel`, the task's first cancellation calls that, and the wait continues.
        """
        if self.closed_event.is_set():
            raise ChannelClosedError
        call = self._calls[call_id := next(self._call_ids)] = _Call()
        self.send(name, call_id, *arguments)
        try:
            await call.finished_event.wait()
        except asyncio.CancelledError:
            if on_cancel is None:
                raise
            on_cancel()
            await call.finished_event.wait()
        if call_id in self._calls:
            raise ChannelClosedError
        return call.result

    def close(self) -> None:
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self.closed_event.set()
        for call in self._calls.values():
            call.finished_event.set()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            match message:
                case "result", call_id, result:
                    call = self._calls.pop(call_id)
                    call.result = result
                    call.finished_event.set()
                case _:
                    self._handle_message(message)
