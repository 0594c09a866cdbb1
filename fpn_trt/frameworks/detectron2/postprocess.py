"""Detectron2's postprocessing of an R-CNN's instances, with one synchronization and one paste kernel for each image."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from detectron2 import layers
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.meta_arch import rcnn
from detectron2.structures import Boxes, Instances, ROIMasks
from torch import Tensor

from fpn_trt.frameworks.hybrid.runner import StageRunner
from fpn_trt.utils.aliases import Size

MASK_THRESHOLD = 0.5
type Batch = Sequence[Mapping[str, Any]]


def _list_skipped_functions() -> tuple[Any, ...]:
    """Return the current definition of each function of Detectron2 that `postprocess_batch` does not call."""
    mask_functions = ROIMasks.to_bitmasks, layers.paste_masks_in_image, layers.mask_ops._do_paste_mask
    return GeneralizedRCNN._postprocess, rcnn.detector_postprocess, Boxes.clip, Boxes.nonempty, *mask_functions


# A function that was monkey-patched before this import is omitted, so that the comparison always fails.
_BUILTIN_FUNCTIONS = tuple(
    function for function in _list_skipped_functions() if getattr(function, "__module__", "").startswith("detectron2.")
)


def run_inference(
    runner: StageRunner, model: Any, batched_inputs: Batch, detected_instances: Any = None, do_postprocess: bool = True
) -> Any:
    """Replace `GeneralizedRCNN.inference`, which still runs everything before the postprocessing."""
    if not do_postprocess or "preprocess_image" in vars(model):  # A replacement may change the images' sizes.
        return GeneralizedRCNN.inference(model, batched_inputs, detected_instances, do_postprocess)
    instances = GeneralizedRCNN.inference(model, batched_inputs, detected_instances, do_postprocess=False)
    return postprocess_batch(runner, instances, batched_inputs, [item["image"].shape[-2:] for item in batched_inputs])


def postprocess_batch(
    runner: StageRunner | None, instances: list[Instances], batched_inputs: Batch, image_sizes: Sequence[Size]
) -> list[dict[str, Instances]]:
    """Return `GeneralizedRCNN._postprocess(instances, batched_inputs, image_sizes)`.

    That function itself runs if `runner` is None, if it has been monkey-patched, or if an argument is unusual.
    """
    output_sizes = [
        (item.get("height", height), item.get("width", width))
        for item, (height, width) in zip(batched_inputs, image_sizes, strict=True)
    ]
    if runner and _list_skipped_functions() == _BUILTIN_FUNCTIONS and all(map(_is_supported, instances, output_sizes)):
        pairs = zip(instances, output_sizes, strict=False)
        return [{"instances": _postprocess_image(runner, item, size)} for item, size in pairs]
    return GeneralizedRCNN._postprocess(instances, batched_inputs, image_sizes)


def _is_supported(instances: Any, output_size: tuple[Any, Any]) -> bool:
    """Return whether `output_size` is in whole pixels, and `instances` has upright boxes and no unusual masks."""
    if type(instances) is not Instances or not all(isinstance(dim, Integral) and int(dim) > 0 for dim in output_size):
        return False
    fields = instances.get_fields()
    boxes, masks = fields.get("pred_boxes"), fields.get("pred_masks")
    if type(boxes) is not Boxes or boxes.tensor.dtype != torch.float32:
        return False
    if masks is None:
        return True
    if not isinstance(masks, Tensor) or masks.dtype != torch.float32 or masks.device != boxes.device:
        return False
    return masks.ndim == 4 and masks.shape[1] == 1 and masks.shape[2] == masks.shape[3]


def _postprocess_image(runner: StageRunner, instances: Instances, output_size: Size) -> Instances:
    """Return `detector_postprocess(instances, *output_size)`, which also modifies the boxes of `instances`."""
    (height, width), boxes = output_size, instances.pred_boxes
    scale_x, scale_y = width / instances.image_size[1], height / instances.image_size[0]
    boxes.scale(scale_x, scale_y)
    # The number of nonempty boxes needs a synchronization anyway, and the host clips them faster than it could launch.
    coordinates = boxes.tensor.numpy(force=True)
    if not np.isfinite(coordinates).all():
        boxes.clip(output_size)  # Raises Detectron2's error.
    coordinates = coordinates.clip(0, np.array([width, height] * 2, np.float32))
    indices = np.flatnonzero((coordinates[:, 2:] > coordinates[:, :2]).all(axis=1))
    boxes.tensor = torch.from_numpy(coordinates).to(boxes.device, non_blocking=True)
    results = Instances(output_size, **instances.get_fields())
    results = results[torch.from_numpy(indices).to(boxes.device, non_blocking=True)]
    if results.has("pred_masks"):
        size = int(height), int(width)
        masks = runner.paste_sampled(results.pred_masks, results.pred_boxes.tensor, size, MASK_THRESHOLD)
        results.pred_masks = masks[:, 0]
    if results.has("pred_keypoints"):
        results.pred_keypoints[:, :, 0] *= scale_x
        results.pred_keypoints[:, :, 1] *= scale_y
    return results
