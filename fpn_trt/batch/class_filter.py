"""List a detector's classes, and resolve the `classes` option of `predict` to its labels."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from fpn_trt.data.categories import format_labels
from fpn_trt.data.coco import Row
from fpn_trt.errors import InputError
from fpn_trt.modules.detector_base import Detector


def get_categories(detector: Detector) -> dict[int, str]:
    """Return the name of each label that a detection can have. Without class names, it is the label's number."""
    names, labels = detector.class_names, range(int(detector.has_background_label), detector.num_classes)
    return {label: names[label] if names else str(label) for label in labels}


def check_labels(rows: Iterable[Row], categories: Mapping[int, str]) -> None:
    """Raise `InputError` if a row's label is not in `categories`, as when a custom model renumbers its labels."""
    if unknown_labels := {row["category_id"] for row in rows} - categories.keys():
        raise InputError(
            f"the detector returned label {min(unknown_labels)}, but its classes are {format_labels(categories)}; "
            "pass format='coco-results', which needs no list of classes."
        )


def parse_classes(classes: object) -> list[str | int] | None:
    """Return `classes`, which is one class name or label or an iterable of them, as a list."""
    if classes is None:
        return None
    if hasattr(classes, "tolist"):  # An array or a tensor.
        classes = classes.tolist()
    items: list[Any] = (
        list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str | bytes) else [classes]
    )
    if not items or any(isinstance(item, bool) or not isinstance(item, str | Integral) for item in items):
        raise InputError(f"classes is {classes!r:.200}; expected at least one class name or integer label.")
    return [item if isinstance(item, str) else int(item) for item in items]


def resolve_labels(classes: Iterable[str | int], categories: Mapping[int, str]) -> list[int]:
    """Return the sorted labels of `classes`. A string is a class name, or if no class has that name, a label."""
    labels = set[int]()
    for item in classes:
        matches = [label for label, name in categories.items() if name == item]
        if not (matches := matches or [label for label in categories if str(label) == str(item)]):
            raise InputError(
                f"classes has {item!r:.60}, which is not a class that the model detects; "
                f"expected a label or a name from {format_labels(categories)}. `fpn-trt inspect` lists them all."
            )
        labels.update(matches)
    return sorted(labels)
