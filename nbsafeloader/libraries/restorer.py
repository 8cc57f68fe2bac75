"""Put a kept interpreter's libraries back as their imports left them."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple

from nbsafeloader.base import torch_private
from nbsafeloader.base.objects import code_analysis, object_graph, random_seeds
from nbsafeloader.libraries import checksums, library_modules, native_settings, raw_access
from nbsafeloader.libraries.change_detector import ChangeDetector
from nbsafeloader.libraries.fingerprints import NATIVE, OPEN, Fingerprinter
from nbsafeloader.libraries.patch_applier import ImportEvents
from nbsafeloader.libraries.raw_access import ABSENT

_MOST_IMPORTS = 100  # in one job, since each costs two looks
_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})
_OWN_BOOKS = ("numpy._core", "numpy.core", "_cython")  # tables that any use of them fills


class _SavedContents(NamedTuple):
    attributes: Mapping[str, Any]
    held: Any  # its items, or a copy of a plain container, which takes a third of the memory
    is_bare: bool = False

    @classmethod
    def of(cls, owner: Any) -> _SavedContents:
        if (kind := type(owner)) is dict or kind is list or kind is set:
            return cls(_NO_ATTRIBUTES, owner.copy() if kind is dict else [*owner], True)
        (attributes := raw_access.attributes(owner))["__class__"] = kind
        return cls(
            attributes,
            raw_access.items(owner) if raw_access.is_a(kind, raw_access.CONTAINERS) else (),
        )

    @property
    def items(self) -> list[tuple[Any, Any]]:
        return raw_access.items(self.held) if self.is_bare else [*self.held]

    def values(self) -> Iterable[Any]:
        if self.is_bare:
            return self.held.values() if type(self.held) is dict else self.held
        return [*self.attributes.values(), *(value for _, value in self.held)]

    def changed_names(self, other: _SavedContents) -> list[str]:
        either = {**self.attributes, **other.attributes}
        return [
            n
            for n in either
            if self.attributes.get(n, ABSENT) is not other.attributes.get(n, ABSENT)
        ]

    def has_items_of(self, other: _SavedContents) -> bool:
        return raw_access.are_same_items(self.items, other.items)

    def is_same(self, other: _SavedContents) -> bool:
        return not self.changed_names(other) and self.has_items_of(other)

    def with_edits(self, before: _SavedContents, after: _SavedContents) -> _SavedContents:
        attributes = {
            **self.attributes,
            **{n: after.attributes.get(n, ABSENT) for n in before.changed_names(after)},
        }
        had, has = ({(id(k), id(v)) for k, v in each.items} for each in (before, after))
        gone = had - has
        kept = [(k, v) for k, v in self.items if (id(k), id(v)) not in gone]
        new = [(k, v) for k, v in after.items if (id(k), id(v)) not in had]
        items = after.items if self.has_items_of(before) else kept + new
        return _SavedContents({n: v for n, v in attributes.items() if v is not ABSENT}, items)


class _SavedNative(NamedTuple):
    value: Any
    digest: Any
    state: Any  # of a generator of random numbers. Nothing else in C is wound back.
    module: str  # the nearest that holds it

    def has_changed(self) -> bool:
        return bool(checksums.of_native(self.value) != self.digest)


class LibraryRestorer:
    """All that the libraries held, and their native settings. It lasts as long as the interpreter.

    What an import changes is kept, even in the middle of a job. Only the main thread is followed.
    """

    def __init__(self, exit_handlers: list[Any]) -> None:
        self.modules_with_used_generators = frozenset[
            str
        ]()  # modules whose generators the last job has used
        self.altered_by_import: set[str] = set()  # the packages that the last one changed
        self._exit_handlers = exit_handlers
        self._clean: dict[int, _SavedContents] = {}
        self._homes: dict[int, str] = {}  # the nearest module that holds each
        self._natives: dict[int, _SavedNative] = {}
        self._natives_in_use: set[int] = set()  # that the job had changed before an import
        self._settings: dict[str, bytes] = {}
        self._watch: ChangeDetector[Any] = ChangeDetector()
        self._unwatched: list[Any] = []
        self._module_ids: dict[str, int] = {}  # of those that have been seen, by name
        self._before_import: dict[int, _SavedContents] | None = None
        self._imports = 0
        self._is_whole = True
        self._handlers = self._handlers_before_import = _signal_handlers()

    def start_job(self, imports: ImportEvents) -> None:
        self._imports, self._handlers = 0, _signal_handlers()
        imports.before.append(self._note_changes)
        imports.after.insert(0, self._after_import)

    def record_imports(self, before: dict[int, _SavedContents] | None = None) -> None:
        """`before` has what a job had changed when they began."""
        # First, since a getter may import.
        self._settings = {
            **native_settings.capture(remote=False, for_loader=True),
            **self._settings,
        }
        changed, new, altered = list[Any](), self._new_modules(), set()
        for key in self._changed_natives() - self._natives_in_use:
            value, _, _, module = self._natives.pop(key)
            self._note_native(key, value, module)
            altered.add(module)
        for owner in self._take_changed():
            clean = self._clean[id(owner)]
            was, now = (before or {}).get(id(owner), clean), _SavedContents.of(owner)
            if was.is_same(now):
                self._watch_if_possible(owner, clean.is_same(now))
                continue
            self._clean[id(owner)] = clean.with_edits(was, now)
            self._watch.note_restless(owner)
            changed.append(owner)
            if not raw_access.is_a(type(owner), (raw_access.CACHED, *raw_access.WEAK)):
                altered.add(self._homes[id(owner)])
        # A package that has imported more of itself may have changed itself.
        grown = {name.partition(".")[0] for name in new}
        packages = {name.partition(".")[0] for name in altered if not name.startswith(_OWN_BOOKS)}
        self.altered_by_import = packages - grown - sys.stdlib_module_names
        self._enrol(new, changed, before or {})

    def predates_job(self, value: Any) -> bool:
        """Whether the libraries had it before this job."""
        return id(value) in self._clean or object_graph.is_code(value)

    def restore_signal_handlers(self) -> None:
        for number, handler in self._handlers.items():
            is_unseen = number == signal.SIGTERM  # torch sets that one in C
            if handler is not None and (is_unseen or signal.getsignal(number) != handler):
                signal.signal(number, handler)

    def restore(self) -> str | None:
        """Why some trace of the job stays, if it does."""
        if not self._is_whole or self._new_modules():
            return (
                "an earlier worker imported many libraries, or one in a thread. Import them in "
                "the notebook"
            )
        if modes := torch_private.active_modes():
            return (
                f"an earlier worker left the TorchFunctionMode or TorchDispatchMode {modes[0]} "
                "active"
            )
        for name, value in self._settings.items():
            native_settings.apply(name, value)
        changed = self._take_changed()
        if handler := next(filter(self._has_work, self._exit_handlers), None):
            return f"an earlier worker left work for an exit handler of {handler.__module__}"
        for owner in changed:
            clean, now = self._clean[id(owner)], _SavedContents.of(owner)
            if not clean.is_same(now):
                self._watch.note_restless(owner)
            for name in clean.changed_names(now):
                if name == "__class__":
                    vars(object)[name].__set__(owner, clean.attributes[name])
                else:
                    raw_access.set_attribute(owner, name, clean.attributes.get(name, ABSENT))
            if not clean.has_items_of(now):
                raw_access.refill(owner, clean.items)
        for owner in changed:
            self._watch_if_possible(owner, is_clean=True)
        return self._wind_back_generators()

    def _wind_back_generators(self) -> str | None:
        used, self._natives_in_use = (
            [*map(self._natives.__getitem__, self._changed_natives())],
            set(),
        )
        self.modules_with_used_generators = frozenset(each.module for each in used)
        for each in used:
            if each.state is not None:
                _engine(each.value).__setstate__(each.state)
            if each.has_changed():
                return f"an earlier worker changed a library's {type(each.value).__name__} in place"
        return None

    def _has_work(self, handler: Any) -> bool:
        """Whether the job has changed something that it names, such as a buffer to flush."""
        function, held = getattr(handler, "__func__", handler), []
        if type(handler) is MethodType:
            held += [handler.__self__, *raw_access.attributes(handler.__self__).values()]
        if type(function) is FunctionType:
            module = sys.modules.get(function.__globals__.get("__name__", ""))
            clean = self._clean.get(id(module), _SavedContents(function.__globals__, [])).attributes
            named = [
                name
                for name in code_analysis.names_used_by(function.__code__).globals
                if name in clean
            ]
            if any(function.__globals__.get(name) is not clean[name] for name in named):
                return True
            held += [*map(clean.get, named), *raw_access.attributes(function).values()]
        data = (each for each in held if id(each) in self._clean and not object_graph.is_code(each))
        return not all(self._clean[id(each)].is_same(_SavedContents.of(each)) for each in data)

    def _note_changes(self) -> None:
        self._imports += 1
        self._is_whole &= (
            threading.current_thread() is threading.main_thread() and self._imports <= _MOST_IMPORTS
        )
        if self._is_whole:
            changed = self._take_changed()
            self._natives_in_use = self._changed_natives()
            self._before_import = {id(owner): _SavedContents.of(owner) for owner in changed}
            self._unwatched, self._handlers_before_import = changed, _signal_handlers()

    def _after_import(self) -> None:
        before, self._before_import = self._before_import, None
        if before is not None:
            self.record_imports(before)
            for number, handler in _signal_handlers().items():
                if handler != self._handlers_before_import[number]:
                    self._handlers[number] = handler

    def _changed_natives(self) -> set[int]:
        return {key for key, each in self._natives.items() if each.has_changed()}

    def _take_changed(self) -> list[Any]:
        """With some that have not. None of them is watched until it is enrolled again."""
        for function, was in self._watch.take_changed_functions().items():
            if id(function) not in self._clean:
                self._clean[id(function)] = _SavedContents(
                    dict(zip(raw_access.OF_A_FUNCTION, was, strict=True), __class__=FunctionType),
                    [],
                )
                self._homes[id(function)] = str(function.__module__)
                self._unwatched.append(function)
        taken, self._unwatched = [*self._unwatched, *self._watch.take_changed_entries()], []
        return taken

    def _new_modules(self) -> dict[str, Any]:
        unseen = {
            name: module
            for name, module in sys.modules.copy().items()
            if self._module_ids.get(name) != id(module)
            and not library_modules.is_being_imported(module)
        }
        self._module_ids.update((name, id(module)) for name, module in unseen.items())
        compared = library_modules.compared_modules(unseen).items()
        return {name: each for name, each in compared if id(each) not in self._clean}

    def _enrol(
        self, modules: dict[str, Any], others: list[Any], in_use: dict[int, _SavedContents]
    ) -> None:
        """Watch these, and all that they hold when they are clean."""
        owners = [*modules.items(), *((self._homes[id(e)], e) for e in others)]
        reader, met, atoms = (
            Fingerprinter(),
            {id(owner) for _, owner in owners},
            object_graph.SCALAR_TYPES,
        )
        for module, owner in owners:
            if (key := id(owner)) not in self._clean:
                self._clean[key], self._homes[key] = _SavedContents.of(owner), module
            clean = self._clean[key]
            is_clean = key not in in_use or clean.is_same(_SavedContents.of(owner))
            self._watch_if_possible(owner, is_clean)
            for part in clean.values():
                if type(part) in atoms or (key := id(part)) in met or key in self._clean:
                    continue
                if (nature := reader.nature(part)) is OPEN:
                    met.add(key)
                    owners.append((module, part))
                elif nature is NATIVE and key not in self._natives:
                    met.add(key)
                    is_a_method = type(part) is BuiltinFunctionType
                    self._note_native(key, part.__self__ if is_a_method else part, module)
        self._watch.add_functions(reader.plain_functions)
        reader.forget()

    def _watch_if_possible(self, owner: Any, is_clean: bool) -> None:
        if is_clean and not issubclass(type(owner), raw_access.PER_THREAD):
            self._watch.add(owner, owner)
        else:
            self._unwatched.append(owner)

    def _note_native(self, key: int, value: Any, module: str) -> None:
        if (digest := checksums.of_native(value)) == checksums.UNSEEDED:
            random_seeds.record_imported_generators([value])
        else:
            is_a_generator = random_seeds.engine_of(value) is not None
            state = _engine(value).__reduce__()[2] if is_a_generator else None
            self._natives[key] = _SavedNative(value, digest, state, module)


def _signal_handlers() -> dict[int, Any]:
    return {number: signal.getsignal(number) for number in signal.valid_signals()}


def _engine(generator: Any) -> Any:
    """A RandomState has more state than its bit generator, and a Generator has none."""
    return getattr(generator, "bit_generator", generator)
