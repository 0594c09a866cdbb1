"""Format values for messages, and escape untrusted text before it is written to a terminal or a log."""

from collections.abc import Collection
from itertools import islice

MAX_ITEM_LENGTH = 120


def escape_text(value: object) -> str:
    """Return `str(value)` with line breaks, terminal codes and undecodable bytes written as escapes."""
    text = str(value)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return "1 image" or "2 images". `plural` defaults to `singular` with an s, and both may include a verb."""
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def format_list(items: Collection[object], max_count: int = 8) -> str:
    """Return the first `max_count` of `items`, escaped, truncated and comma-separated, and the count of the rest."""
    texts = map(escape_text, islice(items, max_count))
    listed = ", ".join(text if len(text) <= MAX_ITEM_LENGTH else f"{text[:MAX_ITEM_LENGTH]}..." for text in texts)
    return f"{listed} and {len(items) - max_count} more" if len(items) > max_count else listed
