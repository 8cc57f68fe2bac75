"""The Supervisor, which owns all that a process holds because it has children."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.concurrency import run_if_unlocked
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.temp import TempFolder
from nbsafeloader.base.this_process import after_fork, default_start_method, this_process
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.memory.loader_cache import LoaderCacheRegistry
from nbsafeloader.payload import messages
from nbsafeloader.payload.definition_payloads import DefinitionPayloadCache
from nbsafeloader.payload.messages import ToParent, ToRunningProcess
from nbsafeloader.pickling import job_state
from nbsafeloader.processes.parent import child_handle
from nbsafeloader.processes.parent.baseline_manager import BaselineManager
from nbsafeloader.processes.parent.cell_output import CellOutput
from nbsafeloader.processes.parent.child_handle import Child
from nbsafeloader.processes.parent.listener import Listener, close_when_unused
from nbsafeloader.processes.parent.reference_interpreter import should_follow
from nbsafeloader.processes.parent.warm_interpreters import WarmInterpreters
from nbsafeloader.processes.protocol import Role
from nbsafeloader.status.board import StatusBoard
from nbsafeloader.status.records import StatusSnapshot, Worker

_EXIT_PRIORITY = -50  # after multiprocessing has ended its children and emptied its queues
_EXIT_SECONDS = 2
_IDLE_CHECK_SECONDS = 0.5


class Supervisor:
    """Owns the listener, running children, warm interpreters, baseline, status and temp files.

    It is made on first use, and closed when multiprocessing runs its exit function, which in a
    reused interpreter is after each job. A forked child starts with none.

    One thread at a time starts a process, holding `start_lock`. The listener thread never waits for
    that lock. Any thread may read `running`, from a copy.
    """

    def __init__(self) -> None:
        self.start_lock = threading.RLock()
        self.running: set[Child] = set()  # each until its `cleanup` is closed
        self.board = StatusBoard()
        self.output = CellOutput()
        self.temp = TempFolder()
        self.definition_payloads = DefinitionPayloadCache(self.temp)
        self.shared_batches: list[Any] = []  # weak references to batches that hold a descriptor
        self.closing = multiprocessing.util.Finalize(None, self._close, (), {}, _EXIT_PRIORITY)
        self._listener: Listener | None = None
        self._warm: WarmInterpreters | None = None
        self._baseline_manager: BaselineManager | None = None
        self._loader_caches: LoaderCacheRegistry | None = None
        self._has_followed = False

    def listener(self) -> Listener:
        """Return the listener. A failed one is replaced, and so is all that depended on it."""
        with self.start_lock:
            if self._listener is None or self._listener.failure:
                self._listener = Listener(self.output)
                self._warm = self._baseline_manager = None
            return self._listener

    def warm(self) -> WarmInterpreters:
        with self.start_lock:
            listener = self.listener()
            if self._warm is None:
                self._warm = WarmInterpreters(
                    listener, self.running, self.start_lock, self.baseline_manager()
                )
            return self._warm

    def baseline_manager(self) -> BaselineManager:
        with self.start_lock:
            listener = self.listener()
            if self._baseline_manager is None:
                self._baseline_manager = BaselineManager(listener, self.start_lock)
            return self._baseline_manager

    def follow_imports(self) -> None:
        """Begin the baseline early, for a notebook that has torch or is importing it.

        This takes effect at most once, and never waits.
        """
        with contextlib.suppress(OSError, ValueError):  # a start will report what is wrong
            if not self._has_followed and should_follow():
                run_if_unlocked(self.start_lock, self._start_following)

    def _start_following(self) -> None:
        self._has_followed = True
        self.baseline_manager().follow_imports()

    def loader_caches(self) -> LoaderCacheRegistry:
        with self.start_lock:
            if self._loader_caches is None or self._loader_caches.is_closed:
                self._loader_caches = LoaderCacheRegistry()
                is_in_use = functools.partial(child_handle.any_worker_or_rank, self.running)
                close_when_unused(self._loader_caches, self.listener(), self.start_lock, is_in_use)
            return self._loader_caches

    @contextlib.contextmanager
    def diff_libraries(self, is_warm_start: bool = False) -> Iterator[LibraryDiff]:
        """Yield what has changed in this process's libraries, for a child's start payload."""
        with self.start_lock, self.baseline_manager().diff(is_warm_start) as diff:
            yield diff

    @contextlib.contextmanager
    def stop_children_on_error(self, *roles: Role) -> Iterator[None]:
        """If the block raises, stop the children in these roles that it has started."""
        before, thread = set(self.running), threading.current_thread()
        try:
            yield
        except BaseException:
            new = set(self.running) - before
            child_handle.stop_children(
                [each for each in new if each.role in roles and each.starter is thread], 1
            )
            with self.start_lock:
                if self._warm and Role.WORKER in roles:
                    self._warm.cancel_start()
            raise

    def stop_workers_and_ranks(self) -> None:
        ours = [each for each in list(self.running) if each.role in (Role.WORKER, Role.RANK)]
        child_handle.stop_children(ours, grace=1)

    def replace_held_workers(self) -> None:
        """Prepare interpreters in place of the workers that a failed cell has left running.

        The error's traceback may still hold their iterator when the cell is run again.
        """
        of_this_cell = (c for c in list(self.running) if c.cell_number == this_process.cell_number)
        if count := sum(each.role is Role.WORKER for each in of_this_cell):
            with self.start_lock, contextlib.suppress(OSError):  # the next start will report it
                self.warm().top_up(count)

    def catch_up(self) -> None:
        if self.running and (listener := self._listener):
            listener.catch_up()

    def remove_unused_files(self) -> None:
        """Release definition payloads that no child can need. Called after each child and cell.

        This is skipped while a start is under way, since its child may need them.
        """
        run_if_unlocked(
            self.start_lock,
            lambda: self.definition_payloads.release_unused(has_readers=bool(self.running)),
        )

    def dismiss_warm(self) -> None:
        with self.start_lock:
            if self._warm:
                self._warm.close()
            if self._loader_caches:
                self._loader_caches.close()

    def _dismiss_all(self) -> None:
        with self.start_lock:
            self.dismiss_warm()
            if self._baseline_manager:
                self._baseline_manager.close()

    def release_idle_resources(self) -> None:
        """Let idle processes go now, and the listener once the last child has ended."""
        self._dismiss_all()
        self._has_followed = False
        if listener := self._listener:
            listener.call_soon(self._close_idle_listener)

    def _close_idle_listener(self) -> None:
        if (listener := self._listener) is None or this_process.installation is not None:
            return

        def close_if_idle() -> None:
            if not (listener.watchers or self.running):
                self._listener = self._warm = self._baseline_manager = None
                listener.close()

        run_if_unlocked(self.start_lock, close_if_idle)
        listener.call_soon(self._close_idle_listener, _IDLE_CHECK_SECONDS)

    def _close(self) -> None:
        self.board.viewers.clear()
        self.definition_payloads.release_unused(has_readers=False)
        self.temp.remove()  # before any wait, since Jupyter kills a kernel that is slow to go
        self._dismiss_all()
        if listener := self._listener:
            # Python 3.12 does not exit while a child holds the resource tracker's pipe.
            for watcher in list(listener.watchers):
                watcher.dismiss()
            deadline = time.monotonic() + _EXIT_SECONDS  # for their libraries' exit handlers
            while listener.watchers and time.monotonic() < deadline:
                time.sleep(0.005)


_current: Supervisor | None = None


def supervisor() -> Supervisor:
    """Return this process's Supervisor, making one if there is none or it has closed."""
    global _current
    if _current and _current.closing.still_active():  # every queue message asks, so take no lock
        return _current
    with this_process.lock:
        if not (_current and _current.closing.still_active()):
            _current = Supervisor()
        return _current


def snapshot() -> StatusSnapshot:
    """Return the status of loaders and ranks, even after the supervisor has closed.

    A rank sends its last report at that point.
    """
    return _current.board.snapshot() if _current else StatusSnapshot()


@stable_name
def workers() -> list[Worker]:
    """A record for each DataLoader worker and rank that is running, or ran last."""
    return snapshot().workers()


def pickle_queue_message(
    backend: str, original: Any, cls: type, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """Replace `ForkingPickler.dumps` for a queue, pipe or pool, unless its readers are forked.

    `queue_patch` installs this. Which children are running decides who may read the message.
    """
    owner, is_spawned = supervisor(), job_state.current().is_spawned
    spawned = [each for each in list(owner.running) if each.method != "fork"]
    customised = args or kwargs or cls.__module__ != f"{backend}.reduction"
    if customised or not (spawned or is_spawned or _may_spawn_a_reader(backend)):
        return original(cls, value, *args, **kwargs)
    is_for_parent = is_spawned and all(each.role is Role.WORKER for each in spawned)
    destination = (ToParent if is_for_parent else ToRunningProcess)(owner.definition_payloads)
    # multiprocess's own pickler takes locks and files, so what worked there must still work.
    destination.accepts_handles = backend == "multiprocess"
    return messages.dumps(value, destination)


def _may_spawn_a_reader(backend: str) -> bool:
    """Whether a child that is not running yet may be spawned, and read the message.

    A queue may be filled before its readers start, or between one reader and the next.
    """
    if this_process.forked or default_start_method(backend) == "fork":
        return False
    popens = [each._popen for each in list(sys.modules[f"{backend}.process"]._children)]
    return all(isinstance(each, Child) and each.method != "fork" for each in popens)


def _forget_in_fork() -> None:
    global _current
    _current = None


after_fork(_forget_in_fork)
