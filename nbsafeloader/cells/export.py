"""Write definitions as a file that stands alone."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from nbsafeloader.base import temp
from nbsafeloader.base.errors import listing, say
from nbsafeloader.cells import checkpoints, composer, leaks, report, statements
from nbsafeloader.cells.composer import Composition
from nbsafeloader.cells.history import DefinitionHistory
from nbsafeloader.cells.spawnable import BadRequest


def export(history: DefinitionHistory, roots: dict[str, Any], path: Path, force: bool) -> str:
    """Returns the report. If it raises BadRequest, nothing has been written."""
    composition = _compose(history, roots, path.stem)
    definitions = _definitions_of(composition, history)
    source = composition.source + checkpoints.offers(definitions)
    _refuse_leaks(composition, history)
    if f"\nfrom {path.stem} import " in source:
        raise BadRequest(
            f"The notebook has imported some of these definitions from {path.name}, so exporting "
            "would overwrite their source. Run the cells that define them, or export to another "
            "file."
        )
    files = {path.with_name(name): content for name, content in composition.needs.files.items()}
    files[path] = source.encode()  # last, so that what it reads is there
    for file in files:
        if file.is_dir() or not file.parent.is_dir():
            raise BadRequest(f"{file} is a folder, or is in a folder that does not exist.")
        if os.path.lexists(file) and not force:
            raise BadRequest(f"{file} exists. Add --force to replace it.")
    dropped = _defined_in(path) - definitions.keys()
    for file, content in files.items():
        temp.write_atomically(file.resolve(), content)
    if problems := listing(f"{path.name} may not work as it is", composition.problems.values()):
        say(problems)
    return report.text(composition, [*reversed(files)], definitions, dropped)


def _compose(history: DefinitionHistory, roots: dict[str, Any], stem: str) -> Composition:
    while True:
        composition = composer.compose(history, roots, stem, checkpoints.HEADING, asks_again=True)
        definitions = _definitions_of(composition, history)
        held = checkpoints.held_beside([*definitions.values()], history)
        if held.keys() <= definitions.keys() | roots.keys():
            return composition
        roots = held | roots


def _definitions_of(composition: Composition, history: DefinitionHistory) -> dict[str, Any]:
    return {name: each for name, each in composition.code.items() if history.name_of(each) == name}


def _refuse_leaks(composition: Composition, history: DefinitionHistory) -> None:
    if found := leaks.found_in(composition, history.provenance):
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
    """By an earlier export."""
    if not checkpoints.is_an_export(path):
        return set()
    found = statements.parse(path.read_text("utf-8", "replace")).statements
    return {each.name for each in found if each.is_definition and not each.name.startswith("_")}
