"""Views, weak references and sentinels, which must still follow what they refer to."""

from __future__ import annotations

import gc
import sys
import types
import weakref
from typing import Any

from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, Reduced, then
from nbsafeloader.shipping import unpickler
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces

_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}


@reduces(*_VIEWS)
def reduce_view(view: Any, _destination: Destination) -> Reduced:
    return getattr(dict, _VIEWS[type(view)]), (gc.get_referents(view)[0],)


@reduces(types.MappingProxyType)
def reduce_read_only(proxy: Any, _destination: Destination) -> Reduced:
    return _read_only, (gc.get_referents(proxy)[0],)


@reduces(weakref.ref, weakref.WeakMethod)
def reduce_reference(reference: Any, _destination: Destination) -> Reduced:
    target = reference()
    return (_dead, ()) if target is None else (type(reference), (Call(unpickler.keep, target),))


@reduces(*weakref.ProxyTypes)
def reduce_proxy(proxy: Any, _destination: Destination) -> Reduced:
    return weakref.proxy, (Call(unpickler.keep, proxy.__repr__.__self__),)


@reduces(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
def reduce_weak_container(container: Any, _destination: Destination) -> Reduced:
    contents = list(container) if type(container) is weakref.WeakSet else list(container.items())
    return then(
        type(container), (), Call(type(container).update, container, Call(unpickler.keep, contents))
    )


@reduces(object, messages=True)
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
