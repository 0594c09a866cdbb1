import pytest

import fpn_trt
from fpn_trt.data.categories import LabelSpace, match_labels
from fpn_trt.data.coco import Annotations


def make_annotations(categories, used_ids):
    """Return annotations with `categories`, as ids or as full entries, and one object for each of `used_ids`."""
    return Annotations(
        images=[{"id": 0, "file_name": "a.png"}],
        categories=[{"id": item} if isinstance(item, int) else item for item in categories],
        annotations=[{"image_id": 0, "category_id": category, "bbox": [0, 0, 1, 1]} for category in used_ids],
    )


ROBOFLOW = [{"id": 0, "name": "bee", "supercategory": "none"}, {"id": 1, "name": "bee", "supercategory": "bee"}]


@pytest.mark.parametrize(
    ("label_space", "categories", "expected"),
    [
        (LabelSpace(4, None, False), [1, 2, 3], {1: 1, 2: 2, 3: 3}),
        (LabelSpace(4, None, False), [0, 1, 2], {1: 0, 2: 1, 3: 2}),
        (LabelSpace(4, None, False), [0, 1, 2, 3], {1: 1, 2: 2, 3: 3}),
        (LabelSpace(4, None, False), [30, 10, 20], {1: 10, 2: 20, 3: 30}),
        (LabelSpace(91, None, False), [1, 18], {1: 1, 18: 18}),
        (LabelSpace(91, None, True), [{"id": 0, "name": "_background_"}, 1, 18], {1: 1, 18: 18}),
        (LabelSpace(3, None, True), [0, 1, 2], {0: 0, 1: 1, 2: 2}),
        (LabelSpace(3, None, True), [1, 2, 3], {0: 1, 1: 2, 2: 3}),
        (LabelSpace(4, None, True), [1, 2, 3], {1: 1, 2: 2, 3: 3}),
        (LabelSpace(2, None, False), ROBOFLOW, {1: 1}),
        (LabelSpace(1, None, True), ROBOFLOW, {0: 1}),
        (LabelSpace(1, ["Bee"], True), ROBOFLOW, {0: 1}),
        (LabelSpace(3, ["x", "b", "B"], False), [{"id": 4, "name": "B"}, {"id": 5, "name": "b"}], {1: 5, 2: 4}),
    ],
)
def test_match_labels_gives_same_mapping_for_every_split(label_space, categories, expected):
    for used_ids in [list(expected.values()), *([category] for category in expected.values())]:
        assert match_labels(label_space, make_annotations(categories, used_ids)) == expected


def test_match_labels_names_both_mappings_when_ambiguous():
    label_space, annotations = LabelSpace(3, None, True), make_annotations([0, 1], [1])
    with pytest.raises(fpn_trt.InputError, match=r"--labels ids\): 0 -> 0.*--labels order\): 1 -> 0"):
        match_labels(label_space, annotations)


@pytest.mark.parametrize(("numbering", "expected"), [("ids", {0: 0, 1: 1}), ("order", {1: 0, 2: 1})])
def test_match_labels_follows_numbering_when_ambiguous(numbering, expected):
    assert match_labels(LabelSpace(3, None, True), make_annotations([0, 1], [1]), numbering) == expected


@pytest.mark.parametrize(("categories", "used_ids"), [([0, 1, 2, 3], [0]), ([1, 2, 3, 4, 5], [1]), ([0, 1], [1])])
def test_match_labels_rejects_categories_that_fit_no_numbering(categories, used_ids):
    with pytest.raises(fpn_trt.InputError, match="labels are 1 to 3"):
        match_labels(LabelSpace(4, None, False), make_annotations(categories, used_ids))


def test_match_labels_error_abbreviates_classes_and_names_unmatched_category():
    label_space = LabelSpace(81, ["background", *(f"class {index}" for index in range(1, 81))], False)
    with pytest.raises(fpn_trt.InputError, match=r"and 75 more, and none of them matches the categories 80 "):
        match_labels(label_space, make_annotations(range(1, 81), [80]))
