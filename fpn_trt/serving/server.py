"""Listen on a socket, and run a `Backend` until a signal stops the process."""

import asyncio
import faulthandler
import gc
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from fpn_trt.errors import Error, InputError
from fpn_trt.modules.detector_base import Detector
from fpn_trt.serving.backend import Backend
from fpn_trt.serving.frontend import LISTEN_BACKLOG, STOP_SIGNALS
from fpn_trt.serving.limits import Limits

log = logging.getLogger(__name__)
EXIT_TIMEOUT_SECONDS = 5  # From the end of `shutdown_timeout` until the process exits, even if a thread is blocked.
_GC_THRESHOLD = 2000  # Python's default. The command's higher one would let garbage hold tensors for long.


@asynccontextmanager
async def listen(backend: Backend, host: str, port: int) -> AsyncIterator[str]:
    """Serve `backend` within the block, and provide its URL. At the exit, finish the accepted requests."""
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        try:
            # This only binds each address of `host`. The frontend accepts the connections.
            async with await loop.create_server(asyncio.Protocol, host, port, start_serving=False) as server:
                listeners = [stack.enter_context(listener.dup()) for listener in server.sockets]
            for listener in listeners:
                listener.listen(LISTEN_BACKLOG)
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on --host {host!r} and --port {port} ({error}); change them.") from error
        bound_host, bound_port = listeners[0].getsockname()[:2]
        backend.open(listeners)
        try:
            yield f"http://[{bound_host}]:{bound_port}" if ":" in bound_host else f"http://{bound_host}:{bound_port}"
        finally:
            await backend.drain()
            await backend.close()


async def serve_until_signal(detector: Detector, limits: Limits, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM. This sets the process's signal handlers and garbage collector."""
    loop, stop_event, backend = asyncio.get_running_loop(), asyncio.Event(), Backend(detector, limits)

    def handle_signal(*_: object) -> None:
        for signal_number in STOP_SIGNALS:  # A second signal ends the process at once.
            signal.signal(signal_number, signal.SIG_DFL)
        faulthandler.dump_traceback_later(limits.shutdown_timeout + EXIT_TIMEOUT_SECONDS, exit=True)
        loop.call_soon_threadsafe(stop_event.set)

    async with listen(backend, host, port) as url:
        for signal_number in STOP_SIGNALS:
            # An idle loop can miss a signal without the wakeup descriptor that this sets.
            loop.add_signal_handler(signal_number, stop_event.set)
            signal.signal(signal_number, handle_signal)
        log.info("Listening on %s", url)
        try:
            await backend.start()
        except Error:
            if stop_event.is_set():  # Ctrl-C signals the whole process group, which ends a frontend that is starting.
                return
            raise
        gc.collect()
        gc.freeze()  # A full collection of torch's and the model's objects would pause every request.
        gc.set_threshold(_GC_THRESHOLD)
        log.info("Ready on %s", url)
        await stop_event.wait()
        gc.unfreeze()  # Otherwise Triton's bindings report leaked objects at exit.
        log.info("Shutting down.")
