"""Find the state dicts in a loaded checkpoint, such as a model's and its moving average's, and select one."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from fpn_trt.errors import InputError
from fpn_trt.utils.text import format_list

log = logging.getLogger(__name__)
type StateDict = dict[str, Tensor]
_TOP_LEVEL_NAME = "top"  # The name of a state dict that is under no key and has no prefix.
# The keys under which training scripts store the raw weights, most likely first. When Lightning averages weights, it
# saves the average as "state_dict" and the raw weights as "current_model_state".
_RAW_KEYS = (
    *("current_model_state", _TOP_LEVEL_NAME, "model", "state_dict"),
    *("model_state_dict", "model_state", "net", "module"),
)
_AVERAGED_PATTERN = re.compile(r"(?<![a-z])(ema|swa|avg|averag|shadow)|EMA|Ema")
_COUNTER_NAMES = {"total_ops", "total_params", "n_averaged", "num_updates"}  # From profilers and weight averaging.
_HEAD_PREFIXES = ("rpn.", "roi_heads.", "head.")
_MAX_LISTED_NAMES = 16
_MAX_DEPTH = 4
_MAX_VISITS = 8  # For each dict. A small file can reference one large dict through millions of paths.
_MAX_PREFIXES = 64  # Of backbones in one dict. Each key is compared with each prefix.


def is_counter_key(key: str) -> bool:
    """Return whether the state dict entry `key` is a counter that a profiler or weight averaging added."""
    return key.rpartition(".")[2] in _COUNTER_NAMES


def find_state_dicts(content: object) -> dict[str, StateDict]:
    """Return each state dict in `content` by name: its key path and its tensors' prefix, joined by dots."""
    state_dicts = {}
    for key_path, tensors in _iterate_tensor_dicts(content, (), Counter()):
        for prefix, state_dict in _split_by_prefix(tensors).items():
            state_dicts[".".join([*key_path, prefix]).strip(".") or _TOP_LEVEL_NAME] = state_dict
    detectors = {
        name: state for name, state in state_dicts.items() if any(key.startswith("backbone.") for key in state)
    }
    return detectors or state_dicts  # If there is a detector, the state of a loss or a metric is not a candidate.


def select_state_dict(state_dicts: dict[str, StateDict], key: str | None, path: Path) -> StateDict:
    """Return the state dict whose name is or contains `key`, or the raw weights if `key` is None."""
    all_names = format_list(list(map(repr, state_dicts)), _MAX_LISTED_NAMES)
    if key is not None:
        matches = [key] if key in state_dicts else [name for name in state_dicts if f".{key}." in f".{name}."]
        if len(matches) != 1:
            raise InputError(
                f"key is {key!r:.80}, but {path} holds the state dicts {all_names}; name exactly one of them."
            )
        return state_dicts[matches[0]]
    raw_names = [name for name in state_dicts if not _AVERAGED_PATTERN.search(name)] or list(state_dicts)
    best_rank = min(map(_rank_name, raw_names))
    selected, *tied_names = (name for name in raw_names if _rank_name(name) == best_rank)
    if tied_names:
        raise InputError(f"{path} holds several sets of weights, {all_names}; choose one with key= (--key).")
    if other_names := [repr(name) for name in state_dicts if name != selected]:
        log.warning(
            "Loading the weights %r. Choose with key= (--key) to load %s.",
            selected,
            format_list(other_names, _MAX_LISTED_NAMES),
        )
    return state_dicts[selected]


def _rank_name(name: str) -> list[int]:
    """Return a sort key that is lowest for the name most likely to denote the raw weights."""
    return [_RAW_KEYS.index(part) if part in _RAW_KEYS else len(_RAW_KEYS) for part in name.split(".")]


def _iterate_tensor_dicts(
    value: object, key_path: tuple[str, ...], visit_counts: Counter[int]
) -> Iterator[tuple[tuple[str, ...], StateDict]]:
    """Yield each nested dict of named tensors with its key path. Integer keys, as in an optimizer, are skipped."""
    if not isinstance(value, Mapping) or len(key_path) > _MAX_DEPTH or visit_counts[id(value)] >= _MAX_VISITS:
        return
    visit_counts[id(value)] += 1
    named_items = {key: item for key, item in value.items() if isinstance(key, str)}
    tensors = {key: item for key, item in named_items.items() if isinstance(item, Tensor)}
    # A tensor among other values, such as the last loss, forms a state dict only if its key is a dotted name.
    if tensors and (len(tensors) == len(value) or any("." in key for key in tensors)):
        yield (
            key_path,
            {_strip_wrapper_names(key): tensor for key, tensor in tensors.items() if not is_counter_key(key)},
        )
    if visit_counts[id(value)] == 1:
        for key, item in named_items.items():
            yield from _iterate_tensor_dicts(item, (*key_path, key), visit_counts)


def _split_by_prefix(state_dict: StateDict) -> dict[str, StateDict]:
    """Split `state_dict` by the prefixes of its detectors, which a training module holds as attributes."""
    matches = (re.match(r"(|.*?\.)backbone\.", key) for key in state_dict)
    prefixes = sorted({match[1] for match in matches if match}, key=lambda prefix: (len(prefix), prefix))
    if len(prefixes) > _MAX_PREFIXES:
        raise InputError(
            f"the checkpoint has {len(prefixes)} backbones in one state dict; expected at most {_MAX_PREFIXES}. "
            "Save one detector's state dict alone."
        )
    prefixes_with_heads = [
        prefix
        for prefix in prefixes
        if any(key.startswith(prefix + head) for head in _HEAD_PREFIXES for key in state_dict)
    ]
    groups: dict[str, StateDict] = {prefix: {} for prefix in prefixes_with_heads or prefixes or [""]}
    for key, tensor in state_dict.items():
        if matching_prefixes := [prefix for prefix in groups if key.startswith(prefix)]:
            longest_prefix = matching_prefixes[-1]
            groups[longest_prefix][key.removeprefix(longest_prefix)] = tensor
    return groups


def _strip_wrapper_names(key: str) -> str:
    """Remove from `key` the components that DDP, `AveragedModel` and `torch.compile` add, at any depth."""
    return ".".join(part for part in key.split(".") if part not in ("module", "_orig_mod"))
