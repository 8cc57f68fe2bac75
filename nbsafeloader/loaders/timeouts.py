"""Say which worker a loader's `timeout` ran out on, and where that worker is."""

from __future__ import annotations

import time

from nbsafeloader.processes.parent.child import Child
from nbsafeloader.status.children import ChildEntry
from nbsafeloader.status.shared_status import ARRIVING, STARTING

_LONGEST_LOOK = 3


def is_one(error: Exception) -> bool:
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


def explain(error: Exception, workers: list[Child], are_persistent: bool) -> list[Child]:
    """It stays torch's error, and begins with torch's words. Returns the workers that hang."""
    for worker in workers:
        worker.entry.look()
    busy = [each for each in workers if each.entry.status and each.entry.figures.state != "waiting"]
    now = time.perf_counter()
    longest = max((now - each.entry.figures.since for each in busy), default=0)
    late = [each for each in busy if now - each.entry.figures.since >= longest / 2]
    deadline = now + _LONGEST_LOOK
    lines = [f"{each} {_whereabouts(each.entry, deadline)}" for each in late]
    hanging = [each for each in late if each.entry.figures.state not in ARRIVING]
    if hanging and are_persistent:
        lines.append(
            "A persistent worker stays stuck. Build the DataLoader again to get new workers."
        )
    error.args = ("\n".join([str(error), *lines]),)
    return hanging


def _whereabouts(entry: ChildEntry, deadline: float) -> str:
    """It takes a second to tell that a worker's heartbeat is missing."""
    while entry.figures.state not in (*ARRIVING, "waiting") and time.perf_counter() < deadline:
        if entry.knows_its_line or not entry.status:
            break
        time.sleep(0.05)
        entry.look()
    if position := entry.position():
        return f"has spent {position}"
    is_starting = entry.figures.state in STARTING
    return (
        "is still starting. Raise the timeout."
        if is_starting
        else "was slow, but has moved on since."
    )
