"""What imports have read of their surroundings. When that changes, a new import would differ.

What libraries read of their surroundings as they are imported.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.libraries import library_modules
from nbsafeloader.libraries.library_modules import file_stamp, first_stale_file
from nbsafeloader.libraries.process_state import (
    ProcessState,
    without_library_variables,
    working_folder,
)

# Read once, when a process starts or a library loads, so a change needs a new process. CUDA reads
# its own as it starts, which no idle interpreter has, but just counting GPUs fixes which it sees.
READ_AT_START = tuple(
    """
    OMP_ MKL_ OPENBLAS_ BLIS_ VECLIB_ NUMEXPR_ KMP_ GOMP_ NUMBA_ OPENCV_ RAYON_ ATEN_
    CUDA_VISIBLE_DEVICES NVIDIA_ HIP_ ROCR_ PYTORCH_ TORCH_ LD_ DYLD_ MALLOC_ PYTHON LC_ LANG TZ
    """.split()
)


def read_at_start(environment: Mapping[str, str]) -> dict[str, str]:
    """Those of the user's variables that only a new process would take up."""
    return {
        name: value
        for name, value in without_library_variables(environment).items()
        if name.startswith(READ_AT_START) and name != "PYTHONHASHSEED"
    }


def shell() -> tuple[str, str, bool] | None:
    """This process's, as `jupyter.lookalike` takes it. Imports ask for it."""
    found = origins.find_loaded("IPython.core.interactiveshell", "InteractiveShell._instance")
    return (
        (type(found).__module__, type(found).__name__, hasattr(found, "kernel")) if found else None
    )


@dataclass
class ImportReads:
    """What some imports have read."""

    variables: set[str] = field(default_factory=set)  # of the environment, by name
    prefixes: set[str] = field(default_factory=set)  # and all that begin with one of these
    folder: bool = False  # the working one
    files: dict[str, Any] = field(default_factory=dict)  # outside libraries, each with its stamp
    # With those inside libraries, and those only seen to exist, for a baseline on disk.
    paths: set[str] = field(default_factory=set, compare=False)


@dataclass(frozen=True)
class ImportEnvironment:
    """The same, with the values that the imports were given.

    Variables that a library sets count too: a child has them before it imports anything.
    """

    variables: dict[str, str | None]
    prefixes: tuple[str, ...]  # no other variable began with one of these
    folder: str | None
    files: dict[str, Any]

    @classmethod
    def of(cls, reads: ImportReads, state: ProcessState) -> ImportEnvironment:
        given, prefixes = state.environment, tuple(reads.prefixes)
        # Windows keeps names in capitals.
        names = [os.environ.decodekey(os.environ.encodekey(name)) for name in reads.variables]
        names += (name for name in given if name.startswith(prefixes))
        folder = state.folder if reads.folder else None
        return cls({name: given.get(name) for name in names}, prefixes, folder, reads.files)


def first_change(
    environments: Sequence[ImportEnvironment], state: ProcessState | None = None
) -> str | None:
    """Why the imports would differ under `state`, or else in this process as it is now."""
    now, folder = (
        (state.environment, state.folder) if state else (dict(os.environ), working_folder())
    )
    names = list[str]()
    for each in environments:
        names += (name for name, was in each.variables.items() if now.get(name) != was)
        if each.prefixes:
            names += (n for n in now.keys() - each.variables.keys() if n.startswith(each.prefixes))
    if not names and all(each.folder in (None, folder) for each in environments):
        return None
    what = f"the environment variable {min(names)}" if names else "the working folder"
    return f"{what} has changed, and a library reads it as it is imported"


def first_changed_file(environments: Sequence[ImportEnvironment]) -> str | None:
    return next(filter(None, (first_stale_file(each.files) for each in environments)), None)


_PASSING_ON = ("nbsafeloader", "os", "collections", "posixpath", "ntpath", "pathlib", "glob")
# Nearly every notebook has these, and they go through the environment only for their own names.
_PREFIXES = {"tqdm": "TQDM_", "fsspec": "FSSPEC_"}
# These note the working folder only for debugging output, tracebacks and docstrings.
_UNMOVED_BY_THE_FOLDER = {"torch", "rich", "transformers"}
_PROBES = (
    "os.path:exists",
    "os.path:isfile",
    "pathlib:Path.exists",
    "pathlib:Path.is_file",
    "os:access",
)
_GLANCES = (
    "os:readlink",
    "os.path:isdir",
    "os.path:getmtime",
    "os.path:getsize",
    "pathlib:Path.is_dir",
    "pathlib:Path.stat",
)
_LIVE_FILES = re.compile("/(dev|proc|sys)/")  # whose stamps say nothing


class _Site(NamedTuple):
    module: str
    line: int


@contextlib.contextmanager
def record_reads() -> Iterator[ImportReads]:
    """It is whole once the block has ended. Judging a module may itself ask for the folder."""
    reads, scanning, locating = ImportReads(), set[_Site](), set[_Site]()

    def read(original: Any, environment: Any, name: str) -> Any:
        if type(name) in (str, bytes) and _calling_site() not in scanning:  # a copy asks for all
            reads.variables.add(os.fsdecode(name))
        return original(environment, name)

    def scan(original: Any, environment: Any) -> Any:
        scanning.add(_calling_site())
        return original(environment)

    def locate(original: Any, *path: Any) -> Any:
        if not any(map(os.path.isabs, path)):
            locating.add(_calling_site())
        return original(*path)

    with _noted_files(reads), Patches() as patches:
        patches.wrap("os:_Environ.__getitem__", read)
        patches.wrap("os:_Environ.__iter__", scan)
        patches.wrap("os:getcwd", locate)
        if accessor := origins.find_loaded(
            "pathlib", "_NormalAccessor"
        ):  # Python 3.10's holds getcwd
            patches.set(accessor, "getcwd", os.getcwd)
        if hasattr(os.path, "_getfullpathname"):  # Windows' abspath calls it instead
            patches.wrap("os.path:_getfullpathname", locate)
        yield reads
    reads.prefixes = {_PREFIXES.get(package, "") for package in _libraries_among(scanning)}
    reads.folder = bool(_libraries_among(locating) - _UNMOVED_BY_THE_FOLDER)


@contextlib.contextmanager
def _noted_files(reads: ImportReads) -> Iterator[None]:
    """Those that were read, listed, or looked for in vain, less those that were written."""
    found: dict[str, Any] = {}
    probed: dict[str, Any] = {}  # only looked at
    written = set()

    def note(file: Any, stamps: dict[str, Any] = found) -> None:
        if isinstance(file, str | os.PathLike):
            stamps.setdefault(path := os.fsdecode(file), file_stamp(path))

    def open_file(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode and "+" not in mode:
            note(file)
        else:
            written.add(str(file))
        return original(file, mode, *args, **kwargs)

    def probe(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        exists = original(path, *args, **kwargs)
        note(path, probed if exists else found)
        return exists

    def glance(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        note(path, probed)
        return original(path, *args, **kwargs)

    def list_folder(original: Any, path: Any = os.curdir) -> Any:
        is_pythons = _calling_site().module.partition(".")[0] in sys.stdlib_module_names
        is_a_path = isinstance(path, str | os.PathLike)
        # One on the search path is listed only to find packages.
        if is_a_path and not is_pythons and os.path.abspath(path) not in sys.path:
            note(os.path.join(path, ""))
        return original(path)

    with Patches() as patches:
        for target in ("os:listdir", "os:scandir"):
            patches.wrap(target, list_folder)
        for target in ("builtins:open", "io:open"):
            patches.wrap(target, open_file)
        if accessor := origins.find_loaded("pathlib", "_NormalAccessor"):
            for name, home in {"open": io, "listdir": os, "scandir": os}.items():
                patches.set(accessor, name, staticmethod(getattr(home, name)))
        for target in _GLANCES:
            patches.wrap(target, glance)
        for target in _PROBES:
            patches.wrap(target, probe)
        yield
    for path, stamp in (probed | found).items():
        if not (path in written or _LIVE_FILES.match(path)) and stamp == file_stamp(path):
            reads.paths.add(path)
            if path in found and not origins.is_installed(path):
                reads.files[path] = stamp


def _calling_site() -> _Site:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not origins.is_in_packages(module := str(frame.f_globals.get("__name__")), _PASSING_ON):
            return _Site(module, line)
    return _Site("os", 0)


def _libraries_among(sites: set[_Site]) -> set[str]:
    """Packages whose contents are compared. Python's own modules only start programs so."""
    compared = filter(library_modules.is_compared, [site.module for site in list(sites)])
    return {module.partition(".")[0] for module in compared} - sys.stdlib_module_names
