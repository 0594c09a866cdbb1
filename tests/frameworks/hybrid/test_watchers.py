from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fpn_trt.frameworks.hybrid.watchers import AttributeWatcher


def build_head():
    head = nn.Sequential(nn.ReLU())
    head.coder, head.config, head.results = SimpleNamespace(scale=1.0), {"nms": {"type": "nms"}}, [0] * 100
    return head


CHANGES = {
    "class": lambda head: setattr(head[0], "__class__", nn.ReLU6),
    "child": lambda head: head.__setitem__(0, nn.ReLU()),
    "method": lambda head: setattr(head, "forward", torch.tanh),
    "flag": lambda head: setattr(head[0], "inplace", True),
    "helper": lambda head: setattr(head.coder, "scale", 2.0),
    "nested key": lambda head: head.config["nms"].update(type="soft_nms"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_attribute_watcher_detects_change(name):
    watcher = AttributeWatcher((head := build_head()).modules())
    assert not watcher.has_changed(head.modules())
    CHANGES[name](head)
    assert watcher.has_changed(head.modules())


def test_attribute_watcher_ignores_results_that_a_module_stores():
    watcher = AttributeWatcher((head := build_head()).modules())
    head.features = torch.zeros(1)
    head.results.append(1)
    assert not watcher.has_changed(head.modules())


def test_attribute_watcher_detects_new_tensor_unless_it_ignores_results():
    watcher = AttributeWatcher((head := build_head()).modules(), ignore_results=False)
    head.scale = torch.zeros(1)
    assert watcher.has_changed(head.modules())


def test_attribute_watcher_detects_patched_method_of_class(monkeypatch):
    watcher = AttributeWatcher((head := build_head()).modules())
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x)
    assert watcher.has_changed(head.modules())
