"""Caches in libraries. Their entries are data, except that a child can do without them."""

from __future__ import annotations

import dataclasses
import re
import weakref
from typing import Any

from nbsafeloader.objects import paths
from nbsafeloader.shipping.state import parts, places
from nbsafeloader.shipping.state.differences import Difference, is_users
from nbsafeloader.shipping.state.parts import ABSENT
from nbsafeloader.shipping.state.places import WHOLE

_LARGE_BYTES = 1_000_000
_NAME = re.compile("cache|memo(?!ry)", re.IGNORECASE)  # nothing else tells a dict that is one


def is_cache(found: Difference) -> bool:
    is_a_table = type(found.place[-1]) is tuple or issubclass(type(found.value), parts.CONTAINERS)
    is_named_so = is_a_table and _NAME.search(places.name_at(found.place))
    return bool(is_named_so) or type(found.owner) is parts.CACHED or weakly_held(found) is not None


def is_costly(found: Difference) -> bool:
    """It is large, or would bring a class of the user's that the child may not need."""
    if not is_cache(found):
        return False
    keys = [found.item_key]
    if type(found.owner) is parts.CACHED:
        keys = [each for key, _ in found.value.values() for each in _arguments_in(key)]
    return any(map(is_users, keys)) or paths.weigh(found.contents, _LARGE_BYTES) > _LARGE_BYTES


def emptied(found: Difference) -> list[Difference]:
    """For a cache that stays behind: what takes out the child's own entries, which are stale."""
    if type(found.owner) is parts.CACHED or not is_cache(found):
        return []  # those of an lru_cache go by a difference of their own
    if found.place[-1] == WHOLE:
        return [] if found.order else [dataclasses.replace(found, value=type(found.owner)())]
    if type(found.place[-1]) is tuple:
        gone = dataclasses.replace(found, value=ABSENT, item_key=None)
        return [gone] * (found.before is not ABSENT)
    is_bare = type(found.value) in (dict, list, set)
    return [dataclasses.replace(found, value=type(found.value)())] if is_bare else []


def weakly_held(found: Difference) -> Any:
    """The object that a weak table has gained, unless that is code or a plain value."""
    if not issubclass(type(found.owner), parts.WEAK) or found.value is ABSENT:
        return None
    held = found.value if is_by_name(found) else found.item_key
    return None if paths.is_code(held) or paths.is_code(found.item_key) else held


def is_by_name(found: Difference) -> bool:
    """Whether a weak table finds the object for code that does not have it."""
    return issubclass(type(found.owner), weakref.WeakValueDictionary)


def _arguments_in(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)
