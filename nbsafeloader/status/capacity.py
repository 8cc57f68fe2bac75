"""How many workers, and how much prefetching, a loader's measured times call for."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbsafeloader.status.records import Loader, Timing

TOLERABLE_WAIT = 0.1  # the share of the time that training may wait
_LEAST_SPEEDUP = 1.2
LEAST_WAIT = 0.001  # below it, handing a batch over takes as long as making it
LEAST_SAVING = 0.25  # in an epoch, since each further worker takes time to start
_MOST_FOR_A_CORE, _MOST_WORKERS, _MOST_PREFETCHED = 4, 32, 64
# Shares of a worker's time that go on computing. Windows and macOS do not tell how long a process
# has waited for a core, so on a busy machine a worker that only computes may show the first.
_SOME_COMPUTING, MOSTLY_COMPUTING, ONLY_COMPUTING = 0.15, 0.5, 0.8


def count_workers(loader: Loader) -> int | None:
    """As many as make a batch in the shortest period that training and the cores allow."""
    now = loader.worker_count
    if (timing := loader.timing) is None or loader.waiting_share is None:
        return None
    if loader.outlier and loader.waiting_share >= TOLERABLE_WAIT:  # the means say nothing
        return None
    if count_idle(loader):
        return now
    shortest = max(timing.period - timing.blocked, _period_by_cores(loader, timing), 1e-6)
    most = max(min(_MOST_FOR_A_CORE * loader.cores, _MOST_WORKERS), loader.cores, 2 * now)
    if computing_share(timing) > ONLY_COMPUTING:
        most = loader.cores
    best = min(math.ceil(timing.working / shortest), most, loader.total or most)
    period, reached = _period(loader, timing), max(shortest, timing.working / max(best, 1))
    saving = (period - reached) * (loader.total or loader.done)
    has_to_wait = loader.waiting_share >= TOLERABLE_WAIT and timing.blocked > LEAST_WAIT
    helps = has_to_wait and period > _LEAST_SPEEDUP * reached and saving > LEAST_SAVING
    return max(best, now) if helps else now


def _period(loader: Loader, timing: Timing) -> float:
    """Batches come in bursts, so a few of them may seem quicker than the workers are."""
    return max(timing.period, timing.working / max(loader.worker_count, 1))


def _period_by_cores(loader: Loader, timing: Timing) -> float:
    cpu, cores = timing.worker_cpu + timing.notebook_cpu, float(loader.cores)
    # Workers that hardly compute get their turn on a busy machine too.
    if timing.idle_cores is not None and computing_share(timing) > _SOME_COMPUTING:
        cores = min(cores, cpu / _period(loader, timing) + timing.idle_cores)
    return cpu / cores


def are_cores_full(loader: Loader, timing: Timing) -> bool:
    return _LEAST_SPEEDUP * _period_by_cores(loader, timing) > _period(loader, timing)


def computing_share(timing: Timing) -> float:
    return timing.worker_cpu / max(timing.working - timing.queued, timing.worker_cpu, 1e-9)


def count_idle(loader: Loader) -> int:
    """Workers to which an IterableDataset gives nothing, as it does if it has too few shards."""
    if not loader.is_iterable or loader.done <= 2 * len(loader.workers):
        return 0
    return sum(not worker.batches for worker in loader.workers)


def prefetch_factor(loader: Loader, timing: Timing) -> int | None:
    """If only some batches are slow: enough to have others ready while the slowest loads."""
    step, count = timing.period - timing.blocked, loader.worker_count
    if _LEAST_SPEEDUP * timing.working > count * step or are_cores_full(loader, timing):
        return None
    factor = loader.prefetch_factor + math.ceil(timing.longest_wait / (count * step))
    return factor if loader.prefetch_factor + 1 < factor <= _MOST_PREFETCHED else None
