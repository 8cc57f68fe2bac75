"""Which changes to the environment make an interpreter that has been kept untrue."""

from __future__ import annotations

import collections
import os
from collections.abc import Mapping

from nbsafeloader.processes.protocol import Reads
from nbsafeloader.shipping.state.process import ProcessState, as_the_user_set, working_folder
from nbsafeloader.shipping.state.versions import first_changed

# Read once, when a process starts or a library loads, so a change needs a new process.
_READ_AT_START = tuple(
    """
    OMP_ MKL_ OPENBLAS_ BLIS_ VECLIB_ NUMEXPR_ KMP_ GOMP_ NUMBA_ OPENCV_ RAYON_ ATEN_
    CUDA_ NVIDIA_ HIP_ ROCR_ PYTORCH_ TORCH_ LD_ DYLD_ MALLOC_ PYTHON LC_ LANG TZ
    """.split()
)


def read_at_start(environment: Mapping[str, str]) -> dict[str, str]:
    """Those of the user's variables that only a new process would take up."""
    return {
        name: value
        for name, value in as_the_user_set(environment).items()
        if name.startswith(_READ_AT_START) and name != "PYTHONHASHSEED"
    }


class Premises:
    """What the reference's imports have read, with the values that it was given for them.

    Variables that a library sets count too: a child has them before it imports anything.
    The listener notes the answers. Other callers hold `Supervisor.starting`.
    """

    def __init__(self) -> None:
        self._asked = collections.deque[ProcessState]()
        self._heard = collections.deque[tuple[ProcessState, Reads]]()
        self._variables: set[tuple[str, str | None]] = set()
        self._scanned: set[tuple[str, frozenset[tuple[str, str]]]] = set()  # by prefix
        self._folders: set[str] = set()
        self._files: dict[str, object] = {}

    def note_question(self, state: ProcessState) -> None:
        self._asked.append(state)

    def note_answer(self, reads: Reads) -> None:
        self._heard.append((self._asked.popleft(), reads))

    def changed(self) -> str | None:
        """One that is no longer so in this process, in words."""
        while self._heard:
            self._take_in(*self._heard[0])
            self._heard.popleft()  # only now, in case we are interrupted
        now = dict(os.environ)
        names = [name for name, was in self._variables if now.get(name) != was]
        for prefix, were in self._scanned:
            names += (name for name, _ in were ^ _beginning_with(prefix, now))
        if names:
            return f"the variable {min(names)}"
        return "the working folder" if self._folders - {working_folder()} else None

    def changed_file(self) -> str | None:
        """Asked once for each start, after `changed`, since a file may never stop changing."""
        return first_changed(self._files)

    def _take_in(self, state: ProcessState, reads: Reads) -> None:
        environment = state.environment
        for name in reads.variables:
            stored_as = os.environ.decodekey(os.environ.encodekey(name))  # Windows has capitals
            self._variables.add((stored_as, environment.get(stored_as)))
        self._scanned.update((each, _beginning_with(each, environment)) for each in reads.prefixes)
        self._files = {**reads.files, **self._files}
        if reads.folder:
            self._folders.add(state.folder)


def _beginning_with(prefix: str, environment: dict[str, str]) -> frozenset[tuple[str, str]]:
    return frozenset(each for each in environment.items() if each[0].startswith(prefix))
