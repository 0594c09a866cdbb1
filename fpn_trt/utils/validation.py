"""Validated immutable data: the base class of options, configs and manifests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from fpn_trt.errors import Error, InputError
from fpn_trt.utils.aliases import Size

MAX_DIM_SIZE = 16384
MAX_INPUT_PIXELS = 8192 * 8192  # Of a configured network input. An FP32 RGB image of this size takes 768 MiB.
_MAX_REPORTED_ERRORS = 5


def check_pixel_count(size: Size) -> Size:
    """Return `size`, or raise a `ValueError` if its area exceeds `MAX_INPUT_PIXELS`."""
    if size[0] * size[1] > MAX_INPUT_PIXELS:
        raise ValueError(f"expected at most {MAX_INPUT_PIXELS:,} pixels, which is 8192x8192")
    return size


DimSize = Annotated[int, Field(gt=0, le=MAX_DIM_SIZE)]
InputSize = Annotated[tuple[DimSize, DimSize], AfterValidator(check_pixel_count)]
UnitFloat = Annotated[float, Field(ge=0, le=1)]


class FrozenModel(BaseModel):
    """An immutable pydantic model in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace_field(self, path: str, value: Any, name: str | None = None) -> Self:
        """Return a validated copy with `value` at a dotted `path`, such as "detections.limit".

        `name` is the setting's name in the error message, if it is not the last key of `path`.
        """
        fields = section = self.model_dump()
        *parent_keys, key = path.split(".")
        for parent_key in parent_keys:
            section = section[parent_key]
        section[key] = value
        with translate_validation_errors(f"cannot set {name or key}"):
            return self.model_validate(fields)


@contextmanager
def translate_validation_errors(what: str, kind: type[Error] = InputError) -> Iterator[None]:
    """Convert a `ValidationError` to the class `kind`. The message is `what`, then each key, value and constraint."""
    try:
        yield
    except ValidationError as error:
        messages = map(_format_error, error.errors()[:_MAX_REPORTED_ERRORS])
        raise kind(f"{what}: {'; '.join(messages)}.") from None


def _format_error(details: Any) -> str:
    """Return the message for one item of `ValidationError.errors()`."""
    key = ".".join(f"{part!s:.80}" for part in details["loc"]) or "the content"
    match details["type"]:
        case "extra_forbidden":
            return f"unknown key {key!r}; remove it or correct its spelling"
        case "missing":
            return f"{key} is missing"
        case "value_error" if isinstance(details["input"], dict):  # From a model validator, which names its fields.
            return str(details["ctx"]["error"]).rstrip(".")
        case _:
            return f"{key} is {details['input']!r:.60} ({details['msg']})"
