"""Tell the reference of each library as the notebook imports it, before a baseline is needed.

It imports them at once, on another core. None starts while a baseline on disk has them all.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nbsafeloader.base.concurrency import run_if_unlocked
from nbsafeloader.base.objects import origins
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import default_start_method, this_process
from nbsafeloader.libraries import library_modules
from nbsafeloader.memory import allocation
from nbsafeloader.processes import baseline_cache
from nbsafeloader.processes.import_environment import read_at_start
from nbsafeloader.processes.parent.idling import close_when_unused
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.parent.reference_interpreter import ReferenceInterpreter

_TENDING_SECONDS = 0.1


def is_wanted() -> bool:
    """Whether children will be spawned, and there is a core and memory to spare."""
    if this_process.forked or default_start_method() not in ("spawn", "forkserver"):
        return False
    has_room = allocation.has_room_for_our_imports()  # it grows as we do
    return has_room and system.count_cores() > 1 and this_process.settings.read("warm") != "off"


class Follower:
    """The listener keeps it up, until it is handed over. Other callers hold `starting`."""

    def __init__(
        self,
        launch: Callable[[], ReferenceInterpreter],
        listener: Listener,
        starting: threading.RLock,
    ) -> None:
        self.last_used, self.is_closed = time.monotonic(), False
        self._launch, self._listener, self._starting = launch, listener, starting
        self._on_disk = baseline_cache.first_modules()
        self._reference = None if self._on_disk else launch()
        self._untold: list[str] = []
        self._told: dict[str, Any] = {}
        self._seen: set[str] = set()
        self._terms: object = None
        close_when_unused(self, listener, starting)
        listener.call_soon(self._tend)

    def hand_over(self) -> ReferenceInterpreter | None:
        """Its interpreter, if that is as good as a new one."""
        reference, specs = self._reference, self._told.items()
        was_reloaded = any((_spec_of(name) or spec) is not spec for name, spec in specs if spec)
        if not reference or reference.is_closed or was_reloaded or not self._is_true():
            return None
        self._reference, self.is_closed = None, True
        return reference

    def make_room(self) -> None:
        """It closes itself, as soon as it is not wanted."""

    def close(self) -> None:
        reference, self._reference, self.is_closed = self._reference, None, True
        if reference:
            reference.dismiss()

    def _is_true(self) -> bool:
        return self._terms in (None, _terms())

    def _tend(self) -> None:
        # A start will say what is wrong, and another thread may be setting a variable.
        with contextlib.suppress(OSError, ValueError, KeyError):
            run_if_unlocked(self._starting, self._keep_up)
        if not self.is_closed:
            self._listener.call_soon(self._tend, _TENDING_SECONDS)

    def _keep_up(self) -> None:
        """One order at a time, so that sending it never waits."""
        has_ended = self.is_closed or (self._reference and self._reference.is_closed)
        if has_ended or not (is_wanted() and self._is_true()):
            self.close()
        elif not (self._reference and self._reference.is_busy) and (new := self._newly_imported()):
            self.last_used = time.monotonic()
            self._untold += new
            self._on_disk = [each for each in self._on_disk if each.issuperset(new)]
            if not self._on_disk:
                self._tell()

    def _tell(self) -> None:
        reference = self._reference = self._reference or self._launch()
        new, self._untold, reference.last_used = self._untold, [], self.last_used
        self._terms = self._terms or _terms()
        self._told.update((name, _spec_of(name)) for name in new)
        reference.follow(new)

    def _newly_imported(self) -> list[str]:
        loaded = sys.modules.copy()
        unseen = [name for name in loaded if name not in self._seen]
        # It stays behind, so that whatever an import locks, makes or sets, the notebook is first.
        # Any module of a package may import the one that is midway.
        midway = {
            name.partition(".")[0]
            for name in unseen
            if library_modules.is_being_imported(loaded[name])
        }
        ended = [name for name in unseen if name.partition(".")[0] not in midway]
        self._seen = self._seen.intersection(loaded).union(ended)
        new = [name for name in ended if library_modules.is_library(name, loaded[name])]
        new = [*filter(library_modules.affects_baseline, new)]
        if "torch" in midway and not self._terms and library_modules.is_compared("torch"):
            new.append("torch")  # which does none of that
        return new


def _terms() -> object:
    """What its imports depend on, though it cannot see them read it."""
    origins.refresh()
    folder = os.getcwd()  # any import may have opened a relative path
    return read_at_start(os.environ), origins.classification_rules(), folder


def _spec_of(name: str) -> Any:
    return origins.namespace_of(sys.modules.get(name)).get("__spec__")
