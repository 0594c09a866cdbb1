"""The installed package, and what its entry points import."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, start_python, wait_for_process

pytestmark = pytest.mark.slow
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture(scope="module", params=["wheel", "git"])
def site_directory(request, tmp_path_factory):
    """A directory outside the checkout, in which the package is installed from a wheel or from git."""
    pytest.importorskip("hatchling")
    directory = tmp_path_factory.mktemp("install")
    if request.param == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE_OPTIONS, "--wheel-dir", directory, ROOT], check=True)
        source = next(directory.glob("*.whl"))
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    subprocess.run([*PIP, "install", *OFFLINE_OPTIONS, "--target", directory / "site", source], check=True)
    return directory / "site"


def run_installed(site_directory, working_directory, *command):
    search_path = filter(None, [str(site_directory), os.environ.get("PYTHONPATH")])  # It may hold dependencies.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    return subprocess.check_output(command, cwd=working_directory, env=environment, text=True)


def test_install_includes_type_marker(site_directory):
    assert (site_directory / "fpn_trt/py.typed").exists()


def test_install_includes_presets(site_directory, tmp_path):
    code = "from fpn_trt.models.config import *; print(PRESETS_DIRECTORY, list_presets())"
    output = run_installed(site_directory, tmp_path, sys.executable, "-c", code)
    assert str(site_directory) in output
    assert "fine_tuned" in output


def test_install_runs_demo_outside_checkout(site_directory, tmp_path):
    assert "Passed" in run_installed(site_directory, tmp_path, site_directory / "bin/fpn-trt", "demo")
    assert (tmp_path / "demo.png").exists()


def test_import_disables_telemetry_before_onnx_runtime_loads():
    code = "import os, fpn_trt.cli\n"
    code += "print({'torch', 'onnxruntime'} & set(sys.modules), os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert wait_for_process(start_python(code, env=environment)) == "set() 1\n"


def test_help_and_inspect_import_no_slow_library(bundle):
    code = """
from contextlib import suppress
from fpn_trt.cli import app, main
names = [command.name or command.callback.__name__ for command in app.registered_commands]
helps = [['--help'], *([name, '--help'] for name in names)]
for arguments in [*helps, *(['inspect', path] for path in sys.argv[1:])]:
    with suppress(SystemExit):
        main(arguments)
print({'torch', 'numpy', 'onnx', 'onnxruntime'} & set(sys.modules))
"""
    output = wait_for_process(start_python(code, bundle, ROOT / "tests/fixtures/format_1/int8.fpn"))
    assert output.count("made_by") == 2
    assert output.endswith("set()\n")


def test_load_imports_no_framework(bundle):
    code = "import fpn_trt\nfpn_trt.load(sys.argv[1], device='cpu')\n"
    code += "print({'torchvision', 'detectron2'} & set(sys.modules))"
    assert wait_for_process(start_python(code, bundle)) == "set()\n"
