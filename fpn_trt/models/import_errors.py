"""Explain why a model's library, which is installed, cannot be imported."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fpn_trt.errors import Error, InputError
from fpn_trt.utils.text import escape_text


@contextmanager
def translate_import_errors(subject: object) -> Iterator[None]:
    """Raise an `InputError` that names the cause if an import fails while the model `subject` is being loaded."""
    try:
        yield
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>")
        modules = [frame.f_globals.get("__name__", "") for frame in frames]
        packages = [name for name in dict.fromkeys(name.partition(".")[0] for name in modules) if name != "fpn_trt"]
        if isinstance(error, Error) or not packages:
            raise
        advice = f"Repair the installation of {packages[-1]}."
        if is_missing_torchscript(error):
            advice = (
                f"{packages[-1]} needs TorchScript, which torch {torch.__version__} no longer has. Use an environment "
                "with an older torch; a bundle that is exported there also runs here."
            )
            if "mmdet" in packages and "detectron2" in packages:
                advice += " MMDetection also works here if you uninstall Detectron2."
        raise InputError(
            f"cannot load {subject}: importing {' -> '.join(packages)} fails in {modules[-1]} "
            f"({type(error).__name__}: {escape_text(error):.200}). {advice}"
        ) from error


def is_missing_torchscript(error: BaseException) -> bool:
    """Return whether `error` comes from a member that `torch.jit` does not have."""
    return isinstance(error, AttributeError) and error.obj is torch.jit
