"""Constrained field types that the spec and the overrides share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from fpn_trt.utils.validation import DimSize


def _require_number(value: Any) -> Any:
    if isinstance(value, str | bytes | bool):
        raise ValueError("expected a number")
    return value


def _require_utf8(name: str) -> str:
    if name.encode(errors="replace").decode() != name:
        raise ValueError("expected UTF-8 text; convert the names to that encoding")
    return name


def optional_field(default: Any, **constraints: Any) -> Any:
    """Return a field that is stored only if it is not `default`, so that files which do not need it stay the same."""
    return Field(default, exclude_if=lambda value: value == default, **constraints)


STRICT_NUMBER = BeforeValidator(_require_number)
Threshold = Annotated[float, Field(ge=0, le=1), STRICT_NUMBER]
Count = Annotated[int, Field(gt=0, le=1_000_000), STRICT_NUMBER]
Pixels = Annotated[DimSize, STRICT_NUMBER]
Positive = Annotated[float, Field(gt=0), STRICT_NUMBER]
ClassName = Annotated[str, AfterValidator(_require_utf8)]
