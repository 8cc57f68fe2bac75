"""A parent's view of one job.

Say how a child ended, what probably caused it, and what to do.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from nbsafeloader.base.errors import WorkerError
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import state_capture
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent.cell_output import CellOutput
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.protocol import Role
from nbsafeloader.status import frames
from nbsafeloader.status.child_entry import ChildEntry, describe_task

_SIGNALS = {"terminate": "SIGTERM", "kill": "SIGKILL", "interrupt": "SIGINT"}


class ChildGroup:
    """Children with one purpose. A running child holds its group, so that holds no user's data."""

    def add(self, child: Child) -> None:
        """On the thread that starts it, before it is sent its job."""

    def prepare_for_join(self) -> None:
        """On the thread that joins one of them."""

    def note_end(self, child: Child) -> None:
        """On the listener, before any join returns. A child's seat must be freed, now or later."""
        child.cleanup.close()


class Child:
    """One job, from its start until its Process is dropped. To multiprocessing, it is the Popen.

    The listener calls `hear` and `end`. Any thread may wait for it or signal it.
    """

    def __init__(
        self,
        entry: ChildEntry,
        method: str,
        role: Role,
        group: ChildGroup,
        listener: Listener,
        output: CellOutput,
    ) -> None:
        self.entry, self.method, self.role, self.group = entry, method, role, group
        self.starter, self.cell_number = threading.current_thread(), this_process.cell_number
        self.results: Channel | None = None  # its own pipe, for batches or a return value
        self.cleanup = (
            contextlib.ExitStack()
        )  # its place among the running, and what goes with that
        self.needs_until_loaded: Any = None  # the payloads, with the locks and files in them
        self.start_anew: Callable[[protocol.SetUpEnded], object] | None = None  # during its set-up
        self.pickle_module: Callable[[str], bytes | None] = lambda _name: None
        self.pickle_changes: Callable[[str], bytes | str] | None = None
        self.in_flight: list[Any] = []  # copies of the handles in its job, until it has them
        self.has_its_job = threading.Event()  # or never will
        self.has_loaded = threading.Event()  # the same
        self.returncode: int | None = None
        self.error: str | None = None
        self.failed_to_load: list[LocatedProblem] = []
        self.signalled = self.interrupted = False
        self.listener, self._output = listener, output
        self._popen: Any = None
        self._may_signal = self._is_lost = False
        self._time_owed = 0.0
        self._flag = system.new_lazy_flag() if role is Role.WORKER else system.new_flag()
        self._ended = threading.Event()
        self.sentinel = self._flag.handle

    @property
    def pid(self) -> int:
        return self.entry.pid

    def poll(self, _flag: int = 0) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        self.group.prepare_for_join()
        if self.listener.is_this_thread:
            self._time_owed = timeout or 0.0
        self.await_end(timeout)
        if self._is_lost and self.role is Role.PROCESS:  # the others have a caller that raises
            self._is_lost = False
            raise WorkerError(self.error)
        return self.returncode

    def await_end(self, timeout: float | None) -> bool:
        return self.listener.wait(self._ended, timeout)

    def terminate(self) -> None:
        self._signal("terminate")

    def kill(self) -> None:
        self._signal("kill")

    def interrupt(self) -> None:
        self._signal("interrupt")

    def close(self) -> None:
        if self.await_end(None):
            self._flag.close()

    def enter_interpreter(self, pid: int, popen: Any) -> None:
        self.entry.pid, self._popen, self._may_signal = pid, popen, True

    def leave_interpreter(self) -> None:
        """The pid may go on to serve another job, and must never be signalled for this one."""
        self._may_signal, self._popen = False, None

    def hear(self, message: protocol.Message) -> None:
        match message:
            case protocol.HandlesReceived():
                self._stop_holding()
            case protocol.JobLoaded():
                self.needs_until_loaded = None
                self.has_loaded.set()
            case protocol.SetUpEnded():
                self.start_anew = None
            case protocol.LoadFailed(explanation, found):
                self.failed_to_load = found
                self.error = f"{self} could not start:\n{explanation}"
            case protocol.PlaceholderUsed(explanation):
                self._output.notify(explanation, self.starter)
            case protocol.ChangesUsed(module) if self.role is protocol.Role.WORKER:
                state_capture.note_used_by_worker([module])
            case protocol.RankStatus(snapshot):
                self.entry.reported_snapshot = snapshot

    def note_lost(self, reason: str) -> None:
        self.error, self._is_lost = f"{self} had to be ended, because {reason}", True

    def end(self, code: int) -> None:
        self.leave_interpreter()
        try:
            self._stop_holding()
            self.has_loaded.set()
            was_stopped = self._explain(code)
            self.needs_until_loaded = self.start_anew = None
            self.pickle_changes = None  # which holds libraries' objects
            self.group.note_end(self)
            self.entry.end(self.error or self.entry.error, was_stopped)
        finally:
            self.returncode = code
            try:
                self._flag.set()
            finally:
                self._ended.set()

    def __str__(self) -> str:
        return f"{self.entry.name} (pid {self.pid})"

    def _stop_holding(self) -> None:
        self.in_flight = []
        self.has_its_job.set()

    def _explain(self, code: int) -> bool:
        """Returns whether it was stopped before its end."""
        status = self.entry.status
        state, crash_log = (status.state, status.read_crash_log()) if status else ("", "")
        self.interrupted |= state == "interrupted" or code == -signal.SIGINT
        early = code != 0 or (self.role is Role.WORKER and state != "finished")
        if early and not (self.error or self.signalled or self.interrupted):
            task = describe_task(state, status.sample) if status else ""
            self.error = f"{self} {explain_exit(code, frames.name_cells(crash_log), task)}"
        # Workers and ranks have a caller that raises. Others would fail unexplained.
        unexplained = (code < 0 and this_process.interactive) or self.needs_until_loaded
        if self.error and unexplained and self.role not in (Role.WORKER, Role.RANK):
            self._output.notify(self.error, self.starter)
        return (self.interrupted or self.signalled) and state != "finished"

    def _signal(self, method: str) -> None:
        if owed := self._time_owed:
            # A join on the listener could not wait, so the signal that follows it does.
            self._time_owed = 0.0
            self.listener.call_soon(functools.partial(self._signal, method), owed)
            return
        self.signalled = True  # first, so that an interpreter that is just finishing is not kept
        popen = self._popen
        if self._may_signal:
            send_signal(self.pid, popen, method)


def send_signal(pid: int, popen: Any, method: str) -> None:
    """`popen` is multiprocessing's, or None if the fork server is the parent of `pid`."""
    with contextlib.suppress(OSError, TypeError):  # it has just ended
        if popen:
            getattr(popen, method)()
        else:
            os.kill(pid, getattr(signal, _SIGNALS[method]))


def stop_children(children: list[Child], grace: float = 0.0) -> None:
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


_DEBUG = (
    "To see where, save your work and run the same code without child processes, as with "
    "num_workers=0."
)
_NATIVE = (
    "Native code crashed, often on a corrupt file or an object that was opened in another "
    f"process. {_DEBUG}"
)
_CAUSES = {
    "SIGKILL": "The system usually does this when memory runs out. Use fewer processes or, in a "
    "loader, a smaller batch or prefetch_factor.",
    "SIGBUS": (
        "Either shared memory is full (use a smaller batch or, in Docker, raise --shm-size), or "
        "a memory-mapped file was overwritten while in use."
    ),
    "SIGTERM": "Another program asked it to stop, such as a job scheduler.",
    "SIGSEGV": _NATIVE,
    "SIGABRT": _NATIVE,
    "SIGFPE": _NATIVE,
    "SIGILL": _NATIVE,
}
_WINDOWS_ERRORS = 0xC0000000
_SHOWN_CRASH_LINES = 12


def explain_exit(code: int, crash_log: str, task: str = "") -> str:
    if code >= _WINDOWS_ERRORS:
        text = f"crashed with the status {code:#x}. {_NATIVE}"
    elif code >= 0:
        text = f"ended early, with exit code {code}. {_DEBUG}"
    else:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        text = f"was killed by {name}. {_CAUSES.get(name, _DEBUG)}"
    text += f" It was{task}." * bool(task)
    return "\n".join([text, *crash_log.strip().splitlines()[:_SHOWN_CRASH_LINES]])
