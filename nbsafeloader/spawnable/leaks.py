"""Find the values of environment variables, which may be secrets, among what an export freezes.

There are two sources. provenance.py traced which variables went into each global. But a library may
read a variable unseen, so the frozen text and pickles are also searched for the values.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile

from nbsafeloader.spawnable.composer import ComposedFile, FrozenValue
from nbsafeloader.spawnable.provenance import SHORTEST_SECRET, ExportHints
from nbsafeloader.spawnable.uses import ANY_VARIABLE

_NAME_OF_A_SECRET = re.compile("KEY|TOKEN(?!IZ)|SECRET|PASS|CRED|AUTH|(^|_)PIN$", re.IGNORECASE)
_SHORT_SECRET_LENGTHS = range(4, SHORTEST_SECRET)
_NAME_OF_A_SYSTEM_FOLDER = re.compile("HOME|CACHE|APPDATA|PWD|PREFIX|PYTHON|^PATH$")


def find_leaks(composed: ComposedFile, hints: ExportHints) -> dict[str, set[str]]:
    """Return, for each global that would leak any, the names of the variables."""
    leaks: dict[str, set[str]] = {}
    traced_paths: dict[str, dict[str, str]] = {}
    for name, step in composed.dependencies.frozen_from_machine:
        for variable, value in step.variables.items():
            if os.path.exists(value):  # what was read from there is data, unless it has the path
                traced_paths.setdefault(name, {})[value] = variable
            else:
                leaks.setdefault(name, set()).add(variable)
    suspects = _suspects(hints)
    for frozen in composed.frozen:
        pickled = composed.dependencies.files.get(frozen.file or "")
        paths = traced_paths.get(re.split(r"\W", frozen.name)[0], {})
        if found := _search(frozen, pickled, suspects | paths, hints):
            leaks.setdefault(frozen.name, set()).update(found)
    return {name: (found - {ANY_VARIABLE}) or found for name, found in leaks.items()}


def _search(
    frozen: FrozenValue, pickled: bytes | None, suspects: dict[str, str], hints: ExportHints
) -> set[str]:
    """Return the variables whose values a frozen value holds, whole or in part."""
    content, texts = pickled or frozen.text.encode(errors="replace"), frozen.texts()
    # A short secret would be found by chance inside other text, so it must be a whole string.
    found = {
        variable
        for variable, value in os.environ.items()
        if _NAME_OF_A_SECRET.search(variable)
        and len(value) in _SHORT_SECRET_LENGTHS
        and value in texts
    }
    pieces = [text for text in texts if _is_distinctive(text) and not hints.was_typed(text)]
    for value, variable in suspects.items():
        holds_a_piece = not _is_a_path(value) and any(piece in value for piece in pieces)
        if holds_a_piece or any(form in content for form in _forms_of(value)):
            found.add(variable)
    return found


def _suspects(hints: ExportHints) -> dict[str, str]:
    """Return the values to search for, each with the name of its variable.

    A library may have read any variable, but some values are so ordinary that a match means
    nothing.
    """
    found = {
        value: name
        for name, value in os.environ.items()
        if _NAME_OF_A_SECRET.search(name)
        or (_is_distinctive(value) and not _is_system_folder(name, value))
    }
    return {
        value: name
        for value, name in (found | hints.variables_read).items()
        if len(value) >= SHORTEST_SECRET and not hints.was_typed(value)
    }


def _is_distinctive(text: str) -> bool:
    """Return whether a text is too long and unlike a word to appear by chance."""
    return len(text) >= SHORTEST_SECRET and not re.fullmatch(r"[A-Za-z_-]+", text)


def _is_a_path(value: str) -> bool:
    return any(map(os.path.exists, value.split(os.pathsep)))


def _is_system_folder(name: str, value: str) -> bool:
    """Return whether a variable names a folder such as HOME, with which many paths begin.

    They do so whether or not anything has read the variable.
    """
    usual = os.getcwd(), os.path.expanduser("~"), sys.prefix, tempfile.gettempdir()
    is_usual = _NAME_OF_A_SYSTEM_FOLDER.search(name) or any(
        each.startswith(value) for each in usual
    )
    return bool(is_usual) and _is_a_path(value)


def _forms_of(value: str) -> set[bytes]:
    """Return the value's bytes as a pickle, a literal or a NumPy array of text would hold them."""
    escaped = repr(value)[1:-1], repr(os.fsencode(value))[2:-1]
    wide = value.encode("utf-32-le", "replace")
    return {wide, *(text.encode(errors="replace") for text in (value, *escaped))}
