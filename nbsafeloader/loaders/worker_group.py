"""The parent's end of one set of workers. It answers for the loader's result queue."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import multiprocessing.util
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from nbsafeloader.base import concurrency, torch_private
from nbsafeloader.base.errors import NotShippableError, WorkerError, describe_error, print_notice
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders import failures
from nbsafeloader.loaders.failures import LoaderSettings
from nbsafeloader.loaders.sample_tracker import FailedFetch
from nbsafeloader.payload import fixes
from nbsafeloader.payload.sender import Payload, TypeSummary
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent import child_handle
from nbsafeloader.processes.parent.child_handle import Child, ChildGroup
from nbsafeloader.processes.protocol import Batch, BatchFailed
from nbsafeloader.status import frames
from nbsafeloader.status.loader_entry import LoaderEntry

_WORTH_WEIGHING_BYTES = 10**6
_PARTS_WEIGHED = 300
_ORPHAN_SECONDS = 6  # torch gives a worker 5


class WorkerPipes(ChildGroup):
    """The part of a WorkerGroup that its running workers hold.

    Each has a pipe of its own. So one that is killed while it writes cannot block the others or
    the reader, and its end is noticed at once.
    """

    def __init__(self, entry: LoaderEntry, count: int, done_event: Any) -> None:
        self.workers: list[Child] = []
        self.sources: dict[Any, tuple[Child, Channel]] = {}
        self.overdue: list[Child] = []  # if the last wait for a batch timed out
        self._entry, self._count, self._done_event = entry, count, done_event

    def add(self, child: Child) -> None:
        assert child.results is not None
        self.workers.append(child)
        self._entry.add_worker(child.entry)
        self.sources[child.results.pipe] = child, child.results
        if len(self.workers) == self._count:  # the event will not be pickled again
            _answer_from_memory(self._done_event)
            self._done_event = None

    def prepare_for_join(self) -> None:
        """A loader joins its workers only to shut down. One may be blocked on a batch for us."""
        sources, self.sources = self.sources, {}
        for _, channel in sources.values():
            channel.close()
        while self.overdue:
            self.overdue.pop().kill()  # torch would wait 5 s for each

    def let_go(self) -> None:
        """The iterator has gone. If it was never finished, it cannot end the workers itself."""
        workers, self.workers, self._done_event = self.workers, [], None
        self.prepare_for_join()
        for worker in workers:
            if worker.returncode is None:
                worker.listener.call_soon(worker.kill, _ORPHAN_SECONDS)


class WorkerGroup:
    """The workers of one iterator. Its result queue holds the group, and so they go together.

    The thread that iterates calls it, except that with `pin_memory` only torch's pinning thread
    calls `get`.
    """

    def __init__(self, results: Any, entry: LoaderEntry, count: int, done_event: Any) -> None:
        self.entry, self.pipes = entry, WorkerPipes(entry, count, done_event)
        self.kinds = TypeSummary(collections.Counter(), frozenset())
        self.use: LocatedProblem | None = (
            None  # of something that stayed behind, which ended the workers
        )
        self._sent: dict[str, Any] = {}
        self._culprits: dict[str, FailedFetch] = {}  # by the words that torch will raise them with
        self.settings: LoaderSettings | None = None
        self._is_pinned = False
        self.payload: Payload | None = None  # until the last worker has started
        self.handlers: dict[type, Any] = {}  # every worker's own arguments have the same types
        self._failure: tuple[type[Exception], str] | None = None
        self._results = weakref.ref(results)
        self._ready: collections.deque[Any] = collections.deque()
        self._definitions: list[Any] = []
        self._named: list[tuple[Any, Any]] = []
        results.get = self.get
        multiprocessing.util.Finalize(results, self.pipes.let_go)  # never in a forked child
        entry.replace_workers()

    @staticmethod
    def of(results: Any) -> WorkerGroup | None:
        return getattr(getattr(results, "__dict__", {}).get("get"), "__self__", None)

    def share(self, payload: Payload, sent: dict[str, Any]) -> None:
        self.kinds, self._sent = payload.type_summary, sent
        self.payload, self.entry.sent_bytes = payload, payload.size
        if abs(payload.size - self.entry.largest_part[0]) > max(
            _WORTH_WEIGHING_BYTES, payload.size / 50
        ):
            self.entry.largest_part = payload.size, _largest_part(sent, payload.size)
        self._definitions = payload.definitions  # batches name them, so they must stay alive
        self._named = [
            (definition, getattr(definition, "__code__", None))
            for definition in payload.definitions
            if origins.is_found_by_name(definition)
        ]

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._is_pinned:
            self._raise_failure()
        try:
            return concurrency.get_interruptibly(self._next_result, timeout if block else 0)
        except Exception as error:
            if not self._is_pinned or isinstance(error, queue.Empty):
                raise
            # An error would kill the pinning thread. The thread that iterates raises it.
            unreadable = (
                WorkerError,
                f"A worker's batch could not be received: {describe_error(error)}",
            )
            self._failure = self._failure or unreadable
            raise queue.Empty from None

    def answer_for_pinned(self, pinned: queue.Queue[Any]) -> None:
        """With `pin_memory`, the thread that iterates waits on this queue instead."""
        same_queue = weakref.proxy(pinned)

        def next_pinned(seconds: float) -> Any:
            self._raise_failure()
            return queue.Queue.get(same_queue, timeout=seconds)

        self._is_pinned = True
        vars(pinned)["get"] = lambda timeout=None: concurrency.get_interruptibly(
            next_pinned, timeout
        )

    def _next_result(self, seconds: float) -> Any:
        results: Any = self._results()
        while True:
            if not self._ready:
                began = time.perf_counter()
                self._ready.extend(system.wait_for([results._reader, *self.pipes.sources], seconds))
                self.entry.timer.blocked += time.perf_counter() - began
                if not (self._ready or self._add_pipes_of_ended()):
                    raise queue.Empty
            if (source := self._ready.popleft()) is results._reader:
                return type(results).get(results)  # the loader wakes its own pinning thread so
            if source in self.pipes.sources and (batch := self._read(source)):
                return batch.index, batch.content

    def _add_pipes_of_ended(self) -> bool:
        """A process that a worker has started may keep its pipe from ending."""
        sources = list(self.pipes.sources.items())
        self._ready.extend(pipe for pipe, (worker, _) in sources if worker.returncode is not None)
        return bool(self._ready)

    def read(self, step: Callable[[Any], Any], subject: Any) -> Any:
        """Run a step of torch's that waits for these workers."""
        __tracebackhide__ = True
        self._raise_failure()
        self.pipes.overdue.clear()
        try:
            return step(subject)
        except KeyboardInterrupt:
            child_handle.stop_children(self.pipes.workers)
            raise
        except Exception as error:
            self._raise_failure()  # torch would say only "exited unexpectedly"
            if failures.is_timeout(error):
                self.pipes.overdue = failures.explain_timeout(
                    error, self.pipes.workers, self.entry.is_persistent
                )
            raise

    def take_culprit(self, error: Exception) -> FailedFetch | None:
        """Of an error that torch has raised for a worker. Others may be waiting for their turn."""
        message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        message = message or getattr(error, "message", "")
        found = (where for where in list(self._culprits) if f" {where}.\n" in message)
        return self._culprits.pop(next(found, ""), None)

    def was_stopped(self) -> bool:
        """Whether the workers have ended in a way that the user already knows of."""
        return bool(self._failure) or any(worker.interrupted for worker in self.pipes.workers)

    def warn_if_stale(self) -> None:
        stale = [
            definition.__qualname__
            for definition, code in self._named
            if _is_redefined(definition, code)
        ]
        if stale:
            self._named = []
            names = ", ".join(dict.fromkeys(name.partition(".")[0] for name in stale))
            print_notice(
                f"the persistent workers of {self.entry.name} still run the old code of {names}, "
                "which you have redefined. To use the new code, build the dataset and the "
                "DataLoader again."
            )

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure[0](self._failure[1]) from None

    def _read(self, source: Any) -> Batch | None:
        worker, channel = self.pipes.sources[source]
        try:
            if worker.returncode is not None and not channel.pipe.poll():
                raise EOFError
            packet = channel.receive()
        except (EOFError, OSError) as error:
            self._note_end(worker, channel, error)
            return None
        if status := worker.entry.status:
            status.count_read()
        try:
            message = packet.load()
        except Exception:
            if worker.await_end(1) and worker.error:  # it died before we had all of its batch
                self._fail(WorkerError, worker.error)
            raise
        if isinstance(message, BatchFailed):
            cause = message.cause
            if isinstance(cause, LocatedProblem):
                fix = fixes.by_origin(self._sent, [cause.problem]).get(cause.problem.origin)
                cause = self.use = cause.with_fix(fix)
            worker.entry.error = str(cause)
            self._fail(NotShippableError, f"{cause}\n\nThis happened in {worker}.")
        assert isinstance(message, Batch)
        if torch_private.ERROR_IN_WORKER.is_type_of(raised := message.content):
            raised.exc_type = _taking_a_message(raised.exc_type)  # torch raises it in its turn
            summary, raised.exc_msg = (
                frames.summarise_traceback(raised.exc_msg),
                frames.tidy_traceback(raised.exc_msg),
            )
            if culprit := getattr(raised, "culprit", None):
                culprit = dataclasses.replace(culprit, line=summary.partition("\n")[0])
                summary += f"\nIt was {culprit.words}."
                self._culprits[raised.where] = culprit
            worker.entry.error = worker.entry.error or summary  # later ones may follow from it
        return message

    def _note_end(self, worker: Child, channel: Channel, error: Exception) -> None:
        del self.pipes.sources[channel.pipe]
        channel.close()
        if not worker.await_end(10):
            self._fail(
                WorkerError,
                f"Batches from {worker} could not be received ({error!r}). Start a new loop over "
                "the loader.",
            )
        if worker.error:
            if worker.failed_to_load and not this_process.settings.read("strict"):
                self.use = max(worker.failed_to_load, key=lambda each: each.problem.is_final)
            self._fail(WorkerError, worker.error)
        if worker.interrupted or worker.signalled:
            self._fail(
                WorkerError,
                f"{worker} was interrupted, so this iterator cannot go on. Start a new loop over "
                "the loader.",
            )

    def _fail(self, kind: type[Exception], message: str) -> NoReturn:
        self._failure = kind, message
        child_handle.stop_children(self.pipes.workers)
        self.pipes.prepare_for_join()
        raise kind(message) from None


def sent_parts(loader: Any) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}


def _largest_part(sent: dict[str, Any], sent_bytes: int) -> str | None:
    """One that is far larger than all that was sent has been left out by a __getstate__."""
    parts = object_graph.parts_by_size(sent, _PARTS_WEIGHED)
    likely = (part for part in parts if sent_bytes / 20 < part.size < sent_bytes * 30)
    return next((object_graph.format_path(part.trail) for part in likely), None)


def _answer_from_memory(event: Any) -> None:
    """On Windows and macOS a worker that reads the event makes it look clear to the loader."""
    remembered, twin = threading.Event(), object.__new__(type(event))
    vars(twin).update(vars(event))  # a cycle would hold its semaphores until a collection

    def set_both() -> None:
        remembered.set()
        twin.set()

    event.set, event.is_set = set_both, remembered.is_set


def _is_redefined(definition: Any, code: Any) -> bool:
    now = origins.find_loaded(definition.__module__, definition.__qualname__)
    replaced = now is not None and now is not definition
    return replaced or getattr(definition, "__code__", None) is not code  # as by autoreload


def _taking_a_message(kind: Any) -> Any:
    """torch raises a RuntimeError in place of a type that needs other arguments."""
    try:
        kind("")
    except Exception:
        plain = {name: getattr(BaseException, name) for name in ("__init__", "__str__")}
        with contextlib.suppress(TypeError):  # it cannot be subclassed
            return type(kind.__name__, (kind,), {**plain, "__module__": kind.__module__})
    return kind
