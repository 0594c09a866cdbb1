"""Backbones that have no stride, or that cannot be traced with dynamic shapes."""

import pytest
import torch
from torch import nn
from torchvision.models.swin_transformer import SwinTransformer
from torchvision.ops import Permute

import fpn_trt
from tests.support.assertions import assert_matches_reference
from tests.support.custom_detectors import build_single_level_detector
from tests.support.images import make_images
from tests.support.untrained import calibrate_heads


@pytest.fixture
def strideless_model():
    """Return a detector whose only feature map is 1x1 at every image size."""
    return build_single_level_detector(
        lambda: nn.Conv2d(3, 8, 8, 8), lambda: nn.AdaptiveAvgPool2d(1), min_size=512, max_size=700, box_score_thresh=0.0
    )


def test_accelerate_matches_model_with_strideless_level(strideless_model):
    expected = strideless_model(make_images(1))
    assert len(expected[0]["boxes"]) > 0
    torch.testing.assert_close(fpn_trt.accelerate(strideless_model)(make_images(1)), expected)


def test_export_rejects_strideless_level(strideless_model, tmp_path):
    with pytest.raises(fpn_trt.ModelError, match="does not follow the image's"):
        fpn_trt.export(strideless_model, tmp_path / "a.fpn")


class UnexportableActivation(nn.Module):
    def forward(self, x):
        return torch.special.i1e(x)


@pytest.mark.slow
def test_accelerate_runs_unexportable_backbone_in_pytorch(device, caplog):
    model = build_single_level_detector(lambda: nn.Conv2d(3, 8, 8, 8), UnexportableActivation)
    model = calibrate_heads(model, make_images(1)[0], 20).to(device)
    assert_matches_reference(fpn_trt.accelerate(model), model, make_images(1, device), share=0.8)
    assert "backbone cannot be compiled" in caplog.text


@pytest.mark.slow
def test_accelerate_traces_size_dependent_backbone_for_tuned_shapes(device, caplog):
    swin = SwinTransformer([8, 8], 8, [2], [2], [7, 7]).features
    model = build_single_level_detector(lambda: swin, lambda: Permute([0, 3, 1, 2]))
    model = calibrate_heads(model, make_images(1)[0], 20).to(device)
    size = tuple(model.transform(make_images(1, device))[0].tensors.shape[2:])
    detector = fpn_trt.accelerate(model, shapes=[size], max_batch=2)
    assert list(detector.get_runtime().traced) == [size]
    assert f"compiled for {size[0]}x{size[1]}" in caplog.text
    for images in make_images(1, device), make_images(2, device), make_images(1, device, (40, 256)):
        assert_matches_reference(detector, model, images, share=0.8)
        batch = model.transform(images)[0].tensors
        torch.testing.assert_close(detector.backbone(batch), model.backbone(batch), atol=0.05, rtol=0.05)
    assert "keep running as your PyTorch modules" not in caplog.text
    images, reference = make_images(1) + make_images(1, size=(40, 256)), model if device.type == "cpu" else None
    assert fpn_trt.verify(detector, images, model=reference, min_agreement=0.8).passed


@pytest.mark.slow
def test_compile_backbone_falls_back_to_pytorch_on_export_timeout(monkeypatch, empty_cache, caplog):
    monkeypatch.setattr("fpn_trt.graph.tracing.trace.EXPORT_TIMEOUT_SECONDS", -1)
    backbone, images = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GELU()), torch.rand(1, 3, 32, 32)
    assert torch.equal(fpn_trt.compile_backbone(backbone)(images), backbone(images))
    assert "working out its sizes took" in caplog.text
