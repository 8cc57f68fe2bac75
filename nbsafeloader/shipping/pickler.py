"""The one pickler. For each object it decides: by name, by value, by handle or not at all."""

from __future__ import annotations

import copyreg
import enum
import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.memory.handles import Handles
from nbsafeloader.objects import origins, paths
from nbsafeloader.objects.steps import Call, Each, Later, Reduced, after, last
from nbsafeloader.shipping import reducers, unpickler
from nbsafeloader.shipping.code import classes, identity, nested
from nbsafeloader.shipping.code.definitions import Definitions
from nbsafeloader.shipping.standins import CannotTravel, Obstacle, StandIn, obstacle_of

# Their values always load, and come in millions, so they go without a guard.
_RELIABLE_MODULES = {"collections", "datetime", "decimal", "fractions", "numpy", "pathlib", "uuid"}
_NOT_GENERIC = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getattr__")
_singleton_names: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    with_state: bool = True  # also the settings of this process and its libraries
    long_lived: bool = False  # the child may be sent more code later
    takes_tasks: bool = False  # and that code may name any global, as in a pool
    for_loader: bool = False
    passed_tensors: frozenset[int] = frozenset()  # ids of those given as arguments
    copy_tensors: bool = False  # even those in shared memory
    remote: bool = False  # the receiver may be on another machine


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs what a child starts with. What cannot travel is replaced, and listed in `problems`.

    Without `handles`, the result refers to no descriptor or shared memory, and anyone may load it.
    """

    protocol = 5
    lenient = True

    def __init__(
        self,
        options: Options,
        handles: Handles | None = None,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, self.protocol, buffer_callback)
        self.options, self.handles = options, handles
        self.problems: list[tuple[Any, Obstacle]] = []
        self.definitions = Definitions(self.problems.__len__, options.long_lived)
        self.finalized: set[type] = set()
        self.scratch: dict[Any, Any] = {}  # for reducers, during this one pickle
        self.by_value: set[int] = set()
        self._handlers: dict[type, Callable[[Pickler, Any], Reduced] | None] = {
            Call: None,
            Each: None,
            Later: None,
        }

    def dumps(self, value: Any) -> memoryview:
        pickle.Pickler.dump(self, value)
        return self.file.getbuffer()

    def reducer_override(self, value: Any) -> Reduced:
        kind = type(value)
        try:
            handler = self._handlers[kind]
        except KeyError:
            handler = self._handlers[kind] = self._choose(kind)
        return NotImplemented if handler is None else handler(self, value)

    def reduce_definition(self, definition: Any) -> Reduced:
        if isinstance(definition, type):
            return self.definitions.reduce_class(definition)
        return self.definitions.reduce_function(definition, identity.token_of(definition))

    def reduce_module(self, module: types.ModuleType) -> Reduced:
        return self.definitions.reduce_module(module)

    def reduce_stand_in(self, stand_in: StandIn) -> Reduced:
        return self.refuse(stand_in, obstacle_of(stand_in))

    def refuse(self, value: Any, obstacle: Obstacle) -> Reduced:
        self.problems.append((value, obstacle))
        return StandIn, (obstacle,)

    def uses(self, resource: reducers.Resource) -> bool:
        return True

    def _choose(self, kind: type) -> Callable[[Pickler, Any], Reduced] | None:
        if issubclass(kind, type):
            return Pickler._reduce_class
        if kind is types.FunctionType:
            return Pickler._reduce_function
        if issubclass(kind, types.ModuleType):
            return lambda self, module: self.reduce_module(module)
        if kind is types.CodeType:
            return lambda self, code: (last, (self.definitions.code(code),))
        if kind is StandIn:
            return lambda self, stand_in: self.reduce_stand_in(stand_in)
        # A pipe's finalizer closes only the child's own descriptor.
        if type(getattr(kind, "__del__", None)) is types.FunctionType and not _is_per_process(kind):
            self.finalized.add(kind)
        return functools.partial(Pickler._reduce_instance, chain=self.reducers_for(kind))

    def reducers_for(self, kind: type) -> list[reducers.Reducer]:
        """Tried in order, until one does not answer NotImplemented."""
        chain: list[reducers.Reducer] = []
        if own := reducers.registered_for(kind):
            chain.append(lambda value, _: own(value))
        if issubclass(kind, io.IOBase):
            chain.append(_reduce_standard_stream)
        if _names_of_singletons(kind):
            chain.append(_reduce_singleton)
        if issubclass(kind, enum.Enum):
            chain.append(lambda member, pickler: pickler.definitions.reduce_member(member))
        if (resource := reducers.resource_for(kind)) and self.uses(resource):
            chain.append(resource.reducer)
        if stock := reducers.forking_reducer(kind) or self.dispatch_table.get(kind):
            chain.append(lambda value, _: stock(value))
        if type(kind.__getattribute__) is types.FunctionType and _is_generic(kind):
            chain.append(_reduce_without_asking)
        return chain

    def _reduce_class(self, cls: type) -> Reduced:
        module = cls.__module__
        if not classes.is_made_in_python(cls):
            if origins.found_by_name(cls):
                return self._by_name(module)
            return self._checked_by_name(cls, super().reducer_override(cls))
        if reducer := self.dispatch_table.get(type(cls)):
            return reducer(cls)
        if not origins.is_user_module(module):
            found = origins.look_up(module, cls.__qualname__)
            if found is cls:
                return self._by_name(module)
            if origins.is_user_module(getattr(found, "__module__", None)):
                # A cell has replaced it. The child looks before it applies that patch.
                self._by_name(module)
                return origins.look_up, (module, cls.__qualname__)
        return self.reduce_definition(cls)

    def _reduce_function(self, function: types.FunctionType) -> Reduced:
        if (
            id(function) in self.by_value
            or origins.is_user_namespace(function.__globals__)
            or origins.is_user_module(function.__module__)
            or not origins.found_by_name(function)
        ):
            resource = reducers.resource_for(types.FunctionType)
            reduced = resource.reducer(function, self) if resource else NotImplemented
            return self.reduce_definition(function) if reduced is NotImplemented else reduced
        return self._by_name(function.__module__)

    def _by_name(self, module: str) -> Reduced:
        self.definitions.libraries[str(module)] = None
        return NotImplemented

    def _checked_by_name(self, value: Any, reduced: Reduced = NotImplemented) -> Reduced:
        """A name that leads nowhere would fail the whole pickle, so try it alone."""
        if reduced is NotImplemented and self.lenient:
            try:
                pickle.dumps(value)
            except Exception as error:
                return self.refuse(value, Obstacle.of(type(value), error))
        return reduced

    def _reduce_instance(self, value: Any, chain: list[reducers.Reducer]) -> Reduced:
        kind: Any = type(value)
        try:
            for reducer in chain:
                if (reduced := reducer(value, self)) is not NotImplemented:
                    if not self.lenient and type(reduced) is tuple and len(reduced) == 2:
                        return reduced
                    break
            else:
                reduced = kind.__reduce_ex__(value, self.protocol)
                if not chain and _is_generic(kind):
                    self._handlers[kind] = None  # the C pickler does as well, and faster
                    return reduced
            if isinstance(reduced, str):
                if not origins.is_user_module(getattr(value, "__module__", None)):
                    return self._checked_by_name(value)
                reduced = _reduce_named(value)
            if not (isinstance(reduced, tuple) and len(reduced) > 1 and callable(reduced[0])):
                raise CannotTravel("its reducer did not return (callable, arguments)")
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            if not self.lenient:
                raise
            return self.refuse(value, Obstacle.of(kind, error))
        if not chain and str(kind.__module__).partition(".")[0] in _RELIABLE_MODULES:
            return reduced
        reduced = nested.with_names_bound(reduced, self.definitions)
        if first := self.definitions.ahead_of_instance(kind):
            reduced = after(first, reduced)
        return unpickler.guard(kind, reduced) if self.lenient else _without_lookups(kind, reduced)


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


def _reduce_without_asking(value: Any, _pickler: Pickler) -> Reduced:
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
        raise CannotTravel("it is known only by its name")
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
    return origins.within(kind.__module__, (*BACKENDS, "threading", "logging"))


def _reduce_singleton(value: Any, _pickler: Pickler) -> Reduced:
    """A copy would not follow the library's own, which torch reseeds in each worker."""
    module = sys.modules[type(value).__module__]
    for name in _names_of_singletons(type(value)):
        if origins.namespace_of(module).get(name) is value:
            return getattr, (module, name)
    return NotImplemented


def _reduce_standard_stream(stream: Any, _pickler: Pickler) -> Reduced:
    """The child's own streams lead back to the cell."""
    for name in ("stdout", "stderr", "stdin"):
        if any(stream is getattr(sys, held) for held in (name, f"__{name}__")):
            return getattr, (sys, name)
        if stream is getattr(getattr(sys, name), "buffer", None):
            return getattr, (getattr(sys, name), "buffer")
    return NotImplemented


def explain_problems(roots: dict[str, Any], problems: list[tuple[Any, Obstacle]]) -> list[str]:
    found = paths.find(roots, (value for value, _ in problems))
    fallback = f"A part of {next(iter(roots), 'it')}"
    return [obstacle.explain(found.get(id(value), fallback)) for value, obstacle in problems]
