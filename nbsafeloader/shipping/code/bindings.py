"""When a global that arrives replaces the one that is here.

A long-lived child gets the same global with many tasks. It must take a rebinding by its parent,
and must not lose what its own code has assigned. So each binding carries a stamp, which changes
only when the sender rebinds the name.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from nbsafeloader.shipping.standins import StandIn

Stamp = tuple[int, int]  # the sender's pid, and a count
_Key = tuple[int, str]
_counter = itertools.count()
_sent: dict[_Key, tuple[Callable[[], Any], Stamp]] = {}
_received: dict[_Key, Stamp | None] = {}
_from_file: dict[_Key, Any] = {}


def stamp(namespace: dict[str, Any], name: str) -> Stamp:
    key, value = (id(namespace), name), namespace[name]
    if key not in _sent or _sent[key][0]() is not value:
        _sent[key] = _hold(value), (os.getpid(), next(_counter))
    return _sent[key][1]


def bind(namespace: dict[str, Any], name: str, sent: Stamp | None, value: Any, whole: bool) -> None:
    key = id(namespace), name
    if name in namespace and type(namespace[name]) is not StandIn:
        if key in _from_file:
            if not whole or namespace[name] is not _from_file.pop(key):
                return
        elif not _is_newer(sent, _received.get(key)):
            return
    namespace[name] = value
    _received[key] = sent


def mark_from_file(namespace: dict[str, Any]) -> None:
    """An import made these values. The parent's replace them, if they arrive whole."""
    _from_file.update({(id(namespace), name): value for name, value in namespace.items()})


def release_sent() -> None:
    """With no child left to compare stamps, old values need not be held."""
    _sent.clear()


def forget() -> None:
    for store in (_sent, _received, _from_file):
        store.clear()


def _is_newer(sent: Stamp | None, before: Stamp | None) -> bool:
    return sent is not None and before is not None and sent[0] == before[0] and sent > before


def _hold(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
