"""`compare()`: load a few batches in real workers and in the notebook, and report what differs."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nbsafeloader.base import torch_private
from nbsafeloader.base.objects import origins
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.this_process import this_process
from nbsafeloader.diagnosis import batch_diff, loader_runs
from nbsafeloader.diagnosis.batch_diff import DifferenceKey
from nbsafeloader.diagnosis.loader_runs import ComparedLoader, LoadedBatches, NotebookRuns
from nbsafeloader.diagnosis.reports import Comparison, Difference
from nbsafeloader.loaders.worker_group import sent_parts

_MOST_RELOADS = 6  # an unseeded coin may well fall the same way twice
_ERROR_CHARACTERS_SHOWN = 600
_PATHS_SHOWN = 5
_NOTE_ON_RUNNING_HERE = (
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
    compared = ComparedLoader(loader, int(batches))

    # Workers go first, so that nothing that running here leaves behind can reach them.
    in_workers, initial_states = compared.load_in_workers(compared.batch_count)
    if len(initial_states) == 1 and (
        loader.worker_init_fn or loader_runs.private_generators(sent_parts(loader))
    ):
        # It takes two workers to tell a fresh seed from a state that was lost in sending.
        _, second = compared.load_in_workers(1)
        initial_states |= {compared.worker_count + n: each for n, each in second.items()}

    runs = NotebookRuns(compared, initial_states)
    is_fatal = bool(in_workers.protected_stream or (in_workers.error and in_workers.error.is_fatal))
    count = len(in_workers.batches) if is_fatal else compared.batch_count
    in_notebook = runs.load(count) if count else LoadedBatches()

    random_keys = _find_random_parts(in_workers, in_notebook, runs)
    notes = [*_notes_on_generators(compared, runs, is_fatal), *_notes_on_workers(compared)]
    if in_notebook.batches or in_notebook.error:
        notes.append(_NOTE_ON_RUNNING_HERE)
    return build_comparison(in_workers, in_notebook, random_keys, notes)


def require_loader(value: Any) -> None:
    if not isinstance(value, DataLoader):
        raise TypeError(
            f"compare needs a torch DataLoader, but got a value of type {type(value).__name__}. "
            "Pass one such as DataLoader(dataset, num_workers=2)."
        )


def build_comparison(
    workers: LoadedBatches,
    notebook: LoadedBatches,
    random_keys: Collection[DifferenceKey] = (),
    notes: Iterable[str] = (),
) -> Comparison:
    """Decide whether the two sides agree, differ, or cannot be compared.

    `random_keys` are the parts that differ even between two loads in the notebook.
    """
    count = min(len(workers.batches), len(notebook.batches))
    all_differences = batch_diff.find_differences(workers.batches, notebook.batches)
    differences = batch_diff.without_random(all_differences, random_keys)
    workers_outcome, workers_text = _outcome(workers, count)
    notebook_outcome, notebook_text = _outcome(notebook, count)
    inconclusive = ""
    if workers.error and workers.error.is_fatal and not notebook.error:
        notebook_outcome, notebook_text = "", "not tried, since that might harm the notebook"
    if stream := workers.protected_stream or notebook.protected_stream:
        inconclusive = (
            f"batch {count} reads {stream}, which comparing would use up. Create it inside the "
            "dataset's __iter__, and compare again."
        )
    elif workers_outcome != notebook_outcome:
        differences.append(Difference(batch_diff.ROOT_PATH, count, workers_text, notebook_text))
    elif workers.error:
        inconclusive = f"in both the workers and the notebook, batch {count} {notebook_text}"
    elif not count:
        inconclusive = "the loader gave no batches."
    elif not batch_diff.has_any_value(notebook.batches):
        inconclusive = "types and shapes agree, but the batches hold no value that can be compared."
    if random_keys:
        paths = _join_paths(path for path, _ in random_keys)
        about_randomness = (
            f"{paths} could not be compared, since two loads in the notebook with the same seeds "
            "differ there. Draw random numbers from torch, numpy.random or random, or seed your "
            "generator from get_worker_info().seed."
        )
        if differences or inconclusive:
            notes = [about_randomness, *notes]
        else:
            inconclusive = about_randomness
    return Comparison(count, tuple(differences), tuple(notes), inconclusive)


def _find_random_parts(
    in_workers: LoadedBatches, in_notebook: LoadedBatches, runs: NotebookRuns
) -> list[DifferenceKey]:
    """Return the parts that differ between two loads in the notebook, and so prove nothing.

    It loads again only while some difference from the workers is still unexplained.
    """
    differences = batch_diff.find_differences(in_workers.batches, in_notebook.batches)
    random_parts: dict[DifferenceKey, Difference] = {}
    for _ in range(_MOST_RELOADS):
        if not batch_diff.without_random(differences, random_parts):
            break
        again = runs.load(min(len(in_workers.batches), len(in_notebook.batches)))
        random_parts |= batch_diff.find_differences(again.batches, in_notebook.batches)
    return list(random_parts)


def _notes_on_generators(
    compared: ComparedLoader, runs: NotebookRuns, is_fatal: bool
) -> Iterator[str]:
    """Name the generators whose states came from the workers, and those whose numbers repeat."""
    if runs.adopted_generators:
        yield (
            f"Each worker seeds {_join_paths(runs.adopted_generators)} differently, so the "
            "comparison used the workers' random states in the notebook too."
        )
    if is_fatal or not runs.has_private_generators:
        return
    other_runs = {}
    if compared.worker_count > 1:
        other_runs["workers"] = runs.trace_generators(worker_id=1, epoch=0)
    if not compared.loader.persistent_workers:
        other_runs["epochs"] = runs.trace_generators(worker_id=0, epoch=1)
    first_run, repeats = runs.trace_generators(worker_id=0, epoch=0), dict[str, list[str]]()
    for across, other_run in other_runs.items():
        for path in loader_runs.repeating_generators(first_run, other_run):
            if path not in runs.adopted_generators:
                repeats.setdefault(path, []).append(across)
    for where in dict.fromkeys(map(tuple, repeats.values())):
        paths = _join_paths(path for path in repeats if tuple(repeats[path]) == where)
        yield (
            f"Augmentations repeat across {' and '.join(where)}, as they do under fork, because "
            f"each worker gets a copy of this random generator, always in the same state: {paths}. "
            "In worker_init_fn, call info = torch.utils.data.get_worker_info(), and seed the "
            "worker's copy from info.seed. The worker's dataset is info.dataset."
        )


def _notes_on_workers(compared: ComparedLoader) -> Iterator[str]:
    """Say how the workers that ran differ from the loader's own, or prove less than it seems."""
    loader, process = compared.loader, getattr(compared.context, "Process", object)
    has_our_context = origins.is_in_packages(process.__module__, ("nbsafeloader",))
    if not loader.num_workers:
        yield f"The loader has num_workers=0, so it was tried with {compared.worker_count} workers."
    if compared.start_method == "fork":
        yield (
            "The workers were forked, so nothing had to be sent to them. "
            'To try spawned ones, give the loader multiprocessing_context="spawn".'
        )
    elif this_process.installation is None and not has_our_context:
        yield (
            "nbsafeloader was not active, so these were PyTorch's plain workers. Run %load_ext "
            "nbsafeloader, or nbsafeloader.install()."
        )
    if loader.persistent_workers and torch_private.PERSISTENT_ITERATOR.of(loader):
        yield (
            "New workers were compared. The loader's persistent ones were left alone, "
            "and still have the dataset as it was when they started."
        )
    if compared.has_single_use_sampler:
        yield "The sampler can be read only once, so the dataset's first indices were used instead."
    if type(loader).__iter__ is not DataLoader.__iter__:
        yield (
            f"Batches were compared as they leave the workers. {type(loader).__name__}.__iter__ "
            "was not run."
        )


def _outcome(loaded: LoadedBatches, number: int) -> tuple[str, str]:
    """Return what came of asking for the batch of this number: a word to compare, and a text."""
    if number < len(loaded.batches):
        return "batch", "loaded"
    if error := loaded.error:
        return error.type, f"raised {batch_diff.shorten(error.text, _ERROR_CHARACTERS_SHOWN)}"
    return "end", "no more batches"


def _join_paths(paths: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(paths))
    more = len(distinct) - _PATHS_SHOWN
    return ", ".join(distinct[:_PATHS_SHOWN]) + f" and {more} more" * (more > 0)
