"""Reducers for small objects of the standard library that plain pickle refuses or gets wrong.

Dict views, weak references and sentinels still follow what they refer to. The others are written in
C, and have no pickle of their own.
"""

from __future__ import annotations

import ast
import contextlib
import contextvars
import csv
import gc
import itertools
import struct
import sys
import types
import weakref
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import origins
from nbsafeloader.base.pickle_steps import CallOnLoad, Reduced, with_steps_after
from nbsafeloader.pickling import unpickler
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for

_DICT_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}

_DIALECT = type(csv.get_dialect("excel"))
_DIALECT_OPTIONS = """
    delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace strict
""".split()


@reducer_for(*_DICT_VIEWS)
def reduce_dict_view(view: Any, _destination: Destination) -> Reduced:
    return getattr(dict, _DICT_VIEWS[type(view)]), (gc.get_referents(view)[0],)


@reducer_for(types.MappingProxyType)
def reduce_mapping_proxy(proxy: Any, _destination: Destination) -> Reduced:
    return _rebuild_mapping_proxy, (gc.get_referents(proxy)[0],)


@reducer_for(weakref.ref, weakref.WeakMethod)
def reduce_weakref(reference: Any, _destination: Destination) -> Reduced:
    if (target := reference()) is None:
        return _dead_weakref, ()
    return type(reference), (CallOnLoad(unpickler.keep_alive, target),)


@reducer_for(*weakref.ProxyTypes)
def reduce_weak_proxy(proxy: Any, _destination: Destination) -> Reduced:
    return weakref.proxy, (CallOnLoad(unpickler.keep_alive, proxy.__repr__.__self__),)


@reducer_for(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
def reduce_weak_container(container: Any, _destination: Destination) -> Reduced:
    contents = list(container) if type(container) is weakref.WeakSet else list(container.items())
    fill = CallOnLoad(type(container).update, container, CallOnLoad(unpickler.keep_alive, contents))
    return with_steps_after(type(container), (), fill)


@reducer_for(object, messages=True)
def reduce_sentinel(sentinel: object, destination: Destination) -> Reduced:
    """Send an `object()` that is a global of a user's module as the child's own one of that name.

    If the child runs that module's file, the functions and values there hold the child's own.
    """
    if reduce_sentinel not in destination.scratch:
        destination.scratch[reduce_sentinel] = {
            id(value): (module, name)
            for module in origins.user_modules()
            if "__file__" in (namespace := origins.namespace_of(sys.modules.get(module)))
            for name, value in namespace.copy().items()
            if type(value) is object
        }
    location = destination.scratch[reduce_sentinel].get(id(sentinel))
    is_inherited = destination.is_starting or destination.is_sending_globals
    return (_rebuild_sentinel, location) if location and is_inherited else NotImplemented


def _rebuild_sentinel(module: str, name: str) -> object:
    own = origins.namespace_of(sys.modules.get(module)).get(name)
    return own if type(own) is object else object()


def _rebuild_mapping_proxy(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


def _dead_weakref() -> Any:
    return weakref.ref(set())


@reducer_for(struct.Struct)
def reduce_struct(layout: struct.Struct, _destination: Destination) -> Reduced:
    return struct.Struct, (layout.format,)


@reducer_for(_DIALECT)
def reduce_dialect(dialect: Any, _destination: Destination) -> Reduced:
    return _rebuild_dialect, ({name: getattr(dialect, name) for name in _DIALECT_OPTIONS},)


@reducer_for(itertools.count)
def reduce_counter(counter: Any, _destination: Destination) -> Reduced:
    """Read an itertools.count from its repr, which from Python 3.14 is the only way."""
    return itertools.count, tuple(ast.literal_eval(f"[{repr(counter)[6:-1]}]"))


def _rebuild_dialect(options: dict[str, Any]) -> Any:
    return csv.reader([], **options).dialect


@reducer_for(contextvars.ContextVar)
def reduce_context_variable(variable: Any, _destination: Destination) -> Reduced:
    """Send a context variable with its default, and the value that it has in this context."""
    options = {}
    with contextlib.suppress(LookupError):
        options["default"] = contextvars.Context().run(variable.get)
    is_set = variable in contextvars.copy_context()
    steps = [CallOnLoad(contextvars.ContextVar.set, variable, variable.get())] if is_set else []
    return with_steps_after(_rebuild_context_variable, (variable.name, options), steps)


def _rebuild_context_variable(name: str, options: dict[str, Any]) -> Any:
    return contextvars.ContextVar(name, **options)


@reducer_for("ctypes:CDLL", subclasses=True)
def refuse_c_library(_library: Any, _destination: Destination) -> Reduced:
    raise SendProblem("it is a loaded C library, whose state cannot be copied")
