"""In a worker: which sample is being read, and which one an error is to be put down to.

The sample that is not like the others of its batch.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import numbers
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.pickling import plugins
from nbsafeloader.status.shared_status import SharedStatus, format_index

_INDICES_NAMED = 256
# Noting each index would slow a batch of so many samples, each this quick, by over 1%.
_MANY_SAMPLES, _QUICK_SECONDS = 32, 30e-6
_NONE = object()


@dataclass(frozen=True)
class FailedFetch:
    """What a worker was doing when it raised."""

    worker: int
    seed: int
    words: str
    task: Any = None  # what to fetch: a list of indices, or one index if the loader has no batches
    is_one_sample: bool = False
    batches_before: int = 0  # in this epoch, which is all that is known of an IterableDataset
    line: str = ""  # the user's, with its cell, which only the notebook knows


class SampleTracker:
    """It stands between torch's fetcher and the user's dataset and collate_fn, for one job."""

    def __init__(self, status: SharedStatus, collate_fn: Callable[[Any], Any]) -> None:
        self._status, self._collate_fn = status, collate_fn
        self._task: Any = _NONE
        self._index: Any = _NONE  # of the sample that is being read, if they are read one by one
        self._is_batched = self._has_init_failed = False
        self._oddity: str | None = None
        self._lacking: list[str] = []  # plugins that might have spared the last error
        self._subsets: list[Any] = []
        self._last_seconds = float("inf")  # for a batch

    def follow(self, dataset: Any, patches: Patches) -> None:
        from torch.utils.data import Subset

        torch_private.FETCH.wrap(patches, self._fetch)
        patches.callback(setattr, this_process, "find_sample", None)
        stock = getattr(Subset, "__getitems__", _NONE)
        while getattr(type(dataset), "__getitems__", None) is stock:  # as from random_split
            self._subsets.append(dataset)
            dataset = dataset.dataset
        if self._subsets:
            patches.wrap("torch.utils.data:Subset.__getitems__", self._fetch_from_subset)

    def collate(self, samples: Any) -> Any:
        self._status.enter("collating")
        in_order = samples[:] if type(samples) is list else []  # a collate_fn may sort them
        try:
            return self._collate_fn(samples)
        except Exception:
            with contextlib.suppress(Exception):  # the user's error comes first
                self._oddity = _describe_odd_sample(in_order, self._names(len(in_order)))
            raise

    def note_failed_init(self) -> None:
        """torch raises it only with the first task."""
        self._has_init_failed = True

    def blame(self, raised: Any) -> None:
        """Add to torch's record of an exception."""
        from torch.utils.data import IterableDataset, get_worker_info

        info: Any = get_worker_info()
        if find := this_process.find_sample:
            self._index, this_process.find_sample = find(), None
        task, is_one = self._task, self._index is not _NONE
        before = self._status.read_counters().batches_in_epoch
        if self._has_init_failed:
            words = "running worker_init_fn"
        elif is_one:
            task = [self._index] if self._is_batched else self._index
            words = f"reading {self._name(self._index)}"
        elif task is not _NONE:
            verb = "collating" if self._status.state == "collating" else "reading"
            words = f"{verb} {self._name_of_batch()}"
        elif isinstance(info.dataset, IterableDataset):
            words = f"making its batch {before} (counted from 0)"
        else:
            return
        words += f": {self._oddity}" if self._oddity else ""
        raised.where += f", while {words}"
        if self._lacking:
            names = ", ".join(self._lacking)
            raised.where += (
                f" (if this works with num_workers=0, try importing {names} in __getitem__, since "
                "the worker has not)"
            )
        task = None if task is _NONE else task
        raised.culprit = FailedFetch(info.id, info.seed, words, task, is_one, before)
        self._task, self._index, self._oddity = _NONE, _NONE, None

    def _fetch(self, original: Any, fetcher: Any, task: Any) -> Any:
        if fetcher.collate_fn != self.collate:  # a loader inside the user's dataset
            return original(fetcher, task)
        self._task, self._is_batched = task, fetcher.auto_collation
        self._index = _NONE if self._is_batched else task
        if not self._is_batched:
            self._status.record_sample(task)
        elif getattr(fetcher.dataset, "__getitems__", None):
            self._note_whole_batch()
        else:
            task = self._followed(task)
        began = time.perf_counter()
        try:
            batch = original(fetcher, task)
        except Exception as error:
            plugins.restart_if_suspected(error)
            self._lacking = plugins.suspected_plugins(error)
            raise
        self._last_seconds = time.perf_counter() - began
        return batch

    def _fetch_from_subset(self, original: Any, subset: Any, indices: Any) -> Any:
        is_last = subset is self._subsets[-1] and type(self._task) is type(indices) is list
        if is_last and len(indices) == len(self._task):
            pairs = zip(self._followed(self._task), indices, strict=True)
            indices = map(operator.itemgetter(1), pairs)
        return original(subset, indices)

    def _followed(self, task: Iterable[Any]) -> Iterator[Any]:
        """Quick samples are not noted. Their iterator can tell where it is, while Python runs."""
        is_large = type(task) is list and len(task) >= _MANY_SAMPLES
        if not (is_large and self._last_seconds < len(self._task) * _QUICK_SECONDS):
            return self._one_by_one(task)
        indices, last, unread = self._task, len(self._task) - 1, iter(task)
        self._note_whole_batch()
        this_process.find_sample = lambda: indices[max(last - operator.length_hint(unread), 0)]
        return itertools.chain(unread, self._after_the_last())

    def _after_the_last(self) -> Iterator[Any]:
        this_process.find_sample = None
        yield from ()

    def _one_by_one(self, task: Iterable[Any]) -> Iterator[Any]:
        slot = self._status.sample_slot
        self._status.record_sample(None)
        for index in task:
            self._index = index
            try:
                slot[0] = index
            except Exception:  # it is no integer
                self._status.record_sample(index)
            yield index
        self._index = _NONE
        self._note_whole_batch()

    def _note_whole_batch(self) -> None:
        task = self._task
        self._status.record_sample(task[0] if type(task) in (list, tuple) and task else None, True)

    def _name(self, index: Any) -> str:
        inner = index
        with contextlib.suppress(Exception):  # the index itself may be what is wrong
            for subset in self._subsets:
                inner = subset.indices[inner]
        beneath = f" ({format_index(inner)} in the dataset under the Subset)"
        return f"sample {format_index(index)}{beneath * (inner is not index)}"

    def _names(self, count: int) -> list[str]:
        if self._task is _NONE:
            return [f"item {position} of the batch" for position in range(count)]
        return [self._name(index) for index in self._task] if self._is_batched else []

    def _name_of_batch(self) -> str:
        from torch.utils.data import default_collate

        # The user's own function may expect samples to differ, and fail for another reason.
        is_explained = self._oddity and self._collate_fn is default_collate
        if is_explained or not hasattr(self._task, "__len__"):
            return "a batch"
        names = [format_index(index) for index in self._task]
        return f"the samples {', '.join(names[:_INDICES_NAMED])}" + ", ..." * (
            len(names) > _INDICES_NAMED
        )


_MOST_PARTS = 200
_MOST_NAMED = 3


def _describe_odd_sample(samples: list[Any], names: list[str]) -> str | None:
    """The first part in which they differ, and who is in the minority there."""
    if len(samples) != len(names):
        return None
    forms = [dict(itertools.islice(_forms(sample, ""), _MOST_PARTS)) for sample in samples]
    for path in dict.fromkeys(path for form in forms for path in form):
        found = [form.get(path, "nothing") for form in forms]
        usual, count = collections.Counter(found).most_common(1)[0]
        odd = [
            f"{name} has {form}" for name, form in zip(names, found, strict=True) if form != usual
        ]
        if odd:
            more = f" and {len(odd) - _MOST_NAMED} more differ" * (len(odd) > _MOST_NAMED)
            rest = f"{count} others have" if count > 1 else f"{names[found.index(usual)]} has"
            at = f" at {path}" * bool(path)
            return f"{', '.join(odd[:_MOST_NAMED])}{more}{at}, where {rest} {usual}"
    return None


def _forms(value: Any, path: str) -> Iterator[tuple[str, str]]:
    parts: Any = ()
    if isinstance(value, numbers.Number):
        yield path, "a number"
    elif hasattr(type(value), "shape"):
        yield path, f"shape {list(value.shape)}"
    elif isinstance(value, Mapping):
        yield path, "a mapping"
        parts = value.items()
    elif isinstance(value, list | tuple):
        yield path, f"length {len(value)}"
        parts = enumerate(value)
    else:
        yield path, "None" if value is None else f"type {type(value).__name__}"
    for key, part in parts:
        yield from _forms(part, f"{path}[{key!r}]")
