"""In the parent: recognise a DataLoader worker as it starts, and plan what it is sent."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.objects import object_graph
from nbsafeloader.base.pickle_steps import CallOnLoad
from nbsafeloader.loaders import worker
from nbsafeloader.loaders.worker_group import WorkerGroup
from nbsafeloader.payload.sender import Payload
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import ToLoaderWorker
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent import start, warm_interpreters
from nbsafeloader.processes.parent.reuse_pool import worker_init_key
from nbsafeloader.processes.parent.start import StartPlan
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Role
from nbsafeloader.status.loader_entry import LoaderEntry
from nbsafeloader.status.shared_status import SharedStatus

_NOTABLE_SIZE_CHANGE = 10**6  # in bytes
_PARTS_MEASURED = 300


def plan(process: Any, method: str) -> StartPlan | None:
    """Make `process` run `worker.run`, and return how to start it. None if it is not a worker.

    The arguments of torch's worker loop are split in two. The `common` ones, such as the dataset,
    are pickled once for all the workers of an iterator. Each worker's `own` go with its Process.
    """
    if (own := torch_private.worker_arguments(process)) is None:
        return None
    common: Any = {
        "dataset": own.pop("dataset"),
        "collate_fn": own.pop("collate_fn"),
        "worker_init_fn": own.pop("init_fn"),
    }
    result_queue, init_key = own.pop("data_queue"), worker_init_key(common["worker_init_fn"])
    if (group := WorkerGroup.of(result_queue)) is None:
        entry = supervisor().board.starting.loader or LoaderEntry("DataLoader")
        group = WorkerGroup(result_queue, entry, own["num_workers"], own["done_event"])
    if method != "fork":
        if group.payload is None:
            began = time.perf_counter()
            built = _build_payload(common, own["num_workers"], init_key)
            _record_cost(group.entry, built, common, time.perf_counter() - began)
            group.set_payload(built, common)
        common = CallOnLoad(job_state.shared_value)  # in the worker, this gives the loaded payload
    payload, still_to_start = group.payload, own["num_workers"] - own["worker_id"]
    if still_to_start == 1:
        group.payload = None
    status, (parent_end, worker_end) = SharedStatus.create(), Channel.pair()
    process._args, process._kwargs = (process._target, common, own, worker_end, status), {}
    process._target = worker.run
    destination = ToLoaderWorker()
    destination.handlers = group.pickling_handlers
    return StartPlan(
        f"DataLoader worker {own['worker_id']}",
        Role.WORKER,
        destination,
        shared=payload,
        group=group.pipes,
        status=status,
        results=(parent_end, worker_end),
        count=still_to_start,
        init_key=init_key,
    )


def _build_payload(common: dict[str, Any], worker_count: int, init_key: Hashable) -> Payload:
    """Pickle the dataset. Its large data is cached if the loader will start warm workers again."""
    owner = supervisor()
    with owner.start_lock, owner.stop_children_on_error(Role.WORKER):
        loader = (loader_ref := owner.board.starting.owner) and loader_ref()
        is_warm = warm_interpreters.starts_warm(Role.WORKER)
        starts_again = is_warm and not getattr(loader, "persistent_workers", True)
        cache = owner.loader_caches().cache_for(loader if starts_again else None)
        if is_warm:
            owner.warm().expect(worker_count, cache.large_containers, init_key)
        return start.build_start_payload(common, common, ToLoaderWorker(), Role.WORKER, cache)


def _record_cost(
    entry: LoaderEntry, payload: Payload, common: dict[str, Any], seconds: float
) -> None:
    """Tell the status panel how long the payload took, its size, and what makes it large."""
    entry.pickling_seconds = {
        "finding changes to libraries": seconds - payload.seconds,
        "pickling": payload.seconds,
    }
    entry.sent_bytes = size = payload.size
    size_when_measured = entry.largest_part[0]
    if abs(size - size_when_measured) > max(_NOTABLE_SIZE_CHANGE, size / 50):
        # A part that is far larger than the whole payload has been left out by a __getstate__.
        parts = object_graph.parts_by_size(common, _PARTS_MEASURED)
        likely = (part for part in parts if size / 20 < part.size < size * 30)
        entry.largest_part = size, next((object_graph.format_path(p.trail) for p in likely), None)
