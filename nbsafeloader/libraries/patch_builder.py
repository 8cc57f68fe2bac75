"""Decide which differences a child gets, and pack them.

An *early* one holds only libraries' things, and waits until the child imports its package.
A *late* one holds the user's code, a handle or much data, and goes in the payload's own pickle.

Pickle what a library holds, as far as the user's code, and never with a stand-in.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import logging
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.errors import LIBRARY_CHANGE_FIX, SendProblem, print_new_items, reason_of
from nbsafeloader.base.objects import attributes, object_graph, origins, process_local
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.base.patches import unwrap_patch
from nbsafeloader.base.pickle_steps import CallOnLoad, LazyList, LazyValue, Reduced
from nbsafeloader.base.this_process import BACKENDS, this_process
from nbsafeloader.libraries import baseline as library_loggers
from nbsafeloader.libraries import (
    diff_entries,
    fingerprints,
    init_flags,
    library_modules,
    patch_applier,
    raw_access,
    send_rules,
)
from nbsafeloader.libraries.diff_entries import DiffEntry, is_front_ends, is_plain, is_users
from nbsafeloader.libraries.differ import LibraryDiff, LibraryDiffer
from nbsafeloader.libraries.fingerprints import PID
from nbsafeloader.libraries.patch_applier import PackagePatch, PatchEntry, PatchTarget
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.pickling import classes, hooks_and_signals, reducer_registry, unpickler
from nbsafeloader.pickling.destination import Destination, ToLoaderWorker
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.reducers.per_worker import is_per_worker

_MOST_EARLY_BYTES = 20_000_000  # children map the payload's arrays, and copy these
_SEARCHED_PARTS = 500
_OF_THIS_PROCESS = "it is an id, a handle or a cache of this process, and children have their own"
_A_FLAG = "it is an 'already initialised' flag, and children do that set-up themselves"
_COSTLY_PARTS = 10_000  # which take about as long to pickle as a warm start does


@dataclass
class LibraryPatch:
    early: dict[str, bytes] = field(default_factory=dict)  # a pickled Package, by its name
    late: list[PatchEntry] = field(default_factory=list)
    held_back: dict[str, list[DiffEntry]] = field(default_factory=dict)  # see on_demand.py


class PatchBuilder:
    """For one packing, while its survey lasts."""

    def __init__(self, survey: LibraryDiff, destination: Destination) -> None:
        self._surveyor = survey.differ
        self._found = survey.entries
        self._destination = destination
        self.not_sent: dict[DiffEntry, str] = {}  # with the reason
        self.missed: list[str] = []  # those that the user may have meant, for a notice
        self._parts_met = itertools.count()  # by all its picklers
        if destination.is_remote:
            self._found = [*filter(send_rules.for_another_machine(self._surveyor), self._found)]
        self._is_deliberate = functools.cache(
            lambda each: send_rules.is_deliberate(each, survey[0])
        )
        self._by_value = {id(each.value) for each in self._found if self._has_a_new_name(each)}

    def build(self) -> LibraryPatch:
        changes, costly = LibraryPatch(), this_process.costly_modules
        unused = costly - this_process.modules_of_workers
        waiting = _grouped(
            self._found, lambda m: m if m in costly else library_modules.package_of(m)
        )
        while waiting:
            found = waiting.pop(name := next(iter(waiting)))
            if name in unused and isinstance(self._destination, ToLoaderWorker):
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
        print_new_items(
            "these values inside libraries cannot be sent to child processes, which will use each "
            "library's default instead",
            self.missed,
            LIBRARY_CHANGE_FIX,
        )

    def changes_to(self, logger: logging.Logger) -> dict[str, Any]:
        """For one that is named after a library."""
        baseline, package = self._surveyor.baseline, logger.name.partition(".")[0]
        if not (library_modules.is_compared(logger.name) and package in baseline.modules):
            return {}
        return library_loggers.logger_changes(
            logger, baseline.loggers.get(logger.name), self._can_send
        )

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
                return patch_applier.original_at, (place,)
        if self._is_known_by_name(place := self._surveyor.holder_of(value)) and all(
            each.went_early for each in self._found if each.value is value
        ):
            return patch_applier.current_at, (place,)
        return NotImplemented

    def _is_known_by_name(self, place: diff_entries.Location | None) -> bool:
        return {*map(type, place or ())} == {str} and not self._destination.is_remote

    def references_to_containers(self) -> dict[int, CallOnLoad]:
        """The same for a library's lists, dicts and sets, by id. Those have no reducer."""
        held = (each for each in self._arguments.values() if type(each) in (dict, list, set))
        reduced = {id(each): self.reference_to(each) for each in held}
        return {
            key: CallOnLoad(how[0], *how[1])
            for key, how in reduced.items()
            if how is not NotImplemented
        }

    def _add_somehow(self, name: str, found: list[DiffEntry], changes: LibraryPatch) -> None:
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

    def _split_off(self, package: str, found: list[DiffEntry]) -> dict[str, list[DiffEntry]]:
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

    def _add(self, name: str, found: list[DiffEntry], changes: LibraryPatch) -> None:
        sent, late = self._sort(found)
        early = [each for each in sent if each not in late]
        by_cache = collections.defaultdict(list)
        for each in early:
            if send_rules.is_cache(each) and not is_plain(*each.contents):
                by_cache[id(each.owner)].append(each)
        in_caches = {*itertools.chain(*by_cache.values())}
        settings = [each for each in early if each not in in_caches]
        pickled = [each for each in settings if not is_plain(*each.contents)]
        hooks = self._fork_hooks(name, pickled) if settings else []
        meant = [each for each in sent if not (send_rules.is_cache(each) or each.is_a_reordering)]
        package = PackagePatch(
            homes={each.location[0] for each in meant},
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

    def _dumps(self, early: list[DiffEntry], hooks: list[Any]) -> tuple[bytes, list[str]]:
        """With the modules that loading it imports."""
        pickler = self._pickler()
        pickled = bytes(pickler.dumps(([*map(_entry, early)], hooks)))
        if pickler.met_users_code:
            raise SendProblem("it refers to a class or function from the notebook")
        return pickled, [*pickler.destination.definitions.libraries]

    def _cache(self, package: str, entries: list[DiffEntry]) -> patch_applier.CachePatch:
        pickled, modules = self._dumps(entries, [])
        others = [name for name in modules if library_modules.package_of(name) != package]
        libraries = [n for n in others if n.partition(".")[0] not in sys.stdlib_module_names]
        return patch_applier.CachePatch([entries[0].location[0], *libraries], pickled)

    def _fork_hooks(self, package: str, pickled: list[DiffEntry]) -> list[Any]:
        hooks = hooks_and_signals.fork_hooks_of(package, [each.value for each in pickled])
        return [hook for hook in hooks if self._goes_early(hook)]

    def _goes_early(self, value: Any) -> bool:
        with contextlib.suppress(Exception):
            size = (pickler := self._pickler()).dumps(value).nbytes
            return size <= _MOST_EARLY_BYTES and not pickler.met_users_code
        return False

    def _sort(self, found: list[DiffEntry]) -> tuple[list[DiffEntry], set[DiffEntry]]:
        """Those that travel, and which of them are late."""
        late, stayed, doubtful = set(), list[DiffEntry](), []
        for each in found:
            with self._or_stays(each, stayed):
                if self._is_an_argument(each):
                    late.add(each)
                elif self._is_of_no_use(each):
                    stayed.append(each)
                    self.not_sent[each] = _OF_THIS_PROCESS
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
            self.not_sent.setdefault(each, _A_FLAG)
        sent = [each for each in found if each not in left]
        sent += itertools.chain.from_iterable(map(send_rules.emptied, stayed))
        # A container's entries stay together, and so in their order.
        containers = {id(each.owner) for each in late if type(each.location[-1]) is tuple}
        return sent, late.union(each for each in sent if id(each.owner) in containers)

    @contextlib.contextmanager
    def _or_stays(self, found: DiffEntry, stayed: list[DiffEntry]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            stayed.append(found)
            error.__traceback__ = None  # a cycle, which would hold the user's objects
            self.not_sent[found] = reason_of(error)
            if self._is_deliberate(found):
                self.missed.append(
                    f"{diff_entries.format_location(found.location)} ({reason_of(error)})"
                )

    def _is_an_argument(self, found: DiffEntry) -> bool:
        """Whether a weak table lists an object that the child is sent. It must list that copy."""
        held = send_rules.weakly_held(found)
        if held is None or self._surveyor.is_paired(held) or id(held) not in self._arguments:
            return False
        if not (send_rules.is_costly_cache(found) or is_users(held) or self._goes_early(held)):
            return False  # it would bring a stand-in into the library
        others = (each for each in found.contents if each is not held)
        return self._goes_early(
            [e for e in others if not (object_graph.is_code(e) and is_users(e))]
        )

    @functools.cached_property
    def _arguments(self) -> dict[int, Any]:
        """The nearest objects that the child is sent, by id."""
        return {
            id(each): each
            for each in object_graph.nearest_objects(self._destination.roots, _SEARCHED_PARTS)
        }

    def _is_of_no_use(self, found: DiffEntry) -> bool:
        if (held := send_rules.weakly_held(found)) is not None and not send_rules.is_by_name(found):
            return not self._surveyor.is_paired(held)
        if found.before == PID and init_flags.is_refused_if_changed(found):
            return True  # the library would think that it has been forked
        return (
            found.is_the_main_threads_id
            or _is_a_descriptor(found)
            or send_rules.is_costly_cache(found)
        )

    def _always_travels(self, found: DiffEntry) -> bool:
        others = (each for each in found.contents if not is_plain(each))
        return all(self._surveyor.is_paired(each) and not is_users(each) for each in others)

    def _is_late(self, found: DiffEntry) -> bool:
        """Raises if it cannot travel at all."""
        pickler = self._pickler()
        try:
            is_late = pickler.dumps(found.contents).nbytes > _MOST_EARLY_BYTES
        except Exception:
            is_deliberate = self._is_deliberate(found)
            if not is_deliberate and send_rules.is_made_on_demand(found):
                raise
            is_late, pickler = True, self._pickler(with_handles=not self._destination.is_remote)
            pickler.dumps(found.contents)
            if not (is_deliberate or pickler.has_only_files):
                raise
        if (is_late or pickler.met_users_code) and pickler.refusal:
            raise pickler.refusal  # the payload's pickler would put a stand-in there
        return is_late or pickler.met_users_code

    def _pickler(self, opened: Any = ABSENT, with_handles: bool = False) -> PatchPickler:
        pickler = PatchPickler(self._surveyor, opened, with_handles, self._parts_met)
        pickler.destination.by_value = self._by_value
        return pickler

    def _has_a_new_name(self, found: DiffEntry) -> bool:
        """Whether a child would find something else, or nothing, by the value's own name."""
        value = found.value
        if is_plain(value) or self._surveyor.place_of(value):
            return False
        if not (object_graph.is_code(value) or "__wrapped__" in raw_access.namespace(value)):
            return bool(type(value).__module__ == found.location[0])
        is_home = getattr(value, "__module__", None) == found.location[0]
        is_namesake = getattr(value, "__name__", None) == found.location[-1]
        return is_namesake and (is_home or issubclass(type(found.owner), type))

    def _imported_first(self, package: str, sent: list[DiffEntry]) -> list[str]:
        """An initialisation flag must not come without the modules that it imported."""
        if package == "torch" or not sent:
            return []
        own = self._surveyor.modules_of(package)
        if package.startswith("torch."):  # whose registries name half of what is installed
            return own
        noted = {each.location[0] for each in sent if init_flags.may_be_a_flag(each)}
        if not noted:
            return [each for each in own if each not in this_process.costly_modules]
        return [*own, *itertools.chain.from_iterable(map(self._surveyor.contributors, noted))]


def _grouped(found: list[DiffEntry], name_for: Callable[[str], str]) -> dict[str, list[DiffEntry]]:
    groups = collections.defaultdict(list)
    for each in found:
        groups[name_for(each.location[0])].append(each)
    return groups


def _entry(found: DiffEntry) -> PatchEntry:
    change = PatchTarget(found.location, found.before, found.order, send_rules.is_cache(found))
    return change, found.item_key, found.value


def _is_a_descriptor(found: DiffEntry) -> bool:
    """By its value first, since parsing a large module takes a tenth of a second."""
    if not process_local.holds_open_descriptor(found.value):
        return False
    named = {diff_entries.name_at(found.location): found.value}
    homes = {found.location[0], _home_of(found.owner)}
    return any(process_local.has_descriptor_among(home, named) for home in homes)


def _home_of(owner: Any) -> str:
    return str((owner if issubclass(type(owner), type) else type(owner)).__module__)


_STEPS = (CallOnLoad, LazyList, LazyValue)


class _ToLibrary(Destination):
    is_starting = accepts_placeholders = False
    is_sending_globals = True


class PatchPickler(Pickler):
    """What the child's library has already goes as its place.

    The pickle can be loaded unless it `met_users_code`, or was made `with_handles`.
    """

    def __init__(
        self, surveyor: LibraryDiffer, opened: Any, with_handles: bool, parts_met: Iterator[int]
    ) -> None:
        super().__init__(Destination() if with_handles else _ToLibrary())
        self.met_users_code = False
        self.refusal: Exception | None = None  # by an object that was then sent another way
        self._surveyor, self._opened, self._parts = surveyor, opened, parts_met

    @property
    def has_only_files(self) -> bool:
        """Whether its handles are files, and no sockets, pipes or locks, which are machinery."""
        kinds = self.destination.handlers
        is_machinery = any(
            origins.is_in_packages(each.__module__, ("socket", *BACKENDS)) for each in kinds
        )
        return not is_machinery and any(issubclass(each, io.IOBase) for each in kinds)

    def dumps(self, value: Any) -> memoryview:
        handles = self.destination.handles
        try:
            with handles.collecting() if handles else contextlib.nullcontext():
                return super().dumps(value)
        finally:
            self.clear_memo()  # it is part of a cycle

    def reducer_override(self, value: Any) -> Reduced:
        """An object that is only its attributes is copied as a fork would, though it refuses."""
        held = {} if object_graph.is_code(value) else origins.namespace_of(value)
        if (
            held
            and process_local.has_descriptor_among(type(value).__module__, held)
            and not reducer_registry.find_builtin_reducer(type(value))
        ):
            raise SendProblem("it holds a file descriptor of this process")
        if base := _plain_base_of(type(value)):
            state = attributes.read_all(value), raw_access.items(value)
            return base.__new__, (type(value),), state, None, None, _fill
        try:
            reduced = super().reducer_override(value)
            # A semaphore's state has an address, which the child does not use.
            is_a_semaphore = self.destination.handles and "_semlock" in held
            return (object, ()) if is_a_semaphore else reduced
        except (TypeError, pickle.PicklingError, NotImplementedError) as error:
            # A new object may hold what an import made, as an edited copy of the defaults does.
            if self._opened is raw_access.ABSENT and (
                place := self._surveyor.place_of_opaque(value)
            ):
                self.refusal = error.with_traceback(None)
                self.destination.definitions.libraries[place[0]] = None
                return patch_applier.original_at, (place,)
            kind = type(value)
            if not (
                raw_access.has_only_python_state(kind)
                and library_modules.has_settings(str(kind.__module__))
            ):
                raise
            self.refusal = error.with_traceback(None)
            return object.__new__, (kind,), attributes.read_all(value), None, None, attributes.write

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        next(self._parts)
        if kind in object_graph.SCALAR_TYPES:
            if process_local.is_address(value):
                raise SendProblem("it is a memory address in this process")
            return None
        if kind is tuple or kind in _STEPS or value is self._opened:
            return None
        if is_users(value) or is_per_worker(value):
            self.met_users_code = True
            return ""
        is_named = issubclass(kind, (type, types.FunctionType)) and origins.is_found_by_name(value)
        is_there_too = issubclass(kind, io.IOBase) or (
            is_named and unwrap_patch(value) is not value
        )
        if is_front_ends(value) and not is_there_too:
            raise SendProblem("it belongs to the kernel")
        if kind is dict and fingerprints.is_of_a_module(value):
            raise SendProblem("it holds all of a module's globals")
        if place := not is_named and self._surveyor.place_of(value):
            self.destination.definitions.libraries[place[0]] = None
            return place
        if unpickler.has_finalizer(kind) and not self.destination.handles:
            raise SendProblem("a copy could close or delete what the original uses")
        return None

    def _replace(self, value: Any, obstacle: SendProblem) -> Reduced:
        raise obstacle


def _plain_base_of(kind: type) -> Any:
    """For a library's list or dict that pickle would fill through its methods, which may refuse."""
    if (
        base := raw_access.base_among(kind, (list, dict))
    ) is None or reducer_registry.find_user_reducer(kind):
        return None
    own = [each for each in kind.__mro__[:-1] if each is not base]
    is_plain = all(classes.is_made_in_python(e) and not defines_pickling(e) for e in own)
    return base if is_plain and not reducer_registry.find_stock_reducer(kind) else None


def _fill(container: Any, state: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
    attributes.write(container, state[0])
    raw_access.refill(container, state[1])
