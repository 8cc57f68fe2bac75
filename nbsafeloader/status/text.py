"""Status in words, for the panel and for the text table that stands in for it."""

from __future__ import annotations

import math
import textwrap

from nbsafeloader.base.errors import format_seconds, format_size
from nbsafeloader.status.records import HotLine, Loader, Snapshot, Worker

COLUMNS = ("Worker", "PID", "State", "Batches", "Rate", "CPU", "Memory")
NOTHING_YET = "No workers yet. Iterate over a DataLoader that has num_workers above 0."
_SLOW_START_SECONDS = 0.3
_LEAST_SHARE_OF_A_START = 0.05
_STEPS, _SPARKLINE_WIDTH = "▁▂▃▄▅▆▇█", 43


def in_order(snapshot: Snapshot) -> list[Loader | tuple[Worker, Snapshot]]:
    """What runs now, or else ran last, comes first."""

    def urgency(section: Loader | tuple[Worker, Snapshot]) -> tuple[bool, float]:
        if not isinstance(section, Loader):
            are_running = not all(rank.has_ended for rank, _ in snapshot.ranks)
            return are_running, math.inf if are_running else snapshot.ranks_ended
        is_over = section.done == section.total or all(each.has_ended for each in section.workers)
        return not is_over, section.last_active

    return sorted([*snapshot.loaders, *snapshot.ranks], key=urgency, reverse=True)


def cells(worker: Worker) -> tuple[str, ...]:
    return (
        worker.name.removeprefix("DataLoader worker "),
        str(worker.pid),
        worker.state,
        str(worker.batches),
        f"{worker.rate:.{1 if worker.rate < 100 else 0}f}/s",
        f"{worker.cpu:.0f}%" if worker.batches or not worker.has_ended else "-",
        format_size(worker.memory) if worker.memory and not worker.has_ended else "-",
    )


def note(worker: Worker) -> str | None:
    stuck = "Stopped after" if worker.state == "stopped" else "Stuck for"
    return worker.error or (worker.stuck_at and f"{stuck} {worker.stuck_at}")


def on_stop(worker: Worker) -> str:
    owners = [worker.loader, None if worker.rank is None else f"rank {worker.rank}"]
    who = " of ".join(filter(None, [worker.name, *owners])) if worker.loader else worker.name
    return f"{who} was stopped after {worker.stuck_at}"


def progress(loader: Loader) -> str:
    of_total = "" if loader.total is None else f" of {loader.total}"
    return f"epoch {loader.epoch}, batch {loader.done}{of_total}"


def figures(loader: Loader) -> list[tuple[str, str]]:
    started, share, sent = loader.start_seconds, loader.waiting_share, loader.sent_bytes
    of_workers = [
        ("started in", "-" if started is None else f"{started:.2f} s"),
        ("sent", "nothing (fork)" if sent is None else format_size(sent)),
    ]
    waited = "training waited", "-" if share is None else f"{share:.0%} of the time"
    return [waited] if loader.fallback else [*of_workers, waited]


def stages(loader: Loader) -> str:
    if not (timing := loader.timing) or not timing.working:
        return ""
    shares = ", ".join(
        f"{stage} {getattr(timing, stage) / timing.working:.0%}"
        for stage in ("reading", "collating", "sending")
    )
    cpu = format_seconds(timing.worker_cpu)
    return f"A batch takes a worker {format_seconds(timing.working)} ({cpu} of CPU): {shares}."


def waits(loader: Loader) -> str:
    return f"Wait for each batch, up to {format_seconds(max(loader.waits))}"


def start(loader: Loader) -> str:
    sentences, whole = [], loader.start_seconds or 0
    if whole > _SLOW_START_SECONDS and loader.start_parts:
        parts = [
            f"{name} ({format_seconds(seconds)})"
            for name, seconds in loader.start_parts
            if seconds > whole * _LEAST_SHARE_OF_A_START
        ]
        sentences.append(f"The start went on {', '.join(parts)}.")
    if loader.cold_start:
        sentences.append(f"It started cold: {loader.cold_start}.")
    if loader.largest_part:
        sentences.append(f"The largest part of what is sent is {loader.largest_part}.")
    return " ".join(sentences)


def rank_line(rank: Worker) -> str:
    _, pid, _, _, _, cpu, memory = cells(rank)
    return f"pid {pid}" + f", CPU {cpu}, memory {memory}" * (cpu != "-")


def table(snapshot: Snapshot) -> str:
    sections = [
        _loader(each) if isinstance(each, Loader) else _rank(*each) for each in in_order(snapshot)
    ]
    return "\n\n".join(sections) or NOTHING_YET


def _rank(rank: Worker, below: Snapshot) -> str:
    lines = [note(rank), table(below) if below.loaders else None]
    inside = textwrap.indent("\n".join(filter(None, lines)), "    ")
    return f"{rank.name}: {rank.state}, {rank_line(rank)}\n{inside}".rstrip()


def _loader(loader: Loader) -> str:
    rows = [COLUMNS, *map(cells, loader.workers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{loader.name}: {progress(loader)}",
        "; ".join(" ".join(figure) for figure in figures(loader)),
    ]
    if loader.fallback:
        return "\n".join([*lines, loader.advice])
    for row, remark in zip(rows, [None, *map(note, loader.workers)], strict=True):
        lines.append("  ".join(map(str.rjust, row, widths)))
        lines.append(textwrap.indent(remark or "", "    "))
    lines += [stages(loader), *map(_hot_line, loader.hot_lines)]
    lines += [f"{waits(loader)}: {_sparkline(loader.waits)}"] if loader.waits else []
    return "\n".join(filter(None, [*lines, start(loader), loader.advice]))


def _hot_line(line: HotLine) -> str:
    call = f"\n        in {line.call}" * bool(line.call)
    return f"{line.share:6.0%}  {line.place}: {line.code}{call}"


def _sparkline(values: tuple[float, ...]) -> str:
    step, top = -(-len(values) // _SPARKLINE_WIDTH), max(values) or 1
    highest = (max(values[at : at + step]) for at in range(0, len(values), step))
    return "".join(_STEPS[round(value / top * (len(_STEPS) - 1))] for value in highest)
