"""Runs torch's own worker loop, with queues that note progress and send batches our way."""

from __future__ import annotations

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
from nbsafeloader.loaders.batch_memory import BatchMemory, UnreadBatches
from nbsafeloader.loaders.batches import SHARED_FROM_BYTES, ResultPickler
from nbsafeloader.loaders.sample_tracker import SampleTracker
from nbsafeloader.payload import messages
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.protocol import Batch, BatchFailed
from nbsafeloader.status.shared_status import SharedStatus

_NOT_BATCHES = (torch_private.ERROR_IN_WORKER, torch_private.END_OF_DATA)
_CHECK_SECONDS = 0.25


def run(
    loop: Callable[..., None],
    common: dict[str, Any],
    own: dict[str, Any],
    channel: Channel,
    status: SharedStatus,
) -> None:
    job, memory = job_state.current(), BatchMemory()
    packer, samples = ResultPickler(memory), SampleTracker(status, common["collate_fn"])
    outlet = _Outlet(channel.closed_in_forks(), status, packer, samples, job.is_spawned)

    def on_idle() -> None:
        memory.release()
        outlet.unread.forget_read()

    tasks = _Tasks(own["index_queue"], own["done_event"], status, on_idle)

    def init(worker_id: int) -> None:
        status.log_crashes()  # torch has just put its own handlers in place of ours
        if common["worker_init_fn"] is not None:
            status.enter("initializing")
            try:
                common["worker_init_fn"](worker_id)
            except Exception:
                job.report_set_up(has_failed=True)
                samples.note_failed_init()
                raise
        if not job.deferred_plugins:  # or else the first batch counts as set-up too
            job.report_set_up(has_failed=False)
        status.enter("reading")  # an IterableDataset's __iter__ comes next
        status.begin_epoch()

    with Patches() as patches:
        if job.is_spawned:
            system.keep_freed_memory()
            patches.set(job, "report_placeholder_use", outlet.fail)
            _collate_where_batches_are_sent_from(packer, patches)
        samples.follow(common["dataset"], patches)
        patches.callback(_forget_worker_info)
        patches.callback(memory.release)
        patches.callback(outlet.unread.release)
        patches.callback(outlet.close)
        torch_private.run_worker_loop(
            loop,
            common["dataset"],
            **{**own, "index_queue": tasks, "done_event": tasks},
            collate_fn=samples.collate,
            init_fn=init,
            data_queue=outlet,
        )
        if tasks.dismissed:
            status.enter("finished")
        else:  # the loop swallows KeyboardInterrupt
            status.record_interrupt()


class _Tasks:
    """Plays both the worker's queue of indices and the loader's done event."""

    def __init__(
        self, indices: Any, done: Any, status: SharedStatus, on_idle: Callable[[], None]
    ) -> None:
        self._indices, self._done, self._status, self._on_idle = indices, done, status, on_idle
        self.dismissed = False
        self._job, self._is_first = job_state.current(), True

    def get(self, timeout: float | None = None) -> Any:
        self._status.enter("waiting")
        if self._is_first and self._job.first_task and self._job.is_spawned:
            task = pickle.loads(self._job.first_task)
        elif system.wait_for([self._indices._reader], _CHECK_SECONDS):
            task = self._indices.get()
        else:
            self._on_idle()  # we are ahead, or between epochs
            # A loader that is garbage collected cannot send its last word, and would wait 5 s.
            if not self.is_set():
                raise queue.Empty
            task = None
        self._status.enter("reading")
        self.dismissed = task is None
        if self._is_first:
            self._is_first = False
            self._keep_for_a_second_start(task)
        return task

    def _keep_for_a_second_start(self, task: Any) -> None:
        self._job.first_task = None
        with contextlib.suppress(Exception):  # indices may be of any class
            self._job.first_task = pickle.dumps(task) if self._job.deferred_plugins else None
        if not (type(task) is tuple and self._job.first_task):
            self._job.report_set_up(has_failed=False)

    def is_set(self) -> bool:
        """Event.is_set() takes a lock. A worker killed while holding it would hang the parent.

        Without the lock, a set event looks clear while another process is reading it. That only
        delays the end, except at the loader's last word, where torch asserts that it is set.
        """
        return self.dismissed or not self._done._flag._semlock._is_zero()


class _Outlet:
    """Plays the loader's result queue. It never blocks the worker: a thread writes to the pipe."""

    def __init__(
        self,
        channel: Channel,
        status: SharedStatus,
        packer: ResultPickler,
        samples: SampleTracker,
        is_spawned: bool,
    ) -> None:
        self._channel, self._status, self._packer, self._samples = channel, status, packer, samples
        self._is_spawned, self._failed = is_spawned, False
        self.unread = UnreadBatches(status)
        self._signs = [kind.find() for kind in _NOT_BATCHES]
        self._waiting: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = concurrency.HiddenThread(self._send_all)

    def put(self, item: tuple[Any, Any]) -> None:
        job_state.current().report_set_up(has_failed=False)
        batch = Batch(*item)
        if not isinstance(batch.index, int):  # a persistent worker is told of a new epoch
            self._status.begin_epoch()
        elif type(batch.content) not in self._signs:
            self._status.enter("sending")
            self._status.count_batch()
        elif torch_private.ERROR_IN_WORKER.is_type_of(batch.content):
            self._samples.blame(batch.content)
        if not self._is_spawned:
            self._waiting.put(lambda: self._send_as_stock(batch))
            return
        try:
            data, packed = self._packer.dumps(batch, {"batch": batch.content})
        except NotShippableError as error:
            self.fail(str(error))
        else:
            self.unread.add(packed.shared_storages)
            self._waiting.put(
                lambda: self._channel.send_pickled(data, packed.outgoing_handles.numbers)
            )

    def fail(self, cause: LocatedProblem | str) -> None:
        if not self._failed:
            self._failed = True
            self._waiting.put(lambda: self._channel.send(BatchFailed(cause)))

    def cancel_join_thread(self) -> None:
        """Part of the interface of a Queue. Closing never waits for long."""

    def close(self) -> None:
        self._waiting.put(None)
        if self._is_spawned:
            self._thread.join(1)

    def _send_as_stock(self, batch: Batch) -> None:
        try:
            data = ForkingPickler.dumps(batch)
        except Exception as error:
            roots = {"batch": batch.content}
            self.fail(str(messages.explain_failure(roots, error, self._packer.definition_payloads)))
        else:
            self._channel.send_pickled(data)

    def _send_all(self) -> None:
        try:
            while send := self._waiting.get():
                send()
                del send
                concurrency.hide_current_thread()
        except OSError:  # the loader has shut down, or must not wait for this batch
            self._channel.close()


def _collate_where_batches_are_sent_from(packer: ResultPickler, patches: Patches) -> None:
    """torch would stack every tensor into shared memory, which only pays for large ones."""
    import torch

    table, stock = torch_private.COLLATE_TABLE.find(), torch_private.COLLATE_TENSORS.find()

    def stack(batch: Any, **options: Any) -> Any:
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return stock(batch, **options)  # which refuses, in torch's words
        size = first.nbytes * len(batch)
        is_large = size >= SHARED_FROM_BYTES and type(first) is torch.Tensor and first.is_cpu
        if is_large and (storage := packer.new_storage(size)) is not None:
            return torch.stack(batch, out=first.new_empty(0).set_(storage).view(-1, *first.shape))
        # torch stacks into a contiguous tensor of the first sample's dtype, which autograd refuses.
        # Naming `out` doubles the time, so do that only where it makes a difference.
        stacked = torch.stack(batch)
        if stacked.dtype is first.dtype and not stacked.requires_grad:
            return stacked.contiguous()
        return torch.stack(batch, out=first.new_empty(stacked.shape))

    if stock and table and table.get(torch.Tensor) is stock:
        patches.set_item(table, torch.Tensor, stack)


def _forget_worker_info() -> None:
    """It holds the dataset, and a kept interpreter must not."""
    torch_private.WORKER_INFO.clear(sys.modules.get(torch_private.WORKER_INFO.module))
