"""Locks. A thread lock arrives new and free; a process lock stays shared, or is refused."""

from __future__ import annotations

import threading
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.base.system import system
from nbsafeloader.objects.attributes import pickles_itself
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces(type(threading.Lock()))
def reduce_lock(_lock: Any, _destination: Destination) -> Reduced:
    return _new, ("Lock",)


@reduces(type(threading.RLock()))
def reduce_reentrant_lock(_lock: Any, _destination: Destination) -> Reduced:
    return _new, ("RLock",)


@reduces(threading.Condition)
def reduce_condition(condition: Any, _destination: Destination) -> Reduced:
    return threading.Condition, (condition._lock,)  # without the parent's waiting threads


@reduces(threading.local, subclasses=True)
def reduce_thread_local(local: Any, _destination: Destination) -> Reduced:
    if pickles_itself(type(local)) and type(local) is not threading.local:
        return NotImplemented
    # Fork keeps the values of the thread that starts the child.
    return threading.local.__new__, (type(local),), dict(vars(local)), None, None, _fill


@reduces("multiprocessing.synchronize:SemLock", "multiprocess.synchronize:SemLock", subclasses=True)
def reduce_process_lock(lock: Any, _destination: Destination) -> Reduced:
    if system.opens_locks_by_name and lock._semlock.name is None:
        raise Obstacle(
            "it was created for the fork start method, and spawned processes cannot use it",
            "Create it from the context that starts the workers, as in "
            "multiprocessing.get_context('spawn').Lock(), or after set_start_method('spawn').",
        )
    return NotImplemented


def _fill(local: Any, values: dict[str, Any]) -> None:
    vars(local).update(values)


def _new(name: str) -> Any:
    return getattr(threading, name)()
