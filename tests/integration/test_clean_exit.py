"""A command prints no library's warning or leak report, which pytest's filters cannot see in a subprocess."""

import subprocess

import pytest

from tests.support.processes import start_python


@pytest.mark.slow
def test_demo_prints_no_warning_or_leak_report(tmp_path, empty_cache):
    """It calls `main`, so that the interpreter finalizes as it does in a user's program."""
    process = start_python(
        "from fpn_trt.cli import main; main()", "demo", "--output", tmp_path / "demo.png", stderr=subprocess.STDOUT
    )
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    assert "Warning" not in output
    assert "leaked" not in output
