"""The `serve` command: its options, its socket and its signals."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.support.processes import RUN_PROGRAM, run_cli, start_python, wait_for_process
from tests.support.server_process import start_server
from tests.support.serving import BODIES, TIMEOUT_SECONDS, is_alive, psutil


@pytest.mark.slow
def test_serve_finishes_accepted_request_on_loopback_after_sigterm(bundle):
    with start_server(bundle, "--port", 0, "--device", "cpu", "--max-detections", 2) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)
        connection.request("POST", "/detect", headers={"Content-Length": len(BODIES[0]), "Expect": "100-continue"})
        assert connection.sock.recv(1, socket.MSG_PEEK)  # The interim reply, so the request has been accepted.
        for child in psutil.Process(process.pid).children(recursive=True):  # systemd signals every process.
            child.terminate()
        process.send_signal(signal.SIGTERM)
        assert process.stdout.readline() == "Shutting down.\n"
        connection.send(BODIES[0])
        assert len(json.load(connection.getresponse())["detections"]) == 2
        connection.close()
        assert process.wait(TIMEOUT_SECONDS) == 0
        assert process.stdout.read() == ""


@pytest.mark.slow
def test_serve_leaves_no_process_when_killed_with_blocked_decoder(bundle):
    with start_server(bundle, "--port", 0, "--device", "cpu", "--decode-processes", 3) as (process, _):
        children = psutil.Process(process.pid).children(recursive=True)
        decoders = [child for child in children if child.parents()[2:3] == [psutil.Process(process.pid)]]
        assert len(decoders) == 3
        decoders[0].suspend()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while any(map(is_alive, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert list(filter(is_alive, children)) == []


@pytest.mark.slow
def test_serve_exits_after_timeout_when_detector_is_blocked(bundle):
    code = """
import os, signal, threading
from fpn_trt.cli import main
from fpn_trt.serving import server, worker

def block_forever(_):
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait()

server.EXIT_TIMEOUT_SECONDS, worker.Worker.run = 0.5, block_forever
main()
"""
    arguments = "serve", bundle, "--port", 0, "--device", "cpu", "--shutdown-timeout", 0.5
    with start_python(code, *arguments, stderr=subprocess.STDOUT) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == 1
    assert "block_forever" in output


def test_serve_reports_port_in_use(bundle, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        port = server_socket.getsockname()[1]
        exit_code, _, stderr = run_cli(capsys, "serve", bundle, "--device", "cpu", "--port", port)
    assert exit_code == 2
    assert f"--port {port}" in stderr


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--upload-timeout", "0", "--upload-timeout is 0"),
        ("--shutdown-timeout", "nan", "--shutdown-timeout is nan"),
        ("--host", "", "--host is empty"),
        ("--precision", "fp8", "fp8"),
    ],
)
def test_serve_rejects_invalid_option(bundle, capsys, option, value, message):
    exit_code, _, stderr = run_cli(capsys, "serve", bundle, option, value)
    assert exit_code == 2
    assert message in stderr


def test_serve_names_missing_extra(bundle, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "fpn_trt.serving.server", None)
    exit_code, _, stderr = run_cli(capsys, "serve", bundle)
    assert exit_code == 2
    assert "pip install aiohttp prometheus-client" in stderr


@pytest.mark.slow
def test_serve_exits_cleanly_when_its_process_group_is_signaled_during_startup(bundle):
    options = {"stderr": subprocess.STDOUT, "start_new_session": True}
    with start_python(RUN_PROGRAM, "serve", bundle, "--port", 0, "--device", "cpu", **options) as process:
        next(line for line in process.stdout if line.startswith("Listening on "))
        while len(psutil.Process(process.pid).children()) < 2:  # The resource tracker and the fork server.
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGTERM)
        assert "error" not in wait_for_process(process, TIMEOUT_SECONDS)
