"""Every command and snippet of the manual runs, as do the export script and the notebook."""

import json
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

import fpn_trt
from fpn_trt.models import tiny
from tests.support.manual import DOCS, PAGES, find_code_blocks
from tests.support.processes import ROOT
from tests.support.server_process import start_server

pytestmark = pytest.mark.slow
# The first two run in tests/frameworks, and the others in this directory's files for them.
PAGES_TESTED_ELSEWHERE = {"detectron2.md", "mmdetection.md", "integrations.md", "swap-the-backbone.md"}
EXAMPLE_PAGES = [page for page in PAGES if find_code_blocks(page) and page.name not in PAGES_TESTED_ELSEWHERE]
REQUIRED_PACKAGES = {"video-and-large-images.md": ["av", "rasterio", "cv2", "sahi"]}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")  # Ray sets its own old fields.
@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_page_examples_run_in_order(page, run_python, run_shell):
    for package in REQUIRED_PACKAGES.get(page.name, []):
        pytest.importorskip(package, exc_type=ImportError)
    for language, code in find_code_blocks(page):
        (run_python if language == "python" else run_shell)(code)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_service_answers_documented_request(example_directory):
    pytest.importorskip("fpn_trt.serving.server")
    ((_, lines),) = find_code_blocks(DOCS / "serving.md", ["console"])
    ((_, documented_reply),) = find_code_blocks(DOCS / "serving.md", ["json"])
    expected = json.loads(documented_reply)
    _, command, *requests = lines.splitlines()
    with start_server(*shlex.split(command.replace("8000", "0"))[2:]) as (_, url):
        for request in requests:
            arguments = shlex.split(request.replace("http://127.0.0.1:8000", url))
            actual = json.loads(subprocess.check_output([*arguments, "--silent", "--noproxy", "*"], timeout=120))
            assert actual.keys() == expected.keys()
            assert actual["detections"][0].keys() == expected["detections"][0].keys()


def test_export_script_writes_bundle_that_detects(example_directory, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["export_detector.py", "best.pth", "script.fpn"])
    runpy.run_path(str(ROOT / "export/export_detector.py"), run_name="__main__")
    assert len(fpn_trt.load("script.fpn")([tiny.scene(0)[0]])[0]["boxes"])


def test_notebook_draws_its_figures_on_cpu(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("FPN_TRT_MODEL", raising=False)
    notebook = nbformat.read(ROOT / "notebooks/accuracy_vs_speed.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
