"""The Ray back end of `launch()`: ranks as Ray Train workers, on any machine of a cluster.

Ray Train places the ranks and sets up their process group. Their output and outcomes reach the
parent through one small actor, so that they read as they do for local ranks.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import importlib
import logging
import multiprocessing
import os
import pickle
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import concurrency
from nbsafeloader.base.errors import WorkerError, print_notice
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import default_start_method, this_process
from nbsafeloader.distributed.rank import Outcomes, ProcessGroup, has_nccl, outcome_of
from nbsafeloader.payload import builder, receiver, start_hooks
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import ToRemoteRank
from nbsafeloader.processes.child import streams
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Message, Output, Raised
from nbsafeloader.reducers import per_worker

_POLL_SECONDS = 0.1
_WIND_DOWN_SECONDS = 60
_NEEDS_A_CLUSTER = (
    "launch() does not start a cluster, because Ray listens on every network interface, and "
    "whoever reaches it can run code as you. For ranks on this machine, leave out "
    'backend="ray". Otherwise set RAY_ADDRESS to your cluster\'s address or, on a network that you '
    "trust, call ray.init() first."
)


@dataclass
class _RayRankPayload:
    """A payload as plain bytes, for Ray's object store, with the parent's settings."""

    manifest: receiver.Manifest
    graph: bytes
    buffers: list[bytearray]
    start_method: str
    settings: dict[str, Any]


class _Mailbox:
    """The Ray actor to which ranks post output and outcomes, and that tells them to stop."""

    def __init__(self) -> None:
        self._messages: list[tuple[int, Message]] = []
        self._stopped = False

    def post(self, rank: int, message: Message) -> None:
        self._messages.append((rank, message))

    def collect(self) -> list[tuple[int, Message]]:
        messages, self._messages = self._messages, []
        return messages

    def stop(self) -> None:
        self._stopped = True

    def is_stopped(self) -> bool:
        return self._stopped


def run(fn: Callable[..., Any], args: tuple[Any, ...], group: ProcessGroup) -> list[Any]:
    try:
        import ray
        import ray.train.torch
    except ImportError as error:
        raise ImportError('backend="ray" needs Ray Train: pip install "ray[train]"') from error

    with _connected(ray), Patches() as patches:
        payload, resources = _build_payload(fn, args), ray.cluster_resources()
        gpus, was_chosen = int(resources.get("GPU", 0)), group.backend is not None
        group = group.with_backend(gpus, lambda: _gpu_nodes_have_nccl(ray))
        use_gpu = group.uses_nccl or (not was_chosen and group.size <= gpus)
        if not use_gpu and group.size > (cpus := resources.get("CPU", 0)):
            raise ValueError(f"nprocs is {group.size}, but the cluster has only {cpus:.0f} CPUs.")
        # Without this, Ray Train would log each print as well.
        patches.set_item(os.environ, "RAY_TRAIN_ENABLE_PRINT_PATCH", "0")
        mailbox = ray.remote(num_cpus=0)(_Mailbox).remote()
        patches.callback(lambda: ray.kill(mailbox))
        folder = supervisor().temp.path() / f"ray-{uuid.uuid4().hex}"
        patches.callback(lambda: shutil.rmtree(folder, ignore_errors=True))
        trainer = ray.train.torch.TorchTrainer(
            _run_rank,
            train_loop_config={"payload": [ray.put(payload)], "mailbox": mailbox},
            scaling_config=ray.train.ScalingConfig(num_workers=group.size, use_gpu=use_gpu),
            torch_config=ray.train.torch.TorchConfig(
                backend=group.backend, timeout_s=int(max(group.timeout.total_seconds(), 1))
            ),
            run_config=ray.train.RunConfig(name="launch", storage_path=str(folder)),
        )
        # On the main thread, fit() would take over the kernel's interrupt for good.
        executor = concurrent.futures.ThreadPoolExecutor(1)
        fitting = executor.submit(trainer.fit)
        executor.shutdown(wait=False)
        try:
            return [pickle.loads(result) for result in _gather(ray, mailbox, fitting, group.size)]
        except BaseException:
            mailbox.stop.remote()
            raise
        finally:
            concurrent.futures.wait([fitting], _WIND_DOWN_SECONDS)


def _build_payload(fn: Callable[..., Any], args: tuple[Any, ...]) -> _RayRankPayload:
    roots = {"fn": fn, "args": args}
    per_worker.report_lost_set_up()
    with supervisor().diff_libraries() as library_diff:
        pickled = builder.pickle_payload(roots, roots, ToRemoteRank(), library_diff)
    builder.refuse_if_strict(roots, pickled)
    buffers = [bytearray(buffer.raw()) for buffer in pickled.buffers]
    method, settings = default_start_method(), this_process.settings.overrides()
    return _RayRankPayload(pickled.manifest, bytes(pickled.graph), buffers, method, settings)


@contextlib.contextmanager
def _connected(ray: Any) -> Iterator[None]:
    """Use the user's connection to Ray, or connect to a running cluster for this block only."""
    if ray.is_initialized():
        yield
        return
    if os.environ.get("RAY_ADDRESS") == "local":  # which has Ray start one, whatever we pass
        raise ConnectionError(f"RAY_ADDRESS is 'local', which names no cluster. {_NEEDS_A_CLUSTER}")
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init("auto", log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise ConnectionError(f"No Ray cluster was found. {_NEEDS_A_CLUSTER}") from error
        yield


def _gpu_nodes_have_nccl(ray: Any) -> bool:
    """Ask each node that has a GPU. The parent's own torch may be a laptop's, with no NCCL."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    ask = ray.remote(num_cpus=0, max_calls=1)(has_nccl)
    nodes = (each for each in ray.nodes() if each["Alive"] and each["Resources"].get("GPU"))
    places = (OnNode(each["NodeID"], soft=False) for each in nodes)
    return all(ray.get([ask.options(scheduling_strategy=each).remote() for each in places]))


def _gather(ray: Any, mailbox: Any, fitting: Any, size: int) -> list[bytes]:
    """Show the ranks' output until they have ended, and return their pickled results."""
    outcomes = Outcomes(size)
    while not outcomes.are_conclusive():
        finished = fitting.done()
        for rank, message in ray.get(mailbox.collect.remote()):
            if isinstance(message, Output):
                supervisor().output.show(-1 - rank, message, threading.current_thread())
            else:
                outcomes.add(rank, message)
        if finished and not outcomes.are_conclusive() and not outcomes.failures:
            error = fitting.exception()
            raise WorkerError(f"Ray ended the ranks early: {error}") from error
        time.sleep(_POLL_SECONDS)
    return outcomes.results()


def _run_rank(config: dict[str, Any]) -> None:
    """The function that Ray Train calls in each of its workers."""
    import ray

    mailbox, rank = config["mailbox"], ray.train.get_context().get_world_rank()

    def post(message: Message) -> Any:
        return mailbox.post.remote(rank, message)

    def exit_when_stopped() -> None:
        with contextlib.suppress(ray.exceptions.RayError):  # the parent has gone
            while not ray.get(mailbox.is_stopped.remote()):
                streams.release_unfinished_lines(older_than=5 * _POLL_SECONDS)
                concurrency.hide_current_thread()
                time.sleep(3 * _POLL_SECONDS)
        system.exit_at_once(1)

    def work() -> Any:
        roots = _load_payload(ray.get(config["payload"][0]))
        return roots["fn"](*roots["args"])

    concurrency.HiddenThread(exit_when_stopped)
    streams.redirect(post)
    outcome = outcome_of(rank, work)
    if isinstance(outcome, Raised):
        outcome.node = ray.util.get_node_ip_address()
    streams.release_unfinished_lines()
    ray.get(post(outcome))


def _load_payload(payload: _RayRankPayload) -> Any:
    """Set this Ray worker up as a child, and return `fn` and `args` by name.

    A Ray Train worker serves one run, so nothing here is undone.
    """
    this_process.has_notebook_ancestor = True
    job = job_state.begin(os.getppid())
    job.install_blank_main({})
    multiprocessing.set_start_method(payload.start_method, force=True)
    this_process.settings.override(payload.settings)
    importlib.import_module("nbsafeloader").install()
    buffers = [memoryview(buffer) for buffer in payload.buffers]
    job.roots = receiver.load_payload(payload.manifest, payload.graph, buffers)
    job.definitions.mark_all_inherited()
    receiver.raise_load_failures()
    job.report_placeholder_use = lambda problem: print_notice(str(problem))
    start_hooks.run_all()
    return job.roots
