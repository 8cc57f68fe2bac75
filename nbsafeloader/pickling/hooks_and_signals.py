"""Send fork hooks and signal handlers along with the code or the objects that they belong to.

A module of the user's is rebuilt without running its file, so what its import registered with
the interpreter is sent after its globals.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from nbsafeloader.base.objects import cpython_tables, object_graph, origins
from nbsafeloader.base.pickle_steps import CallOnLoad
from nbsafeloader.pickling import functions

_SEARCHED_PARTS = 1000
_MACHINERY = ("_thread", "asyncio", "nbsafeloader")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def registration_step(namespace: dict[str, Any], sent: dict[str, Any]) -> CallOnLoad | None:
    """A step that registers this module's callbacks, and those on objects that are `sent`."""
    belongs = _selector(lambda own: own is namespace, sent, _SEARCHED_PARTS)
    hooks = [*filter(belongs, list(cpython_tables.FORK_HOOKS))]
    # A cell that catches these means to stop training, and must not keep children from ending.
    kept_here = _STOP_SIGNALS if namespace is origins.main_globals() else ()
    handlers = {
        int(number): handler
        for number in signal.valid_signals().difference(kept_here)
        if callable(handler := signal.getsignal(number)) and belongs(handler)
    }
    return CallOnLoad(register_callbacks, hooks, handlers) if hooks or handlers else None


def fork_hooks_of(package: str, sent: list[Any]) -> list[Any]:
    """A library's, which it may have registered at its first use rather than its import."""
    roots = {str(index): each for index, each in enumerate(sent) if not object_graph.is_code(each)}
    belongs = _selector(
        lambda own: origins.is_in_packages(own.get("__name__"), (package,)), roots, len(roots)
    )
    return [*filter(belongs, list(cpython_tables.FORK_HOOKS))]


def register_callbacks(hooks: list[Callable[[], object]], handlers: dict[int, Any]) -> None:
    for hook in hooks:
        if hook not in cpython_tables.FORK_HOOKS and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=hook)
            run_fork_hook(hook)
    for number, handler in handlers.items():
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(number, handler)


def run_fork_hook(fork_hook: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # it may undo a `before` hook, which has not run
        fork_hook()


def _selector(
    is_home: Callable[[dict[str, Any]], bool], sent: dict[str, Any], most: int
) -> Callable[[Any], bool]:
    """A callback goes with the objects that it is bound to, or else with its module."""
    sent_ids = functools.cache(lambda: {*map(id, object_graph.nearest_objects(sent, most))})

    def belongs(callback: Any) -> bool:
        function, subjects = _taken_apart(callback)
        if not is_safe_to_repeat(callback) or any(id(each) not in sent_ids() for each in subjects):
            return False
        return bool(subjects) or is_home(function.__globals__)

    return belongs


def is_safe_to_repeat(callback: Any) -> bool:
    """Python's own hooks, and ours, mend threads and locks that only a real fork has broken."""
    function, subjects = _taken_apart(callback)
    if subjects:
        homes = [type(each).__module__ for each in subjects]
        is_global_random = subjects[0] is origins.find_loaded("random", "_inst")
        return not (is_global_random or any(map(_is_machinery, homes)))
    if type(function) is not FunctionType:
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return not (package in sys.stdlib_module_names or _is_machinery(package))


def _is_machinery(module: str) -> bool:
    return origins.is_in_packages(module, _MACHINERY) or origins.is_front_end(module)


def _taken_apart(callback: Any) -> tuple[Any, list[Any]]:
    """Its function, and the objects that it is bound to."""
    if type(callback) is functools.partial:
        function, bound = _taken_apart(callback.func)
        bound += [*callback.args, *callback.keywords.values()]
    elif type(callback) in (MethodType, BuiltinFunctionType):
        function, bound = getattr(callback, "__func__", callback), [callback.__self__]
    elif type(callback) is FunctionType:
        function, bound = callback, [*functions.cell_contents(callback).values()]
    else:
        function, bound = None, [callback]
    return function, [
        each
        for each in bound
        if not (type(each) in object_graph.SCALAR_TYPES or object_graph.is_code(each))
    ]
