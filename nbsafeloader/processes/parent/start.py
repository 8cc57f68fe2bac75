"""Process.start(): pack a parcel, find a host, and hand it the job."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base import settings
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import session
from nbsafeloader.memory.handles import Handles
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import arrival
from nbsafeloader.processes.parent import child, interpreter, warm
from nbsafeloader.processes.parent.child import Child
from nbsafeloader.processes.protocol import PROCESS, RANK, WORKER, Job, Terms
from nbsafeloader.shipping import messages
from nbsafeloader.shipping.parcel import Parcel
from nbsafeloader.shipping.pickler import Options
from nbsafeloader.status import board
from nbsafeloader.status.shared_status import SharedStatus


@dataclass
class Plan:
    """What an adapter knows about a process that is about to start."""

    name: str
    role: str = PROCESS
    roots: dict[str, Any] = field(default_factory=dict)  # names its parts, for messages
    options: Options = field(default_factory=Options)
    rank: int | None = None
    shared: Parcel | None = None
    warm_count: int = 0  # how many warm workers are about to start, this one included
    on_start: Callable[[Child], object] | None = None
    close_after: Channel | None = None  # the child's end of a pipe


def terms_for(role: str) -> Terms:
    # A script's plain processes may outlive it, as they do without us.
    return Terms(session.interactive, session.interactive or role in (WORKER, RANK))


def start(process: Any, backend: str, method: str, plan: Plan) -> Any:
    try:
        if method == "fork":
            return _fork(process, backend, plan)
        return _spawn(process, backend, method, plan)
    finally:
        if plan.close_after:
            plan.close_after.close()


def _spawn(process: Any, backend: str, method: str, plan: Plan) -> Child:
    preparation = {
        each: interpreter.preparation(each, process.name)
        for each in dict.fromkeys(("multiprocessing", backend))
    }
    own = Parcel((process, plan.roots), plan.roots, plan.options)
    if plan.role != WORKER:
        messages.invalidate()
    if messages.release not in child.when_none_are_left:
        child.when_none_are_left.append(messages.release)
    terms = terms_for(plan.role)
    chosen = None
    if plan.shared and plan.warm_count and backend == "multiprocessing":
        chosen = warm.acquire(plan.warm_count, plan.shared, terms)
    is_warm = chosen is not None
    chosen = chosen or interpreter.launch(backend, method, process.name, terms)
    with _status_file(plan) as status_fd:
        started = _enrol(chosen, method, plan, status_fd)
        needs = started.needs_until_loaded = [own, plan.shared]
        envelope = Handles()
        try:
            job = Job(
                role=plan.role,
                warm=is_warm,
                parent_pid=os.getpid(),
                hash_seed=interpreter.hash_seed(),
                preparation=preparation,
                state=(plan.shared or own).process_state,
                settings=settings.overrides(),
                status_fd=None if status_fd is None else envelope.descriptor(status_fd),
                shared=plan.shared.ticket(envelope) if plan.shared else None,
                own=own.ticket(envelope),
            )
            needs += system.hold_in_flight(envelope.numbers)
            chosen.channel.send("job", job, envelope=envelope)
        except BaseException as error:
            # If it has died, its end will say how.
            if not isinstance(error, ConnectionError) and not chosen.channel.pipe.closed:
                started.kill()
                raise
        finally:
            if not is_warm:
                chosen.listen()
    return started


def _fork(process: Any, backend: str, plan: Plan) -> Any:
    """Nothing is sent, but the child gets a channel for its status, its errors and its end."""
    stock = importlib.import_module(f"{backend}.popen_fork").Popen
    if plan.role not in (WORKER, RANK) and not session.interactive:
        return stock(process)
    ours, theirs = Channel.pair()
    with _status_file(plan) as status_fd, contextlib.closing(theirs):
        chosen = interpreter.Interpreter(
            ours, stock(arrival.Forked(process, theirs, plan.role, status_fd))
        )
        started = _enrol(chosen, "fork", plan, status_fd)
    chosen.listen()
    return started


@contextlib.contextmanager
def _status_file(plan: Plan) -> Iterator[int | None]:
    if plan.role != PROCESS:
        with SharedStatus.new_file() as file:
            yield file.fileno()
    else:
        yield None


def _enrol(
    chosen: interpreter.Interpreter, method: str, plan: Plan, status_fd: int | None
) -> Child:
    status = None if status_fd is None else SharedStatus(status_fd)
    started = Child(chosen, method, plan.role, plan.name, status, plan.rank)
    if plan.role == RANK:
        board.add_rank(started.entry)
    if plan.on_start:
        plan.on_start(started)
    chosen.take(started)
    return started
