"""Views of a module with replaced methods."""

import torch
from torch import nn

from fpn_trt.frameworks.hybrid.overrides import override_methods


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Identity())

    def forward(self, values):
        self.output = self.inner(values)
        return self.output


def create_view(module):
    return override_methods(module, {"inner.forward": lambda owner, values: values + len(owner)})


def test_view_calls_replacement_with_its_owner():
    assert create_view(Recorder())(torch.zeros(1)).item() == 1


def test_view_leaves_methods_of_module_unchanged():
    create_view(module := Recorder())
    assert module(torch.zeros(1)).item() == 0


def test_attribute_assigned_in_view_reaches_module():
    create_view(module := Recorder())(torch.zeros(1))
    assert module.output.item() == 1
