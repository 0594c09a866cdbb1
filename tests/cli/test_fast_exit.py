import subprocess
from pathlib import Path

import pytest

import fpn_trt
from tests.support.processes import RUN_PROGRAM, start_python, wait_for_process

PROGRAM = """
import atexit, threading
from fpn_trt.cli.fast_exit import skip_finalization

class Finalized:
    def __del__(self):
        print("finalized")

def print_after_main_thread():
    threading.main_thread().join()
    print("thread")

instance = Finalized()
atexit.register(print, "earlier handler")
with skip_finalization():
    atexit.register(print, "later handler")
    print("block")
    exec(sys.argv[1])
"""
START_THREAD = "threading.Thread(target=print_after_main_thread).start()"


@pytest.mark.parametrize("exit_code", [0, 1, 2, 130])
def test_exit_keeps_code_output_threads_and_handlers_but_skips_finalization(exit_code):
    process = start_python(PROGRAM, f"{START_THREAD}; sys.exit({exit_code})")
    assert process.communicate(timeout=60)[0].splitlines() == ["block", "thread", "later handler", "earlier handler"]
    assert process.returncode == exit_code


@pytest.mark.parametrize("statement", ["raise ValueError('the cause')", "sys.exit('the cause')"])
def test_exception_or_exit_message_is_printed_and_finalizes(statement):
    process = start_python(PROGRAM, statement, stderr=subprocess.PIPE)
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout.splitlines()[-1]) == (1, "finalized")
    assert "the cause" in stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that rejects writes")
def test_failed_flush_gives_nonzero_exit_code():
    process = start_python(PROGRAM, "sys.stdout = open('/dev/full', 'w'); sys.exit(0)", stderr=subprocess.PIPE)
    assert "No space left on device" in process.communicate(timeout=60)[1]
    assert process.returncode == 120


@pytest.mark.parametrize("code", [RUN_PROGRAM, "import runpy; runpy.run_module('fpn_trt', run_name='__main__')"])
def test_entry_point_skips_finalization(code):
    prelude = "instance = type('Finalized', (), {'__del__': lambda _: print('finalized')})()\n"
    assert wait_for_process(start_python(prelude + code, "--version"), 60) == f"fpn-trt {fpn_trt.__version__}\n"
