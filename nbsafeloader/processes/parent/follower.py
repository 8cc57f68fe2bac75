"""Have the reference import each library while the notebook does, on another core."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from nbsafeloader.base import interrupts
from nbsafeloader.base.backends import default_start_method
from nbsafeloader.base.locks import run_if_free
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.memory import budget
from nbsafeloader.objects import origins
from nbsafeloader.processes.parent import variables
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.parent.reference import USUAL_BYTES, Reference
from nbsafeloader.shipping.state import scope

_TENDING_SECONDS = 0.1
_MOST_FOLLOWERS = 5  # one after another. A loop may be changing a variable.


def is_wanted() -> bool:
    """Whether children will be spawned, and there is a core to spare."""
    if this_process.forked or default_start_method() not in ("spawn", "forkserver"):
        return False
    return system.count_cores() > 1 and this_process.settings.read("warm") != "off"


class Following:
    """One follower at a time, which the listener keeps up. Callers hold `starting`."""

    def __init__(
        self, new_reference: Callable[[], Reference], listener: Listener, starting: threading.RLock
    ) -> None:
        self._new_reference, self._listener, self._starting = new_reference, listener, starting
        self._follower: _Follower | None = None
        self._replacements = itertools.count(1)

    def begin(self) -> None:
        if not self._follower and budget.has_room(USUAL_BYTES):
            with interrupts.deferred():
                self._follower = _Follower(self._new_reference())
                self._tend_soon(self._follower)

    def hand_over(self) -> Reference | None:
        """Its interpreter, if that is as good as a new one."""
        ours = self._follower
        if not ours or ours.reference.is_closed or not ours.is_true() or ours.has_missed_a_reload():
            return None
        ours.hurry()
        self._follower = None
        return ours.reference

    def end(self) -> None:
        ours, self._follower = self._follower, None
        if ours:
            ours.reference.dismiss()

    def _tend_soon(self, ours: _Follower) -> None:
        def tend() -> None:
            # A start will say what is wrong, and another thread may be setting a variable.
            with contextlib.suppress(OSError, ValueError, KeyError):
                run_if_free(self._starting, lambda: self._keep_up_or_replace(ours))
            self._tend_soon(ours)

        if self._is_at_work(ours):
            self._listener.call_soon(tend, _TENDING_SECONDS)

    def _is_at_work(self, ours: _Follower) -> bool:
        return self._follower is ours and not ours.reference.is_closed

    def _keep_up_or_replace(self, ours: _Follower) -> None:
        if not self._is_at_work(ours):
            return
        if (wanted := is_wanted()) and ours.is_true():
            ours.keep_up()
            return
        self.end()
        if wanted and next(self._replacements) < _MOST_FOLLOWERS:
            self.begin()


class _Follower:
    """A reference, until it is first asked to describe."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._told: dict[str, Any] = {}
        self._seen: set[str] = set()
        self._terms: object = None
        with contextlib.suppress(psutil.Error):
            psutil.Process(reference.pid).nice(system.lower_priority())

    def is_true(self) -> bool:
        """Whether a new interpreter would import the same."""
        return self._terms in (None, _terms()) and not self.reference.premises.changed()

    def has_missed_a_reload(self) -> bool:
        return any(
            (_spec_of(name) or spec) is not spec for name, spec in self._told.items() if spec
        )

    def keep_up(self) -> None:
        """One order at a time, so that sending it never waits."""
        if self.reference.is_busy or self._seen == (loaded := sys.modules.copy()).keys():
            return
        self._terms = self._terms or _terms()
        unseen = [name for name in loaded if name not in self._seen]
        # It stays behind, so that whatever an import locks, makes or sets, the notebook is first.
        # Any module of a package may import the one that is midway.
        midway = {name.partition(".")[0] for name in unseen if scope.is_midway(loaded[name])}
        ended = [name for name in unseen if name.partition(".")[0] not in midway]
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


def _terms() -> object:
    """What its imports depend on, though it cannot see them read it."""
    origins.refresh()
    folder = os.getcwd()  # any import may have opened a relative path
    return variables.read_at_start(os.environ), origins.rules(), folder


def _spec_of(name: str) -> Any:
    return origins.namespace_of(sys.modules.get(name)).get("__spec__")
