"""Read the state dict out of a checkpoint, however it was wrapped, without running code from it."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from fpn_trt.checkpoint.containers import Checkpoint, read_checkpoint
from fpn_trt.checkpoint.identify import describe_file_format, identify_framework_by_classes
from fpn_trt.checkpoint.pickle_parser import PickledObject, UnsafePickleError
from fpn_trt.checkpoint.state_dicts import find_state_dicts, select_state_dict
from fpn_trt.errors import InputError
from fpn_trt.utils.filesystem import PathLike, require_file
from fpn_trt.utils.text import escape_text, format_list

_SAVE_ADVICE = "Save only the weights: torch.save(model.state_dict(), path)."


def read_weights(path: PathLike, key: str | None = None) -> dict[str, Tensor]:
    """Return the state dict in the file `path` as CPU tensors, under the unwrapped model's parameter names.

    If the file holds several state dicts, `key` selects one. The default is the raw weights, not a moving average.
    """
    return select_weights(open_checkpoint(path), path, key)


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Return the content of the file `path` as plain data and CPU tensors."""
    path = require_file(path, "the checkpoint")
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        return Checkpoint(load_file(path), set()) if is_safetensors else read_checkpoint(path)
    except Exception as error:
        raise _make_read_error(path, error) from error


def select_weights(checkpoint: Checkpoint, path: PathLike, key: str | None) -> dict[str, Tensor]:
    """Return the result of `read_weights` for a `checkpoint` that was opened from `path`."""
    path = Path(path)
    if isinstance(checkpoint.content, dict) and "blobs" in checkpoint.content:
        raise InputError(
            f"{path} is a Caffe2 checkpoint of the first Detectron; expected one of Detectron2. If you trust it, load "
            f"it with Detectron2's `DetectionCheckpointer`, which renames its weights. {_SAVE_ADVICE}"
        )
    if state_dicts := find_state_dicts(checkpoint.content):
        return select_state_dict(state_dicts, key, path)
    raise _make_no_weights_error(path, checkpoint)


def _make_read_error(path: Path, error: Exception) -> InputError:
    if isinstance(error, PermissionError):
        return InputError(f"{path} cannot be read ({error.strerror}); check its permissions.")
    if isinstance(error, UnsafePickleError):
        return InputError(f"{path} references {escape_text(error):.200}, so opening it could run code. {_SAVE_ADVICE}")
    if file_format := describe_file_format(path):
        return InputError(f"{path} is {file_format}; expected a PyTorch detector's checkpoint.")
    return InputError(f"{path} is damaged or is not a checkpoint ({escape_text(error):.200}); copy it again.")


def _make_no_weights_error(path: Path, checkpoint: Checkpoint) -> InputError:
    content, global_names = checkpoint
    if framework := identify_framework_by_classes(sorted(global_names)):
        return InputError(f"{path} holds a model from {framework}; expected a detector's weights. {_SAVE_ADVICE}")
    if any(map(_is_module, content.values() if isinstance(content, dict) else [content])):
        return InputError(f"{path} holds a whole pickled model, and opening that would run code. {_SAVE_ADVICE}")
    summary = (
        f"the keys [{format_list(list(map(repr, content)))}]"
        if isinstance(content, dict)
        else f"a {_get_type_name(content)}"
    )
    message = f"{path} holds {summary}; expected a state dict, or a dict that holds one."
    if global_names:
        names = escape_text(", ".join(sorted(global_names)))
        message += f" Objects other than dense tensors are skipped, since building them could run code ({names:.200})."
    return InputError(message)


def _is_module(value: object) -> bool:
    return isinstance(value, PickledObject) and isinstance(value.state, dict) and "_modules" in value.state


def _get_type_name(value: object) -> str:
    return escape_text(value.name) if isinstance(value, PickledObject) else type(value).__name__
