"""The import environment: the variables, folder and files that libraries read on import.

When one of those changes, a new import would give another result. The reference interpreter and
reused interpreters record the reads, and the parent checks for changes.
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
from nbsafeloader.libraries.library_modules import file_stamp
from nbsafeloader.libraries.process_state import (
    ProcessState,
    without_library_variables,
    working_folder,
)

# Prefixes of variables that are read once, when a process starts or a native library loads, so that
# a change needs a new process. CUDA reads its variables as it starts, which it has not in any idle
# interpreter. The exception is CUDA_VISIBLE_DEVICES, since just counting the GPUs fixes the choice.
READ_AT_START = tuple(
    """
    OMP_ MKL_ OPENBLAS_ BLIS_ VECLIB_ NUMEXPR_ KMP_ GOMP_ NUMBA_ OPENCV_ RAYON_ ATEN_
    CUDA_VISIBLE_DEVICES NVIDIA_ HIP_ ROCR_ PYTORCH_ TORCH_ LD_ DYLD_ MALLOC_ PYTHON LC_ LANG TZ
    """.split()
)

# These modules only make a call for another, so the read is put down to their caller.
_INTERMEDIARIES = ("nbsafeloader", "os", "collections", "posixpath", "ntpath", "pathlib", "glob")
# Nearly every notebook has these, and they go through the environment only for their own names.
_SCANNED_PREFIXES = {"tqdm": "TQDM_", "fsspec": "FSSPEC_"}
# These record the working folder only for debugging output, tracebacks and docstrings.
_INDIFFERENT_TO_FOLDER = {"torch", "rich", "transformers"}
_EXISTENCE_CHECKS = (
    "os.path:exists",
    "os.path:isfile",
    "pathlib:Path.exists",
    "pathlib:Path.is_file",
    "os:access",
)
_METADATA_READS = (
    "os:readlink",
    "os.path:isdir",
    "os.path:getmtime",
    "os.path:getsize",
    "pathlib:Path.is_dir",
    "pathlib:Path.stat",
)
_LIVE_FILES = re.compile("/(dev|proc|sys)/")  # whose times and sizes say nothing


def read_at_start(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the user's variables that only a new process would take up."""
    return {
        name: value
        for name, value in without_library_variables(environment).items()
        if name.startswith(READ_AT_START) and name != "PYTHONHASHSEED"
    }


def shell() -> tuple[str, str, bool] | None:
    """Describe this process's IPython shell, since many libraries look for one on import.

    Returns the module and name of its class and whether it has a kernel, which are the arguments of
    `jupyter.reference_shell.start`. Returns None if there is no shell.
    """
    found = origins.find_loaded("IPython.core.interactiveshell", "InteractiveShell._instance")
    return (
        (type(found).__module__, type(found).__name__, hasattr(found, "kernel")) if found else None
    )


@dataclass
class ImportReads:
    """The names of what some imports have read, as `record_reads` collects them."""

    variables: set[str] = field(default_factory=set)  # names in `os.environ`
    prefixes: set[str] = field(default_factory=set)  # and every name that begins with one of these
    folder: bool = False  # whether the working folder was read
    files: dict[str, Any] = field(default_factory=dict)  # outside libraries, each with its stamp
    # For the disk cache: `files`, and also files inside libraries or only seen to exist.
    paths: set[str] = field(default_factory=set, compare=False)


@dataclass(frozen=True)
class ImportEnvironment:
    """What some imports have read, with the values that they found.

    Variables that a library sets count too: a child has them before it imports anything.
    """

    variables: dict[str, str | None]
    prefixes: tuple[str, ...]  # no other variable began with one of these
    folder: str | None
    files: dict[str, Any]

    @classmethod
    def of(cls, reads: ImportReads, state: ProcessState) -> ImportEnvironment:
        """Look up each of the `reads` in the `state` under which the imports ran."""
        given, prefixes = state.environment, tuple(reads.prefixes)
        # Windows keeps names in capitals.
        names = [os.environ.decodekey(os.environ.encodekey(name)) for name in reads.variables]
        names += (name for name in given if name.startswith(prefixes))
        folder = state.folder if reads.folder else None
        return cls({name: given.get(name) for name in names}, prefixes, folder, reads.files)


def first_change(
    environments: Sequence[ImportEnvironment], state: ProcessState | None = None
) -> str | None:
    """Name a variable or the folder that an import read and that differs now, or return None.

    The values are compared with `state`, if given, or else with this process's own.
    """
    now = state.environment if state else dict(os.environ)
    folder = state.folder if state else working_folder()
    names = list[str]()
    for each in environments:
        names += (name for name, was in each.variables.items() if now.get(name) != was)
        if each.prefixes:
            names += (n for n in now.keys() - each.variables.keys() if n.startswith(each.prefixes))
    if not names and all(each.folder in (None, folder) for each in environments):
        return None
    what = f"the environment variable {min(names)}" if names else "the working folder"
    return f"{what} has changed, and a library reads it as it is imported"


class _CallSite(NamedTuple):
    module: str
    line: int


@contextlib.contextmanager
def record_reads() -> Iterator[ImportReads]:
    """Record what the imports in the block read. The result is complete only after the block.

    The callers are classified at the end, since classifying a module may itself read the folder.
    """
    reads, scan_sites, folder_sites = ImportReads(), set[_CallSite](), set[_CallSite]()

    def read(original: Any, environment: Any, name: str) -> Any:
        # A site that has gone through all the variables is making a copy, and asks for each.
        if type(name) in (str, bytes) and _calling_site() not in scan_sites:
            reads.variables.add(os.fsdecode(name))
        return original(environment, name)

    def scan(original: Any, environment: Any) -> Any:
        scan_sites.add(_calling_site())
        return original(environment)

    def locate(original: Any, *path: Any) -> Any:
        if not any(map(os.path.isabs, path)):
            folder_sites.add(_calling_site())
        return original(*path)

    with _record_files(reads), Patches() as patches:
        patches.wrap("os:_Environ.__getitem__", read)
        patches.wrap("os:_Environ.__iter__", scan)
        patches.wrap("os:getcwd", locate)
        # Python 3.10's pathlib holds its own reference to getcwd.
        if accessor := origins.find_loaded("pathlib", "_NormalAccessor"):
            patches.set(accessor, "getcwd", os.getcwd)
        if hasattr(os.path, "_getfullpathname"):  # Windows' abspath calls it instead
            patches.wrap("os.path:_getfullpathname", locate)
        yield reads
    reads.prefixes = {
        _SCANNED_PREFIXES.get(package, "") for package in _libraries_among(scan_sites)
    }
    reads.folder = bool(_libraries_among(folder_sites) - _INDIFFERENT_TO_FOLDER)


@contextlib.contextmanager
def _record_files(reads: ImportReads) -> Iterator[None]:
    """Add to `reads` the files that the block reads, lists or looks for, but does not write."""
    found: dict[str, Any] = {}
    inspected: dict[str, Any] = {}  # only their existence or metadata was read
    written = set()

    def record(file: Any, stamps: dict[str, Any] = found) -> None:
        if isinstance(file, str | os.PathLike):
            stamps.setdefault(path := os.fsdecode(file), file_stamp(path))

    def open_file(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode and "+" not in mode:
            record(file)
        else:
            written.add(str(file))
        return original(file, mode, *args, **kwargs)

    def check_exists(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        exists = original(path, *args, **kwargs)
        record(path, inspected if exists else found)
        return exists

    def read_metadata(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        record(path, inspected)
        return original(path, *args, **kwargs)

    def list_folder(original: Any, path: Any = os.curdir) -> Any:
        is_stdlib = _calling_site().module.partition(".")[0] in sys.stdlib_module_names
        is_a_path = isinstance(path, str | os.PathLike)
        # A folder on `sys.path` is listed only to find packages.
        if is_a_path and not is_stdlib and os.path.abspath(path) not in sys.path:
            record(os.path.join(path, ""))
        return original(path)

    with Patches() as patches:
        for target in ("os:listdir", "os:scandir"):
            patches.wrap(target, list_folder)
        for target in ("builtins:open", "io:open"):
            patches.wrap(target, open_file)
        if accessor := origins.find_loaded("pathlib", "_NormalAccessor"):
            for name, module in {"open": io, "listdir": os, "scandir": os}.items():
                patches.set(accessor, name, staticmethod(getattr(module, name)))
        for target in _METADATA_READS:
            patches.wrap(target, read_metadata)
        for target in _EXISTENCE_CHECKS:
            patches.wrap(target, check_exists)
        yield
    for path, stamp in (inspected | found).items():
        if not (path in written or _LIVE_FILES.match(path)) and stamp == file_stamp(path):
            reads.paths.add(path)
            if path in found and not origins.is_installed(path):
                reads.files[path] = stamp


def _calling_site() -> _CallSite:
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not origins.is_in_packages(module, _INTERMEDIARIES):
            return _CallSite(module, line)
    return _CallSite("os", 0)


def _libraries_among(sites: set[_CallSite]) -> set[str]:
    """Return the packages at these sites whose state is compared with the baseline.

    The standard library is left out, since it reads in these ways only to start a program.
    """
    compared = filter(library_modules.is_compared, [site.module for site in list(sites)])
    return {module.partition(".")[0] for module in compared} - sys.stdlib_module_names
