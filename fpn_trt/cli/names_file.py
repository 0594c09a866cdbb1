"""Read the file that `--class-names` may name."""

import os

from fpn_trt.errors import InputError
from fpn_trt.utils.filesystem import require_file

MAX_FILE_BYTES = 16 << 20
_FILE_SUFFIXES = (".txt", ".names", ".csv")
_STRUCTURED_SUFFIXES = (".json", ".yaml", ".yml")  # Split at commas, these would give plausible but wrong names.


def is_names_file(value: str) -> bool:
    """Return whether `value` names an existing file, or has no separator and the suffix of a file."""
    has_file_suffix = value.lower().endswith(_FILE_SUFFIXES + _STRUCTURED_SUFFIXES)
    return os.path.isfile(value) or (has_file_suffix and not {",", "\n"} & set(value))  # noqa: PTH113 (it can raise)


def read_names_file(value: str) -> str:
    """Return the text of the file at the path `value`."""
    path = require_file(value, "--class-names")
    expected = "expected a UTF-8 text file with one name on each line"
    if value.lower().endswith(_STRUCTURED_SUFFIXES):
        raise InputError(f"--class-names is the {path.suffix} file {path}; {expected}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"--class-names file {path} exceeds {MAX_FILE_BYTES >> 20} MiB; {expected}.")
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"--class-names file {path} cannot be read ({error}); {expected}.") from None
