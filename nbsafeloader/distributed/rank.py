"""What both back ends of `launch()` share: the process group, and the outcome of each rank."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import pickle
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from nbsafeloader.base.errors import NotShippableError, WorkerError, describe_error
from nbsafeloader.loaders.batches import ResultPickler
from nbsafeloader.processes.protocol import Raised, Returned
from nbsafeloader.status import frames

_WAIT_FOR_FIRST_CAUSE_SECONDS = 2
# How a collective fails when another rank has gone. That rank's error is the one to show.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class ProcessGroup:
    """The process group that the user asked for. `backend` is None until one is chosen."""

    size: int
    backend: str | None
    timeout: datetime.timedelta

    @property
    def uses_nccl(self) -> bool:
        return "nccl" in str(self.backend).lower()

    def with_backend(self, gpus: int, has_nccl: Callable[[], bool]) -> ProcessGroup:
        """Return the group with its back end chosen and checked, for the ranks' machines."""
        group = self
        if not self.backend:
            group = dataclasses.replace(self, backend="nccl" if gpus and has_nccl() else "gloo")
        elif self.uses_nccl and not has_nccl():
            raise ValueError("The ranks' torch has no NCCL. Pass group_backend='gloo'.")
        if group.uses_nccl and self.size > gpus:
            raise ValueError(
                f"nprocs is {self.size}, but there are {gpus} GPUs, and each rank needs its own. "
                "Use fewer ranks, or pass group_backend='gloo'."
            )
        return group


def has_nccl() -> bool:
    import torch.distributed as dist

    return dist.is_available() and dist.is_nccl_available()


class Outcomes:
    """What the ranks of one launch have reported so far. The launching thread owns it."""

    def __init__(self, size: int) -> None:
        self.waiting = set(range(size))
        self.failures: list[Raised] = []
        self._results: dict[int, bytes] = {}
        self._deadline = float("inf")

    def add(self, rank: int, outcome: Returned | Raised) -> None:
        self.waiting.discard(rank)
        if isinstance(outcome, Raised):
            self.failures.append(outcome)
            patience = _WAIT_FOR_FIRST_CAUSE_SECONDS * _is_lost_peer(outcome)
            self._deadline = min(self._deadline, time.monotonic() + patience)
        else:
            self._results[rank] = outcome.pickled

    def are_conclusive(self) -> bool:
        """Whether to stop waiting: all ranks have reported, or the cause of a failure is in.

        After an error about a lost peer, that peer has a few seconds to report its own.
        """
        return not self.waiting or time.monotonic() >= self._deadline

    def results(self) -> list[bytes]:
        """Return the pickled results in rank order, or raise the first cause of failure."""
        if self.failures:
            _raise_in_parent(min(self.failures, key=lambda each: (_is_lost_peer(each), each.when)))
        return [self._results[rank] for rank in sorted(self._results)]


def outcome_of(rank: int, work: Callable[[], Any]) -> Returned | Raised:
    """In a rank, call `work`, and return its result or its error as a message for the parent."""
    try:
        return Returned(_pickle_by_copy(work()))
    except (Exception, SystemExit) as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        failure = Raised(rank, describe_error(error), trace)
        with contextlib.suppress(NotShippableError):  # then the text has to do
            failure.pickled = _pickle_by_copy(error)
        return failure


def _pickle_by_copy(result: Any) -> bytes:
    """Pickle `result` with no shared memory, so that it is still valid when the rank has gone."""
    return ResultPickler().dumps(result, {"result": result})[0]


def _is_lost_peer(failure: Raised) -> bool:
    return bool(_LOST_PEER.search(failure.summary))


def _raise_in_parent(failure: Raised) -> NoReturn:
    """Raise a WorkerError for a rank's failure.

    The traceback is in its text, since IPython shows the wrong lines for rebuilt frames.
    """
    cause = None
    with contextlib.suppress(Exception):  # many exceptions cannot be unpickled
        cause = pickle.loads(failure.pickled) if failure.pickled else None
    place = f" on the node {failure.node}" if failure.node else ""
    trace = frames.name_cells(failure.trace)
    message = f"rank {failure.rank}{place} failed with {failure.summary}\n\n{trace}"
    raise WorkerError(message.rstrip()) from cause
