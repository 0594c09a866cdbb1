"""`HeadOps.pool`, against torchvision's RoIAlign."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import MultiScaleRoIAlign, roi_align

from fpn_trt.executors.interface import InputFormat
from fpn_trt.frameworks.torchvision import convert as torchvision_convert
from fpn_trt.heads.ops.interface import FeatureLevel
from fpn_trt.runtime.heads import create_head_ops
from fpn_trt.schema.spec import FeatureSpec, PoolingSpec
from tests.support.devices import KERNEL_DEVICE, make_workspace
from tests.support.images import make_noise
from tests.support.operations import (
    deterministic_examples,
    make_random_boxes,
    make_rois,
    move_to_device,
    seeds,
    slow_with_triton,
)


@pytest.mark.slow
@slow_with_triton
@deterministic_examples
@given(
    seeds,
    st.sampled_from([((7, 7), 2), ((3, 5), 0), ((14, 14), 1)]),
    st.sampled_from([(4, 8, 16, 32), (32, 32), (4, 16)]),
)
def test_pool_matches_multi_scale_roi_align(ops, seed, size_and_ratio, strides):
    output_size, sampling_ratio = size_and_ratio
    maps = {str(i): make_noise(2, 24, 320 // s, 448 // s, seed=seed + i).half() for i, s in enumerate(strides)}
    reference = MultiScaleRoIAlign(list(maps), output_size, sampling_ratio, canonical_scale=100)
    features = FeatureSpec(
        levels=[{"name": str(i), "channels": 24, "stride": stride} for i, stride in enumerate(strides)]
    )
    torchvision_convert.set_pooling_scales(reference, features)
    boxes = make_random_boxes(10, seed, 400).split(6)
    expected = reference({name: level.float() for name, level in maps.items()}, list(boxes), [(320, 448)] * 2)
    assert expected.any()

    levels = list(map(FeatureLevel, move_to_device(maps.values()), strides))
    pooling = PoolingSpec(levels=list(maps), size=output_size, samples=sampling_ratio, canonical_size=100)
    actual = ops.roi_align(levels, pooling, make_rois(*boxes), InputFormat(24)).cpu().unflatten(0, (2, -1))
    torch.testing.assert_close(torch.cat([actual[0, :6], actual[1, :4]]), expected, atol=3e-3, rtol=1e-3)
    assert not actual[1, 4:].any()


@slow_with_triton
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_aligned_pool_requantizes_int8_features(ops, sampling_ratio):
    features, boxes = (40 * make_noise(1, 16, 25, 30)).clamp(-128, 127).to(torch.int8), make_random_boxes(9, 3)
    expected = roi_align(0.1 * features.float(), [boxes], 4, 1 / 4, sampling_ratio, aligned=True) / 0.07
    pooling = PoolingSpec(levels=["0"], size=(4, 4), samples=sampling_ratio, aligned=True)
    input_format = InputFormat(16, torch.int8, scale=0.07)
    actual = ops.roi_align([FeatureLevel(features.to(KERNEL_DEVICE), 4, 0.1)], pooling, make_rois(boxes), input_format)
    torch.testing.assert_close(actual[:9].cpu().float(), expected.clamp(-128, 127), atol=0.7, rtol=0)


@slow_with_triton
def test_pool_rounds_int8_features_as_fp32_does(ops):
    features, boxes = (90 * make_noise(1, 16, 25, 30)).clamp(-128, 127).to(torch.int8), make_random_boxes(9, 3)
    pooling, levels = PoolingSpec(levels=["0"], size=(3, 3), samples=2), [FeatureLevel(features.to(KERNEL_DEVICE), 4)]
    actual = ops.roi_align(levels, pooling, make_rois(boxes), InputFormat(16, torch.int8))
    expected = roi_align(features.float(), [boxes], 3, 1 / 4, 2)
    torch.testing.assert_close(actual[:9].cpu().float(), expected, atol=0.52, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
def test_pool_kernel_gives_equal_bits_for_single_rows_and_whole_rois(dtype, monkeypatch):
    kernels = pytest.importorskip("fpn_trt.kernels.detection.roi_align")
    ops, rois, outputs = create_head_ops(make_workspace(), True), make_rois(make_random_boxes(4, 3)), []
    levels = [FeatureLevel((20 * make_noise(1, 16, 25, 30)).to(KERNEL_DEVICE, dtype), 4)]
    pooling = PoolingSpec(levels=["0"], size=(3, 3), samples=2)
    for min_roi_count in 0, 10**6:
        monkeypatch.setattr(kernels, "MIN_WHOLE_ROIS_PER_SM", min_roi_count)
        outputs.append(ops.roi_align(levels, pooling, rois, InputFormat(16, dtype)))
    assert torch.equal(*outputs)


@slow_with_triton
@pytest.mark.parametrize("aligned", [False, True])
def test_adaptive_pool_matches_roi_align_at_and_beyond_map_edges(ops, aligned):
    features = make_noise(1, 8, 9, 11)
    edge_boxes = [(0, 0, 11, 9), (-7.3, -3.1, 4, 30.2), (10.2, 8.3, 10.201, 8.9), (3, 3, 3, 8), (-30.1, 2, 50, 3.5)]
    outside_boxes = [(20, 20, 30, 30), (-9, -9, -0.2, -0.3)]
    boxes = torch.cat([torch.tensor(edge_boxes + outside_boxes), make_random_boxes(9, 1, 12)])
    pooling = PoolingSpec(levels=["0"], size=(2, 3), samples=0, aligned=aligned)
    actual = ops.roi_align([FeatureLevel(features.to(KERNEL_DEVICE), 1)], pooling, make_rois(boxes), InputFormat(8))
    torch.testing.assert_close(actual.cpu(), roi_align(features, [boxes], (2, 3), 1, 0, aligned), atol=1e-4, rtol=0)
