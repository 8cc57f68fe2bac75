"""What a loader's figures say: how many workers would help, and what else to do."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from nbsafeloader.base.errors import format_seconds

if TYPE_CHECKING:
    from nbsafeloader.status.records import Loader, Timing

_FED = 0.1  # the share of the time that training may wait
_LEAST_SPEEDUP = 1.2
_LEAST_WAIT = 0.001  # below it, handing a batch over takes as long as making it
_LEAST_SAVING = 0.25  # in an epoch, since each further worker takes time to start
_MUCH_OF_THE_CORES = 0.4
_MOST_FOR_A_CORE, _MOST_WORKERS = 4, 32


def on(loader: Loader) -> str:
    if words := _on_trouble(loader) or _on_too_little(loader):
        return words
    return _on_latecomer(loader) + _on_start(loader) + _on_flow(loader)


def count_workers(loader: Loader) -> int | None:
    """As many as make a batch in the shortest period that training and the cores allow."""
    now = len(loader.workers)
    if (timing := loader.timing) is None or loader.waiting_share is None or not now:
        return None
    if loader.outlier and loader.waiting_share >= _FED:  # the means say nothing
        return None
    period = max(timing.period, timing.working / now)  # batches come in bursts
    shortest = max(timing.period - timing.blocked, _period_by_cores(loader, timing), 1e-6)
    most = max(min(_MOST_FOR_A_CORE * loader.cores, _MOST_WORKERS), loader.cores, 2 * now)
    if _computing_share(timing) > 0.8:
        most = loader.cores
    best = min(math.ceil(timing.working / shortest), most, loader.total or most)
    reached = max(shortest, timing.working / max(best, 1))
    saving = (period - reached) * (loader.total or loader.done)
    has_to_wait = loader.waiting_share >= _FED and timing.blocked > _LEAST_WAIT
    helps = has_to_wait and period > _LEAST_SPEEDUP * reached and saving > _LEAST_SAVING
    return max(best, now) if helps else now


def _period_by_cores(loader: Loader, timing: Timing) -> float:
    cpu, cores = timing.worker_cpu + timing.notebook_cpu, float(loader.cores)
    # Workers that mostly wait get their turn on a busy machine too.
    if timing.idle_cores is not None and _computes(loader, timing):
        cores = min(cores, cpu / timing.period + timing.idle_cores)
    return cpu / cores


def _computing_share(timing: Timing) -> float:
    return timing.worker_cpu / max(timing.working - timing.queued, timing.worker_cpu, 1e-9)


def _computes(loader: Loader, timing: Timing) -> bool:
    """The second sign is for systems that do not tell how long a worker has waited for a core."""
    cores_used = timing.worker_cpu / timing.period
    return _computing_share(timing) > 0.5 or cores_used > _MUCH_OF_THE_CORES * loader.cores


def _on_trouble(loader: Loader) -> str | None:
    states = {worker.state for worker in loader.workers}
    if loader.fallback:
        return (
            f"Loading as with num_workers=0, because {loader.fallback} cannot be sent to "
            "workers. %nbsafeloader check shows how to get them back."
        )
    if "failed" in states:
        return (
            "A worker failed. If a sample raised, %nbsafeloader replay fetches it here, for "
            "%debug. With num_workers=0 all of the code runs here."
        )
    if any(worker.stuck_at for worker in loader.workers):
        if "stopped" in states:
            return "A worker was stopped after a long time in one place. Look at the line."
        return "A worker has spent a long time in one place. Look at the line that it is on."
    return None


def _on_too_little(loader: Loader) -> str | None:
    if not loader.done:
        has_ended = all(worker.has_ended for worker in loader.workers)
        is_ready = any(worker.state == "waiting" for worker in loader.workers)
        return "No batch was read." if has_ended or is_ready else "Waiting for the first batches."
    if loader.waiting_share is None:
        return "One batch was read. It takes more to tell whether loading keeps up."
    if loader.timing and loader.done <= len(loader.workers):
        return "No worker has delivered a second batch, so it is open whether loading keeps up."
    return None


def _on_latecomer(loader: Loader) -> str:
    if not (late := loader.latecomer) or (loader.waiting_share or 0) < _FED:
        return ""
    return (
        f"Training waited {format_seconds(late.seconds)} for {late.name}, whose start went "
        f"mostly on {late.longest_part}. "
    )


def _on_start(loader: Loader) -> str:
    is_long = (loader.start_seconds or 0) > max(0.5, loader.epoch_seconds / 3)
    if not (is_long and loader.done == loader.total and loader.epoch > 1):
        return ""
    parts = dict(loader.start_parts)
    unavoidable = parts.get("the first batch", 0) + parts.get("the sampler and the rest", 0)
    if loader.is_persistent or unavoidable > sum(parts.values()) / 2:
        return (
            "Each epoch waits long for its first batch. Use smaller batches or longer epochs, or "
            "move what the sampler and __iter__ prepare out of them. "
        )
    return "Starting takes much of each epoch. Try persistent_workers=True. "


def _on_flow(loader: Loader) -> str:
    if (loader.waiting_share or 0) < _FED:
        return "Loading keeps up. More workers would not speed up training."
    if loader.outlier:
        return f"Most of the loading time went on one sample, so begin there. {loader.outlier}"
    if (timing := loader.timing) is None or (best := count_workers(loader)) is None:
        return "Training waits for batches."
    if loader.latecomer and timing.blocked < _FED * timing.period:
        return "Once all workers have started, loading keeps up."
    cpu, working = format_seconds(timing.worker_cpu), format_seconds(timing.working)
    are_cores_full = _LEAST_SPEEDUP * _period_by_cores(loader, timing) > timing.period
    if _computing_share(timing) > 0.5 or (are_cores_full and _computes(loader, timing)):
        cause, fix = f"Loading is CPU-bound: a batch takes {cpu} of CPU.", "cheaper"
    else:
        cause, fix = f"Workers mostly wait: a batch takes {working}, and {cpu} of CPU.", "wait less"
    if best > len(loader.workers):
        split = " An IterableDataset must split its data among them." * (loader.total is None)
        return f"{cause} Raise num_workers to {best}.{split}"
    if timing.blocked <= _LEAST_WAIT:
        return "Batches are ready about as fast as they can be taken. More workers would not help."
    full = ", since the cores are busy" * are_cores_full
    return f"{cause} More workers would not help{full}. Make the slowest line {fix}."
