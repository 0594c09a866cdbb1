"""`verify` and `benchmark` on a Detectron2 model whose backbone is compiled."""

import copy

import pytest
import torch

import fpn_trt
from fpn_trt.frameworks.import_model import find_model
from fpn_trt.measure.reference import build_reference
from fpn_trt.measure.swapped import BackboneProbe, SwappedModel
from tests.support.images import make_images

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")

from detectron2.engine import DefaultPredictor

from tests.support.detectron2 import MASK_CONFIG, build_predictor, make_config

pytestmark = pytest.mark.slow
IMAGES = make_images(2, size=(100, 150))


@pytest.fixture(scope="module")
def predictor():
    return build_predictor("mask")


@pytest.fixture(scope="module")
def swapped(predictor):
    duplicate = copy.deepcopy(predictor)
    duplicate.model.backbone = fpn_trt.compile_backbone(duplicate.model)
    return duplicate


@pytest.fixture(scope="module", params=["predictor", "backbone", "file"])
def swap(request, predictor, swapped, tmp_path_factory):
    if request.param == "file":
        return fpn_trt.export(predictor, tmp_path_factory.mktemp("backbone") / "backbone.onnx", precision="fp32")
    return swapped if request.param == "predictor" else swapped.model.backbone


def test_verify_passes_swap_with_source_weights(swap, predictor):
    report = fpn_trt.verify(swap, IMAGES, model=predictor)
    assert report.faults == []
    assert list(report.level_errors) == ["p2", "p3", "p4", "p5", "p6"]
    assert report.mask_iou > 0.99


def test_verify_fails_swap_with_other_weights(swap, predictor):
    other = copy.deepcopy(predictor)
    other.model.backbone.fpn_output2.weight.data *= 2
    assert "level 'p2'" in fpn_trt.verify(swap, IMAGES, model=other).faults[0]


def test_verify_passes_swapped_model_without_its_predictor(swapped, predictor):
    assert fpn_trt.verify(swapped.model, make_images(1, size=(40, 200)), model=predictor.model).passed


def test_benchmark_times_swap_and_reference(swap, predictor):
    report = fpn_trt.benchmark(swap, IMAGES, model=predictor, seconds=0.01)
    assert list(report.speeds) == ["fpn-trt", "PyTorch FP32"]


@pytest.mark.parametrize("is_swapped", [False, True])
def test_backbone_probe_gives_uint8_image_the_pixels_of_the_predictor(is_swapped):
    """With four channels, Detectron2 resizes uint8 with Pillow and floats with torch."""
    config = make_config(MASK_CONFIG, {"MODEL.PIXEL_MEAN": [110.0] * 4, "MODEL.PIXEL_STD": [57.0] * 4})
    predictor, image = DefaultPredictor(config), torch.randint(30, 256, (4, 100, 150), dtype=torch.uint8)
    model = find_model(predictor)
    resized = predictor.aug.get_transform(array := image.permute(1, 2, 0).numpy()).apply_image(array)
    expected = model.preprocess_image([{"image": torch.tensor(resized).permute(2, 0, 1)}]).tensor
    if is_swapped:
        model.backbone = fpn_trt.compile_backbone(model)
    detector = SwappedModel(model, model.backbone) if is_swapped else build_reference(model, torch.device("cpu"))
    torch.testing.assert_close(BackboneProbe(detector).detect(image)[0], expected)
