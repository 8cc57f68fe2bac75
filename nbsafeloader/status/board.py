"""The status board: the loaders and ranks that a process runs or has run, and the open panels."""

from __future__ import annotations

import dataclasses
import threading
import time
import weakref
from operator import attrgetter
from typing import Any, Protocol

from nbsafeloader.base.stable_names import add_old_names
from nbsafeloader.base.this_process import this_process
from nbsafeloader.status.child_entry import ChildEntry
from nbsafeloader.status.frames import name_cells
from nbsafeloader.status.loader_entry import LoaderEntry
from nbsafeloader.status.records import HotLine, LoaderFigures, StatusSnapshot, Worker

add_old_names(__name__)

_FINISHED_LOADERS_KEPT = 8
_LIVE_VIEWERS = 3  # older panels stop updating
_REFRESH_SECONDS = 0.5


class Viewer(Protocol):
    """A live panel. The board shows it a new snapshot twice a second, until it retires."""

    def show(self, snapshot: StatusSnapshot, cell_has_ended: bool) -> None: ...

    def retire(self) -> None: ...


class _BeingStarted(threading.local):
    """The loader or the ranks whose processes this thread is starting."""

    loader: LoaderEntry | None = None  # of the DataLoader whose iterator this thread made last
    owner: weakref.ref[Any] | None = None  # that DataLoader itself
    ranks: int = 1  # how many ranks are starting together


class StatusBoard:
    """The entries of one process's loaders and ranks, and the viewers that show them.

    The Supervisor owns it, so it lasts as long as the process is a parent. Threads that start
    children replace its lists whole, so any other thread may read them at any time. Its own thread
    redraws the viewers, for as long as there are any.
    """

    def __init__(self) -> None:
        self.starting = _BeingStarted()
        self.viewers: list[Viewer] = []
        self.failed_sample: Any = None  # for replay: a FailedSample, or WorkerError if one died
        self._entries: dict[int, LoaderEntry] = {}  # by the id of a loader that is alive
        self._loaders: list[LoaderEntry] = []
        self._ranks: list[ChildEntry] = []
        self._redraw_thread: threading.Thread | None = None

    def entry_of(self, loader: Any) -> LoaderEntry:
        """Return a DataLoader's entry. A new entry has no name, and is not listed yet."""
        if id(loader) not in self._entries:
            self._entries[id(loader)] = LoaderEntry("")
            weakref.finalize(loader, self._entries.pop, id(loader), None)
        return self._entries[id(loader)]

    def add_loader(self, entry: LoaderEntry) -> None:
        """List a loader in snapshots, and drop the oldest of those that have finished."""
        if entry.is_internal or entry in self._loaders:
            return
        ended = (each for each in self._loaders if all(worker.ended for worker in each.workers))
        finished = sorted((each for each in ended if not each.is_running), key=attrgetter("began"))
        old = finished[: 1 - _FINISHED_LOADERS_KEPT]
        self._loaders = [*(each for each in self._loaders if each not in old), entry]

    def add_rank(self, entry: ChildEntry) -> None:
        """List a rank in place of its predecessor, or of all ranks of a finished run."""
        replaced = [each for each in self._ranks if each.ended and each.rank == entry.rank]
        is_new_run = replaced and all(each.ended for each in self._ranks)
        kept = [] if is_new_run else [each for each in self._ranks if each not in replaced]
        self._ranks = [*kept, entry]

    def snapshot(self) -> StatusSnapshot:
        ranks = tuple((rank.record(None), _snapshot_of_rank(rank)) for rank in self._ranks)
        ended = max((rank.ended or 0.0 for rank in self._ranks), default=0.0)
        return StatusSnapshot(tuple(loader.record() for loader in self._loaders), ranks, ended)

    def stopped_in_this_cell(self) -> list[Worker]:
        """Return the workers and ranks that were stuck when this cell was interrupted."""

        def is_new(child: ChildEntry) -> bool:
            return child.stopped_in_cell == this_process.cell_number

        loaders = tuple(each.record() for each in self._loaders if any(map(is_new, each.workers)))
        ranks = tuple((r.record(None), _snapshot_of_rank(r)) for r in self._ranks if is_new(r))
        return [worker for worker in StatusSnapshot(loaders, ranks).workers() if worker.stuck_at]

    def add_viewer(self, viewer: Viewer) -> None:
        self.retire_viewers(keep=_LIVE_VIEWERS - 1)
        self.viewers, this_process.has_panel = [*self.viewers, viewer], True
        if not (self._redraw_thread and self._redraw_thread.is_alive()):
            self._redraw_thread = threading.Thread(
                None, self._redraw_while_viewed, "nbsafeloader-panel", daemon=True
            )
            self._redraw_thread.start()

    def remove_viewer(self, viewer: Viewer) -> None:
        self.viewers = [each for each in self.viewers if each is not viewer]
        this_process.has_panel = bool(self.viewers)

    def retire_viewers(self, keep: int = 0) -> None:
        """Stop updating all viewers but the newest `keep`."""
        while len(self.viewers) > keep:
            self.remove_viewer(oldest := self.viewers[0])
            oldest.retire()

    def end_cell(self) -> None:
        """Record that a cell has ended, and redraw the viewers at once."""
        for loader in self._loaders:
            loader.cell_ended = time.perf_counter()
        # Once the cell has ended, Colab shows no update from a thread.
        self._refresh_viewers(cell_has_ended=True)

    def _refresh_viewers(self, cell_has_ended: bool = False) -> None:
        if viewers := list(self.viewers):
            snapshot = self.snapshot()
            for viewer in viewers:
                viewer.show(snapshot, cell_has_ended)

    def _redraw_while_viewed(self) -> None:
        while self.viewers:
            time.sleep(_REFRESH_SECONDS)
            self._refresh_viewers()


def _snapshot_of_rank(rank: ChildEntry) -> StatusSnapshot:
    """Return the snapshot that a rank last sent, with what only the parent knows.

    That is the rank's number, whether it has ended, and the names of the cells.
    """

    def with_cell_names(lines: tuple[HotLine, ...]) -> tuple[HotLine, ...]:
        return tuple(dataclasses.replace(line, place=name_cells(line.place)) for line in lines)

    def complete_worker(worker: Worker) -> Worker:
        state, stuck_at = worker.state, worker.stuck_at
        if rank.ended and not worker.has_ended:
            state, stuck_at = ("stopped", stuck_at) if rank.was_stopped else ("finished", None)
        return dataclasses.replace(
            worker,
            rank=rank.rank,
            state=state,
            error=worker.error and name_cells(worker.error),
            stuck_at=stuck_at and name_cells(stuck_at),
            hot_lines=with_cell_names(worker.hot_lines),
        )

    def complete_loader(loader: LoaderFigures) -> LoaderFigures:
        workers = tuple(map(complete_worker, loader.workers))
        return dataclasses.replace(
            loader,
            rank=rank.rank,
            workers=workers,
            hot_lines=with_cell_names(loader.hot_lines),
            outlier=loader.outlier and name_cells(loader.outlier),
            is_running=loader.is_running and not rank.ended,
            is_measuring=loader.is_measuring and not rank.ended,
            present_wait=0.0 if rank.ended else loader.present_wait,
        )

    reported = rank.reported_snapshot
    return StatusSnapshot(tuple(map(complete_loader, reported.loaders)), reported.ranks)
