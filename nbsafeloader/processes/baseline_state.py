"""The data of one baseline: what a clean import leaves in each library that a process has imported.

This module starts no process and no thread. `parent.baseline_manager` fetches the data, and decides
how long it lives. An interpreter that waits for a rank's job builds one from the disk cache.
"""

from __future__ import annotations

import collections
import pickle
import sys
import zlib
from typing import Any

from nbsafeloader.base import concurrency
from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries.differ import LibraryDiffer
from nbsafeloader.libraries.library_modules import ModuleVersions
from nbsafeloader.processes import baseline_cache, import_environment
from nbsafeloader.processes.baseline_cache import BaselineQuery, CachedAnswer
from nbsafeloader.processes.import_environment import ImportEnvironment
from nbsafeloader.processes.protocol import BaselinePart, LastBaselinePart


class BaselineState:
    """A baseline, the differ that compares with it, and the facts that say whether it still holds.

    The baseline grows by one query for each batch of new imports. Each answer builds on the earlier
    ones, so all must come from the same reference interpreter, or from its cache file.

    The listener thread may append to `inbox`. Only one thread at a time may merge parts or use
    `differ`.
    """

    def __init__(self) -> None:
        self.differ = LibraryDiffer()
        self.versions = ModuleVersions()  # of the modules that the baseline covers
        self.queries: list[BaselineQuery] = []
        self.answer_count = 0  # how many queries have had their whole answer merged
        self.inbox: collections.deque[BaselinePart] = collections.deque()  # not merged yet
        self.environments: list[ImportEnvironment] = []  # what the clean imports read
        self.clean_bytes = 0  # the memory of an interpreter that has imported these libraries
        self.module_ids: list[int] = []  # of `sys.modules`, when it was last found to be covered
        self.cell_checked = this_process.cell_number  # when the modules' files were last checked
        self._rules = origins.classification_rules()
        self._cached: list[CachedAnswer] | None = None  # the rest of the cache file, once read

    @classmethod
    def compared_from_cache(cls, queries: list[BaselineQuery]) -> BaselineState | None:
        """Build a baseline from the disk cache, and run the slow first comparison with it.

        Returns None unless the cache answers every query.
        """
        state = cls()
        if not all(map(state.load_cached_answer, queries)):
            return None
        state.queries += queries
        for name, module in sys.modules.copy().items():
            if name in queries[-1].modules:
                state.versions.add(name, module)
        while state.inbox:
            state.merge_next_part()
        state.differ.compare_ahead(lambda: True)
        return state

    @property
    def unanswered_count(self) -> int:
        return len(self.queries) - self.answer_count

    @property
    def has_extra_modules(self) -> bool:
        """Whether it was prepared for modules that this process has not all imported since."""
        return bool(self.queries) and len(self.versions.known) < len(self.queries[-1].modules)

    def query_for(self, modules: dict[str, Any]) -> BaselineQuery | None:
        """Return the query that adds these modules, or None if earlier queries include them."""
        earlier = self.queries[-1].modules if self.queries else frozenset()
        return None if earlier.issuperset(modules) else BaselineQuery.about(earlier.union(modules))

    def load_cached_answer(self, query: BaselineQuery) -> bool:
        """Put the cache's answer to `query` in the inbox. Returns False if it has no valid one."""
        cached = baseline_cache.read(query) if self._cached is None else self._cached
        if not (cached and cached[0].is_valid_for(query)):
            return False
        self.inbox += (pickle.loads(zlib.decompress(part)) for part in cached[0].parts)
        self._cached = cached[1:]
        return True

    def merge_next_part(self) -> None:
        with concurrency.defer_interrupts():
            part = self.inbox.popleft()
            self.differ.extend_baseline(part.baseline)
            if isinstance(part, LastBaselinePart):
                self.answer_count += 1
                self.environments = [*self.environments, *part.environments]
                self.clean_bytes = part.memory
                self.versions.check_sources(part.files)

    def why_outdated(self, new_modules: dict[str, Any]) -> str | None:
        """Say why a clean import would now give another baseline, or return None.

        `new_modules` are the imported modules that `versions` lacks, or has another object for.
        """
        if why := import_environment.first_change(self.environments):
            return why
        if self._rules != origins.classification_rules():
            return (
                "NBSafeLoader.exclude has changed, or cloudpickle.register_pickle_by_value was "
                "called"
            )
        for name, module in new_modules.items():
            if self.versions.is_replaced(name, module):
                return f"{name} has been imported again"
        return "a library was reloaded" if self.versions.any_was_reloaded() else None

    def fits_this_job(self) -> bool:
        """Whether a baseline prepared before this job holds under its variables and settings."""
        last = self.queries[-1]
        return BaselineQuery.about(last.modules) == last and not self.why_outdated({})
