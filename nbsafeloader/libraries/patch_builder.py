"""Turns a diff into the patch that a child is sent. It runs in the parent, at each start.

Each entry of the diff goes one of three ways:

- *Early*, if it holds only libraries' objects. It is pickled with the rest of its package's
  entries, and the child loads that pickle only if and when it imports the package.
- *Late*, if it holds the user's code, a handle or much data. It goes in the payload's main pickle.
- Not at all, and the child keeps the library's default. A library never gets a placeholder.

A large patch that no DataLoader worker has needed is *held back*: see `state_capture`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.errors import SendProblem, reason_of
from nbsafeloader.base.objects import attributes, object_graph, origins, process_local
from nbsafeloader.base.patches import unwrap_patch
from nbsafeloader.base.pickle_steps import CallOnLoad, LazyList, LazyValue, Reduced
from nbsafeloader.base.this_process import BACKENDS, this_process
from nbsafeloader.libraries import (
    init_flags,
    library_modules,
    patch_applier,
    raw_access,
    send_rules,
)
from nbsafeloader.libraries.diff_entries import (
    DiffEntry,
    Location,
    belongs_to_kernel,
    belongs_to_user,
    format_location,
    is_plain,
)
from nbsafeloader.libraries.differ import LibraryDiff, LibraryDiffer
from nbsafeloader.libraries.fingerprints import is_module_namespace
from nbsafeloader.libraries.library_modules import package_of
from nbsafeloader.libraries.patch_applier import CachePatch, PackagePatch, PatchEntry, PatchTarget
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.pickling import classes, hooks_and_signals, reducer_registry, unpickler
from nbsafeloader.pickling.destination import Destination, ToLoaderWorker
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.reducers.per_worker import is_per_worker

_MOST_EARLY_BYTES = 20_000_000  # children copy an early pickle, but map the main pickle's arrays
_COSTLY_OBJECTS = 10_000  # which take about as long to pickle as a warm start does
_SEARCHED_ARGUMENTS = 500
_STEP_TYPES = (CallOnLoad, LazyList, LazyValue)

# The reasons for leaving an entry out on purpose. check() shows them, and no notice does.
_OF_THIS_PROCESS = "it is an id, a handle or a cache of this process, and children have their own"
_A_FLAG = "it is an 'already initialised' flag, and children do that set-up themselves"


@dataclass
class LibraryPatch:
    early: dict[str, bytes] = field(default_factory=dict)  # a pickled PackagePatch, by package
    late: list[PatchEntry] = field(default_factory=list)
    held_back: dict[str, list[DiffEntry]] = field(default_factory=dict)  # by module


class PatchBuilder:
    """Builds the patch for one payload. It is valid only as long as its diff is."""

    def __init__(self, diff: LibraryDiff, destination: Destination) -> None:
        self.differ = diff.differ
        self.not_sent: dict[DiffEntry, str] = {}  # with the reason
        self._destination = destination
        is_remote = destination.is_remote
        self._entries = send_rules.entries_for_another_machine(diff) if is_remote else diff.entries
        self._by_value = {id(each.value) for each in self._entries if self._has_taken_a_name(each)}
        self._is_deliberate = functools.cache(
            functools.partial(send_rules.is_deliberate, differ=diff.differ)
        )
        self._objects_pickled = itertools.count()  # by all of this builder's picklers

    def build(self) -> LibraryPatch:
        """Pickle the early entries package by package, and collect the others."""
        patch, costly = LibraryPatch(), this_process.costly_modules
        unused = costly - this_process.modules_of_workers
        groups = _grouped(self._entries, lambda m: m if m in costly else package_of(m))
        while groups:
            entries = groups.pop(name := next(iter(groups)))
            if name in unused and isinstance(self._destination, ToLoaderWorker):
                patch.held_back[name] = entries
                continue
            late_count = len(patch.late)
            is_costly = self._is_costly(functools.partial(self._add_or_retry, name, entries, patch))
            is_newly_costly = is_costly and name not in costly
            if is_newly_costly and (split := self._split_off_costly(name, entries)):
                del patch.late[late_count:], patch.early[name]
                groups |= split
        not_early = {id(each.value) for each in self._entries if not each.was_sent_early}
        self._destination.by_value |= self._by_value & not_early
        return patch

    def lost_changes(self) -> list[str]:
        """After `build`, list the changes that the user may have meant and that cannot be sent."""
        return [
            f"{format_location(entry.location)} ({reason})"
            for entry, reason in self.not_sent.items()
            if reason not in (_OF_THIS_PROCESS, _A_FLAG) and self._is_deliberate(entry)
        ]

    def why_not_sendable(self, value: Any) -> str | None:
        """Return why the main pickle could not hold `value` without a placeholder, or None."""
        try:
            pickler = self._pickler(with_handles=True)
            pickler.dumps(value)
        except Exception as error:
            error.__traceback__ = None  # a cycle, which would hold the user's objects
            return reason_of(error)
        return reason_of(pickler.bypassed_error) if pickler.bypassed_error else None

    # Library objects among the child's arguments

    def reduce_library_object(self, value: Any) -> Reduced:
        """Reduce a library's own object to its location, so that the child uses its counterpart.

        That is right only if the diff sees all that the object holds.
        """
        if self._child_can_follow(location := self.differ.location_of(value)):
            with contextlib.suppress(Exception):  # then it is copied, and its placeholders say why
                self._pickler(look_inside=value).dumps(value)
                return patch_applier.original_at, (location,)
        if self._child_can_follow(location := self.differ.location_of_generator(value)) and all(
            entry.was_sent_early for entry in self._entries if entry.value is value
        ):
            return patch_applier.patched_at, (location,)
        return NotImplemented

    def container_references(self) -> dict[int, CallOnLoad]:
        """As `reduce_library_object`, by id, for lists, dicts and sets. These take no reducer."""
        references = {}
        for key, value in self._arguments.items():
            if type(value) in (dict, list, set):
                reduced = self.reduce_library_object(value)
                if reduced is not NotImplemented:
                    references[key] = CallOnLoad(reduced[0], *reduced[1])
        return references

    def _child_can_follow(self, location: Location | None) -> bool:
        """Whether the location has only attribute names, and the child is on this machine."""
        return {*map(type, location or ())} == {str} and not self._destination.is_remote

    @functools.cached_property
    def _arguments(self) -> dict[int, Any]:
        """The objects nearest to the child's arguments, by id."""
        nearest = object_graph.nearest_objects(self._destination.roots, _SEARCHED_ARGUMENTS)
        return {id(each): each for each in nearest}

    # One package's patch

    def _add_or_retry(self, package: str, entries: list[DiffEntry], patch: LibraryPatch) -> None:
        try:
            self._add(package, entries, patch)
        except Exception:  # an entry that was sent early last time no longer can be
            for entry in entries:
                entry.was_sent_early = False
            self._add(package, entries, patch)

    def _add(self, package: str, entries: list[DiffEntry], patch: LibraryPatch) -> None:
        sent, late = self._select(entries)
        early = [each for each in sent if each not in late]
        settings, by_cache = [], collections.defaultdict(list)
        for entry in early:
            if send_rules.is_cache(entry) and not is_plain(*entry.contents):
                by_cache[id(entry.owner)].append(entry)
            else:
                settings.append(entry)
        pickled = [each for each in settings if not is_plain(*each.contents)]
        hooks = self._fork_hooks(package, pickled) if settings else []
        changes = [each for each in sent if not (send_rules.is_cache(each) or each.is_a_reordering)]
        package_patch = PackagePatch(
            changed_modules={each.location[0] for each in changes},
            imports=self._modules_to_import(package, changes),
            plain=[_patch_entry(each) if is_plain(*each.contents) else None for each in settings],
            pickled=self._pickle_early(pickled, hooks)[0] if pickled or hooks else b"",
            caches=[self._cache_patch(package, of_cache) for of_cache in by_cache.values()],
        )
        for entry in entries:
            entry.was_sent_early = False
        for entry in early:
            entry.was_sent_early = True
        patch.early[package] = pickle.dumps(package_patch)
        patch.late += [_patch_entry(each) for each in sent if each in late]

    def _pickle_early(self, entries: list[DiffEntry], hooks: list[Any]) -> tuple[bytes, list[str]]:
        """Return the pickle, and the modules that loading it imports."""
        pickler = self._pickler()
        pickled = bytes(pickler.dumps(([*map(_patch_entry, entries)], hooks)))
        if pickler.met_user_code:
            raise SendProblem("it refers to a class or function from the notebook")
        return pickled, [*pickler.destination.definitions.libraries]

    def _cache_patch(self, package: str, entries: list[DiffEntry]) -> CachePatch:
        pickled, modules = self._pickle_early(entries, [])
        others = [name for name in modules if package_of(name) != package]
        awaited = [name for name in others if name.partition(".")[0] not in sys.stdlib_module_names]
        return CachePatch([entries[0].location[0], *awaited], pickled)

    def _fork_hooks(self, package: str, pickled: list[DiffEntry]) -> list[Any]:
        hooks = hooks_and_signals.fork_hooks_of(package, [each.value for each in pickled])
        return [hook for hook in hooks if self._can_be_early(hook)]

    def _modules_to_import(self, package: str, changes: list[DiffEntry]) -> list[str]:
        """Return the modules that the child must import before it applies a package's changes.

        A setting may rely on the rest of its package, and an initialisation flag must not come
        without the modules that the initialisation imported.
        """
        if package == "torch" or not changes:
            return []
        own = self.differ.loaded_modules_of(package)
        if package.startswith("torch."):  # whose registries name half of what is installed
            return own
        with_flags = {each.location[0] for each in changes if init_flags.may_be_a_flag(each)}
        if not with_flags:
            return [name for name in own if name not in this_process.costly_modules]
        return own + [name for m in with_flags for name in self.differ.modules_registered_in(m)]

    def _is_costly(self, pickle_something: Callable[[], object]) -> bool:
        before = next(self._objects_pickled)
        pickle_something()
        return next(self._objects_pickled) - before > _COSTLY_OBJECTS

    def _split_off_costly(
        self, package: str, entries: list[DiffEntry]
    ) -> dict[str, list[DiffEntry]]:
        """Give each of a costly package's modules that is costly alone its own patch, from now on.

        Returns the new groups of entries. If there are none, the whole package counts as costly.
        """
        costly = {
            module
            for module, own in _grouped(entries, str).items()
            if self._is_costly(functools.partial(self._can_be_early, [e.contents for e in own]))
        } - {package}
        this_process.costly_modules.update(costly or [package])
        return _grouped(entries, lambda m: m if m in costly else package) if costly else {}

    # Early, late or not at all

    def _select(self, entries: list[DiffEntry]) -> tuple[list[DiffEntry], set[DiffEntry]]:
        """Return the entries to send, and those among them that are late."""
        late, unsent, untried = set(), list[DiffEntry](), []
        for entry in entries:
            with self._unsent_on_error(entry, unsent):
                if self._weakly_holds_an_argument(entry):
                    late.add(entry)
                elif send_rules.is_useless_to_child(entry, self.differ):
                    unsent.append(entry)
                    self.not_sent[entry] = _OF_THIS_PROCESS
                elif not (entry.was_sent_early or self._needs_no_trial(entry)):
                    untried.append(entry)
        # Several are tried together first, since each may lead to the same large graph of objects.
        if not (len(untried) > 1 and self._can_be_early([each.contents for each in untried])):
            for entry in untried:
                with self._unsent_on_error(entry, unsent):
                    if self._is_late(entry):
                        late.add(entry)
        left_out = {*unsent, *init_flags.flags_without_effects(entries, unsent)}
        for entry in left_out:
            self.not_sent.setdefault(entry, _A_FLAG)
        sent = [each for each in entries if each not in left_out]
        sent += itertools.chain.from_iterable(map(send_rules.cache_removals, unsent))
        # A container's items are all early or all late, so that they keep their order.
        containers = {id(each.owner) for each in late if type(each.location[-1]) is tuple}
        return sent, late.union(each for each in sent if id(each.owner) in containers)

    @contextlib.contextmanager
    def _unsent_on_error(self, entry: DiffEntry, unsent: list[DiffEntry]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.__traceback__ = None  # a cycle, which would hold the user's objects
            unsent.append(entry)
            self.not_sent[entry] = reason_of(error)

    def _weakly_holds_an_argument(self, entry: DiffEntry) -> bool:
        """Whether a weak container has an object that the child is sent. It must get that copy."""
        held = send_rules.weakly_held(entry)
        if held is None or self.differ.is_paired(held) or id(held) not in self._arguments:
            return False
        if not (
            send_rules.is_costly_cache(entry) or belongs_to_user(held) or self._can_be_early(held)
        ):
            return False  # it would bring a placeholder into the library
        others = (each for each in entry.contents if each is not held)
        return self._can_be_early(
            [each for each in others if not (object_graph.is_code(each) and belongs_to_user(each))]
        )

    def _needs_no_trial(self, entry: DiffEntry) -> bool:
        """Whether the entry holds only scalars, and objects that the child's library has too."""
        others = (each for each in entry.contents if not is_plain(each))
        return all(self.differ.is_paired(each) and not belongs_to_user(each) for each in others)

    def _can_be_early(self, value: Any) -> bool:
        with contextlib.suppress(Exception):
            size = (pickler := self._pickler()).dumps(value).nbytes
            return size <= _MOST_EARLY_BYTES and not pickler.met_user_code
        return False

    def _is_late(self, entry: DiffEntry) -> bool:
        """Whether the entry must go in the main pickle. Raises if it cannot be sent at all."""
        pickler = self._pickler()
        try:
            is_late = pickler.dumps(entry.contents).nbytes > _MOST_EARLY_BYTES
        except Exception:
            # Handles are sent if the user meant that, or are files that the child would not open.
            is_deliberate = self._is_deliberate(entry)
            if not is_deliberate and send_rules.is_made_on_demand(entry):
                raise
            is_late, pickler = True, self._pickler(with_handles=not self._destination.is_remote)
            pickler.dumps(entry.contents)
            if not (is_deliberate or pickler.met_only_files):
                raise
        if (is_late or pickler.met_user_code) and pickler.bypassed_error:
            raise pickler.bypassed_error  # the main pickler would put a placeholder there
        return is_late or pickler.met_user_code

    def _has_taken_a_name(self, entry: DiffEntry) -> bool:
        """Whether the value must be pickled by value, as its own name would mislead a child.

        A child would find the library's original under that name, or nothing.
        """
        value, module = entry.value, entry.location[0]
        if is_plain(value) or self.differ.is_paired(value):
            return False
        if not (object_graph.is_code(value) or "__wrapped__" in raw_access.namespace(value)):
            return bool(type(value).__module__ == module)
        is_in_own_module = getattr(value, "__module__", None) == module
        is_under_own_name = getattr(value, "__name__", None) == entry.location[-1]
        return is_under_own_name and (is_in_own_module or issubclass(type(entry.owner), type))

    def _pickler(self, look_inside: Any = ABSENT, with_handles: bool = False) -> _PatchPickler:
        pickler = _PatchPickler(self.differ, look_inside, with_handles, self._objects_pickled)
        pickler.destination.by_value = self._by_value
        return pickler


def _grouped(
    entries: list[DiffEntry], group_of: Callable[[str], str]
) -> dict[str, list[DiffEntry]]:
    """Group entries by a function of their module's name."""
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[group_of(entry.location[0])].append(entry)
    return groups


def _patch_entry(entry: DiffEntry) -> PatchEntry:
    target = PatchTarget(entry.location, entry.before, entry.order, send_rules.is_cache(entry))
    return target, entry.item_key, entry.value


class _ToLibrary(Destination):
    """An early pickle, which has no handles and no placeholders."""

    is_starting = accepts_placeholders = False
    is_sending_globals = True


class _PatchPickler(Pickler):
    """Pickles values for a library, and raises where the main pickler would use a placeholder.

    An object that the child's library has too is pickled as its location, except `look_inside`.
    The user's code is only noted in `met_user_code`. A pickle that has met some, or was made
    `with_handles`, is only a trial and cannot be loaded.
    """

    def __init__(
        self, differ: LibraryDiffer, look_inside: Any, with_handles: bool, counter: Iterator[int]
    ) -> None:
        super().__init__(Destination() if with_handles else _ToLibrary())
        self.met_user_code = False
        # From an object that refused to be pickled, and that only this pickler has a way to send.
        self.bypassed_error: Exception | None = None
        self._differ, self._look_inside, self._counter = differ, look_inside, counter

    @property
    def met_only_files(self) -> bool:
        """Whether the handles were files. Sockets, pipes and locks are a library's machinery."""
        kinds, machinery = self.destination.handlers, ("socket", *BACKENDS)
        if any(origins.is_in_packages(each.__module__, machinery) for each in kinds):
            return False
        return any(issubclass(each, io.IOBase) for each in kinds)

    def dumps(self, value: Any) -> memoryview:
        handles = self.destination.handles
        try:
            with handles.collecting() if handles else contextlib.nullcontext():
                return super().dumps(value)
        finally:
            self.clear_memo()  # the memo is part of a cycle

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        next(self._counter)
        if kind in object_graph.SCALAR_TYPES:
            if process_local.is_address(value):
                raise SendProblem("it is a memory address in this process")
            return None
        if kind is tuple or kind in _STEP_TYPES or value is self._look_inside:
            return None
        if belongs_to_user(value) or is_per_worker(value):
            self.met_user_code = True
            return ""
        is_named = issubclass(kind, (type, types.FunctionType)) and origins.is_found_by_name(value)
        is_our_patch = is_named and unwrap_patch(value) is not value
        child_has_its_own = is_our_patch or issubclass(kind, io.IOBase)
        if belongs_to_kernel(value) and not child_has_its_own:
            raise SendProblem("it belongs to the kernel")
        if kind is dict and is_module_namespace(value):
            raise SendProblem("it holds all of a module's globals")
        if not is_named and (location := self._differ.location_of(value)):
            self.destination.definitions.libraries[location[0]] = None
            return location
        if unpickler.has_finalizer(kind) and not self.destination.handles:
            raise SendProblem("a copy could close or delete what the original uses")
        return None

    def reducer_override(self, value: Any) -> Reduced:
        kind = type(value)
        namespace = {} if object_graph.is_code(value) else origins.namespace_of(value)
        if (
            namespace
            and process_local.has_descriptor_among(kind.__module__, namespace)
            and not reducer_registry.find_builtin_reducer(kind)
        ):
            raise SendProblem("it holds a file descriptor of this process")
        if base := _plain_container_base(kind):
            state = attributes.read_all(value), raw_access.items(value)
            return base.__new__, (kind,), state, None, None, _fill_container
        try:
            reduced = super().reducer_override(value)
        except (TypeError, pickle.PicklingError, NotImplementedError) as error:
            if (reduced := self._reduce_unpicklable(value)) is NotImplemented:
                raise
            self.bypassed_error = error.with_traceback(None)
            return reduced
        # A semaphore's state has an address, which the child does not use. This is only a trial.
        is_a_semaphore = self.destination.handles and "_semlock" in namespace
        return (object, ()) if is_a_semaphore else reduced

    def _reduce_unpicklable(self, value: Any) -> Reduced:
        """Find another way to send an object that has refused, or return NotImplemented."""
        # A new object may hold what an import made, as an edited copy of the defaults does.
        if self._look_inside is ABSENT and (location := self._differ.location_of_opaque(value)):
            self.destination.definitions.libraries[location[0]] = None
            return patch_applier.original_at, (location,)
        # An object that is only its attributes is copied as a fork would copy it.
        kind = type(value)
        is_compared = library_modules.are_instances_compared(str(kind.__module__))
        if is_compared and raw_access.has_only_python_state(kind):
            return object.__new__, (kind,), attributes.read_all(value), None, None, attributes.write
        return NotImplemented

    def _replace(self, value: Any, problem: SendProblem) -> Reduced:
        raise problem


def _plain_container_base(kind: type) -> Any:
    """Return list or dict, if `kind` is a subclass with no pickling of its own. Otherwise None.

    pickle would fill such a container through its own methods, which may refuse.
    """
    base = raw_access.base_among(kind, (list, dict))
    if base is None or reducer_registry.find_user_reducer(kind):
        return None
    own = [each for each in kind.__mro__[:-1] if each is not base]
    is_ordinary = all(
        classes.is_made_in_python(c) and not attributes.defines_pickling(c) for c in own
    )
    return base if is_ordinary and not reducer_registry.find_stock_reducer(kind) else None


def _fill_container(container: Any, state: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
    attributes.write(container, state[0])
    raw_access.refill(container, state[1])
