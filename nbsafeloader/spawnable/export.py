"""`%nbsafeloader export`: write definitions as a file that stands alone, and report on it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from nbsafeloader.base import temp
from nbsafeloader.base.errors import format_listing, print_notice
from nbsafeloader.spawnable import checkpoints, composer, leaks, statements
from nbsafeloader.spawnable.composer import ComposedFile
from nbsafeloader.spawnable.history import DefinitionHistory, DefinitionRecord
from nbsafeloader.spawnable.modules import EXPORT_HEADING, BadRequest, is_an_export
from nbsafeloader.spawnable.uses import ANY_VARIABLE, COMMAND_LINE


def export(history: DefinitionHistory, roots: dict[str, Any], path: Path, force: bool) -> str:
    """Write the file for the globals `roots`, with its pickles, and return the report.

    If this raises BadRequest, nothing has been written.
    """
    composed = _compose(history, roots, path.stem)
    definitions = _definitions_of(composed, history)
    source = composed.text + checkpoints.offer_statements(definitions)
    _refuse_leaks(composed, history)
    if f"\nfrom {path.stem} import " in source:
        raise BadRequest(
            f"The notebook has imported some of these definitions from {path.name}, so exporting "
            "would overwrite their source. Run the cells that define them, or export to another "
            "file."
        )
    files = {path.with_name(name): content for name, content in composed.dependencies.files.items()}
    files[path] = source.encode()  # last, so that what it reads is there
    for file in reversed(files):  # so an error names the file that was typed, before any pickle
        if file.is_dir() or not file.parent.is_dir():
            raise BadRequest(f"{file} is a folder, or is in a folder that does not exist.")
        if os.path.lexists(file) and not force:
            raise BadRequest(f"{file} exists. Add --force to replace it.")
    dropped = _defined_in(path) - definitions.keys()
    for file, content in files.items():
        temp.write_atomically(file.resolve(), content)
    if problems := composed.problems.values():
        print_notice(format_listing(f"{path.name} may not work as it is", problems))
    return _report(composed, [*reversed(files)], definitions, dropped)


def _compose(history: DefinitionHistory, roots: dict[str, Any], stem: str) -> ComposedFile:
    """Compose the file, adding definitions until it has all that checkpoints may name."""
    while True:
        composed = composer.compose(history, roots, stem, EXPORT_HEADING, recompute_settings=True)
        definitions = _definitions_of(composed, history)
        held = checkpoints.definitions_in_checkpoints([*definitions.values()], history)
        if held.keys() <= definitions.keys() | roots.keys():
            return composed
        roots = held | roots


def _definitions_of(composed: ComposedFile, history: DefinitionHistory) -> dict[str, Any]:
    return {name: each for name, each in composed.code.items() if history.name_of(each) == name}


def _refuse_leaks(composed: ComposedFile, history: DefinitionHistory) -> None:
    if found := leaks.find_leaks(composed, history.provenance.hints):
        lines = [f"  {name} comes from {', '.join(sorted(each))}" for name, each in found.items()]
        raise BadRequest(
            "Nothing was written, because the file would hold the value of an environment "
            "variable, which may be a secret.\n"
            + "\n".join(lines)
            + (
                "\nThe file cannot compute that global again on import, because a loop, random "
                "numbers or a library call went into it. Add the secret on a line of its own, "
                "after that code, as in cfg['token'] = os.environ['TOKEN']. Or create the value "
                "inside the function that uses it."
            )
        )


def _defined_in(path: Path) -> set[str]:
    """Return the public definitions in an earlier export at this path."""
    if not is_an_export(path):
        return set()
    found = statements.parse_cell(path.read_text("utf-8", "replace")).statements
    return {each.name for each in found if each.is_definition and not each.name.startswith("_")}


def _report(
    composed: ComposedFile, files: list[Path], definitions: Iterable[str], dropped: set[str]
) -> str:
    """Say what was written, and what became of the values that the definitions use."""
    deps = composed.dependencies
    steps = [each.step if isinstance(each, DefinitionRecord) else each for each in deps.inputs]
    steps = sorted((step for step in steps if step.machine_queries), key=lambda step: step.order)
    used = {*deps.final, *definitions}.union(*deps.inputs.values())
    rows = {
        "Definitions": definitions,
        "No longer in the file": sorted(dropped),
        "Computed again on import": [n for step in steps for n in sorted(used & {*step.outputs})],
        "Environment variables that those read": sorted(
            {v for s in steps for v in s.uses.variables} - {ANY_VARIABLE}
        ),
        "Saved with their present values": [each.name for each in composed.frozen],
        "Moved to the device on import": deps.devices,
        "Saved, although they depend on this machine": [
            f"{name} ({_listed(sorted(asked))})"
            for name, step in deps.frozen_from_machine
            if name not in deps.devices and (asked := step.machine_queries - {COMMAND_LINE})
        ],
        "Saved values that hold a local path": [
            f"{each.name} ({path})"
            for each in composed.frozen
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
    """Return whether a text is a path that exists, or an absolute path.

    An absolute path need not exist yet, as that of a checkpoint may not.
    """
    is_absolute = os.path.isabs(text) and len(PurePath(text).parts) > 2 and "\n" not in text
    return is_absolute or (len(text) > 1 and os.path.exists(os.path.expanduser(text)))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
