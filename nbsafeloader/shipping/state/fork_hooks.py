"""Run what libraries gave to `os.register_at_fork` in each job, as a fork would.

A job gets a library's state from the parent, and these hooks reset what must not be shared.
"""

from __future__ import annotations

import contextlib
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.objects import registries
from nbsafeloader.shipping.code import registrations
from nbsafeloader.shipping.state.imports import Imports


class ForkHooks:
    """One job's. Hooks that imports register stay, and any other goes when the job ends."""

    def __init__(self, imports: Imports, changes: Patches) -> None:
        self._changes = changes
        self._known: dict[int, Any] = {}
        self._due = self._take_new()
        imports.before.append(self._note_jobs_own)
        imports.after.insert(0, lambda: self._due.extend(self._take_new()))
        changes.callback(self._note_jobs_own)

    def run_due(self) -> None:
        """Once each, after the parent's changes to their libraries have been made."""
        due, self._due = self._due, []
        for hook in filter(registrations.may_run, due):
            registrations.run(hook)

    def _note_jobs_own(self) -> None:
        for hook in self._take_new():
            self._changes.callback(_unregister, hook)

    def _take_new(self) -> list[Any]:
        new = [hook for hook in list(registries.FORK_HOOKS) if id(hook) not in self._known]
        self._known.update((id(hook), hook) for hook in new)
        return new


def _unregister(hook: Any) -> None:
    with contextlib.suppress(ValueError):
        registries.FORK_HOOKS.remove(hook)
