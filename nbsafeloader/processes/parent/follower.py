"""Have the reference import each library while the notebook does, on another core."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

import psutil

from nbsafeloader.base.backends import default_start_method
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.memory import budget
from nbsafeloader.objects import origins
from nbsafeloader.processes.parent import variables
from nbsafeloader.processes.parent.reference import USUAL_BYTES, Reference
from nbsafeloader.shipping.state import scope


def is_wanted() -> bool:
    """Whether children will be spawned, and there is a core to spare."""
    if this_process.forked or default_start_method() not in ("spawn", "forkserver"):
        return False
    has_spare_core = (len(system.cores() or ()) or os.cpu_count() or 1) > 1
    return has_spare_core and this_process.settings.read("warm") != "off"


class Follower:
    """A reference, until it is first asked to describe. Callers hold `Supervisor.starting`."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._told: dict[str, Any] = {}
        self._seen: set[str] = set()
        self._premises: object = None
        with contextlib.suppress(psutil.Error):
            psutil.Process(reference.pid).nice(system.lower_priority())

    def is_true(self) -> bool:
        """Whether a new interpreter would import the same, with the same variables and folder."""
        return self._premises in (None, _premises()) and os.getcwd() == self.reference.folder

    def has_missed_a_reload(self) -> bool:
        return any(
            (_spec_of(name) or spec) is not spec for name, spec in self._told.items() if spec
        )

    def keep_up(self) -> None:
        """One order at a time, so that sending it never waits."""
        if self.reference.is_busy or self._seen == (loaded := sys.modules.copy()).keys():
            return
        self._premises = self._premises or _premises()
        unseen = [name for name in loaded if name not in self._seen]
        # It stays behind, so that whatever an import locks, makes or sets, the notebook is first.
        midway = tuple(name for name in unseen if scope.is_midway(loaded[name]))
        ended = [name for name in unseen if not origins.within(name, midway)]
        self._seen = self._seen.intersection(loaded).union(ended)
        new = [name for name in ended if scope.is_library(name, loaded[name])]
        if "torch" in midway and "torch" not in self._told and scope.is_compared("torch"):
            new.append("torch")  # which does none of that
        if not budget.has_room(max(self.reference.memory(), USUAL_BYTES)):
            self.reference.dismiss()
        elif new:
            self._told.update((name, _spec_of(name)) for name in new)
            self.reference.last_used = time.monotonic()
            self.reference.follow(new)

    def hurry(self) -> None:
        """A start will wait for it now. Not every system lets a priority rise again."""
        with contextlib.suppress(psutil.Error):
            psutil.Process(self.reference.pid).nice(psutil.Process().nice())


def _premises() -> object:
    origins.refresh()
    return variables.as_the_user_set(os.environ.copy()), origins.rules()


def _spec_of(name: str) -> Any:
    return origins.namespace_of(sys.modules.get(name)).get("__spec__")
