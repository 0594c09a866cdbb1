"""The tiling options, and the grid of tiles that they give for one image."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from fpn_trt.data.geo.raster import Window
from fpn_trt.errors import InputError
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.text import format_count
from fpn_trt.utils.validation import MAX_DIM_SIZE, FrozenModel, translate_validation_errors

DEFAULT_OVERLAP = 0.2


class TilingOptions(FrozenModel):
    """The tiling and raster options of `predict`. Without `tile`, an image is one tile."""

    tile: Annotated[int, Field(ge=32, le=MAX_DIM_SIZE)] | None = None
    overlap: Annotated[float, Field(ge=0, le=0.75)] | None = None  # A fraction of `tile`.
    bands: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1)] | None = None
    value_range: tuple[float, float] | None = None

    @field_validator("overlap", mode="before")
    @classmethod
    def _reject_pixel_overlap(cls, value: Any) -> Any:
        if isinstance(value, int | float) and value >= 1:
            raise ValueError("expected a fraction of the tile size from 0 to 0.75, such as 0.2, and not pixels")
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.overlap is not None and self.tile is None:
            raise ValueError(f"overlap={self.overlap} requires tile; pass tile, or omit overlap")
        if self.value_range and self.value_range[0] >= self.value_range[1]:
            raise ValueError(f"value_range is {self.value_range}; expected (black, white) with black < white")
        return self

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Validate `options`, and raise `InputError` for an invalid one."""
        with translate_validation_errors("invalid options"):
            return cls(**options)

    @property
    def needs_raster(self) -> bool:
        return bool(self.bands or self.value_range)

    def check_band_count(self, channels: int) -> None:
        """Raise `InputError` unless `bands` fits a model with `channels` input channels."""
        if self.bands and len(self.bands) != channels and (len(self.bands), channels) != (1, 3):
            raise InputError(
                f"bands={self.bands} has {format_count(len(self.bands), 'entry', 'entries')}, but the model takes "
                f"{format_count(channels, 'channel')}; pass {format_count(channels, 'band')}."
            )


class TileGrid:
    """Equally sized tiles in row-major order. The last tile of a row or column is shifted to end at the border."""

    def __init__(self, size: Size, tiling: TilingOptions) -> None:
        tile_size = tiling.tile or max(size)
        stride = tile_size - round(tile_size * (DEFAULT_OVERLAP if tiling.overlap is None else tiling.overlap))
        self.size, self.tile_size = size, (min(tile_size, size[0]), min(tile_size, size[1]))
        self.row_offsets, self.column_offsets = (
            [*range(0, length - tile_size, stride), max(0, length - tile_size)] for length in size
        )

    def __len__(self) -> int:
        return len(self.row_offsets) * len(self.column_offsets)

    def get_window(self, first: int, last: int | None = None) -> Window:
        """Return the window of tile `first`, or of the rectangle of tiles from index `first` to index `last`."""
        top, left = self._get_origin(first)
        last_top, last_left = self._get_origin(first if last is None else last)
        return Window(top, left, last_top - top + self.tile_size[0], last_left - left + self.tile_size[1])

    def _get_origin(self, index: int) -> tuple[int, int]:
        row, column = divmod(index, len(self.column_offsets))
        return self.row_offsets[row], self.column_offsets[column]
