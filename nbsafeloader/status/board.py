"""Who is running now, who ran last, and who is watching."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time
import weakref
from typing import Any, Protocol

from nbsafeloader.status.entries import ChildEntry, LoaderEntry
from nbsafeloader.status.records import Snapshot, Worker

_FINISHED_LOADERS_KEPT = 4
_LIVE_VIEWERS = 3  # older ones stay as they were
_REFRESH_SECONDS = 0.5


class Viewer(Protocol):
    def show(self, snapshot: Snapshot) -> None: ...


class _Starting(threading.local):
    loader: LoaderEntry | None = None  # whose iterator this thread made last
    owner: weakref.ref[Any] | None = None  # the DataLoader itself


class Board:
    """One process's loaders and ranks. The Supervisor owns it.

    Threads that start children replace its lists whole, so any other may read them at any time.
    """

    def __init__(self) -> None:
        self.starting = _Starting()
        self.viewers: collections.deque[Viewer] = collections.deque(maxlen=_LIVE_VIEWERS)
        self._entries: dict[int, LoaderEntry] = {}  # by the id of a loader that is alive
        self._loaders: list[LoaderEntry] = []
        self._ranks: list[ChildEntry] = []
        self._painter: threading.Thread | None = None

    def entry_of(self, loader: Any) -> LoaderEntry:
        """A new one has no name yet."""
        if id(loader) not in self._entries:
            self._entries[id(loader)] = LoaderEntry("")
            weakref.finalize(loader, self._entries.pop, id(loader), None)
        return self._entries[id(loader)]

    def add_loader(self, entry: LoaderEntry) -> None:
        loaders = list(dict.fromkeys([*self._loaders, entry]))
        finished = [each for each in loaders if all(worker.ended for worker in each.workers)]
        old = finished[:-_FINISHED_LOADERS_KEPT]
        self._loaders = [each for each in loaders if each is entry or each not in old]

    def add_rank(self, entry: ChildEntry) -> None:
        replaced = [each for each in self._ranks if each.ended and each.rank == entry.rank]
        is_new_run = replaced and all(each.ended for each in self._ranks)
        kept = [] if is_new_run else [each for each in self._ranks if each not in replaced]
        self._ranks = [*kept, entry]

    def snapshot(self) -> Snapshot:
        ranks = tuple((rank.record(None), _as_seen_from_above(rank)) for rank in self._ranks)
        return Snapshot(tuple(loader.record() for loader in self._loaders), ranks)

    def add_viewer(self, viewer: Viewer) -> None:
        self.viewers.append(viewer)
        if not (self._painter and self._painter.is_alive()):
            self._painter = threading.Thread(None, self._paint, "nbsafeloader-panel", daemon=True)
            self._painter.start()

    def refresh_viewers(self) -> None:
        if viewers := list(self.viewers):
            snapshot = self.snapshot()
            for viewer in viewers:
                viewer.show(snapshot)

    def _paint(self) -> None:
        while self.viewers:
            time.sleep(_REFRESH_SECONDS)
            self.refresh_viewers()


def _as_seen_from_above(rank: ChildEntry) -> Snapshot:
    def adopt(worker: Worker) -> Worker:
        over = rank.ended and worker.state != "failed"
        state, stuck_at = ("finished", None) if over else (worker.state, worker.stuck_at)
        return dataclasses.replace(worker, rank=rank.rank, state=state, stuck_at=stuck_at)

    loaders = tuple(
        dataclasses.replace(loader, workers=tuple(map(adopt, loader.workers)))
        for loader in rank.below.loaders
    )
    return Snapshot(loaders, rank.below.ranks)
