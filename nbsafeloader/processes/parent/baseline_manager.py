"""The owner of a parent's baseline, against which the user's changes to libraries are found.

    BaselineManager
      ├─ BaselineState           the baseline's data, and the differ
      ├─ ReferenceInterpreter    the clean process that supplies the data, unless the cache does
      ├─ ImportTracker           before any baseline: what the reference can import already
      └─ _BackgroundComparison   a thread that runs the slow first comparison before a start

Only the manager makes, holds and drops these four.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import concurrency, gc_control
from nbsafeloader.base.concurrency import HiddenThread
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
from nbsafeloader.processes.baseline_state import BaselineState
from nbsafeloader.processes.parent.interpreter import KILLED
from nbsafeloader.processes.parent.listener import Listener, close_when_unused
from nbsafeloader.processes.parent.reference_interpreter import (
    ImportTracker,
    ReferenceInterpreter,
    should_follow,
)

_POLL_SECONDS = 0.1


class BaselineManager:
    """Keeps a baseline that covers every library which this process has imported.

    A baseline is made on first need, and extended after new imports. It is replaced when it is
    outdated, or when its source can answer no more: the reference interpreter exits when it is idle
    or memory is short, and a cache file holds only so many answers.

    The Supervisor has one manager for each Listener. Every caller holds `Supervisor.start_lock`,
    which the listener thread takes only if it is free.
    """

    def __init__(self, listener: Listener, start_lock: threading.RLock) -> None:
        self.generation = 0  # rises when the imports of warm interpreters have become outdated
        self.why_outdated = ""  # why it last rose
        self.clean_bytes = 0  # the memory of an interpreter that has imported these libraries
        self._listener, self._start_lock = listener, start_lock
        self._state: BaselineState | None = None
        self._reference: ReferenceInterpreter | None = None  # None while the cache has the answers
        self._tracker: ImportTracker | None = None  # only while there is no `_state`
        self._comparison: _BackgroundComparison | None = None  # always of `_state`
        self._unimportable: set[str] = set()  # packages that crashed or hung a reference
        self._has_diffed = False

    @property
    def lacks_baseline(self) -> bool:
        return self._state is None

    @property
    def needs_free_memory(self) -> bool:
        """Whether other interpreters should wait, as a reference has work and memory is short."""
        has_work = not self._state or bool(self._reference and self._state.unanswered_count)
        return has_work and not allocation.has_room_for_our_imports()

    @contextlib.contextmanager
    def diff(self, is_warm_start: bool) -> Iterator[LibraryDiff]:
        """Wait for a complete baseline, and yield how this process's libraries differ from it."""
        state = self._wait_for_baseline()
        # A warm interpreter has read the files already, and checking thousands takes a while.
        if not is_warm_start or state.cell_checked != this_process.cell_number:
            state.versions.check_files()
            state.cell_checked = this_process.cell_number
        # Only once for each start, since a file may never stop changing.
        stamps = (each.files for each in state.environments)
        if file := next(filter(None, map(library_modules.first_stale_file, stamps)), None):
            self._drop_outdated(f"{file} has changed, and a library reads it as it is imported")
            state = self._wait_for_baseline()
        _report_outdated(state.versions)
        if this_process.send_to_parent and not self._has_diffed:
            this_process.send_to_parent(protocol.BaselineUsed(state.queries))
        self.clean_bytes, self._has_diffed = state.clean_bytes, True
        with state.differ.diff(left_out=state.versions.not_comparable) as diff:
            yield diff

    def describe_in_background(self) -> None:
        """Ask for the baseline of all that is imported by now, and do not wait for it."""
        self._request_baseline()

    def compare_in_background(self) -> None:
        """Ask for the baseline, and compare with it on a thread, so that the first start need not.

        Until that thread ends, each system call in this process has to wait for the GIL.
        """
        state = self._request_baseline()
        if self._comparison and self._comparison.thread.is_alive():
            self._comparison.covered_modules = set(sys.modules)
        elif state.unanswered_count:
            # A RuntimeError means that there is no room for a thread.
            with concurrency.defer_interrupts(), contextlib.suppress(RuntimeError):
                self._comparison = _BackgroundComparison(state, self._reference)

    def follow_imports(self) -> None:
        """Have a reference import each library just after the notebook, until a baseline is needed.

        That gives the reference a head start, on another core. None is launched for as long as a
        cache file has every library so far.
        """
        if self._state:
            return
        with concurrency.defer_interrupts():
            tracker = ImportTracker()
            if not tracker.is_cached:
                self._ensure_reference()
            self._tracker = tracker
            self._listener.call_soon(lambda: self._keep_following(tracker))

    def why_outdated_under(self, process_state: ProcessState) -> str | None:
        """Say why the baseline does not describe libraries imported under `process_state`."""
        environments = self._state.environments if self._state else []
        return import_environment.first_change(environments, process_state)

    def close(self) -> None:
        """Drop the baseline, and dismiss the reference. The manager can be used again."""
        reference = self._reference
        self._state = self._reference = self._tracker = self._comparison = None
        if reference:
            reference.dismiss()

    def _drop_outdated(self, why: str) -> None:
        self.generation, self.why_outdated = self.generation + 1, why
        self.close()

    def _ensure_reference(self) -> ReferenceInterpreter:
        if not self._reference:
            self._reference = ReferenceInterpreter(self._listener)
            close_when_unused(self._reference, self._listener, self._start_lock)
        return self._reference

    # Asking for the baseline

    def _request_baseline(self) -> BaselineState:
        """Return a baseline whose queries cover every imported library. Answers may be pending."""
        if pending := job_state.current().pending_patches:
            pending.import_postponed()
        origins.refresh()
        prepared, this_process.prepared_baseline = this_process.prepared_baseline, None
        if prepared and prepared.fits_this_job():
            self.close()
            self._state = prepared
        loaded = sys.modules.copy()
        new_modules = self._uncovered_among(loaded)
        if self._state and (why := self._state.why_outdated(new_modules)):
            self._drop_outdated(why)
        try:
            state = self._state
            if not (state and _extend(state, self._reference, new_modules)):
                state = self._begin_baseline(loaded)
        except BaseException:
            self.close()
            raise
        state.module_ids = [*map(id, loaded.values())]
        return state

    def _begin_baseline(self, loaded: dict[str, Any]) -> BaselineState:
        """Begin a new baseline: from the cache, the reference that has followed, or a new one."""
        if self._state:
            self.close()
        state, modules = BaselineState(), self._uncovered_among(loaded)
        is_cached = _extend(state, None, modules)
        with concurrency.defer_interrupts():
            if is_cached or not self._has_a_head_start():
                self.close()
            reference = None if is_cached else self._ensure_reference()
            self._state, self._tracker = state, None
        if reference:
            _extend(state, reference, modules)
        return state

    def _uncovered_among(self, loaded: dict[str, Any]) -> dict[str, Any]:
        """Return the library modules that the baseline has yet to be asked about."""
        state = self._state
        if state and state.module_ids == [*map(id, loaded.values())]:
            return {}
        versions = state.versions if state else ModuleVersions()
        return {
            name: module
            for name, module in loaded.items()
            if (name not in versions.known or versions.is_replaced(name, module))
            and library_modules.is_library(name, module)
            and name.partition(".")[0] not in self._unimportable
            and library_modules.affects_baseline(name)
        }

    # Waiting for the answers

    def _wait_for_baseline(self) -> BaselineState:
        """Return a complete and valid baseline, beginning again as often as that takes."""
        # A background comparison cannot pause the collector, since the user's code would notice.
        with gc_control.paused():
            while True:
                state, reference = self._request_baseline(), self._reference
                if state.has_extra_modules or not self._merge_answers(state):
                    dead = reference if reference and not reference.was_dismissed else None
                    self.close()
                    if dead:
                        self._report_death(dead)
                # Only the answers tell which variables the imports read. If one has changed, the
                # next request finds the baseline outdated.
                elif not import_environment.first_change(state.environments):
                    return state

    def _merge_answers(self, state: BaselineState) -> bool:
        """Merge all pending answers on this thread. Returns False if the reference ends first."""
        if self._comparison:
            self._comparison.stop()
        while state.unanswered_count:
            is_last_answer = state.unanswered_count == 1  # an earlier one lacks some imports
            if not _wait_and_merge_part(state, self._reference):
                return False
            if is_last_answer and state.unanswered_count and not state.inbox:
                with state.differ.diff(()):  # compare the parts so far, while the next is described
                    pass
        return True

    def _report_death(self, reference: ReferenceInterpreter) -> None:
        """Leave out the package whose import ended the reference, or raise if none did."""
        # The system kills the reference first when memory runs out, which is no library's fault.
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

    # Following the notebook's imports

    def _keep_following(self, tracker: ImportTracker) -> None:
        """Run on the listener, again and again until `tracker` is dropped."""
        # A start will report what is wrong, and another thread may be setting a variable.
        with contextlib.suppress(OSError, ValueError, KeyError):
            concurrency.run_if_unlocked(self._start_lock, self._forward_imports)
        if self._tracker is tracker:
            self._listener.call_soon(lambda: self._keep_following(tracker), _POLL_SECONDS)

    def _forward_imports(self) -> None:
        """Send the reference the notebook's new libraries, or stop if following no longer pays."""
        if not (tracker := self._tracker):
            return
        reference = self._reference
        is_busy = reference and reference.is_busy  # one request at a time, so sending never blocks
        if (reference and reference.is_closed) or not should_follow() or tracker.is_outdated():
            self.close()
        elif not is_busy and tracker.find_new_imports():
            if not tracker.is_cached:
                self._ensure_reference().import_modules(tracker.take_unsent())
        elif time.monotonic() - tracker.last_import >= this_process.settings.read("idle_seconds"):
            self.close()

    def _has_a_head_start(self) -> bool:
        """Whether a reference has followed the notebook's imports, and is as good as a new one."""
        reference, tracker = self._reference, self._tracker
        if not (reference and tracker) or reference.is_closed:
            return False
        return not (tracker.any_was_reloaded() or tracker.is_outdated())


class _BackgroundComparison:
    """A thread that merges the answers as they come, and then runs the first comparison.

    While the thread lives, it alone merges parts into the state and uses its differ.
    """

    def __init__(self, state: BaselineState, reference: ReferenceInterpreter | None) -> None:
        self.covered_modules = set(sys.modules)  # as of the last request for the baseline
        self._state, self._reference, self._should_stop = state, reference, False
        self.thread = HiddenThread(self._run)

    def stop(self) -> None:
        self._should_stop = True
        concurrency.wait_interruptibly(self._join, None)

    def _join(self, seconds: float) -> bool:
        self.thread.join(seconds)
        return not self.thread.is_alive()

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # the start will meet the same error, and report it
            while self._state.unanswered_count:
                if self._should_stop or not _wait_and_merge_part(self._state, self._reference):
                    return
            if self._covers_all_imports() and not self._should_stop:
                self._state.differ.compare_ahead(self._covers_all_imports)

    def _covers_all_imports(self) -> bool:
        """An import that the baseline lacks would pair objects with the wrong counterparts."""
        new = sys.modules.copy().keys() - self.covered_modules
        return not (any(map(library_modules.is_compared, new)) or self._state.unanswered_count)


def _extend(
    state: BaselineState, reference: ReferenceInterpreter | None, modules: dict[str, Any]
) -> bool:
    """Ask `reference`, or else the cache, to cover `modules` too. Returns False if it cannot."""
    if query := state.query_for(modules):
        if reference:
            is_accepted = reference.describe([*modules], query, state.inbox)
        else:
            is_accepted = state.load_cached_answer(query)
        if not is_accepted:
            return False
        state.queries.append(query)
    for name, module in modules.items():
        state.versions.add(name, module)
    if reference:
        reference.last_used = time.monotonic()
    return True


def _wait_and_merge_part(state: BaselineState, reference: ReferenceInterpreter | None) -> bool:
    """Merge the next part of an answer. Returns False if the reference has ended without it."""
    if reference and not reference.wait_for_part():
        return False
    state.merge_next_part()
    return True


def _report_outdated(versions: ModuleVersions) -> None:
    """Tell the user of libraries whose files a child would not import as this process did."""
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
