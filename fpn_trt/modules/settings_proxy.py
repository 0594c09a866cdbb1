"""A detector's settings under torchvision's names, such as `detector.transform.min_size`."""

import difflib
import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Protocol

from fpn_trt.errors import InputError
from fpn_trt.schema.spec import DetectorSpec, SelectionSpec

THRESHOLD_PATHS = {
    "score_thresh": "detections.score_thresh",
    "nms_thresh": "detections.nms_thresh",
    "detections_per_img": "detections.limit",
}
ONE_STAGE_SETTINGS = {"topk_candidates": "anchors.top_k"}
# For each submodule: torchvision's name for a setting, and its path in the spec.
SETTING_PATHS = {
    "roi_heads": THRESHOLD_PATHS,
    "rpn": {
        "score_thresh": "proposals.score_thresh",
        "nms_thresh": "proposals.nms_thresh",
        "min_size": "anchors.coding.min_size",
        "_pre_nms_top_n": "anchors.top_k",
        "_post_nms_top_n": "proposals.limit",
    },
    "transform": {
        "min_size": "preprocessing.min_size",
        "max_size": "preprocessing.max_size",
        "fixed_size": "preprocessing.fixed_size",
        "image_mean": "preprocessing.mean",
        "image_std": "preprocessing.std",
        "size_divisible": "preprocessing.divisor",
    },
}
# For each setting, the names that constructors and other detection libraries have for it, without underscores.
_SYNONYM_PATTERNS = {
    "score_thresh": r"(box|test|min)?(score|conf|confidence)(thr.*)?|(box|det|detection)?thr(es|esh|eshold)?|testcfg",
    "nms_thresh": r"(box|test)?(nms|iou|nmsiou)(thr.*)?",
    "detections_per_img": r"(box|max)?detectionsper.*|max(dets?|detections|perimg|boxes)|(test)?topk(perimage)?",
    "transform.min_size": r"minsize(test)?|imgsz|(img|image|test)size",
    "transform.max_size": r"maxsize(test)?",
    "transform.fixed_size": r"fixedsize",
    "transform.image_mean": r"(image|pixel)mean",
    "transform.image_std": r"(image|pixel)std",
    "transform.size_divisible": r"sizedivis.*",
    "rpn.score_thresh": r"rpnscorethr.*",
    "rpn.nms_thresh": r"rpnnmsthr.*",
    "rpn._pre_nms_top_n": r"(rpn)?prenmstop[nk](test)?|topkcandidates|nmspre",
    "max_proposals": r"(rpn)?postnmstop[nk](test)?|(max|num|n)?(proposals?|rois)(count|limit|perim(g|age))?",
    "class_names": r"(class|label|category)names?",
}
_MIN_TYPO_SIMILARITY = 0.88


def check_attribute_name(name: str) -> None:
    """Raise an `InputError` if `name` is a synonym or a misspelling of a setting.

    A module accepts any attribute, so the assignment would succeed and change nothing. Unrelated names pass, since
    frameworks store their own attributes on modules.
    """
    normalized = name.replace("_", "").lower()
    matches = [setting for setting, pattern in _SYNONYM_PATTERNS.items() if re.fullmatch(pattern, normalized)]
    by_name = {setting.removeprefix("transform."): setting for setting in _SYNONYM_PATTERNS}
    matches += [by_name[match] for match in difflib.get_close_matches(name, by_name, 1, _MIN_TYPO_SIMILARITY)]
    if matches:
        raise InputError(f"{name} is not a setting of a Detector and would have no effect; set detector.{matches[0]}.")


def validate_threshold(name: str, value: Any) -> float:
    """Return `value` as a spec would store it for `name`, which is a key of `THRESHOLD_PATHS`."""
    field = THRESHOLD_PATHS[name].removeprefix("detections.")
    return getattr(SelectionSpec(score_thresh=0, nms_thresh=0, limit=1).replace_field(field, value, name), field)


class HasSpec(Protocol):
    spec: DetectorSpec


class SettingsProxy:
    """A proxy that reads `owner.spec`, and replaces it with a validated copy on each assignment."""

    _owner: HasSpec
    _paths: Mapping[str, str]

    def __init__(self, owner: HasSpec, paths: Mapping[str, str]) -> None:
        """`paths` maps each attribute name to its dotted path in the spec."""
        vars(self).update(_owner=owner, _paths=paths)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_paths", ()):
            raise AttributeError(f"a compiled detector's submodule has no attribute {name!r}; it has only settings.")
        path = self._paths[name]
        if name.endswith("_top_n"):  # torchvision has a dict here, with one value for training and one for testing.
            return SettingsProxy(self._owner, {"testing": path})
        value = attrgetter(path)(self._owner.spec)
        return (value,) if path == "preprocessing.min_size" else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._paths:
            raise InputError(
                f"{name} cannot be set on a compiled detector; expected one of {', '.join(self._paths)}. "
                "Change anything else on the PyTorch model, then compile it again."
            )
        path = self._paths[name]
        if isinstance(value, Mapping):
            value = value.get("testing")
        elif path == "preprocessing.min_size" and isinstance(value, list | tuple) and value:
            value = value[-1]  # torchvision uses the other sizes only in training.
        self._owner.spec = self._owner.spec.replace_field(path, value, name)

    __getitem__, __setitem__ = __getattr__, __setattr__

    def __repr__(self) -> str:
        return repr({name: getattr(self, name) for name in self._paths})
