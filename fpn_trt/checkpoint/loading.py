"""Load a state dict into a model, and describe what does not fit."""

import re

from torch import Tensor, nn

from fpn_trt.checkpoint.state_dicts import is_counter_key
from fpn_trt.errors import InputError
from fpn_trt.utils.text import format_list

_MAX_LISTED_KEYS = 4


def require_no_key(key: str | None) -> None:
    """Raise an `InputError` if `key` selects a state dict, for a model that has no checkpoint."""
    if key is not None:
        raise InputError(f"key is {key!r:.80}, but there is no checkpoint to choose from; pass one as weights.")


def load_and_describe_mismatch(model: nn.Module, state_dict: dict[str, Tensor], *, assign: bool = False) -> str:
    """Load `state_dict`, and return a description of the keys that do not fit, or "" if all do.

    It loads instead of comparing keys, because torchvision's modules rename keys from before 0.13 as they load.
    """
    try:
        missing, unexpected = model.load_state_dict(dict(state_dict), strict=False, assign=assign)
    except RuntimeError as error:
        if keys := re.findall(r"size mismatch for (\S+):", str(error)):
            return f"the shapes differ for {format_list(keys, _MAX_LISTED_KEYS)}"
        keys = re.findall(r'parameter named "(\S+)"', str(error))
        return f"the dtypes cannot be converted for {format_list(keys, _MAX_LISTED_KEYS)}"
    mismatches = {"it lacks": [key for key in missing if not is_counter_key(key)], "it also has": unexpected}
    return "; ".join(f"{label} {format_list(keys, _MAX_LISTED_KEYS)}" for label, keys in mismatches.items() if keys)
