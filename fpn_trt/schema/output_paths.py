"""Validation of the output paths of `export` and `build`. It imports no torch, so that a command fails quickly."""

import os
from pathlib import Path
from typing import Any

from fpn_trt.errors import InputError
from fpn_trt.schema.options import Options
from fpn_trt.utils.filesystem import PathLike
from fpn_trt.utils.validation import translate_validation_errors

BUNDLE_SUFFIX, ONNX_SUFFIX, ENGINE_SUFFIXES = ".fpn", ".onnx", (".engine", ".plan", ".trt")


def is_bundle(path: PathLike) -> bool:
    return Path(path).suffix.lower() == BUNDLE_SUFFIX


def is_engine(path: PathLike) -> bool:
    return Path(path).suffix.lower() in ENGINE_SUFFIXES


def is_standalone_file(value: object) -> bool:
    """Return whether `value` is the path of an ONNX file or of an engine."""
    return isinstance(value, str | os.PathLike) and (Path(value).suffix.lower() == ONNX_SUFFIX or is_engine(value))


def parse_options(**arguments: Any) -> Options:
    with translate_validation_errors("bad options"):
        return Options(**arguments)


def require_writable_path(path: PathLike, *suffixes: str) -> Path:
    """Return `path` if it can be written and ends in one of `suffixes`, if any. Its parents need not exist."""
    path = Path(path)
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"the output is {path.name!r}; expected a name that ends in {' or '.join(suffixes)}.")
    ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` can raise)
        raise InputError(f"cannot write {path}: it is a directory. Choose another path.")
    if not (os.path.isdir(ancestor) and os.access(ancestor, os.W_OK | os.X_OK)):  # noqa: PTH112
        raise InputError(f"cannot write {path}: {ancestor} is not a writable directory. Choose another path.")
    return path


def validate_export_path(path: PathLike, options: Options, *, heads: bool) -> Path:
    """Validate and return the output path of `export`."""
    path = require_writable_path(path, BUNDLE_SUFFIX, ONNX_SUFFIX, *ENGINE_SUFFIXES * bool(heads))
    if heads and not is_bundle(path):
        require_single_shape(options)
    return path


def validate_build_path(path: PathLike, options: Options, *, heads: bool, targeted: bool) -> Path:
    """Validate and return the output path of `build`. `targeted` is true if a device or architecture was passed."""
    if Path(path).suffix.lower() == ONNX_SUFFIX and not heads:
        raise InputError(
            f"the output is {Path(path).name!r}; expected a name that ends in {' or '.join(ENGINE_SUFFIXES)}. "
            "For the whole detector as an .onnx file, add --heads."
        )
    path = require_writable_path(path, *ENGINE_SUFFIXES, *[ONNX_SUFFIX] * bool(heads))
    if targeted and not is_engine(path):
        raise InputError("an .onnx file is for any device; omit architecture and device.")
    if heads:
        require_single_shape(options)
    return path


def require_single_shape(options: Options) -> None:
    if len(sizes := list(dict.fromkeys(options.shapes or ()))) > 1:
        raise InputError(
            f"shapes has {len(sizes)} sizes, and a standalone detector has one size; name one, as in "
            f"--shape {sizes[0][0]}x{sizes[0][1]}, and write a file for each."
        )
