"""What kind of process this is."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Session:
    """Facts that the rooms share. A child is told them by its parent."""

    parent_pid: int | None = None  # set in a child that was spawned through us
    notebook_above: bool = False
    forked: bool = False
    cell_number: int = 0
    hash_seed: str = ""  # one for all children, at any depth

    @property
    def spawned(self) -> bool:
        return self.parent_pid is not None

    @property
    def interactive(self) -> bool:
        """Whether `__main__` is a notebook's, which no import can bring back."""
        return self.notebook_above or hasattr(builtins, "__IPYTHON__")


session = Session()


def after_fork(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _note_fork() -> None:
    session.parent_pid, session.forked = None, True


after_fork(_note_fork)
