"""The status of loaders, workers and ranks at one moment, as plain data.

The panel draws these records, `workers()` returns them, and ranks send them to the parent. Users
store them too, so a field must keep its name, and a new field needs a default.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nbsafeloader.base.stable_names import add_old_names, stable_name

add_old_names(__name__)


@stable_name
@dataclass(frozen=True)
class HotLine:
    """A line of code that takes much of the workers' time."""

    place: str
    code: str
    call: str  # the library function that this line calls
    share: float  # of the workers' time


@stable_name
@dataclass(frozen=True)
class Timing:
    """The mean seconds for one batch of the current epoch."""

    reading: float
    collating: float
    sending: float
    worker_cpu: float
    notebook_cpu: float
    period: float  # from one batch to the next
    blocked: float  # the part of `period` in which no worker had the batch ready
    idle_cores: float | None  # of the whole machine, if the epoch was long enough to tell
    queued: float = 0.0  # a worker's wait for a CPU core, where the system reports it
    longest_wait: float = 0.0  # not a mean: the training loop's longest wait for a batch

    @property
    def working(self) -> float:
        return self.reading + self.collating + self.sending


@stable_name
@dataclass(frozen=True)
class Latecomer:
    """A worker that was still starting after the first batch, and so kept training waiting.

    `Timing` leaves that wait out.
    """

    name: str
    seconds: float
    longest_part: str  # of its start, such as "worker_init_fn"


@stable_name
class Second(NamedTuple):
    """One second of a worker's or rank's timeline."""

    activity: str  # starting, reading, waiting or stuck; for a rank also running
    share: float  # of the second, in which the process was not waiting


@stable_name
@dataclass(frozen=True)
class Worker:
    """A DataLoader worker or a rank, at one moment."""

    pid: int
    name: str
    state: str  # starting, loading, waiting, finished, stopped or failed; for a rank also running
    loader: str | None  # None for a rank
    rank: int | None  # for a worker: the rank that started it
    batches: int
    rate: float  # batches for each second in which it worked
    cpu: float  # percent of one core; once it has ended, the average while it loaded
    memory: int  # bytes, with shared pages divided among their users
    error: str | None
    stuck_at: str | None  # how long and where it has made no progress: "7 s reading sample 3 ..."
    hot_lines: tuple[HotLine, ...] = ()
    of_loader: LoaderFigures | None = field(default=None, repr=False, compare=False)
    timeline: tuple[Second, ...] = field(default=(), repr=False)
    has_raised: bool = False  # `error` is a sample's exception, and has reached the loop

    @property
    def full_name(self) -> str:
        if self.loader is None:
            return self.name
        in_rank = "" if self.rank is None else f" in rank {self.rank}"
        return f"{self.name.replace('DataLoader worker', 'Worker')} of {self.loader}{in_rank}"

    @property
    def has_ended(self) -> bool:
        return self.state in ("finished", "stopped", "failed")


@dataclass(frozen=True)
class LoaderFigures:
    """One DataLoader's settings, and the measurements of its latest epoch.

    Users get the subclass `advice.LoaderRecord`, which adds the advice that follows from them.
    """

    name: str
    epoch: int
    done: int  # batches that the training loop has taken in this epoch
    total: int | None  # batches in an epoch, if known
    start_seconds: float | None  # from asking for an iterator to the first batch
    sent_bytes: int | None  # None under fork, where nothing is sent
    waiting_share: float | None  # of the time since the first batch, spent waiting for batches
    epoch_seconds: float
    cores: int  # that this process may use
    workers: tuple[Worker, ...]
    fallback: str | None = None  # what cannot be sent, if it loads as with num_workers=0
    cold_start: str | None = None  # why this epoch had to wait for new interpreters
    last_active: float = 0.0  # by perf_counter()
    is_persistent: bool = False
    timing: Timing | None = None
    hot_lines: tuple[HotLine, ...] = ()
    waits: tuple[float, ...] = ()  # the wait for each batch but the first; if many, their means
    start_parts: tuple[tuple[str, float], ...] = ()  # the parts of `start_seconds`, longest first
    largest_part: str | None = None  # of the payload, such as an attribute of the dataset
    latecomer: Latecomer | None = None
    outlier: str | None = None  # one sample that has taken most of this epoch's loading
    cell: str = ""  # the cell that began its latest epoch, such as In[3]
    rank: int | None = None
    batch_size: int | None = None
    num_workers: int = 0
    prefetch_factor: int = 2
    is_iterable: bool = False
    began: float = 0.0  # when this epoch began, by perf_counter()
    first_began: float = 0.0  # when its first epoch in `cell` began
    # The length of this epoch or, while it runs, of the previous one if that was longer.
    whole_epoch_seconds: float = 0.0
    # The share of `whole_epoch_seconds` before the first batch. It is 0 in a cell's first epoch.
    start_share: float = 0.0
    present_wait: float = 0.0  # seconds so far, for a batch that has not come yet
    is_running: bool = False
    is_measuring: bool = False  # it is running, and its figures have not settled yet

    @property
    def full_name(self) -> str:
        return self.name if self.rank is None else f"{self.name} in rank {self.rank}"

    @property
    def lost_share(self) -> float:
        """The share of an epoch spent waiting, with the first batch if that wait recurs."""
        return self.start_share + (1 - self.start_share) * (self.waiting_share or 0)

    @property
    def worker_count(self) -> int:
        return self.num_workers or len(self.workers)


@stable_name
@dataclass(frozen=True)
class StatusSnapshot:
    """One process's loaders, and the ranks that it started, each with its own snapshot."""

    loaders: tuple[LoaderFigures, ...] = ()
    ranks: tuple[tuple[Worker, StatusSnapshot], ...] = ()
    ranks_ended: float = 0.0  # by perf_counter()

    def workers(self) -> list[Worker]:
        """Return all workers and ranks, each worker with its `of_loader` set."""
        found = [
            replace(worker, of_loader=loader)
            for loader in self.loaders
            for worker in loader.workers
        ]
        for rank, below in self.ranks:
            found += [rank, *below.workers()]
        return found
