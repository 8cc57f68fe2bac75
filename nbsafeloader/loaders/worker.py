"""Runs torch's own worker loop, with queues that note progress and send batches our way."""

from __future__ import annotations

import pickle
import queue
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import session
from nbsafeloader.loaders import batches
from nbsafeloader.memory import recycling
from nbsafeloader.memory.handles import Handles
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import runner, uplink
from nbsafeloader.shipping import messages
from nbsafeloader.shipping.standins import tripwires
from nbsafeloader.status.shared_status import SharedStatus

_NOT_BATCHES = (torch_private.ERROR_IN_WORKER, torch_private.END_OF_DATA)
_CHECK_SECONDS = 0.25


def run(
    loop: Callable[..., None], common: dict[str, Any], own: dict[str, Any], channel: Channel
) -> None:
    status = uplink.current[0].status
    assert status is not None
    outlet, done = _Outlet(channel.kept_from_forks(), status), _Done(own["done_event"])
    tasks = _Tasks(own["index_queue"], done, status)
    user_init = common["worker_init_fn"]

    def init(worker_id: int) -> None:
        runner.log_crashes()  # torch has just put its own handlers in place of ours
        if user_init is not None:
            user_init(worker_id)

    with Patches() as patches:
        if session.spawned:
            patches.set(tripwires, "report", outlet.fail)
            _collate_where_batches_are_sent_from(patches)
        patches.on_undo(_forget_worker_info)
        patches.on_undo(recycling.release)
        patches.on_undo(outlet.close)
        torch_private.run_worker_loop(
            loop,
            common["dataset"],
            **{**own, "index_queue": tasks, "done_event": done},
            collate_fn=common["collate_fn"],
            init_fn=init,
            data_queue=outlet,
        )
        # The loop swallows KeyboardInterrupt.
        status.enter("finished" if tasks.dismissed else "interrupted")


class _Tasks:
    def __init__(self, indices: Any, done: _Done, status: SharedStatus) -> None:
        self._indices, self._done, self._status = indices, done, status
        self.dismissed = False

    def get(self, timeout: float | None = None) -> Any:
        self._status.enter("waiting")
        try:
            task = self._indices.get(timeout=_CHECK_SECONDS)
        except queue.Empty:
            # A loader that is garbage collected cannot send its last word, and would wait 5 s.
            if not self._done.is_set():
                raise
            task = None
        self._status.enter("loading")
        self.dismissed = self._done.confirmed = task is None
        return task


class _Done:
    """Event.is_set() takes a lock. A worker killed while holding it would hang the parent.

    Without the lock, a set event looks clear while another process is reading it. That only
    delays the end, except at the loader's last word, where torch asserts that it is set.
    """

    def __init__(self, event: Any) -> None:
        self._event, self.confirmed = event, False

    def is_set(self) -> bool:
        return self.confirmed or not self._event._flag._semlock._is_zero()


class _Outlet:
    """Never blocks the worker: a thread writes to the pipe."""

    def __init__(self, channel: Channel, status: SharedStatus) -> None:
        self._channel, self._status = channel, status
        self._waiting: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._failed = False
        self._model = batches.ResultPickler(None)
        self._thread = threading.Thread(target=self._send_all, daemon=True)
        self._thread.start()

    def put(self, item: tuple[Any, Any]) -> None:
        index, batch = item
        if isinstance(index, int) and not any(kind.is_type_of(batch) for kind in _NOT_BATCHES):
            self._status.count_batch()
        if not session.spawned:
            self._waiting.put(lambda: self._send_as_stock(item))
            return
        envelope = Handles()
        pickler = batches.ResultPickler(envelope, like=self._model)
        try:
            data = pickler.pack(item, {"batch": batch})
        except NotShippableError as error:
            self.fail(str(error))
        else:
            self._waiting.put(lambda: self._send(data, envelope, pickler))

    def fail(self, message: str) -> None:
        if not self._failed:
            self._failed = True
            self._waiting.put(lambda: self._channel.send_raw(pickle.dumps(message), []))

    def cancel_join_thread(self) -> None:
        """Part of the interface of a Queue. Closing never waits for long."""

    def close(self) -> None:
        self._waiting.put(None)
        if session.spawned:
            self._thread.join(1)

    def _send(self, data: bytes, envelope: Handles, _owner: object) -> None:
        """`_owner` holds the shared memory open until its descriptors have gone."""
        self._channel.send_raw(data, envelope.numbers)

    def _send_as_stock(self, item: tuple[Any, Any]) -> None:
        try:
            data = ForkingPickler.dumps(item)
        except Exception as error:
            self.fail(str(messages.explain_failure({"batch": item[1]}, error)))
        else:
            self._channel.send_raw(data, [])

    def _send_all(self) -> None:
        try:
            while send := self._waiting.get():
                send()
                del send
        except OSError:  # the loader has shut down, or must not wait for this batch
            self._channel.close()


def _collate_where_batches_are_sent_from(patches: Patches) -> None:
    """torch would stack every tensor into shared memory, which only pays for large ones."""
    import torch

    table, stock = torch_private.COLLATE_TABLE.find(), torch_private.COLLATE_TENSORS.find()

    def stack(batch: Any, **options: Any) -> Any:
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return stock(batch, **options)  # which refuses, in torch's words
        size = first.nbytes * len(batch)
        if size < batches.SHARED_FROM_BYTES or type(first) is not torch.Tensor or not first.is_cpu:
            return torch.stack(batch)
        if (storage := batches.new_shared_storage(size)) is None:
            return torch.stack(batch)
        return torch.stack(batch, out=first.new_empty(0).set_(storage).view(-1, *first.shape))

    if stock and table and table.get(torch.Tensor) is stock:
        patches.set_item(table, torch.Tensor, stack)


def _forget_worker_info() -> None:
    """It holds the dataset, and a kept interpreter must not."""
    torch_private.WORKER_INFO.clear(sys.modules.get(torch_private.WORKER_INFO.module))
