"""Keep users' pickles and exported files working when our code moves between modules.

A pickle refers to a class or function by its module and name. So whatever users may store is
decorated with `stable_name`, and is pickled as `nbsafeloader.<name>` wherever it is defined. Those
names are a file format: do not rename them, and give each new field of a stored class a default.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, TypeVar

Definition = TypeVar("Definition")

_REPORTS = {"Report": "Report", "Problem": "Problem", "Part": "PartSize"}
# What files from before `stable_name` refer to: {module: {name in that file: stable name}}.
_OLD_NAMES = {
    "base.errors": {"Obstacle": "SendProblem"},
    "diagnosis.comparison": {"Comparison": "Comparison"},
    "diagnosis.differences": {"Difference": "Difference"},
    "diagnosis.library_changes": {"LibraryChanges": "LibraryChanges", "Change": "ReportedChange"},
    "diagnosis.report": _REPORTS,
    "shipping": {},
    "shipping.per_worker": {"per_worker": "per_worker", "_inherit": "_record_assignments"},
    "shipping.reducers": {"register": "register"},
    "shipping.report": {**_REPORTS, "check": "check"},
    "shipping.start_hooks": {"on_child_start": "on_child_start"},
    "status.board": {"workers": "workers"},
    "status.records": {"Loader": "LoaderRecord", "Snapshot": "StatusSnapshot"},
}
# These modules still exist, and each calls `add_old_names` for itself.
_REMAINING_MODULES = ("base.errors", "status.board", "status.records")


def stable_name(definition: Definition) -> Definition:
    """Make a class or function pickle as `nbsafeloader.<name>`.

    List it in `_DEFINED_IN` of nbsafeloader/__init__.py too, so that a new process can find it.
    """
    named: Any = definition
    named.__module__ = "nbsafeloader"
    setattr(sys.modules["nbsafeloader"], named.__name__, definition)
    return definition


def add_removed_modules() -> None:
    """Make the modules that only old files name importable, without importing anything."""
    for name in (f"nbsafeloader.{each}" for each in _OLD_NAMES if each not in _REMAINING_MODULES):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = []  # pickle imports a module's parents first
        add_old_names(name)


def add_old_names(module: str) -> None:
    """Let old files find in the named module what has left it, or has another name now."""
    stable_names = _OLD_NAMES[module.removeprefix("nbsafeloader.")]

    def look_up(attribute: str) -> Any:
        if attribute not in stable_names:
            raise AttributeError(f"module {module!r} has no attribute {attribute!r}")
        return getattr(sys.modules["nbsafeloader"], stable_names[attribute])

    vars(sys.modules[module]).update(__getattr__=look_up)
