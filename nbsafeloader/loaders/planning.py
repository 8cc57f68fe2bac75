"""Recognise a DataLoader worker as it starts, and give it its share of the loader's parcel."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.loaders import worker
from nbsafeloader.loaders.worker_group import WorkerGroup
from nbsafeloader.objects.steps import Call
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import runner
from nbsafeloader.processes.parent.child import Child
from nbsafeloader.processes.parent.start import Plan
from nbsafeloader.processes.protocol import WORKER
from nbsafeloader.shipping.parcel import Parcel
from nbsafeloader.shipping.pickler import Options
from nbsafeloader.status.board import LoaderEntry

building = threading.local()  # .status: the record of the loader whose iterator is being made


def plan(process: Any, method: str) -> Plan | None:
    if (own := torch_private.worker_arguments(process)) is None:
        return None
    loop = process._target
    results = own.pop("data_queue")
    common: Any = {"dataset": own.pop("dataset"), "collate_fn": own.pop("collate_fn")}
    common["worker_init_fn"] = own.pop("init_fn")
    group = WorkerGroup.of(results) or WorkerGroup(
        results, vars(building).pop("status", None) or LoaderEntry("DataLoader")
    )
    if method != "fork":
        if group.parcel is None:
            group.share(Parcel(common, common, Options(for_loader=True)))
        common = Call(runner.shared_value)
    shared, still_to_start = group.parcel, own["num_workers"] - own["worker_id"]
    if still_to_start == 1:
        group.parcel = None
    ours, theirs = Channel.pair()
    process._target, process._args, process._kwargs = worker.run, (loop, common, own, theirs), {}

    def on_start(child: Child) -> None:
        group.add(child, ours)
        if still_to_start == 1:
            _answer_from_memory(own["done_event"])

    return Plan(
        name=f"DataLoader worker {own['worker_id']}",
        role=WORKER,
        options=Options(with_state=False, for_loader=True),
        shared=shared,
        warm_count=still_to_start,
        on_start=on_start,
        close_after=theirs,
    )


def _answer_from_memory(event: Any) -> None:
    """On Windows and macOS a worker that reads the event makes it look clear to the loader."""
    remembered, stock, same = threading.Event(), type(event).set, weakref.proxy(event)

    def set_both() -> None:
        remembered.set()
        stock(same)

    event.set, event.is_set = set_both, remembered.is_set
