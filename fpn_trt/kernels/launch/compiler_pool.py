"""Compile kernels in worker processes: first those that a caller waits for, then the rest in the background."""

from __future__ import annotations

import atexit
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING

from fpn_trt.utils import cache

if TYPE_CHECKING:
    from fpn_trt.kernels.launch.variant import KernelVariant

log = logging.getLogger(__name__)
IDLE_TIMEOUT_SECONDS = 30.0  # Long enough to trace and lower a model before its kernels are known.
CAN_START_WORKERS = hasattr(os, "fork") and not getattr(sys, "frozen", False)  # A frozen executable is not Python.


class CompilerPool:
    """Worker processes that exit when they are idle, or with this process. A daemon thread feeds each of them.

    Only half of the workers take background jobs, which leaves cores to the application and to urgent jobs.
    """

    def __init__(self, worker_count: int, binaries: dict[str, bytes]) -> None:
        """Start the workers, whose results go into `binaries` by cache key. Raises `OSError` if they cannot start."""
        self._binaries = binaries
        self._condition, self._process_id, self.is_open = threading.Condition(), os.getpid(), True
        self._futures: dict[str, Future[None]] = {}  # Of the unfinished jobs, by cache key.
        self._urgent: dict[str, bytes] = {}  # The pickled requests that no worker has taken, by cache key.
        self._background: dict[str, bytes] = {}
        self._connections, worker_connections = zip(*(Pipe() for _ in range(worker_count)), strict=True)
        descriptors = [connection.fileno() for connection in worker_connections]
        code = f"import sys; sys.path[:] = {sys.path!r}; import fpn_trt.kernels.launch.compile_worker as worker; "
        self._temporary_directory = tempfile.mkdtemp()  # For ptxas's files, which a killed worker leaves behind.
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"{code}worker.main({descriptors}, {self._temporary_directory!r})"],
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, pass_fds=descriptors,
                process_group=0,
            )  # fmt: skip
        except OSError:
            shutil.rmtree(self._temporary_directory)
            raise
        finally:
            for connection in worker_connections:
                connection.close()
        atexit.register(self.close)
        self._threads = [
            threading.Thread(target=self._feed_worker, args=(connection, index % 2 == 0), daemon=True)
            for index, connection in enumerate(self._connections)
        ]
        for thread in self._threads:
            thread.start()
        threading.Thread(target=self._close_when_idle, name="fpn-trt compiler pool", daemon=True).start()

    @property
    def has_jobs(self) -> bool:
        return bool(self._futures)

    def has_job(self, variant: KernelVariant) -> bool:
        return variant.cache_key in self._futures

    def submit(self, variants: Iterable[KernelVariant], *, is_urgent: bool) -> list[Future[None]]:
        """Queue `variants`, and return their jobs' futures. A job that fails finishes without storing a binary."""
        with self._condition:
            futures = [self._add_job(variant, is_urgent=is_urgent) for variant in variants]
            if not self.is_open:
                self._fail_queued_jobs()
            self._condition.notify_all()
        return futures

    def _add_job(self, variant: KernelVariant, *, is_urgent: bool) -> Future[None]:
        if (key := variant.cache_key) not in self._futures:
            self._background[key] = pickle.dumps((variant, key, str(cache.get_directory().absolute())))
            self._futures[key] = Future()
        if is_urgent and key in self._background:
            self._urgent[key] = self._background.pop(key)
        return self._futures[key]

    def _fail_queued_jobs(self) -> None:
        for queue in self._urgent, self._background:
            while queue:
                self._futures.pop(queue.popitem()[0]).set_result(None)

    def _feed_worker(self, connection: Connection, takes_background_jobs: bool) -> None:
        while job := self._take_job(takes_background_jobs=takes_background_jobs):
            key, request = job
            try:
                connection.send_bytes(request)
                if reply := connection.recv_bytes():
                    self._binaries[key] = reply
            except (EOFError, OSError) as error:
                log.debug("A compiler process has exited: %r", error)
                self._stop_taking_jobs()
            with self._condition:
                self._futures.pop(key).set_result(None)
                self._condition.notify_all()
        connection.close()

    def _take_job(self, *, takes_background_jobs: bool) -> tuple[str, bytes] | None:
        """Wait for a job, and return its cache key and its request. Returns None once the pool is closed."""
        with self._condition:
            while self.is_open:
                if queue := self._urgent or (takes_background_jobs and self._background):
                    return (key := next(iter(queue))), queue.pop(key)
                self._condition.wait()
        return None

    def _stop_taking_jobs(self) -> None:
        with self._condition:
            self.is_open = False
            self._fail_queued_jobs()
            self._condition.notify_all()

    def _close_when_idle(self) -> None:
        with self._condition:
            while self.is_open:
                if not self._condition.wait(IDLE_TIMEOUT_SECONDS) and not self._futures:
                    self._stop_taking_jobs()
        for thread in self._threads:  # Each disconnects its worker, which then exits.
            thread.join()
        self._process.wait()
        self.close()
        atexit.unregister(self.close)

    def close(self) -> None:
        """Kill the workers, and fail the unfinished jobs. The kernels that are finished stay in the cache."""
        if os.getpid() == self._process_id:
            self._stop_taking_jobs()
            if self._process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            shutil.rmtree(self._temporary_directory, ignore_errors=True)

    def detach_after_fork(self) -> None:
        """In a forked child, close the inherited sockets, which would keep the workers alive if the parent died."""
        for connection in self._connections:
            connection.close()
