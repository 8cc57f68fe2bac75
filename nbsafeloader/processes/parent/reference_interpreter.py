"""A parent's view of the reference: the clean interpreter that describes its libraries."""

from __future__ import annotations

import collections
import threading
import time
from typing import Any

from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries.process_state import ProcessState
from nbsafeloader.memory import allocation
from nbsafeloader.processes import import_environment, protocol
from nbsafeloader.processes.baseline_cache import BaselineQuery
from nbsafeloader.processes.parent import interpreter
from nbsafeloader.processes.parent.cell_output import CellOutput
from nbsafeloader.processes.parent.child_handle import send_signal
from nbsafeloader.processes.parent.interpreter import Interpreter
from nbsafeloader.processes.parent.listener import Listener

_LONGEST_IMPORT_SECONDS = 180


class ReferenceInterpreter(Interpreter):
    """The listener adds to `answers`, and one thread at a time takes from it."""

    def __init__(self, listener: Listener, output: CellOutput) -> None:
        terms = protocol.ChildOptions(interactive=False, tied=True)
        launched = interpreter.launch_interpreter(
            "multiprocessing", "spawn", "nbsafeloader-reference", terms, "reference"
        )
        super().__init__(listener, output, *launched)
        self.answers: collections.deque[protocol.BaselinePart] = collections.deque()
        self.importing: str | None = None
        self.last_used = time.monotonic()
        self.is_closed = False  # it takes no more questions
        self.was_dismissed = self.has_hung = False
        self.is_busy = False  # with an order to follow
        self._was_asked, self._unanswered, self._bytes = (
            False,
            collections.deque[BaselineQuery](),
            0,
        )
        self._news = threading.Event()
        self.listen()

    def follow(self, modules: list[str]) -> None:
        self.is_busy = True
        self._order(protocol.ImportModules, modules)

    def describe(self, modules: list[str], question: BaselineQuery) -> bool:
        if self._was_asked and self.is_closed:  # one that dies before that is found dead later
            return False
        self._was_asked = True
        self._unanswered.append(question)
        self._order(protocol.DescribeModules, modules, question)
        return True

    def hear(self, message: protocol.Message) -> None:
        if isinstance(message, protocol.Importing):
            self.importing, self.is_busy = message.module, message.module is not None
        elif isinstance(message, protocol.BaselinePart):
            self.answers.append(message)
            if isinstance(message, protocol.LastBaselinePart):
                self._bytes = message.memory
                self._unanswered.popleft()
                self.make_room()
        elif isinstance(message, protocol.AnsweredOnDisk):
            self.dismiss()
        self._news.set()

    def next_answer(self) -> protocol.BaselinePart | None:
        while not self.answers and not self.is_gone:
            if not self._listener.wait(self._news, _LONGEST_IMPORT_SECONDS) and self.importing:
                self.has_hung = True
                send_signal(self.pid, self._popen, "kill")
            self._news.clear()
        return self.answers[0] if self.answers else None

    def dismiss(self) -> None:
        self.is_closed = self.was_dismissed = True
        super().dismiss()

    close = dismiss

    def make_room(self) -> None:
        if not (self._unanswered or allocation.has_room(self._bytes)):
            self.dismiss()

    def _order(self, kind: type[protocol.ImportModules], modules: list[str], *more: Any) -> None:
        state, shell = ProcessState.capture(in_background=True), import_environment.shell()
        settings = this_process.settings.overrides()
        self.send(kind(modules, state, interpreter.search_path(), settings, shell, *more))

    def _end_job(self, code: int) -> None:
        self.is_closed = True
        self._news.set()
