"""Route what goes through queues, pipes and pools to our pickler, unless children are forked."""

from __future__ import annotations

import functools
import sys
from typing import Any

from nbsafeloader.base.backends import BACKENDS, default_start_method
from nbsafeloader.base.import_hooks import when_imported
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import session
from nbsafeloader.processes.parent import child
from nbsafeloader.processes.protocol import WORKER
from nbsafeloader.shipping.messages import MessagePickler

_patches = Patches()
_wanted_by: set[str] = set()


def require(user: str) -> None:
    if not _wanted_by:
        for backend in BACKENDS:
            around = functools.partial(_dumps, backend)
            target = f"{backend}.reduction:ForkingPickler.dumps"
            when_imported(backend, functools.partial(_patches.wrap, target, around), _patches)
    _wanted_by.add(user)


def release(user: str) -> None:
    _wanted_by.discard(user)
    if not _wanted_by:
        _patches.undo()


def _dumps(backend: str, original: Any, cls: type, value: Any, *args: Any, **kwargs: Any) -> Any:
    spawned = [each for each in list(child.running) if each.method != "fork"]
    customised = args or kwargs or cls.__module__ != f"{backend}.reduction"
    if customised or not (spawned or session.spawned or _may_spawn(backend)):
        return original(cls, value, *args, **kwargs)
    homeward = session.spawned and all(each.role == WORKER for each in spawned)
    # multiprocess's own pickler takes locks and files, so what worked there must still work.
    return MessagePickler(homeward, with_resources=backend == "multiprocess").dumps(value)


def _may_spawn(backend: str) -> bool:
    """A queue may be filled before its readers start."""
    if session.forked or default_start_method(backend) == "fork":
        return False
    return not sys.modules[f"{backend}.process"]._children
