"""The shared memory of requests."""

import os
import sys
from contextlib import closing

import pytest
import torch

from fpn_trt.data.image.pixels import apply_orientation
from fpn_trt.errors import InputError
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.slots import RETAINED_BYTES, Slots, create_memory_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
PIXELS = torch.arange(60, dtype=torch.uint8).view(4, 5, 3).permute(2, 0, 1)


@pytest.fixture
def slots():
    with closing(Slots.create(Limits(max_requests=2, max_body_bytes=100, max_pixels=20))) as slots:
        yield slots


@pytest.mark.parametrize(
    "image",
    [*(apply_orientation(PIXELS, index) for index in range(1, 9)), PIXELS[:1].expand(3, -1, -1), PIXELS[:, ::2]],
)
def test_view_image_returns_written_image_in_any_layout(slots, image):
    assert torch.equal(slots.view_image(1, slots.write_image(1, image)), image)


def test_write_image_raises_rather_than_overwriting_next_slot(slots):
    with pytest.raises(TypeError, match="too small"):
        slots.write_image(0, torch.ones(3, 500, 500, dtype=torch.uint8))


def test_write_body_clears_cancellation_of_only_its_slot(slots):
    for slot in 0, 1:
        slots.cancel(slot)
    slots.write_body(0, b"body")
    assert [slots.is_cancelled(0), slots.is_cancelled(1)] == [False, True]


def test_trim_frees_pages_of_large_body_and_keeps_next_slot():
    with closing(Slots(Limits(), descriptor := create_memory_file())) as slots:
        slots.write_body(0, bytes(2 * RETAINED_BYTES))
        slots.write_body(1, b"next")
        slots.trim(0)
        assert os.fstat(descriptor).st_blocks * 512 < 1.5 * RETAINED_BYTES
        assert slots.read_body(1, 4) == b"next"


def test_create_uses_temporary_file_outside_linux(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with closing(Slots.create(Limits())) as slots:
        assert torch.equal(slots.view_image(63, slots.write_image(63, PIXELS)), PIXELS)


@pytest.mark.parametrize("max_requests", [10**10, 10**20])
def test_create_rejects_limits_beyond_address_space(max_requests):
    with pytest.raises(InputError, match="lower --max-requests"):
        Slots.create(Limits(max_requests))
