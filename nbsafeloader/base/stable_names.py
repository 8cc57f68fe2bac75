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
MOVED_MODULES = {
    "shipping": {},
    "shipping.per_worker": {"per_worker": "per_worker", "_inherit": "_record_assignments"},
    "shipping.reducers": {"register": "register"},
    "shipping.start_hooks": {"on_child_start": "on_child_start"},
    "shipping.report": _REPORTS,
    "diagnosis.report": _REPORTS,
    "diagnosis.comparison": {"Comparison": "Comparison"},
    "diagnosis.differences": {"Difference": "Difference"},
    "diagnosis.library_changes": {"LibraryChanges": "LibraryChanges", "Change": "ReportedChange"},
}
# The same for what is still in its module, under another name: {stable name: name in that file}.
RENAMED = {"SendProblem": "Obstacle", "StatusSnapshot": "Snapshot"}


def stable_name(definition: Definition) -> Definition:
    """Make a class or function pickle as `nbsafeloader.<name>`.

    List it in `_DEFINED_IN` of nbsafeloader/__init__.py too, so that a new process can find it.
    """
    named: Any = definition
    if old_name := RENAMED.get(named.__name__):
        setattr(sys.modules[named.__module__], old_name, definition)
    named.__module__ = "nbsafeloader"
    setattr(sys.modules["nbsafeloader"], named.__name__, definition)
    return definition


def add_moved_modules() -> None:
    """Make the modules of `MOVED_MODULES` importable, without importing what they lead to."""
    for name, stable_names in MOVED_MODULES.items():
        module = sys.modules[f"nbsafeloader.{name}"] = ModuleType(f"nbsafeloader.{name}")
        module.__path__ = []  # pickle imports a module's parents first
        add_old_names(module, stable_names)


def add_old_names(module: ModuleType, stable_names: dict[str, str]) -> None:
    """Let old pickles find in `module` what has left it: {name in that file: stable name}."""

    def look_up(attribute: str) -> Any:
        if attribute not in stable_names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {attribute!r}")
        return getattr(sys.modules["nbsafeloader"], stable_names[attribute])

    vars(module).update(__getattr__=look_up)
