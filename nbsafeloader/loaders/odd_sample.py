"""The sample that is not like the others of its batch."""

from __future__ import annotations

import collections
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

_MOST_PARTS = 200
_MOST_NAMED = 3


def describe(samples: list[Any], names: list[str]) -> str | None:
    """The first part in which they differ, and who is in the minority there."""
    if len(samples) != len(names):
        return None
    forms = [dict(itertools.islice(_forms(sample, ""), _MOST_PARTS)) for sample in samples]
    for path in dict.fromkeys(path for form in forms for path in form):
        found = [form.get(path, "nothing") for form in forms]
        usual, count = collections.Counter(found).most_common(1)[0]
        odd = [
            f"{name} has {form}" for name, form in zip(names, found, strict=True) if form != usual
        ]
        if odd:
            more = f" and {len(odd) - _MOST_NAMED} more differ" * (len(odd) > _MOST_NAMED)
            rest = f"{count} others have" if count > 1 else f"{names[found.index(usual)]} has"
            at = f" at {path}" * bool(path)
            return f"{', '.join(odd[:_MOST_NAMED])}{more}{at}, where {rest} {usual}"
    return None


def _forms(value: Any, path: str) -> Iterator[tuple[str, str]]:
    parts: Any = ()
    if isinstance(value, numbers.Number):
        yield path, "a number"
    elif hasattr(type(value), "shape"):
        yield path, f"shape {list(value.shape)}"
    elif isinstance(value, Mapping):
        yield path, "a mapping"
        parts = value.items()
    elif isinstance(value, list | tuple):
        yield path, f"length {len(value)}"
        parts = enumerate(value)
    else:
        yield path, "None" if value is None else f"type {type(value).__name__}"
    for key, part in parts:
        yield from _forms(part, f"{path}[{key!r}]")
