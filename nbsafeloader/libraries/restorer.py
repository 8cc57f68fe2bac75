"""Puts a reused interpreter's libraries back as their imports left them, after each job.

This needs no baseline, since the interpreter holds the very objects that it must restore. It saves
a shallow copy of each, and `ChangeDetector` tells which ones a job has changed.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple

from nbsafeloader.base import concurrency, torch_private
from nbsafeloader.base.objects import code_analysis, object_graph, random_seeds
from nbsafeloader.base.objects.object_graph import SCALAR_TYPES
from nbsafeloader.libraries import checksums, library_modules, native_settings, raw_access
from nbsafeloader.libraries.change_detector import ChangeDetector
from nbsafeloader.libraries.fingerprints import COMPOSITE, NATIVE, Fingerprinter
from nbsafeloader.libraries.patch_applier import ImportEvents
from nbsafeloader.libraries.raw_access import ABSENT

_MOST_IMPORTS = 100  # in one job, since each costs two checks of all libraries
_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})
_FILLED_BY_ANY_USE = ("numpy._core", "numpy.core", "_cython")  # so a change there means nothing


class LibraryRestorer:
    """Owns the saved contents of every object in the libraries, and their native settings.

    It lives as long as the interpreter. Python cannot undo an import, so what an import changes
    becomes part of the saved state, even in the middle of a job. Only the main thread's imports are
    followed, and one on another thread retires the interpreter.
    """

    def __init__(self, exit_handlers: list[Any]) -> None:
        self.modules_with_used_generators = frozenset[str]()  # by the last job
        self.altered_by_import: set[str] = set()  # the other packages that the last import changed
        self._exit_handlers = exit_handlers
        self._saved: dict[int, _SavedContents] = {}  # by the object's id, as the next two are
        self._modules: dict[int, str] = {}  # the nearest module that leads to the object
        self._natives: dict[int, _SavedNative] = {}
        self._settings: dict[str, bytes] = {}
        self._signal_handlers = _signal_handlers()
        self._detector: ChangeDetector[Any] = ChangeDetector()
        self._unwatched: list[Any] = []  # saved objects that count as changed in any case
        self._seen_modules: dict[str, int] = {}  # their ids, by name
        self._import_count = 0  # in this job
        self._has_followed_all_imports = True
        # What the job had changed when the present import began.
        self._before_import: dict[int, _SavedContents] | None = None
        self._natives_used_by_job: set[int] = set()
        self._signal_handlers_before_import = self._signal_handlers

    def start_job(self, imports: ImportEvents) -> None:
        self._import_count, self._signal_handlers = 0, _signal_handlers()
        imports.before.append(self._on_import_start)
        imports.after.insert(0, self._on_import_end)

    def predates_job(self, value: Any) -> bool:
        """Whether `value` is code, or the libraries had it before this job."""
        return id(value) in self._saved or object_graph.is_code(value)

    # Saving

    def record_imports(self, before: dict[int, _SavedContents] | None = None) -> None:
        """Save the new modules, and what their imports have changed in the older ones.

        `before` has the objects that a job had changed, as they were when those imports began.
        """
        before = before or {}
        # The settings come first, since a getter may import.
        self._settings = native_settings.capture(remote=False, for_loader=True) | self._settings
        changed, new_modules, altered = list[Any](), self._take_new_modules(), set()
        for key in self._changed_natives() - self._natives_used_by_job:
            native = self._natives.pop(key)
            self._save_native(key, native.value, native.module)
            altered.add(native.module)
        for owner in self._take_suspects():
            saved = self._saved[id(owner)]
            was, now = before.get(id(owner), saved), _SavedContents.of(owner)
            if was.is_same(now):
                self._watch_if_possible(owner, saved.is_same(now))
                continue
            self._saved[id(owner)] = saved.with_edits(was, now)
            self._detector.mark_volatile(owner)
            changed.append(owner)
            if not raw_access.base_among(type(owner), (raw_access.LRU_CACHE, *raw_access.WEAK)):
                altered.add(self._modules[id(owner)])
        # A package that has imported more of itself may have changed itself.
        grown = {name.partition(".")[0] for name in new_modules}
        packages = {n.partition(".")[0] for n in altered if not n.startswith(_FILLED_BY_ANY_USE)}
        self.altered_by_import = packages - grown - sys.stdlib_module_names
        roots = [*new_modules.items(), *((self._modules[id(each)], each) for each in changed)]
        self._save_reachable(roots, before)

    def _on_import_start(self) -> None:
        """Note what the job has changed so far, to tell that apart from the import's changes."""
        self._import_count += 1
        is_main_thread = concurrency.is_main_thread()
        self._has_followed_all_imports &= is_main_thread and self._import_count <= _MOST_IMPORTS
        if self._has_followed_all_imports:
            suspects = self._take_suspects()
            self._natives_used_by_job = self._changed_natives()
            self._before_import = {id(owner): _SavedContents.of(owner) for owner in suspects}
            self._unwatched, self._signal_handlers_before_import = suspects, _signal_handlers()

    def _on_import_end(self) -> None:
        before, self._before_import = self._before_import, None
        if before is not None:
            self.record_imports(before)
            for number, handler in _signal_handlers().items():
                if handler != self._signal_handlers_before_import[number]:
                    self._signal_handlers[number] = handler

    def _save_reachable(
        self, queue: list[tuple[str, Any]], changed_by_job: dict[int, _SavedContents]
    ) -> None:
        """Save and watch the objects in `queue`, and all that their saved contents lead to.

        Each object comes with the name of the nearest module.
        """
        fingerprinter, met = Fingerprinter(), {id(owner) for _, owner in queue}
        for module, owner in queue:
            if (key := id(owner)) not in self._saved:
                self._saved[key], self._modules[key] = _SavedContents.of(owner), module
            saved = self._saved[key]
            is_as_saved = key not in changed_by_job or saved.is_same(_SavedContents.of(owner))
            self._watch_if_possible(owner, is_as_saved)
            for part in saved.values():
                if type(part) in SCALAR_TYPES or (key := id(part)) in met or key in self._saved:
                    continue
                if (category := fingerprinter.category(part)) is COMPOSITE:
                    met.add(key)
                    queue.append((module, part))
                elif category is NATIVE and key not in self._natives:
                    met.add(key)
                    is_a_method = type(part) is BuiltinFunctionType
                    self._save_native(key, part.__self__ if is_a_method else part, module)
        self._detector.watch_functions(fingerprinter.simple_functions)
        fingerprinter.clear()

    def _save_native(self, key: int, value: Any, module: str) -> None:
        if (checksum := checksums.of_native(value)) == checksums.UNSEEDED:
            random_seeds.record_imported_generators([value])  # so that each job reseeds it
        else:
            is_a_generator = random_seeds.engine_of(value) is not None
            state = _state_owner(value).__reduce__()[2] if is_a_generator else None
            self._natives[key] = _SavedNative(value, checksum, state, module)

    def _watch_if_possible(self, owner: Any, is_as_saved: bool) -> None:
        if is_as_saved and not issubclass(type(owner), raw_access.PER_THREAD):
            self._detector.watch(owner, owner)
        else:
            self._unwatched.append(owner)

    # Finding changes

    def _take_suspects(self) -> list[Any]:
        """Return the saved objects that may have changed. The caller must watch each one again."""
        for function, state in self._detector.take_changed_functions().items():
            if id(function) not in self._saved:  # a simple function is saved once it has changed
                fields = dict(zip(raw_access.FUNCTION_FIELDS, state, strict=True))
                self._saved[id(function)] = _SavedContents(
                    {**fields, "__class__": FunctionType}, []
                )
                self._modules[id(function)] = str(function.__module__)
                self._unwatched.append(function)
        suspects, self._unwatched = [*self._unwatched, *self._detector.take_suspect_objects()], []
        return suspects

    def _changed_natives(self) -> set[int]:
        return {key for key, each in self._natives.items() if each.has_changed()}

    def _take_new_modules(self) -> dict[str, Any]:
        """Return the compared modules whose imports have ended since the last call."""
        unseen = {
            name: module
            for name, module in sys.modules.copy().items()
            if self._seen_modules.get(name) != id(module)
            and not library_modules.is_being_imported(module)
        }
        self._seen_modules.update((name, id(module)) for name, module in unseen.items())
        compared = library_modules.compared_modules(unseen).items()
        return {name: module for name, module in compared if id(module) not in self._saved}

    # Restoring

    def restore(self) -> str | None:
        """Undo the job's changes. If some trace of the job remains, return why, for the user."""
        if not self._has_followed_all_imports or self._take_new_modules():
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
        suspects = self._take_suspects()
        if handler := next(filter(self._has_work, self._exit_handlers), None):
            return f"an earlier worker left work for an exit handler of {handler.__module__}"
        for owner in suspects:
            self._restore_object(owner)
        for owner in suspects:
            self._watch_if_possible(owner, is_as_saved=True)
        return self._restore_natives()

    def restore_signal_handlers(self) -> None:
        for number, handler in self._signal_handlers.items():
            is_set_in_c = number == signal.SIGTERM  # by torch, where `getsignal` cannot see it
            if handler is not None and (is_set_in_c or signal.getsignal(number) != handler):
                signal.signal(number, handler)

    def _restore_object(self, owner: Any) -> None:
        saved, now = self._saved[id(owner)], _SavedContents.of(owner)
        if saved.is_same(now):
            return
        self._detector.mark_volatile(owner)
        for name in saved.differing_attributes(now):
            if name == "__class__":
                vars(object)[name].__set__(owner, saved.attributes[name])
            else:
                raw_access.set_attribute(owner, name, saved.attributes.get(name, ABSENT))
        if not saved.has_same_items(now):
            raw_access.refill(owner, saved.items)

    def _restore_natives(self) -> str | None:
        """Rewind the random generators. A change to any other native object cannot be undone."""
        changed = [self._natives[key] for key in self._changed_natives()]
        self._natives_used_by_job = set()
        self.modules_with_used_generators = frozenset(each.module for each in changed)
        for each in changed:
            if each.generator_state is not None:
                _state_owner(each.value).__setstate__(each.generator_state)
            if each.has_changed():
                return f"an earlier worker changed a library's {type(each.value).__name__} in place"
        return None

    def _has_work(self, exit_handler: Any) -> bool:
        """Whether the job has changed what the handler uses, such as a buffer to flush."""
        function, used = getattr(exit_handler, "__func__", exit_handler), []
        if type(exit_handler) is MethodType:
            used += [exit_handler.__self__, *raw_access.attributes(exit_handler.__self__).values()]
        if type(function) is FunctionType:
            now = function.__globals__
            saved_module = self._saved.get(id(sys.modules.get(now.get("__name__", ""))))
            saved = saved_module.attributes if saved_module else now
            names = [
                n for n in code_analysis.names_used_by(function.__code__).globals if n in saved
            ]
            if any(now.get(name) is not saved[name] for name in names):
                return True
            used += [*map(saved.get, names), *raw_access.attributes(function).values()]
        data = (each for each in used if id(each) in self._saved and not object_graph.is_code(each))
        return not all(self._saved[id(each)].is_same(_SavedContents.of(each)) for each in data)


class _SavedContents(NamedTuple):
    """A shallow copy of one object's attributes, class and items. All are compared by identity."""

    attributes: Mapping[str, Any]
    held: Any  # pairs, as `raw_access.items` gives them
    is_compact: bool = False  # `held` is then a plain dict or list, at a third of the memory

    @classmethod
    def of(cls, owner: Any) -> _SavedContents:
        if (kind := type(owner)) is dict or kind is list or kind is set:
            return cls(_NO_ATTRIBUTES, owner.copy() if kind is dict else [*owner], True)
        attributes = raw_access.attributes(owner)
        attributes["__class__"] = kind
        is_a_container = raw_access.base_among(kind, raw_access.CONTAINERS)
        return cls(attributes, raw_access.items(owner) if is_a_container else ())

    @property
    def items(self) -> list[tuple[Any, Any]]:
        return raw_access.items(self.held) if self.is_compact else [*self.held]

    def values(self) -> Iterable[Any]:
        if self.is_compact:
            return self.held.values() if type(self.held) is dict else self.held
        return [*self.attributes.values(), *(value for _, value in self.held)]

    def differing_attributes(self, other: _SavedContents) -> list[str]:
        ours, theirs = self.attributes, other.attributes
        return [n for n in {**ours, **theirs} if ours.get(n, ABSENT) is not theirs.get(n, ABSENT)]

    def has_same_items(self, other: _SavedContents) -> bool:
        return raw_access.are_same_items(self.items, other.items)

    def is_same(self, other: _SavedContents) -> bool:
        return not self.differing_attributes(other) and self.has_same_items(other)

    def with_edits(self, before: _SavedContents, after: _SavedContents) -> _SavedContents:
        """Return these contents, with the edits that turned `before` into `after`."""
        edited = {n: after.attributes.get(n, ABSENT) for n in before.differing_attributes(after)}
        attributes = {n: v for n, v in {**self.attributes, **edited}.items() if v is not ABSENT}
        if self.has_same_items(before):
            return _SavedContents(attributes, after.items)
        had, has = ({(id(k), id(v)) for k, v in each.items} for each in (before, after))
        gone = had - has
        kept = [(k, v) for k, v in self.items if (id(k), id(v)) not in gone]
        new = [(k, v) for k, v in after.items if (id(k), id(v)) not in had]
        return _SavedContents(attributes, kept + new)


class _SavedNative(NamedTuple):
    """An object that C code may change in place."""

    value: Any
    checksum: Any
    generator_state: Any  # None, unless it is a random generator
    module: str  # the nearest that leads to it

    def has_changed(self) -> bool:
        return bool(checksums.of_native(self.value) != self.checksum)


def _signal_handlers() -> dict[int, Any]:
    return {number: signal.getsignal(number) for number in signal.valid_signals()}


def _state_owner(generator: Any) -> Any:
    """Return a NumPy Generator's bit generator, which has all its state, or else `generator`.

    A RandomState has more state than its bit generator.
    """
    return getattr(generator, "bit_generator", generator)
