"""The owner of all that one job has been sent."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from nbsafeloader.base.errors import NotShippableError, Obstacle, say_once
from nbsafeloader.base.patches import Rollback, ignore
from nbsafeloader.base.this_process import after_fork
from nbsafeloader.objects import origins
from nbsafeloader.objects.module_table import ModuleTable
from nbsafeloader.shipping.findings import Finding
from nbsafeloader.shipping.identity import KnownDefinitions

Stamp = tuple[int, int]  # the sender's pid, and a count
Global = tuple[int, str]  # the id of a namespace, and a name in it


class _Loading(threading.local):
    active = False  # a stand-in that is used now only spreads to the object that needed it
    from_files = False  # the user's modules that are imported now run their files


@dataclass(eq=False)
class Received:
    """One job's code, values and changes to libraries, from `begin()` to `end()`.

    A notebook or script is a job that nobody sent, and a forked child carries on with its
    parent's. The main thread loads the job's parcels. After that, any thread may load a message,
    and changes what is here only under `definitions.lock`.
    """

    parent_pid: int | None = None
    outer: Received | None = None
    pid: int = field(default_factory=os.getpid)
    changes: Rollback = field(default_factory=Rollback)  # to this interpreter and its libraries
    until_exit: Rollback = field(default_factory=Rollback)  # those that exit handlers must not see

    # Code
    definitions: KnownDefinitions = field(default_factory=KnownDefinitions)
    reducers: weakref.WeakKeyDictionary[type, Any] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    choices: dict[Any, Any] = field(default_factory=dict)  # see messages.dumps
    stamps: dict[Global, Stamp | None] = field(default_factory=dict)
    made_by_import: dict[Global, Any] = field(default_factory=dict)
    # Those, and class attributes, that the parent's have replaced. A pointer may lead to one.
    replaced: dict[Global, Any] = field(default_factory=dict)
    # Libraries' lists and loggers' dicts, each with a copy of what it was given.
    filled_by_parent: list[tuple[Any, Any]] = field(default_factory=list)
    parents_modules: ModuleTable = field(default_factory=ModuleTable)
    supplies: dict[bytes, Any] = field(default_factory=dict)
    start_hooks: list[Any] = field(default_factory=list)
    # Abstract classes of libraries, each with a class registered, and whether this job did that.
    virtual_subclasses: dict[tuple[type, type], bool] = field(default_factory=dict)
    # The user's classes that a library finds by `__subclasses__()`.
    listed_subclasses: weakref.WeakSet[type] = field(default_factory=weakref.WeakSet)
    deferred_plugins: list[str] = field(default_factory=list)  # see code/plugins.py
    inheritance: Any = None  # see state/incoming.py
    notify: Callable[[str], object] = say_once
    report_imports: Callable[..., object] = ignore
    report_use: Callable[[str], object] = ignore  # these two: see state/on_demand.py
    fetch_changes: Callable[[str], object] = ignore
    report_set_up: Callable[..., object] = ignore  # if that has failed, it may never return
    has_a_spare: bool = False  # so it can start once more, until its set-up is over
    first_task: bytes | None = None  # that a worker has taken from its queue, pickled

    # Values
    roots: dict[str, Any] = field(default_factory=dict)  # by the names that messages use
    shared: Any = None  # what was packed once for several children
    kept: list[Any] = field(default_factory=list)  # whose owner stayed behind
    writers: list[Any] = field(default_factory=list)
    # A notice for the next start, while the per_worker value that it is about lives.
    lost_set_up: weakref.WeakValueDictionary[str, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )

    # Stand-ins
    failed: list[Any] = field(default_factory=list)  # made as the parcels loaded
    half_built: list[tuple[Any, Obstacle]] = field(default_factory=list)
    loading: _Loading = field(default_factory=_Loading)
    fixes: dict[int, str] = field(default_factory=dict)  # by an obstacle's origin
    alarm: Callable[[Finding], object] | None = None  # tells the parent of a use, once the job runs
    watches_gradients: bool = False  # these two are for resources/autograd.py
    differentiable: set[int] = field(default_factory=set)
    watches_errors: bool = False  # see rejections.py

    @property
    def is_spawned(self) -> bool:
        """Whether this very process was sent the job."""
        return self.parent_pid is not None and self.pid == os.getpid()

    def give_blank_main(self, labels: dict[str, Any]) -> None:
        blank = ModuleType("__main__")
        vars(blank).update(labels)
        for name in origins.MAIN_NAMES:
            self.changes.set_item(sys.modules, name, blank)
        if dill := sys.modules.get("dill._dill"):  # it holds the __main__ that its import found
            self.changes.set_item(vars(dill), "_main_module", blank)


_current = Received()


def current() -> Received:
    return _current


def begin(parent_pid: int) -> Received:
    global _current
    outer, _current = _current, Received(parent_pid, _current)
    _current.reducers.update(outer.reducers)  # a library registered them as it was imported
    return _current


def end() -> None:
    global _current
    ended, _current = _current, _current.outer or Received()
    ended.changes.close()


def shared_value() -> Any:
    return _current.shared


def recall(token: str, name: str) -> Any:
    if (definition := _current.definitions.get(token)) is None:
        raise NotShippableError(
            f"Another process sent an object of {name}, which no longer exists here. Run the "
            "cell that defines it again."
        )
    return definition


def _free_lock() -> None:
    _current.definitions.lock = threading.RLock()  # its holder may have stayed behind


after_fork(_free_lock)
