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
    """Whether children will be spawned, and there is a core and memory to spare."""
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
        """Whether a new interpreter would import the same, under the same variables."""
        return self._premises in (None, _premises())

    def has_missed_a_reload(self) -> bool:
        return any(
            (_spec_of(name) or spec) is not spec for name, spec in self._told.items() if spec
        )

    def keep_up(self) -> None:
        """One order at a time, so that sending never waits."""
        if self.reference.is_busy or self._seen == (loaded := sys.modules.copy()).keys():
            return
        self._premises = self._premises or _premises()
        new = [n for n in loaded if n not in self._seen and scope.will_be_library(n, loaded[n])]
        self._seen = set(loaded)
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
