"""Queue messages, pool tasks and results: small, frequent, and never given stand-ins."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.errors import NotShippableError, describe
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, Reduced, then
from nbsafeloader.shipping import findings, received, reducers
from nbsafeloader.shipping.code import functions, modules
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.supplies import Source, Supplies, Supply

_SHOWN_OBSTACLES = 5


class ToRunningProcess(Destination):
    """Whoever reads a queue or a pipe. Definitions go as tokens, each with its supply."""

    protocol = pickle.DEFAULT_PROTOCOL
    is_starting = gets_stand_ins = gets_resources = False
    is_homeward = False

    def __init__(self, supplies: Supplies) -> None:
        super().__init__()
        self._supplies = supplies
        self.prepared: dict[int, Supply] = {}  # by the id of what each is for

    def reduce_module(self, module: ModuleType) -> Reduced:
        name = origins.module_with_globals(origins.namespace_of(module))
        if name in origins.MAIN_NAMES or not origins.is_user_module(name):
            return super().reduce_module(module)
        return _receive_module, (name, self.source(module, module))

    def reduce_definition(self, definition: Any) -> Reduced:
        named = origins.found_by_name(definition)
        if named and _child_imported_it(definition):
            return NotImplemented
        if named or isinstance(definition, type):
            token = received.current().definitions.token_of(definition)
            return _receive, (token, definition.__qualname__, self.source(definition, definition))
        return self._reduce_closure(definition)

    def _reduce_closure(self, function: FunctionType) -> Reduced:
        """Its own state goes with each message. Only its globals are supplied."""
        namespace, code = function.__globals__, function.__code__
        if origins.module_with_globals(namespace) is None:
            return self.definitions.reduce_function(function, None)
        bare = FunctionType(code, namespace, closure=function.__closure__ and _empty(code))
        fill = Call(
            functions.fill_function,
            function,
            functions.attributes_of(function),
            functions.cell_contents(function),
        )
        arguments = self.source(code, bare), self.definitions.closure(function)
        return then(_copy_function, arguments, fill)

    def source(self, key_object: Any, content: Any) -> Call:
        """For one use in this message."""
        supply = self.supply(key_object, content)
        if supply.spill:
            supply.spill.count_message()
        return supply.step

    def supply(self, key_object: Any, content: Any) -> Supply:
        key = id(key_object)
        if key not in self.prepared or self.prepared[key].key_object() is not key_object:
            self.prepared[key] = self._supplies.current(key_object, content, self.is_homeward)
        return self.prepared[key]


class ToParent(ToRunningProcess):
    """It is unlikely to lack a definition, so large globals stay here."""

    is_homeward = True


class _ToParentInTrial(ToParent):
    """Goes past the first obstacle, and so lists them all."""

    gets_stand_ins = True


def dumps(value: Any, destination: ToRunningProcess) -> memoryview:
    """Choosing how each type goes takes longer than a message does, so the choices are kept."""
    choices, mark = received.current().choices, reducers.tables_mark()
    if (kept := choices.get(destination.gets_resources)) is None or kept[0] != mark:
        kept = choices[destination.gets_resources] = mark, {}, {}
    _, destination.handlers, destination.by_name = kept
    return Pickler(destination).dumps(value)


def pickled_module(supplies: Supplies, name: str) -> bytes | None:
    """One of the user's, as it is now. A rank may have to ask its own parent for it."""
    supplies.invalidate()
    with contextlib.suppress(Exception):  # then the child imports its file, as under stock spawn
        # An import would wait for one that is under way, and that may be waiting for the child.
        module = sys.modules.get(name) or importlib.import_module(name)
        return bytes(dumps(module, ToRunningProcess(supplies)))
    return None


def explain_failure(
    roots: dict[str, Any], error: Exception, supplies: Supplies
) -> NotShippableError:
    """Name the part of a message that pickling failed on."""
    if type(error) is NotShippableError:
        return error
    trial = _ToParentInTrial(supplies)
    with contextlib.suppress(Exception):  # then the first error is all that we know
        Pickler(trial).dumps(roots)
    fix = "Return plain data in its place, such as a list, an array or a tensor."
    found = findings.find(roots, trial.obstacles[:_SHOWN_OBSTACLES], findings.a_part_of(roots))
    explained = "\n".join(str(each.with_fix(fix)) for each in findings.distinct(found))
    fallback = f"{' or '.join(roots)} cannot be sent back ({describe(error)}).\n{fix}"
    return NotShippableError(explained or fallback)


def _receive(token: str, name: str, source: Source) -> Any:
    with source.signed_for():
        if received.current().definitions.get(token) is None or _may_bring_news(source):
            source.load()
    return received.recall(token, name)


def _receive_module(name: str, source: Source) -> ModuleType:
    with source.signed_for():
        if name not in sys.modules or _may_bring_news(source):
            source.load()
    return sys.modules[name]


def _copy_function(source: Source, closure: Any) -> Any:
    with source.signed_for():
        bare = source.load()
    return functions.make_function(None, bare.__code__, bare.__globals__, closure)


def _may_bring_news(source: Source) -> bool:
    """Only a parent's supply can, about a definition that is here already."""
    job = received.current()
    return job.is_spawned and source.sender == job.parent_pid


def _empty(code: Any) -> tuple[Any, ...]:
    return tuple(functions.make_cell() for _ in code.co_freevars)


def _child_imported_it(definition: Any) -> bool:
    module = definition.__module__
    spawned = received.current().is_spawned
    return spawned and module not in origins.MAIN_NAMES and modules.ran_its_file(module)
