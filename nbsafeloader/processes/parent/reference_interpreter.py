"""The parent's handle on the reference interpreter, and the list of what that may import early.

The reference is a clean process that imports the parent's libraries and describes them. Its own
side is `child.reference`. `BaselineManager` is the only user of both classes here.
"""

from __future__ import annotations

import collections
import os
import sys
import threading
import time
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import default_start_method, this_process
from nbsafeloader.libraries import library_modules
from nbsafeloader.libraries.process_state import ProcessState
from nbsafeloader.memory import allocation
from nbsafeloader.processes import baseline_cache, import_environment, protocol
from nbsafeloader.processes.baseline_cache import BaselineQuery
from nbsafeloader.processes.parent.child_handle import send_signal
from nbsafeloader.processes.parent.interpreter import Interpreter, launch_interpreter, search_path
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.protocol import BaselinePart

_LONGEST_IMPORT_SECONDS = 180


class ReferenceInterpreter(Interpreter):
    """Launches a reference, sends it requests, and passes its answers on. It keeps no baseline.

    The listener thread appends answers to the inbox, and one thread at a time waits for them.
    """

    def __init__(self, listener: Listener) -> None:
        options = protocol.ChildOptions(interactive=False, exits_with_parent=True)
        launched = launch_interpreter(
            "multiprocessing", "spawn", "nbsafeloader-reference", options, "reference"
        )
        super().__init__(listener, *launched)
        self.importing: str | None = None  # the module to blame if the process dies now
        self.last_used = time.monotonic()
        self.is_closed = False  # it takes no more requests
        self.was_dismissed = self.has_hung = False
        self.is_busy = False  # importing
        self._inbox: collections.deque[BaselinePart] = collections.deque()
        self._was_asked = False
        self._unanswered: collections.deque[BaselineQuery] = collections.deque()
        self._memory_bytes = 0
        self._has_news = threading.Event()
        self.listen()

    def import_modules(self, modules: list[str]) -> None:
        self.is_busy, self.last_used = True, time.monotonic()
        self._request(protocol.ImportModules, modules)

    def describe(
        self, modules: list[str], query: BaselineQuery, inbox: collections.deque[BaselinePart]
    ) -> bool:
        """Ask for the baseline of `modules`, whose parts will be appended to `inbox`.

        Returns False if the reference has closed since an earlier query. One that dies before its
        first query is found dead by `wait_for_part`.
        """
        if self._was_asked and self.is_closed:
            return False
        self._was_asked, self._inbox = True, inbox
        self._unanswered.append(query)
        self._request(protocol.DescribeModules, modules, query)
        return True

    def wait_for_part(self) -> bool:
        """Wait until the inbox has a part. Returns False if the process dies or hangs instead."""
        while not self._inbox and not self.has_exited:
            if not self._listener.wait(self._has_news, _LONGEST_IMPORT_SECONDS) and self.importing:
                self.has_hung = True
                send_signal(self.pid, self._popen, "kill")
            self._has_news.clear()
        return bool(self._inbox)

    def on_message(self, message: protocol.Message) -> None:
        if isinstance(message, protocol.Importing):
            self.importing, self.is_busy = message.module, message.module is not None
        elif isinstance(message, BaselinePart):
            self._inbox.append(message)
            if isinstance(message, protocol.LastBaselinePart):
                self._memory_bytes = message.memory
                self._unanswered.popleft()
                self.make_room()
        elif isinstance(message, protocol.AnsweredOnDisk):
            self.dismiss()
        self._has_news.set()

    def dismiss(self) -> None:
        self.is_closed = self.was_dismissed = True
        super().dismiss()

    close = dismiss  # for `close_when_unused`

    def make_room(self) -> None:
        if not (self._unanswered or allocation.has_room(self._memory_bytes)):
            self.dismiss()

    def _request(self, kind: type[protocol.ImportModules], modules: list[str], *more: Any) -> None:
        state, shell = ProcessState.capture(in_background=True), import_environment.shell()
        settings = this_process.settings.overrides()
        self.send(kind(modules, state, search_path(), settings, shell, *more))

    def _end_job(self, code: int) -> None:
        self.is_closed = True
        self._has_news.set()


def should_follow() -> bool:
    """Whether a reference should follow the notebook's imports, before a baseline is needed.

    That pays if children will be spawned, and there is a core and memory to spare.
    """
    if this_process.forked or default_start_method() not in ("spawn", "forkserver"):
        return False
    has_room = allocation.has_room_for_our_imports()  # the reference grows as the notebook does
    return has_room and system.count_cores() > 1 and this_process.settings.read("warm") != "off"


class ImportTracker:
    """Lists the libraries that the notebook has finished importing, for a reference to import too.

    Callers hold `Supervisor.start_lock`.
    """

    def __init__(self) -> None:
        self.last_import = time.monotonic()
        self._cached = baseline_cache.first_modules()  # of the files with every library so far
        self._seen: set[str] = set()
        self._unsent: list[str] = []
        self._sent_specs: dict[str, Any] = {}
        self._conditions: object = None  # as they were when the first modules were sent

    @property
    def is_cached(self) -> bool:
        """Whether a cache file has every library so far, so that no reference may be needed."""
        return bool(self._cached)

    def find_new_imports(self) -> bool:
        """Add the libraries imported since the last call. Returns whether there were any."""
        loaded = sys.modules.copy()
        unseen = [name for name in loaded if name not in self._seen]
        # The reference lags, so that the notebook is first to whatever an import locks,
        # makes or sets. Whole packages wait, since any module may import the unfinished one.
        unfinished = {
            name.partition(".")[0]
            for name in unseen
            if library_modules.is_being_imported(loaded[name])
        }
        finished = [name for name in unseen if name.partition(".")[0] not in unfinished]
        self._seen = self._seen.intersection(loaded).union(finished)
        new = [name for name in finished if library_modules.is_library(name, loaded[name])]
        new = [*filter(library_modules.affects_baseline, new)]
        if "torch" in unfinished and not self._conditions and library_modules.is_compared("torch"):
            new.append("torch")  # whose import locks, makes and sets nothing of that kind
        if new:
            self.last_import = time.monotonic()
            self._unsent += new
            self._cached = [modules for modules in self._cached if modules.issuperset(new)]
        return bool(new)

    def take_unsent(self) -> list[str]:
        unsent, self._unsent = self._unsent, []
        self._conditions = self._conditions or _import_conditions()
        self._sent_specs.update((name, _spec_of(name)) for name in unsent)
        return unsent

    def is_outdated(self) -> bool:
        """Whether the reference has imported under conditions that have changed since."""
        return self._conditions not in (None, _import_conditions())

    def any_was_reloaded(self) -> bool:
        specs = self._sent_specs.items()
        return any((_spec_of(name) or spec) is not spec for name, spec in specs if spec)


def _import_conditions() -> object:
    """Return what imports depend on, although the reference cannot see them read it."""
    origins.refresh()
    folder = os.getcwd()  # any import may have opened a relative path
    return import_environment.read_at_start(os.environ), origins.classification_rules(), folder


def _spec_of(name: str) -> Any:
    return origins.namespace_of(sys.modules.get(name)).get("__spec__")
