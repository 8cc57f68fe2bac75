"""The parent's end of one set of workers. It answers for the loader's result queue.

Each worker has a pipe of its own. So one that is killed while it writes cannot block the others
or the reader, and its end is noticed at once.
"""

from __future__ import annotations

import collections
import contextlib
import queue
import time
import weakref
from typing import Any, NoReturn

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError, WorkerError, say
from nbsafeloader.base.patches import ignore
from nbsafeloader.base.system import system
from nbsafeloader.objects import origins
from nbsafeloader.processes.channel import Channel, load
from nbsafeloader.processes.parent import child
from nbsafeloader.processes.parent.child import Child
from nbsafeloader.shipping.parcel import Parcel
from nbsafeloader.status.board import LoaderEntry

_SHOWN_ERROR_LINES = 6
_SLICE_SECONDS = 0.2  # Windows does not interrupt a wait


class WorkerGroup:
    def __init__(self, results: Any, status: LoaderEntry) -> None:
        self.status = status
        self.children: list[Child] = []
        self.parcel: Parcel | None = None  # until the last worker has started
        self.failure: tuple[type[Exception], str] | None = None
        self._results = weakref.ref(results)
        self._sources: dict[Any, tuple[Child, Channel]] = {}
        self._ready: collections.deque[Any] = collections.deque()
        self._definitions: list[Any] = []
        self._named: list[tuple[Any, Any]] = []
        results.get = self.get
        status.workers, status.sent_bytes = [], None

    @staticmethod
    def of(results: Any) -> WorkerGroup | None:
        return getattr(getattr(results, "__dict__", {}).get("get"), "__self__", None)

    def share(self, parcel: Parcel) -> None:
        self.parcel, self.status.sent_bytes = parcel, parcel.size
        self._definitions = parcel.definitions  # batches name them, so they must stay alive
        self._named = [
            (definition, getattr(definition, "__code__", None))
            for definition in parcel.definitions
            if origins.found_by_name(definition)
        ]

    def add(self, worker: Child, channel: Channel) -> None:
        self.children.append(worker)
        self.status.workers.append(worker.entry)
        self._sources[channel.pipe] = self._sources[worker.sentinel] = worker, channel
        # A loader joins its workers only to shut down. One may be blocked on a batch for us.
        close = weakref.WeakMethod(self._close)
        worker.on_join = lambda: (close() or ignore)()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        deadline = time.monotonic() + (float("inf") if timeout is None and block else timeout or 0)
        results: Any = self._results()
        while True:
            self.raise_failure()
            if not self._ready:
                left = min(deadline - time.monotonic(), _SLICE_SECONDS)
                self._ready.extend(system.wait_for([results._reader, *self._sources], max(left, 0)))
                if not self._ready and left <= 0:
                    raise queue.Empty
            elif (source := self._ready.popleft()) is results._reader:
                return type(results).get(results)  # the loader wakes its own pinning thread so
            elif source in self._sources and (item := self._read(source)) is not None:
                return item

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure[0](self.failure[1]) from None

    def was_stopped(self) -> bool:
        """Whether the workers have ended in a way that the user already knows of."""
        return bool(self.failure) or any(worker.interrupted for worker in self.children)

    def stop(self) -> None:
        child.stop(self.children)

    def warn_if_stale(self) -> None:
        stale = [
            definition.__qualname__
            for definition, code in self._named
            if _is_redefined(definition, code)
        ]
        if stale:
            self._named = []
            names = ", ".join(dict.fromkeys(name.partition(".")[0] for name in stale))
            say(
                f"the persistent workers of {self.status.name} still run the earlier {names}. "
                "Build the DataLoader again to use the new code."
            )

    def _read(self, source: Any) -> Any:
        worker, channel = self._sources[source]
        try:
            if source is not channel.pipe and not channel.pipe.poll():
                raise EOFError
            raw = channel.receive_raw()
        except (EOFError, OSError) as error:
            return self._ended(worker, channel, error)
        try:
            item = load(raw)
        except Exception:
            if worker.await_end(1) and worker.error:  # it died before we had all of its batch
                self._fail(WorkerError, worker.error)
            raise
        if isinstance(item, str):
            worker.entry.error = item
            self._fail(NotShippableError, f"{item}\nThis happened in {worker}.")
        if torch_private.ERROR_IN_WORKER.is_type_of(item[1]):  # torch raises it in its turn
            item[1].exc_type = _taking_a_message(item[1].exc_type)
            worker.entry.error = "\n".join(item[1].exc_msg.splitlines()[-_SHOWN_ERROR_LINES:])
        return item

    def _ended(self, worker: Child, channel: Channel, error: Exception) -> None:
        del self._sources[channel.pipe], self._sources[worker.sentinel]
        channel.close()
        if not worker.await_end(10):
            self._fail(WorkerError, f"Batches from {worker} cannot be read: {error!r}.")
        if worker.error:
            self._fail(WorkerError, worker.error)
        if worker.interrupted or worker.signalled:
            self._fail(WorkerError, f"{worker} was interrupted. Iterate over the loader anew.")

    def _fail(self, kind: type[Exception], message: str) -> NoReturn:
        self.failure = kind, message
        self.stop()
        self._close()
        raise kind(message) from None

    def _close(self) -> None:
        sources, self._sources = self._sources, {}
        for _, channel in sources.values():
            channel.close()


def _is_redefined(definition: Any, code: Any) -> bool:
    now = origins.look_up(definition.__module__, definition.__qualname__)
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
