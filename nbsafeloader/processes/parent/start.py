"""What `Process.start()` does in the parent: build a payload, find an interpreter, send the job.

A start comes in at `plan_and_start`, which asks the adapters for a `StartPlan`. `launch()` makes
its own plan, and comes in at `start_planned`. Most of the work is in `_spawn`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import weakref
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
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import entry_point
from nbsafeloader.processes.parent import queue_patch, warm_interpreters
from nbsafeloader.processes.parent.child_handle import Child, ChildGroup
from nbsafeloader.processes.parent.interpreter import (
    Interpreter,
    hash_seed,
    launch_interpreter,
    preparation_data,
)
from nbsafeloader.processes.parent.reuse_pool import CANNOT_RUN_TWICE
from nbsafeloader.processes.parent.supervisor import Supervisor, snapshot, supervisor
from nbsafeloader.processes.protocol import ChildOptions, Job, Reporting, RetryJob, Role, SetUpEnded
from nbsafeloader.reducers import per_worker
from nbsafeloader.status.child_entry import ChildEntry
from nbsafeloader.status.shared_status import SharedStatus


@dataclass
class StartPlan:
    """What is known about a process that is about to start.

    The code that recognises the process, as a DataLoader's worker or a rank, makes the plan.
    """

    name: str
    role: Role
    destination: Destination
    roots: dict[str, Any] = field(default_factory=dict)  # names its parts in error messages
    shared: Payload | None = None  # pickled once for its group, with this process's state
    group: ChildGroup = field(default_factory=ChildGroup)
    status: SharedStatus | None = None
    results: tuple[Channel, Channel] | None = None  # our end, and the one among its arguments
    rank: int | None = None
    count: int = 1  # how many are known to be about to start, this one included
    init_key: Hashable = None  # see `reuse_pool.worker_init_key`
    patches_queues: bool = False  # keep `queue_patch` on for as long as it runs

    @property
    def reporting(self) -> Reporting:
        if self.role is Role.RANK:
            return Reporting(self.status, snapshot, True, this_process.has_panel)
        return Reporting(self.status, is_watched=self.role is Role.WORKER)

    def close(self) -> None:
        """Close the parent's copies of the child's handles, once the start is over either way."""
        if self.results:
            self.results[1].close()
        if self.status:
            self.status.close_file()


def plan_and_start(
    process: Any, backend: str, method: str, planners: list[Any], patch_queues: bool
) -> Any:
    """Start `process` by the first plan that one of the `planners` gives, and return its Popen."""
    torch_private.report_missing()
    per_worker.report_lost_set_up()
    with supervisor().start_lock:
        plans = (planner(process, method) for planner in planners)
        plan = next(filter(None, plans), None) or _plain_plan(process, method)
        plan.patches_queues = patch_queues
        return start_planned(process, backend, method, plan)


def start_planned(process: Any, backend: str, method: str, plan: StartPlan) -> Any:
    """Start `process`, and return its Popen. If this raises, no process is left."""
    owner = supervisor()
    with owner.start_lock, owner.stop_children_on_error(plan.role), contextlib.closing(plan):
        if method == "fork":
            return _fork(owner, process, backend, plan)
        return _spawn(owner, process, backend, method, plan)


def child_options_for(role: Role) -> ChildOptions:
    # A script's plain processes may outlive it, as they do without us.
    interactive = this_process.interactive
    return ChildOptions(interactive, interactive or role in (Role.WORKER, Role.RANK))


def build_start_payload(
    value: Any,
    roots: dict[str, Any],
    destination: Destination,
    role: Role,
    loader_cache: LoaderCache | None = None,
) -> Payload:
    """Pickle `value` together with this process's state and its changes to libraries.

    Each job needs one such payload, which a group of children can share.
    """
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
        with owner.diff_libraries(is_warm) as diff:
            return Payload(value, roots, destination, diff, loader_cache)


def _plain_plan(process: Any, method: str) -> StartPlan:
    """Plan the start of a Process that no planner has recognised."""
    roots = {name: getattr(process, f"_{name}", None) for name in ("target", "args", "kwargs")}
    arguments = *(roots["args"] or ()), *(roots["kwargs"] or {}).values()
    shared_tensors = frozenset() if method == "fork" else sender.share_argument_tensors(arguments)
    destination = ToProcess(shared_tensors, supervisor().definition_payloads.binding_versions)
    return StartPlan(process.name, Role.PROCESS, destination, {**roots, "process": process})


def _spawn(owner: Supervisor, process: Any, backend: str, method: str, plan: StartPlan) -> Child:
    """Send the process as a Job to a warm or new interpreter, for spawn and forkserver."""
    main_script.record_process_start()
    backends = dict.fromkeys(("multiprocessing", backend))
    preparation = {each: preparation_data(each, process.name) for each in backends}

    # The Process has a payload of its own. This process's state goes in the shared one, if any.
    contents = (process, plan.roots), plan.roots, plan.destination
    own = Payload(*contents) if plan.shared else build_start_payload(*contents, plan.role)
    start_payload = plan.shared or own
    if plan.role is not Role.WORKER:
        owner.definition_payloads.invalidate()
    outgoing, options = OutgoingHandles(), child_options_for(plan.role)
    job = Job(
        role=plan.role,
        parent_pid=os.getpid(),
        hash_seed=hash_seed(),
        preparation=preparation,
        main_globals=main_script.initial_globals(),
        state=start_payload.process_state,
        modules=ModuleTable.capture(job_state.current().parents_modules),
        settings=this_process.settings.overrides(),
        reporting=plan.reporting,
        shared=plan.shared.handles_for_child(outgoing) if plan.shared else None,
        own=own.handles_for_child(outgoing),
    )
    is_stock, is_worker = backend == "multiprocessing", plan.role is Role.WORKER
    is_warm = warm_interpreters.starts_warm(plan.role) and (is_stock or not is_worker)
    if is_warm and not is_stock and system.has_resource_tracker:
        tracker = importlib.import_module(f"{backend}.resource_tracker")
        job.tracker = outgoing.descriptor(tracker.getfd())

    child = _new_child(owner, method, plan)
    child.payloads = own, plan.shared
    child.answer = functools.partial(_answer, owner, start_payload.held_back)
    child.handles_in_flight = system.hold_in_flight(outgoing.numbers)
    launch = functools.partial(_launch_cold, owner, backend, method, process.name, options)

    # Once an interpreter is chosen, nothing else knows of it until it is assigned the child.
    with concurrency.defer_interrupts():
        warm = None
        if is_warm:
            pools = owner.warm()
            warm = pools.acquire(plan.role, plan.count, start_payload, options, plan.init_key)
            if warm and not is_worker:
                child.cleanup.callback(pools.restock_soon, plan.role)
        interpreter = warm or launch()
        _register_child(owner, child, interpreter, plan)
        if not warm:
            interpreter.listen()
        elif start_payload.defers_plugins or (
            warm.is_reused and (plan.init_key or start_hooks.hook_ids())
        ):
            _prepare_retry(child, job, outgoing, launch)
        interpreter.send(job, outgoing)

    own.close_file()
    if system.is_short_of_handles():  # wait until the copies in flight can be closed
        for earlier in [each for each in list(owner.running) if each.handles_in_flight]:
            earlier.listener.wait(earlier.has_received_job, None)
    return child


def _fork(owner: Supervisor, process: Any, backend: str, plan: StartPlan) -> Any:
    """Start by plain fork. Nothing is pickled, but the child gets a channel to report through."""
    popen_class = importlib.import_module(f"{backend}.popen_fork").Popen
    if plan.role not in (Role.WORKER, Role.RANK) and not this_process.interactive:
        return popen_class(process)
    child = _new_child(owner, "fork", plan)
    ours, theirs = Channel.pair()
    with contextlib.closing(theirs), concurrency.defer_interrupts():
        popen = popen_class(entry_point.ForkEntryPoint(process, theirs, plan.reporting))
        interpreter = Interpreter(child.listener, ours, popen)
        _register_child(owner, child, interpreter, plan)
        interpreter.listen()
    return child


def _new_child(owner: Supervisor, method: str, plan: StartPlan) -> Child:
    entry = ChildEntry(plan.name, plan.status, plan.rank)
    child = Child(entry, method, plan.role, plan.group, owner.listener())
    child.results = plan.results[0] if plan.results else None
    return child


def _register_child(
    owner: Supervisor, child: Child, interpreter: Interpreter, plan: StartPlan
) -> None:
    child.cleanup.callback(owner.remove_unused_files)
    child.cleanup.callback(owner.running.discard, child)
    owner.running.add(child)
    if plan.patches_queues:
        child.cleanup.enter_context(queue_patch.patched())
    plan.group.add(child)
    interpreter.assign(child)
    if plan.reporting.is_watched:
        child.entry.check_heartbeat(child.listener.call_soon)
    if plan.role is Role.RANK:
        owner.board.add_rank(child.entry)


def _launch_cold(
    owner: Supervisor, backend: str, method: str, name: str, options: ChildOptions
) -> Interpreter:
    launched = launch_interpreter(backend, method, name, options, "off")
    return Interpreter(owner.listener(), *launched)


def _answer(
    owner: Supervisor, held_back: dict[str, Any], asked: protocol.Question
) -> bytes | str | None:
    """Pickle the module or the patches that a child has asked for."""
    module = asked.module
    if isinstance(asked, protocol.ModuleWanted):
        return messages.pickle_module(owner.definition_payloads, module)
    state_capture.note_used_by_worker([module])
    try:
        with owner.diff_libraries(is_warm_start=True) as (differ, _):
            owner.definition_payloads.invalidate()
            destination = messages.ToRunningProcess(owner.definition_payloads)
            dump = functools.partial(messages.dumps, destination=destination)
            return state_capture.pickle_held_back_patch(
                module, LibraryDiff(differ, held_back[module]), dump
            )
    except Exception as error:
        return state_capture.held_back_error_message(module, error)


def _prepare_retry(
    child: Child, job: Job, outgoing: OutgoingHandles, launch: Callable[[], Interpreter]
) -> None:
    """Keep a copy of the job, to run in a new interpreter if its set-up fails.

    The set-up is the start hooks and `worker_init_fn`. It might fail merely because an earlier job
    has done the same in that interpreter, or because the payload left out the import of a plugin.
    """
    if any(payload.has_single_use_values for payload in filter(None, child.payloads)):
        return
    copy = OutgoingHandles()
    copy.numbers += outgoing.numbers
    with copy.collecting():
        spare = _SpareJob(pickle.dumps(job), copy.numbers, child.payloads)
    job.can_retry = True
    child.retry = lambda why: HiddenThread(
        lambda: _retry_in_new_interpreter(child, spare, launch, why)
    )


def _retry_in_new_interpreter(
    child: Child, spare: _SpareJob, launch: Callable[[], Interpreter], failed: SetUpEnded
) -> None:
    with supervisor().start_lock:
        try:
            interpreter = launch()
        except OSError as error:
            child.record_abort(f"no new process could start for it ({error})")
            child.listener.call_soon(lambda: child.end(1))
            return
        interpreter.cold_start_reason = (
            "a worker failed, and was started again with all of the notebook's imports"
            if failed.lacks_plugins
            else CANNOT_RUN_TWICE
        )
        interpreter.assign(child)
        interpreter.listen()
        child.handles_in_flight = [spare]
        interpreter.send(RetryJob(failed.first_task))
        interpreter.send_pickled(spare.pickled, spare.handles)
        if child.signalled:  # the signal came while it had no process
            child.kill()


class _SpareJob:
    """A pickled Job with copies of its handles, kept for as long as its set-up may fail."""

    def __init__(self, pickled: bytes, handles: list[int], payloads: Any) -> None:
        self.pickled, self._payloads = pickled, payloads  # these keep locks and files alive
        self.handles: list[int] = []
        weakref.finalize(self, _close_handles, self.handles)
        self.handles += map(system.duplicate_handle, handles)


def _close_handles(handles: list[int]) -> None:
    for handle in handles:
        system.close_handle(handle)
