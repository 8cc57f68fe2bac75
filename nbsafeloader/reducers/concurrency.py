"""Reducers for locks, pipes and sockets, and refusals for threads, pools and running processes.

A thread lock is new and unlocked in the child. A process lock, a pipe or a socket remains shared,
but only a child that is starting can be given one.
"""

from __future__ import annotations

import threading
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.memory import handles
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import find_multiprocessing_reducer, reducer_for


@reducer_for(type(threading.Lock()))
def reduce_lock(_lock: Any, _destination: Destination) -> Reduced:
    return _new_lock, ("Lock",)


@reducer_for(type(threading.RLock()))
def reduce_reentrant_lock(_lock: Any, _destination: Destination) -> Reduced:
    return _new_lock, ("RLock",)


@reducer_for(threading.Condition)
def reduce_condition(condition: Any, _destination: Destination) -> Reduced:
    return threading.Condition, (condition._lock,)  # without the parent's waiting threads


@reducer_for(threading.local, subclasses=True)
def reduce_thread_local(local: Any, _destination: Destination) -> Reduced:
    if defines_pickling(type(local)) and type(local) is not threading.local:
        return NotImplemented
    # Fork keeps the values of the thread that starts the child.
    return threading.local.__new__, (type(local),), dict(vars(local)), None, None, _set_local_values


@reducer_for(*(f"{backend}.synchronize:SemLock" for backend in BACKENDS), subclasses=True)
def reduce_process_lock(lock: Any, _destination: Destination) -> Reduced:
    if system.opens_locks_by_name and lock._semlock.name is None:
        raise SendProblem(
            "it was created for the fork start method, and spawned processes cannot use it",
            "Create it from the context that starts the workers, as in "
            "multiprocessing.get_context('spawn').Lock(), or after set_start_method('spawn').",
        )
    return NotImplemented


def _set_local_values(local: Any, values: dict[str, Any]) -> None:
    vars(local).update(values)


def _new_lock(name: str) -> Any:
    return getattr(threading, name)()


@reducer_for("socket:socket", *(f"{backend}.connection:Connection" for backend in BACKENDS))
def reduce_connection(connection: Any, destination: Destination) -> Reduced:
    outgoing = _require_handles(destination)
    if connection.fileno() < 0:
        raise SendProblem("it is closed")
    if system.shares_a_socket_once and (share := find_multiprocessing_reducer(type(connection))):
        return outgoing.for_each_child(share, connection)
    return NotImplemented


@reducer_for(*(f"{backend}.connection:PipeConnection" for backend in BACKENDS))
def reduce_windows_pipe(pipe: Any, destination: Destination) -> Reduced:
    # multiprocessing's reducer keeps a duplicate here until the child takes it. If the child died
    # first, the other end would never see the pipe close.
    handle = _require_handles(destination).duplicate_for_child(pipe.fileno())
    return type(pipe), (handle, pipe.readable, pipe.writable)


@reducer_for(*(f"{backend}.heap:Arena" for backend in BACKENDS))
def reduce_arena(_arena: Any, destination: Destination) -> Reduced:
    """Leave the memory of a Value or an Array to multiprocessing, if it can be passed now."""
    _require_handles(destination)
    return NotImplemented


def _require_handles(destination: Destination) -> handles.OutgoingHandles:
    if destination.handles is None:
        raise SendProblem(
            "it can be passed only while a local process starts",
            "Pass it in Process(args=...) or Pool(initargs=...), or create it in the process "
            "that uses it.",
        )
    return destination.handles


@reducer_for(
    threading.Thread,
    "asyncio:AbstractEventLoop",
    "concurrent.futures:Executor",
    "subprocess:Popen",
    *(f"{backend}.pool:Pool" for backend in BACKENDS),
    subclasses=True,
)
def refuse_running(_value: Any, _destination: Destination) -> Reduced:
    """Refuse what is running in this process, and would be a dead copy in any other."""
    raise SendProblem("it is tied to the process that created it")


@reducer_for(*(f"{backend}.process:BaseProcess" for backend in BACKENDS), subclasses=True)
def refuse_started(process: Any, destination: Destination) -> Reduced:
    return NotImplemented if process._popen is None else refuse_running(process, destination)


@reducer_for("IPython.core.interactiveshell:InteractiveShell", "ipywidgets:Widget", subclasses=True)
def refuse_front_end(_value: Any, _destination: Destination) -> Reduced:
    raise SendProblem(
        "it belongs to the kernel",
        "Copy what workers need into a plain attribute, such as a widget's value.",
    )
