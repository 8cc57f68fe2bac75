"""Queue messages, pool tasks and results: small, frequent, and never given stand-ins.

A pool pickles a task later, on a thread of its own, when a global may have been rebound.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nbsafeloader.base.errors import NotShippableError, describe_error
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.pickle_steps import CallOnLoad, Reduced, with_steps_after
from nbsafeloader.payload.definition_payloads import (
    DefinitionPayload,
    DefinitionPayloadCache,
    PickledDefinition,
)
from nbsafeloader.pickling import (
    functions,
    implicit_globals,
    job_state,
    modules,
    problem_paths,
    reducer_registry,
)
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.pickling.reducer_registry import reducer_for

_SHOWN_OBSTACLES = 5


class ToRunningProcess(Destination):
    """Whoever reads a queue or a pipe. Definitions go as tokens, each with its supply."""

    protocol = pickle.DEFAULT_PROTOCOL
    is_starting = accepts_placeholders = accepts_handles = False
    is_homeward = False

    def __init__(self, supplies: DefinitionPayloadCache) -> None:
        super().__init__()
        self._supplies = supplies
        self.prepared: dict[int, DefinitionPayload] = {}  # by the id of what each is for

    def reduce_module(self, module: ModuleType) -> Reduced:
        name = origins.module_with_globals(origins.namespace_of(module))
        if name in origins.MAIN_NAMES or not origins.is_user_module(name):
            return super().reduce_module(module)
        return _receive_module, (name, self.source(module, module))

    def reduce_definition(self, definition: Any) -> Reduced:
        named = origins.is_found_by_name(definition)
        if named and _child_imported_it(definition):
            return NotImplemented
        if named or isinstance(definition, type):
            token = job_state.current().definitions.token_of(definition)
            return _receive, (token, definition.__qualname__, self.source(definition, definition))
        return self._reduce_closure(definition)

    def _reduce_closure(self, function: FunctionType) -> Reduced:
        """Its own state goes with each message. Only its globals are supplied."""
        namespace, code = function.__globals__, function.__code__
        if origins.module_with_globals(namespace) is None:
            return self.definitions.reduce_function(function, None)
        bare = FunctionType(code, namespace, closure=function.__closure__ and _empty(code))
        fill = CallOnLoad(
            functions.fill_function,
            function,
            functions.attributes_of(function),
            functions.cell_contents(function),
        )
        arguments = self.source(code, bare), self.definitions.closure(function)
        return with_steps_after(_copy_function, arguments, fill)

    def source(self, key_object: Any, content: Any) -> CallOnLoad:
        """For one use in this message."""
        supply = self.supply(key_object, content)
        if supply.spill:
            supply.spill.count_message()
        return supply.step

    def supply(self, key_object: Any, content: Any) -> DefinitionPayload:
        key = id(key_object)
        if key not in self.prepared or self.prepared[key].key_object() is not key_object:
            self.prepared[key] = self._supplies.current(key_object, content, self.is_homeward)
        return self.prepared[key]


class ToParent(ToRunningProcess):
    """It is unlikely to lack a definition, so large globals stay here."""

    is_homeward = True


class _ToParentInTrial(ToParent):
    """Goes past the first obstacle, and so lists them all."""

    accepts_placeholders = True


def dumps(value: Any, destination: ToRunningProcess) -> memoryview:
    """Choosing how each type goes takes longer than a message does, so the choices are kept."""
    choices, mark = job_state.current().cached_handlers, reducer_registry.registry_version()
    if (kept := choices.get(destination.accepts_handles)) is None or kept[0] != mark:
        kept = choices[destination.accepts_handles] = mark, {}, {}
    _, destination.handlers, destination.by_name = kept
    return Pickler(destination).dumps(value)


def pickle_module(supplies: DefinitionPayloadCache, name: str) -> bytes | None:
    """One of the user's, as it is now. A rank may have to ask its own parent for it."""
    supplies.invalidate()
    with contextlib.suppress(Exception):  # then the child imports its file, as under stock spawn
        # An import would wait for one that is under way, and that may be waiting for the child.
        module = sys.modules.get(name) or importlib.import_module(name)
        return bytes(dumps(module, ToRunningProcess(supplies)))
    return None


def explain_failure(
    roots: dict[str, Any], error: Exception, supplies: DefinitionPayloadCache
) -> NotShippableError:
    """Name the part of a message that pickling failed on."""
    if type(error) is NotShippableError:
        return error
    trial = _ToParentInTrial(supplies)
    with contextlib.suppress(Exception):  # then the first error is all that we know
        Pickler(trial).dumps(roots)
    fix = "Return plain data in its place, such as a list, an array or a tensor."
    found = problem_paths.locate_problems(
        roots, trial.problems[:_SHOWN_OBSTACLES], problem_paths.fallback_path(roots)
    )
    explained = "\n".join(str(each.with_fix(fix)) for each in problem_paths.distinct(found))
    fallback = f"{' or '.join(roots)} cannot be sent back ({describe_error(error)}).\n{fix}"
    return NotShippableError(explained or fallback)


def _receive(token: str, name: str, source: PickledDefinition) -> Any:
    with source.signed_for():
        if job_state.current().definitions.get(token) is None or _may_bring_news(source):
            source.load()
    return job_state.definition_for_token(token, name)


def _receive_module(name: str, source: PickledDefinition) -> ModuleType:
    with source.signed_for():
        if name not in sys.modules or _may_bring_news(source):
            source.load()
    return sys.modules[name]


def _copy_function(source: PickledDefinition, closure: Any) -> Any:
    with source.signed_for():
        bare = source.load()
    return functions.make_function(None, bare.__code__, bare.__globals__, closure)


def _may_bring_news(source: PickledDefinition) -> bool:
    """Only a parent's supply can, about a definition that is here already."""
    job = job_state.current()
    return job.is_spawned and source.sender == job.parent_pid


def _empty(code: Any) -> tuple[Any, ...]:
    return tuple(functions.make_cell() for _ in code.co_freevars)


def _child_imported_it(definition: Any) -> bool:
    module = definition.__module__
    spawned = job_state.current().is_spawned
    return spawned and module not in origins.MAIN_NAMES and modules.was_imported_from_file(module)


_SEARCHED_ITEMS, _SEARCHED_DEPTH = 20, 5


def snapshot_task(
    function: Any, arguments: Sequence[Any], supplies: DefinitionPayloadCache, items: Any = ()
) -> Any:
    """Arrives as the task's function. Its code and globals are those of this moment.

    `items` is what a map goes over.
    """
    pickler = Pickler(destination := _Preparing(supplies))
    first = items[:_SEARCHED_ITEMS] if type(items) in (list, tuple) else ()
    bound = (function.args, function.keywords) if type(function) is functools.partial else ()
    along = _naming_what_pickles_use([bound, arguments, first])
    for definition in _definitions_in([function, *arguments, along]):
        with contextlib.suppress(Exception):  # it fails again, and the task's result says so
            pickler.reducer_override(definition)
    return _Submitted(function, along, destination.prepared) if destination.prepared else function


def _naming_what_pickles_use(values: list[Any]) -> FunctionType | None:
    """dill pickles a function without its globals, which it expects to find in `__main__`."""
    words = implicit_globals.names_in_nested_pickles(values, _SEARCHED_DEPTH)
    names = implicit_globals.main_globals_among(words) if words else ()
    return functions.function_naming_globals(origins.main_globals(), names) if names else None


class _Submitted:
    def __init__(self, function: Any, along: Any, prepared: dict[int, DefinitionPayload]) -> None:
        self.function, self.along, self.prepared = function, along, prepared

    def __reduce__(self) -> Reduced:
        return operator.getitem, ([self.function, self.along], 0)


@reducer_for(_Submitted, messages=True)
def _reduce_submitted(task: _Submitted, destination: Any) -> Reduced:
    destination.prepared.update(task.prepared)
    return task.__reduce__()


class _Preparing(ToRunningProcess):
    """Makes the supplies for a message that is not being sent yet."""

    def source(self, key_object: Any, content: Any) -> CallOnLoad:
        return self.supply(key_object, content).step


def _definitions_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is functools.partial:
            yield from _definitions_in([value.func, *value.args, *value.keywords.values()])
        elif type(value) is MethodType:
            yield from _definitions_in([value.__func__, value.__self__])
        elif type(value) not in object_graph.SCALAR_TYPES:
            yield value if issubclass(type(value), (FunctionType, type)) else type(value)
