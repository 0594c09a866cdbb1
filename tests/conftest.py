import importlib.util
import logging
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Must precede the import of any kernel.

os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (At its default of 15, parallel tests starve Ray workers.)

import fpn_trt
from fpn_trt.executors.tensorrt import bindings
from fpn_trt.models import tiny

pytest.register_assert_rewrite("tests.support")
torch.backends.cudnn.allow_tf32 = False  # References are true FP32.
HAS_GPU = torch.cuda.is_available()


def pytest_configure():
    if not HAS_GPU and importlib.util.find_spec("triton"):
        from tests.support.interpreter import speed_up_interpreter

        speed_up_interpreter()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("tensorrt") and not bindings.is_installed():
        pytest.skip("needs TensorRT")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Use one cache directory for the session and all xdist workers. Set FPN_TRT_TEST_CACHE to keep it between runs."""
    base = tmp_path_factory.getbasetemp()
    default = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["FPN_TRT_CACHE"] = os.environ.get("FPN_TRT_TEST_CACHE", str(default))
    # Whether a worker waits for another one's entry depends on timing, so tests that assert on logs must not see it.
    logging.getLogger("fpn_trt.utils.cache").addFilter(lambda record: "Waiting for another" not in record.getMessage())


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FPN_TRT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_local_host(host, *args, **kwargs):
        if host not in (None, "localhost", "127.0.0.1", "::1", socket.gethostname()):
            raise OSError(f"cannot resolve host={host!r}: tests may connect only to this machine")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_local_host)


@pytest.fixture
def http_server():
    """Serve 404 to every HTTP request on loopback. Yield the server's URL and the list of requested paths."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


@pytest.fixture(scope="session", params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_GPU else "cpu"])
def default_device(request):
    """Return the device of a call that names none. With a GPU, `-m gpu` selects the tests that use this fixture."""
    return torch.device(request.param)


class Target(NamedTuple):
    device: torch.device
    backend: str

    def accelerate(self, model=None, **options):
        return fpn_trt.accelerate(
            (model or tiny.detector()).to(self.device), backend=self.backend, **SMALL_PROFILE | options
        )

    def compile_backbone(self, model=None, **options):
        model = (model or tiny.detector()).to(self.device)
        return fpn_trt.compile_backbone(model, backend=self.backend, **SMALL_PROFILE | options)


SMALL_PROFILE = {"shapes": [(192, 256)], "max_batch": 2}  # Few tuned shapes keep engine builds short.
GPU_BACKENDS = [
    pytest.param("native", marks=pytest.mark.gpu),
    pytest.param("tensorrt", marks=[pytest.mark.gpu, pytest.mark.tensorrt]),
]


@pytest.fixture(scope="session", params=["cpu", *GPU_BACKENDS])
def target(request):
    """Parametrize a test over the CPU and each GPU backend."""
    return (
        Target(torch.device("cpu"), "auto") if request.param == "cpu" else Target(torch.device("cuda:0"), request.param)
    )


@pytest.fixture(scope="session", params=GPU_BACKENDS)
def gpu_target(request):
    return Target(torch.device("cuda:0"), request.param)


@pytest.fixture
def model(device):
    return tiny.detector().to(device)


@pytest.fixture(scope="session")
def bundle(tmp_path_factory, shared_cache):
    return fpn_trt.export(tiny.detector(), tmp_path_factory.mktemp("bundle") / "tiny.fpn", class_names=tiny.CLASSES)


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Return a directory of 40 synthetic images, and the path of their COCO annotations."""
    return tiny.write_scenes(tmp_path_factory.mktemp("dataset"), 40)
