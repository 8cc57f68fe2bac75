"""Pickle what goes to a process that is already running: queue messages, pool tasks and results.

Parents and children both send these. They are small and frequent, so the code that they name goes
in cached definition payloads (see `definition_payloads.py`). A message never holds a placeholder: a
value that cannot be sent raises.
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

_SHOWN_PROBLEMS = 5
_SEARCHED_ITEMS, _SEARCHED_DEPTH = 20, 5  # of a task's arguments, for pickles inside them


# Sending a message


def dumps(value: Any, destination: ToRunningProcess) -> memoryview:
    """Pickle one message.

    Choosing the handler for each type takes longer than pickling a message does. So the choices
    are cached until the registry of reducers changes.
    """
    cache, version = job_state.current().cached_handlers, reducer_registry.registry_version()
    if (entry := cache.get(destination.accepts_handles)) is None or entry[0] != version:
        entry = cache[destination.accepts_handles] = version, {}, {}
    _, destination.handlers, destination.by_name = entry
    return Pickler(destination).dumps(value)


def pickle_module(payloads: DefinitionPayloadCache, name: str) -> bytes | None:
    """Pickle a module of the user's as it is now, for a child that asked. Returns None on failure.

    A rank that lacks the module imports it, and so may have to ask its own parent.
    """
    payloads.invalidate()
    with contextlib.suppress(Exception):  # then the child imports its file, as under stock spawn
        # An import would wait for one that is under way, and that may be waiting for the child.
        module = sys.modules.get(name) or importlib.import_module(name)
        return bytes(dumps(module, ToRunningProcess(payloads)))
    return None


def explain_failure(
    roots: dict[str, Any], error: Exception, payloads: DefinitionPayloadCache
) -> NotShippableError:
    """Return an error that names the parts of a batch or result that could not be pickled."""
    if type(error) is NotShippableError:
        return error
    trial = _ToParentInTrial(payloads)
    with contextlib.suppress(Exception):  # then the first error is all that we know
        Pickler(trial).dumps(roots)
    fix = "Return plain data in its place, such as a list, an array or a tensor."
    found = problem_paths.locate_problems(roots, trial.problems[:_SHOWN_PROBLEMS])
    explained = "\n".join(str(each.with_fix(fix)) for each in problem_paths.distinct(found))
    fallback = f"{' or '.join(roots)} cannot be sent back ({describe_error(error)}).\n{fix}"
    return NotShippableError(explained or fallback)


class ToRunningProcess(Destination):
    """The reader of a queue or a pipe. It gets each definition as a token, with its payload."""

    protocol = pickle.DEFAULT_PROTOCOL
    is_starting = accepts_placeholders = accepts_handles = False
    is_to_parent = False

    def __init__(self, payloads: DefinitionPayloadCache) -> None:
        super().__init__()
        self._cache = payloads
        self.payloads: dict[int, DefinitionPayload] = {}  # of this message, by key object's id

    def reduce_module(self, module: ModuleType) -> Reduced:
        name = origins.module_with_globals(origins.namespace_of(module))
        if name in origins.MAIN_NAMES or not origins.is_user_module(name):
            return super().reduce_module(module)
        return _load_module, (name, self.attach(module, module))

    def reduce_definition(self, definition: Any) -> Reduced:
        has_name = origins.is_found_by_name(definition)
        if has_name and _was_imported_by_this_child(definition):
            return NotImplemented  # so it goes by name, as under stock spawn
        if has_name or isinstance(definition, type):
            token = job_state.current().definitions.token_of(definition)
            pickled = self.attach(definition, definition)
            return _load_definition, (token, definition.__qualname__, pickled)
        return self._reduce_closure(definition)

    def _reduce_closure(self, function: FunctionType) -> Reduced:
        """Reduce a lambda or a nested function.

        Its cells and attributes go with each message. Only its code and globals are in a payload.
        """
        namespace, code = function.__globals__, function.__code__
        if origins.module_with_globals(namespace) is None:
            return self.definitions.reduce_function(function, None)
        empty_cells = tuple(functions.make_cell() for _ in code.co_freevars)
        template = FunctionType(code, namespace, closure=empty_cells or None)
        fill = CallOnLoad(
            functions.fill_function,
            function,
            functions.attributes_of(function),
            functions.cell_contents(function),
        )
        arguments = self.attach(code, template), self.definitions.closure(function)
        return with_steps_after(_load_closure, arguments, fill)

    def attach(self, key_object: Any, definition: Any) -> CallOnLoad:
        """Return what arrives as the `PickledDefinition`, and count one use in this message."""
        payload = self._payload_of(key_object, definition)
        if payload.file:
            payload.file.count_message()
        return payload.step

    def _payload_of(self, key_object: Any, definition: Any) -> DefinitionPayload:
        key = id(key_object)
        if key not in self.payloads or self.payloads[key].key_object() is not key_object:
            self.payloads[key] = self._cache.get(key_object, definition, self.is_to_parent)
        return self.payloads[key]


class ToParent(ToRunningProcess):
    """This process's parent. It rarely lacks a definition, so large globals are left out."""

    is_to_parent = True


class _ToParentInTrial(ToParent):
    """For a pickle that nobody reads. It goes on past the first problem, and so lists them all."""

    accepts_placeholders = True


def _was_imported_by_this_child(definition: Any) -> bool:
    module = definition.__module__
    spawned = job_state.current().is_spawned
    return spawned and module not in origins.MAIN_NAMES and modules.was_imported_from_file(module)


# Loading a message


def _load_definition(token: str, name: str, pickled: PickledDefinition) -> Any:
    with pickled.acknowledging():
        if job_state.current().definitions.get(token) is None or _is_from_parent(pickled):
            pickled.load()
    return job_state.definition_for_token(token, name)


def _load_module(name: str, pickled: PickledDefinition) -> ModuleType:
    with pickled.acknowledging():
        if name not in sys.modules or _is_from_parent(pickled):
            pickled.load()
    return sys.modules[name]


def _load_closure(pickled: PickledDefinition, closure: Any) -> Any:
    with pickled.acknowledging():
        template = pickled.load()
    return functions.make_function(None, template.__code__, template.__globals__, closure)


def _is_from_parent(pickled: PickledDefinition) -> bool:
    """Whether the parent sent this. Nobody else may update a definition that is here already."""
    job = job_state.current()
    return job.is_spawned and pickled.sender_pid == job.parent_pid


# Tasks of pools and executors


def snapshot_task(
    function: Any, arguments: Sequence[Any], payloads: DefinitionPayloadCache, items: Any = ()
) -> Any:
    """Return an object that arrives as `function`, with the code and globals of this moment.

    A pool pickles a task later, on a thread of its own, when a global may have been rebound.
    `items` is what a `map` goes over.
    """
    pickler = Pickler(destination := _ToSnapshot(payloads))
    first_items = items[:_SEARCHED_ITEMS] if type(items) in (list, tuple) else ()
    bound = (function.args, function.keywords) if type(function) is functools.partial else ()
    carrier = _carrier_of_globals([bound, arguments, first_items])
    for definition in _definitions_in([function, *arguments, carrier]):
        with contextlib.suppress(Exception):  # it fails again later, and the task's result says so
            pickler.reducer_override(definition)
    if not destination.payloads:
        return function
    return _TaskSnapshot(function, carrier, destination.payloads)


class _ToSnapshot(ToRunningProcess):
    """Collects the definition payloads of a message that is not being sent yet."""

    def attach(self, key_object: Any, definition: Any) -> CallOnLoad:
        return self._payload_of(key_object, definition).step  # the use is counted when it is sent


class _TaskSnapshot:
    """A task's function, with the definition payloads of the moment when it was submitted."""

    def __init__(self, function: Any, carrier: Any, payloads: dict[int, DefinitionPayload]) -> None:
        self.function, self.carrier, self.payloads = function, carrier, payloads

    def __reduce__(self) -> Reduced:
        return operator.getitem, ([self.function, self.carrier], 0)


@reducer_for(_TaskSnapshot, messages=True)
def _reduce_task_snapshot(task: _TaskSnapshot, destination: Any) -> Reduced:
    destination.payloads.update(task.payloads)
    return task.__reduce__()


def _carrier_of_globals(values: list[Any]) -> FunctionType | None:
    """Return a function that only names the notebook globals that pickles inside `values` use.

    Sending that function sends those globals. They are needed because dill pickles a function
    without its globals, and expects to find them in `__main__`.
    """
    names = implicit_globals.globals_in_nested_pickles(values, _SEARCHED_DEPTH)
    return functions.function_naming_globals(origins.main_globals(), names) if names else None


def _definitions_in(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the functions and classes among `values`, and the class of each other object."""
    for value in values:
        if type(value) is functools.partial:
            yield from _definitions_in([value.func, *value.args, *value.keywords.values()])
        elif type(value) is MethodType:
            yield from _definitions_in([value.__func__, value.__self__])
        elif type(value) not in object_graph.SCALAR_TYPES:
            yield value if issubclass(type(value), (FunctionType, type)) else type(value)
