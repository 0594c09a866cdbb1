import pytest

from fpn_trt.utils.text import MAX_ITEM_LENGTH, format_count, format_list


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0, "image"), "0 images"),
        ((1, "image"), "1 image"),
        ((1, "entry", "entries"), "1 entry"),
        ((2, "entry", "entries"), "2 entries"),
    ],
)
def test_format_count_uses_singular_only_for_one(arguments, expected):
    assert format_count(*arguments) == expected


@pytest.mark.parametrize(("item_count", "expected"), [(2, "0, 1"), (80, "0, 1 and 78 more")])
def test_format_list_counts_items_beyond_max_count(item_count, expected):
    assert format_list(range(item_count), 2) == expected


def test_format_list_escapes_and_truncates_items():
    assert format_list(["\x1b", "a" * 1000]) == f"\\x1b, {'a' * MAX_ITEM_LENGTH}..."
