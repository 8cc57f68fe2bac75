"""os.environ, to tell what a library's import has set from what the user has."""

from __future__ import annotations

import os
import sys
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import SetByImport, this_process
from nbsafeloader.objects import origins


def _patch(patches: Patches) -> None:
    patches.wrap("os:putenv", _note_who_sets)


PATCHES = {"os": _patch}


def _note_who_sets(original: Any, key: Any, value: Any) -> None:
    """os.environ calls this before it stores the value."""
    original(key, value)
    name, noted = os.fsdecode(key), this_process.set_by_imports
    before = noted.pop(name).before if name in noted else os.environ.get(name)
    if module := origins.library_being_imported(sys._getframe()):
        noted[name] = SetByImport(module, before, os.fsdecode(value))
