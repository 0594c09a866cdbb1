"""Reject a path of the wrong type by its suffix, so that the error names the misplaced argument, not a decoder's."""

import importlib.util
import os
from pathlib import Path

from fpn_trt.errors import InputError
from fpn_trt.schema.output_paths import is_bundle, is_standalone_file

_CHECKPOINT_SUFFIXES = {".ckpt", ".pkl", ".pt", ".pth", ".safetensors"}
_TEXT_SUFFIXES = {".csv", ".json", ".txt", ".yaml", ".yml"}


def _is_checkpoint(path: Path | str) -> bool:
    return Path(path).suffix.lower() in _CHECKPOINT_SUFFIXES


def _is_model_file(path: Path | str) -> bool:
    return is_bundle(path) or is_standalone_file(path) or _is_checkpoint(path)


def check_exported_path(path: Path) -> Path:
    """Return `path`, the argument for an exported model, unless it is a directory or a checkpoint."""
    if os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` can raise)
        raise InputError(f"{path} is a directory; expected an exported model, such as best.fpn, before any images.")
    if _is_checkpoint(path):
        raise InputError(
            f"{path} is a checkpoint, not an exported model; run: fpn-trt export MODEL --weights {path} -o best.fpn"
        )
    return path


def check_images_path(path: Path | None) -> Path | None:
    """Return `path`, the argument for images, unless it is a model or a text file."""
    if path is None or os.path.isdir(path):  # noqa: PTH112
        return path
    if _is_model_file(path):
        raise InputError(
            f"{path} is a model; expected images. Only `eval` takes several models. In `verify` and `bench`, --model "
            "names the reference."
        )
    if path.suffix.lower() in _TEXT_SUFFIXES:
        raise InputError(f"{path} is a text file; expected an image, or a directory of images.")
    return path


def check_model_name(name: str | None) -> str | None:
    """Return `name`, which selects a PyTorch model, unless it is a checkpoint that cannot be MMDetection's."""
    if name and _is_checkpoint(name) and not (name.lower().endswith(".pth") and importlib.util.find_spec("mmdet")):
        raise InputError(
            f"{name} is a checkpoint, which does not store its architecture; name the model, such as "
            f"fasterrcnn_resnet50_fpn, and pass --weights {name}. One from MMDetection needs that library installed."
        )
    return name


def check_config_name(name: str | None) -> str | None:
    """Return `name`, the value of `--config`, unless it is a model file."""
    if name and _is_model_file(name):
        raise InputError(f"--config is the model file {name}; expected a YAML file. A checkpoint goes with --weights.")
    return name
