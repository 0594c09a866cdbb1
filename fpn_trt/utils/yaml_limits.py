"""Limit a YAML document's size before it is constructed, since a few aliases can expand to billions of values."""

import yaml

from fpn_trt.errors import InputError
from fpn_trt.utils.filesystem import PathLike

MAX_VALUES, MAX_DEPTH = 200_000, 50
CHARACTERS_PER_VALUE = 64  # A long scalar counts as several values, since an alias can repeat it.


def make_yaml_error(path: PathLike, error: Exception) -> InputError:
    """Return the `InputError` that reports the parse `error` in the file `path`."""
    return InputError(f"{path} is not valid YAML: {error}. Save it as UTF-8, indented with spaces.")


def check_yaml_limits(text: str | bytes) -> None:
    """Raise a `yaml.YAMLError` if `text` is not YAML, or exceeds `MAX_VALUES` or `MAX_DEPTH` with aliases expanded."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # Each one's anchor, and `value_count` at its start.
    for event in yaml.parse(text, yaml.SafeLoader):
        value_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.ScalarEvent):
            value_count += (extra_count := len(event.value) // CHARACTERS_PER_VALUE)
            anchor_sizes[event.anchor] = 1 + extra_count
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if value_count > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            raise yaml.YAMLError(f"it has more than {MAX_VALUES} values or {MAX_DEPTH} levels, counting its aliases")
