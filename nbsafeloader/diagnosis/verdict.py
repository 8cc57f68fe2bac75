"""From the loads on both sides to a Comparison."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from nbsafeloader.diagnosis import differences
from nbsafeloader.diagnosis.comparison import Comparison
from nbsafeloader.diagnosis.differences import Difference, Place
from nbsafeloader.diagnosis.trial import Load

_ERROR_SHOWN = 600
_PATHS_SHOWN = 5


def judge(
    workers: Load, notebook: Load, unsteady: Collection[Place] = (), notes: Iterable[str] = ()
) -> Comparison:
    """`unsteady` has the places that differ between two loads in the notebook."""
    count = min(len(workers.batches), len(notebook.batches))
    found = differences.steady(differences.between(workers.batches, notebook.batches), unsteady)
    there, here = _outcome(workers, count), _outcome(notebook, count)
    inconclusive = ""
    if workers.failure and workers.failure.is_fatal and not notebook.failure:
        here = "", "not tried, since that might harm the notebook"
    if stream := workers.spared or notebook.spared:
        inconclusive = (
            f"batch {count} reads {stream}, which comparing would use up. Create it inside the "
            "dataset's __iter__, and compare again."
        )
    elif there[0] != here[0]:
        found.append(Difference(differences.ROOT, count, there[1], here[1]))
    elif workers.failure:
        inconclusive = f"in both the workers and the notebook, batch {count} {here[1]}"
    elif not count:
        inconclusive = "the loader gave no batches."
    elif not differences.has_value(notebook.batches):
        inconclusive = "types and shapes agree, but the batches hold no value that can be compared."
    if unsteady:
        varying = (
            f"{listed(path for path, _ in unsteady)} could not be compared, since two loads in the "
            "notebook with the same seeds differ there. Draw random numbers from torch, "
            "numpy.random or random, or seed your generator from get_worker_info().seed."
        )
        if found or inconclusive:
            notes = [varying, *notes]
        else:
            inconclusive = varying
    return Comparison(count, tuple(found), tuple(notes), inconclusive)


def listed(paths: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(paths))
    more = len(distinct) - _PATHS_SHOWN
    return ", ".join(distinct[:_PATHS_SHOWN]) + f" and {more} more" * (more > 0)


def _outcome(load: Load, number: int) -> tuple[str, str]:
    """What came of asking for that batch: a word to compare, and text to show."""
    if number < len(load.batches):
        return "batch", "loaded"
    if load.failure:
        return load.failure.type, f"raised {differences.shorten(load.failure.text, _ERROR_SHOWN)}"
    return "end", "no more batches"
