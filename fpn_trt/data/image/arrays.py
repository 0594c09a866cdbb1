"""View a tensor, a NumPy array or a PIL image as (channels, height, width), without copying its pixels."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fpn_trt.data.image import pillow_formats, pixels
from fpn_trt.errors import InputError
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.text import escape_text, format_count

AnyImage = Tensor | np.ndarray | Image.Image
_TORCH_DTYPES: tuple[np.dtype, ...] = tuple(map(np.dtype, (np.uint8, np.float16, np.float32, np.float64)))


class ImageView(NamedTuple):
    """An image in its own memory layout.

    Torch has no negative strides, which `frame[..., ::-1]` and `np.rot90` make. So `data` has only positive strides,
    and `flip_dims` are the dimensions still to be reversed, which a GPU does far faster than the host.
    """

    data: Tensor
    flip_dims: tuple[int, ...] = ()

    @property
    def size(self) -> Size:
        return self.data.shape[1], self.data.shape[2]

    def crop(self, top: int, left: int, height: int, width: int) -> "ImageView":
        """Return a crop, given in the coordinates of the flipped image, without copying."""
        top = self.size[0] - top - height if 1 in self.flip_dims else top
        left = self.size[1] - left - width if 2 in self.flip_dims else left
        return self._replace(data=self.data[:, top : top + height, left : left + width])

    def to_tensor(self) -> Tensor:
        """Return the (channels, height, width) image, which is a copy if there are `flip_dims`."""
        return self.data.flip(self.flip_dims) if self.flip_dims else self.data


def as_image_view(image: object, name: str, channels: int | None = None) -> ImageView:
    """Validate `image` for a model that takes `channels`, or any number if None. One gray channel may stand for three.

    A tensor is (channels, height, width). An array is (height, width, channels), or (height, width) if it is gray.
    """
    if isinstance(image, Tensor):
        if image.ndim != 3 or not _is_valid_shape(image.shape[0], image.numel(), channels):
            raise InputError(
                f"{name} has shape {tuple(image.shape)}; expected ({channels or 'channels'}, height, width), "
                "with 1 to 2^31 values. Move the channels first with `.permute(2, 0, 1)`, and drop any alpha."
            )
        if not image.is_floating_point() and image.dtype != torch.uint8:
            raise _make_dtype_error(name, image.dtype)
        return ImageView(image.detach() if image.requires_grad else image)
    if isinstance(image, np.ndarray):
        return _view_array(image, name, channels)
    if isinstance(image, Image.Image):
        return _view_pil_image(image, name, channels)
    hint = (
        "OpenCV gives None for a file or frame that it could not read."
        if image is None
        else "Read a file with `fpn_trt.data.photos.read`."
    )
    raise InputError(f"{name} is a {type(image).__name__}; expected a tensor, a NumPy array or a PIL image. {hint}")


def _is_valid_shape(actual_channels: int, value_count: int, channels: int | None) -> bool:
    return 0 < value_count < 2**31 and (channels in (None, actual_channels) or (actual_channels, channels) == (1, 3))


def _make_dtype_error(name: str, dtype: object) -> InputError:
    return InputError(f"{name} is {dtype}; expected uint8, or floats in [0, 1]. Convert it first.")


def _view_array(source: np.ndarray, name: str, channels: int | None) -> ImageView:
    array = np.asarray(source[..., None] if source.ndim == 2 else source)
    if array.ndim != 3 or not _is_valid_shape(array.shape[2], array.size, channels):
        raise InputError(
            f"{name} is an array of shape {source.shape}; expected (height, width, {channels or 'channels'}), with "
            "1 to 2^31 values. Move the channels last with `.transpose(1, 2, 0)`, and drop any alpha with `[..., :3]`."
        )
    if array.dtype != np.uint8:
        if array.dtype.kind != "f":
            raise _make_dtype_error(name, array.dtype)
        if array.dtype not in _TORCH_DTYPES or not (array.flags.writeable and array.flags.aligned):
            array = array.astype(np.float32)
    array = array.transpose(2, 0, 1)
    flips = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    array = np.flip(array, flips) if flips else array
    if not array.flags.writeable:  # Torch warns of these, as from `np.frombuffer`, but nothing writes to uint8 images.
        interface = array.__array_interface__
        array = np.asarray(
            SimpleNamespace(owner=array, __array_interface__=interface | {"data": (interface["data"][0], 0)})
        )
    return ImageView(torch.from_numpy(array), flips)


def _view_pil_image(pil_image: Image.Image, name: str, channels: int | None) -> ImageView:
    """Return what a viewer shows. A model that does not take three channels gets the bands of `pil_image`."""
    try:
        pil_image.load()
        orientation = pillow_formats.get_orientation(pil_image)
    except Exception as error:  # Pillow decodes lazily, and each decoder has its own exception classes.
        raise InputError(f"{name} cannot be decoded ({escape_text(error)}); open an intact copy of it.") from error
    if channels in (None, 3) or (channels == 1 and Image.getmodebase(pil_image.mode) == "L"):
        rgb_array, _ = pixels.convert_samples(pillow_formats.get_samples(pil_image), name)
        image = pixels.to_tensor(rgb_array)[:channels]
    elif len(pil_image.getbands()) == channels > 1:
        image = _view_array(np.asarray(pil_image), name, channels).data
    else:
        raise InputError(
            f"{name} is a PIL image in mode {pil_image.mode}; expected {format_count(channels, 'channel')}, "
            "as the model has. Convert it, or pass an array."
        )
    return as_image_view(pixels.apply_orientation(image, orientation), name, channels)
