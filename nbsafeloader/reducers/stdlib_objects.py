"""Views, weak references and sentinels, which must still follow what they refer to.

Small values of the standard library that are written in C, and have no pickle of their own.

A context variable, with the value that it has where the process is started.

A C library that ctypes has loaded.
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

_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}


@reducer_for(*_VIEWS)
def reduce_dict_view(view: Any, _destination: Destination) -> Reduced:
    return getattr(dict, _VIEWS[type(view)]), (gc.get_referents(view)[0],)


@reducer_for(types.MappingProxyType)
def reduce_read_only(proxy: Any, _destination: Destination) -> Reduced:
    return _read_only, (gc.get_referents(proxy)[0],)


@reducer_for(weakref.ref, weakref.WeakMethod)
def reduce_reference(reference: Any, _destination: Destination) -> Reduced:
    target = reference()
    return (
        (_dead, ())
        if target is None
        else (type(reference), (CallOnLoad(unpickler.keep_alive, target),))
    )


@reducer_for(*weakref.ProxyTypes)
def reduce_proxy(proxy: Any, _destination: Destination) -> Reduced:
    return weakref.proxy, (CallOnLoad(unpickler.keep_alive, proxy.__repr__.__self__),)


@reducer_for(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
def reduce_weak_container(container: Any, _destination: Destination) -> Reduced:
    contents = list(container) if type(container) is weakref.WeakSet else list(container.items())
    return with_steps_after(
        type(container),
        (),
        CallOnLoad(type(container).update, container, CallOnLoad(unpickler.keep_alive, contents)),
    )


@reducer_for(object, messages=True)
def reduce_sentinel(sentinel: object, destination: Destination) -> Reduced:
    """If a child runs the file of the module that holds it, the file's values hold another."""
    if reduce_sentinel not in destination.scratch:
        destination.scratch[reduce_sentinel] = {
            id(value): (module, name)
            for module in origins.user_modules()
            if "__file__" in (namespace := origins.namespace_of(sys.modules.get(module)))
            for name, value in namespace.copy().items()
            if type(value) is object
        }
    home = destination.scratch[reduce_sentinel].get(id(sentinel))
    is_inherited = destination.is_starting or destination.is_sending_globals
    return (_sentinel, home) if home and is_inherited else NotImplemented


def _sentinel(module: str, name: str) -> object:
    own = origins.namespace_of(sys.modules.get(module)).get(name)
    return own if type(own) is object else object()


def _read_only(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


def _dead() -> Any:
    return weakref.ref(set())


_DIALECT = type(csv.get_dialect("excel"))
_OF_A_DIALECT = """
    delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace strict
""".split()


@reducer_for(struct.Struct)
def reduce_struct(layout: struct.Struct, _destination: Destination) -> Reduced:
    return struct.Struct, (layout.format,)


@reducer_for(_DIALECT)
def reduce_dialect(dialect: Any, _destination: Destination) -> Reduced:
    return _dialect, ({name: getattr(dialect, name) for name in _OF_A_DIALECT},)


@reducer_for(itertools.count)
def reduce_counter(counter: Any, _destination: Destination) -> Reduced:
    """From Python 3.14, only its repr shows where it stands."""
    return itertools.count, tuple(ast.literal_eval(f"[{repr(counter)[6:-1]}]"))


def _dialect(options: dict[str, Any]) -> Any:
    return csv.reader([], **options).dialect


@reducer_for(contextvars.ContextVar)
def reduce_variable(variable: contextvars.ContextVar[Any], _destination: Destination) -> Reduced:
    options = {}
    with contextlib.suppress(LookupError):
        options["default"] = contextvars.Context().run(variable.get)
    is_set = variable in contextvars.copy_context()
    steps = [CallOnLoad(contextvars.ContextVar.set, variable, variable.get())] if is_set else []
    return with_steps_after(_create, (variable.name, options), steps)


def _create(name: str, options: dict[str, Any]) -> Any:
    return contextvars.ContextVar(name, **options)


@reducer_for("ctypes:CDLL", subclasses=True)
def refuse_library(_library: Any, _destination: Destination) -> Reduced:
    raise SendProblem("it is a loaded C library, whose state cannot be copied")
