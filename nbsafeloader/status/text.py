"""Choose and order what the panel shows, and put it into words.

jupyter/panel.py lays these words out as HTML. `panel_as_text` is the same panel as plain text.
"""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbsafeloader.base.errors import format_listing, format_seconds, format_size
from nbsafeloader.status import advice
from nbsafeloader.status.advice import Verdict
from nbsafeloader.status.records import LoaderFigures, Second, StatusSnapshot, Worker

WORKER_COLUMNS = ("", "State", "Working rate", "CPU", "Memory")
LOADER_COLUMNS = ("Recent loaders", "Cell", "Batch size", "Workers", "Samples/s", "Loop waits", "")
_NOTHING_YET = Verdict(
    "unknown", "No DataLoader has been timed yet", "run your training loop with this panel open"
)
_LEVEL_LABELS = {"good": "keeps up", "unknown": "too early"}
_SLOW_START_SECONDS = 0.3
_LEAST_SHARE_OF_A_START = 0.05
_BARS, _SPARKLINE_WIDTH = "▁▂▃▄▅▆▇█", 32


class JudgedLoader(NamedTuple):
    loader: LoaderFigures
    verdict: Verdict


@dataclass(frozen=True)
class Section:
    """A loader with its workers. In a rank, the rank itself is the first row."""

    loader: LoaderFigures | None
    rank: Worker | None = None

    @property
    def rows(self) -> list[Worker]:
        return [*filter(None, [self.rank]), *(self.loader.workers if self.loader else ())]


@dataclass(frozen=True)
class Overview:
    """What the panel shows of a snapshot, from the top down."""

    verdict: Verdict
    current: list[Section]  # what runs now or ran last: one loader, or all ranks
    recent: list[JudgedLoader]  # newest first

    @classmethod
    def of(cls, snapshot: StatusSnapshot) -> Overview:
        own = _judge_newest_first(snapshot.loaders)
        newest = own[0].loader if own else None
        ranks = [(rank, _judge_newest_first(its.loaders)) for rank, its in snapshot.ranks]
        of_ranks = [each for _, loaders in ranks for each in loaders]
        are_running = not all(rank.has_ended for rank, _ in ranks)
        if ranks and (are_running or not newest or snapshot.ranks_ended > newest.last_active):
            sections = [Section(its[0].loader if its else None, rank) for rank, its in ranks]
            return cls(_verdict_on_ranks(ranks), sections, of_ranks + own)
        verdict, subject = _verdict_on_loaders(own)
        shown = newest if newest and newest.is_running else subject
        return cls(verdict, [Section(shown)] if shown else [], own + of_ranks)


def _judge_newest_first(loaders: Sequence[LoaderFigures]) -> list[JudgedLoader]:
    """Return each loader with its verdict, running loaders first and then the newest.

    Running loaders are ordered by their start, so that they do not keep changing places.
    """

    def recency(loader: LoaderFigures) -> tuple[bool, float]:
        return loader.is_running, loader.began if loader.is_running else loader.last_active

    def with_distinct_name(loader: LoaderFigures) -> LoaderFigures:
        """Add the length to the name, if another loader in its cell has that name.

        Lightning's loaders for training and validation have no names, and one dataset class.
        """
        sizes = {
            each.total for each in loaders if (each.name, each.cell) == (loader.name, loader.cell)
        }
        if len(sizes) == 1 or not loader.total:
            return loader
        return replace(loader, name=f"{loader.name} of {loader.total} batches")

    named = map(with_distinct_name, sorted(loaders, key=recency, reverse=True))
    return [JudgedLoader(each, advice.judge_loader(each)) for each in named]


def _verdict_on_loaders(newest_first: list[JudgedLoader]) -> tuple[Verdict, LoaderFigures | None]:
    """Return the headline for one process's loaders, and the loader that it is about.

    Loaders that take turns, as in training and validation, are judged together.
    """
    if not newest_first:
        return _NOTHING_YET, None
    (newest, verdict), *older = newest_first
    in_turns = newest_first[:1] + [each for each in older if each.loader.began > newest.first_began]
    whole = sum(each.loader.whole_epoch_seconds for each in in_turns)
    slow = [each for each in in_turns if each.verdict.level == "slow"]
    is_in_trouble = verdict.level in ("failed", "stuck") or newest.fallback
    if is_in_trouble or len(in_turns) == 1 or not (whole and slow):
        return verdict, newest
    worst, on_worst = max(slow, key=lambda each: _lost_seconds(each.loader))
    if (lost := _lost_seconds(worst) / whole) >= advice.TOLERABLE_WAIT:
        return on_worst, worst
    evidence = f"{worst.full_name} is slow, but waiting for it takes only {lost:.0%} of the time."
    return Verdict("good", "Loading keeps up overall", "there is little to gain", evidence), newest


def _lost_seconds(loader: LoaderFigures) -> float:
    return loader.lost_share * loader.whole_epoch_seconds


def _verdict_on_ranks(ranks: list[tuple[Worker, list[JudgedLoader]]]) -> Verdict:
    """Return the worst verdict on any rank or its loaders.

    Between equally bad verdicts a loader's wins, since ranks wait for their loaders.
    """
    verdicts = [_verdict_on_loaders(loaders)[0] for _, loaders in ranks]
    verdicts += filter(None, (advice.judge_child(rank) for rank, _ in ranks))
    worst_first = ["failed", "stuck", "slow", "good", "unknown"]
    return min(verdicts, key=lambda verdict: worst_first.index(verdict.level))


def title(loader: LoaderFigures) -> str:
    return loader.name if loader.rank is None else f"Rank {loader.rank}: {loader.name}"


def settings(loader: LoaderFigures) -> str:
    size = f"batch_size={loader.batch_size}" if loader.batch_size else ""
    cell = loader.cell and f"Cell {loader.cell}"
    return ", ".join(filter(None, [cell, size, f"num_workers={loader.worker_count}"]))


def progress(loader: LoaderFigures) -> str:
    if not loader.epoch:
        return "starting" if loader.is_running else "could not start"
    of_total = "" if loader.total is None else f" of {loader.total}"
    return f"epoch {loader.epoch}, batch {loader.done}{of_total}"


def worker_row(worker: Worker) -> tuple[str, ...]:
    """Return the texts for `WORKER_COLUMNS`."""
    state = "reading" if worker.state == "loading" else worker.state
    return (
        worker.name.replace("DataLoader worker", "Worker"),
        "stuck" if worker.stuck_at and not worker.has_ended else state,
        f"{_format_rate(worker.rate)} batches/s" if worker.batches else "-",
        f"{worker.cpu:.0f}%" if worker.batches or not worker.has_ended else "-",
        format_size(worker.memory) if worker.memory and not worker.has_ended else "-",
    )


def loader_row(loader: LoaderFigures, verdict: Verdict) -> tuple[str, ...]:
    """Return the texts for `LOADER_COLUMNS`."""
    size, timing = loader.batch_size, loader.timing
    return (
        title(loader),
        loader.cell or "-",
        str(size or "-"),
        str(0 if loader.fallback else loader.worker_count),
        _format_rate(size * (1 - loader.start_share) / timing.period) if size and timing else "-",
        "-" if loader.waiting_share is None else f"{loader.lost_share:.0%}",
        verdict.label or _LEVEL_LABELS.get(verdict.level, verdict.level),
    )


def _format_rate(per_second: float) -> str:
    return f"{per_second:,.{1 if per_second < 100 else 0}f}"


def details(loader: LoaderFigures, verdict: Verdict, headline: Verdict) -> list[str]:
    """Return the paragraphs of a loader's details, without repeating the panel's `headline`.

    In a paragraph of several lines, those after the first quote code or an error.
    """
    own = [verdict, *filter(None, map(advice.judge_child, loader.workers))]
    verdicts = [
        f"{each.sentence} {each.evidence}\n{each.quote}".strip()
        for each in dict.fromkeys(own)
        if each != headline
    ]
    pids = ", ".join(str(worker.pid) for worker in loader.workers)
    paragraphs = [
        *verdicts,
        _describe_stages(loader),
        _describe_hot_lines(loader),
        _describe_waits(loader),
        _describe_start(loader),
        _describe_payload(loader),
        f"Process ids of the workers: {pids}." * bool(pids),
    ]
    return [*filter(None, paragraphs)]


def _describe_stages(loader: LoaderFigures) -> str:
    if not (timing := loader.timing) or not timing.working or not loader.workers:
        return ""
    shares = ", ".join(
        f"{stage} {getattr(timing, stage) / timing.working:.0%}"
        for stage in ("reading", "collating", "sending")
    )
    cpu = format_seconds(timing.worker_cpu)
    return f"A batch takes a worker {format_seconds(timing.working)} ({cpu} of CPU): {shares}."


def _describe_hot_lines(loader: LoaderFigures) -> str:
    rows = ["Lines that take most of the workers' time:"] if loader.hot_lines else []
    for line in loader.hot_lines:
        rows.append(f"{line.share:4.0%}  {line.place}: {line.code}")
        if line.call:
            rows.append(f"      which calls {line.call}")
    return "\n".join(rows)


def _describe_waits(loader: LoaderFigures) -> str:
    if not (waits := loader.waits):
        return ""
    step, top = -(-len(waits) // _SPARKLINE_WIDTH), max(waits)
    bars = "".join(
        _bar(max(waits[at : at + step]) / (top or 1)) for at in range(0, len(waits), step)
    )
    return f"Wait for each batch of this epoch, up to {format_seconds(top)}: {bars}"


def _bar(share: float) -> str:
    return _BARS[round(share * (len(_BARS) - 1))]


def _describe_start(loader: LoaderFigures) -> str:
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


def _describe_payload(loader: LoaderFigures) -> str:
    if loader.sent_bytes is None:
        return ""
    largest = f", of which {loader.largest_part} is the largest part" * bool(loader.largest_part)
    return f"The workers were sent {format_size(loader.sent_bytes)}{largest}."


def stop_notice(workers: list[Worker]) -> str:
    """Return the notice on workers and ranks that were stuck when the user pressed Stop."""
    lines = [f"{worker.full_name} had spent {worker.stuck_at}" for worker in workers]
    return format_listing("when you pressed Stop, work was slow or stuck here", lines)


def panel_as_text(snapshot: StatusSnapshot) -> str:
    """Return the whole panel as plain text, for where there is no widget front end."""
    overview = Overview.of(snapshot)
    blocks = [str(overview.verdict), *map(_section_text, overview.current)]
    if len(overview.recent) > 1:
        rows = [loader_row(*each) for each in overview.recent]
        blocks.append(_align_columns([LOADER_COLUMNS, *rows]))
    for loader, verdict in overview.recent:
        inside = textwrap.indent("\n".join(details(loader, verdict, overview.verdict)), "  ")
        blocks.append(f"Details of {title(loader)}: {progress(loader)}\n{inside}".rstrip())
    return "\n\n".join(blocks)


def _section_text(section: Section) -> str:
    lines = []
    if loader := section.loader:
        lines += [f"{title(loader)}: {progress(loader)}", settings(loader)]
    if rows := [(*worker_row(each), _timeline_text(each.timeline)) for each in section.rows]:
        lines.append(_align_columns([(*WORKER_COLUMNS, "Last minute"), *rows]))
    return "\n".join(lines)


def _timeline_text(seconds: tuple[Second, ...]) -> str:
    """Return one bar for every two seconds, or "!" where the process was stuck."""
    pairs = (seconds[at : at + 2] for at in range(0, len(seconds), 2))
    busiest = (max(pair, key=lambda second: second.share) for pair in pairs)
    return "".join("!" if each.activity == "stuck" else _bar(each.share) for each in busiest)


def _align_columns(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
