"""Write files atomically, and validate paths before they are read."""

import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fpn_trt.errors import InputError
from fpn_trt.utils.text import escape_text

PathLike = str | os.PathLike[str]


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block ends without an exception, and is deleted otherwise."""
    partial_path = path.with_name(f"{_get_partial_prefix(path)}{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Free some space or choose another path.") from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def list_partial_files(path: Path) -> list[Path]:
    """Return the temporary files of `open_atomic(path)`, which remain if its process was killed."""
    return list(path.parent.glob(f"{glob.escape(_get_partial_prefix(path))}*.partial"))


def _get_partial_prefix(path: Path) -> str:
    return f".{path.name[:40]}."


def require_regular_file(path: Path) -> None:
    """Raise an `InputError` if `path` exists and is neither a regular file nor a directory."""
    # The methods of `Path` can raise. A regular file takes one system call.
    if not os.path.isfile(path) and os.path.exists(path) and not path.is_dir():  # noqa: PTH110, PTH113
        raise InputError(f"{escape_text(path)} is a pipe or a device, whose input may be endless; expected a file.")


def require_file(path: PathLike, description: str) -> Path:
    """Return `path` as a `Path`. If it is not a file, raise an `InputError` that calls it `description`."""
    if not os.path.isfile(path := Path(path)):  # noqa: PTH113 (`Path.is_file` can raise)
        raise InputError(f"{description} {str(path)!r:.300} is not a file; check the path.")
    return path
