"""Send fork hooks and signal handlers along with the code or the objects that they belong to.

A child rebuilds a module of the user's without running its file. So the calls to
`os.register_at_fork` and `signal.signal` that its import made are repeated after its globals.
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

_MAX_SEARCHED_OBJECTS = 1000
# A resource tracker's hook disconnects from it, and a child's shared memory would then not last.
_TRACKERS = ("multiprocessing.resource_tracker", "multiprocess.resource_tracker")
_INFRASTRUCTURE = ("_thread", "asyncio", "nbsafeloader", *_TRACKERS)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def registration_step(namespace: dict[str, Any], sent: dict[str, Any]) -> CallOnLoad | None:
    """Return a step that registers a module's callbacks, and those bound to objects in `sent`."""
    belongs = _callback_filter(lambda own: own is namespace, sent, _MAX_SEARCHED_OBJECTS)
    hooks = [*filter(belongs, list(cpython_tables.FORK_HOOKS))]
    # A cell that catches these means to stop training, and must not keep children from ending.
    unsent = _STOP_SIGNALS if namespace is origins.main_globals() else ()
    handlers = {
        int(number): handler
        for number in signal.valid_signals().difference(unsent)
        if callable(handler := signal.getsignal(number)) and belongs(handler)
    }
    return CallOnLoad(register_callbacks, hooks, handlers) if hooks or handlers else None


def fork_hooks_of(package: str, sent: list[Any]) -> list[Any]:
    """List a library's fork hooks, which it may have registered at first use, not at import."""
    roots = {str(index): each for index, each in enumerate(sent) if not object_graph.is_code(each)}
    belongs = _callback_filter(
        lambda own: origins.is_in_packages(own.get("__name__"), (package,)), roots, len(roots)
    )
    return [*filter(belongs, list(cpython_tables.FORK_HOOKS))]


def register_callbacks(hooks: list[Callable[[], object]], handlers: dict[int, Any]) -> None:
    """In the receiver: register the callbacks. Each new fork hook runs now, as after a fork."""
    for hook in hooks:
        if hook not in cpython_tables.FORK_HOOKS and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=hook)
            run_fork_hook(hook)
    for number, handler in handlers.items():
        with contextlib.suppress(ValueError):  # only the main thread may set a handler
            signal.signal(number, handler)


def run_fork_hook(fork_hook: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # it may try to undo a `before` hook, which never ran
        fork_hook()


def _callback_filter(
    is_wanted_module: Callable[[dict[str, Any]], bool], sent: dict[str, Any], max_objects: int
) -> Callable[[Any], bool]:
    """Return a test of whether a callback should be sent.

    A callback goes with the objects that it is bound to. One that has none goes with its module.
    """
    sent_ids = functools.cache(lambda: {*map(id, object_graph.nearest_objects(sent, max_objects))})

    def belongs(callback: Any) -> bool:
        function, owners = _split_callback(callback)
        if not is_safe_to_repeat(callback) or any(id(each) not in sent_ids() for each in owners):
            return False
        return bool(owners) or is_wanted_module(function.__globals__)

    return belongs


def is_safe_to_repeat(callback: Any) -> bool:
    """Whether a child that was not forked may run this callback.

    Python's own hooks, and ours, mend threads and locks that only a real fork has broken.
    """
    function, owners = _split_callback(callback)
    if owners:
        owner_modules = [type(each).__module__ for each in owners]
        is_global_random = owners[0] is origins.find_loaded("random", "_inst")
        return not (is_global_random or any(map(_is_infrastructure, owner_modules)))
    if type(function) is not FunctionType:
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return not (package in sys.stdlib_module_names or _is_infrastructure(package))


def _is_infrastructure(module: str) -> bool:
    return origins.is_in_packages(module, _INFRASTRUCTURE) or origins.is_front_end(module)


def _split_callback(callback: Any) -> tuple[Any, list[Any]]:
    """Return a callback's function, and the objects that it is bound to or closes over."""
    if type(callback) is functools.partial:
        function, bound = _split_callback(callback.func)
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
