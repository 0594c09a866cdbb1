"""Adapter lookup, and a framework that is added with one registry entry."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch import nn

import fpn_trt
from fpn_trt.frameworks import registry
from fpn_trt.frameworks.interface import Framework, LoadedModel
from fpn_trt.frameworks.torchvision.adapter import TorchvisionFramework
from fpn_trt.models import tiny
from fpn_trt.modules.detector import CompiledDetector
from tests.support.assertions import assert_equal_results
from tests.support.images import make_images


class ExampleDetector(CompiledDetector):
    pass


class ExampleFramework(TorchvisionFramework):
    """Claims the models that have `is_example`, and converts them as torchvision's."""

    name = "Example"

    def is_detector(self, model):
        return hasattr(model, "is_example")

    def is_model_name(self, name):
        return name == "example"

    def load_model(self, name, weights, key, settings):
        model = tiny.detector()
        model.is_example = True
        return LoadedModel(model)

    def get_detector_class(self):
        return ExampleDetector


@pytest.fixture
def example_framework(monkeypatch):
    framework = ExampleFramework()
    monkeypatch.setitem(sys.modules, "fpn_trt.frameworks.example.adapter", SimpleNamespace(FRAMEWORK=framework))
    monkeypatch.setattr(registry, "_LIBRARIES", {"example": "torch"} | registry._LIBRARIES)
    return framework


@pytest.mark.parametrize("build_model", [tiny.detector, lambda: nn.Conv2d(3, 8, 1)], ids=["detector", "bare backbone"])
def test_get_framework_returns_torchvision_adapter(build_model):
    assert registry.get_framework(build_model()).name == "torchvision"


def test_get_framework_skips_adapter_whose_library_is_not_imported(monkeypatch):
    monkeypatch.setattr(registry, "_LIBRARIES", {"missing": "missing_library"} | registry._LIBRARIES)
    assert registry.get_framework(tiny.detector()).name == "torchvision"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("fasterrcnn_resnet50_fpn", "torchvision"), ("config.yaml", "Detectron2"), (Path("run/config.py"), "Detectron2")],
)
def test_get_framework_for_name_returns_adapter_that_loads_it(name, expected):
    assert registry.get_framework_for_name(name).name == expected


@pytest.mark.parametrize("name", ["package.module:function", "resnet50", None])
def test_get_framework_for_name_returns_none_for_other_names(name):
    assert registry.get_framework_for_name(name) is None


def test_incomplete_adapter_cannot_be_instantiated():
    with pytest.raises(TypeError, match="convert_detector"):
        type("Incomplete", (Framework,), {})()


def test_registered_framework_loads_and_accelerates_its_models(example_framework):
    detector, images = fpn_trt.accelerate(fpn_trt.load_model("example")), make_images(1)
    assert type(detector) is ExampleDetector
    assert_equal_results(detector(images), fpn_trt.accelerate(tiny.detector())(images))


@pytest.mark.parametrize(
    ("text", "framework_name"),
    [
        ("_base_ = 'base.py'\n", "MMDetection"),
        ("lr = 0.1\nmodel = dict(type='GFL')\n", "MMDetection"),
        ("from .common import model\nmodel.head.num_classes = 3\n", "Detectron2"),
    ],
)
def test_python_config_is_recognized_by_its_text(text, framework_name, tmp_path):
    (tmp_path / "config.py").write_text(text)
    assert registry.get_framework_for_name(tmp_path / "config.py").name == framework_name
