"""Convert between the dicts and `Instances` of Detectron2's models, and the images and dicts of a pipeline."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from fpn_trt.errors import InputError, ModelError
from fpn_trt.heads.extras import HEATMAPS
from fpn_trt.modules.input_validation import prepare_images
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Detections, Size


def is_dict_batch(batch: Any, *, training: bool) -> bool:
    """Return whether `batch` is a list of Detectron2's dicts, as opposed to images. Those cannot be for `training`."""
    if isinstance(batch, Mapping):
        raise InputError("got one dict; expected a list of them: pass [{'image': image}].")
    if not (isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping)):
        return False
    if training:
        raise ModelError("this model gives no losses, and cannot be trained; train Detectron2's, or call `.eval()`.")
    return True


def make_dict_preprocessing(preprocessing: Preprocessing) -> Preprocessing:
    """Return the variant of `preprocessing` for a dict's image: resized, from 0 to 255, in the model's order."""
    fields = {"resize": False, "antialias": False, "premultiply_alpha": False, "bgr": False, "white": 255.0}
    return preprocessing.model_copy(update=fields)


def prepare_dict_images(batch: Sequence[Mapping[str, Any]], channels: int, device: torch.device) -> list[Tensor]:
    """Return the (channels, height, width) `image` of each dict of `batch`, on `device`."""
    for index, model_input in enumerate(batch):
        if not isinstance(model_input, Mapping) or not isinstance(model_input.get("image"), Tensor):
            raise InputError(f"input {index} has no tensor under 'image'; expected a (channels, height, width) one.")
    return prepare_images([model_input["image"] for model_input in batch], channels, device)


def get_output_size(index: int, model_input: Mapping[str, Any], image: Tensor) -> Size:
    requested = model_input.get("height", image.shape[1]), model_input.get("width", image.shape[2])
    with suppress(TypeError, ValueError, OverflowError):
        if (size := (int(requested[0]), int(requested[1]))) == requested and min(size) > 0 and max(size) < 2**23:
            return size
    raise InputError(
        f"input {index} has a height of {requested[0]!r} and a width of {requested[1]!r}; expected whole pixels."
    )


def make_instances(detections: Detections, size: Size) -> Instances:
    """Return `detections`, whose masks are pasted at `size`, under Detectron2's names."""
    fields = make_branch_fields(detections)
    if "pred_masks" in fields:
        fields["pred_masks"] = fields["pred_masks"][:, 0]
    boxes = Boxes(detections["boxes"])
    return Instances(size, pred_boxes=boxes, scores=detections["scores"], pred_classes=detections["labels"], **fields)


def make_branch_fields(detections: Detections) -> dict[str, Tensor]:
    """Return the masks and keypoints of `detections` under Detectron2's names. The keypoints are modified."""
    fields = {"pred_masks": detections["masks"]} if "masks" in detections else {}
    if "keypoints" in detections:
        detections["keypoints"][..., 2] = detections["keypoints_scores"]
        fields |= {"pred_keypoints": detections["keypoints"], "pred_keypoint_heatmaps": detections[HEATMAPS]}
    return fields
