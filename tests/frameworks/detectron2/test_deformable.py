"""Detectron2's plain and modulated deformable convolutions."""

import pytest
import torch

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")

from detectron2.layers import DeformConv, ModulatedDeformConv
from detectron2.modeling import build_model
from torch import nn

import fpn_trt
from fpn_trt.executors.native.steps import DeformableConvolution
from fpn_trt.frameworks.registry import substitute_layers
from fpn_trt.frontend.snapshot import snapshot_module
from tests.support.assertions import assert_same_levels
from tests.support.detectron2 import assert_same_outputs, initialize_weights, make_batch, make_config, truncate_stages
from tests.support.images import make_images, make_noise
from tests.support.models import lower_backbone
from tests.support.native import run_native

pytestmark = pytest.mark.slow


def build_deformable_model(*, is_modulated):
    """Return a model that is deformable in three stages, with nonzero offsets."""
    torch.manual_seed(0)
    overrides = {"MODEL.RESNETS.DEFORM_MODULATED": is_modulated, "MODEL.MASK_ON": False}
    model = truncate_stages(build_model(make_config("Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5.yaml", overrides)))
    for path, layer in model.named_modules():
        if path.endswith("conv2_offset"):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.normal_(layer.bias)
    return model.eval()


def test_deformable_model_is_accelerated_and_exported(tmp_path):
    model, batch = initialize_weights(build_deformable_model(is_modulated=False)), make_batch()
    assert_same_outputs(fpn_trt.accelerate(model, precision="fp32")(batch), model(batch))
    detector = fpn_trt.load(fpn_trt.export(model, tmp_path / "a.fpn"), device="cpu")
    assert fpn_trt.verify(detector, make_images(2), model=model).passed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter also computes masked elements.
def test_modulated_block_runs_on_kernels_and_leaves_source_model_unchanged():
    block = build_deformable_model(is_modulated=True).backbone.bottom_up.res3[0]
    backbone, images = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), block).eval(), make_noise(1, 3, 21, 30)
    steps, actual = run_native(lower_backbone(backbone, use_fp16=True, native_io=True), images)
    assert sum(isinstance(step, DeformableConvolution) for step in steps) == 1
    assert type(block.conv2) is ModulatedDeformConv
    assert_same_levels(actual, [substitute_layers(snapshot_module(backbone))(images)], 1e-2)


def test_modulated_layer_scales_samples_of_plain_layer():
    """Detectron2 has no CPU kernel for the modulated layer, so the plain one is the reference."""
    plain, modulated = DeformConv(4, 6, 3, 2, 1), ModulatedDeformConv(4, 6, 3, 2, 1)
    modulated.weight, modulated.bias = plain.weight, nn.Parameter(make_noise(6))
    x, offsets = make_noise(1, 4, 7, 9), make_noise(1, 18, 4, 5)
    actual = substitute_layers(modulated)(x, offsets, torch.full((1, 9, 4, 5), 0.25))
    torch.testing.assert_close(actual, 0.25 * plain(x, offsets) + modulated.bias[:, None, None])
