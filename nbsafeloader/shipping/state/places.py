"""A place in a library: a module, and the keys that lead from it to a value."""

from __future__ import annotations

from typing import Any

from nbsafeloader.objects import paths
from nbsafeloader.shipping.state import parts
from nbsafeloader.shipping.state.tokens import Key, Reader

Place = tuple[Key, ...]
WHOLE: Key = ()  # as a last key: all that a container holds, in its order


def spell(place: Place) -> str:
    return str(place[0]) + "".join(map(_spell_key, place[1:]))


def name_at(place: Place) -> str:
    """The last attribute on the way."""
    return next((key for key in reversed(place[1:]) if type(key) is str and key.isidentifier()), "")


def part_of(owner: Any, key: Key, reader: Reader) -> Any:
    """ABSENT if there is none."""
    if type(key) is str and paths.is_code(owner) and key in (held := parts.namespace(owner)):
        return held[key]
    if type(key) is str:
        return parts.attributes(owner).get(key, parts.ABSENT)
    return item_at(owner, key, reader)[1]


def item_at(owner: Any, key: Key, reader: Reader) -> tuple[Any, Any]:
    """What a container knows it by, and its value, or ABSENT."""
    if not issubclass(type(owner), parts.CONTAINERS):
        return None, parts.ABSENT
    if type(owner) is dict and type(key[0]) is str and key[0] in owner:
        return key[0], owner[key[0]]
    return reader.first_items(owner).get(key, (None, parts.ABSENT))


def _spell_key(key: Key) -> str:
    if type(key) is str:
        return key if key[:1] in ("", "[", "(") else f".{key}"
    return "" if key == WHOLE else f"[{key[0]!r}]" if type(key[0]) in (str, int) else "[...]"
