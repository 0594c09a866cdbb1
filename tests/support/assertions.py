"""Assertions on feature maps and detections."""

import threading

import torch

from fpn_trt.frontend.networks import as_levels
from fpn_trt.measure.reference import build_reference
from fpn_trt.metrics import compute_agreement, compute_level_errors


def assert_same_levels(actual, expected, tolerance=1e-2):
    actual, expected = as_levels(actual), as_levels(expected)
    assert list(actual) == list(expected)
    assert max(compute_level_errors(actual, expected).values()) < tolerance


def assert_same_detections(actual, expected, share=1.0, score=0.5):
    """Require that a fraction `share` of each side's detections above `score` match at IoU 0.9, and that some exist."""
    assert [list(result) for result in actual] == [list(result) for result in expected]
    for agreement in compute_agreement(actual, expected, score), compute_agreement(expected, actual, score):
        assert agreement.reference_count > 0
        assert agreement.get_match_rate(0.9) >= share
        assert not agreement.non_finite_count


def assert_matches_reference(detector, model, images, share=1.0):
    """Compare `detector` with `model` on detections above the median score or 0.5, since untrained heads score low."""
    expected = build_reference(model, images[0].device)(images)
    median_score = torch.cat([result["scores"] for result in expected]).median().item()
    assert_same_detections(detector(images), expected, share, min(0.5, median_score))


def assert_equal_results(actual, expected):
    assert sum(len(result["scores"]) for result in expected) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_no_stream_threads():
    """Require that each stream has stopped its threads. Those of the kernel compiler's pool may outlive a stream."""
    prefixes = "fpn-trt reader", "fpn-trt detector"
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith(prefixes)]
