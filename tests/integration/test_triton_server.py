"""recipes/triton/model.py in the real Triton Inference Server, set up and called as docs/integrations.md says."""

import importlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fpn_trt
from fpn_trt.data import coco, photos
from fpn_trt.models import tiny
from tests.support.images import make_arrays
from tests.support.manual import DOCS, find_code_blocks
from tests.support.processes import ROOT

PACKAGE_DIRECTORY = os.environ.get("FPN_TRT_TRITON_SERVER", "")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PACKAGE_DIRECTORY, reason="needs FPN_TRT_TRITON_SERVER; see .ci/triton"),
]
PAGE, MODEL_NAME, TIMEOUT_SECONDS = DOCS / "integrations.md", "detector", 300
REQUEST_COUNT = 96  # More than an instance accepts at once, so that Triton queues and batches them.


def encode_image(pil_image, image_format):
    pil_image.save(file := io.BytesIO(), image_format)
    return file.getvalue()


BODIES = [
    encode_image(Image.fromarray(make_arrays(1, size, seed)[0]), image_format)
    for seed, size in enumerate([(192, 256), (256, 192), (300, 500), (150, 150)])
    for image_format in ("JPEG", "PNG")
]


@cache
def install_server():
    """Select the backend stub for this interpreter. Return the server's directory and its environment variables."""
    directory = Path(PACKAGE_DIRECTORY, "pytriton/tritonserver")
    stub = directory / f"python_backend_stubs/3.{sys.version_info.minor}/triton_python_backend_stub"
    for executable in shutil.copy(stub, directory / "backends/python"), directory / "bin/tritonserver":
        Path(executable).chmod(0o755)
    return directory, os.environ | {
        "LD_LIBRARY_PATH": f"{PACKAGE_DIRECTORY}/nvidia_pytriton.libs:{sys.base_prefix}/lib",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # The stub takes the packages of `python3`.
        "CUDA_VISIBLE_DEVICES": "",
    }


def create_client(address):
    options = {"concurrency": REQUEST_COUNT, "network_timeout": TIMEOUT_SECONDS}
    return importlib.import_module("tritonclient.http").InferenceServerClient(address, **options)


def wait_until_ready(process, address):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with closing(create_client(address)) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if client.is_model_ready(MODEL_NAME):
                    return
            time.sleep(0.2)
    pytest.fail("the server did not become ready")


@contextmanager
def start_server(directory, bundle, extra_code="", extra_config=""):
    """Run the documented commands in `directory`, and provide the server's process and its loopback address."""
    server_directory, environment = install_server()
    sys.path.append(f"{PACKAGE_DIRECTORY}/client")
    shutil.copy(bundle, directory / "best.fpn")
    for name in "recipes", "fpn_trt":  # The stub ignores PYTHONPATH, and imports from its working directory.
        (directory / name).symlink_to(ROOT / name)
    ((_, code),) = find_code_blocks(PAGE, ["console"])
    *setup_commands, server_command = code.splitlines()
    subprocess.run("\n".join(["set -e", *setup_commands]), shell=True, cwd=directory, check=True)
    for name, text in {"1/model.py": extra_code, "config.pbtxt": extra_config}.items():
        with (directory / "models" / MODEL_NAME / name).open("a") as file:
            file.write(text)
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    command = [
        *f"{server_directory}/bin/{server_command}".split(),
        f"--backend-directory={server_directory}/backends",
        "--http-address=127.0.0.1",  # By default, each of its endpoints listens on every interface.
        f"--http-port={port}",
        *(f"--allow-{name}=false" for name in ("grpc", "metrics", "gpu-metrics", "sagemaker", "vertex-ai")),
    ]
    with subprocess.Popen(command, cwd=directory, env=environment) as process:
        try:
            wait_until_ready(process, f"127.0.0.1:{port}")
            yield process, f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def address(tmp_path_factory, bundle):
    """Provide the address of a server, which must then exit cleanly. Its config has further parameters."""
    parameters = {"FORCE_CPU_ONLY_INPUT_TENSORS": "yes", "max_batch": "4", "shapes": "[[192, 256]]"}
    config = "".join(
        f'parameters {{ key: "{key}", value: {{ string_value: "{value}" }} }}\n' for key, value in parameters.items()
    )
    with start_server(tmp_path_factory.mktemp("triton"), bundle, extra_config=config) as (process, address):
        yield address
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0


@pytest.fixture
def client(address):
    with closing(create_client(address)) as client:
        yield client


@pytest.fixture(scope="module")
def expected_replies(bundle):
    detector, replies = fpn_trt.load(bundle, device="cpu"), []
    for image in map(photos.read, BODIES):
        rows = [row | {"class_name": tiny.CLASSES[row["category_id"]]} for row in coco.rows(detector([image])[0])]
        assert rows
        replies.append({"width": image.shape[2], "height": image.shape[1], "detections": rows})
    return replies


def start_request(client, body, row_count=1):
    data = np.frombuffer(body * row_count, np.uint8).reshape(row_count, len(body))
    image = importlib.import_module("tritonclient.http").InferInput("image", data.shape, "UINT8")
    return client.async_infer(MODEL_NAME, [image.set_data_from_numpy(data)])


def read_reply(request):
    return json.loads(request.get_result().as_numpy("reply").tobytes())


def test_batched_replies_equal_direct_calls(client, expected_replies, monkeypatch):
    monkeypatch.setattr("gevent.sleep", lambda _: None)  # At the client's 10 ms a request, the server would keep up.
    repeat_count = REQUEST_COUNT // len(BODIES)
    requests = [start_request(client, body) for body in BODIES * repeat_count]
    assert list(map(read_reply, requests)) == expected_replies * repeat_count
    (statistics,) = client.get_inference_statistics(MODEL_NAME)["model_stats"]
    assert max(batch["batch_size"] for batch in statistics["batch_stats"]) > 1


@pytest.mark.parametrize(
    ("body", "row_count", "message"),
    [
        (b"not an image", 1, "not in a format that can be read"),
        (b"", 1, "is empty"),
        (BODIES[0][:2000], 1, "cannot be decoded"),
        (encode_image(Image.new("1", (5000, 4000)), "PNG"), 1, "more than 16,000,000 pixels"),
        (BODIES[0], 2, "Send each file in its own request"),
    ],
    ids=["text", "empty", "truncated", "large", "two-rows"],
)
def test_invalid_request_fails_alone(client, expected_replies, body, row_count, message):
    invalid_request, valid_request = start_request(client, body, row_count), start_request(client, BODIES[0])
    with pytest.raises(importlib.import_module("tritonclient.utils").InferenceServerException, match=message) as info:
        read_reply(invalid_request)
    assert info.value.status() == "400"
    assert read_reply(valid_request) == expected_replies[0]


def test_documented_client_gets_detections(address, expected_replies, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photo.jpg").write_bytes(BODIES[0])
    (code,) = (code for _, code in find_code_blocks(PAGE) if "tritonclient" in code)
    exec(code.replace("127.0.0.1:8000", address), namespace := {})
    assert namespace["reply"] == expected_replies[0]


def test_idle_server_exits_when_device_is_lost(tmp_path, bundle, capfd):
    code = """
def check_device(_):
    if Path("lost").exists():
        raise RuntimeError("the GPU is lost")

Worker.check_device = check_device
"""
    with start_server(tmp_path, bundle, extra_code=code) as (process, _):
        (tmp_path / "lost").touch()
        process.wait(TIMEOUT_SECONDS)
    assert "the GPU is lost" in "".join(capfd.readouterr())
