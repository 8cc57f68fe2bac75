"""Hold the code, values and library patches that a process has received for its current job.

A job is one run of a Process's target in a child. An interpreter that is reused gets a new
`JobState` for each job, so nothing leaks from one to the next. The notebook has one too.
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

BindingVersion = tuple[int, int]  # the sender's pid, and a count. See global_bindings.py.
GlobalKey = tuple[int, str]  # the id of a namespace or class, and a name in it


class DefinitionTokens:
    """The tokens of the classes and functions that have been sent or received by value.

    A token is a unique text that goes with a definition. A process that knows the token uses its
    own definition, so an instance that comes back to the notebook has the notebook's class. No
    definition is kept alive.

    Queues pickle and load on threads of their own, so tokens are given out under `lock`, and
    whoever loads definitions into a running job holds `lock` until they are complete.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # By id, since a metaclass may redefine equality.
        self._by_id: dict[int, tuple[str, weakref.ref[Any]]] = {}
        self._inherited: set[str] = set()
        # The ids of definitions that are being loaded. A blank one was just created, and gets all
        # its attributes. An adopted one is a class that this process had imported from the same
        # file, and gets only the user's settings. Any other is complete, and is left alone.
        self.blank: set[int] = set()
        self.adopted: set[int] = set()

    @property
    def is_empty(self) -> bool:
        """Whether every definition that had a token has been garbage collected."""
        return not self._by_id

    def token_of(self, definition: Any) -> str:
        """Return the definition's token, and give it one if it has none."""
        with self.lock:
            if id(definition) not in self._by_id:
                self.add(f"{os.getpid()}-{uuid.uuid4().hex}", definition)
            return self._by_id[id(definition)][0]

    def is_made_here(self, definition: Any) -> bool:
        """Whether this process made the definition, as opposed to receiving it."""
        return self.token_of(definition).startswith(f"{os.getpid()}-")

    def add(self, token: str, definition: Any) -> None:
        by_id, key = self._by_id, id(definition)
        with self.lock:
            self._by_token[token] = definition
            if key not in by_id:
                by_id[key] = token, weakref.ref(definition, lambda _: by_id.pop(key, None))

    def get(self, token: str | None) -> Any:
        """Return the definition that has this token, or None."""
        with self.lock:
            return self._by_token.get(token) if token else None

    def mark_all_inherited(self) -> None:
        """Record that the parent has every definition received so far, and needs only a token."""
        with self.lock:
            own = f"{os.getpid()}-"
            self._inherited.update(each for each in self._by_token if not each.startswith(own))

    def inherited_token(self, definition: Any) -> str | None:
        """Return the definition's token if the parent is known to have it, or else None."""
        token, _ = self._by_id.get(id(definition), (None, None))
        return token if token in self._inherited else None


class _LoadingFlags(threading.local):
    # This thread is unpickling. An object that needs a placeholder now becomes a placeholder too,
    # and no use is reported.
    active = False
    from_files = False  # an import of a module of the user's now runs its file


@dataclass(eq=False)
class JobState:
    """One job's code, values and library patches, from `begin()` to `end()`.

    A notebook or script counts as a job that nobody sent, and a forked child carries on with its
    parent's. The main thread loads the job's payloads. After that, any thread may load a message,
    and changes this state only under `definitions.lock`.
    """

    parent_pid: int | None = None
    outer: JobState | None = None  # the state that `end()` returns to
    pid: int = field(default_factory=os.getpid)
    # Undoes the job's changes to the interpreter and its libraries, in `end()`.
    rollback: Rollback = field(default_factory=Rollback)
    # The same, but earlier, for changes that exit handlers must not see.
    rollback_before_exit: Rollback = field(default_factory=Rollback)

    # Code
    definitions: DefinitionTokens = field(default_factory=DefinitionTokens)
    # The contents of the definition payloads that messages have brought, by digest.
    definition_payloads: dict[bytes, Any] = field(default_factory=dict)
    parents_modules: ModuleTable = field(default_factory=ModuleTable)
    start_hooks: list[Any] = field(default_factory=list)  # from `on_child_start()`
    reducers: weakref.WeakKeyDictionary[type, Any] = field(  # from `register()`
        default_factory=weakref.WeakKeyDictionary
    )
    cached_handlers: dict[Any, Any] = field(default_factory=dict)  # the pickler's, for messages

    # Globals. See global_bindings.py.
    binding_versions: dict[GlobalKey, BindingVersion | None] = field(default_factory=dict)
    # The values that running the user's files has made in this process.
    made_by_import: dict[GlobalKey, Any] = field(default_factory=dict)
    # Such values, and class attributes, that the parent's have replaced. They are kept, since C
    # code may hold a pointer to one, and since an initialisation flag may have to be put back.
    replaced_by_parent: dict[GlobalKey, Any] = field(default_factory=dict)

    # Libraries
    pending_patches: Any = None  # the `PendingLibraryPatches`, once there are any
    # Libraries' lists and loggers' dicts that patches have filled, each with a copy of that state.
    filled_by_parent: list[tuple[Any, Any]] = field(default_factory=list)
    # Each `abstract.register(cls)` between libraries' classes, and whether this job made the call.
    virtual_subclasses: dict[tuple[type, type], bool] = field(default_factory=dict)
    # The user's classes that a library finds by `__subclasses__()`.
    listed_subclasses: weakref.WeakSet[type] = field(default_factory=weakref.WeakSet)
    deferred_plugins: list[str] = field(default_factory=list)  # see plugins.py

    # Values
    roots: dict[str, Any] = field(default_factory=dict)  # by the names that errors show
    shared: Any = None  # the value that was pickled once for several children
    kept_alive: list[Any] = field(default_factory=list)  # objects that have no owner here
    writers: list[Any] = field(default_factory=list)  # files to flush when the job ends
    # Notices for the next start, each kept while the `per_worker` value that it is about lives.
    lost_set_up_notices: weakref.WeakValueDictionary[str, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )
    # For reducers/tensors.py: whether backward passes are checked, and the ids of the received
    # tensors that require a gradient.
    watches_gradients: bool = False
    differentiable: set[int] = field(default_factory=set)

    # Placeholders
    loading: _LoadingFlags = field(default_factory=_LoadingFlags)
    load_failures: list[Any] = field(default_factory=list)  # placeholders made by unpickling
    # Objects whose `__setstate__` failed, and that could not be turned into placeholders.
    half_built: list[tuple[Any, SendProblem]] = field(default_factory=list)
    fixes: dict[int, str] = field(default_factory=dict)  # by `SendProblem.origin`
    watches_errors: bool = False  # see placeholders_in_c.py

    # Calls to the parent. The code that runs the job sets them.
    notify: Callable[[str], object] = print_notice_once  # shows a notice
    report_imports: Callable[..., object] = do_nothing
    report_patches_used: Callable[[str], object] = do_nothing  # those of one library module
    fetch_patches: Callable[[str], object] = do_nothing  # those that the parent has held back
    # None until the job's payloads have loaded.
    report_placeholder_use: Callable[[LocatedProblem], object] | None = None
    # If the job `can_restart`, reporting a failed set-up ends this process, and the parent runs
    # the job once more in a new one.
    report_set_up: Callable[..., object] = do_nothing
    can_restart: bool = False
    first_task: bytes | None = None  # a worker's, pickled: a restart cannot get it from the queue

    @property
    def is_spawned(self) -> bool:
        """Whether this very process was sent the job. False in the notebook, and in a fork."""
        return self.parent_pid is not None and self.pid == os.getpid()

    @property
    def is_loading(self) -> bool:
        """Whether this thread is unpickling, or the job has yet to finish loading its payloads."""
        return self.loading.active or (self.is_spawned and self.report_placeholder_use is None)

    def install_blank_main(self, labels: dict[str, Any]) -> None:
        """Give the job a `__main__` of its own, which holds only `labels`, such as `__file__`."""
        blank = ModuleType("__main__")
        vars(blank).update(labels)
        for name in origins.MAIN_NAMES:
            self.rollback.set_item(sys.modules, name, blank)
        if dill := sys.modules.get("dill._dill"):  # dill holds the __main__ that its import found
            self.rollback.set_item(vars(dill), "_main_module", blank)


_current = JobState()


def current() -> JobState:
    return _current


def begin(parent_pid: int) -> JobState:
    """Make a new `JobState` the current one."""
    global _current
    outer, _current = _current, JobState(parent_pid, _current)
    _current.reducers.update(outer.reducers)  # a library registered them as it was imported
    return _current


def end() -> None:
    """Drop the current `JobState`, and undo its changes to the interpreter."""
    global _current
    ended, _current = _current, _current.outer or JobState()
    ended.rollback.close()


def shared_value() -> Any:
    """Return `JobState.shared`. A child's own pickle calls this in place of holding that value."""
    return _current.shared


def definition_for_token(token: str, name: str) -> Any:
    """Return the definition that has this token, or raise an error that mentions `name`."""
    if (definition := _current.definitions.get(token)) is None:
        raise NotShippableError(
            f"Another process sent an object of {name}, which no longer exists here. Run the "
            "cell that defines it again."
        )
    return definition


def _replace_lock() -> None:
    _current.definitions.lock = threading.RLock()  # the thread that held it is not in the fork


after_fork(_replace_lock)
