"""Keep a baseline of every library that this process has imported, from a clean interpreter."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import concurrency, gc_control
from nbsafeloader.base.errors import (
    LIBRARY_CHANGE_FIX,
    WorkerError,
    print_new_items,
    print_notice_once,
)
from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import library_modules
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.library_modules import ModuleVersions
from nbsafeloader.libraries.process_state import ProcessState
from nbsafeloader.memory import allocation
from nbsafeloader.pickling import job_state
from nbsafeloader.processes import import_environment, protocol
from nbsafeloader.processes.baseline_state import BaselineState, CachedAnswers
from nbsafeloader.processes.parent.cell_output import CellOutput
from nbsafeloader.processes.parent.follower import Follower
from nbsafeloader.processes.parent.idling import close_when_unused
from nbsafeloader.processes.parent.interpreter import KILLED
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.parent.reference_interpreter import ReferenceInterpreter


class BaselineManager:
    """How this process's libraries differ from clean ones. Callers hold `Supervisor.starting`."""

    def __init__(self, listener: Listener, output: CellOutput, starting: threading.RLock) -> None:
        self.generation = 0  # rises when what a warm interpreter has imported is no longer true
        self.why_anew = ""
        self.clean_bytes = 0  # what an interpreter takes with all of these libraries
        self._listener, self._output, self._starting = listener, output, starting
        self._edition: BaselineState | None = None
        self._follower: Follower | None = None
        self._unimportable: set[str] = set()
        self._has_compared = False

    @property
    def lacks_baseline(self) -> bool:
        return self._edition is None

    @property
    def needs_all_room(self) -> bool:
        """Whether a reference is at work, and other interpreters had better wait for its end."""
        edition = self._edition
        is_awaited = not edition or (
            edition.heard < edition.asked and isinstance(edition.reference, ReferenceInterpreter)
        )
        return is_awaited and not allocation.has_room_for_our_imports()

    def follow(self) -> None:
        """Give the reference a head start, until a baseline is needed."""
        if not self._edition:
            with concurrency.defer_interrupts():
                self._follower = Follower(self._new_reference, self._listener, self._starting)

    def why_untrue_of(self, state: ProcessState) -> str | None:
        """Why the baseline does not describe libraries that were imported under `state`."""
        known = self._edition.environments if self._edition else []
        return import_environment.first_change(known, state)

    def describe_in_background(self) -> None:
        """Have all that is imported here described, in the background."""
        self._prepare()

    def compare_in_background(self) -> None:
        """The same, and compared too. Until that ends, each system call here waits for the GIL."""
        self._prepare().work_ahead()

    @contextlib.contextmanager
    def survey(self, is_warm_start: bool) -> Iterator[LibraryDiff]:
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
        if this_process.send_to_parent and not self._has_compared:
            this_process.send_to_parent(protocol.BaselineUsed(edition.questions))
        self.clean_bytes, self._has_compared = edition.clean_bytes, True
        with edition.surveyor.diff(left_out=edition.versions.not_comparable) as found:
            yield found

    def close(self) -> None:
        edition, self._edition = self._edition, None
        if edition:
            edition.reference.dismiss()
        if self._follower:
            self._follower.close()

    def _whole_edition(self) -> BaselineState:
        with gc_control.paused():  # which a comparison ahead could not do to the user's code
            edition = self._prepare()
            while not self._hear_out(edition):
                edition = self._prepare()
        return edition

    def _renew(self, why: str) -> None:
        self.generation, self.why_anew = self.generation + 1, why

    def _prepare(self) -> BaselineState:
        if inherited := job_state.current().pending_patches:
            inherited.complete()
        origins.refresh()
        ahead, this_process.prepared_baseline = this_process.prepared_baseline, None
        if ahead and ahead.still_fits():
            self._edition = ahead
        loaded = sys.modules.copy()
        edition, new = self._edition, self._new_among(loaded)
        if edition and (why := edition.why_untrue(new)):
            self._renew(why)
            edition = None
        try:
            if not (edition and edition.ask(new)):
                edition = self._begin_edition(loaded)
        except BaseException:
            self.close()
            raise
        edition.module_ids = [*map(id, loaded.values())]
        return edition

    def _begin_edition(self, loaded: dict[str, Any]) -> BaselineState:
        if self._edition:
            self.close()
        edition = BaselineState(CachedAnswers())
        is_on_disk = edition.ask(everything := self._new_among(loaded))
        with concurrency.defer_interrupts():
            if not is_on_disk:
                followed = self._follower and self._follower.hand_over()
                edition = BaselineState(followed or self._new_reference())
            self.close()
            self._edition = edition
        if not is_on_disk:
            edition.ask(everything)
        return edition

    def _new_reference(self) -> ReferenceInterpreter:
        reference = ReferenceInterpreter(self._listener, self._output)
        close_when_unused(reference, self._listener, self._starting)
        return reference

    def _new_among(self, loaded: dict[str, Any]) -> dict[str, Any]:
        edition = self._edition
        if edition and edition.module_ids == [*map(id, loaded.values())]:
            return {}
        known = edition.versions if edition else ModuleVersions()
        return {
            name: module
            for name, module in loaded.items()
            if (name not in known.known or known.is_replaced(name, module))
            and library_modules.is_library(name, module)
            and name.partition(".")[0] not in self._unimportable
            and library_modules.affects_baseline(name)
        }

    def _hear_out(self, edition: BaselineState) -> bool:
        """Whether it is whole, and its answers have not shown it to be untrue."""
        if not edition.is_of_other_imports and edition.hear_out():
            return not import_environment.first_change(edition.environments)
        if (
            isinstance(edition.reference, ReferenceInterpreter)
            and not edition.reference.was_dismissed
        ):
            self.close()
            self._note_death(edition.reference)
        self.close()
        return False

    def _note_death(self, reference: ReferenceInterpreter) -> None:
        # The system kills it first when memory runs out, which is no library's fault.
        if reference.importing and (reference.has_hung or reference.exit_code != KILLED):
            package = reference.importing.partition(".")[0]
            self._unimportable.add(package)
            print_notice_once(
                f"importing {reference.importing} in a new Python process crashed or hung, so "
                f"child processes will not get any change made to {package}'s "
                f"settings.\n{LIBRARY_CHANGE_FIX}"
            )
        else:
            raise WorkerError(
                "The helper process that finds your changes to libraries ended early, with exit "
                f"code {reference.exit_code}. That usually means that memory ran out: free some, "
                "and run the cell again."
            )


def _report_outdated(versions: ModuleVersions) -> None:
    print_new_items(
        "these libraries have changed on disk since they were imported, so child processes may "
        "run other code than this one",
        sorted(versions.outdated),
        "Save your work and restart the kernel.",
    )
    print_new_items(
        "sys.path now leads to other copies of these libraries than were imported, so child "
        "processes run other code than this one",
        sorted(versions.shadowed - versions.outdated),
        "Restart the kernel, and change sys.path before you import them.",
    )
