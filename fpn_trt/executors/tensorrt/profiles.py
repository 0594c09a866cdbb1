"""An engine's optimization profiles: the shapes that it accepts, and those that it is tuned for."""

import logging
from dataclasses import dataclass

from fpn_trt.errors import InputError
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Shape, Size

log = logging.getLogger(__name__)
MIN_DIM = 32  # The default minimum height and width of a dynamic profile.
COMMON_RATIOS = [(3, 5), (3, 4), (2, 3), (9, 16)]  # Height to width, of landscape photos and video.
SATURATING_PIXEL_COUNT = 500_000  # From this size, tuned batches of one image are faster than one untuned batch.
MAX_ELEMENTS = 2**31 - 1  # Of one tensor, in TensorRT 10.8.

type ShapeRange = tuple[Shape, Shape, Shape]  # TensorRT's min, opt and max, each (batch, height, width).


@dataclass(frozen=True)
class Profiles:
    """An optional `dynamic` profile, followed by one static profile for each shape in `static_shapes`."""

    dynamic: ShapeRange | None
    static_shapes: tuple[Shape, ...] = ()

    @classmethod
    def choose(
        cls,
        preprocessing: Preprocessing,
        options: Options,
        max_elements_per_pixel: float,
        *,
        prefer_static: bool,
        dynamic: bool = True,
    ) -> "Profiles":
        """Choose profiles that cover the output of `preprocessing` and `options.shapes`.

        TensorRT for RTX builds a static profile in under a second and runs it much faster than a dynamic one, so
        `prefer_static` adds profiles for common sizes. TensorRT spends minutes on each and gains little, so it gets
        only
        `options.shapes`. `max_elements_per_pixel` is the largest tensor's element count per input pixel, which limits
        the batch size.
        """

        def get_max_batch(size: Size) -> int:
            return max(
                1, min(options.max_batch, int(MAX_ELEMENTS / (1.1 * max_elements_per_pixel * size[0] * size[1])))
            )

        common_sizes = [preprocessing.get_padded_size_for_ratio(*ratio) for ratio in COMMON_RATIOS]
        requested_sizes = _get_requested_sizes(preprocessing, options)
        tuned_sizes = requested_sizes or (common_sizes if prefer_static else [])
        tuned = [(1, *size) for size in tuned_sizes] + [(get_max_batch(size), *size) for size in requested_sizes]

        # Both bounds come from one list that includes the optimum, so min <= opt <= max in each dimension.
        optimal_size = (tuned_sizes or common_sizes)[0]
        heights, widths = zip(preprocessing.get_max_padded_size(), optimal_size, *tuned_sizes, strict=True)
        min_size, max_size = (min(heights), min(widths)), (max(heights), max(widths))
        if not preprocessing.has_static_shape:
            min_dim = min(MIN_DIM, *min_size)
            min_size = min_dim, min_dim
        shape_range = (1, *min_size), (1, *optimal_size), (get_max_batch(max_size), *max_size)
        return cls(shape_range if dynamic else None, tuple(dict.fromkeys(tuned)))

    @property
    def optimal_shape(self) -> Shape:
        """The shape that the first profile is tuned for."""
        return self.static_shapes[0] if self.dynamic is None else self.dynamic[1]

    def get_shape_ranges(self) -> list[ShapeRange]:
        """Return the (min, opt, max) shapes of each profile, in the engine's order."""
        return [*filter(None, [self.dynamic]), *((shape, shape, shape) for shape in self.static_shapes)]

    def get_profile_index(self, shape: Shape) -> int:
        """Return the index of the static profile for `shape`, or else of the dynamic one."""
        return self.static_shapes.index(shape) + bool(self.dynamic) if shape in self.static_shapes else 0

    def is_in_dynamic_range(self, size: Size) -> bool:
        """Return whether there is a dynamic profile that accepts this (height, width)."""
        return self.dynamic is not None and all(
            min_dim <= dim <= max_dim
            for min_dim, dim, max_dim in zip(self.dynamic[0][1:], size, self.dynamic[2][1:], strict=True)
        )

    def choose_batch_size(self, count: int, size: Size) -> int:
        """Return how many of `count` images of `size` to run at once. Raises `InputError` if no profile fits."""
        if (count, *size) in self.static_shapes:
            return count
        assert self.dynamic is not None
        height, width = size
        (_, min_height, min_width), _, (max_batch, max_height, max_width) = self.dynamic
        if not self.is_in_dynamic_range(size):
            raise InputError(
                f"input is {height}x{width}, but this engine takes {min_height}x{min_width} to "
                f"{max_height}x{max_width}; add ({height}, {width}) to shapes=, or use backend='auto'."
            )
        return (
            1
            if (1, *size) in self.static_shapes and height * width >= SATURATING_PIXEL_COUNT
            else min(count, max_batch)
        )


def _get_requested_sizes(preprocessing: Preprocessing, options: Options) -> list[Size]:
    """Return `options.shapes`. A graph that was traced at a static shape takes no other, so that size replaces them."""
    if not (preprocessing.has_static_shape and options.shapes):
        return list(options.shapes or ())
    padded_size = preprocessing.get_max_padded_size()
    if set(options.shapes) != {padded_size}:
        log.warning(
            "shapes=%s has a (height, width) that the model never produces with %s. The engine is tuned for %s "
            "instead.",
            list(options.shapes),
            f"square_size={preprocessing.square_size}"
            if preprocessing.square_size
            else f"fixed_size={preprocessing.fixed_size}, which is (width, height)",
            padded_size,
        )
    return [padded_size]
