"""`Child`, the parent's object for one job, which waits for it, signals it and explains its end."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any

from nbsafeloader.base.errors import WorkerError
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import state_capture
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.protocol import Role
from nbsafeloader.status import frames
from nbsafeloader.status.child_entry import ChildEntry, describe_task

_SIGNALS = {"terminate": "SIGTERM", "kill": "SIGKILL", "interrupt": "SIGINT"}

_DEBUG_ADVICE = (
    "To see where, save your work and run the same code without child processes, as with "
    "num_workers=0."
)
_NATIVE_CRASH = (
    "Native code crashed, often on a corrupt file or an object that was opened in another "
    f"process. {_DEBUG_ADVICE}"
)
_CAUSES = {
    "SIGKILL": "The system usually does this when memory runs out. Use fewer processes or, in a "
    "loader, a smaller batch or prefetch_factor.",
    "SIGBUS": (
        "Either shared memory is full (use a smaller batch or, in Docker, raise --shm-size), or "
        "a memory-mapped file was overwritten while in use."
    ),
    "SIGTERM": "Another program asked it to stop, such as a job scheduler.",
    "SIGSEGV": _NATIVE_CRASH,
    "SIGABRT": _NATIVE_CRASH,
    "SIGFPE": _NATIVE_CRASH,
    "SIGILL": _NATIVE_CRASH,
}
_FIRST_WINDOWS_ERROR = 0xC0000000
_SHOWN_CRASH_LINES = 12


class ChildGroup:
    """Hooks for children that belong together, such as the workers of a loader or a pool.

    A running child keeps its group alive, so a group must hold none of the user's data.
    """

    def add(self, child: Child) -> None:
        """Called on the thread that starts the child, before the job is sent."""

    def prepare_for_join(self) -> None:
        """Called on a thread that is about to join one of the children."""

    def note_end(self, child: Child) -> None:
        """Called on the listener, before any join returns. Must close `cleanup`, now or later."""
        child.cleanup.close()


class Child:
    """One job, from its start until its Process is dropped. multiprocessing uses it as the Popen.

    A job is not a process: a reused interpreter outlives the job, and a retried job moves to
    another interpreter. The listener thread calls `on_message` and `end`. Any thread may wait or
    signal.
    """

    def __init__(
        self, entry: ChildEntry, method: str, role: Role, group: ChildGroup, listener: Listener
    ) -> None:
        self.entry, self.method, self.role, self.group = entry, method, role, group
        self.starter, self.cell_number = threading.current_thread(), this_process.cell_number
        self.results: Channel | None = None  # its own pipe, for batches or a return value
        self.cleanup = contextlib.ExitStack()  # undoes all that lasts while it counts as running
        self.payloads: Any = None  # kept until it has loaded, for the locks and files in them
        self.retry: Callable[[protocol.SetUpEnded], object] | None = None  # set during its set-up
        self.answer: Callable[[protocol.Question], bytes | str | None] = lambda _question: None
        self.handles_in_flight: list[Any] = []  # copies of the job's handles, until they arrive
        self.has_received_job = threading.Event()  # also set if it never will
        self.has_loaded = threading.Event()  # likewise
        self.returncode: int | None = None
        self.error: str | None = None
        self.failed_to_load: list[LocatedProblem] = []
        self.signalled = self.interrupted = False
        self.listener = listener
        self._popen: Any = None
        self._may_signal = self._was_aborted = False
        self._skipped_wait = 0.0  # the timeout of a join on the listener, which cannot wait
        self._flag = system.new_lazy_flag() if role is Role.WORKER else system.new_flag()
        self._ended = threading.Event()
        self.sentinel = self._flag.handle

    @property
    def pid(self) -> int:
        return self.entry.pid

    def poll(self, _flag: int = 0) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        """Implement `Process.join`."""
        self.group.prepare_for_join()
        if self.listener.is_this_thread:
            self._skipped_wait = timeout or 0.0
        self.await_end(timeout)
        if self._was_aborted and self.role is Role.PROCESS:  # other roles have a caller that raises
            self._was_aborted = False
            raise WorkerError(self.error)
        return self.returncode

    def await_end(self, timeout: float | None) -> bool:
        """Wait for the job to end, and return whether it has. Unlike `wait`, this does no more."""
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
        """Stop signalling the pid, which may go on to run another job."""
        self._may_signal, self._popen = False, None

    def on_message(self, message: protocol.Message) -> None:
        match message:
            case protocol.HandlesReceived():
                self._release_handles()
            case protocol.JobLoaded():
                self.payloads = None
                self.has_loaded.set()
            case protocol.SetUpEnded():
                self.retry = None
            case protocol.LoadFailed(explanation, found):
                self.failed_to_load = found
                self.error = f"{self} could not start:\n{explanation}"
            case protocol.PlaceholderUsed(explanation):
                self.listener.output.notify(explanation, self.starter)
            case protocol.PatchesUsed(module) if self.role is Role.WORKER:
                state_capture.note_used_by_worker([module])
            case protocol.RankStatus(snapshot):
                self.entry.reported_snapshot = snapshot

    def record_abort(self, reason: str) -> None:
        """Record that we had to end the job, since it could no longer be watched or restarted."""
        self.error, self._was_aborted = f"{self} had to be ended, because {reason}", True

    def end(self, code: int) -> None:
        """Finish the job with this exit code, and wake all who wait for it."""
        self.leave_interpreter()
        try:
            self._release_handles()
            self.has_loaded.set()
            was_stopped = self._record_outcome(code)
            self.payloads = self.retry = None
            self.answer = lambda _question: None  # the real one keeps libraries' objects alive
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

    def _release_handles(self) -> None:
        self.handles_in_flight = []
        self.has_received_job.set()

    def _record_outcome(self, code: int) -> bool:
        """Set `error` and `interrupted`. Returns whether the job was stopped before its end."""
        status = self.entry.status
        state, crash_log = (status.state, status.read_crash_log()) if status else ("", "")
        self.interrupted |= state == "interrupted" or code == -signal.SIGINT
        ended_early = code != 0 or (self.role is Role.WORKER and state != "finished")
        if ended_early and not (self.error or self.signalled or self.interrupted):
            task = describe_task(state, status.sample) if status else ""
            self.error = f"{self} {explain_exit(code, frames.name_cells(crash_log), task)}"
        # Workers and ranks have a caller that raises. Others would fail unexplained.
        unexplained = (code < 0 and this_process.interactive) or self.payloads
        if self.error and unexplained and self.role not in (Role.WORKER, Role.RANK):
            self.listener.output.notify(self.error, self.starter)
        return (self.interrupted or self.signalled) and state != "finished"

    def _signal(self, method: str) -> None:
        if delay := self._skipped_wait:
            # A join on the listener could not wait, so the signal that follows it is delayed.
            self._skipped_wait = 0.0
            self.listener.call_soon(functools.partial(self._signal, method), delay)
            return
        self.signalled = True  # first, so that an interpreter that is finishing is not reused
        popen = self._popen
        if self._may_signal:
            send_signal(self.pid, popen, method)


def send_signal(pid: int, popen: Any, method: str) -> None:
    """Terminate, kill or interrupt a process, by the name of that Popen `method`.

    `popen` is multiprocessing's, or None if a fork server is the parent of `pid`.
    """
    with contextlib.suppress(OSError, TypeError):  # the process has just ended
        if popen:
            getattr(popen, method)()
        else:
            os.kill(pid, getattr(signal, _SIGNALS[method]))


def any_worker_or_rank(children: Iterable[Child]) -> bool:
    return any(each.role in (Role.WORKER, Role.RANK) for each in list(children))


def stop_children(children: list[Child], grace: float = 0.0) -> None:
    """Kill the children and wait for them. With `grace` seconds, first ask them to terminate."""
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


def explain_exit(code: int, crash_log: str, task: str = "") -> str:
    if code >= _FIRST_WINDOWS_ERROR:
        text = f"crashed with the status {code:#x}. {_NATIVE_CRASH}"
    elif code >= 0:
        text = f"ended early, with exit code {code}. {_DEBUG_ADVICE}"
    else:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        text = f"was killed by {name}. {_CAUSES.get(name, _DEBUG_ADVICE)}"
    text += f" It was{task}." * bool(task)
    return "\n".join([text, *crash_log.strip().splitlines()[:_SHOWN_CRASH_LINES]])
