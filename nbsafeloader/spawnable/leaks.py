"""Find values of the environment among those that an export would freeze."""

from __future__ import annotations

import os
import re
import sys
import tempfile

from nbsafeloader.spawnable.composer import ComposedFile
from nbsafeloader.spawnable.provenance import SHORTEST_SECRET, Provenance
from nbsafeloader.spawnable.uses import ANY_VARIABLE

_NAME_OF_A_SECRET = re.compile("KEY|TOKEN(?!IZ)|SECRET|PASS|CRED|AUTH|(^|_)PIN$", re.IGNORECASE)
_SHORT = range(4, SHORTEST_SECRET)
_NAME_OF_A_SYSTEM_FOLDER = re.compile("HOME|CACHE|APPDATA|PWD|PREFIX|PYTHON|^PATH$")


def find_leaks(composition: ComposedFile, provenance: Provenance) -> dict[str, set[str]]:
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
        content = composition.needs.files.get(frozen.file or "") or frozen.text.encode(
            errors="replace"
        )
        own = folders.get(re.split(r"\W", frozen.name)[0], {})
        texts = frozen.texts()
        for variable, value in os.environ.items():  # too short to search for, so it must be whole
            if _NAME_OF_A_SECRET.search(variable) and len(value) in _SHORT and value in texts:
                leaks.setdefault(frozen.name, set()).add(variable)
        pieces = [t for t in texts if _is_telling(t) and not _is_typed(t, provenance)]
        for value, variable in (suspects | own).items():
            is_cut_from_it = not _is_a_path(value) and any(piece in value for piece in pieces)
            if is_cut_from_it or any(form in content for form in _forms_of(value)):
                leaks.setdefault(frozen.name, set()).add(variable)
    return {name: (found - {ANY_VARIABLE}) or found for name, found in leaks.items()}


def _suspects(provenance: Provenance) -> dict[str, str]:
    """Names by value. A library may have read any variable, but some are too ordinary to tell."""
    found = {
        value: name
        for name, value in os.environ.items()
        if _NAME_OF_A_SECRET.search(name)
        or (_is_telling(value) and not _is_the_systems(name, value))
    }
    return {
        value: name
        for value, name in (found | provenance.variables_read).items()
        if len(value) >= SHORTEST_SECRET and not _is_typed(value, provenance)
    }


def _is_telling(text: str) -> bool:
    return len(text) >= SHORTEST_SECRET and not re.fullmatch(r"[A-Za-z_-]+", text)


def _is_typed(text: str, provenance: Provenance) -> bool:
    return any(text in typed for typed in provenance.typed)


def _is_a_path(value: str) -> bool:
    return any(map(os.path.exists, value.split(os.pathsep)))


def _is_the_systems(name: str, value: str) -> bool:
    """A folder that other paths begin with, whether or not anything has read its variable."""
    usual = os.getcwd(), os.path.expanduser("~"), sys.prefix, tempfile.gettempdir()
    is_usual = _NAME_OF_A_SYSTEM_FOLDER.search(name) or any(
        each.startswith(value) for each in usual
    )
    return bool(is_usual) and _is_a_path(value)


def _forms_of(value: str) -> set[bytes]:
    """As a pickle, a literal and an array of text hold it."""
    escaped = repr(value)[1:-1], repr(os.fsencode(value))[2:-1]
    wide = value.encode("utf-32-le", "replace")
    return {wide, *(text.encode(errors="replace") for text in (value, *escaped))}
