"""`Preprocessing` with an alpha channel, with square padding, and without a limit on the long edge."""

import pytest
from pydantic import ValidationError

import fpn_trt
from fpn_trt.schema.preprocessing import NO_SIZE_LIMIT, Preprocessing


def test_premultiply_alpha_is_not_stored_by_default():
    assert "premultiply_alpha" not in Preprocessing().model_dump_json()


def test_premultiply_alpha_and_no_size_limit_survive_serialization():
    expected = Preprocessing(mean=[0] * 4, std=[1] * 4, premultiply_alpha=True, max_size=NO_SIZE_LIMIT)
    assert Preprocessing.model_validate_json(expected.model_dump_json()) == expected


@pytest.mark.parametrize(("channels", "bgr"), [(1, False), (3, False), (5, False), (4, True)])
def test_premultiply_alpha_rejects_layout_without_trailing_alpha(channels, bgr):
    with pytest.raises(ValidationError, match="requires 2 or 4 channels"):
        Preprocessing(mean=[0] * channels, std=[1] * channels, bgr=bgr, premultiply_alpha=True)


def test_no_size_limit_scales_by_short_edge():
    assert Preprocessing(max_size=NO_SIZE_LIMIT, rounding="nearest").get_resized_size(100, 2000) == (800, 16000)


def test_no_size_limit_rejects_result_above_max_dim_size():
    with pytest.raises(fpn_trt.InputError, match=r"800x16800.*at most 16384"):
        Preprocessing(max_size=NO_SIZE_LIMIT).get_resized_size(100, 2100)


def test_no_size_limit_bounds_max_padded_size():
    assert Preprocessing(max_size=NO_SIZE_LIMIT).get_max_padded_size() == (1600, 1600)


def test_square_size_is_not_stored_by_default():
    assert "square_size" not in Preprocessing().model_dump_json()


def test_square_size_pads_every_batch_to_a_multiple_of_divisor():
    assert Preprocessing(square_size=150).get_padded_size([(20, 155), (90, 30)]) == (160, 160)


def test_square_size_is_the_padded_size_for_any_ratio():
    assert Preprocessing(square_size=160).get_padded_size_for_ratio(3, 5) == (160, 160)


def test_square_size_rejects_larger_image():
    with pytest.raises(fpn_trt.InputError, match=r"96x161 after resizing.*square of 160"):
        Preprocessing(square_size=160).get_padded_size([(96, 161)])
