"""The entries of a diff, each a value in a library that differs from the baseline.

`differ` finds which keys of an object differ. `entries_at` turns those into `DiffEntry` objects,
and leaves out the noise: what differs between any two processes, and what the kernel has put there.
A `Location` says where a value is, in terms that a child can follow.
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
from nbsafeloader.base.objects.object_graph import SCALAR_TYPES
from nbsafeloader.base.objects.process_local import is_address
from nbsafeloader.libraries import checksums, library_modules, raw_access
from nbsafeloader.libraries.fingerprints import ADDRESS, Fingerprint, Fingerprinter, Key
from nbsafeloader.libraries.raw_access import ABSENT

# A module's name, then the keys that lead from it to a value: ("PIL.Image", "MAX_IMAGE_PIXELS").
Location = tuple[Key, ...]
WHOLE: Key = ()  # as the last key: all the items of a container, in their order

_ID_IN_TEXT = re.compile(r"0x[0-9a-f]{10,16}|[1-9]\d{11,17}")
_MOST_REORDERED_CONTAINERS = 20  # in one package
_MOST_KEPT_PARTS = 200
_MOST_KEPT_BYTES = 10_000


@dataclass
class KeyOrder:
    """The keys of a container's items, in their order in the baseline and in this process."""

    before: list[Key]
    now: list[Key]


@dataclass(eq=False)
class DiffEntry:
    """One attribute or item of a library's object that differs from the baseline.

    If the location ends in WHOLE, the entry is about all of a container. With an `order`, `value`
    then has the new elements by key. Without one, it is a copy of the container, or its pickle.
    """

    location: Location
    owner: Any  # the object that has the attribute or item
    before: Fingerprint  # the baseline's, or ABSENT if the value is new
    value: Any  # or ABSENT if it was deleted
    item_key: Any = None  # the real key in a mapping, or the member of a set
    order: KeyOrder | None = None
    was_sent_early: bool = False  # at the last start, so it needs no trial pickling of its own

    @property
    def contents(self) -> list[Any]:
        """The objects that sending this entry would pickle."""
        return [*self.value.values()] if self.order else [self.item_key, self.value]

    @property
    def is_a_reordering(self) -> bool:
        """Whether only the order differs. A dict's new and deleted items have their own entries."""
        if not self.order or self.value:
            return False
        return issubclass(type(self.owner), dict) or len(self.order.before) == len(self.order.now)

    @property
    def is_the_main_threads_id(self) -> bool:
        """Whether the library has stored the main thread's id, where it had no other number.

        On Windows that id is no address, but a small number that a setting may equal by chance.
        """
        is_a_new_attribute = self.before is ABSENT and type(self.location[-1]) is str
        had_no_number = is_a_new_attribute or self.before in (None, ADDRESS)
        is_equal = type(self.value) is int and self.value == threading.main_thread().ident
        return is_equal and had_no_number

    def is_safe_to_keep(self, library_ids: Container[int]) -> bool:
        """Whether keeping this entry until the next start keeps nothing of the user's alive."""
        is_a_copy = self.location[-1] == WHOLE and not self.order
        if is_a_copy or issubclass(type(self.owner), raw_access.WEAK):
            return False
        queue, count = self.contents, itertools.count()
        for value in queue:
            if id(value) in library_ids:
                continue
            if belongs_to_user(value) or object_graph.shallow_size(value) > _MOST_KEPT_BYTES:
                return False
            if type(value) in SCALAR_TYPES or belongs_to_kernel(value):
                continue
            if next(count) > _MOST_KEPT_PARTS or hasattr(type(value), "__array__"):
                return False
            queue += (part for _, part in object_graph.all_parts(value))
        return True


# Locations


def format_location(location: Location) -> str:
    """Write a location for the user, as in `PIL.Image.OPEN['PNG']`."""
    return str(location[0]) + "".join(map(_format_key, location[1:]))


def _format_key(key: Key) -> str:
    if type(key) is str:
        return key if key[:1] in ("", "[", "(") else f".{key}"
    return "" if key == WHOLE else f"[{key[0]!r}]" if type(key[0]) in (str, int) else "[...]"


def attribute_name(location: Location) -> str:
    """Return the last attribute name in a location, or "" if it has none."""
    keys = reversed(location[1:])
    return next((key for key in keys if type(key) is str and key.isidentifier()), "")


def get_part(owner: Any, key: Key, fingerprinter: Fingerprinter) -> Any:
    """Return the attribute or item of `owner` that has this key, or ABSENT."""
    if type(key) is not str:
        return get_item(owner, key, fingerprinter)[1]
    if object_graph.is_code(owner) and key in (namespace := raw_access.namespace(owner)):
        return namespace[key]
    return raw_access.attributes(owner).get(key, ABSENT)


def get_item(owner: Any, key: Key, fingerprinter: Fingerprinter) -> tuple[Any, Any]:
    """Return the real key and the value of a container's item, or None and ABSENT."""
    if not issubclass(type(owner), raw_access.CONTAINERS):
        return None, ABSENT
    if type(owner) is dict and type(key[0]) is str and key[0] in owner:
        return key[0], owner[key[0]]
    return fingerprinter.cached_items(owner).get(key, (None, ABSENT))


# Whose a value is


def is_plain(*values: Any) -> bool:
    """Whether each is ABSENT, or a scalar that is no address. Such values can always be sent."""
    return all(
        each is ABSENT or (type(each) in SCALAR_TYPES and not is_address(each)) for each in values
    )


def belongs_to_user(value: Any) -> bool:
    """Whether `value` is the user's function, class or module, or an instance of such a class."""
    return any(map(origins.is_user_module, _defining_modules(value)))


def belongs_to_kernel(value: Any) -> bool:
    """Whether `value` comes from the notebook's kernel, or is one of nbsafeloader's patches."""
    # A bound method does not count as our patch, even if we have patched its object's class.
    is_bound = type(value) is types.MethodType
    if is_bound or type(value) in (property, staticmethod, classmethod):
        value = next(iter(raw_access.attributes(value).values()))
    is_our_patch = not is_bound and patches.unwrap_patch(value) is not value
    return is_our_patch or any(map(origins.is_front_end, _defining_modules(value)))


def _defining_modules(value: Any) -> tuple[Any, ...]:
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__"), value.__module__
    if issubclass(type(value), types.ModuleType):
        return (origins.namespace_of(value).get("__name__"),)
    return (getattr(value if issubclass(type(value), type) else type(value), "__module__", None),)


# Making entries


def entries_at(
    location: Location,
    owner: Any,
    keys: set[Key],
    before: dict[Key, Fingerprint],
    fingerprinter: Fingerprinter,
) -> list[DiffEntry]:
    """Return the entries for these differing keys of `owner`, with deletions first.

    `location` is that of `owner`, and `before` has the baseline's fingerprints of its parts.
    """
    if WHOLE in keys:
        return [DiffEntry((*location, WHOLE), owner, ABSENT, _copy_or_pickle(owner))]
    now, fingerprints = fingerprinter.describe(owner)[:2]
    items = fingerprinter.items(owner) if issubclass(type(owner), raw_access.CONTAINERS) else {}
    if type(owner) is raw_access.LRU_CACHE:
        return _lru_cache_entries((*location, WHOLE), owner, keys, [*before], items)
    is_sequence = issubclass(type(owner), raw_access.SEQUENCES)
    entries = []
    for key in [*(key for key in before if key not in now), *now]:
        if key not in keys or (is_sequence and type(key) is tuple):
            continue  # a sequence's elements share one entry, made below
        value = patches.unwrap_patch(now.get(key, ABSENT))
        item_key, _ = items.get(key, (None, None))
        entry = DiffEntry((*location, key), owner, before.get(key, ABSENT), value, item_key)
        if value is now.get(key, ABSENT):
            fingerprint = fingerprints.get(key, ABSENT)
        elif (fingerprint := fingerprinter.fingerprint(value)) == entry.before:
            continue  # our own patch is the only difference
        if not _is_noise(entry, fingerprint):
            entries.append(entry)
    if issubclass(type(owner), raw_access.ORDERED):
        order = KeyOrder([key for key in before if type(key) is tuple], [*items])
        new = {key: value for key, (_, value) in items.items() if key in keys and is_sequence}
        entries += _order_entries((*location, WHOLE), owner, new, order)
    return entries


def _copy_or_pickle(container: Any) -> Any:
    """Copy a container. One with only scalars is pickled at once, as it needs no reducer."""
    copy = container.copy()
    held = itertools.chain(copy, copy.values() if type(copy) is dict else ())
    return pickle.dumps(copy) if SCALAR_TYPES.issuperset(map(type, held)) else copy


def _lru_cache_entries(
    location: Location, cached: Any, keys: set[Key], before: list[Key], items: dict[Key, Any]
) -> list[DiffEntry]:
    """Return an entry that removes stale results, and one that adds new ones, as needed.

    They are separate so that the removal is sent even if the new results cannot be.
    """
    kept = [key for key in before if key not in keys]
    new = {
        key: (cpython_tables.portable_lru_key(arguments), result)
        for key, (arguments, result) in items.items()
        if key in keys
    }
    removal = DiffEntry(location, cached, ABSENT, {}, order=KeyOrder(before, kept))
    addition = DiffEntry(location, cached, ABSENT, new, order=KeyOrder(kept, [*items]))
    return [removal] * (kept != before) + [addition] * bool(new)


def _order_entries(
    location: Location, owner: Any, new: dict[Key, Any], order: KeyOrder
) -> list[DiffEntry]:
    """Return an entry with a container's new elements and its order, if either differs.

    Elements that the kernel has added do not count. Nor does a list in which one of the kernel's
    has replaced an element.
    """
    sent = {key: value for key, value in new.items() if not belongs_to_kernel(value)}
    from_kernel = new.keys() - sent.keys() - {*order.before}
    if from_kernel and not {*order.now}.issuperset(order.before):
        return []
    expected = order.before
    if issubclass(type(owner), dict):  # whose new and deleted items have their own entries
        had, has = {*order.before}, {*order.now}
        expected = [key for key in order.before if key in has]
        expected += [key for key in order.now if key not in had]
    is_reordered = expected != [key for key in order.now if key not in from_kernel]
    return [DiffEntry(location, owner, ABSENT, sent, order=order)] if sent or is_reordered else []


# Noise


def without_hash_order_noise(entries: list[DiffEntry]) -> list[DiffEntry]:
    """Drop the reorderings of each package that has dozens of them.

    Nobody reorders so many lists. They were made from sets, whose order differs in each process.
    """
    packages = {e: library_modules.package_of(e.location[0]) for e in entries if e.is_a_reordering}
    counts = collections.Counter(packages.values())
    noise = {entry for entry, name in packages.items() if counts[name] > _MOST_REORDERED_CONTAINERS}
    return [entry for entry in entries if entry not in noise]


def _is_noise(entry: DiffEntry, fingerprint: Fingerprint) -> bool:
    """Whether an entry, whose value has this fingerprint, is no change that a child should get."""
    if any(map(belongs_to_kernel, entry.contents)):
        return True
    # The key of a deleted item comes from the baseline, and so from another process.
    labels = (key[:1] for key in entry.location if type(key) is tuple)
    if any(_contains_id(label, is_foreign=entry.value is ABSENT) for label in labels):
        return True
    if type(fingerprint) is type(entry.before) is str and _contains_id(fingerprint):
        return _ID_IN_TEXT.sub("", fingerprint) == _ID_IN_TEXT.sub("", entry.before)
    if fingerprint == ADDRESS and not is_address(entry.value):  # so it is a hash
        return True
    if entry.before == ADDRESS and entry.is_the_main_threads_id:
        return True
    if _was_an_unseeded_generator(entry.before):
        return random_seeds.presume_unseeded(entry.value)
    return entry.before is ABSENT and (_is_a_lazy_export(entry) or _is_defined_late_by_c(entry))


def _was_an_unseeded_generator(before: Fingerprint) -> bool:
    """Whether the baseline has an unseeded random generator here, or a method of one."""
    if type(before) is not tuple:
        return False
    nested = (each for inner in before if type(inner) is tuple for each in inner)
    return checksums.UNSEEDED in [*before, *nested]


def _contains_id(fingerprint: Fingerprint, is_foreign: bool = False) -> bool:
    """Whether a fingerprint has an object's id in it, perhaps as digits in a string.

    Whether another process has mapped an address is unknown, so a foreign id need only be aligned.
    """
    if type(fingerprint) is tuple:
        return fingerprint == ADDRESS or any(_contains_id(each, is_foreign) for each in fingerprint)
    found = _ID_IN_TEXT.findall(fingerprint) if type(fingerprint) is str else []
    numbers = [int(digits, 0) for digits in found]
    return any(number % 8 == 0 if is_foreign else is_address(number) for number in numbers)


def _is_a_lazy_export(entry: DiffEntry) -> bool:
    """Whether a module's `__getattr__` has stored what it imported, as the child's will too."""
    owner, value, module = entry.owner, entry.value, entry.location[0]
    if not (issubclass(type(owner), types.ModuleType) and object_graph.is_code(value)):
        return False
    is_lazy = any("__getattr__" in raw_access.namespace(each) for each in (owner, type(owner)))
    has_own_name = value.__name__.rpartition(".")[2] == entry.location[-1]
    source, package = str(_defining_modules(value)[-1]), module.partition(".")[0]
    is_from_a_sibling = source != module and origins.is_in_packages(source, (package,))
    return is_lazy and has_own_name and is_from_a_sibling


def _is_defined_late_by_c(entry: DiffEntry) -> bool:
    """Whether C code has added a function to a module, as starting CUDA does to torch.cuda.

    Such a function exists only in a process where that code has run.
    """
    if type(value := entry.value) is not types.BuiltinFunctionType:
        return False
    return (value.__module__, value.__name__) == entry.location
