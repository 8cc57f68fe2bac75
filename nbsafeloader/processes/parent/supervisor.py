"""The owner of all that a process holds because it has children."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import threading
import time
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.concurrency import run_if_unlocked
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.temp import TempFolder
from nbsafeloader.base.this_process import after_fork, this_process
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.memory.loader_cache import LoaderCacheRegistry
from nbsafeloader.payload.definition_payloads import DefinitionPayloadCache
from nbsafeloader.processes.parent import child_handle, follower
from nbsafeloader.processes.parent.baseline_manager import BaselineManager
from nbsafeloader.processes.parent.cell_output import CellOutput
from nbsafeloader.processes.parent.child_handle import Child
from nbsafeloader.processes.parent.idling import close_when_unused
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.parent.warm_interpreters import WarmInterpreters
from nbsafeloader.processes.protocol import Role
from nbsafeloader.status.board import StatusBoard
from nbsafeloader.status.records import StatusSnapshot, Worker

_AFTER_ALL_ELSE = -50  # multiprocessing has then ended its children, and emptied its queues
_EXIT_SECONDS = 2
_IDLE_CHECK_SECONDS = 0.5


class Supervisor:
    """The listener, the running children, warm interpreters, baselines, status and temp files.

    It is made on first use, and closed when multiprocessing winds the process up, which in a kept
    interpreter is after each job. A forked child starts with none.

    One thread at a time starts a process, holding `starting`. The listener never waits for that
    lock. Any thread may read `running`, from a copy.
    """

    def __init__(self) -> None:
        self.start_lock = threading.RLock()
        self.running: set[Child] = set()
        self.board = StatusBoard()
        self.output = CellOutput()
        self.temp = TempFolder()
        self.definition_payloads = DefinitionPayloadCache(self.temp)
        self.shared_batches: list[Any] = []  # weak references to those that hold a descriptor
        self.closing = multiprocessing.util.Finalize(None, self._close, (), {}, _AFTER_ALL_ELSE)
        self._listener: Listener | None = None
        self._warm: WarmInterpreters | None = None
        self._libraries: BaselineManager | None = None
        self._kept: LoaderCacheRegistry | None = None
        self._has_followed = False

    def listener(self) -> Listener:
        with self.start_lock:
            if self._listener is None or self._listener.failure:
                self._listener, self._warm, self._libraries = Listener(), None, None
            return self._listener

    def warm(self) -> WarmInterpreters:
        with self.start_lock:
            listener = self.listener()
            if self._warm is None:
                self._warm = WarmInterpreters(
                    listener, self.output, self.running, self.start_lock, self.baseline_manager()
                )
            return self._warm

    def baseline_manager(self) -> BaselineManager:
        with self.start_lock:
            listener = self.listener()
            if self._libraries is None:
                self._libraries = BaselineManager(listener, self.output, self.start_lock)
            return self._libraries

    def follow_imports(self) -> None:
        """For a notebook that has torch, or is importing it. It happens once, and never waits."""
        with contextlib.suppress(OSError, ValueError):  # a start will say what is wrong
            if not self._has_followed and follower.is_wanted():
                run_if_unlocked(self.start_lock, self._follow)

    def _follow(self) -> None:
        self._has_followed = True
        self.baseline_manager().follow()

    def loader_caches(self) -> LoaderCacheRegistry:
        with self.start_lock:
            if self._kept is None or self._kept.is_closed:
                self._kept = LoaderCacheRegistry()
                close_when_unused(self._kept, self.listener(), self.start_lock, self.running)
            return self._kept

    @contextlib.contextmanager
    def diff_libraries(self, is_warm_start: bool = False) -> Iterator[LibraryDiff]:
        """What has changed in this process's libraries, for a child's first payload."""
        with self.start_lock, self.baseline_manager().survey(is_warm_start) as found:
            yield found

    def add_running(self, new: Child) -> None:
        new.cleanup.callback(self.remove_unused_files)
        new.cleanup.callback(self.running.discard, new)
        self.running.add(new)

    @contextlib.contextmanager
    def stop_children_on_error(self, *roles: Role) -> Iterator[None]:
        """If the block fails, end the children in these roles that it has started."""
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
        """After a cell's error, whose traceback may hold an iterator when the cell runs again."""
        of_this_cell = (c for c in list(self.running) if c.cell_number == this_process.cell_number)
        if count := sum(each.role is Role.WORKER for each in of_this_cell):
            with self.start_lock, contextlib.suppress(OSError):  # the start will say what is short
                self.warm().top_up(count)

    def catch_up(self) -> None:
        if self.running and (listener := self._listener):
            listener.catch_up()

    def remove_unused_files(self) -> None:
        """After each child and each cell. A start that is under way is a child to come."""
        run_if_unlocked(
            self.start_lock,
            lambda: self.definition_payloads.release_unused(has_readers=bool(self.running)),
        )

    def dismiss_warm(self) -> None:
        with self.start_lock:
            if self._warm:
                self._warm.close()
            if self._kept:
                self._kept.close()

    def _dismiss_all(self) -> None:
        with self.start_lock:
            self.dismiss_warm()
            if self._libraries:
                self._libraries.close()

    def release_idle_resources(self) -> None:
        """Let warm interpreters go now, and the listener once the last child has ended."""
        self._dismiss_all()
        self._has_followed = False
        if listener := self._listener:
            listener.call_soon(self._close_idle_listener)

    def _close_idle_listener(self) -> None:
        if (listener := self._listener) is None or this_process.installation is not None:
            return

        def close_if_idle() -> None:
            if not (listener.watchers or self.running):
                self._listener = self._warm = self._libraries = None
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
    global _current
    if _current and _current.closing.still_active():  # every queue message asks, so take no lock
        return _current
    with this_process.lock:
        if not (_current and _current.closing.still_active()):
            _current = Supervisor()
        return _current


def snapshot() -> StatusSnapshot:
    """Also once the supervisor has closed, for a rank's last report."""
    return _current.board.snapshot() if _current else StatusSnapshot()


@stable_name
def workers() -> list[Worker]:
    """A record for each DataLoader worker and rank that is running, or ran last."""
    return snapshot().workers()


def _leave_to_the_parent() -> None:
    global _current
    _current = None


after_fork(_leave_to_the_parent)
