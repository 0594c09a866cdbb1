"""Exit without finalizing the interpreter, which takes over a second once torch is imported."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def skip_finalization() -> Iterator[None]:
    """If the block raises `SystemExit` with an integer code, end the process without destroying its objects.

    Non-daemon threads still finish, `atexit` handlers run, and the standard streams are flushed. No `__del__` runs, so
    the block must close its files itself.
    """
    try:
        yield
    except SystemExit as error:
        if isinstance(error.code, int):
            atexit.register(_exit_process, error.code)  # Python joins the threads, then calls the newest handler.
        raise


def _exit_process(exit_code: int) -> None:
    atexit.unregister(_exit_process)
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()  # If this fails, Python finalizes as usual, and exits with code 120.
    os._exit(exit_code)
