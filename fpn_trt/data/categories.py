"""Match a model's labels to a dataset's categories.

The match depends only on the model's classes and the `categories` list, so it is the same for every split of a dataset.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fpn_trt.data.coco import Annotations, Category, Row
from fpn_trt.errors import InputError
from fpn_trt.utils.text import format_list

LabelNumbering = Literal["ids", "order"]
LabelMap = dict[int, int]  # From a label to a category id.
_MAX_FORMATTED_LABELS = 5


@dataclass(frozen=True)
class LabelSpace:
    """A model's labels, which range from 0 to `count` - 1."""

    count: int
    names: Sequence[str] | None
    zero_is_foreground: bool  # False if label 0 is always the background, as in torchvision's two-stage models.
    contiguous: bool = False  # Whether labels are known to index the categories in order, as Detectron2's do.

    @property
    def foreground_labels(self) -> range:
        """The labels that a detection can have."""
        return range(0 if self.zero_is_foreground else 1, self.count)


def match_labels(labels: LabelSpace, annotations: Annotations, numbering: LabelNumbering | None = None) -> LabelMap:
    """Match by `numbering` if it is set, else by name if the model has names, else by the one numbering that fits."""
    categories = sorted(annotations.categories, key=lambda category: category.id)
    match_by_order = _match_contiguous if labels.contiguous else _match_by_order
    candidates = {"ids": _match_by_id(labels, categories), "order": match_by_order(labels, categories)}
    if numbering is not None:
        if numbering not in candidates:
            raise InputError(f"labels is {numbering!r}; expected 'ids' or 'order'.")
        label_map = candidates[numbering]
    elif labels.names:
        label_map = _match_by_name(labels, categories)
    elif labels.contiguous:
        label_map = candidates["order"]
    elif all(candidates.values()) and candidates["ids"] != candidates["order"]:
        raise InputError(
            f"the model's {labels.count} labels fit the categories in two ways. With labels='ids' (--labels ids): "
            f"{format_label_map(candidates['ids'], categories)}. With labels='order' (--labels order): "
            f"{format_label_map(candidates['order'], categories)}. Pass the one that training used, or class names."
        )
    else:
        label_map = candidates["ids"] or candidates["order"]
    if unmatched_ids := {annotation.category_id for annotation in annotations.annotations} - set(label_map.values()):
        category_names = {category.id: category.name for category in categories}
        label_names = {label: labels.names[label] for label in labels.foreground_labels} if labels.names else None
        unmatched_names = {category_id: category_names[category_id] for category_id in sorted(unmatched_ids)}
        label_range = f"{labels.foreground_labels.start} to {labels.count - 1}, without names"
        raise InputError(
            f"the annotations' categories are {format_labels(category_names)}, but the model's labels are "
            f"{format_labels(label_names) if label_names else label_range}, and none of them matches the categories "
            f"{format_labels(unmatched_names)}. Pass class names (--class-names) that equal the categories' names."
        )
    return label_map


def map_row_labels(rows: Iterable[Row], label_map: LabelMap) -> list[Row]:
    """Replace the label in each row's `category_id` with its category id, and drop the rows whose label has none."""
    return [row | {"category_id": label_map[row["category_id"]]} for row in rows if row["category_id"] in label_map]


def format_label_map(label_map: LabelMap, categories: Sequence[Category]) -> str:
    names = {category.id: category.name for category in categories}
    pairs = [f"{label} -> {category_id} {names[category_id]!r}" for label, category_id in sorted(label_map.items())]
    return format_list(pairs, _MAX_FORMATTED_LABELS)


def format_labels(names: Mapping[int, str]) -> str:
    """Return the first few labels or category ids of `names`, each with its name."""
    return format_list([f"{label} {name!r}" for label, name in names.items()], _MAX_FORMATTED_LABELS)


def _drop_placeholder(categories: list[Category]) -> list[Category]:
    """Drop a category 0 that has no objects: the background, or the supercategory of all others that Roboflow adds."""
    if len(categories) < 2 or (first := categories[0]).id != 0:
        return categories
    is_parent = bool(first.name) and all(other.supercategory == first.name for other in categories[1:])
    return categories[1:] if is_parent or first.name.strip("_").casefold() in ("background", "bg") else categories


def _match_by_id(labels: LabelSpace, categories: list[Category]) -> LabelMap:
    """Match each label to the category with that id. The result is empty if any id is not a label."""
    ids = [category.id for category in _drop_placeholder(categories)]
    if ids[0] == 0 and ids[-1] == labels.count - 1:  # Every label is listed, even if label 0 is the background.
        ids = [category_id for category_id in ids if category_id in labels.foreground_labels]
    are_labels = all(category_id in labels.foreground_labels for category_id in ids)
    return dict(zip(ids, ids, strict=True)) if are_labels else {}


def _match_by_order(labels: LabelSpace, categories: list[Category]) -> LabelMap:
    """Match labels to the categories in order of id. The result is empty if their counts differ."""
    for candidates in _drop_placeholder(categories), categories:
        if (first_label := labels.count - len(candidates)) in (1, labels.foreground_labels.start):
            return {label: category.id for label, category in enumerate(candidates, start=first_label)}
    return {}


def _match_contiguous(labels: LabelSpace, categories: list[Category]) -> LabelMap:
    """Match in order from label 0. A placeholder category has a label too, and a spare background label is the last."""
    for candidates in categories, _drop_placeholder(categories):
        if labels.count - len(candidates) in (0, 1):
            return {label: category.id for label, category in enumerate(candidates)}
    return {}


def _match_by_name(labels: LabelSpace, categories: list[Category]) -> LabelMap:
    """Match each label to the category with its name, ignoring case if there is no exact match."""
    label_map, candidates = {}, _drop_placeholder(categories)
    for label in labels.foreground_labels:
        name = labels.names[label].strip() if labels.names else ""
        ids = [category.id for category in candidates if category.name == name]
        ids = ids or [category.id for category in candidates if category.name.casefold() == name.casefold()]
        if len(ids) > 1 and label not in ids:
            raise InputError(f"the categories {ids} are all named {name!r}; rename them, or pass labels= (--labels).")
        if ids:
            label_map[label] = label if label in ids else ids[0]
    return label_map
