"""Keep a baseline of every library that this process has imported, from a clean interpreter."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import interrupts
from nbsafeloader.base.errors import WorkerError, say_once
from nbsafeloader.base.this_process import this_process
from nbsafeloader.memory import budget
from nbsafeloader.objects import origins
from nbsafeloader.processes import import_environment
from nbsafeloader.processes.parent.edition import Edition
from nbsafeloader.processes.parent.follower import Follower
from nbsafeloader.processes.parent.idling import close_when_unused
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.parent.output import CellOutput
from nbsafeloader.processes.parent.reference import Reference
from nbsafeloader.shipping.state import scope
from nbsafeloader.shipping.state.process import ProcessState
from nbsafeloader.shipping.state.surveyor import Survey
from nbsafeloader.shipping.state.versions import Versions


class LibraryState:
    """How this process's libraries differ from clean ones. Callers hold `Supervisor.starting`."""

    def __init__(self, listener: Listener, output: CellOutput, starting: threading.RLock) -> None:
        self.generation = 0  # rises when what a warm interpreter has imported is no longer true
        self.why_anew = ""
        self.clean_bytes = 0  # what an interpreter takes with all of these libraries
        self._listener, self._output, self._starting = listener, output, starting
        self._edition: Edition | None = None
        self._follower: Follower | None = None
        self._unimportable: set[str] = set()

    @property
    def is_unread(self) -> bool:
        return self._edition is None

    def follow(self) -> None:
        """Give the reference a head start, until a baseline is needed."""
        if not self._edition:
            with interrupts.deferred():
                self._follower = Follower(self._new_reference(), self._listener, self._starting)

    def why_untrue_of(self, state: ProcessState) -> str | None:
        """Why the baseline does not describe libraries that were imported under `state`."""
        known = self._edition.environments if self._edition else []
        return import_environment.first_change(known, state)

    def prepare(self) -> None:
        """Have all that is imported here described and compared, in the background."""
        self._prepare().work_ahead()

    @contextlib.contextmanager
    def survey(self, is_warm_start: bool) -> Iterator[Survey]:
        edition = self._whole_edition()
        # A warm interpreter has read the files already, and a look at thousands takes a while.
        if not is_warm_start or edition.cell_checked != this_process.cell_number:
            edition.versions.check_files()
            edition.cell_checked = this_process.cell_number
        # Only once for each start, since a file may never stop changing.
        if file := import_environment.first_changed_file(edition.environments):
            self._renew(f"{file} has changed, and a library reads it as it is imported")
            self.close()
            edition = self._whole_edition()
        _report_outdated(edition.versions)
        self.clean_bytes = edition.clean_bytes
        if not budget.has_room(self.clean_bytes):
            edition.reference.dismiss()
        with edition.surveyor.survey(left_out=edition.versions.other_code) as found:
            yield found

    def close(self) -> None:
        edition, self._edition = self._edition, None
        if edition:
            edition.reference.dismiss()
        if self._follower:
            self._follower.end()

    def _whole_edition(self) -> Edition:
        edition = self._prepare()
        while not self._hear_out(edition):
            edition = self._prepare()
        return edition

    def _renew(self, why: str) -> None:
        self.generation, self.why_anew = self.generation + 1, why

    def _prepare(self) -> Edition:
        origins.refresh()
        loaded = sys.modules.copy()
        edition, new = self._edition, self._new_among(loaded)
        if edition and (why := edition.why_untrue(new)):
            self._renew(why)
            edition = None
        if edition is None or (new and edition.reference.is_closed):
            edition = self._begin_edition()
            new = self._new_among(loaded)
        if new:
            self._ask(edition, new)
        edition.module_ids = [*map(id, loaded.values())]
        edition.reference.last_used = time.monotonic()
        return edition

    def _begin_edition(self) -> Edition:
        with interrupts.deferred():
            reference = self._follower and self._follower.hand_over()
            self.close()
            self._edition = Edition(reference or self._new_reference())
        return self._edition

    def _new_reference(self) -> Reference:
        reference = Reference(self._listener, self._output)
        close_when_unused(reference, self._listener, self._starting)
        return reference

    def _new_among(self, loaded: dict[str, Any]) -> dict[str, Any]:
        edition = self._edition
        if edition and edition.module_ids == [*map(id, loaded.values())]:
            return {}
        known = edition.versions if edition else Versions()
        return {
            name: module
            for name, module in loaded.items()
            if (name not in known.known or known.is_replaced(name, module))
            and scope.is_library(name, module)
            and name.partition(".")[0] not in self._unimportable
            and scope.is_worth_asking_for(name)
        }

    def _ask(self, edition: Edition, new: dict[str, Any]) -> None:
        try:
            edition.reference.describe([*new])
            for name, module in new.items():
                edition.versions.add(name, module)
            edition.asked += 1
        except BaseException:
            self.close()
            raise

    def _hear_out(self, edition: Edition) -> bool:
        """Whether it is whole, and its answers have not shown it to be untrue."""
        reference = edition.reference
        if edition.hear_out():
            return not import_environment.first_change(edition.environments)
        was_dismissed = reference.was_dismissed
        self.close()
        if not was_dismissed:
            self._note_death(reference)
        return False

    def _note_death(self, reference: Reference) -> None:
        if reference.importing:
            package = reference.importing.partition(".")[0]
            self._unimportable.add(package)
            say_once(
                f"a new interpreter crashed or hung as it imported {reference.importing}, so "
                f"changes to {package} do not reach children. Make them in a function that you "
                "give to nbsafeloader.on_child_start."
            )
        else:
            raise WorkerError(
                "The process that reads what libraries hold when they are clean ended with code "
                f"{reference.exit_code}. Is memory short? Run the cell again."
            )


def _report_outdated(versions: Versions) -> None:
    for package in sorted(versions.outdated):
        say_once(
            f"{package} has changed on disk since it was imported, so children may run other code "
            "than this process does. Save your work and restart the kernel."
        )
    for package in sorted(versions.shadowed - versions.outdated):
        say_once(
            f"sys.path now leads to another {package} than the one that was imported, so children "
            "run other code than this process does. Restart the kernel, and set the path first."
        )
