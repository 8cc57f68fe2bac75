"""compare(): load a few batches in real workers and in the notebook, and see what differs.

From the loads on both sides to a Comparison.
"""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nbsafeloader.base import torch_private
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.this_process import this_process
from nbsafeloader.diagnosis import batch_diff, loader_runs
from nbsafeloader.diagnosis.batch_diff import Difference, DifferenceKey
from nbsafeloader.diagnosis.loader_runs import ComparedLoader, LoadedBatches, NotebookRuns
from nbsafeloader.diagnosis.reports import Comparison
from nbsafeloader.loaders.worker_group import sent_parts

_MOST_RELOADS = 6  # an unseeded coin may well fall the same way twice
_ON_RUNNING_HERE = (
    "To compare, your dataset also ran in the notebook. Your variables and random generators are "
    "unchanged. If it writes files, it wrote them in this run too."
)


@stable_name
def compare(loader: Any, batches: int = 4) -> Comparison:
    """Load a DataLoader's first batches in workers and here, with the same indices and seeds.

    The report has `.ok`, `.differences` and `.notes`. This runs the dataset, `collate_fn` and
    `worker_init_fn` in this process too, and leaves generators, streams and objects as they were.
    """
    require_loader(loader)
    if isinstance(batches, bool) or not isinstance(batches, numbers.Integral):
        raise TypeError(f"batches is of type {type(batches).__name__}, but must be an integer.")
    if batches < 1:
        raise ValueError(f"batches is {batches}, but must be at least 1.")
    trial = ComparedLoader(loader, int(batches))
    # Workers go first, so that nothing that running here leaves behind can reach them.
    in_workers, starts = trial.load_in_workers(trial.count)
    if len(starts) == 1 and (
        loader.worker_init_fn or loader_runs.private_generators(sent_parts(loader))
    ):
        # It takes two workers to tell a fresh seed from one that was lost on the way.
        starts |= {trial.workers + n: each for n, each in trial.load_in_workers(1)[1].items()}
    rehearsal = NotebookRuns(trial, starts)
    is_fatal = in_workers.spared or (in_workers.failure and in_workers.failure.is_fatal)
    count = len(in_workers.batches) if is_fatal else trial.count
    in_notebook = rehearsal.load(count) if count else LoadedBatches()
    unsteady = _unsteady(in_workers, in_notebook, rehearsal)
    notes = [*_on_generators(trial, rehearsal, is_fatal=bool(is_fatal)), *_on_workers(trial)]
    if in_notebook.batches or in_notebook.failure:
        notes.append(_ON_RUNNING_HERE)
    return build_comparison(in_workers, in_notebook, unsteady, notes)


def require_loader(value: Any) -> None:
    if not isinstance(value, DataLoader):
        raise TypeError(
            f"compare needs a torch DataLoader, but got a value of type {type(value).__name__}. "
            "Pass one such as DataLoader(dataset, num_workers=2)."
        )


def _unsteady(
    in_workers: LoadedBatches, in_notebook: LoadedBatches, rehearsal: NotebookRuns
) -> list[batch_diff.DifferenceKey]:
    """Load again while differences remain, to see which of them the notebook has with itself."""
    found = batch_diff.find_differences(in_workers.batches, in_notebook.batches)
    unsteady: dict[batch_diff.DifferenceKey, Any] = {}
    for _ in range(_MOST_RELOADS):
        if not batch_diff.without_random(found, unsteady):
            break
        again = rehearsal.load(min(len(in_workers.batches), len(in_notebook.batches)))
        unsteady |= batch_diff.find_differences(again.batches, in_notebook.batches)
    return list(unsteady)


def _on_generators(trial: ComparedLoader, rehearsal: NotebookRuns, is_fatal: bool) -> Iterator[str]:
    if rehearsal.seeded_afresh:
        yield (
            f"Each worker seeds {_join_paths(rehearsal.seeded_afresh)} differently, so the comparison "
            "used the workers' random states in the notebook too."
        )
    if is_fatal or not rehearsal.has_private_generators:
        return
    others = {}
    if trial.workers > 1:
        others["workers"] = rehearsal.trace(worker=1, epoch=0)
    if not trial.loader.persistent_workers:
        others["epochs"] = rehearsal.trace(worker=0, epoch=1)
    first, across = rehearsal.trace(worker=0, epoch=0), dict[str, list[str]]()
    for what, other in others.items():
        for path in loader_runs.repeating_generators(first, other):
            if path not in rehearsal.seeded_afresh:
                across.setdefault(path, []).append(what)
    for where in dict.fromkeys(map(tuple, across.values())):
        held = _join_paths(path for path in across if tuple(across[path]) == where)
        yield (
            f"Augmentations repeat across {' and '.join(where)}, as they do under fork, because "
            f"each worker gets a copy of this random generator, always in the same state: {held}. "
            "In worker_init_fn, call info = torch.utils.data.get_worker_info(), and seed the "
            "worker's copy from info.seed. The worker's dataset is info.dataset."
        )


def _on_workers(trial: ComparedLoader) -> Iterator[str]:
    """Where the workers that ran are not quite the loader's own, or prove less than it seems."""
    loader = trial.loader
    if not loader.num_workers:
        yield f"The loader has num_workers=0, so it was tried with {trial.workers} workers."
    if trial.start_method == "fork":
        yield (
            "The workers were forked, so nothing had to be sent to them. "
            'To try spawned ones, give the loader multiprocessing_context="spawn".'
        )
    elif this_process.installation is None and not trial.has_our_context:
        yield (
            "nbsafeloader was not active, so these were PyTorch's plain workers. Run %load_ext "
            "nbsafeloader, or nbsafeloader.install()."
        )
    if loader.persistent_workers and torch_private.PERSISTENT_ITERATOR.of(loader):
        yield (
            "New workers were compared. The loader's persistent ones were left alone, "
            "and still have the dataset as it was when they started."
        )
    if trial.spares_sampler:
        yield "The sampler can be read only once, so the dataset's first indices were used instead."
    if type(loader).__iter__ is not DataLoader.__iter__:
        yield (
            f"Batches were compared as they leave the workers. {type(loader).__name__}.__iter__ "
            "was not run."
        )


_ERROR_SHOWN = 600
_PATHS_SHOWN = 5


def build_comparison(
    workers: LoadedBatches,
    notebook: LoadedBatches,
    unsteady: Collection[DifferenceKey] = (),
    notes: Iterable[str] = (),
) -> Comparison:
    """`unsteady` has the places that differ between two loads in the notebook."""
    count = min(len(workers.batches), len(notebook.batches))
    found = batch_diff.without_random(
        batch_diff.find_differences(workers.batches, notebook.batches), unsteady
    )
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
        found.append(Difference(batch_diff.ROOT, count, there[1], here[1]))
    elif workers.failure:
        inconclusive = f"in both the workers and the notebook, batch {count} {here[1]}"
    elif not count:
        inconclusive = "the loader gave no batches."
    elif not batch_diff.has_value(notebook.batches):
        inconclusive = "types and shapes agree, but the batches hold no value that can be compared."
    if unsteady:
        varying = (
            f"{_join_paths(path for path, _ in unsteady)} could not be compared, since two loads in the "
            "notebook with the same seeds differ there. Draw random numbers from torch, "
            "numpy.random or random, or seed your generator from get_worker_info().seed."
        )
        if found or inconclusive:
            notes = [varying, *notes]
        else:
            inconclusive = varying
    return Comparison(count, tuple(found), tuple(notes), inconclusive)


def _join_paths(paths: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(paths))
    more = len(distinct) - _PATHS_SHOWN
    return ", ".join(distinct[:_PATHS_SHOWN]) + f" and {more} more" * (more > 0)


def _outcome(load: LoadedBatches, number: int) -> tuple[str, str]:
    """What came of asking for that batch: a word to compare, and text to show."""
    if number < len(load.batches):
        return "batch", "loaded"
    if load.failure:
        return load.failure.type, f"raised {batch_diff.shorten(load.failure.text, _ERROR_SHOWN)}"
    return "end", "no more batches"
