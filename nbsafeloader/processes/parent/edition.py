"""What one reference interpreter has said, and whether that still holds."""

from __future__ import annotations

import contextlib
import itertools
import sys
from typing import Any

from nbsafeloader.base import interrupts
from nbsafeloader.base.this_process import this_process
from nbsafeloader.base.threads import HiddenThread
from nbsafeloader.objects import origins
from nbsafeloader.processes import import_environment, protocol
from nbsafeloader.processes.parent.reference import Reference
from nbsafeloader.shipping.state import scope
from nbsafeloader.shipping.state.surveyor import Surveyor
from nbsafeloader.shipping.state.versions import Versions


class Edition:
    """One reference interpreter's account. It outlasts that process, until more is imported.

    While the thread of `work_ahead` lives, it alone hears answers and calls the surveyor.
    """

    def __init__(self, reference: Reference) -> None:
        self.reference, self.surveyor, self.versions = reference, Surveyor(), Versions()
        self.rules = origins.rules()
        self.environments: list[import_environment.ImportEnvironment] = []
        self.clean_bytes = 0  # what an interpreter takes with all of these libraries
        self.module_ids: list[int] = []
        self.asked = self.heard = 0
        self.cell_checked = this_process.cell_number
        self._ahead: HiddenThread | None = None
        self._imported: set[str] = set()
        self._is_awaited = False

    def why_untrue(self, new: dict[str, Any]) -> str | None:
        """`new` are the modules that it has yet to be told of."""
        if why := import_environment.first_change(self.environments):
            return why
        if self.rules != origins.rules():
            return "the setting exclude has changed, or the modules that travel by value"
        is_replaced = any(itertools.starmap(self.versions.is_replaced, new.items()))
        return "a library was reloaded" if self.versions.any_was_reloaded() or is_replaced else None

    def work_ahead(self) -> None:
        """Compare as soon as the answers come, so that the first start need not."""
        self._imported = set(sys.modules)
        if self.heard < self.asked and not (self._ahead and self._ahead.is_alive()):
            self._is_awaited = False
            with interrupts.deferred(), contextlib.suppress(RuntimeError):  # no room for a thread
                self._ahead = HiddenThread(self._compare)

    def hear_out(self) -> bool:
        """Whether every question was answered. The caller then has the surveyor to itself."""
        self._is_awaited = True
        if ahead := self._ahead:
            interrupts.wait_in_slices(lambda seconds: _has_ended(ahead, seconds), None)
        while self.heard < self.asked:
            if not self._take_part():
                return False
            if self.heard < self.asked and not self.reference.answers:
                with self.surveyor.survey(()):  # of the parts so far, while it describes the next
                    pass
        return True

    def _take_part(self) -> bool:
        if (part := self.reference.next_answer()) is None:
            return False
        with interrupts.deferred():
            self.surveyor.take_in(self.reference.answers.popleft().baseline)
            if isinstance(part, protocol.Described):
                self.heard += 1
                self.environments = [*self.environments, *part.environments]
                self.clean_bytes = part.memory
                self.versions.check_sources(part.files)
        return True

    def _compare(self) -> None:
        """Whatever goes wrong, the start will meet it again, and say so."""
        with contextlib.suppress(Exception):
            while self.heard < self.asked:
                if self._is_awaited or not self._take_part():
                    return
            if self._is_complete() and not self._is_awaited:
                self.surveyor.pair_ahead(self._is_complete)

    def _is_complete(self) -> bool:
        """An import that the baseline lacks would pair objects with the wrong counterparts."""
        new = sys.modules.copy().keys() - self._imported
        return not any(map(scope.is_compared, new)) and self.heard == self.asked


def _has_ended(thread: HiddenThread, seconds: float) -> bool:
    thread.join(seconds)
    return not thread.is_alive()
