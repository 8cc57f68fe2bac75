"""Which changes to the environment make an interpreter that has been kept untrue."""

from __future__ import annotations

import collections
import os
from collections.abc import Mapping

from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.protocol import Reads

# Read once, when a process starts or a library loads, so a change needs a new process.
_READ_AT_START = tuple(
    """
    OMP_ MKL_ OPENBLAS_ BLIS_ VECLIB_ NUMEXPR_ KMP_ GOMP_ NUMBA_ OPENCV_ RAYON_ ATEN_
    CUDA_ NVIDIA_ HIP_ ROCR_ PYTORCH_ TORCH_ LD_ DYLD_ MALLOC_ PYTHON LC_ LANG TZ
    """.split()
)


def read_at_start(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_READ_AT_START) and name != "PYTHONHASHSEED"
    }


def as_the_user_set(environment: Mapping[str, str]) -> dict[str, str]:
    """What an import sets comes too late for libraries that are loaded, under fork as well."""
    found: dict[str, str | None] = dict(environment)
    for name, (before, after) in list(this_process.set_by_imports.items()):
        if found.get(name) == after:
            found[name] = before
    return {name: value for name, value in found.items() if value is not None}


def first_difference(one: dict[str, str], other: dict[str, str]) -> str | None:
    return None if one == other else min(name for name, _ in one.items() ^ other.items())


class Premises:
    """What the reference's imports have read, as this process had it when it asked for them."""

    def __init__(self, folder: str) -> None:
        self._asked = collections.deque[tuple[Mapping[str, str], dict[str, str]]]()
        self._variables: dict[str, str | None] = {}
        self._scanned: dict[str, dict[str, str]] = {}  # by prefix
        self._folder, self._was_folder_read = folder, False

    def note_question(self) -> None:
        self._asked.append((dict(os.environ), as_the_user_set(os.environ)))

    def note_answer(self, reads: Reads) -> None:
        environment, chosen = self._asked.popleft()
        for name in reads.variables:
            stored_as = os.environ.decodekey(os.environ.encodekey(name))  # Windows has capitals
            self._variables.setdefault(name, environment.get(stored_as))
        for prefix in reads.prefixes:
            self._scanned.setdefault(prefix, _beginning_with(prefix, chosen))
        self._was_folder_read |= reads.folder

    def changed(self) -> str | None:
        """One that has, in words."""
        names = [name for name, was in self._variables.items() if os.environ.get(name) != was]
        chosen = as_the_user_set(os.environ) if self._scanned else {}
        for prefix, was in self._scanned.items():
            names += filter(None, [first_difference(was, _beginning_with(prefix, chosen))])
        if names:
            return f"the variable {names[0]}"
        return (
            "the working folder" if self._was_folder_read and os.getcwd() != self._folder else None
        )


def _beginning_with(prefix: str, environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(prefix)}
