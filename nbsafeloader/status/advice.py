"""Decide from a loader's measurements whether it slows training, and what the user should do.

These are plain functions of records. The first half chooses and words the verdict, and the second
estimates how many workers and how much prefetching would help. docs/insight.md states the rules.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from nbsafeloader.base.errors import format_seconds
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.status.records import LoaderFigures, Timing, Worker

_LONG_WAIT_SECONDS, _LONG_WAIT_BATCHES = 5, 5
_ACTION_BY_STAGE = {
    "reading": "speed up the dataset's own code, which %prun can profile with num_workers=0",
    "collating": "make collate_fn faster",
    "sending": "make batches quicker to send, as a few tensors in place of many small objects",
}
TOLERABLE_WAIT = 0.1  # the share of the time that training may wait
_LEAST_SPEEDUP = 1.2
_LEAST_WAIT = 0.001  # seconds; below it, receiving a batch takes as long as loading it
_LEAST_SAVING = 0.25  # seconds in an epoch, since each further worker takes time to start
_MOST_WORKERS_PER_CORE, _MOST_WORKERS, _MOST_PREFETCHED = 4, 32, 64
# Shares of a worker's time that go on computing. Windows and macOS do not tell how long a process
# has waited for a core, so on a busy machine a worker that only computes may show as little as
# _SOME_COMPUTING.
_SOME_COMPUTING, _MOSTLY_COMPUTING, _ONLY_COMPUTING = 0.15, 0.5, 0.8


@stable_name
@dataclass(frozen=True)
class LoaderRecord(LoaderFigures):
    """A loader's figures with their advice, as users get them in a worker's `of_loader`."""

    @property
    def advice(self) -> str:
        return str(judge_loader(self))

    @property
    def best_workers(self) -> int | None:
        return _best_worker_count(self)


@dataclass(frozen=True)
class Verdict:
    """A finding about a loader, a worker or a rank, and the action that the user should take."""

    level: Literal["good", "slow", "stuck", "failed", "unknown"]
    finding: str
    action: str
    evidence: str = ""  # the figures behind it, which change as the loop runs
    quote: str = ""  # the line of code, or the error, that the action refers to
    label: str = ""  # shown in tables in place of `level`, where the level would mislead

    @property
    def sentence(self) -> str:
        return f"{self.finding}: {self.action}."

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.sentence, self.quote, self.evidence]))


def judge_loader(loader: LoaderFigures) -> Verdict:
    """Return the most pressing verdict: on a failure or hang, else on the start or the pace."""
    if verdict := _judge_trouble(loader) or _judge_too_few_batches(loader):
        return verdict
    pace, start = _judge_pace(loader), _judge_start(loader)
    if start and (pace.level == "good" or loader.start_share > loader.lost_share / 2):
        return start
    also = f" Each epoch is also slow to start: {start.action}." if start else ""
    return replace(pace, evidence=pace.evidence + also)


def judge_child(child: Worker) -> Verdict | None:
    """Return the verdict on a worker or rank that has failed or is stuck, else None."""
    who = child.full_name
    if child.error:
        if child.has_raised and child.rank is None:
            action = "run %nbsafeloader replay, then %debug, to look at the failing sample"
        else:
            action = "its error, below, says where or why"
        return Verdict("failed", f"{who} failed", action, quote=child.error)
    if not child.stuck_at:
        return None
    seconds, _, place = child.stuck_at.partition(" s ")  # stored records hold only the text
    where = place[:1].upper() + place[1:]
    if child.state == "stopped":
        finding, evidence = f"{who} was stuck when it was stopped", "It had been there"
    else:
        finding, evidence = f"{who} is stuck", "It has been there"
    action = "find out why the line below does not return"
    if " at " not in f" {where.lower()}":  # it was never seen in Python code
        action = "run that code in the notebook, to see where it hangs"
    return Verdict("stuck", finding, action, f"{evidence} for {seconds} s.", where)


def _judge_trouble(loader: LoaderFigures) -> Verdict | None:
    """Return a verdict if the loader has fallen back, has failed or is stuck."""
    if loader.fallback:
        return Verdict(
            "slow",
            f"{loader.full_name} runs without workers, because {loader.fallback} cannot be sent "
            "to them",
            "run %nbsafeloader check on the loader, which gives the fix",
        )
    worst_first = sorted(loader.workers, key=lambda each: (not each.has_raised, not each.error))
    if verdict := next(filter(None, map(judge_child, worst_first)), None):
        return verdict
    usual = loader.timing.period if loader.timing else 0.0
    is_long = loader.present_wait > max(_LONG_WAIT_SECONDS, _LONG_WAIT_BATCHES * usual)
    if is_long and not loader.worker_count:
        return Verdict(
            "stuck",
            f"{loader.full_name} is taking very long over one batch",
            "press Stop, and the traceback shows the line that it is on",
            f"Your loop has waited {loader.present_wait:.0f} s for this batch.",
        )
    return None


def _judge_too_few_batches(loader: LoaderFigures) -> Verdict | None:
    """Return a verdict if too few batches have been timed to judge the loader."""
    if loader.is_measuring:
        doing = "is being timed" if loader.done else "is starting"
        return Verdict("unknown", f"{loader.full_name} {doing}", "wait for a few batches")
    if loader.is_running or loader.done > max(loader.worker_count, 1):
        return None
    read = {0: "no batch", 1: "only one batch"}.get(loader.done, f"only {loader.done} batches")
    needed = max(2 * loader.worker_count, 10)
    action = "take" if loader.done != loader.total else "it takes an epoch of"
    action += f" {needed} or more to learn whether loading keeps up"
    return Verdict("unknown", f"Your loop has taken {read} from {loader.full_name}", action)


def _judge_start(loader: LoaderFigures) -> Verdict | None:
    """Return a verdict if the wait for the first batch takes too much of each epoch."""
    start = loader.start_share * loader.whole_epoch_seconds
    if loader.start_share < TOLERABLE_WAIT or start < _LEAST_SAVING:
        return None
    evidence = (
        f"Your loop waits for data {loader.lost_share:.0%} of the time. In an epoch of "
        f"{format_seconds(loader.whole_epoch_seconds)}, the first batch takes "
        f"{format_seconds(start)}."
    )
    finding = f"{loader.full_name} is slow to start each epoch"
    return Verdict("slow", finding, _how_to_start_sooner(loader, start), evidence)


def _how_to_start_sooner(loader: LoaderFigures, start: float) -> str:
    parts, usual = dict(loader.start_parts), loader.timing.working if loader.timing else 0.0
    first = parts.get("the first batch", start)
    # A map-style dataset whose first batch is slower than the others opens something, once.
    in_each_epoch = first if loader.is_iterable or first < 2 * usual else usual
    sampler = parts.get("the sampler and other set-up", 0.0)
    if loader.worker_count and not loader.is_persistent and in_each_epoch + sampler < start / 2:
        return "set persistent_workers=True"
    if loader.is_iterable:
        return "make its __iter__ yield the first items sooner"
    if in_each_epoch < start / 2:
        return "make its sampler yield the first index sooner"
    return "use smaller batches or longer epochs"


def _judge_pace(loader: LoaderFigures) -> Verdict:
    """Return the verdict on the batches after the first."""
    timing, late, name = loader.timing, loader.latecomer, loader.full_name
    evidence = f"Your loop waits for data {loader.lost_share:.0%} of the time."
    slows, no_change = f"{name} is slowing your training", "there is nothing to change"
    if (loader.waiting_share or 0) < TOLERABLE_WAIT:
        evidence += f"{_describe_first_wait(loader)} {_workers_will_not_help(loader)}."
        return Verdict("good", f"{name} keeps up with your training", no_change, evidence)
    if late:
        evidence += (
            f" Of that, {format_seconds(late.seconds)} was for {late.name} to start, "
            f"mostly in {late.longest_part}."
        )
    if loader.outlier:
        evidence += " Most of the loading time went on that one sample."
        return Verdict("slow", slows, "look at the sample below", evidence, loader.outlier)
    if timing is None or (best := _best_worker_count(loader)) is None:
        return Verdict("slow", slows, _ACTION_BY_STAGE["reading"], evidence)
    if late and timing.blocked < TOLERABLE_WAIT * timing.period:
        finding = f"{name} keeps up, now that all of its workers have started"
        return Verdict("good", finding, no_change, evidence, label="late start")
    if idle := _count_idle_workers(loader):
        evidence += f" The dataset gives no items to {idle} of its {len(loader.workers)} workers."
        return Verdict("slow", slows, "split the dataset into a shard for each worker", evidence)
    evidence += f" {_describe_cost(loader, timing)}"
    if best > (now := loader.worker_count):
        action = f"raise num_workers from {now} to {best}"
        if loader.is_iterable and best > 1:
            action += ", and check that __iter__ splits the items among workers"
            evidence += " Unless it does, with get_worker_info(), each worker yields every item."
        return Verdict("slow", slows, action, evidence)
    if timing.blocked <= _LEAST_WAIT:
        finding = f"{name} is about as fast as a DataLoader can be"
        evidence += f" {_workers_will_not_help(loader)}, since the loop itself does so little."
        action = "only a larger batch_size can speed it up"
        return Verdict("good", finding, action, evidence, label="at its limit")
    if factor := _better_prefetch_factor(loader, timing):
        evidence += (
            f" Workers keep up on average, but one wait took {format_seconds(timing.longest_wait)}."
        )
        action = f"raise prefetch_factor from {loader.prefetch_factor} to {factor}"
        return Verdict("slow", slows, action, evidence)
    action, quote = _what_to_speed_up(loader, timing)
    evidence += f" {_workers_will_not_help(loader)}{_why_not_more_workers(loader, timing)}."
    return Verdict("slow", slows, action, evidence, quote)


def _describe_first_wait(loader: LoaderFigures) -> str:
    """Return a sentence on a long wait for the first batch, or "".

    Whether that wait recurs is not known before a second epoch.
    """
    if loader.start_share >= TOLERABLE_WAIT:
        start = loader.start_share * loader.whole_epoch_seconds
        return f" That is only {format_seconds(start)}, at the start of each epoch."
    start = loader.start_seconds or 0
    is_long = start > max(_LEAST_SAVING, TOLERABLE_WAIT * loader.epoch_seconds)
    if is_long and not loader.start_share:
        return f" That leaves out {format_seconds(start)} for the very first batch."
    return ""


def _describe_cost(loader: LoaderFigures, timing: Timing) -> str:
    cost = f"A batch takes {format_seconds(timing.working)} to load"
    if _computing_share(timing) > _MOSTLY_COMPUTING or _are_cores_full(loader, timing):
        return f"{cost}, and loading is CPU-bound."
    return f"{cost}, but uses the CPU for only {format_seconds(timing.worker_cpu)}."


def _workers_will_not_help(loader: LoaderFigures) -> str:
    return "More workers will not help" if loader.worker_count else "Workers will not help"


def _why_not_more_workers(loader: LoaderFigures, timing: Timing) -> str:
    if _are_cores_full(loader, timing):
        return ", since no CPU core is free"
    if _computing_share(timing) > _ONLY_COMPUTING and loader.worker_count >= loader.cores:
        return ", since each CPU core has one already"
    return " enough to make up for starting them"


def _what_to_speed_up(loader: LoaderFigures, timing: Timing) -> tuple[str, str]:
    """Return the action, and the line of code that it refers to or ""."""
    stage = max(_ACTION_BY_STAGE, key=lambda each: getattr(timing, each))
    if stage == "sending" or not loader.hot_lines:
        return _ACTION_BY_STAGE[stage], ""
    line = loader.hot_lines[0]
    is_editable = line.place.startswith(("Cell ", "File "))
    action = "do the work of the library's line below in advance, or less often"
    return "make the line below faster" if is_editable else action, f"{line.place}: {line.code}"


def _best_worker_count(loader: LoaderFigures) -> int | None:
    """Return the num_workers that gives batches as fast as training and the cores allow.

    That is the current number if more would not help, and None if the figures cannot tell.
    """
    now = loader.worker_count
    if (timing := loader.timing) is None or loader.waiting_share is None:
        return None
    # One slow sample spoils the means.
    if loader.outlier and loader.waiting_share >= TOLERABLE_WAIT:
        return None
    if _count_idle_workers(loader):
        return now
    shortest = max(timing.period - timing.blocked, _period_by_cores(loader, timing), 1e-6)
    most = max(min(_MOST_WORKERS_PER_CORE * loader.cores, _MOST_WORKERS), loader.cores, 2 * now)
    if _computing_share(timing) > _ONLY_COMPUTING:
        most = loader.cores
    best = min(math.ceil(timing.working / shortest), most, loader.total or most)
    period, reached = _period(loader, timing), max(shortest, timing.working / max(best, 1))
    saving = (period - reached) * (loader.total or loader.done)
    has_to_wait = loader.waiting_share >= TOLERABLE_WAIT and timing.blocked > _LEAST_WAIT
    helps = has_to_wait and period > _LEAST_SPEEDUP * reached and saving > _LEAST_SAVING
    return max(best, now) if helps else now


def _period(loader: LoaderFigures, timing: Timing) -> float:
    """Return the seconds from one batch to the next, but no less than the workers need.

    Batches come in bursts, so a few of them may seem quicker than the workers are.
    """
    return max(timing.period, timing.working / max(loader.worker_count, 1))


def _period_by_cores(loader: LoaderFigures, timing: Timing) -> float:
    """Return the shortest time between batches that the usable CPU cores allow."""
    cpu, cores = timing.worker_cpu + timing.notebook_cpu, float(loader.cores)
    # Workers that hardly compute get their turn on a busy machine too.
    if timing.idle_cores is not None and _computing_share(timing) > _SOME_COMPUTING:
        cores = min(cores, cpu / _period(loader, timing) + timing.idle_cores)
    return cpu / cores


def _are_cores_full(loader: LoaderFigures, timing: Timing) -> bool:
    return _LEAST_SPEEDUP * _period_by_cores(loader, timing) > _period(loader, timing)


def _computing_share(timing: Timing) -> float:
    """Return the share of a worker's time on the CPU, leaving out its waits for a core."""
    return timing.worker_cpu / max(timing.working - timing.queued, timing.worker_cpu, 1e-9)


def _count_idle_workers(loader: LoaderFigures) -> int:
    """Count workers that get nothing from an IterableDataset, as with too few shards."""
    if not loader.is_iterable or loader.done <= 2 * len(loader.workers):
        return 0
    return sum(not worker.batches for worker in loader.workers)


def _better_prefetch_factor(loader: LoaderFigures, timing: Timing) -> int | None:
    """Return a prefetch_factor that has batches ready while the slowest one loads.

    Return None unless the workers keep up on average, and only some batches are slow.
    """
    step, count = timing.period - timing.blocked, loader.worker_count
    if _LEAST_SPEEDUP * timing.working > count * step or _are_cores_full(loader, timing):
        return None
    factor = loader.prefetch_factor + math.ceil(timing.longest_wait / (count * step))
    return factor if loader.prefetch_factor + 1 < factor <= _MOST_PREFETCHED else None
