"""What libraries read of their surroundings as they are imported."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.processes.protocol import Reads
from nbsafeloader.shipping.state import scope

_READING_ALL = ("copy", "__iter__")
_PASSING_ON = ("nbsafeloader", "os", "collections", "posixpath", "ntpath", "pathlib")
# Nearly every notebook has these, and they go through the environment only for their own names.
_PREFIXES = {"tqdm": "TQDM_", "fsspec": "FSSPEC_"}


def note(patches: Patches) -> Reads:
    """It fills for as long as the patches last."""
    reads = Reads()

    def read(original: Any, environment: Any, name: str) -> Any:
        if sys._getframe(2).f_code.co_name not in _READING_ALL and type(name) is str:
            reads.variables.add(name)
        return original(environment, name)

    def scan(original: Any, environment: Any) -> Any:
        if package := _calling_library():
            reads.prefixes.add(_PREFIXES.get(package, ""))
        return original(environment)

    def ask_for_folder(original: Any) -> Any:
        reads.folder |= bool(_calling_library())
        return original()

    patches.wrap("os:_Environ.__getitem__", read)
    patches.wrap("os:_Environ.__iter__", scan)
    patches.wrap("os:getcwd", ask_for_folder)
    return reads


def _calling_library() -> str | None:
    """Its package, if what it keeps is compared. Python's own modules only start programs so."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if (package := module.partition(".")[0]) not in _PASSING_ON:
            is_library = package not in sys.stdlib_module_names and scope.is_compared(module)
            return package if is_library else None
    return None
