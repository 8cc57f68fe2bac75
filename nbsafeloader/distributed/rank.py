"""What happens on one rank, wherever it runs, and how its outcome is read at home."""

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
from typing import Any

from nbsafeloader.base.errors import NotShippableError, WorkerError, describe
from nbsafeloader.loaders.batches import ResultPickler

_WAIT_FOR_FIRST_CAUSE_SECONDS = 2
# How a collective fails when it is a peer that has gone.
_KNOCK_ON = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class Group:
    size: int
    backend: str | None
    timeout: datetime.timedelta

    def given(self, gpus: int) -> Group:
        backend = self.backend or ("nccl" if gpus else "gloo")
        if "nccl" in backend.lower() and self.size > gpus:
            raise ValueError(
                f"nprocs is {self.size}, but there are {gpus} GPUs, and each rank needs its own. "
                "Use fewer ranks, or pass group_backend='gloo'."
            )
        return dataclasses.replace(self, backend=backend)


@dataclass
class Failure:
    rank: int
    summary: str
    trace: str = ""
    pickled: bytes | None = None
    node: str | None = None
    when: float = dataclasses.field(default_factory=time.time)

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Failure:
        frames = error.__traceback__ and error.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        failure = cls(rank, describe(error), trace)
        with contextlib.suppress(NotShippableError):  # then the text has to do
            failure.pickled = pack_result(error)
        return failure

    @property
    def is_knock_on(self) -> bool:
        return bool(_KNOCK_ON.search(self.summary))

    def raise_here(self) -> None:
        """The traceback goes as text: IPython shows the wrong lines for rebuilt frames."""
        cause = None
        with contextlib.suppress(Exception):  # many exceptions cannot be unpickled
            cause = pickle.loads(self.pickled) if self.pickled else None
        place = f" on the node {self.node}" if self.node else ""
        message = f"rank {self.rank}{place} failed with {self.summary}\n\n{self.trace}"
        raise WorkerError(message.rstrip()) from cause


class Outcomes:
    """What the ranks have reported so far."""

    def __init__(self, size: int) -> None:
        self.waiting = set(range(size))
        self.failures: list[Failure] = []
        self._results: dict[int, bytes] = {}
        self._deadline = float("inf")

    def add(self, rank: int, outcome: bytes | Failure) -> None:
        self.waiting.discard(rank)
        if isinstance(outcome, Failure):
            self.failures.append(outcome)
            patience = _WAIT_FOR_FIRST_CAUSE_SECONDS * outcome.is_knock_on
            self._deadline = min(self._deadline, time.monotonic() + patience)
        else:
            self._results[rank] = outcome

    def are_conclusive(self) -> bool:
        return not self.waiting or time.monotonic() >= self._deadline

    def results(self) -> list[bytes]:
        """In rank order. Raises the first cause of failure, if there is one."""
        if self.failures:
            min(self.failures, key=lambda each: (each.is_knock_on, each.when)).raise_here()
        return [self._results[rank] for rank in sorted(self._results)]


def outcome_of(rank: int, work: Callable[[], Any]) -> bytes | Failure:
    try:
        return pack_result(work())
    except (Exception, SystemExit) as error:
        return Failure.of(rank, error)


def pack_result(result: Any) -> bytes:
    """All by copy, so that it is still valid when the rank has gone."""
    return ResultPickler(sharing=None).pack(result, {"result": result})
