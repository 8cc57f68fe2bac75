"""Whether the user meant a difference. That decides who is told when it stays behind."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from types import FunctionType

from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping.state import assigned, notes, parts, places
from nbsafeloader.shipping.state.differences import Difference, is_plain, is_users
from nbsafeloader.shipping.state.parts import ABSENT
from nbsafeloader.shipping.state.surveyor import Surveyor
from nbsafeloader.shipping.state.tokens import OPEN, Reader, of_plain_function

_SEARCHED_PARTS = 200
_LARGE_CACHE_BYTES = 1_000_000
_CACHE_NAME = re.compile("cache|memo(?!ry)", re.IGNORECASE)


def is_cache(found: Difference) -> bool:
    is_a_table = type(found.place[-1]) is tuple or issubclass(type(found.value), parts.CONTAINERS)
    is_named_so = is_a_table and _CACHE_NAME.search(places.name_at(found.place))
    return bool(is_named_so) or type(found.owner) is parts.CACHED


def is_costly_cache(found: Difference) -> bool:
    """It is large, or would bring a class of the user's that the child may not need."""
    return is_cache(found) and (
        is_users(found.item_key)
        or paths.weigh(found.contents, _LARGE_CACHE_BYTES) > _LARGE_CACHE_BYTES
    )


def is_deliberate(found: Difference, surveyor: Surveyor) -> bool:
    """As opposed to a cache, or machinery that the library has set up for itself."""
    if is_cache(found):
        return False
    if _has_only_private_notes(found):
        return _holds_users_code(found, surveyor)
    named = {*map(id, list(origins.main_globals().values()))}
    if any(id(value) in named for value in found.contents if not is_plain(value)):
        return True
    name = found.place[-1]
    is_public = type(name) is str and name[:1].isalpha() and paths.is_code(found.owner)
    was_blank = found.before in (None, ABSENT)
    if is_public and not (was_blank and notes.writers_of(found).reaches):
        return True
    return _holds_users_code(found, surveyor)


def for_another_machine(surveyor: Surveyor) -> Callable[[Difference], bool]:
    """Numbers, the user's code and what they assigned. Other text may be a path or a token."""
    names = assigned.names()

    def may_go(found: Difference) -> bool:
        name = found.item_key if type(found.item_key) is str else found.place[-1]
        is_a_number = type(found.value) in (bool, int, float)
        return is_a_number or name in names or _holds_users_code(found, surveyor)

    return may_go


def _has_only_private_notes(found: Difference) -> bool:
    """Whether it is the library's function still, and has gained no public attribute."""
    function = found.value
    is_the_same = type(function) is FunctionType and of_plain_function(function) == found.before
    return is_the_same and all(name.startswith("_") for name in list(vars(function)))


def _holds_users_code(found: Difference, surveyor: Surveyor) -> bool:
    """Nearby, and not by way of a thread or the like, which lead to everything."""
    reader, waiting = Reader(), found.contents
    try:
        for value in itertools.islice(waiting, _SEARCHED_PARTS):
            if is_users(value):
                return True
            if reader.nature(value) is OPEN and not surveyor.place_of(value):
                waiting += (part for part in reader.parts(value).values() if not is_plain(part))
        return False
    finally:
        reader.forget()
