"""Queue messages, pool tasks and results: small, frequent, and never given stand-ins.

The sender cannot know what the receiver has. So a definition goes as its token, beside a
*supply*: a separate pickle of the definition and its globals, made once and read only by a
receiver that has not seen it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from nbsafeloader.base import temp
from nbsafeloader.base.errors import NotShippableError, describe
from nbsafeloader.base.this_process import session
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, Later, Reduced, then
from nbsafeloader.shipping import reducers, standins, unpickler
from nbsafeloader.shipping.code import bindings, functions, identity, implicit_globals, modules
from nbsafeloader.shipping.pickler import Options, Pickler, explain_problems

_SPILL_BYTES = 256_000
_CACHED_SUPPLIES = 256
_NO_OPTIONS = Options()


@dataclass
class _Supply:
    key_object: Any  # held, so that its id stays its own
    stamps: list[tuple[dict[str, Any], str, bindings.Stamp]]
    step: Call

    def is_current(self) -> bool:
        return all(name in ns and bindings.stamp(ns, name) == s for ns, name, s in self.stamps)


_supplies: dict[tuple[int, bool], _Supply] = {}
_spilled: set[Path] = set()
_loaded: dict[bytes, Any] = {}


class MessagePickler(Pickler):
    protocol = pickle.DEFAULT_PROTOCOL
    lenient = False

    def __init__(self, homeward: bool, with_resources: bool = False) -> None:
        """`homeward`: the receiver is unlikely to lack a definition, so large globals stay."""
        super().__init__(_NO_OPTIONS)
        self._homeward, self._with_resources = homeward, with_resources

    def uses(self, resource: reducers.Resource) -> bool:
        return resource.messages or self._with_resources

    def reduce_stand_in(self, stand_in: standins.StandIn) -> Reduced:
        standins.trip(stand_in)

    def reduce_module(self, module: ModuleType) -> Reduced:
        name = origins.module_with_globals(origins.namespace_of(module))
        if name in origins.MAIN_NAMES or not origins.is_user_module(name):
            return super().reduce_module(module)
        return _receive_module, (name, self._supply(module, module))

    def reduce_definition(self, definition: Any) -> Reduced:
        named = origins.found_by_name(definition)
        if named and _child_imported_it(definition):
            return NotImplemented
        if named or isinstance(definition, type):
            supply = self._supply(definition, definition)
            return _receive, (identity.token_of(definition), definition.__qualname__, supply)
        return self._reduce_closure(definition)

    def _reduce_closure(self, function: FunctionType) -> Reduced:
        """Its own state goes with each message. Only its globals are supplied."""
        namespace, code = function.__globals__, function.__code__
        if origins.module_with_globals(namespace) is None:
            return self.definitions.reduce_function(function, None)
        bare = FunctionType(code, namespace, closure=function.__closure__ and _empty(code))
        supply = self._supply(code, bare)
        fill = Call(
            functions.fill_function,
            function,
            functions.attributes_of(function),
            functions.cell_contents(function),
        )
        return then(_copy_function, (supply, self.definitions.closure(function)), fill)

    def _supply(self, key_object: Any, content: Any) -> Call:
        key = id(key_object), self._homeward
        supply = _supplies.get(key)
        if supply is None or not supply.is_current():
            if len(_supplies) > _CACHED_SUPPLIES:
                _supplies.clear()
            supply = _supplies[key] = _make_supply(key_object, content, self._homeward)
        return supply.step


def _make_supply(key_object: Any, content: Any, homeward: bool) -> _Supply:
    origins.refresh()
    pickler = Pickler(Options(long_lived=True))
    definitions = pickler.definitions
    definitions.small_values_only = homeward
    extra = Later(lambda: implicit_globals.steps(definitions, definitions.looks_up_by_name, False))
    data = bytes(pickler.dumps([content, extra]))
    pickler.clear_memo()
    digest = hashlib.blake2b(data, digest_size=16).digest()
    source: bytes | str = data
    if len(data) > _SPILL_BYTES and not homeward:  # or every task would carry it
        path = temp.private_folder() / f"{digest.hex()}.supply"
        if path not in _spilled:
            temp.write_atomically(path, data)
            _spilled.add(path)
        source = str(path)
    stamps = [
        (space.namespace, name, bindings.stamp(space.namespace, name))
        for space in definitions.spaces.values()
        for name in space.sent
        if name in space.namespace
    ]
    from_files = list(filter(modules.importable_unchanged, definitions.broken))
    step = Call(_Source, os.getpid(), digest, source, list(definitions.libraries), from_files)
    return _Supply(key_object, stamps, step)


@dataclass
class _Source:
    sender: int
    digest: bytes
    data: bytes | str
    libraries: list[str]
    from_files: list[str]

    def load(self) -> Any:
        if self.digest not in _loaded:
            data = Path(self.data).read_bytes() if isinstance(self.data, str) else self.data
            modules.import_libraries(self.libraries)
            modules.import_from_files(self.from_files)
            with standins.tripwires.paused():
                _loaded[self.digest] = unpickler.Unpickler(io.BytesIO(data)).load()[0]
        return _loaded[self.digest]


def _never_fatal(receive: Callable[..., Any]) -> Callable[..., Any]:
    """A pool worker that fails to read a task dies, and the pool waits for it for ever."""

    @functools.wraps(receive)
    def guarded(*arguments: Any) -> Any:
        if not session.spawned:
            return receive(*arguments)
        return unpickler.build("builtins", "function", receive, arguments)

    return guarded


@_never_fatal
def _receive(token: str, name: str, source: _Source) -> Any:
    # Only a parent's supply can bring news about a definition that is here already.
    if identity.known(token) is None or source.sender == session.parent_pid:
        source.load()
    return identity.recall(token, name)


def _receive_module(name: str, source: _Source) -> ModuleType:
    if name not in sys.modules or source.sender == session.parent_pid:
        source.load()
    return sys.modules[name]


@_never_fatal
def _copy_function(source: _Source, closure: Any) -> Any:
    bare = source.load()
    return functions.make_function(None, bare.__code__, bare.__globals__, closure)


def _empty(code: Any) -> tuple[Any, ...]:
    return tuple(functions.make_cell() for _ in code.co_freevars)


def _child_imported_it(definition: Any) -> bool:
    module = definition.__module__
    return session.spawned and module not in origins.MAIN_NAMES and modules.ran_its_file(module)


def explain_failure(roots: dict[str, Any], error: Exception) -> NotShippableError:
    """Name the part of a message that pickling failed on."""
    if isinstance(error, NotShippableError):
        return error
    finder = _ProblemFinder(homeward=True)
    with contextlib.suppress(Exception):  # then the first error is all that we know
        finder.dumps(roots)
    fix = "Return plain data in its place, such as a list, an array or a tensor."
    problems = [(value, replace(obstacle, fix=fix)) for value, obstacle in finder.problems[:5]]
    lines = explain_problems(roots, problems)
    fallback = f"{' or '.join(roots)} cannot be sent back ({describe(error)}).\n{fix}"
    return NotShippableError("\n".join(lines) or fallback)


class _ProblemFinder(MessagePickler):
    lenient = True


def invalidate() -> None:
    """A new child must see the globals as they are now, changes in place included."""
    _supplies.clear()


def release() -> None:
    """No child is left, so nothing that was prepared for one is needed."""
    invalidate()
    bindings.release_sent()
    while _spilled:
        _spilled.pop().unlink(missing_ok=True)


def forget() -> None:
    _supplies.clear()
    _spilled.clear()
    _loaded.clear()
