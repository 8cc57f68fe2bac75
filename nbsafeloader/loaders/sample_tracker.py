"""In a worker: record which sample is being read, so that an error, a hang or a crash can name it.

If collating fails, the error also names the sample that differs from the rest of its batch.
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

# Recording each index would slow a batch of so many samples, each this quick, by over 1%.
_MANY_SAMPLES, _QUICK_SECONDS = 32, 30e-6
_MOST_INDICES_SHOWN = 256
_MOST_ODD_SAMPLES_SHOWN = 3
_MOST_PARTS_COMPARED = 200  # of each sample
_UNSET = object()  # None may be an index


@dataclass(frozen=True)
class FailedFetch:
    """What a worker was doing when it raised. It goes to the parent with the exception."""

    worker: int
    seed: int
    activity: str  # such as "reading sample 3"
    task: Any = None  # what to fetch: a list of indices, or one index if the loader has no batches
    is_one_sample: bool = False
    batches_before: int = 0  # in this epoch, which is all that is known of an IterableDataset
    line: str = ""  # of the user's code. The parent adds it, since only the parent knows the cell.


class SampleTracker:
    """Follows torch's fetcher as it calls the user's dataset and collate_fn.

    It writes the current index to the worker's shared status, where the parent can read it even
    after a crash. It lasts for one job, on the worker's main thread.
    """

    def __init__(self, status: SharedStatus, collate_fn: Callable[[Any], Any]) -> None:
        self._status, self._collate_fn = status, collate_fn
        self._task: Any = _UNSET  # the indices of the current batch
        self._index: Any = _UNSET  # of the current sample, if samples are read one by one
        self._is_batched = False
        self.has_init_failed = False  # torch reports that only with the first task
        self._odd_sample: str | None = None
        self._missing_plugins: list[str] = []  # that might have prevented the last error
        self._subsets: list[Any] = []  # those around the real dataset, outermost first
        self._last_batch_seconds = float("inf")

    def install(self, dataset: Any, patches: Patches) -> None:
        """Patch torch's fetcher, and `Subset` if the dataset is one, until `patches` closes."""
        from torch.utils.data import Subset

        torch_private.FETCH.wrap(patches, self._fetch)
        patches.callback(setattr, this_process, "find_sample", None)
        stock = getattr(Subset, "__getitems__", _UNSET)
        while getattr(type(dataset), "__getitems__", None) is stock:  # as from random_split
            self._subsets.append(dataset)
            dataset = dataset.dataset
        if self._subsets:
            patches.wrap("torch.utils.data:Subset.__getitems__", self._fetch_from_subset)

    def collate(self, samples: Any) -> Any:
        """Call the user's collate_fn. If it raises, look for a sample that is unlike the others."""
        self._status.enter("collating")
        in_order = samples[:] if type(samples) is list else []  # a collate_fn may sort them
        try:
            return self._collate_fn(samples)
        except Exception:
            with contextlib.suppress(Exception):  # the user's error comes first
                self._odd_sample = _describe_odd_sample(in_order, self._sample_names(len(in_order)))
            raise

    def annotate(self, wrapper: Any) -> None:
        """Add what this worker was doing to torch's ExceptionWrapper, as text and as data."""
        from torch.utils.data import IterableDataset, get_worker_info

        info: Any = get_worker_info()
        if find := this_process.find_sample:
            self._index, this_process.find_sample = find(), None
        task, is_one = self._task, self._index is not _UNSET
        before = self._status.read_counters().batches_in_epoch
        if self.has_init_failed:
            activity = "running worker_init_fn"
        elif is_one:
            task = [self._index] if self._is_batched else self._index
            activity = f"reading {self._sample_name(self._index)}"
        elif task is not _UNSET:
            verb = "collating" if self._status.state == "collating" else "reading"
            activity = f"{verb} {self._batch_name()}"
        elif isinstance(info.dataset, IterableDataset):
            activity = f"making its batch {before} (counted from 0)"
        else:
            return
        activity += f": {self._odd_sample}" if self._odd_sample else ""
        wrapper.where += f", while {activity}"
        if self._missing_plugins:
            names = ", ".join(self._missing_plugins)
            wrapper.where += (
                f" (if this works with num_workers=0, try importing {names} in __getitem__, since "
                "the worker has not)"
            )
        task = None if task is _UNSET else task
        wrapper.failed_fetch = FailedFetch(info.id, info.seed, activity, task, is_one, before)
        self._task, self._index, self._odd_sample = _UNSET, _UNSET, None

    def _fetch(self, original: Any, fetcher: Any, task: Any) -> Any:
        """Wrap `_MapDatasetFetcher.fetch`, which reads and collates one batch."""
        if fetcher.collate_fn != self.collate:  # a loader inside the user's dataset
            return original(fetcher, task)
        self._task, self._is_batched = task, fetcher.auto_collation
        self._index = _UNSET if self._is_batched else task
        if not self._is_batched:
            self._status.record_sample(task)
        elif getattr(fetcher.dataset, "__getitems__", None):
            self._record_whole_batch()
        else:
            task = self._tracking_iterator(task)
        began = time.perf_counter()
        try:
            batch = original(fetcher, task)
        except Exception as error:
            plugins.restart_if_suspected(error)
            self._missing_plugins = plugins.suspected_plugins(error)
            raise
        self._last_batch_seconds = time.perf_counter() - began
        return batch

    def _fetch_from_subset(self, original: Any, subset: Any, indices: Any) -> Any:
        """Wrap `Subset.__getitems__`, to track the loader's indices as the innermost one reads."""
        is_innermost = subset is self._subsets[-1] and type(self._task) is type(indices) is list
        if is_innermost and len(indices) == len(self._task):
            pairs = zip(self._tracking_iterator(self._task), indices, strict=True)
            indices = map(operator.itemgetter(1), pairs)
        return original(subset, indices)

    def _tracking_iterator(self, task: Iterable[Any]) -> Iterator[Any]:
        """Return an iterator over a batch's indices that keeps track of the current one.

        The indices of many quick samples are not recorded. Instead `this_process.find_sample` works
        the index out from the iterator's position, which is possible only while Python still runs.
        """
        is_large = type(task) is list and len(task) >= _MANY_SAMPLES
        if not (is_large and self._last_batch_seconds < len(self._task) * _QUICK_SECONDS):
            return self._record_each(task)
        indices, last, unread = self._task, len(self._task) - 1, iter(task)
        self._record_whole_batch()
        this_process.find_sample = lambda: indices[max(last - operator.length_hint(unread), 0)]
        return itertools.chain(unread, self._clear_finder_when_reached())

    def _clear_finder_when_reached(self) -> Iterator[Any]:
        this_process.find_sample = None
        yield from ()

    def _record_each(self, task: Iterable[Any]) -> Iterator[Any]:
        slot = self._status.sample_slot
        self._status.record_sample(None)
        for index in task:
            self._index = index
            try:
                slot[0] = index
            except Exception:  # the index is not an integer
                self._status.record_sample(index)
            yield index
        self._index = _UNSET
        self._record_whole_batch()

    def _record_whole_batch(self) -> None:
        """Record that the worker is somewhere in the current batch, named by its first index."""
        task = self._task
        self._status.record_sample(task[0] if type(task) in (list, tuple) and task else None, True)

    def _sample_name(self, index: Any) -> str:
        inner = index
        with contextlib.suppress(Exception):  # the index itself may be what is wrong
            for subset in self._subsets:
                inner = subset.indices[inner]
        beneath = f" ({format_index(inner)} in the dataset under the Subset)"
        return f"sample {format_index(index)}{beneath * (inner is not index)}"

    def _sample_names(self, count: int) -> list[str]:
        if self._task is _UNSET:  # an IterableDataset has no indices
            return [f"item {position} of the batch" for position in range(count)]
        return [self._sample_name(index) for index in self._task] if self._is_batched else []

    def _batch_name(self) -> str:
        from torch.utils.data import default_collate

        # The user's own collate_fn may expect samples to differ, and fail for another reason.
        is_explained = self._odd_sample and self._collate_fn is default_collate
        if is_explained or not hasattr(self._task, "__len__"):
            return "a batch"
        names = [format_index(index) for index in self._task]
        more = ", ..." if len(names) > _MOST_INDICES_SHOWN else ""
        return f"the samples {', '.join(names[:_MOST_INDICES_SHOWN])}{more}"


def _describe_odd_sample(samples: list[Any], names: list[str]) -> str | None:
    """Name the first part in which the samples' layouts differ, and the minority that differs."""
    if len(samples) != len(names):
        return None
    layouts = [dict(itertools.islice(_layout(each, ""), _MOST_PARTS_COMPARED)) for each in samples]
    for path in dict.fromkeys(path for layout in layouts for path in layout):
        forms = [layout.get(path, "nothing") for layout in layouts]
        usual, count = collections.Counter(forms).most_common(1)[0]
        pairs = zip(names, forms, strict=True)
        if odd := [f"{name} has {form}" for name, form in pairs if form != usual]:
            shown, hidden = odd[:_MOST_ODD_SAMPLES_SHOWN], odd[_MOST_ODD_SAMPLES_SHOWN:]
            more = f" and {len(hidden)} more differ" if hidden else ""
            rest = f"{count} others have" if count > 1 else f"{names[forms.index(usual)]} has"
            at = f" at {path}" if path else ""
            return f"{', '.join(shown)}{more}{at}, where {rest} {usual}"
    return None


def _layout(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the form of each part of a sample, such as ("['x']", "shape [3, 4]")."""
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
        yield from _layout(part, f"{path}[{key!r}]")
