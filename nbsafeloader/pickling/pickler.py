"""The pickler behind every payload and message. It runs in the sender.

`Pickler._choose` picks a handler for each type, once. For an instance, `Pickler._reducers_for`
lists the reducers to try, and `Pickler._reduce_instance` falls back to a placeholder.
The entries of `lru_cache`s are written after everything else, by `lru_cache_step`.
"""

from __future__ import annotations

import contextlib
import copyreg
import enum
import functools
import importlib
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import attributes, cpython_tables, object_graph, origins
from nbsafeloader.base.pickle_steps import (
    CallOnLoad,
    LazyList,
    LazyValue,
    Reduced,
    return_last,
    with_step_before,
)
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.pickling import (
    classes,
    dropped_attributes,
    implicit_globals,
    job_state,
    placeholders,
    raw_handles,
    reducer_registry,
    sets_and_nans,
    unpickler,
)
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.placeholders import Placeholder
from nbsafeloader.pickling.reducer_registry import Reducer

# Values from these modules always load, and come in millions, so they skip `unpickler.guard`.
_RELIABLE_MODULES = {"collections", "datetime", "decimal", "fractions", "numpy", "pathlib", "uuid"}
_CUSTOM_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getattr__")
_PER_PROCESS_PACKAGES = (*BACKENDS, "threading", "logging")
_MAX_CACHE_BYTES = 64_000_000
_NOT_IMPORTABLE = SendProblem(
    "it is a class written in C, which cannot be imported by name",
    "Do not store the class. Look it up where you need it, with type(instance).",
)
# The cache of `_names_of_singletons`, which must not keep a class alive.
_singleton_names: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()

_CacheEntries = list[tuple[Any, Any]]  # the keys and results of an lru_cache


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes one pickle for `destination`, into `file`, on one thread.

    Its memo keeps alive all that the pickle refers to, such as locks and open files.

    Functions and classes do not use cloudpickle's reducers. Those give each pickle separate
    globals, drop the source, run metaclasses again, and overwrite a class that is sent back.
    A method that returns NotImplemented leaves the object to the next reducer, or to pickle.
    """

    # A look in cloudpickle's table is slow, so `_choose` consults that only once for each type.
    dispatch_table = copyreg.dispatch_table

    def __init__(
        self,
        destination: Destination,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, destination.protocol, buffer_callback)
        self.destination, self.handlers = destination, destination.handlers
        self._named = destination.by_name
        self.hook: sets_and_nans.SetAndNanHook | None = None

    def dumps(self, value: Any) -> memoryview:
        """Append a pickle of `value` to `file`, and return all of the file."""
        pickle.Pickler.dump(self, value)
        return self.file.getbuffer()

    def preserve_sets_and_nans(self) -> None:
        """Keep the order of sets and the identity of NaNs from here on.

        That is slower, and only our own `Unpickler` can read the result.
        """
        if self.hook is None:
            self.hook = sets_and_nans.SetAndNanHook()
            self.persistent_id = self.hook.persistent_id
            makers = sets_and_nans.empty_set, sets_and_nans.fill, sets_and_nans.frozen_set
            self._named.update({id(each): each for each in makers})

    def has_altered_sets_or_nans(self, start: int = 0) -> bool:
        """Whether the bytes from `start` on must be rewritten with `preserve_sets_and_nans`."""
        if self.hook is not None:
            return False
        return sets_and_nans.found_in_pickle(self.file.getvalue(), start, self)

    def substitute(self, references: dict[int, CallOnLoad]) -> None:
        """From here on, write these calls in place of the objects with these ids."""
        self.preserve_sets_and_nans()
        otherwise = self.persistent_id
        self.persistent_id = lambda value: references.get(id(value)) or otherwise(value)

    def written_ids(self) -> set[int]:
        return {*self.memo.copy(), *(self.hook.persistent_ids if self.hook else ())}

    def clear_memo(self) -> None:
        super().clear_memo()
        if self.hook:
            self.hook.persistent_ids.clear()

    def reducer_override(self, value: Any) -> Reduced:
        """pickle calls this for every object but numbers, texts and built-in containers."""
        if id(value) in self._named:
            return NotImplemented
        kind = type(value)
        try:
            handler = self.handlers[kind]
        except KeyError:
            handler = self.handlers[kind] = self._choose(kind)
        return NotImplemented if handler is None else handler(self, value)

    def _choose(self, kind: type) -> Callable[[Pickler, Any], Reduced] | None:
        """Return the handler for objects of this type, or None if pickle's own way will do."""
        # Our own objects.
        if kind in (CallOnLoad, LazyList, LazyValue, sets_and_nans.SetInOrder):
            return None
        if kind in (sets_and_nans.OrderedSet, sets_and_nans.OrderedFrozenSet):
            return Pickler._reduce_ordered_set
        if kind is Placeholder:
            return Pickler._reduce_placeholder
        # Code goes by name if it is a library's, and by value if it is the user's.
        if issubclass(kind, type):
            return Pickler._reduce_class
        if kind is types.FunctionType:
            return Pickler._reduce_function
        if issubclass(kind, types.ModuleType):
            return lambda self, module: self.destination.reduce_module(module)
        if kind is types.CodeType:
            return lambda self, code: (return_last, (self.destination.definitions.code(code),))
        # An instance goes by a reducer, or else as a placeholder.
        reducers = self._reducers_for(kind)
        if not (reducers or self.destination.accepts_placeholders) and _is_reliable(kind):
            return None
        may_lose_attributes = dropped_attributes.may_lose_attributes(kind, self.destination)
        return functools.partial(
            Pickler._reduce_instance, reducers=reducers, may_lose_attributes=may_lose_attributes
        )

    def _reduce_class(self, cls: type) -> Reduced:
        module = cls.__module__
        if derived := classes.reduce_derived_ctype(cls):
            return derived
        _import_library_submodule(module)
        if not classes.is_made_in_python(cls):
            if not origins.is_found_by_name(cls):
                return self._reduce_native(cls)
            self._named[id(cls)] = cls
            return self._send_by_name(module)
        if reducer := cloudpickle.Pickler.dispatch_table.get(type(cls)):
            return reducer(cls)
        if not origins.is_user_module(module) and id(cls) not in self.destination.by_value:
            found = origins.find_loaded(module, cls.__qualname__)
            if found is cls:
                return self._send_by_name(module)
            if origins.is_user_module(getattr(found, "__module__", None)):
                # A cell has replaced the class. The child looks it up before applying that patch.
                self._send_by_name(module)
                return origins.find_loaded, (module, cls.__qualname__)
            if classes.is_native(cls) or classes.is_in_extension_module(cls):
                return self._reduce_native(cls)
        return self.destination.reduce_definition(cls)

    def _reduce_function(self, function: types.FunctionType) -> Reduced:
        goes_by_value = (
            id(function) in self.destination.by_value
            or origins.is_user_namespace(function.__globals__)
            or origins.is_user_module(function.__module__)
            or not origins.is_found_by_name(function)
        )
        if not goes_by_value:
            return self._send_by_name(function.__module__)
        builtin = reducer_registry.find_builtin_reducer(types.FunctionType)
        reduced = builtin.reducer(function, self.destination) if builtin else NotImplemented
        if reduced is not NotImplemented:
            return reduced
        return self.destination.reduce_definition(function)

    def _send_by_name(self, module: str) -> Reduced:
        """Leave a definition to pickle, and record that the receiver must import `module`."""
        self.destination.definitions.libraries[str(module)] = None
        return NotImplemented

    def _reduce_native(self, value: Any, error: Exception = _NOT_IMPORTABLE) -> Reduced:
        """Reduce a class or function in C whose `__module__` and name do not lead to it."""
        is_guarded = self.destination.accepts_placeholders
        if location := classes.find_import_location(value):
            self._send_by_name(location[0])
            reduced = classes.import_name, location
            return unpickler.guard(type(value), reduced) if is_guarded else reduced
        if not is_guarded:
            raise SendProblem.for_type(type(value), error)
        return self._replace(value, SendProblem.for_type(type(value), error))

    def _reducers_for(self, kind: type) -> list[Reducer]:
        """List the reducers to try on an instance, in order, before its own `__reduce_ex__`."""
        builtin = reducer_registry.find_builtin_reducer(kind)
        if builtin and (replacement := self.destination.replacement_reducer(builtin.reducer)):
            return [replacement]
        found: list[Reducer] = []
        if user_reducer := reducer_registry.find_user_reducer(kind):
            found.append(lambda value, _: user_reducer(value))
        # These four refer to an object that the receiver has already.
        if issubclass(kind, io.IOBase):
            found.append(_reduce_standard_stream)
        if _names_of_singletons(kind):
            found.append(_reduce_singleton)
        if id(kind) in self.destination.library_type_ids:
            found.append(lambda value, destination: destination.reduce_library_object(value))
        if issubclass(kind, enum.Enum):
            found.append(lambda member, destination: destination.definitions.reduce_member(member))
        # Then ours, from `nbsafeloader.reducers`, and then multiprocessing's or cloudpickle's.
        if builtin and (builtin.messages or self.destination.accepts_handles):
            found.append(builtin.reducer)
        if reducer_registry.find_stock_reducer(kind):
            found.append(lambda value, _: reducer_registry.find_stock_reducer(kind)(value))
        is_checked = self.destination.accepts_placeholders and _is_plain(kind)
        if is_checked and raw_handles.may_hold_raw_handles(kind, self.destination):
            found.append(raw_handles.reduce_instance)
        if type(kind.__getattribute__) is types.FunctionType and _is_plain(kind):
            found.append(_reduce_past_getattribute)
        return found

    def _reduce_instance(
        self, value: Any, reducers: list[Reducer], may_lose_attributes: bool
    ) -> Reduced:
        """Reduce by the first reducer that applies. If that fails, send a placeholder or raise.

        This runs for each of perhaps millions of objects, so the common cases return early.
        """
        kind: Any = type(value)
        destination = self.destination
        is_guarded = destination.accepts_placeholders
        try:
            for reducer in reducers:
                if (reduced := reducer(value, destination)) is not NotImplemented:
                    if not is_guarded and type(reduced) is tuple and len(reduced) == 2:
                        return reduced
                    may_lose_attributes = False  # the reducer is responsible for the whole object
                    break
            else:
                may_share = is_guarded and kind.__dictoffset__ and not hasattr(kind, "__setstate__")
                reduced = may_share and self._reduce_with_shared_dict(value)
                if not may_share or reduced is NotImplemented:
                    reduced = kind.__reduce_ex__(value, destination.protocol)
                if not reducers and _is_plain(kind) and not unpickler.has_finalizer(kind):
                    # The C pickler handles the other instances of this class as well, and faster.
                    self.handlers[kind] = Pickler._reduce_with_shared_dict if may_share else None
                    return reduced
            if isinstance(reduced, str):  # the object asks to be pickled as a global name
                if not origins.is_user_module(getattr(value, "__module__", None)):
                    return self._reduce_named_library_object(value)
                reduced = _reduce_named_user_object(value)
            if not (isinstance(reduced, tuple) and len(reduced) > 1 and callable(reduced[0])):
                raise SendProblem("its reducer did not return (callable, arguments)")
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            if not is_guarded:
                raise
            return self._replace(value, SendProblem.for_type(kind, error))
        if not reducers and _is_reliable(kind) and not (may_lose_attributes and vars(value)):
            return reduced
        # Add what the receiver needs in order to load the object.
        if self.hook:
            self.hook.exempt_native_state(kind, reduced[1:3])
        reduced = destination.definitions.skip_new_if_unfinished(kind, reduced)
        reduced = implicit_globals.with_nested_pickle_globals(reduced, destination.definitions)
        if may_lose_attributes:
            reduced = dropped_attributes.with_dropped_attributes(value, reduced, destination)
        if steps := destination.definitions.steps_before_instance(kind):
            reduced = with_step_before(steps, reduced)
        return unpickler.guard(kind, reduced) if is_guarded else _bypass_getattr(kind, reduced)

    def _reduce_with_shared_dict(self, value: Any) -> Reduced:
        """Keep an instance's `__dict__` shared if something else holds it. pickle would copy it."""
        if not attributes.shares_its_dict(value):
            return NotImplemented
        kind: Any = type(value)
        reduced = kind.__reduce_ex__(value, self.destination.protocol)
        if type(reduced) is not tuple or len(reduced) > 5:
            return reduced
        create, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        namespace = origins.namespace_of(value)
        if state is not namespace and (state is not None or namespace):
            return reduced
        return create, arguments, namespace, items, entries, unpickler.adopt_dict

    def _reduce_named_library_object(self, value: Any) -> Reduced:
        """Try the object alone first, since a name that leads nowhere fails the whole pickle."""
        if self.destination.accepts_placeholders:
            try:
                pickle.dumps(value)
            except Exception as error:
                return self._reduce_native(value, error)
        return NotImplemented

    def _reduce_ordered_set(self, members: Any) -> Reduced:
        """Pass on a received set in its order. A message gets a plain set, as under fork."""
        is_inherited = self.destination.accepts_placeholders
        return sets_and_nans.reduce_in_order(members) if is_inherited else NotImplemented

    def _replace(self, value: Any, problem: SendProblem) -> Reduced:
        """Send a placeholder in place of `value`, and record why."""
        problem.origin = id(value)
        problem.is_assigned = id(value) in self.destination.definitions.assigned_by_cells
        self.destination.problems.append((value, problem))
        return Placeholder, (problem, placeholders.base_names_of(type(value)))

    def _reduce_placeholder(self, placeholder: Placeholder) -> Reduced:
        """Pass on a placeholder that this process received. To put it in a message is to use it."""
        if not self.destination.accepts_placeholders:
            placeholders.raise_for_use(placeholder)
        problem, base_names = placeholders.arguments_for_child(placeholder)
        self.destination.problems.append((placeholder, problem))
        return Placeholder, (problem, base_names)


def _is_reliable(kind: type) -> bool:
    """Whether instances always load."""
    is_in_c = kind is types.BuiltinFunctionType
    return is_in_c or str(kind.__module__).partition(".")[0] in _RELIABLE_MODULES


def _is_plain(kind: Any) -> bool:
    """Whether an instance is only its attributes, so that neither saving nor loading can fail."""
    return kind.__new__ is object.__new__ and not any(
        method in vars(base) for base in kind.__mro__[:-1] for method in _CUSTOM_HOOKS
    )


def _import_library_submodule(module: Any) -> None:
    """Import the module that a library's class names as its own, if nothing has done so yet."""
    package = str(module).partition(".")[0]
    if module not in sys.modules and package in sys.modules and not origins.is_user_module(package):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def _bypass_getattr(kind: type, reduced: tuple[Any, ...]) -> Reduced:
    """Add a state setter, so that pickle does not ask the new instance for `__setstate__`.

    A `__getattr__` that forwards to an attribute would recurse for ever on the empty instance.
    """
    if len(reduced) < 6 and hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__"):
        return *(*reduced, None, None, None)[:5], unpickler.set_plain_state
    return reduced


def _reduce_past_getattribute(value: Any, _destination: Destination) -> Reduced:
    """Reduce an instance whose `__getattribute__` may hide what pickle asks for.

    The `f` attribute of an npz file is one.
    """
    kind = type(value)
    if hasattr(kind, "__slots__"):
        return NotImplemented
    state = origins.namespace_of(value)
    return object.__new__, (kind,), state, None, None, unpickler.set_plain_state


def _reduce_named_user_object(value: Any) -> Reduced:
    """Copy an object of the user's that pickles as a global name, which a child would not find."""
    kind: Any = type(value)
    if kind.__new__ is not object.__new__ and not origins.is_user_module(kind.__module__):
        raise SendProblem("it is pickled by name, and that name does not lead to it")
    return copyreg.__newobj__, (kind,), vars(value)  # type: ignore[attr-defined]


def _names_of_singletons(kind: type) -> list[str]:
    """List the globals of a library type's module that hold an instance, such as `random._inst`."""
    if kind not in _singleton_names:
        is_library = not origins.is_user_module(kind.__module__) and kind.__module__ != "builtins"
        namespace = origins.namespace_of(sys.modules.get(kind.__module__)) if is_library else {}
        found = [name for name, value in list(namespace.items()) if type(value) is kind]
        is_per_process = origins.is_in_packages(kind.__module__, _PER_PROCESS_PACKAGES)
        _singleton_names[kind] = [] if is_per_process else found
    return _singleton_names[kind]


def _reduce_singleton(value: Any, destination: Destination) -> Reduced:
    """Refer to a library's own instance by name.

    A copy would not follow it, as when torch reseeds `random`'s generator in each worker.
    """
    if id(value) not in destination.by_value:
        module = sys.modules[type(value).__module__]
        for name in _names_of_singletons(type(value)):
            if origins.namespace_of(module).get(name) is value:
                return getattr, (module, name)
    return NotImplemented


def _reduce_standard_stream(stream: Any, _destination: Destination) -> Reduced:
    """Refer to the child's own stdout, stderr or stdin. Its output leads back to the cell."""
    for name in ("stdout", "stderr", "stdin"):
        if any(stream is getattr(sys, held) for held in (name, f"__{name}__")):
            return getattr, (sys, name)
        if stream is getattr(getattr(sys, name), "buffer", None):
            return getattr, (getattr(sys, name), "buffer")
    return NotImplemented


def lru_cache_step(pickler: Pickler) -> LazyValue:
    """Return a step that sends the entries of the `lru_cache`s that have been pickled.

    It must come last, when the receiver can hash the keys. A cache that is huge, or that holds
    something which cannot be sent, arrives empty. Its function then runs again in the child, as it
    does under stock spawn.
    """
    destination = pickler.destination

    def next_round() -> list[Any] | None:
        waiting, destination.pending_lru_caches = destination.pending_lru_caches, []
        steps = [
            _refill_step(cached, entries, destination)
            for cached in waiting
            if (entries := cpython_tables.lru_entries(cached))
            and not _is_too_large(entries, pickler)
            and not raw_handles.caches_descriptors(cached, entries)
        ]
        # An entry may hold another cache, which waits for the next round.
        return [steps, lru_cache_step(pickler)] if steps else None

    return LazyValue(next_round)


def _is_too_large(entries: _CacheEntries, pickler: Pickler) -> bool:
    """Whether the entries exceed the limit, not counting keys that are in the pickle anyway.

    A cached method's keys hold instances: the one that is being sent, and any earlier ones.
    """
    room = _MAX_CACHE_BYTES - object_graph.estimate_size([result for _, result in entries])
    parts = (part for key, _ in entries if type(key) is tuple for part in key)
    in_keys = {id(part): part for part in parts if type(part) not in object_graph.SCALAR_TYPES}
    if object_graph.estimate_size(list(in_keys.values())) <= room:
        return False
    unsent = [in_keys[key] for key in in_keys.keys() - pickler.written_ids()]
    return object_graph.estimate_size(unsent) > room


def _refill_step(cached: Any, entries: _CacheEntries, destination: Destination) -> CallOnLoad:
    sent, were_all_sent = destination.definitions.value_steps(entries, is_optional=True)
    return CallOnLoad(_refill, cached, CallOnLoad(_count_load_failures), sent, were_all_sent)


def _count_load_failures() -> int:
    return len(job_state.current().load_failures)


def _refill(cached: Any, failures_before: int, entries: _CacheEntries, were_all_sent: bool) -> None:
    """In the receiver: fill the cache, unless an entry could not be sent or loaded."""
    failures = job_state.current().load_failures
    is_complete = were_all_sent and len(failures) == failures_before
    del failures[failures_before:]
    if is_complete and all(type(result) is not Placeholder for _, result in entries):
        try:
            cpython_tables.refill_lru_cache(cached, entries)
        except Exception:  # a key could not be hashed here
            cached.cache_clear()
