"""Detectron2 models that pad every image to a square, as ViTDet does."""

import pytest
import torch

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")

from detectron2.modeling import Backbone
from detectron2.structures import ImageList
from torch import nn
from torch.nn.functional import interpolate, pad

import fpn_trt
from fpn_trt.modules.detector import CompiledDetector
from tests.support.detectron2 import (
    assert_same_outputs,
    build_predictor,
    get_detections,
    initialize_weights,
    make_batch,
    make_bgr_arrays,
)

pytestmark = pytest.mark.slow
SQUARE_SIZE, PATCH_SIZE, CHANNELS = 128, 16, 32


class AttentionPyramid(Backbone):
    """A backbone whose position embedding fits only one size."""

    size_divisibility = 32
    padding_constraints = property(lambda _: {"square_size": SQUARE_SIZE})

    def __init__(self):
        super().__init__()
        self._out_feature_strides = {f"p{level}": 2**level for level in range(2, 7)}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, CHANNELS)
        self.patches, self.qkv = nn.Conv2d(3, CHANNELS, PATCH_SIZE, PATCH_SIZE), nn.Linear(CHANNELS, 3 * CHANNELS)
        self.positions = nn.Parameter(torch.randn((SQUARE_SIZE // PATCH_SIZE) ** 2, CHANNELS))

    def forward(self, images):
        patches = self.patches(images)
        tokens = patches.flatten(2).transpose(1, 2) + self.positions
        query, key, value = self.qkv(tokens).chunk(3, dim=2)
        level = (tokens + (query @ key.transpose(1, 2)).softmax(2) @ value).transpose(1, 2).reshape(patches.shape)
        return {
            name: interpolate(level, scale_factor=PATCH_SIZE / stride, mode="bilinear")
            for name, stride in self._out_feature_strides.items()
        }


@pytest.fixture
def predictor(monkeypatch):
    """Return a predictor that pads to a square. Detectron2 0.6 ignores `padding_constraints`, so that is patched in."""

    def pad_to_square(images, *_, **__):
        padded = [pad(image, (0, SQUARE_SIZE - image.shape[2], 0, SQUARE_SIZE - image.shape[1])) for image in images]
        return ImageList(torch.stack(padded), [tuple(image.shape[1:]) for image in images])

    predictor = build_predictor("mask")
    monkeypatch.setattr(ImageList, "from_tensors", pad_to_square)
    predictor.model.backbone = AttentionPyramid()
    initialize_weights(predictor.model)
    return predictor


def test_accelerate_compiles_whole_model_and_assumes_its_square_as_size(predictor):
    detector = fpn_trt.accelerate(predictor.model)
    assert isinstance(detector, CompiledDetector)
    assert detector.preprocessing.get_resized_size(50, 100) == (64, SQUARE_SIZE)
    assert_same_outputs(detector(make_batch()), predictor.model(make_batch()))


def test_bundle_matches_predictor(predictor, tmp_path):
    detector, (image,) = fpn_trt.load(fpn_trt.export(predictor, tmp_path / "a.fpn")), make_bgr_arrays(1)
    (actual,), (expected,) = detector([image], bgr=True), get_detections([predictor(image)])
    assert len(expected["boxes"]) > 2
    for key in "boxes", "scores", "labels":
        torch.testing.assert_close(actual[key].cpu(), expected[key], rtol=1e-3, atol=5e-3)


def test_verify_passes_file_with_heads(predictor, tmp_path):
    path = fpn_trt.export(predictor, tmp_path / "a.onnx", heads=True, precision="fp32")
    assert fpn_trt.verify(path, make_bgr_arrays(1), model=predictor).faults == []


def test_detector_refuses_image_larger_than_square(predictor):
    with pytest.raises(fpn_trt.InputError, match="pads to a square of 128"):
        fpn_trt.accelerate(predictor)([{"image": torch.zeros(3, 40, SQUARE_SIZE + 1)}])
