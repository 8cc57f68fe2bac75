"""Status as plain data. Users store it, so a new field needs a default."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.status import advice


@stable_name
@dataclass(frozen=True)
class HotLine:
    place: str
    code: str
    call: str  # the library's function under it
    share: float  # of the workers' time


@stable_name
@dataclass(frozen=True)
class Timing:
    """Seconds for each batch of this epoch."""

    reading: float
    collating: float
    sending: float
    worker_cpu: float
    notebook_cpu: float
    period: float  # from one batch to the next
    blocked: float  # the part of that in which no worker had it ready
    idle_cores: float | None  # of the whole machine, if the epoch was long enough to tell
    queued: float = 0.0  # in which a worker waited for a core, where the system tells
    longest_wait: float = 0.0  # of the loop, for any one batch

    @property
    def working(self) -> float:
        return self.reading + self.collating + self.sending


@stable_name
@dataclass(frozen=True)
class Latecomer:
    """A worker whose start kept training waiting after the first batch. `Timing` is without it."""

    name: str
    seconds: float
    longest_part: str


@stable_name
class Second(NamedTuple):
    """One second of a timeline."""

    activity: str  # starting, reading, waiting or stuck. A rank is running.
    share: float  # of the second, in which the process was not waiting


@stable_name
@dataclass(frozen=True)
class Worker:
    """A DataLoader worker or a rank, at one moment."""

    pid: int
    name: str
    state: str  # starting, loading, waiting, finished, stopped or failed; a rank is running
    loader: str | None  # None for a rank
    rank: int | None  # for a worker: the rank that started it
    batches: int
    rate: float  # batches for each second in which it worked
    cpu: float  # percent of one core; once it has ended, the average while it loaded
    memory: int  # bytes, with shared pages divided among their users
    error: str | None
    stuck_at: str | None
    hot_lines: tuple[HotLine, ...] = ()
    of_loader: LoaderRecord | None = field(default=None, repr=False, compare=False)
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


@stable_name
@dataclass(frozen=True)
class LoaderRecord:
    name: str
    epoch: int
    done: int
    total: int | None
    start_seconds: float | None
    sent_bytes: int | None  # None under fork, where nothing is sent
    waiting_share: float | None
    epoch_seconds: float
    cores: int  # that this process may use
    workers: tuple[Worker, ...]
    fallback: str | None = None  # what cannot be sent, if it loads as with num_workers=0
    cold_start: str | None = None  # why this epoch had to wait for new interpreters
    last_active: float = 0.0  # by perf_counter()
    is_persistent: bool = False
    timing: Timing | None = None
    hot_lines: tuple[HotLine, ...] = ()
    waits: tuple[float, ...] = ()  # seconds for each batch but the first; if many, their means
    start_parts: tuple[tuple[str, float], ...] = ()  # what `start_seconds` went on, most first
    largest_part: str | None = None  # of what is sent
    latecomer: Latecomer | None = None
    outlier: str | None = None  # one sample that has taken most of this epoch's loading
    cell: str = ""  # that began its latest epoch, such as In[3]
    rank: int | None = None
    batch_size: int | None = None
    num_workers: int = 0
    prefetch_factor: int = 2
    is_iterable: bool = False
    began: float = 0.0  # this epoch, by perf_counter()
    first_began: float = 0.0  # its first epoch in that cell
    whole_epoch_seconds: float = 0.0  # this one's or, while it runs, the last one's if longer
    start_share: float = 0.0  # of that, before the first batch. 0 in a cell's first epoch.
    present_wait: float = 0.0  # for a batch that has not come yet
    is_running: bool = False
    is_measuring: bool = False  # it is running, and its figures do not hold still yet

    @property
    def full_name(self) -> str:
        return self.name if self.rank is None else f"{self.name} in rank {self.rank}"

    @property
    def lost_share(self) -> float:
        """Of a whole epoch: the wait for later batches, and for the first if that recurs."""
        return self.start_share + (1 - self.start_share) * (self.waiting_share or 0)

    @property
    def worker_count(self) -> int:
        return self.num_workers or len(self.workers)

    @property
    def advice(self) -> str:
        return str(advice.judge_loader(self))

    @property
    def best_workers(self) -> int | None:
        """The present number if more would not help, and None if that has not been measured."""
        return advice.best_worker_count(self)


@stable_name
@dataclass(frozen=True)
class StatusSnapshot:
    """One process's loaders, and its ranks with theirs."""

    loaders: tuple[LoaderRecord, ...] = ()
    ranks: tuple[tuple[Worker, StatusSnapshot], ...] = ()
    ranks_ended: float = 0.0  # by perf_counter()

    def workers(self) -> list[Worker]:
        found = [
            replace(worker, of_loader=loader)
            for loader in self.loaders
            for worker in loader.workers
        ]
        for rank, below in self.ranks:
            found += [rank, *below.workers()]
        return found
