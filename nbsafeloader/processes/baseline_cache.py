"""The disk cache of baselines, which spares later processes a reference interpreter.

The reference writes it, and parents read it. A file holds one reference's answers in order, since
each builds on those before it. An answer is used only if nothing that its imports depended on has
changed. Any doubt costs a real import.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import os
import pickle
import platform
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import IO, NamedTuple

import platformdirs

from nbsafeloader.base.objects import origins
from nbsafeloader.base.system import system
from nbsafeloader.base.temp import write_atomically
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes import import_environment
from nbsafeloader.processes.import_environment import ImportEnvironment

_MOST_FILES = 20
_SUFFIX = ".baseline"
_DIGEST_CHARACTERS = 24
_LONGEST_WAIT_SECONDS = 60


class BaselineQuery(NamedTuple):
    """A request for a baseline, naming all the modules asked for so far. Also the cache's key."""

    modules: frozenset[str]
    digest: str  # of the modules, and of what imports depend on but are not seen to read

    @classmethod
    def about(cls, modules: Iterable[str]) -> BaselineQuery:
        variables = sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(import_environment.READ_AT_START) and name != "PYTHONPATH"
            if name != "PYTHONHASHSEED"  # which we set for children
        )
        facts = variables, import_environment.shell(), origins.excluded_modules(), sorted(modules)
        return cls(frozenset(modules), _installation_digest() + _digest(ascii(facts).encode()))


class CachedAnswer(NamedTuple):
    """A reference's answer to one query, with all that its imports depended on."""

    query: BaselineQuery
    parts: list[bytes]  # the BaselinePart messages, pickled and compressed
    environments: list[ImportEnvironment]
    fingerprints: dict[str, object]  # of the files and folders that the imports read
    locations: dict[str, str | None]  # of the top-level modules that the imports looked for

    def is_valid_for(self, query: BaselineQuery) -> bool:
        """Whether this answers `query`, and the imports would read the same today."""
        return (
            self.query == query
            and not import_environment.first_change(self.environments)
            and all(fingerprint(path) == was for path, was in self.fingerprints.items())
            and self.locations == locate(self.locations)
        )


def read(first: BaselineQuery) -> list[CachedAnswer]:
    """Return the answers in the file that begins with the query `first`, or an empty list."""
    with contextlib.suppress(Exception):  # the file is missing, damaged, or of another release
        with (path := _path_of(first)).open("rb") as file:
            _read_header(file)
            digest, pickled = file.read(_DIGEST_CHARACTERS), file.read()
        path.touch()
        return pickle.loads(pickled) if digest.decode() == _digest(pickled) else []
    return []


def first_modules() -> list[frozenset[str]]:
    """Return the modules of the first query in each of this installation's files."""
    found = []
    with contextlib.suppress(OSError):
        for path in _cache_folder().glob(f"{_installation_digest()}*{_SUFFIX}"):
            with contextlib.suppress(ValueError), path.open("rb") as file:
                found.append(_read_header(file))
    return found


def write(answers: list[CachedAnswer]) -> None:
    """Write a file, and remove the least recently used ones.

    The file holds a line that names the first query's modules, a digest, and the pickled answers.
    """
    first, pickled = answers[0].query, pickle.dumps(answers)
    header = f"{' '.join(first.modules)}\n{_digest(pickled)}"
    (path := _path_of(first)).touch(0o600)  # the file that replaces it takes this mode
    write_atomically(path, header.encode() + pickled)
    # This also clears drafts and locks of killed references. The extra one is our lock.
    for old in sorted(path.parent.glob(f"*{_SUFFIX}*"), key=os.path.getmtime)[: -_MOST_FILES - 1]:
        _remove(old)


@contextlib.contextmanager
def turn_to_answer(query: BaselineQuery) -> Iterator[bool]:
    """Hold the lock for answering `query`, since several ranks' references get it at once.

    Yields False if another reference has written the answer while this one waited.
    """
    is_answered = False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            before = fingerprint(path := _path_of(query))
            stack.callback(_remove, f"{path}.lock")  # after closing it, or Windows would refuse
            if _acquire_lock(stack.enter_context(open(f"{path}.lock", "ab"))):
                is_answered = fingerprint(path) != before
                stack.close()  # if that answer could not be cached, the rest need not take turns
        yield not is_answered


def fingerprint(path: str | Path) -> object:
    """Return a value that changes when the file does, even if its size and time are put back.

    A folder's entries count only if its path ends in a separator.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not (stat.S_ISREG(status.st_mode) or str(path).endswith(os.sep)):
        return stat.S_IFMT(status.st_mode)
    return status.st_mtime_ns, system.change_time_ns(path, status), status.st_size, status.st_ino


def locate(names: Iterable[str]) -> dict[str, str | None]:
    """Return each top-level module's file: None if not found, and '' for a namespace package."""
    specs = {name: PathFinder.find_spec(name) for name in names}
    found = {name: spec.origin for name, spec in specs.items() if spec}
    return dict.fromkeys(specs) | {n: os.path.abspath(o) if o else "" for n, o in found.items()}


def library_folders() -> list[str]:
    """Return the folders on `sys.path` that hold installed libraries, with a final separator."""
    folders = (os.path.join(os.path.abspath(entry), "") for entry in sys.path)
    return [each for each in folders if origins.is_installed(f"{each}any")]


def _acquire_lock(file: IO[bytes]) -> bool:
    """Lock `file`, giving up after a minute. Returns whether another process held the lock.

    This cannot use filelock, since the reference must not have used a library that it may describe.
    """
    deadline, has_waited = time.monotonic() + _LONGEST_WAIT_SECONDS, False
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            system.lock(file)
            break
        has_waited = True
        time.sleep(0.02)
    return has_waited


def _read_header(file: IO[bytes]) -> frozenset[str]:
    return frozenset(file.readline().decode().split())


def _path_of(first: BaselineQuery) -> Path:
    return _cache_folder() / f"{first.digest}{_SUFFIX}"


def _cache_folder() -> Path:
    """Return the folder. Raises OSError if caching is off, or others can use the folder.

    The folder must be its owner's alone, since loading a pickle can run code.
    """
    chosen = this_process.settings.read("cache")
    usual = platformdirs.user_cache_path("nbsafeloader", appauthor=False)
    folder = Path(os.path.expanduser(chosen or usual), "baselines")
    if chosen != "off":
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if chosen == "off" or not system.is_private(folder):
        raise PermissionError(folder)
    return folder


def _installation_digest() -> str:
    """Return a digest of the machine, the interpreter and what has been installed for it.

    The date counts too, since an import may read it unseen.
    """
    installed = [(folder, fingerprint(folder)) for folder in library_folders()]
    interpreter = sys.executable, sys.version, sys.flags, sys.warnoptions, installed
    machine = platform.node(), platform.release(), os.cpu_count(), system.count_cores()
    return _digest(ascii((interpreter, machine, datetime.date.today())).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_CHARACTERS]


def _remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
