"""The reference's notes on what its imports depended on, which go to disk with its answers."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafeloader.base.import_hooks import when_imported
from nbsafeloader.base.patches import Patches
from nbsafeloader.objects import origins
from nbsafeloader.processes import baseline_cache
from nbsafeloader.processes.baseline_cache import Question, Record
from nbsafeloader.processes.child import import_reads
from nbsafeloader.processes.import_environment import ImportEnvironment, Reads
from nbsafeloader.shipping.state import scope

# A library may hold what it read, and a baseline holds that library's text.
_CREDENTIAL = re.compile(
    r"(?is)(\w*_)?(\w*(token|key|secret|password|passwd)|pass|auth|credentials?)(_\w*)?=.{6}"
    r"|.*://[^/]*@"
)
# What a program, a server or a database would answer next time cannot be checked.
_ASKING_OUTSIDE = (
    "subprocess:Popen.__init__",
    "os:system",
    "socket:socket.connect",
    "sqlite3:connect",
    "sqlite3.dbapi2:connect",
)
_ASKING_ABOUT_THE_MACHINE = ("platform", "ctypes.util", "uuid")


class Recorder:
    """Make it before the imports. It is a finder on `sys.meta_path` that only takes notes."""

    def __init__(self) -> None:
        self._records: list[Record] | None = []  # None once an answer cannot be kept
        self._looked_for = {name.partition(".")[0] for name in sys.modules}
        self._known: set[str] = set()  # the paths in any record
        self._fingerprints: dict[str, object] = {}  # these two are for the next one
        self._locations: dict[str, str | None] = {}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self._looked_for.add(name.partition(".")[0])

    @contextlib.contextmanager
    def importing(self) -> Iterator[Reads]:
        """Files are looked at as it ends, since a library may be upgraded before the question."""
        with import_reads.noted() as reads, Patches() as patches:
            for target in _ASKING_OUTSIDE:
                self._refuse_after(target, patches)
            patches.wrap("os:open", functools.partial(_open_descriptor, reads.paths))
            yield reads
        files = origins.files_of(list(sys.modules)).values()
        folders = {os.path.join(os.path.dirname(f), "") for f in files if os.path.isabs(f)}
        paths = {*files, *folders, *baseline_cache.library_folders(), *reads.paths}
        new, self._known = paths - self._known, paths | self._known
        self._fingerprints.update((path, baseline_cache.fingerprint(path)) for path in new)
        looked_for, self._looked_for = self._looked_for, set()
        self._locations = baseline_cache.locate(looked_for) | self._locations

    def add(
        self,
        question: Question,
        answer: list[bytes],
        environments: list[ImportEnvironment],
        failures: Iterable[str],
    ) -> None:
        records, self._records = self._records, None
        if records is None or not _may_be_kept(environments, failures):
            return
        compressed = [zlib.compress(part, 1) for part in answer]
        records.append(
            Record(question, compressed, environments, self._fingerprints, self._locations)
        )
        with contextlib.suppress(OSError):  # the cache only saves time
            baseline_cache.write(records)
            self._records, self._fingerprints, self._locations = records, {}, {}

    def _refuse_after(self, target: str, patches: Patches) -> None:
        def ask(original: Any, *args: Any, **kwargs: Any) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            if not any(f.f_globals.get("__name__") in _ASKING_ABOUT_THE_MACHINE for f in frames):
                self._records = None
            return original(*args, **kwargs)

        when_imported(target.partition(":")[0], lambda: patches.wrap(target, ask), patches)


def _open_descriptor(
    paths: set[str], original: Any, path: Any, flags: int, *args: Any, **kwargs: Any
) -> Any:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        paths.add(os.fsdecode(path))
    return original(path, flags, *args, **kwargs)


def _may_be_kept(environments: list[ImportEnvironment], failures: Iterable[str]) -> bool:
    """Not a failed import, which may succeed next time, and nothing that may hold a secret."""
    variables = (pair for each in environments for pair in each.variables.items())
    has_a_secret = any(value and _CREDENTIAL.match(f"{name}={value}") for name, value in variables)
    has_every_variable = any("" in each.prefixes for each in environments)
    has_failed = any(map(scope.is_compared, {*failures} - sys.modules.keys()))
    return not (has_a_secret or has_every_variable or has_failed)
