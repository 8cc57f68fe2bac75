"""In a worker: run torch's own worker loop, with our queues in place of its queues.

Ours record the worker's state for the status panel, and send each batch through the worker's pipe.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import queue
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from nbsafeloader.base import concurrency, torch_private
from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.loaders.batches import SHARED_FROM_BYTES, BatchMemory, ResultPickler
from nbsafeloader.loaders.sample_tracker import SampleTracker
from nbsafeloader.payload import messages
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.protocol import Batch, BatchFailed
from nbsafeloader.status.shared_status import SharedStatus

# What torch's loop may send in place of a batch.
_MARKER_TYPES = (torch_private.ERROR_IN_WORKER, torch_private.END_OF_DATA)
_IDLE_AFTER_SECONDS = 0.25


def run(
    loop: Callable[..., None],
    common: dict[str, Any],
    own: dict[str, Any],
    channel: Channel,
    status: SharedStatus,
) -> None:
    """Be one DataLoader worker until the loader ends. This is the target of the worker's Process.

    `loop` is torch's `_worker_loop`. `common` has the dataset, collate_fn and worker_init_fn, and
    `own` has the loop's other arguments.
    """
    job, memory = job_state.current(), BatchMemory()
    pickler, tracker = ResultPickler(memory), SampleTracker(status, common["collate_fn"])
    results = _ResultQueue(channel.closed_in_forks(), status, pickler, tracker, job.is_spawned)

    def on_idle() -> None:
        memory.release()
        results.unread.forget_read()

    tasks = _IndexQueue(own["index_queue"], own["done_event"], status, on_idle)

    def init(worker_id: int) -> None:
        status.log_crashes()  # torch has just put its own signal handlers in place of ours
        if common["worker_init_fn"] is not None:
            status.enter("initializing")
            try:
                common["worker_init_fn"](worker_id)
            except Exception:
                job.report_set_up(has_failed=True)
                tracker.has_init_failed = True
                raise
        if not job.deferred_plugins:  # otherwise the first batch counts as set-up too
            job.report_set_up(has_failed=False)
        status.enter("reading")  # an IterableDataset's __iter__ comes next
        status.begin_epoch()

    with Patches() as patches:
        if job.is_spawned:
            system.keep_freed_memory()
            patches.set(job, "report_placeholder_use", results.send_failure)
            _patch_tensor_collation(pickler, patches)
        tracker.install(common["dataset"], patches)
        info = torch_private.WORKER_INFO  # it would keep the dataset alive in a reused interpreter
        patches.callback(lambda: info.clear(sys.modules.get(info.module)))
        patches.callback(memory.release)
        patches.callback(results.unread.release)
        patches.callback(results.close)
        torch_private.run_worker_loop(
            loop,
            common["dataset"],
            **{**own, "index_queue": tasks, "done_event": tasks},
            collate_fn=tracker.collate,
            init_fn=init,
            data_queue=results,
        )
        if tasks.has_ended:
            status.enter("finished")
        else:  # torch's loop has swallowed a KeyboardInterrupt
            status.record_interrupt()


class _IndexQueue:
    """Wraps both the `index_queue` and the `done_event` of torch's loop.

    A task is a task number with the indices of one batch. The task None tells the worker to end.
    """

    def __init__(
        self, index_queue: Any, done_event: Any, status: SharedStatus, on_idle: Callable[[], None]
    ) -> None:
        self._queue, self._done_event = index_queue, done_event
        self._status, self._on_idle = status, on_idle
        self._job, self._is_first = job_state.current(), True
        self.has_ended = False

    def get(self, timeout: float | None = None) -> Any:
        """Return the next task. `timeout` is ignored: torch asks again after `queue.Empty`."""
        self._status.enter("waiting")
        if self._is_first and self._job.first_task and self._job.is_spawned:
            task = pickle.loads(self._job.first_task)  # an earlier try took it from the queue
        elif system.wait_for([self._queue._reader], _IDLE_AFTER_SECONDS):
            task = self._queue.get()
        else:
            self._on_idle()  # this worker is ahead of the training loop, or between epochs
            # A loader that is being garbage collected cannot send None, and would wait 5 s for us.
            if not self.is_set():
                raise queue.Empty
            task = None
        self._status.enter("reading")
        self.has_ended = task is None
        if self._is_first:
            self._is_first = False
            self._save_for_restart(task)
        return task

    def is_set(self) -> bool:
        """Whether the loader is shutting down, read without the lock that `Event.is_set` takes.

        A worker that was killed while it held that lock would hang the parent. Without the lock, a
        set event looks clear while another process is reading it. That only delays the end, except
        after the task None, where torch asserts that the event is set.
        """
        return self.has_ended or not self._done_event._flag._semlock._is_zero()

    def _save_for_restart(self, task: Any) -> None:
        """Keep the first task, if this worker may yet be restarted with plug-ins that it lacks."""
        self._job.first_task = None
        with contextlib.suppress(Exception):  # indices may be of any class
            self._job.first_task = pickle.dumps(task) if self._job.deferred_plugins else None
        if not (type(task) is tuple and self._job.first_task):
            self._job.report_set_up(has_failed=False)


class _ResultQueue:
    """The `data_queue` for torch's loop. A thread writes to the pipe, so `put` never waits."""

    def __init__(
        self,
        channel: Channel,
        status: SharedStatus,
        pickler: ResultPickler,
        tracker: SampleTracker,
        is_spawned: bool,
    ) -> None:
        self._channel, self._status = channel, status
        self._pickler, self._tracker = pickler, tracker
        self._is_spawned, self._has_failed = is_spawned, False
        self.unread = _UnreadBatches(status)
        self._marker_types = [name.find() for name in _MARKER_TYPES]
        self._pending: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = concurrency.HiddenThread(self._send_pending)

    def put(self, item: tuple[Any, Any]) -> None:
        job_state.current().report_set_up(has_failed=False)
        batch = Batch(*item)
        if not isinstance(batch.index, int):  # a persistent worker acknowledges a new epoch
            self._status.begin_epoch()
        elif type(batch.content) not in self._marker_types:
            self._status.enter("sending")
            self._status.count_batch()
        elif torch_private.ERROR_IN_WORKER.is_type_of(batch.content):
            self._tracker.annotate(batch.content)
        if not self._is_spawned:
            self._pending.put(lambda: self._send_with_stock_pickler(batch))
            return
        try:
            data, destination = self._pickler.dumps(batch, {"batch": batch.content})
        except NotShippableError as error:
            self.send_failure(str(error))
        else:
            self.unread.add(destination.shared_storages)
            self._pending.put(
                lambda: self._channel.send_pickled(data, destination.outgoing_handles.numbers)
            )

    def send_failure(self, cause: LocatedProblem | str) -> None:
        """Tell the parent that a placeholder was used, or that a batch cannot be pickled.

        This arrives ahead of the batch, even if the dataset swallows the placeholder's error.
        """
        if not self._has_failed:
            self._has_failed = True
            self._pending.put(lambda: self._channel.send(BatchFailed(cause)))

    def cancel_join_thread(self) -> None:
        """Do nothing, since `close` never waits for long. torch calls this on a real Queue."""

    def close(self) -> None:
        self._pending.put(None)
        if self._is_spawned:
            self._thread.join(1)

    def _send_with_stock_pickler(self, batch: Batch) -> None:
        """Send a forked worker's batch, which is pickled exactly as it would be without us."""
        try:
            data = ForkingPickler.dumps(batch)
        except Exception as error:
            roots = {"batch": batch.content}
            explained = messages.explain_failure(roots, error, self._pickler.definition_payloads)
            self.send_failure(str(explained))
        else:
            self._channel.send_pickled(data)

    def _send_pending(self) -> None:
        try:
            while send := self._pending.get():
                send()
                del send  # it holds the batch's memory
                concurrency.hide_current_thread()
        except OSError:  # the loader has shut down, or else must not wait for this batch
            self._channel.close()


class _UnreadBatches:
    """Frees batches in named shared memory, as on Windows and macOS, that the parent never read.

    torch counts a reference for the receiver in advance, and only unpickling the batch gives it
    back. Only the worker's main thread calls this class.
    """

    def __init__(self, status: SharedStatus) -> None:
        self._status, self._sent = status, 0
        self._waiting: collections.deque[tuple[int, Any]] = collections.deque()

    def add(self, storages: list[Any]) -> None:
        """Record the shared storages of a batch. Call it for every batch that is sent, in order."""
        self._sent += 1
        torch = sys.modules["torch"]
        if storages and torch.multiprocessing.get_sharing_strategy() == "file_system":
            self._waiting.extend((self._sent, storage) for storage in storages)
        self.forget_read()

    def forget_read(self) -> None:
        while self._waiting and self._waiting[0][0] <= self._status.batches_read:
            self._waiting.popleft()

    def release(self) -> None:
        """Give back the references of all unread batches, as the worker ends.

        That is safe because a loader stops reading before it ends a worker.
        """
        self.forget_read()
        while self._waiting and (decref := torch_private.SHARED_DECREF.find()):
            decref(self._waiting.pop()[1])


def _patch_tensor_collation(pickler: ResultPickler, patches: Patches) -> None:
    """Make `default_collate` stack large tensors, and only those, straight into shared memory.

    In a worker, torch would stack every tensor there, which is slower for small ones.
    """
    import torch

    table, stock = torch_private.COLLATE_TABLE.find(), torch_private.COLLATE_TENSORS.find()

    def stack(batch: Any, **options: Any) -> Any:
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return stock(batch, **options)  # which raises torch's usual error
        size = first.nbytes * len(batch)
        is_large = size >= SHARED_FROM_BYTES and type(first) is torch.Tensor and first.is_cpu
        if is_large and (storage := pickler.new_storage(size)) is not None:
            return torch.stack(batch, out=first.new_empty(0).set_(storage).view(-1, *first.shape))
        # torch stacks into a contiguous `out` of the first sample's dtype, which autograd refuses.
        # Passing `out` doubles the time, so do that only where it changes the result.
        stacked = torch.stack(batch)
        if stacked.dtype is first.dtype and not stacked.requires_grad:
            return stacked.contiguous()
        return torch.stack(batch, out=first.new_empty(stacked.shape))

    if stock and table and table.get(torch.Tensor) is stock:
        patches.set_item(table, torch.Tensor, stack)
