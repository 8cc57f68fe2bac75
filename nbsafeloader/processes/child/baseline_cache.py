"""Keep a reference's answers on disk, so that a later one need import nothing.

A file holds one reference's answers in order, since each builds on those before it. An answer is
used only if nothing that its imports depended on has changed. Any doubt costs a real import.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Set
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from nbsafeloader.base.system import system
from nbsafeloader.base.temp import write_atomically
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins
from nbsafeloader.processes import import_environment
from nbsafeloader.processes.import_environment import ImportEnvironment
from nbsafeloader.shipping.state import scope
from nbsafeloader.shipping.state.versions import first_changed, stamp_of

_MOST_FILES = 20
_SUFFIX = ".baseline"
_DIGEST_CHARACTERS = 24
_LONGEST_WAIT_SECONDS = 60
# A library may hold what it read, and a baseline holds that library's text.
_CREDENTIAL = re.compile(
    r"(?is)(\w*_)?(\w*(token|key|secret|password|passwd)|pass|auth|credentials?)(_\w*)?=.{6}"
    r"|.*://[^/]*@"
)


class Question(NamedTuple):
    """All the modules that have been asked for so far."""

    modules: frozenset[str]
    digest: str  # of those, and of what no import can be seen to read

    @classmethod
    def about(cls, modules: Iterable[str], shell: object) -> Question:
        variables = sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(import_environment.READ_AT_START) and name != "PYTHONPATH"
        )
        facts = variables, shell, origins.exclusions(), sorted(modules)
        return cls(frozenset(modules), _installation() + _digest(ascii(facts).encode()))


class _Record(NamedTuple):
    question: Question
    answer: list[bytes]  # its messages, compressed
    environments: list[ImportEnvironment]
    stamps: dict[str, Any]  # of the libraries' files and folders
    locations: dict[str, str | None]  # of the top-level modules that were looked for

    def answers(self, question: Question) -> bool:
        return self.question == question and not (
            import_environment.first_change(self.environments)
            or import_environment.first_changed_file(self.environments)
            or first_changed(self.stamps)
            or self.locations != _locate(self.locations)
        )


class Replay:
    """It gives the answers of one file, in order, for as long as the questions are the same."""

    def __init__(self) -> None:
        self.has_begun = False
        self._records: list[_Record] = []

    @property
    def has_more(self) -> bool:
        return bool(self._records)

    def may_answer(self, modules: Set[str]) -> bool:
        """Whether some file begins with these, and perhaps more."""
        return any(modules <= each for each in self._beginnings)

    def answer(self, question: Question) -> Iterable[bytes]:
        records, self._records = self._records, []
        with contextlib.suppress(Exception):  # there is none, or another release wrote it
            path = _folder() / f"{question.digest}{_SUFFIX}"
            first, *rest = records if self.has_begun else _read(path)
            if first.answers(question):
                if not self.has_begun:
                    path.touch()
                self.has_begun, self._records = True, rest
                return map(zlib.decompress, first.answer)
        return ()

    @functools.cached_property
    def _beginnings(self) -> list[frozenset[str]]:
        with contextlib.suppress(OSError):
            files = map(_read, _folder().glob(f"{_installation()}*{_SUFFIX}"))
            return [records[0].question.modules for records in files if records]
        return []


class Recorder:
    """Make it before the imports. It is a finder on `sys.meta_path` that only takes notes."""

    def __init__(self) -> None:
        self._records: list[_Record] | None = []  # None once an answer could not be kept
        self._looked_for = {name.partition(".")[0] for name in sys.modules}
        self._stamped: set[str] = set()
        self._stamps: dict[str, Any] = {}  # these two are for its next record
        self._locations: dict[str, str | None] = {}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self._looked_for.add(name.partition(".")[0])

    def note_imports(self, other_files: dict[str, Any]) -> None:
        """At once, since a library may be upgraded before the first question comes."""
        files = origins.files_of(list(sys.modules)).values()
        # A folder's stamp changes when a file is added to it.
        folders = {*map(os.path.dirname, filter(os.path.isabs, files)), *_library_folders()}
        new = {*files, *(os.path.join(folder, "") for folder in folders)} - self._stamped
        self._stamped |= new
        self._stamps = {path: stamp_of(path) for path in new} | other_files | self._stamps
        looked_for, self._looked_for = self._looked_for, set()
        self._locations = _locate(looked_for) | self._locations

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
        with contextlib.suppress(OSError):  # the cache only saves time
            folder, stamps, locations = _folder(), self._stamps, self._locations
            compressed = [zlib.compress(part, 1) for part in answer]
            records.append(_Record(question, compressed, environments, stamps, locations))
            content = pickle.dumps(records)
            path = folder / f"{records[0].question.digest}{_SUFFIX}"
            write_atomically(path, _digest(content).encode() + content)
            self._records, self._stamps, self._locations = records, {}, {}
            # With the drafts and locks of references that were killed, and our own lock.
            for old in sorted(folder.glob(f"*{_SUFFIX}*"), key=os.path.getmtime)[
                : -_MOST_FILES - 1
            ]:
                _remove(old)


@contextlib.contextmanager
def one_at_a_time(question: Question) -> Iterator[None]:
    """Ranks ask the same at once. One reference imports, and the others then find its answer."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path = _folder() / f"{question.digest}{_SUFFIX}.lock"
            # Not filelock's: the reference must not have used a library that it may describe.
            system.lock(stack.enter_context(path.open("ab")), _LONGEST_WAIT_SECONDS)
            stack.callback(_remove, path)
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _may_be_kept(environments: list[ImportEnvironment], failures: Iterable[str]) -> bool:
    """Not a failed import, which may succeed next time, and nothing that may hold a secret."""
    variables = (pair for each in environments for pair in each.variables.items())
    has_a_secret = any(value and _CREDENTIAL.match(f"{name}={value}") for name, value in variables)
    has_every_variable = any("" in each.prefixes for each in environments)
    has_failed = any(map(scope.is_compared, {*failures} - sys.modules.keys()))
    return not (has_a_secret or has_every_variable or has_failed)


def _read(path: Path) -> list[_Record]:
    with contextlib.suppress(Exception):  # however it is damaged
        content = path.read_bytes()
        digest, pickled = content[:_DIGEST_CHARACTERS], content[_DIGEST_CHARACTERS:]
        return pickle.loads(pickled) if digest.decode() == _digest(pickled) else []
    return []


def _folder() -> Path:
    """Raises OSError unless only its owner can use it, since a pickle can run code."""
    chosen = this_process.settings.read("cache")
    usual = platformdirs.user_cache_path("nbsafeloader", appauthor=False)
    folder = Path(os.path.expanduser(chosen or usual), "baselines")
    if chosen != "off":
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if chosen == "off" or not system.is_private(folder):
        raise PermissionError(folder)
    return folder


def _installation() -> str:
    """A digest of the machine, the interpreter and what has been installed for it."""
    stamps = [(folder, stamp_of(os.path.join(folder, ""))) for folder in _library_folders()]
    interpreter = sys.executable, sys.version, sys.flags, sys.warnoptions, stamps
    machine = platform.node(), platform.release(), os.cpu_count(), system.count_cores()
    return _digest(ascii((interpreter, machine)).encode())


def _library_folders() -> list[str]:
    return [entry for entry in sys.path if origins.is_installed(os.path.join(entry, "any"))]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_CHARACTERS]


def _locate(names: Iterable[str]) -> dict[str, str | None]:
    """A namespace package has no origin, and gives an empty text."""
    specs = {name: PathFinder.find_spec(name) for name in names}
    return {name: (spec.origin or "") if spec else None for name, spec in specs.items()}
