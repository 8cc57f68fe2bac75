"""Recognise a DataLoader worker as it starts, and give it its share of the loader's parcel."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.loaders import worker
from nbsafeloader.loaders.worker_group import WorkerGroup
from nbsafeloader.objects.steps import Call
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent import start, warm
from nbsafeloader.processes.parent.set_up import key_of
from nbsafeloader.processes.parent.start import Plan
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Role
from nbsafeloader.shipping import received
from nbsafeloader.shipping.destination import ToWorker
from nbsafeloader.shipping.parcel import Parcel
from nbsafeloader.status.entries import LoaderEntry
from nbsafeloader.status.shared_status import SharedStatus


def plan(process: Any, method: str) -> Plan | None:
    if (own := torch_private.worker_arguments(process)) is None:
        return None
    common: Any = {"dataset": own.pop("dataset"), "collate_fn": own.pop("collate_fn")}
    common["worker_init_fn"] = own.pop("init_fn")
    results, set_up = own.pop("data_queue"), key_of(common["worker_init_fn"])
    if (group := WorkerGroup.of(results)) is None:
        entry = supervisor().board.starting.loader or LoaderEntry("DataLoader")
        group = WorkerGroup(results, entry, own["num_workers"], own["done_event"])
    if method != "fork":
        if group.parcel is None:
            began = time.perf_counter()
            parcel = _pack(common, own["num_workers"], set_up)
            before = time.perf_counter() - began - parcel.seconds
            group.entry.packing = {
                "finding changes to libraries": before,
                "pickling": parcel.seconds,
            }
            group.share(parcel, common)
        common = Call(received.shared_value)
    shared, still_to_start = group.parcel, own["num_workers"] - own["worker_id"]
    if still_to_start == 1:
        group.parcel = None
    status, (ours, theirs) = SharedStatus.create(), Channel.pair()
    process._args, process._kwargs = (process._target, common, own, theirs, status), {}
    process._target = worker.run
    destination = ToWorker()
    destination.handlers = group.handlers
    return Plan(
        f"DataLoader worker {own['worker_id']}",
        Role.WORKER,
        destination,
        shared=shared,
        group=group.pipes,
        status=status,
        results=(ours, theirs),
        count=still_to_start,
        set_up=set_up,
    )


def _pack(common: dict[str, Any], count: int, set_up: Hashable) -> Parcel:
    with (owner := supervisor()).starting, owner.all_or_none(Role.WORKER):
        loader = (held := owner.board.starting.owner) and held()
        is_warm = warm.is_for(Role.WORKER)
        starts_again = is_warm and not getattr(loader, "persistent_workers", True)
        shelf = owner.kept().shelf_of(loader if starts_again else None)
        if is_warm:
            owner.warm().expect(count, shelf.bulk, set_up)
        return start.first_parcel(common, common, ToWorker(), Role.WORKER, shelf)
