"""Loading models where Detectron2 is installed, but cannot be imported."""

import sys

import pytest
import torch

import fpn_trt
from fpn_trt.frameworks import registry
from fpn_trt.models import tiny
from tests.support.images import make_images

# The imports of the real packages that lead to the failure.
SOURCES = {
    "fvcore/__init__.py": "import torch\ntorch.jit.script\n",
    "detectron2/__init__.py": "",
    "detectron2/config.py": "import fvcore\n",
    "mmdet/__init__.py": "try:\n    import detectron2.config\nexcept ImportError:\n    pass\n",
    "mmcv/__init__.py": "",
    "mmcv/_ext.py": "",
    "mmengine/__init__.py": "",
    "model_factory/__init__.py": "import detectron2.config\n",
}
PACKAGES = {path.partition("/")[0] for path in SOURCES}


@pytest.fixture(autouse=True)
def broken_packages(tmp_path, monkeypatch):
    for path, source in SOURCES.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delattr(torch.jit, "script", raising=False)

    def pop_modules():
        loaders = {f"fpn_trt.frameworks.{name}.loader" for name in ("detectron2", "mmdetection")}
        names = [name for name in sys.modules if name.partition(".")[0] in PACKAGES or name in loaders]
        return {name: sys.modules.pop(name) for name in names}

    original_modules = pop_modules()
    yield
    pop_modules()
    sys.modules.update(original_modules)


@pytest.mark.parametrize("name", ["config.yaml", "epoch_12.pth", "model_factory:build"])
def test_load_model_names_package_that_needs_torchscript(name):
    with pytest.raises(fpn_trt.InputError, match=r"detectron2 -> fvcore fails.*fvcore needs TorchScript.*older torch"):
        fpn_trt.load_model(name)


def test_load_model_advises_uninstalling_detectron2_for_mmdetection():
    with pytest.raises(fpn_trt.InputError, match="uninstall Detectron2"):
        fpn_trt.load_model("epoch_12.pth")


def test_load_model_names_package_with_missing_dependency(tmp_path):
    (tmp_path / "fvcore/__init__.py").write_text("import missing_dependency\n")
    with pytest.raises(fpn_trt.InputError, match=r"missing_dependency.*Repair the installation of fvcore"):
        fpn_trt.load_model("config.yaml")


def test_torchvision_model_runs_after_detectron2_failed_to_import():
    with pytest.raises(fpn_trt.InputError):
        fpn_trt.load_model("config.yaml")
    assert "detectron2" in sys.modules
    assert registry.get_framework(model := tiny.detector()).name == "torchvision"
    assert list(fpn_trt.accelerate(model)(make_images(1))[0]) == ["boxes", "labels", "scores"]
