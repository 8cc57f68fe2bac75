"""Write definitions as a file that stands alone, and say what became of the values they use."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from nbsafeloader.base import temp
from nbsafeloader.base.errors import say
from nbsafeloader.cells import checkpoints, composer, leaks, statements
from nbsafeloader.cells.composer import Composition, Frozen
from nbsafeloader.cells.history import DefinitionHistory
from nbsafeloader.cells.needs import BUILD_IT_THERE
from nbsafeloader.cells.spawnable import BadRequest
from nbsafeloader.cells.steps import Step
from nbsafeloader.cells.uses import ANY_VARIABLE
from nbsafeloader.objects import paths

_SEARCHED_PARTS = 300


def export(history: DefinitionHistory, roots: dict[str, Any], path: Path, force: bool) -> str:
    """Returns the report. If it raises BadRequest, nothing has been written."""
    composition = _compose(history, roots, path.stem)
    definitions = _definitions_of(composition, history)
    source = composition.source + checkpoints.offers(definitions)
    _refuse_leaks(composition, history)
    if f"\nfrom {path.stem} import " in source:
        raise BadRequest(
            f"The notebook has imported some of these from {path.name}, so that file cannot be "
            "written from them. Run the cells that define them, or choose another name."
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
    for text in composition.problems.values():
        say(f"in {path.name}, {text}")
    return _report(composition, reversed(files), definitions, dropped)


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
        lines = [f"  {name} comes from {_listed(sorted(each))}" for name, each in found.items()]
        raise BadRequest(
            "Nothing was written, because the file would hold a value of the environment, which "
            "may be a secret.\n" + "\n".join(lines) + "\n"
            f"The exported file cannot run the code that made it. {BUILD_IT_THERE}"
        )


def _defined_in(path: Path) -> set[str]:
    """By an earlier export."""
    if not checkpoints.is_an_export(path):
        return set()
    found = statements.parse(path.read_text("utf-8", "replace")).statements
    return {each.name for each in found if each.is_definition and not each.name.startswith("_")}


def _report(
    composition: Composition, files: Iterable[Path], definitions: Iterable[str], dropped: set[str]
) -> str:
    steps = sorted(
        (s for s in composition.needs.inputs if isinstance(s, Step)), key=lambda s: s.order
    )
    asked = {
        name: step.questions
        for name, step in composition.needs.unrepeated
        if name not in composition.needs.devices
    }
    rows = {
        "Definitions": definitions,
        "No longer in the file": sorted(dropped),
        "Worked out again on import": [name for step in steps for name in sorted(step.results)],
        "Variables to set for that": sorted(
            {v for s in steps for v in s.uses.variables} - {ANY_VARIABLE}
        ),
        "Frozen as they are now": [each.name for each in composition.frozen],
        "Moved to the device on import": composition.needs.devices,
        "Frozen, but computed from this machine's answers": [
            f"{name} ({_listed(sorted(questions))})" for name, questions in asked.items()
        ],
        "Local paths among the frozen": [
            f"{each.name} ({found})"
            for each in composition.frozen
            if (found := _local_path_in(each))
        ],
    }
    lines = (f"  {title}: {_listed(names)}" for title, names in rows.items() if names)
    return "\n".join([f"Wrote {_listed(map(str, files))}", *lines])


def _local_path_in(frozen: Frozen) -> str | None:
    if frozen.file:
        parts = paths.nearby({"": frozen.value}, _SEARCHED_PARTS, through_code=False)
        parts += [
            held
            for part in parts
            for _, held in paths.few_parts(part, _SEARCHED_PARTS) or paths.all_parts(part, 10)
        ]
    else:
        parts = [
            each.value
            for each in ast.walk(ast.parse(frozen.text))
            if isinstance(each, ast.Constant)
        ]
    texts = (str(part) for part in parts if issubclass(type(part), str | PurePath))
    return next((text for text in texts if _is_a_local_path(text)), None)


def _is_a_local_path(text: str) -> bool:
    """An absolute path need not exist yet, as that of a checkpoint may not."""
    is_absolute = os.path.isabs(text) and len(PurePath(text).parts) > 2 and "\n" not in text
    return is_absolute or (len(text) > 1 and os.path.exists(os.path.expanduser(text)))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
