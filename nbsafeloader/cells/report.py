"""Say what an export wrote, and what became of the values that its definitions use."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path, PurePath

from nbsafeloader.cells.composer import Composition
from nbsafeloader.cells.history import Recipe
from nbsafeloader.cells.uses import ANY_VARIABLE, COMMAND_LINE


def text(
    composition: Composition, files: list[Path], definitions: Iterable[str], dropped: set[str]
) -> str:
    needs = composition.needs
    steps = [each.step if isinstance(each, Recipe) else each for each in needs.inputs]
    steps = sorted((step for step in steps if step.questions), key=lambda step: step.order)
    used = {*needs.final, *definitions}.union(*needs.inputs.values())
    rows = {
        "Definitions": definitions,
        "No longer in the file": sorted(dropped),
        "Computed again on import": [n for step in steps for n in sorted(used & {*step.results})],
        "Environment variables that those read": sorted(
            {v for s in steps for v in s.uses.variables} - {ANY_VARIABLE}
        ),
        "Saved with their present values": [each.name for each in composition.frozen],
        "Moved to the device on import": needs.devices,
        "Saved, although they depend on this machine": [
            f"{name} ({_listed(sorted(asked))})"
            for name, step in needs.unrepeated
            if name not in needs.devices and (asked := step.questions - {COMMAND_LINE})
        ],
        "Saved values that hold a local path": [
            f"{each.name} ({path})"
            for each in composition.frozen
            if (path := next(filter(_is_a_local_path, each.texts()), None))
        ],
    }
    lines = [f"  {title}: {_listed(names)}" for title, names in rows.items() if names]
    if not files[0].stem.isidentifier() or files[0].stem in sys.stdlib_module_names:
        lines.append(
            f"  Rename {files[0].name}: `import {files[0].stem}` would fail, or would import a "
            "module of Python's own."
        )
    return "\n".join([f"Wrote {_listed(map(str, files))}", *lines])


def _is_a_local_path(text: str) -> bool:
    """An absolute path need not exist yet, as that of a checkpoint may not."""
    is_absolute = os.path.isabs(text) and len(PurePath(text).parts) > 2 and "\n" not in text
    return is_absolute or (len(text) > 1 and os.path.exists(os.path.expanduser(text)))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
