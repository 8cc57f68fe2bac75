"""Record the DLL folders that the user adds, and the native libraries that the user loads.

A library's import may rely on them to find its DLLs, and a spawned child inherits neither.
"""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process

_INTERMEDIARIES = ("nbsafeloader", "ctypes")  # look past these for the caller


def _patch_folders(patches: Patches) -> None:
    if hasattr(os, "add_dll_directory"):
        patches.wrap("os:add_dll_directory", _record_folder)
        # Cells may have added folders before the extension was loaded.
        if this_process.interactive and not this_process.has_notebook_ancestor:
            this_process.dll_folders.update(dict.fromkeys(system.folders_of_foreign_dlls()))


def _patch_loading(patches: Patches) -> None:
    patches.wrap("ctypes:CDLL.__init__", _record_library)


PATCHES = {"os": _patch_folders, "ctypes": _patch_loading}


def _record_folder(original: Any, path: Any) -> Any:
    """Record the folder for good, even past a `with` block, since a child has yet to import."""
    added = original(path)
    if not origins.library_being_imported(sys._getframe()):
        this_process.dll_folders[os.fsdecode(path)] = None
    return added


def _record_library(original: Any, library: Any, name: Any, *args: Any, **options: Any) -> None:
    original(library, name, *args, **options)
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(
        each
        for each in callers
        if not origins.is_in_packages(each.get("__name__"), _INTERMEDIARIES)
    )
    if name and origins.is_user_namespace(caller):
        path = os.path.abspath(name) if os.path.dirname(name) else name
        this_process.dlls[os.fsdecode(path)] = args[0] if args else options.get("mode", 0)
