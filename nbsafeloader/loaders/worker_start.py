"""Recognise a DataLoader worker as it starts, and give it its share of the loader's payload."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any

from nbsafeloader.base import torch_private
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


def plan(process: Any, method: str) -> StartPlan | None:
    if (own := torch_private.worker_arguments(process)) is None:
        return None
    common: Any = {"dataset": own.pop("dataset"), "collate_fn": own.pop("collate_fn")}
    common["worker_init_fn"] = own.pop("init_fn")
    results, set_up = own.pop("data_queue"), worker_init_key(common["worker_init_fn"])
    if (group := WorkerGroup.of(results)) is None:
        entry = supervisor().board.starting.loader or LoaderEntry("DataLoader")
        group = WorkerGroup(results, entry, own["num_workers"], own["done_event"])
    if method != "fork":
        if group.payload is None:
            began = time.perf_counter()
            payload = _pack(common, own["num_workers"], set_up)
            before = time.perf_counter() - began - payload.seconds
            group.entry.pickling_seconds = {
                "finding changes to libraries": before,
                "pickling": payload.seconds,
            }
            group.share(payload, common)
        common = CallOnLoad(job_state.shared_value)
    shared, still_to_start = group.payload, own["num_workers"] - own["worker_id"]
    if still_to_start == 1:
        group.payload = None
    status, (ours, theirs) = SharedStatus.create(), Channel.pair()
    process._args, process._kwargs = (process._target, common, own, theirs, status), {}
    process._target = worker.run
    destination = ToLoaderWorker()
    destination.handlers = group.handlers
    return StartPlan(
        f"DataLoader worker {own['worker_id']}",
        Role.WORKER,
        destination,
        shared=shared,
        group=group.pipes,
        status=status,
        results=(ours, theirs),
        count=still_to_start,
        init_key=set_up,
    )


def _pack(common: dict[str, Any], count: int, set_up: Hashable) -> Payload:
    with (owner := supervisor()).start_lock, owner.stop_children_on_error(Role.WORKER):
        loader = (held := owner.board.starting.owner) and held()
        is_warm = warm_interpreters.starts_warm(Role.WORKER)
        starts_again = is_warm and not getattr(loader, "persistent_workers", True)
        shelf = owner.loader_caches().cache_for(loader if starts_again else None)
        if is_warm:
            owner.warm().expect(count, shelf.large_containers, set_up)
        return start.build_start_payload(common, common, ToLoaderWorker(), Role.WORKER, shelf)
