"""Process.start(): pack a parcel, find an interpreter, and hand it the job."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base import interrupts, torch_private
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.base.threads import HiddenThread
from nbsafeloader.memory.handles import Handles
from nbsafeloader.memory.segments import Shelf
from nbsafeloader.objects import main_script
from nbsafeloader.objects.module_table import ModuleTable
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import arrival
from nbsafeloader.processes.parent import launching, queues, warm
from nbsafeloader.processes.parent.child import Child, Group
from nbsafeloader.processes.parent.interpreter import Interpreter
from nbsafeloader.processes.parent.set_up import SpareJob
from nbsafeloader.processes.parent.supervisor import Supervisor, snapshot, supervisor
from nbsafeloader.processes.protocol import Job, Reporting, Resume, Role, SetUp, Terms
from nbsafeloader.shipping import arguments, messages, received, start_hooks
from nbsafeloader.shipping.advice import lost_set_up
from nbsafeloader.shipping.code.implicit_globals import likely_libraries
from nbsafeloader.shipping.destination import Destination, ToProcess
from nbsafeloader.shipping.parcel import Parcel
from nbsafeloader.shipping.state import on_demand
from nbsafeloader.shipping.state.process import working_folder
from nbsafeloader.shipping.state.surveyor import Survey
from nbsafeloader.status.children import ChildEntry
from nbsafeloader.status.shared_status import SharedStatus


@dataclass
class Plan:
    """What is known about a process that is about to start."""

    name: str
    role: Role
    destination: Destination
    roots: dict[str, Any] = field(default_factory=dict)  # names its parts, for messages
    shared: Parcel | None = None  # packed apart, and with the state of this process
    group: Group = field(default_factory=Group)
    status: SharedStatus | None = None
    results: tuple[Channel, Channel] | None = None  # our end, and the one among its arguments
    rank: int | None = None
    count: int = 1  # how many are known to be about to start, this one included
    set_up: Hashable = None  # see set_up.py
    patches_queues: bool = False  # for as long as it runs

    @property
    def reporting(self) -> Reporting:
        if self.role is Role.RANK:
            return Reporting(self.status, snapshot, True, this_process.has_panel)
        return Reporting(self.status, is_watched=self.role is Role.WORKER)

    def close(self) -> None:
        """The child has its own copies by now, or will never start."""
        if self.results:
            self.results[1].close()
        if self.status:
            self.status.close_file()


def terms_for(role: Role) -> Terms:
    # A script's plain processes may outlive it, as they do without us.
    interactive = this_process.interactive
    return Terms(interactive, interactive or role in (Role.WORKER, Role.RANK))


def first_parcel(
    value: Any,
    roots: dict[str, Any],
    destination: Destination,
    role: Role,
    shelf: Shelf | None = None,
) -> Parcel:
    """One that takes the state of this process along."""
    working_folder()  # if it has gone, this error says more than those to come
    main_script.note_start()
    owner, is_warm = supervisor(), warm.is_for(role)
    with owner.starting:
        if this_process.settings.read("warm") == "off":
            owner.dismiss_warm()
        elif is_warm and role is not Role.WORKER and owner.libraries().is_unread:
            # The first comparison takes seconds, in which interpreters can import.
            count = owner.board.starting.ranks if role is Role.RANK else 1
            owner.warm().prepare(role, count, likely_libraries(roots), terms_for(role))
        with owner.survey(is_warm) as found:
            return Parcel(value, roots, destination, found, shelf)


def plan_and_start(
    process: Any, backend: str, method: str, planners: list[Any], patch_queues: bool
) -> Any:
    torch_private.report_missing()
    lost_set_up.tell()
    with supervisor().starting:
        plans = (planner(process, method) for planner in planners)
        plan = next(filter(None, plans), None) or _plain_plan(process, method)
        plan.patches_queues = patch_queues
        return start(process, backend, method, plan)


def _plain_plan(process: Any, method: str) -> Plan:
    roots = {name: getattr(process, f"_{name}", None) for name in ("target", "args", "kwargs")}
    given = *(roots["args"] or ()), *(roots["kwargs"] or {}).values()
    passed = frozenset() if method == "fork" else arguments.share_tensors(given)
    destination = ToProcess(passed, supervisor().supplies.stamps)
    return Plan(process.name, Role.PROCESS, destination, {**roots, "process": process})


def start(process: Any, backend: str, method: str, plan: Plan) -> Any:
    """Returns the process's Popen. If it raises, no process is left."""
    owner = supervisor()
    with owner.starting, owner.all_or_none(plan.role), contextlib.closing(plan):
        if method == "fork":
            return _fork(owner, process, backend, plan)
        return _spawn(owner, process, backend, method, plan)


def _spawn(owner: Supervisor, process: Any, backend: str, method: str, plan: Plan) -> Child:
    main_script.note_start()
    backends = dict.fromkeys(("multiprocessing", backend))
    preparation = {each: launching.preparation(each, process.name) for each in backends}
    contents = (process, plan.roots), plan.roots, plan.destination
    own = Parcel(*contents) if plan.shared else first_parcel(*contents, plan.role)
    if plan.role is not Role.WORKER:
        owner.supplies.invalidate()
    envelope, terms = Handles(), terms_for(plan.role)
    job = Job(
        role=plan.role,
        parent_pid=os.getpid(),
        hash_seed=launching.hash_seed(),
        preparation=preparation,
        main_labels=main_script.labels(),
        state=(plan.shared or own).process_state,
        modules=ModuleTable.capture(received.current().parents_modules),
        settings=this_process.settings.overrides(),
        reporting=plan.reporting,
        shared=plan.shared.ticket(envelope) if plan.shared else None,
        own=own.ticket(envelope),
    )
    is_stock = backend == "multiprocessing"
    is_warm = warm.is_for(plan.role) and (is_stock or plan.role is not Role.WORKER)
    if is_warm and not is_stock and system.has_resource_tracker:
        job.tracker = envelope.descriptor(_tracker_of(backend))
    child = _new_child(owner, method, plan)
    child.needs_until_loaded = own, plan.shared
    child.pickle_module = functools.partial(messages.pickled_module, owner.supplies)
    child.pickle_changes = functools.partial(_pickled_changes, (plan.shared or own).held_back)
    child.in_flight = system.hold_in_flight(envelope.numbers)
    # Once an interpreter is chosen, nothing else knows of it until it has its child.
    with interrupts.deferred():
        parcel = plan.shared or own
        ready = (
            owner.warm().acquire(plan.role, plan.count, parcel, terms, plan.set_up)
            if is_warm
            else None
        )
        interpreter = ready or _launch(owner, backend, method, process.name, terms)
        if ready and plan.role is not Role.WORKER:
            child.seat.callback(owner.warm().restock_soon, plan.role)
        _enrol(owner, child, interpreter, plan)
        if not ready:
            interpreter.listen()
        repeats_set_up = ready and ready.is_reused and (plan.set_up or start_hooks.serials())
        if repeats_set_up or (ready and parcel.defers_plugins):
            launch = functools.partial(_launch, owner, backend, method, process.name, terms)
            _keep_a_spare(child, job, envelope, launch)
        interpreter.send(job, envelope)
    own.close_file()
    if system.is_short_of_handles():
        for earlier in [each for each in list(owner.running) if each.in_flight]:
            earlier.listener.wait(earlier.has_its_job, None)
    return child


def _pickled_changes(held_back: dict[str, Any], module: str) -> bytes | str:
    on_demand.note_use([module])
    try:
        with (owner := supervisor()).survey(is_warm_start=True) as (surveyor, _):
            owner.supplies.invalidate()
            destination = messages.ToRunningProcess(owner.supplies)
            dump = functools.partial(messages.dumps, destination=destination)
            return on_demand.pickled_changes(module, Survey(surveyor, held_back[module]), dump)
    except Exception as error:
        return on_demand.explain(module, error)


def _launch(owner: Supervisor, backend: str, method: str, name: str, terms: Terms) -> Interpreter:
    launched = launching.launch(backend, method, name, terms, "off")
    return Interpreter(owner.listener(), owner.output, *launched)


def _keep_a_spare(
    child: Child, job: Job, envelope: Handles, launch: Callable[[], Interpreter]
) -> None:
    """A set-up may fail only for lack of a plugin, or because an earlier job did the same there."""
    if any(parcel.has_single_use_values for parcel in filter(None, child.needs_until_loaded)):
        return
    copy = Handles()
    copy.numbers += envelope.numbers
    with copy.collecting():
        spare = SpareJob(pickle.dumps(job), copy.numbers, child.needs_until_loaded)
    job.has_a_spare = True
    child.start_anew = lambda why: HiddenThread(lambda: _start_anew(child, spare, launch, why))


def _start_anew(
    child: Child, spare: SpareJob, launch: Callable[[], Interpreter], failed: SetUp
) -> None:
    with supervisor().starting:
        try:
            interpreter = launch()
        except OSError as error:
            child.note_lost(f"no new process could start for it ({error})")
            child.listener.call_soon(lambda: child.end(1))
            return
        interpreter.why_new = (
            "a worker failed, and was started again with all of the notebook's imports"
            if failed.lacks_plugins
            else "worker_init_fn or an on_child_start function cannot run twice in one process"
        )
        interpreter.take(child)
        interpreter.listen()
        child.in_flight = [spare]
        interpreter.send(Resume(failed.first_task))
        interpreter.send_pickled(spare.pickled, spare.handles)
        if child.signalled:  # while it had no process
            child.kill()


def _tracker_of(backend: str) -> int:
    return int(importlib.import_module(f"{backend}.resource_tracker").getfd())


def _fork(owner: Supervisor, process: Any, backend: str, plan: Plan) -> Any:
    """Nothing is sent, but the child gets a channel for its status, its errors and its end."""
    stock = importlib.import_module(f"{backend}.popen_fork").Popen
    if plan.role not in (Role.WORKER, Role.RANK) and not this_process.interactive:
        return stock(process)
    child = _new_child(owner, "fork", plan)
    ours, theirs = Channel.pair()
    with contextlib.closing(theirs), interrupts.deferred():
        popen = stock(arrival.ByFork(process, theirs, plan.reporting))
        interpreter = Interpreter(child.listener, owner.output, ours, popen)
        _enrol(owner, child, interpreter, plan)
        interpreter.listen()
    return child


def _new_child(owner: Supervisor, method: str, plan: Plan) -> Child:
    entry = ChildEntry(plan.name, plan.status, plan.rank)
    child = Child(entry, method, plan.role, plan.group, owner.listener(), owner.output)
    child.results = plan.results[0] if plan.results else None
    return child


def _enrol(owner: Supervisor, child: Child, interpreter: Interpreter, plan: Plan) -> None:
    owner.seat(child)
    if plan.patches_queues:
        child.seat.enter_context(queues.patched())
    plan.group.add(child)
    interpreter.take(child)
    if plan.reporting.is_watched:
        child.entry.check_heartbeat(child.listener.call_soon)
    if plan.role is Role.RANK:
        owner.board.add_rank(child.entry)
