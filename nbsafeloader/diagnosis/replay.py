"""replay(): fetch in the notebook what last raised in a worker."""

from __future__ import annotations

import itertools
import time
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nbsafeloader.base.errors import ON_CHILD_START_FIX
from nbsafeloader.base.objects import origins
from nbsafeloader.diagnosis import loader_runs
from nbsafeloader.diagnosis.loader_runs import Parts, run_as_worker
from nbsafeloader.loaders.failures import FailedSample, LoaderSettings, Name, name_of
from nbsafeloader.loaders.sample_tracker import FailedFetch
from nbsafeloader.loaders.simulation.simulated_worker import SimulatedWorker
from nbsafeloader.loaders.worker_group import sent_parts

_MOST_DRAWS, _DRAWING_SECONDS = 1000, 5
_PASSED_WITH_NEW_CODE = "It did not fail this time. Run your loop again to confirm the fix."
_RAN_OLD_CODE = "nbsafeloader: this replayed the OLD code. It says nothing about your fix."
_PASSED = (
    "It did not fail in the notebook. If you have fixed the data since, run your loop "
    "again.\nOtherwise it may depend on the samples that were read before it, or on something "
    "that the notebook has set up inside a library's C code, such as a plug-in. If you have such "
    f"set-up, {ON_CHILD_START_FIX}"
)


def replay(failed: FailedSample) -> str:
    """Raises what the dataset raises. If it raises nothing, returns what to tell the user."""
    __tracebackhide__ = True
    culprit, where = failed.culprit, f" from Cell {failed.cell}" * bool(failed.cell)
    failure = (
        f"the {failed.error_type}{where}, which worker {culprit.worker} of {failed.loader_name} "
        f"raised while {culprit.words}"
    )
    if (settings := failed.settings()) is None:
        return (
            f"Cannot replay {failure}: that dataset has been replaced or deleted since.\n"
            "Run your loop again. If it still fails, replay that failure."
        )
    changed = failed.redefined()
    outdated = {name_of(d) for d in settings.held_definitions() if not origins.is_found_by_name(d)}
    print(f"Replaying {failure}.\n{_on_code(changed, outdated)}")

    def fetch(parts: Parts) -> None:
        __tracebackhide__ = True
        _fetch_with_other_draws(replace(settings, **parts), culprit)

    simulated = SimulatedWorker(sent_parts(settings))
    try:
        run_as_worker(simulated, culprit.worker, settings.num_workers, culprit.seed, fetch)
    except Exception as error:
        if changed & outdated:  # a long traceback pushes the first words out of sight
            error.__notes__ = [*getattr(error, "__notes__", ()), _RAN_OLD_CODE]
        raise
    return _PASSED_WITH_NEW_CODE if changed - outdated else _PASSED


def _on_code(changed: set[Name], outdated: set[Name]) -> str:
    """A dataset keeps its old class, but calls a function by its name."""
    old, new = (
        ", ".join(dict.fromkeys(name.partition(".")[0] for _, name in sorted(names)))
        for names in (changed & outdated, changed - outdated)
    )
    sentences = [
        f"You have redefined {new} since, and this replay runs the new code." * bool(new),
        f"You have redefined {old} since, but this replay runs the OLD code, which that loader "
        "still holds. To try the new code, build the dataset and the loader again, and run your "
        "loop." * bool(old),
    ]
    return "\n".join(filter(None, sentences)) or "Its classes and functions have not changed since."


def _fetch_with_other_draws(settings: LoaderSettings, culprit: FailedFetch) -> None:
    """The worker's draws are not known, so a sample that makes any is tried again and again."""
    __tracebackhide__ = True
    sources = loader_runs.all_generators(sent_parts(settings))
    before, deadline = loader_runs.states_of(sources), time.monotonic() + _DRAWING_SECONDS
    _fetch(settings, culprit)
    if loader_runs.states_of(sources) != before:
        print("The sample uses random numbers, and did not fail with these. Trying others.")
        for _ in range(_MOST_DRAWS):
            if time.monotonic() > deadline:
                break
            _fetch(settings, culprit)


def _fetch(settings: LoaderSettings, culprit: FailedFetch) -> None:
    """Through torch's own loader, which knows how a dataset is asked."""
    __tracebackhide__ = True
    options: dict[str, Any] = {"batch_size": None, "sampler": [culprit.task]}
    if isinstance(settings.dataset, IterableDataset):
        options = {"batch_size": settings.batch_size, "drop_last": settings.drop_last}
    elif culprit.task is None:
        return
    elif settings.is_batched:
        options = {"batch_sampler": [culprit.task]}
    is_part_of_a_batch = culprit.is_one_sample and settings.is_batched
    collate_fn = list if is_part_of_a_batch else settings.collate_fn
    own = torch.Generator()  # so that only the dataset draws from torch's
    loader = DataLoader(settings.dataset, collate_fn=collate_fn, generator=own, **options)
    if isinstance(settings.dataset, IterableDataset):
        for _ in itertools.islice(loader, 1 + culprit.batches_before):
            pass
    else:
        next(iter(loader))  # a loop would swallow a StopIteration
