"""Record which environment variables a library has set, as opposed to the user.

A library's own variables are no reason to restart warm interpreters, for example.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import SetByLibrary, this_process

# These set variables of their own as training starts. Others, such as dotenv, act for the user.
_TRAINERS = tuple(
    "torch lightning pytorch_lightning lightning_fabric accelerate transformers".split()
)
_INTERMEDIARIES = ("nbsafeloader", "os", "collections")  # look past these for the caller


def _patch(patches: Patches) -> None:
    for name in ("putenv", "unsetenv"):
        patches.wrap(f"os:{name}", _record_who_sets)


PATCHES = {"os": _patch}


def _record_who_sets(original: Any, key: Any, *value: Any) -> None:
    """Wrap `putenv` and `unsetenv`, which `os.environ` calls before it changes its own dict."""
    original(key, *value)
    name, by_libraries = os.fsdecode(key), this_process.set_by_libraries
    if (after := os.fsdecode(*value) if value else None) == os.environ.get(name):
        return
    before = by_libraries.pop(name).before if name in by_libraries else os.environ.get(name)
    importing = origins.library_being_imported(sys._getframe())
    caller = origins.calling_module(sys._getframe(), _INTERMEDIARIES)
    chooses_devices = name.endswith("VISIBLE_DEVICES")  # the user's choice, whoever sets it
    if importing or (origins.is_in_packages(caller, _TRAINERS) and not chooses_devices):
        by_libraries[name] = SetByLibrary(importing, before, after)
