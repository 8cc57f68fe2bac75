"""Status in words: what the panel shows, in which order, and the same as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbsafeloader.base.errors import format_listing, format_seconds, format_size
from nbsafeloader.status import advice
from nbsafeloader.status.advice import Verdict
from nbsafeloader.status.records import HotLine, LoaderRecord, Second, StatusSnapshot, Worker

WORKER_COLUMNS = ("", "State", "Working rate", "CPU", "Memory")
LOADER_COLUMNS = ("Recent loaders", "Cell", "Batch size", "Workers", "Samples/s", "Loop waits", "")
_NOTHING_YET = Verdict(
    "unknown", "No DataLoader has been timed yet", "run your training loop with this panel open"
)
_LEVELS_IN_SHORT = {"good": "keeps up", "unknown": "too early"}
_SLOW_START_SECONDS = 0.3
_LEAST_SHARE_OF_A_START = 0.05
_STEPS, _SPARKLINE_WIDTH = "▁▂▃▄▅▆▇█", 32


@dataclass(frozen=True)
class Section:
    """A loader with its workers. In a rank, the rank itself is the first row."""

    loader: LoaderRecord | None
    rank: Worker | None = None

    @property
    def rows(self) -> list[Worker]:
        return [*filter(None, [self.rank]), *(self.loader.workers if self.loader else ())]


@dataclass(frozen=True)
class Overview:
    verdict: Verdict
    current: list[Section]  # what runs now or ran last: one loader, or all ranks
    recent: list[LoaderRecord]  # newest first

    @classmethod
    def of(cls, snapshot: StatusSnapshot) -> Overview:
        own = _newest_first(snapshot.loaders)
        ranks = [(rank, _newest_first(below.loaders)) for rank, below in snapshot.ranks]
        of_ranks = [loader for _, loaders in ranks for loader in loaders]
        are_running = not all(rank.has_ended for rank, _ in ranks)
        if ranks and (are_running or not own or snapshot.ranks_ended > own[0].last_active):
            sections = [Section(next(iter(loaders), None), rank) for rank, loaders in ranks]
            return cls(_on_ranks(ranks), sections, of_ranks + own)
        verdict, subject = _on_loaders(own)
        shown = own[0] if own and own[0].is_running else subject
        return cls(verdict, [Section(shown)] if shown else [], own + of_ranks)


def _newest_first(loaders: Sequence[LoaderRecord]) -> list[LoaderRecord]:
    """Loaders that run side by side go by their start, so that they do not keep changing places."""

    def recency(loader: LoaderRecord) -> tuple[bool, float]:
        return loader.is_running, loader.began if loader.is_running else loader.last_active

    def told_apart(loader: LoaderRecord) -> LoaderRecord:
        """Lightning's loaders for training and validation have no names, and one dataset class."""
        sizes = {
            each.total for each in loaders if (each.name, each.cell) == (loader.name, loader.cell)
        }
        if len(sizes) == 1 or not loader.total:
            return loader
        return replace(loader, name=f"{loader.name} of {loader.total} batches")

    return [*map(told_apart, sorted(loaders, key=recency, reverse=True))]


def _on_loaders(newest_first: list[LoaderRecord]) -> tuple[Verdict, LoaderRecord | None]:
    """With its loader. Those that take turns, as in training and validation, count together."""
    if not newest_first:
        return _NOTHING_YET, None
    newest, *older = newest_first
    verdict = advice.judge_loader(newest)
    in_turns = [newest, *(each for each in older if each.began > newest.first_began)]
    whole = sum(each.whole_epoch_seconds for each in in_turns)
    slow = [each for each in in_turns if advice.judge_loader(each).level == "slow"]
    is_in_trouble = verdict.level in ("failed", "stuck") or newest.fallback
    if is_in_trouble or len(in_turns) == 1 or not (whole and slow):
        return verdict, newest
    worst = max(slow, key=lambda each: each.lost_share * each.whole_epoch_seconds)
    if (lost := worst.lost_share * worst.whole_epoch_seconds / whole) >= advice.TOLERABLE_WAIT:
        return advice.judge_loader(worst), worst
    evidence = f"{worst.full_name} is slow, but waiting for it takes only {lost:.0%} of the time."
    return Verdict("good", "Loading keeps up overall", "there is little to gain", evidence), newest


def _on_ranks(ranks: list[tuple[Worker, list[LoaderRecord]]]) -> Verdict:
    """The worst. At each level a loader's comes first, since ranks wait for their loaders."""
    verdicts = [_on_loaders(loaders)[0] for _, loaders in ranks]
    verdicts += filter(None, (advice.judge_child(rank) for rank, _ in ranks))
    worst_first = ["failed", "stuck", "slow", "good", "unknown"]
    return min(verdicts, key=lambda verdict: worst_first.index(verdict.level))


def title(loader: LoaderRecord) -> str:
    return loader.name if loader.rank is None else f"Rank {loader.rank}: {loader.name}"


def settings(loader: LoaderRecord) -> str:
    size = f"batch_size={loader.batch_size}" if loader.batch_size else ""
    cell = loader.cell and f"Cell {loader.cell}"
    return ", ".join(filter(None, [cell, size, f"num_workers={loader.worker_count}"]))


def progress(loader: LoaderRecord) -> str:
    if not loader.epoch:
        return "starting" if loader.is_running else "could not start"
    of_total = "" if loader.total is None else f" of {loader.total}"
    return f"epoch {loader.epoch}, batch {loader.done}{of_total}"


def state_of(worker: Worker) -> str:
    if worker.stuck_at and not worker.has_ended:
        return "stuck"
    return "reading" if worker.state == "loading" else worker.state


def worker_row(worker: Worker) -> tuple[str, ...]:
    return (
        worker.name.replace("DataLoader worker", "Worker"),
        state_of(worker),
        f"{_rate(worker.rate)} batches/s" if worker.batches else "-",
        f"{worker.cpu:.0f}%" if worker.batches or not worker.has_ended else "-",
        format_size(worker.memory) if worker.memory and not worker.has_ended else "-",
    )


def loader_row(loader: LoaderRecord) -> tuple[str, ...]:
    size, timing, verdict = loader.batch_size, loader.timing, advice.judge_loader(loader)
    return (
        title(loader),
        loader.cell or "-",
        str(size or "-"),
        str(0 if loader.fallback else loader.worker_count),
        _rate(size * (1 - loader.start_share) / timing.period) if size and timing else "-",
        "-" if loader.waiting_share is None else f"{loader.lost_share:.0%}",
        verdict.label or _LEVELS_IN_SHORT.get(verdict.level, verdict.level),
    )


def _rate(per_second: float) -> str:
    return f"{per_second:,.{1 if per_second < 100 else 0}f}"


def details(loader: LoaderRecord, headline: Verdict) -> list[str]:
    """Paragraphs. One that has several lines quotes code or an error."""
    own = [advice.judge_loader(loader), *filter(None, map(advice.judge_child, loader.workers))]
    verdicts = [
        f"{each.sentence} {each.evidence}\n{each.quote}".strip()
        for each in dict.fromkeys(own)
        if each != headline
    ]
    pids = ", ".join(str(worker.pid) for worker in loader.workers)
    paragraphs = [
        *verdicts,
        _stages(loader),
        "\n".join(["Lines that take most of the workers' time:", *map(_hot_line, loader.hot_lines)])
        * bool(loader.hot_lines),
        _waits(loader),
        _start(loader),
        _sent(loader),
        f"Process ids of the workers: {pids}." * bool(pids),
    ]
    return [*filter(None, paragraphs)]


def _stages(loader: LoaderRecord) -> str:
    if not (timing := loader.timing) or not timing.working or not loader.workers:
        return ""
    shares = ", ".join(
        f"{stage} {getattr(timing, stage) / timing.working:.0%}"
        for stage in ("reading", "collating", "sending")
    )
    cpu = format_seconds(timing.worker_cpu)
    return f"A batch takes a worker {format_seconds(timing.working)} ({cpu} of CPU): {shares}."


def _hot_line(line: HotLine) -> str:
    call = f"\n      which calls {line.call}" * bool(line.call)
    return f"{line.share:4.0%}  {line.place}: {line.code}{call}"


def _waits(loader: LoaderRecord) -> str:
    if not (waits := loader.waits):
        return ""
    step, top = -(-len(waits) // _SPARKLINE_WIDTH), max(waits)
    bars = "".join(
        _bar(max(waits[at : at + step]) / (top or 1)) for at in range(0, len(waits), step)
    )
    return f"Wait for each batch of this epoch, up to {format_seconds(top)}: {bars}"


def _bar(share: float) -> str:
    return _STEPS[round(share * (len(_STEPS) - 1))]


def _start(loader: LoaderRecord) -> str:
    sentences = []
    if (whole := loader.start_seconds) is not None:
        sentences.append(f"The first batch arrived after {format_seconds(whole)}.")
        if whole > _SLOW_START_SECONDS and loader.start_parts:
            parts = [
                f"{format_seconds(seconds)} for {name}"
                for name, seconds in loader.start_parts
                if seconds > whole * _LEAST_SHARE_OF_A_START
            ]
            sentences.append(f"That was {', '.join(parts)}.")
    if loader.cold_start:
        sentences.append(f"New Python processes had to start, because {loader.cold_start}.")
    return " ".join(sentences)


def _sent(loader: LoaderRecord) -> str:
    if loader.sent_bytes is None:
        return ""
    largest = f", of which {loader.largest_part} is the largest part" * bool(loader.largest_part)
    return f"The workers were sent {format_size(loader.sent_bytes)}{largest}."


def stop_notice(workers: list[Worker]) -> str:
    lines = [f"{worker.full_name} had spent {worker.stuck_at}" for worker in workers]
    return format_listing("when you pressed Stop, work was slow or stuck here", lines)


def panel_as_text(snapshot: StatusSnapshot) -> str:
    """The whole panel, for where there is no widget front end."""
    overview = Overview.of(snapshot)
    blocks = [str(overview.verdict), *map(_section, overview.current)]
    if len(overview.recent) > 1:
        blocks.append(_aligned([LOADER_COLUMNS, *map(loader_row, overview.recent)]))
    for loader in overview.recent:
        inside = textwrap.indent("\n".join(details(loader, overview.verdict)), "  ")
        blocks.append(f"Details of {title(loader)}: {progress(loader)}\n{inside}".rstrip())
    return "\n\n".join(blocks)


def _section(section: Section) -> str:
    lines = []
    if loader := section.loader:
        lines += [f"{title(loader)}: {progress(loader)}", settings(loader)]
    if rows := [(*worker_row(each), _timeline(each.timeline)) for each in section.rows]:
        lines.append(_aligned([(*WORKER_COLUMNS, "Last minute"), *rows]))
    return "\n".join(lines)


def _timeline(seconds: tuple[Second, ...]) -> str:
    pairs = (seconds[at : at + 2] for at in range(0, len(seconds), 2))
    busiest = (max(pair, key=lambda second: second.share) for pair in pairs)
    return "".join("!" if each.activity == "stuck" else _bar(each.share) for each in busiest)


def _aligned(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
