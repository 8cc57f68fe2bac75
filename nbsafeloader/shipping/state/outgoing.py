"""Decide which differences a child gets, and pack them.

An *early* one holds only libraries' things, and waits until the child imports its package.
A *late* one holds the user's code, a handle or much data, and goes in the parcel's own pickle.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.errors import IF_IT_IS_YOURS, Obstacle, reason_of, say_new
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import descriptors, origins, paths
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping.code import registrations
from nbsafeloader.shipping.destination import Destination, ToWorker
from nbsafeloader.shipping.state import (
    caches,
    incoming,
    init_flags,
    intent,
    library_loggers,
    parts,
    places,
    scope,
)
from nbsafeloader.shipping.state.differences import Difference, is_plain, is_users
from nbsafeloader.shipping.state.incoming import Change, Entry, Package
from nbsafeloader.shipping.state.library_pickler import LibraryPickler
from nbsafeloader.shipping.state.parts import ABSENT
from nbsafeloader.shipping.state.surveyor import Survey
from nbsafeloader.shipping.state.tokens import PID

_MOST_EARLY_BYTES = 20_000_000  # children map the parcel's arrays, and copy these
_SEARCHED_PARTS = 500
_OF_THIS_PROCESS = "it is an id, a handle or a cache of this process, and children have their own"
_A_FLAG = "it is an 'already initialised' flag, and children do that set-up themselves"
_COSTLY_PARTS = 10_000  # which take about as long to pickle as a warm start does


@dataclass
class Changes:
    early: dict[str, bytes] = field(default_factory=dict)  # a pickled Package, by its name
    late: list[Entry] = field(default_factory=list)
    held_back: dict[str, list[Difference]] = field(default_factory=dict)  # see on_demand.py


class Sender:
    """For one packing, while its survey lasts."""

    def __init__(self, survey: Survey, destination: Destination) -> None:
        self._surveyor = survey.surveyor
        self._found = survey.differences
        self._destination = destination
        self.left_out: dict[Difference, str] = {}  # with the reason
        self.missed: list[str] = []  # those that the user may have meant, for a notice
        self._parts_met = itertools.count()  # by all its picklers
        if destination.is_remote:
            self._found = [*filter(intent.for_another_machine(self._surveyor), self._found)]
        self._is_deliberate = functools.cache(lambda each: intent.is_deliberate(each, survey[0]))
        self._by_value = {id(each.value) for each in self._found if self._has_a_new_name(each)}

    def changes(self) -> Changes:
        changes, costly = Changes(), this_process.costly_modules
        unused = costly - this_process.modules_of_workers
        waiting = _grouped(self._found, lambda m: m if m in costly else scope.package_of(m))
        while waiting:
            found = waiting.pop(name := next(iter(waiting)))
            if name in unused and isinstance(self._destination, ToWorker):
                changes.held_back[name] = found
                continue
            before = len(changes.late)
            is_costly = self._is_costly(functools.partial(self._add_somehow, name, found, changes))
            if is_costly and name not in costly and (apart := self._split_off(name, found)):
                del changes.late[before:], changes.early[name]
                waiting |= apart
        others = {id(each.value) for each in self._found if not each.went_early}
        self._destination.by_value |= self._by_value & others
        return changes

    def tell_what_is_missed(self) -> None:
        """A library may have made the change, so the words do not put it down to the user."""
        say_new(
            "these values inside libraries cannot be sent to child processes, which will use each "
            "library's default instead",
            self.missed,
            IF_IT_IS_YOURS,
        )

    def changes_to(self, logger: logging.Logger) -> dict[str, Any]:
        """For one that is named after a library."""
        baseline, package = self._surveyor.baseline, logger.name.partition(".")[0]
        if not (scope.is_compared(logger.name) and package in baseline.modules):
            return {}
        return library_loggers.changes(logger, baseline.loggers.get(logger.name), self._can_send)

    def _can_send(self, members: list[Any], what: str) -> bool:
        try:
            (pickler := self._pickler(with_handles=True)).dumps(members)
            if pickler.refusal:
                raise pickler.refusal
        except Exception as error:
            error.__traceback__ = None  # a cycle, which would hold the user's objects
            named = {*map(id, list(origins.main_globals().values()))}
            if any(id(each) in named for each in members if not is_plain(each)):
                self.missed.append(f"{what} ({reason_of(error)})")
            return False
        return True

    def reference_to(self, value: Any) -> Reduced:
        """A library's own instance stays that one, if nothing in it is hidden from comparison."""
        if self._is_known_by_name(place := self._surveyor.place_of(value)):
            with contextlib.suppress(Exception):  # then its stand-ins will say why
                self._pickler(opened=value).dumps(value)
                return incoming.original_at, (place,)
        if self._is_known_by_name(place := self._surveyor.holder_of(value)) and all(
            each.went_early for each in self._found if each.value is value
        ):
            return incoming.current_at, (place,)
        return NotImplemented

    def _is_known_by_name(self, place: places.Place | None) -> bool:
        return {*map(type, place or ())} == {str} and not self._destination.is_remote

    def references_to_containers(self) -> dict[int, Call]:
        """The same for a library's lists, dicts and sets, by id. Those have no reducer."""
        held = (each for each in self._arguments.values() if type(each) in (dict, list, set))
        reduced = {id(each): self.reference_to(each) for each in held}
        return {
            key: Call(how[0], *how[1]) for key, how in reduced.items() if how is not NotImplemented
        }

    def _add_somehow(self, name: str, found: list[Difference], changes: Changes) -> None:
        try:
            self._add(name, found, changes)
        except Exception:  # one of them can no longer be sent as it was
            for each in found:
                each.went_early = False
            self._add(name, found, changes)

    def _is_costly(self, pickling: Callable[[], object]) -> bool:
        before = next(self._parts_met)
        pickling()
        return next(self._parts_met) - before > _COSTLY_PARTS

    def _split_off(self, package: str, found: list[Difference]) -> dict[str, list[Difference]]:
        """Those of its modules that are costly alone count as packages from now on."""
        alone = {
            module
            for module, own in _grouped(found, str).items()
            if self._is_costly(functools.partial(self._goes_early, [e.contents for e in own]))
        } - {package}
        this_process.costly_modules.update(alone or [package])
        return (
            _grouped(found, lambda module: module if module in alone else package) if alone else {}
        )

    def _add(self, name: str, found: list[Difference], changes: Changes) -> None:
        sent, late = self._sort(found)
        early = [each for each in sent if each not in late]
        by_cache = collections.defaultdict(list)
        for each in early:
            if caches.is_cache(each) and not is_plain(*each.contents):
                by_cache[id(each.owner)].append(each)
        in_caches = {*itertools.chain(*by_cache.values())}
        settings = [each for each in early if each not in in_caches]
        pickled = [each for each in settings if not is_plain(*each.contents)]
        hooks = self._fork_hooks(name, pickled) if settings else []
        meant = [each for each in sent if not (caches.is_cache(each) or each.is_a_reordering)]
        package = Package(
            homes={each.place[0] for each in meant},
            modules=self._imported_first(name, meant),
            plain=[_entry(each) for each in settings if is_plain(*each.contents)],
            pickled=self._dumps(pickled, hooks)[0] if pickled or hooks else b"",
            is_pickled=[not is_plain(*each.contents) for each in settings],
            caches=[self._cache(name, entries) for entries in by_cache.values()],
        )
        for each in found:
            each.went_early = False
        for each in early:
            each.went_early = True
        changes.early[name] = pickle.dumps(package)
        changes.late += [_entry(each) for each in sent if each in late]

    def _dumps(self, early: list[Difference], hooks: list[Any]) -> tuple[bytes, list[str]]:
        """With the modules that loading it imports."""
        pickler = self._pickler()
        pickled = bytes(pickler.dumps(([*map(_entry, early)], hooks)))
        if pickler.met_users_code:
            raise Obstacle("it refers to a class or function from the notebook")
        return pickled, [*pickler.destination.definitions.libraries]

    def _cache(self, package: str, entries: list[Difference]) -> incoming.Cache:
        pickled, modules = self._dumps(entries, [])
        others = [name for name in modules if scope.package_of(name) != package]
        libraries = [n for n in others if n.partition(".")[0] not in sys.stdlib_module_names]
        return incoming.Cache([entries[0].place[0], *libraries], pickled)

    def _fork_hooks(self, package: str, pickled: list[Difference]) -> list[Any]:
        hooks = registrations.fork_hooks_of(package, [each.value for each in pickled])
        return [hook for hook in hooks if self._goes_early(hook)]

    def _goes_early(self, value: Any) -> bool:
        with contextlib.suppress(Exception):
            size = (pickler := self._pickler()).dumps(value).nbytes
            return size <= _MOST_EARLY_BYTES and not pickler.met_users_code
        return False

    def _sort(self, found: list[Difference]) -> tuple[list[Difference], set[Difference]]:
        """Those that travel, and which of them are late."""
        late, stayed, doubtful = set(), list[Difference](), []
        for each in found:
            with self._or_stays(each, stayed):
                if self._is_an_argument(each):
                    late.add(each)
                elif self._is_of_no_use(each):
                    stayed.append(each)
                    self.left_out[each] = _OF_THIS_PROCESS
                elif not (each.went_early or self._always_travels(each)):
                    doubtful.append(each)
        # Together first, since each may lead to the same large web of objects.
        if len(doubtful) == 1 or (
            doubtful and not self._goes_early([e.contents for e in doubtful])
        ):
            for each in doubtful:
                with self._or_stays(each, stayed):
                    late.update([each] * self._is_late(each))
        left = {*stayed, *init_flags.without_effects(found, stayed)}
        for each in left:
            self.left_out.setdefault(each, _A_FLAG)
        sent = [each for each in found if each not in left]
        sent += itertools.chain.from_iterable(map(caches.emptied, stayed))
        # A container's entries stay together, and so in their order.
        containers = {id(each.owner) for each in late if type(each.place[-1]) is tuple}
        return sent, late.union(each for each in sent if id(each.owner) in containers)

    @contextlib.contextmanager
    def _or_stays(self, found: Difference, stayed: list[Difference]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            stayed.append(found)
            error.__traceback__ = None  # a cycle, which would hold the user's objects
            self.left_out[found] = reason_of(error)
            if self._is_deliberate(found):
                self.missed.append(f"{places.spell(found.place)} ({reason_of(error)})")

    def _is_an_argument(self, found: Difference) -> bool:
        """Whether a weak table lists an object that the child is sent. It must list that copy."""
        held = caches.weakly_held(found)
        if held is None or self._surveyor.is_paired(held) or id(held) not in self._arguments:
            return False
        if not (caches.is_costly(found) or is_users(held) or self._goes_early(held)):
            return False  # it would bring a stand-in into the library
        others = (each for each in found.contents if each is not held)
        return self._goes_early([e for e in others if not (paths.is_code(e) and is_users(e))])

    @functools.cached_property
    def _arguments(self) -> dict[int, Any]:
        """The nearest objects that the child is sent, by id."""
        return {id(each): each for each in paths.nearby(self._destination.roots, _SEARCHED_PARTS)}

    def _is_of_no_use(self, found: Difference) -> bool:
        if (held := caches.weakly_held(found)) is not None and not caches.is_by_name(found):
            return not self._surveyor.is_paired(held)
        if found.before == PID and init_flags.is_refused_if_changed(found):
            return True  # the library would think that it has been forked
        return found.is_the_main_threads_id or _is_a_descriptor(found) or caches.is_costly(found)

    def _always_travels(self, found: Difference) -> bool:
        others = (each for each in found.contents if not is_plain(each))
        return all(self._surveyor.is_paired(each) and not is_users(each) for each in others)

    def _is_late(self, found: Difference) -> bool:
        """Raises if it cannot travel at all."""
        pickler = self._pickler()
        try:
            is_late = pickler.dumps(found.contents).nbytes > _MOST_EARLY_BYTES
        except Exception:
            is_deliberate = self._is_deliberate(found)
            if not is_deliberate and intent.is_made_on_demand(found):
                raise
            is_late, pickler = True, self._pickler(with_handles=not self._destination.is_remote)
            pickler.dumps(found.contents)
            if not (is_deliberate or pickler.has_only_files):
                raise
        if (is_late or pickler.met_users_code) and pickler.refusal:
            raise pickler.refusal  # the parcel's pickler would put a stand-in there
        return is_late or pickler.met_users_code

    def _pickler(self, opened: Any = ABSENT, with_handles: bool = False) -> LibraryPickler:
        pickler = LibraryPickler(self._surveyor, opened, with_handles, self._parts_met)
        pickler.destination.by_value = self._by_value
        return pickler

    def _has_a_new_name(self, found: Difference) -> bool:
        """Whether a child would find something else, or nothing, by the value's own name."""
        value = found.value
        if is_plain(value) or self._surveyor.place_of(value):
            return False
        if not (paths.is_code(value) or "__wrapped__" in parts.namespace(value)):
            return bool(type(value).__module__ == found.place[0])
        is_home = getattr(value, "__module__", None) == found.place[0]
        is_namesake = getattr(value, "__name__", None) == found.place[-1]
        return is_namesake and (is_home or issubclass(type(found.owner), type))

    def _imported_first(self, package: str, sent: list[Difference]) -> list[str]:
        """An initialisation flag must not come without the modules that it imported."""
        if package == "torch" or not sent:
            return []
        own = self._surveyor.modules_of(package)
        if package.startswith("torch."):  # whose registries name half of what is installed
            return own
        noted = {each.place[0] for each in sent if init_flags.may_be_a_flag(each)}
        if not noted:
            return [each for each in own if each not in this_process.costly_modules]
        return [*own, *itertools.chain.from_iterable(map(self._surveyor.contributors, noted))]


def _grouped(
    found: list[Difference], name_for: Callable[[str], str]
) -> dict[str, list[Difference]]:
    groups = collections.defaultdict(list)
    for each in found:
        groups[name_for(each.place[0])].append(each)
    return groups


def _entry(found: Difference) -> Entry:
    change = Change(found.place, found.before, found.order, caches.is_cache(found))
    return change, found.item_key, found.value


def _is_a_descriptor(found: Difference) -> bool:
    """By its value first, since parsing a large module takes a tenth of a second."""
    if not descriptors.is_or_holds_one(found.value):
        return False
    named = {places.name_at(found.place): found.value}
    homes = {found.place[0], _home_of(found.owner)}
    return any(descriptors.holds_one(home, named) for home in homes)


def _home_of(owner: Any) -> str:
    return str((owner if issubclass(type(owner), type) else type(owner)).__module__)
