"""Decide which differences a child gets, and pack them.

Those that hold only libraries' things wait, by package, until the child imports that package.
Those that hold the user's code go in the parcel's own pickle, so that it stays one copy.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import linecache
import pickle
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.errors import Obstacle, describe, say_once
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins, paths
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.code import modules
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.state import incoming, notes, parts, places, scope, tokens
from nbsafeloader.shipping.state.differences import Difference, is_front_ends, is_users
from nbsafeloader.shipping.state.incoming import Change, Package
from nbsafeloader.shipping.state.library_pickler import LibraryPickler
from nbsafeloader.shipping.state.parts import ABSENT
from nbsafeloader.shipping.state.surveyor import Surveyor
from nbsafeloader.shipping.state.tokens import OPEN, Reader

_LARGE_CACHE_BYTES = 1_000_000
_SEARCHED_PARTS = 200
_NUMBERS = (bool, int, float)
_ASSIGNMENT = re.compile(r"""(?:\.(\w+)|\[["']([^"']+)["']\])\s*[-+*/|]?=(?!=)""")


@dataclass
class Changes:
    packages: dict[str, bytes] = field(default_factory=dict)
    with_users_code: list[tuple[Change, Any, Any]] = field(default_factory=list)
    modules: dict[str, list[str]] = field(default_factory=dict)  # what each package imports first


class Sender:
    """For one packing, while the comparison holds its pairs."""

    def __init__(
        self, surveyor: Surveyor, found: list[Difference], destination: Destination
    ) -> None:
        self._surveyor, self._destination = surveyor, destination
        self._found = [each for each in found if not any(map(is_front_ends, each.contents))]
        if destination.is_remote:
            assigned = _names_assigned_by_the_user()
            self._found = [
                each for each in self._found if self._may_leave_the_machine(each, assigned)
            ]
        self._by_value = {id(each.value) for each in self._found if self._has_a_new_name(each)}

    def changes(self) -> Changes:
        by_package = collections.defaultdict(list)
        for each in self._found:
            by_package[scope.package_of(each.place[0])].append(each)
        changes = Changes()
        for name, found in by_package.items():
            try:
                package, direct = self._pack(name, found)
            except Exception:  # one of them no longer travels as it did
                for each in found:
                    each.travelled_early = False
                package, direct = self._pack(name, found)
            changes.packages[name], changes.modules[name] = pickle.dumps(package), package.modules
            changes.with_users_code += map(_entry, direct)
        return changes

    def _pack(self, name: str, found: list[Difference]) -> tuple[Package, list[Difference]]:
        early, direct = self._sort(found)
        is_pickled = [not _is_plain(*each.contents) for each in early]
        pickled = b""
        if any(is_pickled):
            pickler = self._pickler()
            pickled = bytes(pickler.dumps([*map(_entry, itertools.compress(early, is_pickled))]))
            if pickler.met_users_code:
                raise Obstacle("it has come to hold the user's code")
        for each in early:
            each.travelled_early = True
        self._destination.by_value |= {
            id(each.value) for each in found if not each.travelled_early
        } & self._by_value
        plain = [
            _entry(each) for each, pickles in zip(early, is_pickled, strict=True) if not pickles
        ]
        return Package(
            self._imported_first(name, early + direct), plain, pickled, is_pickled
        ), direct

    def reference_to(self, value: Any) -> Reduced:
        """A library's own instance stays that one, if all that it holds is compared."""
        place = self._surveyor.place_of(value)
        if place and not self._destination.is_remote and all(type(key) is str for key in place):
            with contextlib.suppress(Exception):  # then its stand-ins will say why
                self._pickler(opened=value).dumps(value)
                return incoming.original_at, (place,)
        return NotImplemented

    def _sort(self, found: list[Difference]) -> tuple[list[Difference], list[Difference]]:
        """Those that wait with their package, and those that go in the parcel's own pickle."""
        direct, stayed = set(), []
        for each in found:
            if _is_plain(*each.contents):
                continue
            try:
                if _is_cache(each) and (is_users(each.item_key) or _is_large(each)):
                    stayed.append(each)
                elif not each.travelled_early and self._needs_the_parcel(each):
                    direct.add(each)
            except Exception as error:
                stayed.append(each)
                if not _is_cache(each) and self._is_deliberate(each):
                    _give_notice(each, error)
        left = {*stayed, *notes.without_effects(found, stayed)}
        sent = [each for each in found if each not in left]
        # A container's entries stay together, and so in their order.
        shared = {id(each.owner) for each in direct if type(each.place[-1]) is tuple}
        direct.update(each for each in sent if id(each.owner) in shared)
        return [each for each in sent if each not in direct], [
            each for each in sent if each in direct
        ]

    def _needs_the_parcel(self, found: Difference) -> bool:
        """Raises if it cannot travel at all."""
        pickler = self._pickler()
        try:
            pickler.dumps(found.contents)
        except Exception:
            if _is_cache(found) or not self._is_deliberate(found):
                raise
            self._pickler(with_handles=True).dumps(found.contents)
            return True
        return pickler.met_users_code

    def _is_deliberate(self, found: Difference) -> bool:
        """As opposed to machinery that the library has set up for itself."""
        named = {*map(id, list(origins.main_globals().values()))}
        if any(id(value) in named for value in found.contents if not _is_plain(value)):
            return True
        name = found.place[-1]
        is_public = type(name) is str and name[:1].isalpha() and paths.is_code(found.owner)
        was_blank = found.before in (None, ABSENT)
        if is_public and not (was_blank and notes.writers_of(found).reaches):
            return True
        return self._holds_users_code(found)

    def _may_leave_the_machine(self, found: Difference, assigned: set[str]) -> bool:
        """A library's text is often a local path or a token."""
        name = found.item_key if type(found.item_key) is str else found.place[-1]
        return name in assigned or type(found.value) in _NUMBERS or self._holds_users_code(found)

    def _holds_users_code(self, found: Difference) -> bool:
        """Nearby, and not by way of a thread or the like, which lead to everything."""
        reader, waiting = Reader(), found.contents
        for value in itertools.islice(waiting, _SEARCHED_PARTS):
            if is_users(value):
                return True
            if reader.nature(value) is OPEN and not self._surveyor.place_of(value):
                waiting += (part for part in reader.parts(value).values() if not _is_plain(part))
        return False

    def _pickler(self, opened: Any = ABSENT, with_handles: bool = False) -> LibraryPickler:
        pickler = LibraryPickler(
            self._surveyor, opened, with_handles and not self._destination.is_remote
        )
        pickler.destination.by_value = self._by_value
        return pickler

    def _has_a_new_name(self, found: Difference) -> bool:
        """Whether a child would find something else, or nothing, by the value's own name."""
        value = found.value
        if _is_plain(value) or self._surveyor.place_of(value):
            return False
        if not (paths.is_code(value) or "__wrapped__" in parts.namespace(value)):
            return bool(type(value).__module__ == found.place[0])
        is_home = getattr(value, "__module__", None) == found.place[0]
        is_namesake = getattr(value, "__name__", None) == found.place[-1]
        return is_namesake and (is_home or issubclass(type(found.owner), type))

    def _imported_first(self, package: str, sent: list[Difference]) -> list[str]:
        """A note that start-up has happened must not come without the modules that it imported."""
        if package == "torch" or not sent:
            return []
        own = self._surveyor.modules_of(package)
        if package.startswith("torch."):  # whose registries name half of what is installed
            return own
        noted = {each.place[0] for each in sent if notes.may_be_a_note(each)}
        return [*own, *itertools.chain.from_iterable(map(self._surveyor.contributors, noted))]


def _entry(found: Difference) -> incoming.Entry:
    return Change(found.place, found.before, found.order), found.item_key, found.value


def _is_plain(*values: Any) -> bool:
    return all(
        value is ABSENT or (type(value) in paths.ATOMS and not tokens.is_address(value))
        for value in values
    )


def _is_cache(found: Difference) -> bool:
    is_a_table = type(found.place[-1]) is tuple or issubclass(type(found.value), parts.CONTAINERS)
    return is_a_table and any(
        word in places.name_at(found.place).lower() for word in ("cache", "memo")
    )


def _is_large(found: Difference) -> bool:
    return paths.weigh(found.contents, _LARGE_CACHE_BYTES) > _LARGE_CACHE_BYTES


def _give_notice(found: Difference, error: Exception) -> None:
    say_once(
        f"{places.spell(found.place)} was changed here, but that cannot be sent to another "
        f"process ({getattr(error, 'reason', None) or describe(error)}), so children keep the "
        "library's own. Make the change again in a function that you give to "
        "nbsafeloader.on_child_start."
    )


def _names_assigned_by_the_user() -> set[str]:
    """The last attribute or key of each target in their source."""
    files = (
        origins.namespace_of(sys.modules[name]).get("__file__") for name in origins.user_modules()
    )
    sources = [linecache.getlines(file) for file in files if isinstance(file, str)]
    if this_process.interactive:
        sources += filter(None, map(modules.cell_source, list(linecache.cache)))
    return {"".join(match) for lines in sources for match in _ASSIGNMENT.findall("".join(lines))}
