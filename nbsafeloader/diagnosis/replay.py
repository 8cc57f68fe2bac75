"""`%nbsafeloader replay`: fetch in the notebook the sample that last raised in a worker.

The error then has a real traceback, which `%debug` can open.
"""

from __future__ import annotations

import itertools
import time
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nbsafeloader.base.errors import ON_CHILD_START_FIX
from nbsafeloader.base.objects import origins
from nbsafeloader.diagnosis.loader_runs import (
    WorkerParts,
    all_generators,
    rng_states,
    run_as_worker,
)
from nbsafeloader.loaders.code_versions import FullName, format_names, full_name
from nbsafeloader.loaders.failures import FailedSample, LoaderSettings
from nbsafeloader.loaders.sample_tracker import FailedFetch
from nbsafeloader.loaders.simulation.simulated_worker import SimulatedWorker
from nbsafeloader.loaders.worker_group import sent_parts

_MOST_RETRIES, _RETRY_SECONDS = 1000, 5
_PASSED_WITH_NEW_CODE = "It did not fail this time. Run your loop again to confirm the fix."
_RAN_OLD_CODE = "nbsafeloader: this replayed the OLD code. It says nothing about your fix."
_PASSED = (
    "It did not fail in the notebook. If you have fixed the data since, run your loop "
    "again.\nOtherwise it may depend on the samples that were read before it, or on something "
    "that the notebook has set up inside a library's C code, such as a plug-in. If you have such "
    f"set-up, {ON_CHILD_START_FIX}"
)


def replay(failed: FailedSample) -> str:
    """Repeat the failed fetch. Raise what it raises, or else return what to tell the user."""
    __tracebackhide__ = True
    fetch, where = failed.fetch, f" from Cell {failed.cell}" * bool(failed.cell)
    failure = (
        f"the {failed.error_type}{where}, which worker {fetch.worker} of {failed.loader_name} "
        f"raised while {fetch.activity}"
    )
    if (settings := failed.settings()) is None:
        return (
            f"Cannot replay {failure}: that dataset has been replaced or deleted since.\n"
            "Run your loop again. If it still fails, replay that failure."
        )
    # A dataset keeps its old class, but calls a global function by name, and so gets the new one.
    redefined = set(failed.code.redefined())
    held = {full_name(d) for d in settings.held_definitions() if not origins.is_found_by_name(d)}
    runs_old, runs_new = redefined & held, redefined - held
    print(f"Replaying {failure}.\n{_describe_redefinitions(runs_old, runs_new)}")

    def work(parts: WorkerParts) -> None:
        __tracebackhide__ = True
        _fetch_with_retries(replace(settings, **parts), fetch)

    simulated = SimulatedWorker(sent_parts(settings))
    try:
        run_as_worker(simulated, fetch.worker, settings.num_workers, fetch.seed, work)
    except Exception as error:
        if runs_old:  # say it again, since a long traceback pushes the first words out of sight
            error.__notes__ = [*getattr(error, "__notes__", ()), _RAN_OLD_CODE]
        raise
    return _PASSED_WITH_NEW_CODE if runs_new else _PASSED


def _describe_redefinitions(runs_old: set[FullName], runs_new: set[FullName]) -> str:
    sentences = []
    if runs_new:
        sentences.append(
            f"You have redefined {format_names(sorted(runs_new))} since, and this replay runs the "
            "new code."
        )
    if runs_old:
        sentences.append(
            f"You have redefined {format_names(sorted(runs_old))} since, but this replay runs the "
            "OLD code, which that loader still holds. To try the new code, build the dataset and "
            "the loader again, and run your loop."
        )
    return "\n".join(sentences) or "Its classes and functions have not changed since."


def _fetch_with_retries(settings: LoaderSettings, fetch: FailedFetch) -> None:
    """Fetch once, or many times if that draws random numbers, as the worker's are not known."""
    __tracebackhide__ = True
    generators = all_generators(sent_parts(settings))
    before, deadline = rng_states(generators), time.monotonic() + _RETRY_SECONDS
    _fetch_once(settings, fetch)
    if rng_states(generators) != before:
        print("The sample uses random numbers, and did not fail with these. Trying others.")
        for _ in range(_MOST_RETRIES):
            if time.monotonic() > deadline:
                break
            _fetch_once(settings, fetch)


def _fetch_once(settings: LoaderSettings, fetch: FailedFetch) -> None:
    """Fetch through a DataLoader, which knows how each kind of dataset is to be asked."""
    __tracebackhide__ = True
    options: dict[str, Any] = {"batch_size": None, "sampler": [fetch.task]}
    if is_iterable := isinstance(settings.dataset, IterableDataset):
        options = {"batch_size": settings.batch_size, "drop_last": settings.drop_last}
    elif fetch.task is None:  # worker_init_fn raised, and `run_as_worker` has repeated that
        return
    elif settings.is_batched:
        options = {"batch_sampler": [fetch.task]}
    is_part_of_a_batch = fetch.is_one_sample and settings.is_batched
    collate_fn = list if is_part_of_a_batch else settings.collate_fn
    generator = torch.Generator()  # so that only the dataset draws from torch's global one
    loader = DataLoader(settings.dataset, collate_fn=collate_fn, generator=generator, **options)
    if is_iterable:
        for _ in itertools.islice(loader, 1 + fetch.batches_before):
            pass
    else:
        next(iter(loader))  # a loop would swallow a StopIteration
