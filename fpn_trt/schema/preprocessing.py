"""The resizing, normalization and padding of a detector's input."""

import math
import operator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, WrapValidator, model_validator

from fpn_trt.errors import InputError
from fpn_trt.schema.fields import STRICT_NUMBER, Pixels, Positive, optional_field
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.arithmetic import ceil_div
from fpn_trt.utils.validation import MAX_DIM_SIZE, MAX_INPUT_PIXELS, FrozenModel, check_pixel_count

MAX_DIVISOR = 1024
NO_SIZE_LIMIT = 2**31 - 1  # As `max_size`: only `min_size` determines the scale.
_UNLIMITED_PROFILE_RATIO = 2  # With `NO_SIZE_LIMIT`, the largest aspect ratio that an engine's dynamic profile covers.
_MAX_SQUARE_SIZE = math.isqrt(MAX_INPUT_PIXELS)
_ALLOW_NO_SIZE_LIMIT = WrapValidator(
    lambda value, validate: value if isinstance(value, int) and value == NO_SIZE_LIMIT else validate(value)
)


class Preprocessing(FrozenModel):
    """The conversion of images in [0, 1] to the backbone's input: resizing, normalization and zero padding."""

    resize: bool = True
    min_size: Pixels = 800
    max_size: Annotated[Pixels, _ALLOW_NO_SIZE_LIMIT] = 1333
    # (width, height), as in torchvision.
    fixed_size: Annotated[tuple[Pixels, Pixels], AfterValidator(check_pixel_count)] | None = None
    divisor: Annotated[int, Field(gt=0, le=MAX_DIVISOR), STRICT_NUMBER] = 32
    mean: Annotated[tuple[float, ...], Field(min_length=1, max_length=256)] = (0.485, 0.456, 0.406)
    std: tuple[Positive, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False  # The backbone takes the channels in reverse order, which `mean` and `std` then follow.
    # Of the resized height and width. "nearest" has Detectron2's order of operations, and "half up" that of "down".
    rounding: Literal["down", "nearest", "half up"] = "down"
    antialias: bool = False  # Whether the filter is Pillow's bilinear one, which widens as an image shrinks.
    white: Positive = 1.0  # The divisor of float pixels. uint8 pixels are divided by 255.
    # Whether uint8 images get Pillow's resize for LA and RGBA: its filter, on colors premultiplied by the last channel.
    # It is stored only if true, so the manifests and metadata of other models do not have it.
    premultiply_alpha: Annotated[bool, Field(exclude_if=operator.not_)] = False
    # If set, every batch is padded to this height and width, before `divisor` applies. It is stored only if set.
    square_size: Annotated[Annotated[Pixels, Field(le=_MAX_SQUARE_SIZE)] | None, Field(exclude_if=operator.not_)] = None
    # If set, the square counts as part of the image: it is filled with this color, which has the scale and the channel
    # order of `mean`, and boxes are clipped to it.
    square_color: tuple[float, ...] | None = optional_field(None)
    fixed_point: bool = optional_field(False)  # Whether uint8 images get OpenCV's bilinear resize, which gives bytes.

    @model_validator(mode="after")
    def _check_channel_count(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError(f"the lengths of mean and std are {len(self.mean)} and {len(self.std)}; expected equal")
        if self.antialias and self.channels > 3:
            raise ValueError(f"antialias=True supports at most 3 channels, but mean has {self.channels}")
        if self.premultiply_alpha and (self.channels not in (2, 4) or self.bgr):
            raise ValueError(
                f"premultiply_alpha=True requires 2 or 4 channels and bgr=False, but mean has length {self.channels} "
                f"and bgr={self.bgr}"
            )
        if self.fixed_point and (self.antialias or self.premultiply_alpha):
            raise ValueError("fixed_point=True requires antialias=False and premultiply_alpha=False")
        return self

    @model_validator(mode="after")
    def _check_square_color(self) -> Self:
        if self.square_color is None:
            return self
        if len(self.square_color) != self.channels or not self.square_size or self.square_size % self.divisor:
            raise ValueError(
                f"square_color={self.square_color} requires {self.channels} values, and a square_size that is a "
                f"multiple of divisor={self.divisor}, but square_size={self.square_size}"
            )
        return self

    @model_validator(mode="after")
    def _check_resized_area(self) -> Self:
        """Limit the size that even a tiny image is enlarged to. One large limit alone does not enlarge it."""
        length = min(self.min_size, self.max_size)
        if self.resize and not self.fixed_size and length * length > MAX_INPUT_PIXELS:
            raise ValueError(
                f"min_size={self.min_size} and max_size={self.max_size} resize a square image to {length}x{length}; "
                "expected at most 8192x8192. Lower one of them, and run larger images in tiles"
            )
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def normalized_padding(self) -> tuple[float, ...] | None:
        """Each channel of `square_color` after normalization, or None if the padding is zeros."""
        if self.square_color is None:
            return None
        channels = zip(self.square_color, self.mean, self.std, strict=True)
        return tuple((value - mean) / std for value, mean, std in channels)

    def get_clipping_size(self, resized_size: Size) -> Size:
        """Return the (height, width) that the boxes of an image of `resized_size` are clipped to."""
        return self.get_padded_size([resized_size]) if self.square_color else resized_size

    @property
    def has_static_shape(self) -> bool:
        """Whether all images give the same padded size, so that the backbone is traced at that size only."""
        return bool(self.fixed_size or self.square_size)

    def get_resized_size(self, height: int, width: int) -> Size:
        """Return the (height, width) of an image after resizing and before padding."""
        if not self.resize:
            return height, width
        if self.fixed_size:
            return self.fixed_size[1], self.fixed_size[0]
        size = (self._resize_rounding_to_nearest if self.rounding == "nearest" else self._resize_by_scale)(
            height, width
        )
        if min(size) == 0:
            raise InputError(
                f"a {height}x{width} image resizes to {size[0]}x{size[1]}; expected an aspect ratio below "
                f"max_size={self.max_size}. Crop or tile it."
            )
        if self.max_size == NO_SIZE_LIMIT and max(size) > MAX_DIM_SIZE:
            raise InputError(
                f"a {height}x{width} image resizes to {size[0]}x{size[1]}, since max_size sets no limit; expected at "
                f"most {MAX_DIM_SIZE} in each dimension. Crop or tile it, or set max_size."
            )
        return size

    def _resize_by_scale(self, height: int, width: int) -> Size:
        scale = min(self.min_size / min(height, width), self.max_size / max(height, width))
        offset = 0.5 if self.rounding == "half up" else 0.0
        return int(height * scale + offset), int(width * scale + offset)

    def _resize_rounding_to_nearest(self, height: int, width: int) -> Size:
        """Follow Detectron2's order of operations, which decides how a length that ends in .5 rounds."""
        long_edge = self.min_size / min(height, width) * max(height, width)
        scale = min(1.0, self.max_size / long_edge)
        edges = int(self.min_size * scale + 0.5), int(long_edge * scale + 0.5)
        return edges if height < width else edges[::-1]

    def get_padded_size(self, sizes: list[Size]) -> Size:
        """Return the (height, width) of the batch that holds resized images of `sizes`."""
        height, width = map(max, zip(*sizes, strict=True))
        if self.square_size:
            length = ceil_div(self.square_size, self.divisor) * self.divisor
            if max(height, width) > length:
                raise InputError(
                    f"an image is {height}x{width} after resizing, but this model pads to a square of {length}; "
                    f"expected at most {length}x{length}. Set max_size to {length} or less."
                )
            return length, length
        return ceil_div(height, self.divisor) * self.divisor, ceil_div(width, self.divisor) * self.divisor

    def get_padded_size_for_ratio(self, height: int, width: int) -> Size:
        """Return the padded size for the aspect ratio `height`:`width`, as if `resize` were true."""
        if self.square_size:
            return self.get_max_padded_size()
        resizing = self.model_copy(update={"resize": True})
        return self.get_padded_size([resizing.get_resized_size(1000 * height, 1000 * width)])

    def get_max_padded_size(self) -> Size:
        """Return the padded size that no resized batch exceeds or, with `NO_SIZE_LIMIT`, that common ones do not."""
        if self.square_size:
            return self.get_padded_size([(1, 1)])
        length = _UNLIMITED_PROFILE_RATIO * self.min_size if self.max_size == NO_SIZE_LIMIT else self.max_size
        return self.get_padded_size([self.get_resized_size(1, 1) if self.fixed_size else (length, length)])
