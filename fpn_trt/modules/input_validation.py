"""Validate the arguments of a detector call."""

import logging
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fpn_trt.data.image.arrays import AnyImage, as_image_view
from fpn_trt.errors import InputError
from fpn_trt.heads.extras import EXTRAS
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.upload import upload_image
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.text import format_count

log = logging.getLogger(__name__)
MAX_DOWNSCALE_FACTOR = 8
MAX_CACHED_SIGNATURES = 1024
_PLAIN_REQUESTS = InferenceRequest(bgr=False), InferenceRequest(bgr=True)


def require_image_sequence(images: object) -> None:
    """Raise `InputError` unless `images` is a collection. A single image is iterable too, but over its rows."""
    if isinstance(images, Tensor | np.ndarray) and images.ndim != 4 and images.dtype != object:
        type_name = "tensor" if isinstance(images, Tensor) else "array"
        raise InputError(
            f"images is one {type_name} of shape {tuple(images.shape)}; expected a list of images: pass [image]."
        )
    if not (isinstance(images, Iterable) or hasattr(images, "__getitem__")):
        raise InputError(f"images is a {type(images).__name__}; expected a list of images: pass [image].")


def prepare_images(images: Iterable[AnyImage], channels: int, device: torch.device) -> list[Tensor]:
    """Return `images` as (channels, height, width) tensors on `device`. A grayscale channel is broadcast."""
    require_image_sequence(images)
    return [
        upload_image(as_image_view(image, f"image {index}", channels), device, channels)
        for index, image in enumerate(images)
    ]


def check_bgr_channels(channels: int, *, bgr: bool) -> None:
    if bgr and channels not in (1, 3):
        raise InputError(
            f"bgr=True requires 3 channels, but the model takes {channels}; pass the channels in the model's order."
        )


class DownscaleWarning:
    """Warns once if preprocessing downscales an image so far that its small objects are lost."""

    _has_warned = False

    def check(self, name: str, size: Size, preprocessing: Preprocessing) -> None:
        min_target_size = min(preprocessing.fixed_size or (preprocessing.min_size, preprocessing.max_size))
        if self._has_warned or max(size) <= MAX_DOWNSCALE_FACTOR * min_target_size:
            return
        try:
            factor = max(
                original / resized
                for original, resized in zip(size, preprocessing.get_resized_size(*size), strict=True)
            )
        except InputError:  # The detector call reports this error.
            return
        if factor > MAX_DOWNSCALE_FACTOR:
            self._has_warned = True
            log.warning(
                "The model shrinks %s %.0f times, so small objects will be missed. To run it in tiles, "
                "pass tile=%d to `predict`, or --tile %d.",
                *(name, factor, preprocessing.min_size, preprocessing.min_size),
            )


class ImageValidator:
    """Prepares one detector's images. A tensor's checks run once for each signature, since the GPU waits for them."""

    def __init__(self) -> None:
        self.downscale_warning = DownscaleWarning()
        # For one preprocessing and device: the signatures of the tensors that are valid and need no conversion.
        self._cache: tuple[Preprocessing | None, torch.device | None, set[Hashable]] = None, None, set()

    def prepare_images(
        self, images: Iterable[AnyImage], preprocessing: Preprocessing, device: torch.device
    ) -> list[Tensor]:
        """Return `images` as the function `prepare_images` does, and warn if `preprocessing` shrinks one too far."""
        cached_preprocessing, cached_device, valid_signatures = self._cache
        if cached_preprocessing is not preprocessing or cached_device != device:
            self._cache = preprocessing, device, (valid_signatures := set())
        if type(images) is list and valid_signatures.issuperset(map(_get_signature, images)):
            return images.copy()
        tensors = prepare_images(images, preprocessing.channels, device)
        if len(valid_signatures) > MAX_CACHED_SIGNATURES:
            valid_signatures.clear()
        for index, tensor in enumerate(tensors):
            self.downscale_warning.check(f"image {index}", (tensor.shape[1], tensor.shape[2]), preprocessing)
            if type(images) is list and tensor is images[index] and (signature := _get_signature(tensor)):
                valid_signatures.add(signature)
        return tensors


def _get_signature(image: object) -> Hashable:
    """Return all that `prepare_images` reads of a plain tensor, or None for any other object."""
    return (image.shape, image.dtype, image.device, image.requires_grad) if type(image) is Tensor else None


def make_request(
    image_count: int, extras: Iterable[str], boxes: Sequence[Tensor] | None, *, bgr: bool, two_stage: bool
) -> InferenceRequest:
    """Validate the options of a call on `image_count` images. Only a `two_stage` model takes `extras` and `boxes`."""
    extras = (extras,) if isinstance(extras, str) else tuple(extras)
    if not extras and boxes is None:
        return _PLAIN_REQUESTS[bool(bgr)]
    if not two_stage:
        raise InputError("extras= and boxes= need a two-stage detector whose parts are all compiled; omit them.")
    if unknown := [name for name in extras if name not in EXTRAS]:
        raise InputError(f"extras has {unknown[0]!r}; expected any of {EXTRAS}.")
    if boxes is not None and len(boxes) != image_count:
        raise InputError(
            f"boxes has {format_count(len(boxes), 'item')} for {format_count(image_count, 'image')}; "
            "expected one (count, 4) tensor for each."
        )
    return InferenceRequest(
        bgr, extras, None if boxes is None else list(map(_validate_boxes, boxes, range(image_count)))
    )


def _validate_boxes(value: object, index: int) -> Tensor:
    try:
        boxes = torch.as_tensor(value, dtype=torch.float32).detach()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"boxes[{index}] is a {type(value).__name__}; expected a (count, 4) tensor.") from None
    if boxes.numel() and (boxes.ndim != 2 or boxes.shape[1] != 4):
        raise InputError(
            f"boxes[{index}] has shape {tuple(boxes.shape)}; expected (count, 4), as x1, y1, x2, y2 in pixels."
        )
    boxes = boxes.reshape(-1, 4)
    if not (boxes.abs() < 1e6).all() or (boxes[:, 2:] < boxes[:, :2]).any():
        raise InputError(
            f"boxes[{index}] has a box that is not x1, y1, x2, y2 in pixels; convert it with `box_convert`."
        )
    return boxes
