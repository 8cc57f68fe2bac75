"""In the parent: read batches from the workers of one iterator, and notice when a worker dies.

torch has all workers write to one result queue. Ours each have a pipe, so a worker that is killed
while it writes cannot block the others or the reader, and its death is noticed at once.
"""

from __future__ import annotations

import collections
import multiprocessing.util
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from nbsafeloader.base import torch_private
from nbsafeloader.base.concurrency import get_interruptibly
from nbsafeloader.base.errors import NotShippableError, WorkerError, describe_error
from nbsafeloader.base.objects import origins
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders import failures
from nbsafeloader.loaders.code_versions import CodeVersions
from nbsafeloader.loaders.failures import LoaderSettings, WorkerExceptions
from nbsafeloader.payload import fixes
from nbsafeloader.payload.builder import TypeSummary
from nbsafeloader.payload.sender import Payload
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent import child_handle
from nbsafeloader.processes.parent.child_handle import Child, ChildGroup
from nbsafeloader.processes.protocol import Batch, BatchFailed
from nbsafeloader.status.loader_entry import LoaderEntry

_KILL_ORPHANS_AFTER_SECONDS = 6  # torch gives a worker 5 to end by itself


def sent_parts(loader: Any) -> dict[str, Any]:
    """Return, by name, the attributes of a loader that are sent to its workers."""
    return {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}


class WorkerGroup:
    """The workers of one of torch's iterators, and the first failure among them.

    Its `get` replaces that of the iterator's result queue. So the queue holds the group, and both
    go with the iterator. The thread that iterates calls the group, except that with `pin_memory`
    only torch's pinning thread calls `get`.
    """

    def __init__(self, result_queue: Any, entry: LoaderEntry, count: int, done_event: Any) -> None:
        self.entry, self.pipes = entry, WorkerPipes(entry, count, done_event)
        self._result_queue = weakref.ref(result_queue)
        self._readable: collections.deque[Any] = collections.deque()  # pipes that have data
        self._has_pinning_thread = False

        # What the workers are sent. Forked workers have no payload.
        self.payload: Payload | None = None  # held until the last worker has started
        self.pickling_handlers: dict[type, Any] = {}  # one cache for each worker's own arguments
        self.sent_types = TypeSummary(collections.Counter(), frozenset())
        self.sent_code = CodeVersions()
        self.settings: LoaderSettings | None = None
        self._sent_parts: dict[str, Any] = {}
        self._sent_definitions: list[Any] = []  # batches refer to them, so they must stay alive

        # What has gone wrong.
        self.exceptions = WorkerExceptions()
        self.unsent_object: LocatedProblem | None = None  # whose absence has ended the workers
        self._failure: tuple[type[Exception], str] | None = None

        result_queue.get = self.get
        # Unlike weakref.finalize, this never runs in a forked child.
        multiprocessing.util.Finalize(result_queue, self.pipes.abandon)
        entry.replace_workers()

    @staticmethod
    def of(result_queue: Any) -> WorkerGroup | None:
        """Return the group that has taken over this queue, if any."""
        return getattr(getattr(result_queue, "__dict__", {}).get("get"), "__self__", None)

    def set_payload(self, payload: Payload, parts: dict[str, Any]) -> None:
        """Keep the payload for the workers that have yet to start. It is `parts`, pickled."""
        self.payload, self.sent_types = payload, payload.type_summary
        self._sent_parts, self._sent_definitions = parts, payload.definitions
        self.sent_code = CodeVersions(filter(origins.is_found_by_name, payload.definitions))

    def call_torch(self, method: Callable[[Any], Any], instance: Any) -> Any:
        """Call a method of torch's that waits for these workers, and improve on its errors."""
        __tracebackhide__ = True
        self._raise_if_failed()
        self.pipes.hanging.clear()
        try:
            return method(instance)
        except KeyboardInterrupt:
            child_handle.stop_children(self.pipes.workers)
            raise
        except Exception as error:
            self._raise_if_failed()  # torch would say only "exited unexpectedly"
            if failures.is_timeout(error):
                self.pipes.hanging = failures.explain_timeout(
                    error, self.pipes.workers, self.entry.is_persistent
                )
            raise

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Return the next (task number, batch) from any worker, as `Queue.get` would."""
        if not self._has_pinning_thread:
            self._raise_if_failed()
        try:
            return get_interruptibly(self._next_result, timeout if block else 0)
        except Exception as error:
            if not self._has_pinning_thread or isinstance(error, queue.Empty):
                raise
            # An error would kill the pinning thread, so the thread that iterates raises it instead.
            message = f"A worker's batch could not be received: {describe_error(error)}"
            self._failure = self._failure or (WorkerError, message)
            raise queue.Empty from None

    def patch_pinned_queue(self, pinned: queue.Queue[Any]) -> None:
        """Make the queue of pinned batches raise this group's failure, and answer interrupts.

        With `pin_memory`, the thread that iterates waits on that queue and never calls `get`.
        """
        weak_pinned = weakref.proxy(pinned)

        def next_pinned(seconds: float) -> Any:
            self._raise_if_failed()
            return queue.Queue.get(weak_pinned, timeout=seconds)

        self._has_pinning_thread = True
        vars(pinned)["get"] = lambda timeout=None: get_interruptibly(next_pinned, timeout)

    def was_stopped(self) -> bool:
        """Whether the workers have ended by an error or an interrupt that the user has seen."""
        return bool(self._failure) or any(worker.interrupted for worker in self.pipes.workers)

    def _next_result(self, seconds: float) -> Any:
        result_queue: Any = self._result_queue()
        while True:
            if not self._readable:
                began = time.perf_counter()
                pipes = [result_queue._reader, *self.pipes.open]
                self._readable.extend(system.wait_for(pipes, seconds))
                self.entry.timer.blocked += time.perf_counter() - began
                if not self._readable:
                    self._readable.extend(self.pipes.of_exited_workers())
                if not self._readable:
                    raise queue.Empty
            if (pipe := self._readable.popleft()) is result_queue._reader:
                # Only torch writes to the real queue, to wake its pinning thread at shutdown.
                return type(result_queue).get(result_queue)
            if pipe in self.pipes.open and (batch := self._receive(pipe)):
                return batch.index, batch.content

    def _receive(self, pipe: Any) -> Batch | None:
        """Read one message from a worker. Return None if the worker has ended normally."""
        worker, channel = self.pipes.open[pipe]
        try:
            if worker.returncode is not None and not channel.pipe.poll():
                raise EOFError
            packet = channel.receive()
        except (EOFError, OSError) as error:
            self._handle_closed_pipe(worker, channel, error)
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
            self._handle_failed_batch(worker, message.cause)
        assert isinstance(message, Batch)
        if torch_private.ERROR_IN_WORKER.is_type_of(message.content):
            summary = self.exceptions.receive(message.content)
            worker.entry.error = worker.entry.error or summary  # later errors may follow from it
        return message

    def _handle_failed_batch(self, worker: Child, cause: LocatedProblem | str) -> NoReturn:
        """Fail because a worker has used a placeholder, or could not pickle its batch."""
        if isinstance(cause, LocatedProblem):
            # The fix is written here, where the real object and the user's source are.
            fix = fixes.by_origin(self._sent_parts, [cause.problem]).get(cause.problem.origin)
            cause = self.unsent_object = cause.with_fix(fix)
        worker.entry.error = str(cause)
        self._fail(NotShippableError, f"{cause}\n\nThis happened in {worker}.")

    def _handle_closed_pipe(self, worker: Child, channel: Channel, error: Exception) -> None:
        """Wait for the worker to end, and fail unless it has ended normally."""
        del self.pipes.open[channel.pipe]
        channel.close()
        if not worker.await_end(10):
            self._fail(
                WorkerError,
                f"Batches from {worker} could not be received ({error!r}). Start a new loop over "
                "the loader.",
            )
        if worker.error:
            if worker.failed_to_load and not this_process.settings.read("strict"):
                # Prefer a final problem, since a single one rules out the fallback.
                self.unsent_object = max(worker.failed_to_load, key=lambda p: p.problem.is_final)
            self._fail(WorkerError, worker.error)
        if worker.interrupted or worker.signalled:
            self._fail(
                WorkerError,
                f"{worker} was interrupted, so this iterator cannot go on. Start a new loop over "
                "the loader.",
            )

    def _fail(self, error_type: type[Exception], message: str) -> NoReturn:
        """Stop all workers, and raise this error now and at each later request for a batch."""
        self._failure = error_type, message
        child_handle.stop_children(self.pipes.workers)
        self.pipes.prepare_for_join()
        raise error_type(message) from None

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure[0](self._failure[1]) from None


class WorkerPipes(ChildGroup):
    """A group's workers and their pipes.

    Each running `Child` refers to this object and not to the `WorkerGroup`, so that it keeps
    neither the group nor the dataset alive.
    """

    def __init__(self, entry: LoaderEntry, count: int, done_event: Any) -> None:
        self.workers: list[Child] = []
        self.open: dict[Any, tuple[Child, Channel]] = {}  # by the pipe to wait on
        self.hanging: list[Child] = []  # set if the last wait for a batch timed out
        self._entry, self._count, self._done_event = entry, count, done_event

    def add(self, child: Child) -> None:
        assert child.results is not None
        self.workers.append(child)
        self._entry.add_worker(child.entry)
        self.open[child.results.pipe] = child, child.results
        if len(self.workers) == self._count:  # the event will not be pickled again
            _mirror_locally(self._done_event)
            self._done_event = None

    def of_exited_workers(self) -> list[Any]:
        """Return the pipes whose workers have exited.

        Such a pipe need not become readable, since a worker's own child may still hold it open.
        """
        pipes = list(self.open.items())
        return [pipe for pipe, (worker, _) in pipes if worker.returncode is not None]

    def prepare_for_join(self) -> None:
        """Close the pipes, since a worker may be blocked on a batch that nobody will read.

        torch joins its workers only when it shuts them down.
        """
        pipes, self.open = self.open, {}
        for _, channel in pipes.values():
            channel.close()
        while self.hanging:
            self.hanging.pop().kill()  # torch would wait 5 s for each

    def abandon(self) -> None:
        """End the workers once their iterator has gone. A half-built iterator does not end them."""
        workers, self.workers, self._done_event = self.workers, [], None
        self.prepare_for_join()
        for worker in workers:
            if worker.returncode is None:
                worker.listener.call_soon(worker.kill, _KILL_ORPHANS_AFTER_SECONDS)


def _mirror_locally(event: Any) -> None:
    """Make a multiprocessing Event answer `is_set` from a flag in this process.

    On Windows and macOS, a set event looks clear to the loader while a worker is reading it.
    """
    # `set_both` uses a twin, since a cycle would hold the event's semaphores until a collection.
    local, twin = threading.Event(), object.__new__(type(event))
    vars(twin).update(vars(event))

    def set_both() -> None:
        local.set()
        twin.set()

    event.set, event.is_set = set_both, local.is_set
