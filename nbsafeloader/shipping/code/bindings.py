"""When a global that arrives replaces the one that is here.

A long-lived child gets the same global with many tasks. It must take a rebinding by its parent,
and must not lose what its own code has assigned. So each binding carries a stamp, which changes
only when the sender rebinds the name.
"""

from __future__ import annotations

import importlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from nbsafeloader.objects import guarded_code
from nbsafeloader.shipping import received
from nbsafeloader.shipping.code import overlay
from nbsafeloader.shipping.received import Global, Stamp
from nbsafeloader.shipping.standins import StandIn


class Stamps:
    """The sender's side. A value that allows no weak reference is held, to tell it from the next.

    Any thread may stamp. Dropping takes no lock, and at worst costs a stamp that was not needed.
    """

    def __init__(self) -> None:
        self._lock, self._count = threading.RLock(), itertools.count()
        self._given: dict[Global, tuple[dict[str, Any], Callable[[], Any], Stamp]] = {}

    def of(self, namespace: dict[str, Any], name: str) -> Stamp:
        key, value = (id(namespace), name), namespace[name]
        with self._lock:
            given = self._given.get(key)
            if given is None or given[1]() is not value:
                stamp = os.getpid(), next(self._count)
                given = self._given[key] = namespace, _hold(value), stamp
        return given[2]

    def drop_rebound(self) -> None:
        for key, (namespace, held, _) in list(self._given.items()):
            if namespace.get(key[1], self) is not held():
                self._given.pop(key, None)

    def drop_all(self) -> None:
        self._given.clear()


def bind(namespace: dict[str, Any], name: str, sent: Stamp | None, value: Any, whole: bool) -> None:
    job, key = received.current(), (id(namespace), name)
    if name in namespace and type(namespace[name]) is not StandIn:
        if key not in job.made_by_import:
            if not _is_newer(sent, job.stamps.get(key)):
                return
        elif namespace[name] is not job.made_by_import[key]:
            return
        elif whole and not overlay.has_a_stand_in(value):  # which another global may have brought
            job.replaced[key] = job.made_by_import.pop(key)
        else:
            if key not in job.stamps or _is_newer(sent, job.stamps[key]):
                _keep_what_the_file_made(namespace, name, value)
            job.stamps[key] = sent
            return
    namespace[name] = value
    job.stamps[key] = sent


def _keep_what_the_file_made(namespace: dict[str, Any], name: str, incomplete: Any) -> None:
    job = received.current()
    key = id(namespace), name
    namespace[name] = job.made_by_import[key] = overlay.laid_over(namespace[name], incomplete)
    own = [f for f in namespace.values() if type(f) is FunctionType and f.__globals__ is namespace]
    for flag in guarded_code.going_with({name}, own):
        job.made_by_import.pop(key := (id(namespace), flag), None)
        if key in job.replaced:
            namespace[flag] = job.replaced.pop(key)


def mark_from_file(namespace: dict[str, Any]) -> None:
    """An import made these values. The parent's replace them, if they arrive whole."""
    made = {(id(namespace), name): value for name, value in namespace.items()}
    received.current().made_by_import.update(made)


def drop_others(namespace: dict[str, Any], names: list[str]) -> None:
    """What the file has made here, and the parent has deleted."""
    made = received.current().made_by_import
    for name in namespace.keys() - names:
        if made.get((id(namespace), name), made) is namespace[name]:
            del namespace[name]


def bind_import(namespace: dict[str, Any], name: str, sender: int) -> None:
    """`import name`, with a stamp that is older than any of the sender's."""
    bind(namespace, name, (sender, -1), importlib.import_module(name), True)


def _is_newer(sent: Stamp | None, before: Stamp | None) -> bool:
    return sent is not None and before is not None and sent[0] == before[0] and sent > before


def _hold(value: Any) -> Callable[[], Any]:
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    # A dead reference gives None, which the name may have been rebound to.
    return lambda: reference if (alive := reference()) is None else alive
