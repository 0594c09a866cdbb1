"""Commands and subprocesses."""

import subprocess
import sys
from pathlib import Path

import pytest

from fpn_trt.cli import main

ROOT = Path(__file__).parents[2]
RUN_PROGRAM = "from fpn_trt.cli import run_program; run_program()"  # What the `fpn-trt` executable runs.


def run_cli(capsys, *arguments):
    """Run `fpn-trt` with `arguments` in this process. Return its exit code, stdout and stderr."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code, *capsys.readouterr()


def start_python(code, *arguments, **options):
    """Start `code` in a new interpreter that can import `fpn_trt` and `tests.support`."""
    prelude = f"import sys; sys.path[:0] = {[str(ROOT)]}\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def wait_for_process(process, timeout=600):
    """Return the stdout of `process`, which must exit with code 0 within `timeout` seconds."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
