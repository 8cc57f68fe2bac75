"""What a parent tells a child to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbsafeloader.shipping.parcel import Ticket
from nbsafeloader.shipping.state.process import ProcessState

WORKER, RANK, POOL_WORKER, PROCESS = "worker", "rank", "pool worker", "process"


@dataclass(frozen=True)
class Terms:
    """Fixed for the life of an interpreter."""

    interactive: bool  # its output goes to a cell
    tied: bool  # it ends when its parent does


@dataclass
class Job:
    role: str
    warm: bool
    parent_pid: int
    hash_seed: str
    preparation: dict[str, dict[str, Any]]  # multiprocessing's own, by back end
    state: ProcessState
    settings: dict[str, Any]
    status_fd: Any
    shared: Ticket | None  # the user's part, if it was packed apart, as for a loader's workers
    own: Ticket


@dataclass
class Preload:
    libraries: list[str]
    state: ProcessState
    search_path: list[str]
    patterns: list[tuple[str, int]]  # of the warning filters, which every job brings
