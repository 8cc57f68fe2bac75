"""Is loading slowing the training, and what should the user do? The answer, from the figures."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from nbsafeloader.base.errors import format_seconds

if TYPE_CHECKING:
    from nbsafeloader.status.records import Loader, Timing, Worker

_FED = 0.1  # the share of the time that training may wait
_LEAST_SPEEDUP = 1.2
_LEAST_WAIT = 0.001  # below it, handing a batch over takes as long as making it
_LEAST_SAVING = 0.25  # in an epoch, since each further worker takes time to start
_MOST_FOR_A_CORE, _MOST_WORKERS = 4, 32
# Shares of a worker's time that go on computing. Windows and macOS do not tell how long a process
# has waited for a core, so on a busy machine a worker that only computes may show the first.
_SOME_COMPUTING, _MOSTLY_COMPUTING, _ONLY_COMPUTING = 0.15, 0.5, 0.8
_LONG_WAIT_SECONDS, _LONG_WAIT_BATCHES = 5, 5
_SPEED_UP = {
    "reading": "speed up the dataset's own code, which %prun can profile with num_workers=0",
    "collating": "make collate_fn faster",
    "sending": "put fewer or smaller objects into a batch",
}


@dataclass(frozen=True)
class Verdict:
    level: Literal["good", "slow", "stuck", "failed", "unknown"]
    finding: str
    action: str
    evidence: str = ""  # the figures behind it, which change as the loop runs
    quote: str = ""  # the line of code, or the error, that the action refers to

    @property
    def sentence(self) -> str:
        return f"{self.finding}: {self.action}."

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.sentence, self.quote, self.evidence]))


def on(loader: Loader) -> Verdict:
    if verdict := _on_trouble(loader) or _on_too_little(loader):
        return verdict
    flow, start = _on_flow(loader), _on_start(loader)
    if start and flow.level == "good":
        return start
    also = f" Each epoch is also slow to start: {start.action}." if start else ""
    return replace(flow, evidence=flow.evidence + also)


def on_child(child: Worker) -> Verdict | None:
    """For a worker or a rank that has failed or is stuck."""
    who = child.full_name
    if child.error:
        if child.has_raised and child.rank is None:
            action = "run %nbsafeloader replay, then %debug, to look at the failing sample"
        else:
            action = "its error, below, says where or why"
        return Verdict("failed", f"{who} failed", action, quote=child.error)
    if not child.stuck_at:
        return None
    seconds, _, where = child.stuck_at.partition(" s ")
    where = where[:1].upper() + where[1:]
    if child.state == "stopped":
        finding, evidence = f"{who} was stuck when it was stopped", "It had been there"
    else:
        finding, evidence = f"{who} is stuck", "It has been there"
    action = "find out why the line below does not return"
    if " at " not in f" {where.lower()}":  # it was never seen in Python code
        action = "run that code in the notebook, to see where it hangs"
    return Verdict("stuck", finding, action, f"{evidence} for {seconds} s.", where)


def count_workers(loader: Loader) -> int | None:
    """As many as make a batch in the shortest period that training and the cores allow."""
    now = loader.worker_count
    if (timing := loader.timing) is None or loader.waiting_share is None:
        return None
    if loader.outlier and loader.waiting_share >= _FED:  # the means say nothing
        return None
    shortest = max(timing.period - timing.blocked, _period_by_cores(loader, timing), 1e-6)
    most = max(min(_MOST_FOR_A_CORE * loader.cores, _MOST_WORKERS), loader.cores, 2 * now)
    if _computing_share(timing) > _ONLY_COMPUTING:
        most = loader.cores
    best = min(math.ceil(timing.working / shortest), most, loader.total or most)
    period, reached = _period(loader, timing), max(shortest, timing.working / max(best, 1))
    saving = (period - reached) * (loader.total or loader.done)
    has_to_wait = loader.waiting_share >= _FED and timing.blocked > _LEAST_WAIT
    helps = has_to_wait and period > _LEAST_SPEEDUP * reached and saving > _LEAST_SAVING
    return max(best, now) if helps else now


def _period(loader: Loader, timing: Timing) -> float:
    """Batches come in bursts, so a few of them may seem quicker than the workers are."""
    return max(timing.period, timing.working / max(loader.worker_count, 1))


def _period_by_cores(loader: Loader, timing: Timing) -> float:
    cpu, cores = timing.worker_cpu + timing.notebook_cpu, float(loader.cores)
    # Workers that hardly compute get their turn on a busy machine too.
    if timing.idle_cores is not None and _computing_share(timing) > _SOME_COMPUTING:
        cores = min(cores, cpu / _period(loader, timing) + timing.idle_cores)
    return cpu / cores


def _are_cores_full(loader: Loader, timing: Timing) -> bool:
    return _LEAST_SPEEDUP * _period_by_cores(loader, timing) > _period(loader, timing)


def _computing_share(timing: Timing) -> float:
    return timing.worker_cpu / max(timing.working - timing.queued, timing.worker_cpu, 1e-9)


def _on_trouble(loader: Loader) -> Verdict | None:
    if loader.fallback:
        return Verdict(
            "slow",
            f"{loader.name} runs without workers, because {loader.fallback} cannot be sent to them",
            "run %nbsafeloader check on the loader, which gives the fix",
        )
    if verdicts := [*filter(None, map(on_child, loader.workers))]:
        return min(verdicts, key=lambda verdict: verdict.level != "failed")
    usual = loader.timing.period if loader.timing else 0.0
    is_long = loader.present_wait > max(_LONG_WAIT_SECONDS, _LONG_WAIT_BATCHES * usual)
    if is_long and not loader.worker_count:
        return Verdict(
            "stuck",
            f"{loader.name} is taking very long over one batch",
            "press Stop, and the traceback shows the line that it is on",
            f"Your loop has waited {loader.present_wait:.0f} s for this batch.",
        )
    return None


def _on_too_little(loader: Loader) -> Verdict | None:
    if loader.is_measuring:
        doing = "is being timed" if loader.done else "is starting"
        return Verdict("unknown", f"{loader.name} {doing}", "wait for a few batches")
    if loader.is_running or loader.done > max(loader.worker_count, 1):
        return None
    read = {0: "no batch", 1: "only one batch"}.get(loader.done, f"only {loader.done} batches")
    needed = max(2 * loader.worker_count, 10)
    return Verdict(
        "unknown",
        f"Your loop has taken {read} from {loader.name}",
        f"take {needed} or more, to learn whether loading keeps up",
    )


def _on_start(loader: Loader) -> Verdict | None:
    start = loader.start_seconds or 0
    if not (start > max(0.5, loader.epoch_seconds / 3) and loader.done == loader.total):
        return None
    if loader.epoch < 2 or not loader.worker_count:
        return None
    parts = dict(loader.start_parts)
    unavoidable = parts.get("the first batch", 0) + parts.get("the sampler and other set-up", 0)
    action = "set persistent_workers=True"
    if loader.is_persistent or unavoidable > sum(parts.values()) / 2:
        action = "use smaller batches, or prepare less in the sampler and in __iter__"
    whole = format_seconds(loader.epoch_seconds)
    evidence = f"In an epoch of {whole}, the first batch came after {format_seconds(start)}."
    return Verdict("slow", f"{loader.name} is slow to start each epoch", action, evidence)


def _on_flow(loader: Loader) -> Verdict:
    share, timing, late = loader.waiting_share or 0, loader.timing, loader.latecomer
    evidence = f"Your loop waits for data {share:.0%} of the time."
    keeps_up = f"{loader.name} keeps up with your training", "there is nothing to change"
    slows = f"{loader.name} is slowing your training"
    if share < _FED:
        return Verdict("good", *keeps_up, f"{evidence} {_no_help(loader)}.")
    if late:
        evidence += (
            f" Of that, {format_seconds(late.seconds)} was for {late.name} to start, "
            f"mostly in {late.longest_part}."
        )
    if loader.outlier:
        evidence += " Most of the loading time went on that one sample."
        return Verdict("slow", slows, "look at the sample below", evidence, loader.outlier)
    if timing is None or (best := count_workers(loader)) is None:
        return Verdict("slow", slows, _SPEED_UP["reading"], evidence)
    if late and timing.blocked < _FED * timing.period:
        return Verdict(
            "good", *keeps_up, f"{evidence} Since then, batches have been ready in time."
        )
    evidence += f" {_cost(loader, timing)}"
    if best > (now := loader.worker_count):
        action = f"raise num_workers from {now} to {best}"
        if loader.is_iterable and now < 2 <= best:
            action = (
                f"{action}, but first split the items with get_worker_info(), or each worker "
                "yields all of them"
            )
        return Verdict("slow", slows, action, evidence)
    if timing.blocked <= _LEAST_WAIT:
        finding = f"{loader.name} is about as fast as a DataLoader can be"
        evidence += f" {_no_help(loader)}, since the loop itself does so little."
        return Verdict("good", finding, "only a larger batch_size can speed it up", evidence)
    action, quote = _what_to_speed_up(loader, timing)
    return Verdict("slow", slows, action, f"{evidence} {_why_no_help(loader, timing)}", quote)


def _cost(loader: Loader, timing: Timing) -> str:
    cost = f"A batch takes {format_seconds(timing.working)} to load"
    if _computing_share(timing) > _MOSTLY_COMPUTING or _are_cores_full(loader, timing):
        return f"{cost}, and loading is CPU-bound."
    return f"{cost}, but uses the CPU for only {format_seconds(timing.worker_cpu)}."


def _no_help(loader: Loader) -> str:
    return "More workers will not help" if loader.worker_count else "Workers will not help"


def _why_no_help(loader: Loader, timing: Timing) -> str:
    if _are_cores_full(loader, timing):
        return f"{_no_help(loader)}, since no CPU core is free."
    if _computing_share(timing) > _ONLY_COMPUTING and loader.worker_count >= loader.cores:
        return f"{_no_help(loader)}, since each CPU core has one already."
    return f"{_no_help(loader)} enough to make up for starting them."


def _what_to_speed_up(loader: Loader, timing: Timing) -> tuple[str, str]:
    """With the line that this refers to, if it refers to one."""
    stage = max(_SPEED_UP, key=lambda each: getattr(timing, each))
    if stage == "sending" or not loader.hot_lines:
        return _SPEED_UP[stage], ""
    line = loader.hot_lines[0]
    return "make the line below faster", f"{line.place}: {line.code}"
