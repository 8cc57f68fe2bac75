"""A place in a library: a module, and the keys that lead from it to a value.

One way in which a library here differs from a clean one, less those that mean nothing.
"""

from __future__ import annotations

import collections
import itertools
import pickle
import re
import threading
import types
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import patches
from nbsafeloader.base.objects import cpython_tables, object_graph, origins, random_seeds
from nbsafeloader.base.objects.process_local import is_address
from nbsafeloader.libraries import checksums, library_modules, raw_access
from nbsafeloader.libraries.fingerprints import ADDRESS, Fingerprint, Fingerprinter, Key
from nbsafeloader.libraries.raw_access import ABSENT

Location = tuple[Key, ...]
WHOLE: Key = ()  # as a last key: all that a container holds, in its order


def format_location(place: Location) -> str:
    return str(place[0]) + "".join(map(_spell_key, place[1:]))


def name_at(place: Location) -> str:
    """The last attribute on the way."""
    return next((key for key in reversed(place[1:]) if type(key) is str and key.isidentifier()), "")


def part_of(owner: Any, key: Key, reader: Fingerprinter) -> Any:
    """ABSENT if there is none."""
    if (
        type(key) is str
        and object_graph.is_code(owner)
        and key in (held := raw_access.namespace(owner))
    ):
        return held[key]
    if type(key) is str:
        return raw_access.attributes(owner).get(key, raw_access.ABSENT)
    return item_at(owner, key, reader)[1]


def item_at(owner: Any, key: Key, reader: Fingerprinter) -> tuple[Any, Any]:
    """What a container knows it by, and its value, or ABSENT."""
    if not issubclass(type(owner), raw_access.CONTAINERS):
        return None, raw_access.ABSENT
    if type(owner) is dict and type(key[0]) is str and key[0] in owner:
        return key[0], owner[key[0]]
    return reader.first_items(owner).get(key, (None, raw_access.ABSENT))


def _spell_key(key: Key) -> str:
    if type(key) is str:
        return key if key[:1] in ("", "[", "(") else f".{key}"
    return "" if key == WHOLE else f"[{key[0]!r}]" if type(key[0]) in (str, int) else "[...]"


_ID = re.compile(r"0x[0-9a-f]{10,16}|[1-9]\d{11,17}")
_MOST_REORDERED = 20
_MOST_HARMLESS_PARTS = 200
_MOST_HARMLESS_BYTES = 10_000


@dataclass
class KeyOrder:
    """The keys of a list, which are its elements' labels, or of a dict."""

    before: list[Key]
    now: list[Key]


@dataclass(eq=False)
class DiffEntry:
    """At a WHOLE place, `value` is a copy or its pickle, or, with an `order`, the new elements."""

    location: Location
    owner: Any
    before: Fingerprint  # or ABSENT
    value: Any  # or ABSENT
    item_key: Any = None  # what a mapping or a set knows it by
    order: KeyOrder | None = None
    went_early: bool = False  # last time, so it need not be tried alone

    @property
    def contents(self) -> list[Any]:
        return [*self.value.values()] if self.order else [self.item_key, self.value]

    @property
    def is_a_reordering(self) -> bool:
        """A dict's entries come and go by differences of their own."""
        if not self.order or self.value:
            return False
        return issubclass(type(self.owner), dict) or len(self.order.before) == len(self.order.now)

    @property
    def is_the_main_threads_id(self) -> bool:
        """On Windows that is no address, but a number that a setting or a table may also have."""
        is_a_new_attribute = self.before is ABSENT and type(self.location[-1]) is str
        is_kept_for_it = is_a_new_attribute or self.before in (None, ADDRESS)
        is_equal = type(self.value) is int and self.value == threading.main_thread().ident
        return is_equal and is_kept_for_it

    def is_harmless(self, libraries_own: Container[int]) -> bool:
        """Whether holding it keeps nothing of the user's alive."""
        if (self.location[-1] == WHOLE and not self.order) or issubclass(
            type(self.owner), raw_access.WEAK
        ):
            return False
        waiting, count = self.contents, itertools.count()
        for value in waiting:
            if id(value) in libraries_own:
                continue
            if is_users(value) or object_graph.shallow_size(value) > _MOST_HARMLESS_BYTES:
                return False
            if type(value) in object_graph.SCALAR_TYPES or is_front_ends(value):
                continue
            if next(count) > _MOST_HARMLESS_PARTS or hasattr(type(value), "__array__"):
                return False
            waiting += (part for _, part in object_graph.all_parts(value))
        return True


def entries_at(
    place: Location,
    owner: Any,
    keys: set[Key],
    before: dict[Key, Fingerprint],
    reader: Fingerprinter,
) -> list[DiffEntry]:
    """The differences in `owner`, at these keys. What has gone comes first."""
    if WHOLE in keys:
        return [DiffEntry((*place, WHOLE), owner, ABSENT, _copy_of(owner))]
    now, tokens = reader.describe(owner)[:2]
    items = reader.items(owner) if issubclass(type(owner), raw_access.CONTAINERS) else {}
    if type(owner) is raw_access.CACHED:
        return _in_a_cache((*place, WHOLE), owner, keys, [*before], items)
    is_sequence = issubclass(type(owner), raw_access.SEQUENCES)
    found = []
    for key in [*(key for key in before if key not in now), *now]:
        if key in keys and not (is_sequence and type(key) is tuple):
            value = patches.unwrap_patch(now.get(key, ABSENT))
            item_key, _ = items.get(key, (None, None))
            each = DiffEntry((*place, key), owner, before.get(key, ABSENT), value, item_key)
            is_ours = value is not now.get(key, ABSENT)
            token = reader.token(value) if is_ours else tokens.get(key, ABSENT)
            is_only_ours = is_ours and token == each.before
            if not (is_only_ours or _means_nothing(each, token)):
                found.append(each)
    if issubclass(type(owner), raw_access.ORDERED):
        order = KeyOrder([key for key in before if type(key) is tuple], [*items])
        new = {key: value for key, (_, value) in items.items() if key in keys and is_sequence}
        found += _rearrangement((*place, WHOLE), owner, new, order)
    return found


def _in_a_cache(
    place: Location, cached: Any, keys: set[Key], before: list[Key], items: dict[Key, Any]
) -> list[DiffEntry]:
    """One difference takes out its stale entries, and another, which may stay behind, adds new."""
    kept = [key for key in before if key not in keys]
    new = {
        key: (cpython_tables.portable_lru_key(k), v) for key, (k, v) in items.items() if key in keys
    }
    removal = DiffEntry(place, cached, ABSENT, {}, order=KeyOrder(before, kept))
    addition = DiffEntry(place, cached, ABSENT, new, order=KeyOrder(kept, [*items]))
    return [removal] * (kept != before) + [addition] * bool(new)


def _copy_of(container: Any) -> Any:
    whole = container.copy()
    held = itertools.chain(whole, whole.values() if type(whole) is dict else ())
    are_atoms = object_graph.SCALAR_TYPES.issuperset(
        map(type, held)
    )  # which need none of our pickler's care
    return pickle.dumps(whole) if are_atoms else whole


def _rearrangement(
    place: Location, owner: Any, new: dict[Key, Any], order: KeyOrder
) -> list[DiffEntry]:
    """The kernel's elements do not count, and nor does a list where one has ousted another."""
    sent = {key: value for key, value in new.items() if not is_front_ends(value)}
    kernels = new.keys() - sent.keys() - {*order.before}
    if kernels and not {*order.now}.issuperset(order.before):
        return []
    expected = order.before
    if issubclass(type(owner), dict):  # whose entries come and go by differences of their own
        had, has = {*order.before}, {*order.now}
        expected = [
            *filter(has.__contains__, order.before),
            *(k for k in order.now if k not in had),
        ]
    is_reordered = expected != [key for key in order.now if key not in kernels]
    return [DiffEntry(place, owner, ABSENT, sent, order=order)] if sent or is_reordered else []


def is_plain(*values: Any) -> bool:
    """Whether they are numbers or text, or are gone. These always travel."""
    return all(
        each is ABSENT or (type(each) in object_graph.SCALAR_TYPES and not is_address(each))
        for each in values
    )


def is_users(value: Any) -> bool:
    """Whether it is the user's function, class or module, or an instance of such a class."""
    return any(map(origins.is_user_module, _modules_of(value)))


def is_front_ends(value: Any) -> bool:
    """Whether the kernel made it, or it is a patch of ours."""
    is_bound = type(value) is types.MethodType  # to an object of a class that we have patched
    if is_bound or type(value) in (property, staticmethod, classmethod):
        value = next(iter(raw_access.attributes(value).values()))
    is_ours = not is_bound and patches.unwrap_patch(value) is not value
    return is_ours or any(map(origins.is_front_end, _modules_of(value)))


def _modules_of(value: Any) -> tuple[Any, ...]:
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__"), value.__module__
    if issubclass(type(value), types.ModuleType):
        return (origins.namespace_of(value).get("__name__"),)
    return (getattr(value if issubclass(type(value), type) else type(value), "__module__", None),)


def without_hash_order(found: list[DiffEntry]) -> list[DiffEntry]:
    """Nobody reorders dozens of a package's lists. They were made from sets."""
    reordered = [each for each in found if each.is_a_reordering]
    counts = collections.Counter(library_modules.package_of(each.location[0]) for each in reordered)
    left = {
        each
        for each in reordered
        if counts[library_modules.package_of(each.location[0])] > _MOST_REORDERED
    }
    return [each for each in found if each not in left]


def _means_nothing(found: DiffEntry, token: Fingerprint) -> bool:
    if any(map(is_front_ends, found.contents)):
        return True
    if any(
        type(key) is tuple and _has_an_id(key[:1], found.value is ABSENT) for key in found.location
    ):
        return True
    if type(token) is type(found.before) is str and _has_an_id(token, False):
        return _ID.sub("", token) == _ID.sub("", found.before)
    if token == ADDRESS and not is_address(found.value):
        return True
    if found.before == ADDRESS and found.is_the_main_threads_id:
        return True
    if type(found.before) is tuple and checksums.UNSEEDED in _flattened(found.before):
        return random_seeds.presume_unseeded(found.value)
    return found.before is ABSENT and (_is_a_lazy_export(found) or _is_a_late_binding(found))


def _flattened(token: tuple[Fingerprint, ...]) -> list[Fingerprint]:
    """A method's token holds that of its object."""
    return [*token, *(each for part in token if type(part) is tuple for each in part)]


def _has_an_id(token: Fingerprint, is_anothers: bool) -> bool:
    if type(token) is tuple:
        return token == ADDRESS or any(_has_an_id(part, is_anothers) for part in token)
    numbers = [int(digits, 0) for digits in _ID.findall(token)] if type(token) is str else []
    return any(number % 8 == 0 if is_anothers else is_address(number) for number in numbers)


def _is_a_lazy_export(found: DiffEntry) -> bool:
    """A module's __getattr__ has kept what it imported. The child's will do the same."""
    if not (issubclass(type(found.owner), types.ModuleType) and object_graph.is_code(found.value)):
        return False
    is_lazy = "__getattr__" in {
        *raw_access.namespace(found.owner),
        *raw_access.namespace(type(found.owner)),
    }
    package, home = found.location[0].partition(".")[0], str(_modules_of(found.value)[-1])
    is_namesake = found.value.__name__.rpartition(".")[2] == found.location[-1]
    return (
        is_lazy
        and is_namesake
        and home != found.location[0]
        and origins.is_in_packages(home, (package,))
    )


def _is_a_late_binding(found: DiffEntry) -> bool:
    """Native code has defined a function in a module, as CUDA's start does in torch.cuda.

    It exists only in a process where that code has run.
    """
    if type(value := found.value) is not types.BuiltinFunctionType:
        return False
    return (value.__module__, value.__name__) == found.location
