"""The local back end of `launch()`: ranks as spawned processes on this machine."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import socket
import uuid
from collections.abc import Callable
from typing import Any

import psutil

from nbsafeloader.base.system import system
from nbsafeloader.distributed.rank import Outcomes, ProcessGroup, has_nccl, outcome_of
from nbsafeloader.payload.sender import Payload
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import ToLaunchedRank
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent import child_handle, start
from nbsafeloader.processes.parent.child_handle import Child
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Raised, Returned, Role
from nbsafeloader.status import frames
from nbsafeloader.status.shared_status import SharedStatus

_EXIT_SECONDS = 10


class _RankProcess(multiprocessing.context.SpawnProcess):
    """A Process that starts by the `plan` that it is given, even if the shim is not installed."""

    @staticmethod
    def _Popen(process: Any) -> Any:
        return start.start_planned(process, "multiprocessing", "spawn", vars(process).pop("plan"))


def run(fn: Callable[..., Any], args: tuple[Any, ...], group: ProcessGroup) -> list[Any]:
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    group = group.with_backend(gpus, has_nccl)
    roots = {"fn": fn, "args": args}
    supervisor().board.starting.ranks = group.size
    payload = start.build_start_payload(roots, roots, ToLaunchedRank(), Role.RANK)
    # The ranks meet in a private file: torch's TCP store would listen on every interface.
    store_file = supervisor().temp.path() / f"rendezvous-{uuid.uuid4().hex}"
    rank_arguments = group, _torchrun_variables(group.size), system.path_for_c_code(str(store_file))
    children: list[Child] = []
    try:
        with supervisor().stop_children_on_error(Role.RANK):
            for rank in range(group.size):
                children.append(_start_rank(rank, payload, rank_arguments))
        del payload  # each rank holds it until it has loaded
        results = _gather(children)
        for each in children:
            each.await_end(_EXIT_SECONDS)
        return [pickle.loads(result) for result in results]
    finally:
        child_handle.stop_children([each for each in children if each.returncode is None], grace=1)
        for channel in filter(None, (each.results for each in children)):
            channel.close()
        store_file.unlink(missing_ok=True)
        multiprocessing.active_children()  # this makes multiprocessing forget the ended ranks


def _start_rank(rank: int, payload: Payload, rank_arguments: tuple[Any, ...]) -> Child:
    status, (ours, theirs) = SharedStatus.create(), Channel.pair()
    process: Any = _RankProcess(
        target=status.call_recording_interrupt, args=(_run_rank, rank, *rank_arguments, theirs)
    )
    process.plan = start.StartPlan(
        f"Rank {rank}",
        Role.RANK,
        ToLaunchedRank(),
        shared=payload,
        status=status,
        results=(ours, theirs),
        rank=rank,
    )
    process.start()
    return process._popen  # type: ignore[no-any-return]


def _gather(children: list[Child]) -> list[bytes]:
    outcomes = Outcomes(len(children))
    channels: list[Any] = [each.results for each in children]
    while not outcomes.are_conclusive():
        sources = {channels[rank].pipe: rank for rank in outcomes.waiting}
        sources |= {children[rank].sentinel: rank for rank in outcomes.waiting}
        for rank in {sources[ready] for ready in system.wait_for(list(sources), 0.2)}:
            outcomes.add(rank, _receive_outcome(rank, children[rank], channels[rank]))
    for failure in outcomes.failures:
        text = failure.trace or failure.summary
        children[failure.rank].entry.error = frames.summarise_traceback(text)
    return outcomes.results()


def _receive_outcome(rank: int, child: Child, channel: Channel) -> Returned | Raised:
    """Return the outcome that a rank has sent, or a failure if the rank ended without one."""
    with contextlib.suppress(EOFError, OSError):
        if channel.pipe.poll():
            outcome = channel.receive().load()
            assert isinstance(outcome, Returned | Raised)
            return outcome
    child.await_end(_EXIT_SECONDS)
    reason = child.error or (
        f"{child} ended, with exit code {child.returncode}, before its function returned. Look "
        "for a call to exit()."
    )
    return Raised(rank, f"no result: {reason}", when=0)


def _run_rank(
    rank: int,
    group: ProcessGroup,
    variables: dict[str, str],
    store_file: str | bytes,
    channel: Channel,
) -> None:
    """In a rank: join the process group, call the user's function, and send the outcome."""
    import torch
    import torch.distributed as dist

    def work() -> Any:
        os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), ROLE_RANK=str(rank))
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
        if group.uses_nccl:
            torch.cuda.set_device(rank)
        store = dist.FileStore(store_file, group.size)  # type: ignore[attr-defined, arg-type]
        store.set_timeout(group.timeout)
        dist.init_process_group(
            group.backend, store=store, rank=rank, world_size=group.size, timeout=group.timeout
        )
        # A rank that ended at once would cut off those that are still connecting to it.
        store.set(f"joined {rank}", "yes")
        store.wait([f"joined {each}" for each in range(group.size)])
        shared = job_state.shared_value()
        return shared["fn"](*shared["args"])

    outcome = outcome_of(rank, work)
    channel.closed_in_forks().send(outcome)
    if dist.is_initialized() and isinstance(outcome, Returned):
        dist.destroy_process_group()


def _torchrun_variables(size: int) -> dict[str, str]:
    """Return the environment that torchrun would give every rank, kept to the loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    threads = os.environ.get("OMP_NUM_THREADS") or max(system.count_cores() // size, 1)
    variables: dict[str, object] = {"OMP_NUM_THREADS": threads}
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            variables.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
            break
    variables.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=port,
        WORLD_SIZE=size,
        LOCAL_WORLD_SIZE=size,
        ROLE_WORLD_SIZE=size,
        ROLE_NAME="default",
        GROUP_RANK=0,
        GROUP_WORLD_SIZE=1,
        TORCHELASTIC_RESTART_COUNT=0,
        TORCHELASTIC_MAX_RESTARTS=0,
        TORCHELASTIC_RUN_ID=uuid.uuid4().hex,
    )
    return {name: str(value) for name, value in variables.items()}
