"""The one pickler. For each object it decides: by name, by value, by handle or not at all.

The entries of the `lru_cache`s in a pickle. They come last, when their keys can be hashed.

A cache that is huge, or that holds something which cannot be sent, arrives empty. Its function
then runs again in the child, as it does under stock spawn.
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
    ordered_sets,
    placeholders,
    raw_handles,
    reducer_registry,
    sets_and_nans,
    unpickler,
)
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.placeholders import Placeholder

# Their values always load, and come in millions, so they go without a guard.
_RELIABLE_MODULES = {"collections", "datetime", "decimal", "fractions", "numpy", "pathlib", "uuid"}
_NOT_GENERIC = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getattr__")
_HOMELESS = SendProblem(
    "it is a class written in C, which cannot be imported by name",
    "Do not store the class. Look it up where you need it, with type(instance).",
)
# A cache, which must not keep a class alive.
_singleton_names: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes one value for `destination`. Its memo keeps alive all that the pickle refers to."""

    # Handlers consult cloudpickle's table once for each type. A look in it is slow.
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

    def preserve_sets_and_nans(self) -> None:
        """From here on, and more slowly. Only our own Unpickler can read the pickle then."""
        if self.hook is None:
            self.hook = sets_and_nans.SetAndNanHook()
            self.persistent_id = self.hook.persistent_id
            makers = ordered_sets.empty_set, ordered_sets.fill, ordered_sets.frozen_set
            self._named.update({id(each): each for each in makers})

    def substitute(self, references: dict[int, CallOnLoad]) -> None:
        """From here on, write these calls in place of the objects with these ids."""
        self.preserve_sets_and_nans()
        otherwise = self.persistent_id
        self.persistent_id = lambda value: references.get(id(value)) or otherwise(value)

    def has_altered_sets_or_nans(self, start: int = 0) -> bool:
        """Whether the pickle needs writing again from `start`, after `keep_sets_and_nans`."""
        return self.hook is None and sets_and_nans.are_in(self.file.getvalue(), start, self)

    def written_ids(self) -> set[int]:
        return {*self.memo.copy(), *(self.hook.answers if self.hook else ())}

    def clear_memo(self) -> None:
        super().clear_memo()
        if self.hook:
            self.hook.answers.clear()

    def dumps(self, value: Any) -> memoryview:
        pickle.Pickler.dump(self, value)
        return self.file.getbuffer()

    def reducer_override(self, value: Any) -> Reduced:
        if id(value) in self._named:
            return NotImplemented
        kind = type(value)
        try:
            handler = self.handlers[kind]
        except KeyError:
            handler = self.handlers[kind] = self._choose(kind)
        return NotImplemented if handler is None else handler(self, value)

    def _choose(self, kind: type) -> Callable[[Pickler, Any], Reduced] | None:
        if kind in (CallOnLoad, LazyList, LazyValue, sets_and_nans.SetInOrder):
            return None
        if kind in (ordered_sets.OrderedSet, ordered_sets.OrderedFrozenSet):
            return Pickler._reduce_ordered_set
        if issubclass(kind, type):
            return Pickler._reduce_class
        if kind is types.FunctionType:
            return Pickler._reduce_function
        if issubclass(kind, types.ModuleType):
            return lambda self, module: self.destination.reduce_module(module)
        if kind is types.CodeType:
            return lambda self, code: (return_last, (self.destination.definitions.code(code),))
        if kind is Placeholder:
            return Pickler._reduce_placeholder
        chain = self._reducers_for(kind)
        if not (chain or self.destination.accepts_placeholders) and _is_reliable(kind):
            return None
        may_lose_state = dropped_attributes.may_lose_attributes(kind, self.destination)
        return functools.partial(
            Pickler._reduce_instance, chain=chain, may_lose_state=may_lose_state
        )

    def _reducers_for(self, kind: type) -> list[reducer_registry.Reducer]:
        """Tried in order, until one does not answer NotImplemented."""
        resource = reducer_registry.find_builtin_reducer(kind)
        if resource and (special := self.destination.replacement_reducer(resource.reducer)):
            return [special]
        chain: list[reducer_registry.Reducer] = []
        if own := reducer_registry.find_user_reducer(kind):
            chain.append(lambda value, _: own(value))
        if issubclass(kind, io.IOBase):
            chain.append(_reduce_standard_stream)
        if _names_of_singletons(kind):
            chain.append(_reduce_singleton)
        if id(kind) in self.destination.library_type_ids:
            chain.append(lambda value, destination: destination.reduce_library_object(value))
        if issubclass(kind, enum.Enum):
            chain.append(lambda member, destination: destination.definitions.reduce_member(member))
        if resource and (resource.messages or self.destination.accepts_handles):
            chain.append(resource.reducer)
        if reducer_registry.find_stock_reducer(kind):
            chain.append(lambda value, _: reducer_registry.find_stock_reducer(kind)(value))
        is_open = self.destination.accepts_placeholders and _is_generic(kind)
        if is_open and raw_handles.may_be_kept_by(kind, self.destination):
            chain.append(raw_handles.reduce_holder)
        if type(kind.__getattribute__) is types.FunctionType and _is_generic(kind):
            chain.append(_reduce_without_asking)
        return chain

    def _replace(self, value: Any, obstacle: SendProblem) -> Reduced:
        obstacle.origin = id(value)
        obstacle.is_assigned = id(value) in self.destination.definitions.assigned_by_cells
        self.destination.problems.append((value, obstacle))
        return Placeholder, (obstacle, placeholders.base_names_of(type(value)))

    def _reduce_ordered_set(self, members: Any) -> Reduced:
        """One that this process was sent. A message has a plain set, as it would under fork."""
        is_inherited = self.destination.accepts_placeholders
        return ordered_sets.reduce_in_order(members) if is_inherited else NotImplemented

    def _reduce_placeholder(self, placeholder: Placeholder) -> Reduced:
        if not self.destination.accepts_placeholders:
            placeholders.raise_for_use(placeholder)
        self.destination.problems.append(
            (placeholder, obstacle := placeholders.passed_on(placeholder))
        )
        return Placeholder, (obstacle, object.__getattribute__(placeholder, "bases"))

    def _reduce_class(self, cls: type) -> Reduced:
        module = cls.__module__
        if derived := classes.reduce_derived_c_type(cls):
            return derived
        _import_home(module)
        if not classes.is_made_in_python(cls):
            if not origins.is_found_by_name(cls):
                return self._reduce_native(cls)
            self._named[id(cls)] = cls
            return self._by_name(module)
        if reducer := cloudpickle.Pickler.dispatch_table.get(type(cls)):
            return reducer(cls)
        if not origins.is_user_module(module) and id(cls) not in self.destination.by_value:
            found = origins.find_loaded(module, cls.__qualname__)
            if found is cls:
                return self._by_name(module)
            if origins.is_user_module(getattr(found, "__module__", None)):
                # A cell has replaced it. The child looks before it applies that patch.
                self._by_name(module)
                return origins.find_loaded, (module, cls.__qualname__)
            if classes.is_native(cls) or classes.home_in_an_extension(cls):
                return self._reduce_native(cls)
        return self.destination.reduce_definition(cls)

    def _reduce_native(self, value: Any, why: SendProblem = _HOMELESS) -> Reduced:
        """A class or function in C whose own name leads nowhere."""
        guarded = self.destination.accepts_placeholders
        if home := classes.home_of(value):
            self._by_name(home[0])
            reduced = classes.import_name, home
            return unpickler.guard(type(value), reduced) if guarded else reduced
        if not guarded:
            raise SendProblem.for_type(type(value), why)
        return self._replace(value, SendProblem.for_type(type(value), why))

    def _reduce_function(self, function: types.FunctionType) -> Reduced:
        if (
            id(function) in self.destination.by_value
            or origins.is_user_namespace(function.__globals__)
            or origins.is_user_module(function.__module__)
            or not origins.is_found_by_name(function)
        ):
            resource = reducer_registry.find_builtin_reducer(types.FunctionType)
            reduced = resource.reducer(function, self.destination) if resource else NotImplemented
            return (
                self.destination.reduce_definition(function)
                if reduced is NotImplemented
                else reduced
            )
        return self._by_name(function.__module__)

    def _by_name(self, module: str) -> Reduced:
        self.destination.definitions.libraries[str(module)] = None
        return NotImplemented

    def _checked_by_name(self, value: Any) -> Reduced:
        """A name that leads nowhere would fail the whole pickle, so try it alone."""
        if self.destination.accepts_placeholders:
            try:
                pickle.dumps(value)
            except Exception as error:
                return self._reduce_native(value, SendProblem.for_type(type(value), error))
        return NotImplemented

    def _reduce_if_it_shares(self, value: Any) -> Reduced:
        """pickle copies an instance's `__dict__`, even if something else holds that dictionary."""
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

    def _reduce_instance(
        self, value: Any, chain: list[reducer_registry.Reducer], may_lose_state: bool
    ) -> Reduced:
        kind: Any = type(value)
        destination = self.destination
        guarded = destination.accepts_placeholders
        try:
            for reducer in chain:
                if (reduced := reducer(value, destination)) is not NotImplemented:
                    if not guarded and type(reduced) is tuple and len(reduced) == 2:
                        return reduced
                    may_lose_state = False  # that reducer answers for all of it
                    break
            else:
                may_share = guarded and kind.__dictoffset__ and not hasattr(kind, "__setstate__")
                reduced = may_share and self._reduce_if_it_shares(value)
                if not may_share or reduced is NotImplemented:
                    reduced = kind.__reduce_ex__(value, destination.protocol)
                if not chain and _is_generic(kind) and not unpickler.has_finalizer(kind):
                    # The C pickler does as well, and faster.
                    self.handlers[kind] = Pickler._reduce_if_it_shares if may_share else None
                    return reduced
            if isinstance(reduced, str):
                if not origins.is_user_module(getattr(value, "__module__", None)):
                    return self._checked_by_name(value)
                reduced = _reduce_named(value)
            if not (isinstance(reduced, tuple) and len(reduced) > 1 and callable(reduced[0])):
                raise SendProblem("its reducer did not return (callable, arguments)")
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            if not guarded:
                raise
            return self._replace(value, SendProblem.for_type(kind, error))
        if not chain and _is_reliable(kind) and not (may_lose_state and vars(value)):
            return reduced
        if self.hook:
            self.hook.spare_compiled(kind, reduced[1:3])
        reduced = destination.definitions.without_constructor(kind, reduced)
        reduced = implicit_globals.with_nested_pickle_globals(reduced, destination.definitions)
        if may_lose_state:
            reduced = dropped_attributes.completed(value, reduced, destination)
        if first := destination.definitions.ahead_of_instance(kind):
            reduced = with_step_before(first, reduced)
        return unpickler.guard(kind, reduced) if guarded else _without_lookups(kind, reduced)


def _is_reliable(kind: type) -> bool:
    is_in_c = kind is types.BuiltinFunctionType
    return is_in_c or str(kind.__module__).partition(".")[0] in _RELIABLE_MODULES


def _import_home(module: Any) -> None:
    """A library's class may name a module of that library which nothing has imported yet."""
    package = str(module).partition(".")[0]
    if module not in sys.modules and package in sys.modules and not origins.is_user_module(package):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def _is_generic(kind: Any) -> bool:
    """Whether an instance is only its attributes, so that neither saving nor loading can fail."""
    return kind.__new__ is object.__new__ and not any(
        method in vars(base) for base in kind.__mro__[:-1] for method in _NOT_GENERIC
    )


def _without_lookups(kind: type, reduced: tuple[Any, ...]) -> Reduced:
    """A forwarding __getattr__ recurses for ever if pickle asks it for __setstate__."""
    if len(reduced) < 6 and hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__"):
        return *(*reduced, None, None, None)[:5], unpickler.set_plain_state
    return reduced


def _reduce_without_asking(value: Any, _destination: Destination) -> Reduced:
    """Its own __getattribute__ may hide what pickle would ask it for, as an npz file's `f` does."""
    kind = type(value)
    if hasattr(kind, "__slots__"):
        return NotImplemented
    return (
        object.__new__,
        (kind,),
        origins.namespace_of(value),
        None,
        None,
        unpickler.set_plain_state,
    )


def _reduce_named(value: Any) -> Reduced:
    """An object of the user's that pickles as its own name, which a child would not find."""
    kind: Any = type(value)
    if kind.__new__ is not object.__new__ and not origins.is_user_module(kind.__module__):
        raise SendProblem("it is pickled by name, and that name does not lead to it")
    return copyreg.__newobj__, (kind,), vars(value)  # type: ignore[attr-defined]


def _names_of_singletons(kind: type) -> list[str]:
    """Where a library keeps its own instances of a type, such as random's shared generator."""
    if kind not in _singleton_names:
        library = not origins.is_user_module(kind.__module__) and kind.__module__ != "builtins"
        namespace = origins.namespace_of(sys.modules.get(kind.__module__)) if library else {}
        found = [name for name, value in list(namespace.items()) if type(value) is kind]
        _singleton_names[kind] = [] if _is_per_process(kind) else found
    return _singleton_names[kind]


def _is_per_process(kind: type) -> bool:
    return origins.is_in_packages(kind.__module__, (*BACKENDS, "threading", "logging"))


def _reduce_singleton(value: Any, destination: Destination) -> Reduced:
    """A copy would not follow the library's own, which torch reseeds in each worker."""
    module = sys.modules[type(value).__module__]
    for name in _names_of_singletons(type(value)):
        if (
            origins.namespace_of(module).get(name) is value
            and id(value) not in destination.by_value
        ):
            return getattr, (module, name)
    return NotImplemented


def _reduce_standard_stream(stream: Any, _destination: Destination) -> Reduced:
    """The child's own streams lead back to the cell."""
    for name in ("stdout", "stderr", "stdin"):
        if any(stream is getattr(sys, held) for held in (name, f"__{name}__")):
            return getattr, (sys, name)
        if stream is getattr(getattr(sys, name), "buffer", None):
            return getattr, (getattr(sys, name), "buffer")
    return NotImplemented


_HUGE_BYTES = 64_000_000

Entries = list[tuple[Any, Any]]


def lru_cache_step(pickler: Pickler) -> LazyValue:
    """The last step of a pickle. An entry may bring another cache, which waits for a next round."""
    destination = pickler.destination

    def next_round() -> list[Any] | None:
        waiting, destination.pending_lru_caches = destination.pending_lru_caches, []
        steps = [
            _refilling(cached, entries, destination)
            for cached in waiting
            if (entries := cpython_tables.lru_entries(cached))
            and not (_is_huge(entries, pickler) or raw_handles.are_results(cached, entries))
        ]
        return (
            [destination.definitions.as_globals(steps), lru_cache_step(pickler)] if steps else None
        )

    return LazyValue(next_round)


def _refilling(cached: Any, entries: Entries, destination: Destination) -> CallOnLoad:
    obstacles, before = destination.problems, 0

    def begin() -> Entries:
        nonlocal before
        before = len(obstacles)
        return entries

    def were_all_sent() -> bool:
        is_whole = len(obstacles) == before
        del obstacles[before:]  # nothing but this cache holds them
        return is_whole

    return CallOnLoad(
        _refill, cached, CallOnLoad(_count_failures), LazyValue(begin), LazyValue(were_all_sent)
    )


def _is_huge(entries: Entries, pickler: Pickler) -> bool:
    """A cached method's keys hold instances: the one that is sent anyway, and any earlier ones."""
    room = _HUGE_BYTES - object_graph.estimate_size([result for _, result in entries])
    parts = (part for key, _ in entries if type(key) is tuple for part in key)
    held = {id(part): part for part in parts if type(part) not in object_graph.SCALAR_TYPES}
    if object_graph.estimate_size(list(held.values())) <= room:
        return False
    return (
        object_graph.estimate_size([held[key] for key in held.keys() - pickler.written_ids()])
        > room
    )


def _count_failures() -> int:
    return len(job_state.current().load_failures)


def _refill(cached: Any, failures_before: int, entries: Entries, were_all_sent: bool) -> None:
    failed = job_state.current().load_failures
    is_whole = were_all_sent and len(failed) == failures_before
    del failed[failures_before:]
    if is_whole and all(type(result) is not Placeholder for _, result in entries):
        try:
            cpython_tables.refill_lru_cache(cached, entries)
        except Exception:  # a key could not be hashed here
            cached.cache_clear()
