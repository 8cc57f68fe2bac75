"""What one reference interpreter has said, and whether that still holds."""

from __future__ import annotations

import collections
import contextlib
import pickle
import sys
import time
import zlib
from typing import Any, Protocol

from nbsafeloader.base import concurrency
from nbsafeloader.base.concurrency import HiddenThread
from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import library_modules
from nbsafeloader.libraries.differ import LibraryDiffer
from nbsafeloader.libraries.library_modules import ModuleVersions
from nbsafeloader.processes import baseline_cache, import_environment, protocol
from nbsafeloader.processes.baseline_cache import BaselineQuery, CachedAnswer


class Answering(Protocol):
    """The reference, or what an earlier one left on disk."""

    answers: collections.deque[protocol.BaselinePart]
    last_used: float

    def describe(self, modules: list[str], question: BaselineQuery) -> bool:
        """Whether it takes the question."""

    def next_answer(self) -> protocol.BaselinePart | None:
        """The first of `answers`, once there is one. None if it has died, or hangs in an import."""

    def dismiss(self) -> None: ...


class CachedAnswers:
    """An earlier reference's answers, for as long as the questions are the same."""

    def __init__(self) -> None:
        self.answers: collections.deque[protocol.BaselinePart] = collections.deque()
        self.last_used = time.monotonic()
        self._records: list[CachedAnswer] | None = None  # until the first question

    def describe(self, modules: list[str], question: BaselineQuery) -> bool:
        records = baseline_cache.read(question) if self._records is None else self._records
        if not (records and records[0].answers(question)):
            return False
        self.answers += (pickle.loads(zlib.decompress(part)) for part in records[0].answer)
        self._records = records[1:]
        return True

    def next_answer(self) -> protocol.BaselinePart | None:
        return self.answers[0]

    def dismiss(self) -> None:
        """It has no process."""


class BaselineState:
    """One reference interpreter's account. It outlasts that process, until more is imported.

    While the thread of `work_ahead` lives, it alone hears answers and calls the surveyor.
    """

    def __init__(self, reference: Answering) -> None:
        self.reference, self.surveyor, self.versions = reference, LibraryDiffer(), ModuleVersions()
        self.rules = origins.classification_rules()
        self.environments: list[import_environment.ImportEnvironment] = []
        self.clean_bytes = 0  # what an interpreter takes with all of these libraries
        self.module_ids: list[int] = []
        self.questions: list[BaselineQuery] = []
        self.heard = 0  # of their answers
        self.cell_checked = this_process.cell_number
        self._ahead: HiddenThread | None = None
        self._imported: set[str] = set()
        self._is_awaited = False

    @classmethod
    def paired_ahead(cls, questions: list[BaselineQuery]) -> BaselineState | None:
        """In an interpreter that waits for a rank's job, if the disk has the answers."""
        edition = cls(CachedAnswers())
        if not all(edition.reference.describe([], each) for each in questions):
            return None
        edition.questions += questions
        edition.ask({n: m for n, m in sys.modules.copy().items() if n in questions[-1].modules})
        edition.hear_out()
        edition.surveyor.compare_ahead(lambda: True)
        return edition

    def still_fits(self) -> bool:
        """For one that was made ahead, under another job's variables and settings."""
        last = self.questions[-1]
        return BaselineQuery.about(last.modules) == last and not self.why_untrue({})

    @property
    def asked(self) -> int:
        return len(self.questions)

    @property
    def is_of_other_imports(self) -> bool:
        """Whether it was made ahead, for modules that have not all been imported since."""
        return self.asked > 0 and len(self.versions.known) < len(self.questions[-1].modules)

    def ask(self, new: dict[str, Any]) -> bool:
        """Whether it will cover these modules too."""
        earlier = self.questions[-1].modules if self.questions else frozenset()
        if not earlier.issuperset(new):
            if not self.reference.describe(
                [*new], question := BaselineQuery.about(earlier.union(new))
            ):
                return False
            self.questions.append(question)
        for name, module in new.items():
            self.versions.add(name, module)
        self.reference.last_used = time.monotonic()
        return True

    def why_untrue(self, new: dict[str, Any]) -> str | None:
        """`new` are the modules that it has yet to be told of."""
        if why := import_environment.first_change(self.environments):
            return why
        if self.rules != origins.classification_rules():
            return (
                "NBSafeLoader.exclude has changed, or cloudpickle.register_pickle_by_value was "
                "called"
            )
        if name := next((n for n, m in new.items() if self.versions.is_replaced(n, m)), None):
            return f"{name} has been imported again"
        return "a library was reloaded" if self.versions.any_was_reloaded() else None

    def work_ahead(self) -> None:
        """Compare as soon as the answers come, so that the first start need not."""
        self._imported = set(sys.modules)
        if self.heard < self.asked and not (self._ahead and self._ahead.is_alive()):
            self._is_awaited = False
            with (
                concurrency.defer_interrupts(),
                contextlib.suppress(RuntimeError),
            ):  # no room for a thread
                self._ahead = HiddenThread(self._compare)

    def hear_out(self) -> bool:
        """Whether every question was answered. The caller then has the surveyor to itself."""
        self._is_awaited = True
        if ahead := self._ahead:
            concurrency.wait_interruptibly(lambda seconds: _has_ended(ahead, seconds), None)
        while self.heard < self.asked:
            is_last_answer = self.heard + 1 == self.asked  # an earlier one lacks some imports
            if not self._take_part():
                return False
            if is_last_answer and self.heard < self.asked and not self.reference.answers:
                with self.surveyor.diff(()):  # of the parts so far, while it describes the next
                    pass
        return True

    def _take_part(self) -> bool:
        if (part := self.reference.next_answer()) is None:
            return False
        with concurrency.defer_interrupts():
            self.surveyor.extend_baseline(self.reference.answers.popleft().baseline)
            if isinstance(part, protocol.LastBaselinePart):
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
                self.surveyor.compare_ahead(self._is_complete)

    def _is_complete(self) -> bool:
        """An import that the baseline lacks would pair objects with the wrong counterparts."""
        new = sys.modules.copy().keys() - self._imported
        return not any(map(library_modules.is_compared, new)) and self.heard == self.asked


def _has_ended(thread: HiddenThread, seconds: float) -> bool:
    thread.join(seconds)
    return not thread.is_alive()
