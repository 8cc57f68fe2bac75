"""Tokens by which a class or function is the same one in every process.

The owner of all that one job has been sent.
"""

from __future__ import annotations

import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from nbsafeloader.base.errors import NotShippableError, SendProblem, print_notice_once
from nbsafeloader.base.module_table import ModuleTable
from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Rollback, do_nothing
from nbsafeloader.base.this_process import after_fork
from nbsafeloader.pickling.problem_paths import LocatedProblem


class DefinitionTokens:
    """The classes and functions that have come or gone by value. It keeps none of them alive.

    Queues pickle and load on threads of their own, so tokens are given out under `lock`, and
    whoever loads definitions into a running job holds it until they are complete.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # By id, since a metaclass may redefine equality.
        self._by_id: dict[int, tuple[str, weakref.ref[Any]]] = {}
        self._inherited: set[str] = set()
        self.blank: set[int] = set()  # ids of those just created. Only these get filled in.
        self.adopted: set[int] = set()  # ids of imported twins, whose settings are laid over them

    @property
    def is_empty(self) -> bool:
        return not self._by_id

    def token_of(self, definition: Any) -> str:
        with self.lock:
            if id(definition) not in self._by_id:
                self.add(f"{os.getpid()}-{uuid.uuid4().hex}", definition)
            return self._by_id[id(definition)][0]

    def is_made_here(self, definition: Any) -> bool:
        return self.token_of(definition).startswith(f"{os.getpid()}-")

    def add(self, token: str, definition: Any) -> None:
        by_id, key = self._by_id, id(definition)
        with self.lock:
            self._by_token[token] = definition
            if key not in by_id:
                by_id[key] = token, weakref.ref(definition, lambda _: by_id.pop(key, None))

    def get(self, token: str | None) -> Any:
        with self.lock:
            return self._by_token.get(token) if token else None

    def mark_all_inherited(self) -> None:
        """The parent has all that has arrived so far, so a token alone will do on the way home."""
        with self.lock:
            own = f"{os.getpid()}-"
            self._inherited.update(each for each in self._by_token if not each.startswith(own))

    def inherited_token(self, definition: Any) -> str | None:
        token, _ = self._by_id.get(id(definition), (None, None))
        return token if token in self._inherited else None


BindingVersion = tuple[int, int]  # the sender's pid, and a count
GlobalKey = tuple[int, str]  # the id of a namespace, and a name in it


class _Loading(threading.local):
    active = False  # a stand-in that is used now only spreads to the object that needed it
    from_files = False  # the user's modules that are imported now run their files


@dataclass(eq=False)
class JobState:
    """One job's code, values and changes to libraries, from `begin()` to `end()`.

    A notebook or script is a job that nobody sent, and a forked child carries on with its
    parent's. The main thread loads the job's payloads. After that, any thread may load a message,
    and changes what is here only under `definitions.lock`.
    """

    parent_pid: int | None = None
    outer: JobState | None = None
    pid: int = field(default_factory=os.getpid)
    rollback: Rollback = field(default_factory=Rollback)  # to this interpreter and its libraries
    rollback_before_exit: Rollback = field(
        default_factory=Rollback
    )  # those that exit handlers must not see

    # Code
    definitions: DefinitionTokens = field(default_factory=DefinitionTokens)
    reducers: weakref.WeakKeyDictionary[type, Any] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    cached_handlers: dict[Any, Any] = field(default_factory=dict)  # see messages.dumps
    binding_versions: dict[GlobalKey, BindingVersion | None] = field(default_factory=dict)
    made_by_import: dict[GlobalKey, Any] = field(default_factory=dict)
    # Those, and class attributes, that the parent's have replaced. A pointer may lead to one.
    replaced: dict[GlobalKey, Any] = field(default_factory=dict)
    # Libraries' lists and loggers' dicts, each with a copy of what it was given.
    filled_by_parent: list[tuple[Any, Any]] = field(default_factory=list)
    parents_modules: ModuleTable = field(default_factory=ModuleTable)
    definition_payloads: dict[bytes, Any] = field(default_factory=dict)
    start_hooks: list[Any] = field(default_factory=list)
    # Abstract classes of libraries, each with a class registered, and whether this job did that.
    virtual_subclasses: dict[tuple[type, type], bool] = field(default_factory=dict)
    # The user's classes that a library finds by `__subclasses__()`.
    listed_subclasses: weakref.WeakSet[type] = field(default_factory=weakref.WeakSet)
    deferred_plugins: list[str] = field(default_factory=list)  # see code/plugins.py
    pending_patches: Any = None  # see state/incoming.py
    notify: Callable[[str], object] = print_notice_once
    report_imports: Callable[..., object] = do_nothing
    report_patches_used: Callable[[str], object] = do_nothing  # these two: see state/on_demand.py
    fetch_patches: Callable[[str], object] = do_nothing
    report_set_up: Callable[..., object] = do_nothing  # if that has failed, it may never return
    can_restart: bool = False  # so it can start once more, until its set-up is over
    first_task: bytes | None = None  # that a worker has taken from its queue, pickled

    # Values
    roots: dict[str, Any] = field(default_factory=dict)  # by the names that messages use
    shared: Any = None  # what was packed once for several children
    kept_alive: list[Any] = field(default_factory=list)  # whose owner stayed behind
    writers: list[Any] = field(default_factory=list)
    # A notice for the next start, while the per_worker value that it is about lives.
    lost_set_up_notices: weakref.WeakValueDictionary[str, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )

    # Stand-ins
    load_failures: list[Any] = field(default_factory=list)  # made as the payloads loaded
    half_built: list[tuple[Any, SendProblem]] = field(default_factory=list)
    loading: _Loading = field(default_factory=_Loading)
    fixes: dict[int, str] = field(default_factory=dict)  # by an obstacle's origin
    report_placeholder_use: Callable[[LocatedProblem], object] | None = (
        None  # tells the parent of a use, once the job runs
    )
    watches_gradients: bool = False  # these two are for resources/autograd.py
    differentiable: set[int] = field(default_factory=set)
    watches_errors: bool = False  # see rejections.py

    @property
    def is_spawned(self) -> bool:
        """Whether this very process was sent the job."""
        return self.parent_pid is not None and self.pid == os.getpid()

    def install_blank_main(self, labels: dict[str, Any]) -> None:
        blank = ModuleType("__main__")
        vars(blank).update(labels)
        for name in origins.MAIN_NAMES:
            self.rollback.set_item(sys.modules, name, blank)
        if dill := sys.modules.get("dill._dill"):  # it holds the __main__ that its import found
            self.rollback.set_item(vars(dill), "_main_module", blank)


_current = JobState()


def current() -> JobState:
    return _current


def begin(parent_pid: int) -> JobState:
    global _current
    outer, _current = _current, JobState(parent_pid, _current)
    _current.reducers.update(outer.reducers)  # a library registered them as it was imported
    return _current


def end() -> None:
    global _current
    ended, _current = _current, _current.outer or JobState()
    ended.rollback.close()


def shared_value() -> Any:
    return _current.shared


def definition_for_token(token: str, name: str) -> Any:
    if (definition := _current.definitions.get(token)) is None:
        raise NotShippableError(
            f"Another process sent an object of {name}, which no longer exists here. Run the "
            "cell that defines it again."
        )
    return definition


def _free_lock() -> None:
    _current.definitions.lock = threading.RLock()  # its holder may have stayed behind


after_fork(_free_lock)
