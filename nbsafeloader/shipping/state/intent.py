"""Whether the user meant a difference. That decides who is told when it stays behind."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.objects import origins, paths
from nbsafeloader.objects.attributes import pickles_itself
from nbsafeloader.shipping.code import source_text
from nbsafeloader.shipping.state import caches, init_flags, parts, places
from nbsafeloader.shipping.state.differences import Difference, is_plain, is_users
from nbsafeloader.shipping.state.parts import ABSENT
from nbsafeloader.shipping.state.surveyor import Surveyor
from nbsafeloader.shipping.state.tokens import OPEN, Reader

_SEARCHED_PARTS = 200


def is_deliberate(found: Difference, surveyor: Surveyor) -> bool:
    """As opposed to a cache, or machinery that the library has set up for itself."""
    if caches.is_cache(found):
        return False
    if _holds_users_code(found, surveyor) or any(map(_is_made_for_children, _with_members(found))):
        return True
    named = {*map(id, list(origins.main_globals().values()))}
    if any(id(value) in named for value in found.contents if not is_plain(value)):
        return True
    name = places.name_at(found.place)
    if not paths.is_code(found.owner) or name != found.place[-1]:
        return False
    names = [name]
    if type(found.value) is FunctionType:  # whose private attributes are the library's notes
        names += [*parts.OF_A_FUNCTION, *(each for each in vars(found.value) if each[0] != "_")]
    is_assigned = not source_text.assigned_names().isdisjoint(names)
    return is_assigned or init_flags.is_an_argument_of_a_setter(found)


def is_made_on_demand(found: Difference) -> bool:
    """Whether a child that lacks it makes its own, as it should for a file or a connection."""
    if caches.is_cache(found):
        return True
    return found.before in (None, ABSENT) and init_flags.is_made_at_first_use(found)


def for_another_machine(surveyor: Surveyor) -> Callable[[Difference], bool]:
    """Numbers, the user's code and what they assigned. Other text may be a path or a token."""
    names = source_text.assigned_names()

    def may_go(found: Difference) -> bool:
        name = found.item_key if type(found.item_key) is str else found.place[-1]
        is_a_number = type(found.value) in (bool, int, float)
        return is_a_number or name in names or _holds_users_code(found, surveyor)

    return may_go


def _is_made_for_children(value: Any) -> bool:
    """Whether it pickles itself with a queue or a lock of multiprocessing, as a log's sink may."""

    def is_of_multiprocessing(each: Any) -> bool:
        return origins.within(type(each).__module__, BACKENDS)

    has_a_hook = not paths.is_code(value) and pickles_itself(type(value))
    held = origins.namespace_of(value).values() if has_a_hook else ()
    return any(map(is_of_multiprocessing, list(held))) and not is_of_multiprocessing(value)


def _with_members(found: Difference) -> Iterator[Any]:
    """The new values, and what is directly in them. A library's machinery lies deeper."""
    for value in found.contents:
        yield value
        if type(value) in (tuple, list, dict, set):
            yield from (part for _, part in paths.first_parts(value, _SEARCHED_PARTS))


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
