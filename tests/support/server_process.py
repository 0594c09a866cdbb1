"""`fpn-trt serve` in a subprocess."""

import subprocess
from contextlib import contextmanager

from tests.support.processes import RUN_PROGRAM, start_python


@contextmanager
def start_server(*arguments):
    """Run `fpn-trt serve` with `arguments`. Provide the process, with its log as `stdout`, and its URL once ready."""
    with start_python(RUN_PROGRAM, "serve", *arguments, stderr=subprocess.STDOUT) as process:
        try:
            lines = []
            for line in process.stdout:
                if line.startswith("Ready on "):
                    break
                lines.append(line)
            else:
                raise AssertionError(f"the server exited before it was ready:\n{''.join(lines)}")
            yield process, line.split()[-1]
        finally:
            process.kill()
