"""Build one of torchvision's detectors from its name, a checkpoint, and the settings that a checkpoint lacks."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection, get_model, get_model_weights, list_models
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d

from fpn_trt.checkpoint.identify import get_framework_advice, identify_framework_by_keys
from fpn_trt.checkpoint.loading import load_and_describe_mismatch, require_no_key
from fpn_trt.checkpoint.reader import read_weights
from fpn_trt.errors import InputError, ModelError
from fpn_trt.frameworks.interface import LoadedModel
from fpn_trt.frameworks.torchvision.support import DETECTOR_CLASSES, get_thresholds_owner
from fpn_trt.schema.overrides import ModelSettings, apply_overrides
from fpn_trt.schema.spec import DetectorSpec, check_class_name_count
from fpn_trt.utils.filesystem import PathLike
from fpn_trt.utils.text import format_list

TORCHVISION_MODEL_NAMES = list_models(detection, include="*_fpn*")
_COCO_LABEL_COUNT, _COCO_KEYPOINT_COUNT = 91, 17


def load_model(name: PathLike, weights: PathLike | None, key: str | None, settings: ModelSettings) -> LoadedModel:
    """Build the detector `name`. `weights` is a checkpoint's path, or the name of weights to download."""
    name = str(name)
    if weights is None:
        raise InputError(f"{name} needs weights: a checkpoint, or DEFAULT for torchvision's COCO weights.")
    if is_pretrained := str(weights) in get_model_weights(name).__members__:
        require_no_key(key)
        model = _download_model(name, str(weights))
    else:
        state_dict = read_weights(weights, key)
        model = _build_model(name, state_dict, settings)
        if settings.norm_epsilon is None and _is_coco_v1(name, Path(weights)):
            _set_norm_epsilon(model, 0.0)
        load_weights(model, state_dict, f"{weights} does not fit {name}")
    _check_setting_lengths(model, settings)
    apply_settings(model, settings)
    return LoadedModel(model, None if is_pretrained else _get_assumed_settings(model, settings))


def load_weights(model: nn.Module, state_dict: dict[str, Tensor], error_prefix: str) -> None:
    """Load `state_dict` strictly, or raise a `ModelError` that names the framework or architecture that it fits."""
    if not (mismatch := load_and_describe_mismatch(model, state_dict)):
        return
    framework = identify_framework_by_keys(state_dict)
    if framework and framework != identify_framework_by_keys(model.state_dict()):
        raise ModelError(
            f"{error_prefix}: its weights are named as in {framework}, not torchvision. "
            f"{get_framework_advice(framework)}"
        )
    with torch.device("meta"):
        matches = [
            name
            for name in TORCHVISION_MODEL_NAMES
            if not load_and_describe_mismatch(_build_model(name, state_dict, ModelSettings()), state_dict, assign=True)
        ]
    advice = "If it has other anchors, set anchor_sizes; for another backbone, use package.module:function."
    raise ModelError(f"{error_prefix}: {mismatch}. " + (f"It fits {' or '.join(matches)}." if matches else advice))


def apply_settings(model: Any, settings: ModelSettings) -> None:
    """Set each of `settings` that is not None on `model`. Only `norm_epsilon` applies to a bare backbone."""
    if settings.norm_epsilon is not None:
        _set_norm_epsilon(model, settings.norm_epsilon)
    if not (names := list(settings.model_dump(exclude_none=True, exclude={"norm_epsilon"}))):
        return
    if not isinstance(model, DETECTOR_CLASSES):
        raise InputError(f"{', '.join(names)} apply to torchvision's detectors, not to a {type(model).__name__}.")
    apply_overrides(settings, model, get_thresholds_owner(model))
    if settings.anchor_sizes or settings.aspect_ratios:
        old_count, new_count = _set_anchors(model, settings)
        if old_count != new_count:
            raise InputError(f"these anchors are {new_count} a position, but the weights have {old_count}.")
    mean, std = settings.image_mean or model.transform.image_mean, settings.image_std or model.transform.image_std
    if len({len(mean), len(std)} - {1}) > 1:
        raise InputError(
            f"image_mean is [{format_list(mean)}] and image_std is [{format_list(std)}]; give both one value a channel."
        )
    model.transform.image_mean, model.transform.image_std = mean, std


def get_architecture_settings(spec: DetectorSpec, settings: ModelSettings) -> dict[str, Any]:
    fields: dict[str, Any] = {"norm_epsilon": spec.norm_epsilon} if settings.norm_epsilon is None else {}
    if not (settings.anchor_sizes or settings.aspect_ratios):
        # Only the anchor count matters, since it determines the shapes of the weights. `apply_spec` sets the values.
        fields["anchor_sizes"] = ((1.0,) * spec.anchors.anchors_per_cell,) * len(spec.anchors.cells)
        fields["aspect_ratios"] = (1.0,)
    return fields


def _download_model(name: str, weights_name: str) -> Any:
    weights = get_model_weights(name)[weights_name]
    try:
        model = get_model(name, weights=weights)
    except OSError as error:
        raise InputError(
            f"cannot download {weights.url} ({error}); fetch it elsewhere and pass it as weights."
        ) from error
    model.class_names = weights.meta["categories"]
    return model


def _is_coco_v1(name: str, path: Path) -> bool:
    """Return whether `path` has the file name of weights for which torchvision sets the norms' epsilon to 0."""
    is_v1_resnet = name.endswith("resnet50_fpn") and not name.startswith("fcos")
    return is_v1_resnet and get_model_weights(name)["COCO_V1"].url.endswith(f"/{path.name}")


def _count_outputs(state_dict: dict[str, Tensor], layer_name: str) -> int:
    return next((tensor.numel() for key, tensor in state_dict.items() if key.endswith(f"{layer_name}.bias")), 0)


def _count_labels(state_dict: dict[str, Tensor]) -> int:
    """Return the number of labels that `state_dict` predicts, or COCO's if it has no known predictor."""
    anchor_count = max(1, _count_outputs(state_dict, "regression_head.bbox_reg") // 4)
    return (
        _count_outputs(state_dict, "box_predictor.cls_score")
        or _count_outputs(state_dict, "classification_head.cls_logits") // anchor_count
        or _COCO_LABEL_COUNT
    )


def _build_model(name: str, state_dict: dict[str, Tensor], settings: ModelSettings) -> nn.Module:
    """Build the architecture `name` with the class count, keypoint count and norm type of `state_dict`."""
    counts = {"num_classes": _count_labels(state_dict)}
    if name.startswith("keypoint"):
        counts["num_keypoints"] = _count_outputs(state_dict, "kps_score_lowres") or _COCO_KEYPOINT_COUNT
    model = get_model(name, weights=None, weights_backbone=None, **counts)
    if settings.anchor_sizes or settings.aspect_ratios:
        _resize_predictors(model, *_set_anchors(model, settings))
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d) and f"{path}.num_batches_tracked" not in state_dict:
            model.set_submodule(path, FrozenBatchNorm2d(module.num_features))
    return model


def _set_anchors(model: Any, settings: ModelSettings) -> tuple[int, int]:
    """Replace the anchor generator, and return the old and the new number of anchors at each position."""
    owner = getattr(model, "rpn", model)
    old = owner.anchor_generator
    sizes = settings.anchor_sizes or old.sizes
    if len(sizes) != len(old.sizes) or len(set(map(len, sizes))) != 1:
        raise InputError(f"anchor_sizes is {sizes}; expected {len(old.sizes)} lists of one length, one for each level.")
    owner.anchor_generator = AnchorGenerator(sizes, (settings.aspect_ratios or old.aspect_ratios[0],) * len(sizes))
    return old.num_anchors_per_location()[0], owner.anchor_generator.num_anchors_per_location()[0]


def _resize_predictors(model: nn.Module, old_anchor_count: int, new_anchor_count: int) -> None:
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d) and re.search(r"head\.(cls_logits|bbox_\w+)$", path):
            out_channels = module.out_channels // old_anchor_count * new_anchor_count
            conv = nn.Conv2d(module.in_channels, out_channels, module.kernel_size, padding=module.padding)  # type: ignore[arg-type]
            model.set_submodule(path, conv)
        elif hasattr(module, "num_anchors"):
            vars(module)["num_anchors"] = new_anchor_count


def _set_norm_epsilon(model: nn.Module, epsilon: float) -> None:
    """Set `epsilon` in the backbone's body only. The other norms keep their default in every torchvision recipe."""
    for path, module in model.named_modules():
        if isinstance(module, FrozenBatchNorm2d | nn.BatchNorm2d) and path.startswith(("backbone.body.", "body.")):
            module.eps = epsilon


def _check_setting_lengths(model: nn.Module, settings: ModelSettings) -> None:
    """Check the settings whose lengths follow from the architecture."""
    check_class_name_count(settings.class_names, _count_labels(model.state_dict()))
    for key in "image_mean", "image_std":
        if (values := getattr(settings, key)) and len(values) not in (1, 3):
            raise InputError(f"{key} is {list(values)}; expected three values, for red, green and blue.")


def _get_assumed_settings(model: Any, settings: ModelSettings) -> dict[str, Any]:
    transform, anchor_generator = model.transform, getattr(model, "rpn", model).anchor_generator
    values = {
        "min_size": transform.min_size[-1],
        **{key: getattr(transform, key) for key in ("max_size", "image_mean", "image_std")},
        "anchor_sizes": [list(level) for level in anchor_generator.sizes],
        "aspect_ratios": list(anchor_generator.aspect_ratios[0]),
        "norm_epsilon": next(norm.eps for norm in model.backbone.modules() if hasattr(norm, "eps")),
        "class_names": "none",
    }
    return {key: value for key, value in values.items() if getattr(settings, key) is None}
