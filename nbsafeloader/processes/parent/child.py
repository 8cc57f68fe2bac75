"""A parent's view of one job. To multiprocessing, it is the process's Popen."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import after_fork, session
from nbsafeloader.processes.parent import exits, listener, output
from nbsafeloader.processes.protocol import RANK, WORKER
from nbsafeloader.status.board import Entry
from nbsafeloader.status.shared_status import SharedStatus

if TYPE_CHECKING:
    from nbsafeloader.processes.parent.interpreter import Interpreter

running: set[Child] = set()
when_none_are_left: list[Callable[[], object]] = []


class Child:
    def __init__(
        self,
        host: Interpreter,
        method: str,
        role: str,
        name: str,
        status: SharedStatus | None,
        rank: int | None,
    ) -> None:
        self.method, self.role, self.pid = method, role, host.pid
        self.entry = Entry(self.pid, name, status, rank)
        self.returncode: int | None = None
        self.error: str | None = None
        self.signalled = self.interrupted = False
        self.needs_until_loaded: Any = None  # the parcels, with the locks and files in them
        self.on_join: Callable[[], object] | None = None
        self.on_end: Callable[[], object] | None = None
        self.on_trip: Callable[[str], object] = output.notify
        self._host: Interpreter | None = host
        self._flag, self._ended = system.new_flag(), threading.Event()
        self.sentinel = self._flag.handle
        running.add(self)

    def poll(self, _flag: int = 0) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        if on_join := self.on_join:
            self.on_join = None
            on_join()
        self.await_end(timeout)
        return self.returncode

    def await_end(self, timeout: float | None) -> bool:
        return listener.wait(self._ended, timeout)

    def terminate(self) -> None:
        self._signal("terminate", "SIGTERM")

    def kill(self) -> None:
        self._signal("kill", "SIGKILL")

    def interrupt(self) -> None:
        self._signal("interrupt", "SIGINT")

    def close(self) -> None:
        self.await_end(None)
        self._flag.close()

    def hear(self, kind: str, *details: Any) -> None:
        if kind == "loaded":
            self.needs_until_loaded = None
        elif kind == "failed":
            self.error = f"{self} could not start:\n{details[0]}"
        elif kind == "tripped":
            self.on_trip(details[0])
        elif kind == "status":
            self.entry.below = details[0]

    def leave_host(self) -> None:
        """The pid may go on to serve another job, and must never be signalled for this one."""
        self._host = None

    def end(self, code: int) -> None:
        status = self.entry.status
        state, crash_log = (status.state, status.crash_log) if status else ("", "")
        self.interrupted |= state == "interrupted" or code == -signal.SIGINT
        early = code != 0 or (self.role == WORKER and state != "finished")
        if early and not (self.error or self.signalled or self.interrupted):
            self.error = f"{self} {exits.explain_exit(code, crash_log)}"
        # Workers and ranks have a caller that raises. Others would fail unexplained.
        unexplained = (code < 0 and session.interactive) or self.needs_until_loaded
        if self.error and unexplained and self.role not in (WORKER, RANK):
            output.notify(self.error)
        if self.on_end:
            self.on_end()
        self.entry.end(self.error or self.entry.error)
        self._host = self.needs_until_loaded = self.on_end = None
        running.discard(self)
        while not running and when_none_are_left:
            when_none_are_left.pop()()
        self.returncode = code
        self._flag.set()
        self._ended.set()

    def __str__(self) -> str:
        return f"{self.entry.name} (pid {self.pid})"

    def _signal(self, method: str, name: str) -> None:
        self.signalled = True  # first, so that a host that is just finishing is not kept
        if host := self._host:
            with contextlib.suppress(OSError, TypeError):  # it has just ended
                if host.popen:
                    getattr(host.popen, method)()
                else:
                    os.kill(self.pid, getattr(signal, name))


def stop(children: list[Child], grace: float = 0.0) -> None:
    """End these children, whether or not they listen."""
    for child in children:
        child.interrupted = child.interrupted or not child.error
    if grace:
        for child in children:
            child.terminate()
        if all(child.await_end(grace / len(children)) for child in children):
            return
    for child in children:
        child.kill()
    for child in children:
        child.await_end(5)


def stop_workers_and_ranks() -> None:
    stop([child for child in list(running) if child.role in (WORKER, RANK)], grace=1)


after_fork(running.clear)
after_fork(when_none_are_left.clear)
