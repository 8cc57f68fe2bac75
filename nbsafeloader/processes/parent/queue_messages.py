"""Pickle what goes through a queue, a pipe or a pool, unless its readers are forked."""

from __future__ import annotations

import sys
from typing import Any

from nbsafeloader.base.this_process import default_start_method, this_process
from nbsafeloader.payload import messages
from nbsafeloader.payload.messages import ToParent, ToRunningProcess
from nbsafeloader.pickling import job_state
from nbsafeloader.processes.parent.child_handle import Child
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Role


def dumps(backend: str, original: Any, cls: type, value: Any, *args: Any, **kwargs: Any) -> Any:
    owner, is_spawned = supervisor(), job_state.current().is_spawned
    spawned = [each for each in list(owner.running) if each.method != "fork"]
    customised = args or kwargs or cls.__module__ != f"{backend}.reduction"
    if customised or not (spawned or is_spawned or _may_spawn(backend)):
        return original(cls, value, *args, **kwargs)
    homeward = is_spawned and all(each.role is Role.WORKER for each in spawned)
    destination = (ToParent if homeward else ToRunningProcess)(owner.definition_payloads)
    # multiprocess's own pickler takes locks and files, so what worked there must still work.
    destination.accepts_handles = backend == "multiprocess"
    return messages.dumps(value, destination)


def _may_spawn(backend: str) -> bool:
    """A queue may be filled before its readers start, or between one reader and the next."""
    if this_process.forked or default_start_method(backend) == "fork":
        return False
    popens = [each._popen for each in list(sys.modules[f"{backend}.process"]._children)]
    return all(isinstance(each, Child) and each.method != "fork" for each in popens)
