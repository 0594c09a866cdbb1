"""The decision whether one executor is faster, from injected timings."""

import itertools

import pytest

from fpn_trt.runtime.tuning.timing import compare_timers


def make_timer(*milliseconds):
    return itertools.cycle(milliseconds).__next__


def test_compare_timers_returns_medians():
    assert compare_timers(make_timer(2, 2, 9), make_timer(1, 1, 0.5)) == (2, 1, True)


@pytest.mark.parametrize(
    ("candidate_ms", "expected"),
    [([0.98], True), ([0.999], False), ([1.0], False), ([1.1], False), ([0.9, 0.9, 1.1], False)],
    ids=["consistent gain", "negligible gain", "tie", "loss", "noise"],
)
def test_compare_timers_requires_consistent_gain(candidate_ms, expected):
    assert compare_timers(make_timer(1.0), make_timer(*candidate_ms)).is_faster == expected


def test_compare_timers_tolerates_one_disturbed_round():
    assert compare_timers(make_timer(1.0), make_timer(5.0, *[0.9] * 99)).is_faster


def test_compare_timers_finds_no_gain_when_clock_rises():
    shared_timer = (10 * 0.95**index for index in itertools.count()).__next__
    assert not compare_timers(shared_timer, shared_timer).is_faster
