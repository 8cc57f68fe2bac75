"""Find values of the environment among those that an export would freeze."""

from __future__ import annotations

import os
import re

from nbsafeloader.cells.composer import Composition
from nbsafeloader.cells.provenance import SHORTEST_SECRET, Provenance
from nbsafeloader.cells.uses import ANY_VARIABLE

_NAME_OF_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CRED|AUTH", re.IGNORECASE)


def found_in(composition: Composition, provenance: Provenance) -> dict[str, set[str]]:
    """For each global that would leak, the variables."""
    leaks: dict[str, set[str]] = {}
    folders: dict[str, dict[str, str]] = {}
    for name, step in composition.needs.unrepeated:
        for variable, value in step.variables.items():
            if os.path.exists(value):  # what was read from there is data, if it lacks the path
                folders.setdefault(name, {})[value] = variable
            else:
                leaks.setdefault(name, set()).add(variable)
    suspects = _suspects(provenance)
    for frozen in composition.frozen:
        content = (
            composition.needs.files[frozen.file]
            if frozen.file
            else frozen.text.encode(errors="replace")
        )
        for value, variable in (suspects | folders.get(frozen.name, {})).items():
            if any(form in content for form in _forms_of(value)):
                leaks.setdefault(frozen.name, set()).add(variable)
    return {name: (found - {ANY_VARIABLE}) or found for name, found in leaks.items()}


def _suspects(provenance: Provenance) -> dict[str, str]:
    """A library may have read any variable. Most values are too ordinary to show that it has."""

    def is_telling(name: str, value: str) -> bool:
        is_a_word = re.fullmatch(r"[A-Za-z_-]+", value)
        is_a_path = any(map(os.path.exists, value.split(os.pathsep)))
        return not is_a_path and (not is_a_word or bool(_NAME_OF_A_SECRET.search(name)))

    found = {value: name for name, value in os.environ.items() if is_telling(name, value)}
    return {
        value: name
        for value, name in (found | provenance.variables_read).items()
        if len(value) >= SHORTEST_SECRET and not any(value in text for text in provenance.typed)
    }


def _forms_of(value: str) -> set[bytes]:
    """As a pickle, a literal and an array of text hold it."""
    escaped = repr(value)[1:-1], repr(os.fsencode(value))[2:-1]
    wide = value.encode("utf-32-le", "replace")
    return {wide, *(text.encode(errors="replace") for text in (value, *escaped))}
