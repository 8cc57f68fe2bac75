"""A child's side: make the parent's changes in each library, as it is imported."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbsafeloader.base.errors import IF_IT_IS_YOURS, listing, reason_of
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import addresses, paths
from nbsafeloader.shipping import received
from nbsafeloader.shipping.code import registrations
from nbsafeloader.shipping.standins import StandIn, obstacle_of
from nbsafeloader.shipping.state import assigned, parts, places, scope
from nbsafeloader.shipping.state.differences import Order
from nbsafeloader.shipping.state.fork_hooks import ForkHooks
from nbsafeloader.shipping.state.imports import Imports
from nbsafeloader.shipping.state.parts import ABSENT
from nbsafeloader.shipping.state.places import WHOLE, Place
from nbsafeloader.shipping.state.tokens import Key, Reader, Token

_NOT_SET = (
    "these values inside libraries could not be set in a child process, which uses each library's "
    "default instead"
)


@dataclass
class Change:
    place: Place
    before: Token
    order: Order | None
    is_in_a_cache: bool  # so nothing is lost if it cannot be made


Entry = tuple[Change, Any, Any]  # with the item's key, and the value


class Cache(NamedTuple):
    """New entries for one. They are not worth an import, so they wait for their modules."""

    modules: list[str]
    pickled: bytes


@dataclass
class Package:
    homes: set[str]  # the modules in which something has changed, other than an order
    modules: list[str]  # to import first, once the child has one of those
    plain: list[Entry]  # numbers and text, which always load
    pickled: bytes  # the other entries, and the package's fork hooks
    is_pickled: list[bool]  # for each entry, in their order
    caches: list[Cache]


class Inheritance:
    """What one job has yet to change in its libraries. Any thread that imports may call it."""

    def __init__(self, job: received.Received) -> None:
        self.packages: dict[str, bytes] = {}
        self.imports = Imports(job.changes)
        self.imports.after.append(self.catch_up)
        self.on_import: dict[str, list[Callable[[], object]]] = {}
        self.settings: dict[str, bytes] = {}  # these four are for its own children
        self.uncompared: dict[str, str] = {}
        self.properties: list[Place] = []
        self.loggers: list[tuple[str, str, dict[str, Any]]] = []  # those that wait for a library
        self.put_off: list[str] = []  # imports, without which its own children would lack changes
        self._job = job
        self._unsettled: list[Entry] = []  # a later import may make their place, or overwrite it
        self._written: set[Place] = set()
        self._originals: dict[Place, Any] = {}
        self._caches: list[Cache] = []
        self._incomplete: list[tuple[Any, set[Key], Order]] = []  # with keys that imports will add
        self._fork_hooks = ForkHooks(self.imports, job.changes)
        self._delays = (
            1  # of the fork hooks, which wait for the job to load and for each catching up
        )

    def catch_up(self) -> None:
        self._delays += 1
        try:
            self._take_on_imports()
        finally:
            self.run_fork_hooks()

    def complete(self) -> None:
        """Before it starts a child, which gets only the changes that a comparison finds here."""
        modules, self.put_off = self.put_off, []
        if modules:
            self.imports.import_as_one(modules)

    def run_fork_hooks(self) -> None:
        """Call it once, when the job has loaded. Later imports then have theirs run too."""
        self._delays -= 1
        if not self._delays:
            self._fork_hooks.run_due()

    def _take_on_imports(self) -> None:
        for name, (module, before, _) in list(this_process.set_by_libraries.items()):
            if before is not None and module in self._job.parents_modules:
                os.environ[name] = before  # it has that import's effect, and all that came since
        for name in list(filter(_is_imported, list(self.on_import))):
            for action in self.on_import.pop(name, ()):
                action()
        for name in list(filter(_is_imported, list(self.packages))):
            if packed := self.packages.pop(name, None):
                self.take_on(name, pickle.loads(packed))
        entries, self._unsettled = self._unsettled, []
        self.apply(entries)
        for owner, awaited, order in self._incomplete:
            if arrived := awaited.intersection(items := Reader().items(owner)):
                awaited -= arrived
                parts.refill(owner, _in_order(items, order, {}))
        for cache in [each for each in self._caches if all(map(_is_imported, each.modules))]:
            with contextlib.suppress(Exception):  # the library fills it again
                self._caches.remove(cache)
                self.apply(_Unpickler(cache.pickled).load()[0])

    def apply(self, entries: list[Entry]) -> None:
        reader, failures = Reader(), {}
        for entry in entries:
            try:
                if not self._settle(entry, reader):
                    self._unsettled.append(entry)
            except Exception as error:
                if not entry[0].is_in_a_cache:
                    failures[places.spell(entry[0].place)] = reason_of(error)
        self._tell(failures)

    def assign(self, properties: dict[Place, Any]) -> None:
        self.properties, failures = [*properties], {}
        for place, value in properties.items():
            try:
                self._assign(place, value)
            except Exception as error:
                failures[places.spell(place)] = reason_of(error)
        self._tell(failures)

    def original_at(self, place: Place, reader: Reader) -> Any:
        """What was there before any change of ours. ABSENT if no import has made it yet."""
        if len(place) == 1:
            return sys.modules.get(place[0], ABSENT)
        if place not in self._originals:
            owner = self.original_at(place[:-1], reader)
            if owner is ABSENT or (found := places.part_of(owner, place[-1], reader)) is ABSENT:
                return ABSENT
            self._originals[place] = found
        return self._originals[place]

    def take_on(self, name: str, package: Package) -> None:
        import_rest = functools.partial(self.imports.import_as_one, package.modules)
        if any(map(_is_imported, package.homes)):
            import_rest()
        else:
            self.put_off += package.modules
            for home in package.homes:
                self.on_import.setdefault(home, []).append(import_rest)
        entries, hooks = package.plain, []
        try:
            if package.pickled:
                loaded, hooks = _Unpickler(package.pickled).load()
                sources = iter(entries), iter(loaded)
                entries = [next(sources[is_pickled]) for is_pickled in package.is_pickled]
        except Exception as error:
            self._tell({f"values in {name}": reason_of(error)})
        self.apply(entries)
        registrations.register(hooks, {})
        self._caches += package.caches

    def _assign(self, place: Place, value: Any) -> None:
        if type(value) is StandIn:
            raise obstacle_of(value)
        self.imports.import_as_one(place[:1])
        owner, name = assigned.owner_of(place), place[-1]
        try:
            own = assigned.read(owner, name)
        except AttributeError:
            own = ABSENT
        if not (own is value or (type(own) is type(value) in paths.ATOMS and own == value)):
            setattr(owner, name, value)
            self._job.changes.callback(_undo, _set_or_delete, owner, name, own)

    def _settle(self, entry: Entry, reader: Reader) -> bool:
        """Whether it is done with."""
        change, item_key, value = entry
        if (owner := self.original_at(change.place[:-1], reader)) is ABSENT:
            return False
        for part in [item_key, *(value.values() if change.order else [value])]:
            if type(part) is StandIn:
                raise obstacle_of(part)
        if change.place[-1] != WHOLE:
            return self._write(owner, entry, reader)
        if change.order:
            self._job.changes.callback(parts.refill, owner, parts.items(owner))
            is_keyed = type(owner) is parts.CACHED
            new = value if is_keyed else {key: (each, each) for key, each in value.items()}
            parts.refill(owner, _in_order(own := reader.items(owner), change.order, new))
            if type(owner) is list:
                self._job.filled_by_parent.append((owner, owner.copy()))
            if not is_keyed and (awaited := {*change.order.now} - own.keys() - new.keys()):
                self._incomplete.append((owner, awaited, Order([], change.order.now)))
        else:
            self._job.changes.callback(_copy_into, owner, owner.copy())
            _copy_into(owner, pickle.loads(value) if type(value) is bytes else value)
        return True

    def _write(self, owner: Any, entry: Entry, reader: Reader) -> bool:
        """Whether the place held the clean value. If not, an import has yet to put that there."""
        change, new_key, value = entry
        place, key = change.place, change.place[-1]
        write: Callable[[Any, Any, Any], None] = parts.set_attribute
        if type(key) is tuple:
            write, (target, own) = parts.set_item, places.item_at(owner, key, reader)
            target = new_key if own is ABSENT else target
        else:
            target, own = key, places.part_of(owner, key, reader)
        is_clean: bool = (ABSENT if own is ABSENT else reader.token(own)) == change.before
        if not is_clean and place in self._written:
            return False
        self._written.add(place)
        if own is not ABSENT and is_clean:
            self._originals.setdefault(place, own)
        if addresses.is_ctypes_data(own) and type(own) is type(value):
            self._job.changes.callback(_write_in_place, own, bytes(own))
            _write_in_place(own, bytes(value))  # C code, or a number, may hold its address
        elif own is not value:
            write(owner, target, value)
            self._job.changes.callback(_undo, write, owner, target, own)
            if issubclass(type(owner), parts.WEAK) or (not is_clean and _is_a_path(own)):
                # The library's exit handlers must clean up this process's things, not the parent's.
                self._job.until_exit.callback(_undo, write, owner, target, own)
                self._job.kept.append(entry)
        return is_clean

    def _tell(self, failures: dict[str, str]) -> None:
        if failures:
            items = (f"{what} ({why})" for what, why in failures.items())
            self._job.notify(listing(_NOT_SET, items, IF_IT_IS_YOURS))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self._reader = Reader()

    def persistent_load(self, place: Place) -> Any:
        return original_at(place, self._reader)


def inheritance() -> Inheritance:
    job = received.current()
    found: Inheritance = job.inheritance or Inheritance(job)
    job.inheritance = found
    return found


def original_at(place: Place, reader: Reader | None = None) -> Any:
    inheritance().imports.import_as_one([place[0]])
    if (found := inheritance().original_at(place, reader or Reader())) is ABSENT:
        raise LookupError(f"{places.spell(place)} does not exist in the child process")
    return found


def current_at(place: Place) -> Any:
    """What is there with the parent's early changes."""
    if (found := places.part_of(original_at(place[:-1]), place[-1], Reader())) is ABSENT:
        raise LookupError(f"{places.spell(place)} does not exist in the child process")
    return found


def _is_imported(name: str) -> bool:
    return name in sys.modules and not scope.is_midway(sys.modules.get(name))


def _is_a_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isabs(value)


def _in_order(own: dict[Key, Any], order: Order, new: dict[Key, Any]) -> list[tuple[Any, Any]]:
    """Elements that neither the parent nor the baseline has are this process's own.

    They stand for the baseline's that are missing here. Any more, another import has added.
    """
    known = {*order.before, *order.now}
    strangers = iter([item for key, item in own.items() if key not in known])
    missing = [key for key in order.before if key not in own]
    items = {**dict(zip(missing, strangers, strict=False)), **own, **new}
    return [*(items[key] for key in order.now if key in items), *strangers]


def _copy_into(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)


def _write_in_place(target: Any, content: bytes) -> None:
    ctypes.memmove(ctypes.addressof(target), content, len(content))


def _set_or_delete(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def _undo(write: Callable[[Any, Any, Any], None], owner: Any, key: Any, own: Any) -> None:
    with contextlib.suppress(LookupError, AttributeError):  # the job has removed it too
        write(owner, key, own)
