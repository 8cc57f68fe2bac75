"""replay(): fetch in the notebook what last raised in a worker."""

from __future__ import annotations

import functools
import itertools
import time
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nbsafeloader.diagnosis import generators
from nbsafeloader.diagnosis.rehearsal import Parts, as_worker
from nbsafeloader.loaders.failures import FailedSample, LoaderSettings
from nbsafeloader.loaders.samples import Culprit
from nbsafeloader.loaders.simulation.worker import SimulatedWorker
from nbsafeloader.loaders.worker_group import sent_parts

_MOST_DRAWS, _DRAWING_SECONDS = 1000, 5
_GONE = "The dataset that failed is gone. Run the loop again, and then replay."
_NO_FAILURE = (
    "It did not fail here. Unless you have mended it, some state in C probably stayed behind in "
    "the notebook, such as a library's setting or a plug-in that was registered. Set that up in "
    "each worker, with nbsafeloader.on_child_start.\n"
    "The error may also depend on a random draw or on earlier samples."
)


def replay(failed: FailedSample) -> str:
    """Raises what the dataset raises. If it raises nothing, returns what to tell the user."""
    __tracebackhide__ = True
    if (settings := failed.settings()) is None:
        return _GONE
    culprit = failed.culprit
    what = f"the {failed.error_type} that worker {culprit.worker} raised while {culprit.words}"
    print(f"Replaying {what}.")

    def fetch(parts: Parts) -> None:
        __tracebackhide__ = True
        _fetch_with_other_draws(replace(settings, **parts), culprit)

    # Playing a worker could hide that the sample is sound, so do that only where it is needed.
    if settings.worker_init_fn is None and culprit.task is not None:
        simulated = SimulatedWorker(sent_parts(settings))
        try:
            simulated.run(functools.partial(fetch, simulated.parts))
            return _NO_FAILURE
        except Exception as error:
            if type(error).__name__ == failed.error_type:
                raise
    simulated = SimulatedWorker(sent_parts(settings))
    as_worker(simulated, culprit.worker, settings.num_workers, culprit.seed, fetch)
    return _NO_FAILURE


def _fetch_with_other_draws(settings: LoaderSettings, culprit: Culprit) -> None:
    """The worker's draws are not known, so a sample that makes any is tried again and again."""
    __tracebackhide__ = True
    sources = generators.in_use(sent_parts(settings))
    before, deadline = generators.states_of(sources), time.monotonic() + _DRAWING_SECONDS
    _fetch(settings, culprit)
    if generators.states_of(sources) != before:
        print("It draws random numbers, and did not fail at once. Trying other draws.")
        for _ in range(_MOST_DRAWS):
            if time.monotonic() > deadline:
                break
            _fetch(settings, culprit)


def _fetch(settings: LoaderSettings, culprit: Culprit) -> None:
    """Through torch's own loader, which knows how a dataset is asked."""
    __tracebackhide__ = True
    options: dict[str, Any] = {"batch_size": None, "sampler": [culprit.task]}
    count = 1
    if isinstance(settings.dataset, IterableDataset):
        options = {"batch_size": settings.batch_size, "drop_last": settings.drop_last}
        count += culprit.batches_before
    elif culprit.task is None:
        return
    elif settings.is_batched:
        options = {"batch_sampler": [culprit.task]}
    is_part_of_a_batch = culprit.is_one_sample and settings.is_batched
    collate_fn = list if is_part_of_a_batch else settings.collate_fn
    own = torch.Generator()  # so that only the dataset draws from torch's
    loader = DataLoader(settings.dataset, collate_fn=collate_fn, generator=own, **options)
    for _ in itertools.islice(loader, count):
        pass
