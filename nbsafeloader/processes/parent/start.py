"""Process.start(): pack a payload, find an interpreter, and hand it the job."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base import concurrency, main_script, torch_private
from nbsafeloader.base.concurrency import HiddenThread
from nbsafeloader.base.module_table import ModuleTable
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import state_capture
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.process_state import working_folder
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.memory.loader_cache import LoaderCache
from nbsafeloader.payload import messages, sender, start_hooks
from nbsafeloader.payload.sender import Payload
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import Destination, ToProcess
from nbsafeloader.pickling.implicit_globals import likely_libraries
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import entry_point
from nbsafeloader.processes.parent import interpreter as launching
from nbsafeloader.processes.parent import queue_patch, warm_interpreters
from nbsafeloader.processes.parent.child_handle import Child, ChildGroup
from nbsafeloader.processes.parent.interpreter import Interpreter
from nbsafeloader.processes.parent.reuse_pool import SpareJob
from nbsafeloader.processes.parent.supervisor import Supervisor, snapshot, supervisor
from nbsafeloader.processes.protocol import ChildOptions, Job, Reporting, RetryJob, Role, SetUpEnded
from nbsafeloader.reducers import per_worker
from nbsafeloader.status.child_entry import ChildEntry
from nbsafeloader.status.shared_status import SharedStatus


@dataclass
class StartPlan:
    """What is known about a process that is about to start."""

    name: str
    role: Role
    destination: Destination
    roots: dict[str, Any] = field(default_factory=dict)  # names its parts, for messages
    shared: Payload | None = None  # packed apart, and with the state of this process
    group: ChildGroup = field(default_factory=ChildGroup)
    status: SharedStatus | None = None
    results: tuple[Channel, Channel] | None = None  # our end, and the one among its arguments
    rank: int | None = None
    count: int = 1  # how many are known to be about to start, this one included
    init_key: Hashable = None  # see set_up.py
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


def child_options_for(role: Role) -> ChildOptions:
    # A script's plain processes may outlive it, as they do without us.
    interactive = this_process.interactive
    return ChildOptions(interactive, interactive or role in (Role.WORKER, Role.RANK))


def build_start_payload(
    value: Any,
    roots: dict[str, Any],
    destination: Destination,
    role: Role,
    shelf: LoaderCache | None = None,
) -> Payload:
    """One that takes the state of this process along."""
    working_folder()  # if it has gone, this error says more than those to come
    main_script.record_process_start()
    owner, is_warm = supervisor(), warm_interpreters.starts_warm(role)
    with owner.start_lock:
        if this_process.settings.read("warm") == "off":
            owner.dismiss_warm()
        elif is_warm and role is not Role.WORKER and owner.baseline_manager().lacks_baseline:
            # The first comparison takes seconds, in which interpreters can import.
            count = owner.board.starting.ranks if role is Role.RANK else 1
            owner.warm().prepare(role, count, likely_libraries(roots), child_options_for(role))
        with owner.diff_libraries(is_warm) as found:
            return Payload(value, roots, destination, found, shelf)


def plan_and_start(
    process: Any, backend: str, method: str, planners: list[Any], patch_queues: bool
) -> Any:
    torch_private.report_missing()
    per_worker.report_lost_set_up()
    with supervisor().start_lock:
        plans = (planner(process, method) for planner in planners)
        plan = next(filter(None, plans), None) or _plain_plan(process, method)
        plan.patches_queues = patch_queues
        return start_planned(process, backend, method, plan)


def _plain_plan(process: Any, method: str) -> StartPlan:
    roots = {name: getattr(process, f"_{name}", None) for name in ("target", "args", "kwargs")}
    given = *(roots["args"] or ()), *(roots["kwargs"] or {}).values()
    passed = frozenset() if method == "fork" else sender.share_argument_tensors(given)
    destination = ToProcess(passed, supervisor().definition_payloads.stamps)
    return StartPlan(process.name, Role.PROCESS, destination, {**roots, "process": process})


def start_planned(process: Any, backend: str, method: str, plan: StartPlan) -> Any:
    """Returns the process's Popen. If it raises, no process is left."""
    owner = supervisor()
    with owner.start_lock, owner.stop_children_on_error(plan.role), contextlib.closing(plan):
        if method == "fork":
            return _fork(owner, process, backend, plan)
        return _spawn(owner, process, backend, method, plan)


def _spawn(owner: Supervisor, process: Any, backend: str, method: str, plan: StartPlan) -> Child:
    main_script.record_process_start()
    backends = dict.fromkeys(("multiprocessing", backend))
    preparation = {each: launching.preparation_data(each, process.name) for each in backends}
    contents = (process, plan.roots), plan.roots, plan.destination
    own = Payload(*contents) if plan.shared else build_start_payload(*contents, plan.role)
    if plan.role is not Role.WORKER:
        owner.definition_payloads.invalidate()
    envelope, terms = OutgoingHandles(), child_options_for(plan.role)
    job = Job(
        role=plan.role,
        parent_pid=os.getpid(),
        hash_seed=launching.hash_seed(),
        preparation=preparation,
        main_labels=main_script.initial_globals(),
        state=(plan.shared or own).process_state,
        modules=ModuleTable.capture(job_state.current().parents_modules),
        settings=this_process.settings.overrides(),
        reporting=plan.reporting,
        shared=plan.shared.handles_for_child(envelope) if plan.shared else None,
        own=own.handles_for_child(envelope),
    )
    is_stock = backend == "multiprocessing"
    is_warm = warm_interpreters.starts_warm(plan.role) and (
        is_stock or plan.role is not Role.WORKER
    )
    if is_warm and not is_stock and system.has_resource_tracker:
        job.tracker = envelope.descriptor(_tracker_of(backend))
    child = _new_child(owner, method, plan)
    child.needs_until_loaded = own, plan.shared
    child.pickle_module = functools.partial(messages.pickle_module, owner.definition_payloads)
    child.pickle_changes = functools.partial(_pickled_changes, (plan.shared or own).held_back)
    child.in_flight = system.hold_in_flight(envelope.numbers)
    # Once an interpreter is chosen, nothing else knows of it until it has its child.
    with concurrency.defer_interrupts():
        payload = plan.shared or own
        ready = (
            owner.warm().acquire(plan.role, plan.count, payload, terms, plan.init_key)
            if is_warm
            else None
        )
        interpreter = ready or _launch(owner, backend, method, process.name, terms)
        if ready and plan.role is not Role.WORKER:
            child.cleanup.callback(owner.warm().restock_soon, plan.role)
        _enrol(owner, child, interpreter, plan)
        if not ready:
            interpreter.listen()
        repeats_set_up = ready and ready.is_reused and (plan.init_key or start_hooks.hook_ids())
        if repeats_set_up or (ready and payload.defers_plugins):
            launch = functools.partial(_launch, owner, backend, method, process.name, terms)
            _keep_a_spare(child, job, envelope, launch)
        interpreter.send(job, envelope)
    own.close_file()
    if system.is_short_of_handles():
        for earlier in [each for each in list(owner.running) if each.in_flight]:
            earlier.listener.wait(earlier.has_its_job, None)
    return child


def _pickled_changes(held_back: dict[str, Any], module: str) -> bytes | str:
    state_capture.note_used_by_worker([module])
    try:
        with (owner := supervisor()).diff_libraries(is_warm_start=True) as (surveyor, _):
            owner.definition_payloads.invalidate()
            destination = messages.ToRunningProcess(owner.definition_payloads)
            dump = functools.partial(messages.dumps, destination=destination)
            return state_capture.pickle_held_back_patch(
                module, LibraryDiff(surveyor, held_back[module]), dump
            )
    except Exception as error:
        return state_capture.held_back_error_message(module, error)


def _launch(
    owner: Supervisor, backend: str, method: str, name: str, terms: ChildOptions
) -> Interpreter:
    launched = launching.launch_interpreter(backend, method, name, terms, "off")
    return Interpreter(owner.listener(), owner.output, *launched)


def _keep_a_spare(
    child: Child, job: Job, envelope: OutgoingHandles, launch: Callable[[], Interpreter]
) -> None:
    """A set-up may fail only for lack of a plugin, or because an earlier job did the same there."""
    if any(payload.has_single_use_values for payload in filter(None, child.needs_until_loaded)):
        return
    copy = OutgoingHandles()
    copy.numbers += envelope.numbers
    with copy.collecting():
        spare = SpareJob(pickle.dumps(job), copy.numbers, child.needs_until_loaded)
    job.has_a_spare = True
    child.start_anew = lambda why: HiddenThread(lambda: _start_anew(child, spare, launch, why))


def _start_anew(
    child: Child, spare: SpareJob, launch: Callable[[], Interpreter], failed: SetUpEnded
) -> None:
    with supervisor().start_lock:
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
        interpreter.send(RetryJob(failed.first_task))
        interpreter.send_pickled(spare.pickled, spare.handles)
        if child.signalled:  # while it had no process
            child.kill()


def _tracker_of(backend: str) -> int:
    return int(importlib.import_module(f"{backend}.resource_tracker").getfd())


def _fork(owner: Supervisor, process: Any, backend: str, plan: StartPlan) -> Any:
    """Nothing is sent, but the child gets a channel for its status, its errors and its end."""
    stock = importlib.import_module(f"{backend}.popen_fork").Popen
    if plan.role not in (Role.WORKER, Role.RANK) and not this_process.interactive:
        return stock(process)
    child = _new_child(owner, "fork", plan)
    ours, theirs = Channel.pair()
    with contextlib.closing(theirs), concurrency.defer_interrupts():
        popen = stock(entry_point.ForkEntryPoint(process, theirs, plan.reporting))
        interpreter = Interpreter(child.listener, owner.output, ours, popen)
        _enrol(owner, child, interpreter, plan)
        interpreter.listen()
    return child


def _new_child(owner: Supervisor, method: str, plan: StartPlan) -> Child:
    entry = ChildEntry(plan.name, plan.status, plan.rank)
    child = Child(entry, method, plan.role, plan.group, owner.listener(), owner.output)
    child.results = plan.results[0] if plan.results else None
    return child


def _enrol(owner: Supervisor, child: Child, interpreter: Interpreter, plan: StartPlan) -> None:
    owner.add_running(child)
    if plan.patches_queues:
        child.cleanup.enter_context(queue_patch.patched())
    plan.group.add(child)
    interpreter.take(child)
    if plan.reporting.is_watched:
        child.entry.check_heartbeat(child.listener.call_soon)
    if plan.role is Role.RANK:
        owner.board.add_rank(child.entry)
