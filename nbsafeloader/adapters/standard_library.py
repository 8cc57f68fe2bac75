"""Record calls to the standard library whose effects a comparison of libraries cannot see.

- Who has set each environment variable. A library's own are no reason to restart warm interpreters.
- The DLL folders that the user adds, and the native libraries that the user loads. A library's
  import may rely on them to find its DLLs, and a spawned child inherits neither.
- The user's calls such as `Sequence.register(Tensor)`, whose effect Python keeps in C.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import SetByLibrary, this_process
from nbsafeloader.pickling import job_state

# These set variables of their own as training starts. Others, such as dotenv, act for the user.
_TRAINERS = tuple(
    "torch lightning pytorch_lightning lightning_fabric accelerate transformers".split()
)


def _patch(patches: Patches) -> None:
    patches.wrap("abc:ABCMeta.register", _register)
    for name in ("putenv", "unsetenv"):
        patches.wrap(f"os:{name}", _record_who_sets)
    if hasattr(os, "add_dll_directory"):
        patches.wrap("os:add_dll_directory", _record_folder)
        # Cells may have added folders before the extension was loaded.
        if this_process.interactive and not this_process.has_notebook_ancestor:
            this_process.dll_folders.update(dict.fromkeys(system.folders_of_foreign_dlls()))


def _patch_loading(patches: Patches) -> None:
    patches.wrap("ctypes:CDLL.__init__", _record_library)


PATCHES = {"os": _patch, "ctypes": _patch_loading}


def _record_who_sets(original: Any, key: Any, *value: Any) -> None:
    """Wrap `putenv` and `unsetenv`, which `os.environ` calls before it changes its own dict."""
    original(key, *value)
    name, by_libraries = os.fsdecode(key), this_process.set_by_libraries
    if (after := os.fsdecode(*value) if value else None) == os.environ.get(name):
        return
    before = by_libraries.pop(name).before if name in by_libraries else os.environ.get(name)
    importing = origins.library_being_imported(sys._getframe())
    caller = origins.calling_module(sys._getframe(), ("nbsafeloader", "os", "collections"))
    chooses_devices = name.endswith("VISIBLE_DEVICES")  # the user's choice, whoever sets it
    if importing or (origins.is_in_packages(caller, _TRAINERS) and not chooses_devices):
        by_libraries[name] = SetByLibrary(importing, before, after)


def _record_folder(original: Any, path: Any) -> Any:
    """Record the folder for good, even past a `with` block, since a child has yet to import."""
    added = original(path)
    if not origins.library_being_imported(sys._getframe()):
        this_process.dll_folders[os.fsdecode(path)] = None
    return added


def _record_library(original: Any, library: Any, name: Any, *args: Any, **options: Any) -> None:
    original(library, name, *args, **options)
    caller, passing_on = sys._getframe(), ("nbsafeloader", "ctypes")
    while caller.f_back and origins.is_in_packages(caller.f_globals.get("__name__"), passing_on):
        caller = caller.f_back
    if name and origins.is_user_namespace(caller.f_globals):
        path = os.path.abspath(name) if os.path.dirname(name) else name
        this_process.dlls[os.fsdecode(path)] = args[0] if args else options.get("mode", 0)


def _register(original: Any, abstract: type, subclass: Any) -> Any:
    """Record a call for two libraries' classes. A user's class is sent with its registrations."""
    registered = original(abstract, subclass)
    are_libraries = not any(
        origins.is_user_module(each.__module__) for each in (abstract, subclass)
    )
    if are_libraries and origins.is_user_namespace(sys._getframe(2).f_globals):
        job_state.current().virtual_subclasses[abstract, subclass] = True
    return registered
