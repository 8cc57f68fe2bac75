"""What libraries read of their surroundings as they are imported."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.objects import origins
from nbsafeloader.processes.protocol import Reads
from nbsafeloader.shipping.state import scope

_READING_ALL = ("copy", "__iter__")
_PASSING_ON = ("nbsafeloader", "os", "collections", "posixpath", "ntpath", "pathlib")
# Nearly every notebook has these, and they go through the environment only for their own names.
_PREFIXES = {"tqdm": "TQDM_", "fsspec": "FSSPEC_"}


@contextlib.contextmanager
def noted() -> Iterator[Reads]:
    """It is whole once the block has ended. Judging a module may itself ask for the folder."""
    reads, scanning, locating = Reads(), set[str](), set[str]()

    def read(original: Any, environment: Any, name: str) -> Any:
        if sys._getframe(2).f_code.co_name not in _READING_ALL and type(name) is str:
            reads.variables.add(name)
        return original(environment, name)

    def scan(original: Any, environment: Any) -> Any:
        scanning.add(_calling_module())
        return original(environment)

    def locate(original: Any, *path: Any) -> Any:
        if not any(map(os.path.isabs, path)):
            locating.add(_calling_module())
        return original(*path)

    with Patches() as patches:
        patches.wrap("os:_Environ.__getitem__", read)
        patches.wrap("os:_Environ.__iter__", scan)
        patches.wrap("os:getcwd", locate)
        if hasattr(os.path, "_getfullpathname"):  # Windows' abspath calls it instead
            patches.wrap("os.path:_getfullpathname", locate)
        yield reads
    reads.prefixes = {_PREFIXES.get(package, "") for package in _libraries_among(scanning)}
    reads.folder = bool(_libraries_among(locating))


def _calling_module() -> str:
    frames = traceback.walk_stack(sys._getframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return next((each for each in modules if not origins.within(each, _PASSING_ON)), "os")


def _libraries_among(modules: set[str]) -> set[str]:
    """Packages whose contents are compared. Python's own modules only start programs so."""
    packages = {each.partition(".")[0] for each in list(modules) if scope.is_compared(each)}
    return packages - sys.stdlib_module_names
