"""The processes that compile kernels for `compiler_pool`.

Much of a compilation holds the GIL, so threads are several times slower than processes. The pool starts one process
that runs `main`. It imports the kernels once and forks the workers, which share those imports and their memory.
"""

import importlib
import os
import pickle
import pkgutil
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

from fpn_trt import kernels
from fpn_trt.kernels.launch.variant import hash_compiler


def _import_kernels() -> None:
    """Import every module of kernels, so that each worker need not."""
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        with suppress(Exception):  # Older versions of Triton cannot import the Gluon kernels.
            importlib.import_module(module.name)


def _serve_requests(connection: Connection) -> None:
    """Reply to each request with the kernel's binary, or with no bytes if it fails, until the pool disconnects."""
    with suppress(EOFError, OSError):
        while True:
            request, reply = connection.recv_bytes(), b""
            with suppress(Exception):  # The pool's process compiles the kernel again, and reports the error.
                variant, cache_key, os.environ["FPN_TRT_CACHE"] = pickle.loads(request)
                if variant.cache_key == cache_key:  # It differs if the source or the environment has changed.
                    reply = variant.compile_to_cache()
            connection.send_bytes(reply)


def main(descriptors: list[int], temporary_directory: str) -> None:
    """Fork a worker for each of the sockets' file `descriptors`, wait for them, and delete `temporary_directory`."""
    tempfile.tempdir = os.environ["TMPDIR"] = temporary_directory
    with ThreadPoolExecutor(1) as thread_pool:
        thread_pool.submit(hash_compiler)
        _import_kernels()
    connections: list[Connection] = [*map(Connection, descriptors)]
    while connections:
        with connections.pop() as connection:
            if os.fork() == 0:
                for other_connection in connections:
                    other_connection.close()
                _serve_requests(connection)
                os._exit(0)
    for _ in descriptors:
        os.wait()
    shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(0)  # Finalizing torch takes a second.
