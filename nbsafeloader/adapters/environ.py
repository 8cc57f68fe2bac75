"""os.environ, to tell what a library has set from what the user has."""

from __future__ import annotations

import os
import sys
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import SetByLibrary, this_process

# They set variables as training starts. Other libraries, such as dotenv, set them for the user.
_TRAINERS = tuple(
    "torch lightning pytorch_lightning lightning_fabric accelerate transformers".split()
)
_PASSING_ON = ("nbsafeloader", "os", "collections")


def _patch(patches: Patches) -> None:
    for name in ("putenv", "unsetenv"):
        patches.wrap(f"os:{name}", _note_who_sets)


PATCHES = {"os": _patch}


def _note_who_sets(original: Any, key: Any, *value: Any) -> None:
    """os.environ calls these before it stores or drops the value."""
    original(key, *value)
    name, noted = os.fsdecode(key), this_process.set_by_libraries
    if (after := os.fsdecode(*value) if value else None) == os.environ.get(name):
        return
    before = noted.pop(name).before if name in noted else os.environ.get(name)
    importing = origins.library_being_imported(sys._getframe())
    caller = origins.calling_module(sys._getframe(), _PASSING_ON)
    is_a_choice = name.endswith("VISIBLE_DEVICES")  # the user's, whoever sets it for them
    if importing or (origins.is_in_packages(caller, _TRAINERS) and not is_a_choice):
        noted[name] = SetByLibrary(importing, before, after)
