"""What imports have read of their surroundings. When that changes, a new import would differ."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.objects import origins
from nbsafeloader.shipping.state.process import ProcessState, as_the_user_set, working_folder
from nbsafeloader.shipping.state.versions import first_changed

# Read once, when a process starts or a library loads, so a change needs a new process. CUDA reads
# its own as it starts, which no idle interpreter has, but just counting GPUs fixes which it sees.
READ_AT_START = tuple(
    """
    OMP_ MKL_ OPENBLAS_ BLIS_ VECLIB_ NUMEXPR_ KMP_ GOMP_ NUMBA_ OPENCV_ RAYON_ ATEN_
    CUDA_VISIBLE_DEVICES NVIDIA_ HIP_ ROCR_ PYTORCH_ TORCH_ LD_ DYLD_ MALLOC_ PYTHON LC_ LANG TZ
    """.split()
)


def read_at_start(environment: Mapping[str, str]) -> dict[str, str]:
    """Those of the user's variables that only a new process would take up."""
    return {
        name: value
        for name, value in as_the_user_set(environment).items()
        if name.startswith(READ_AT_START) and name != "PYTHONHASHSEED"
    }


def shell() -> tuple[str, str, bool] | None:
    """This process's, as `jupyter.lookalike` takes it. Imports ask for it."""
    found = origins.look_up("IPython.core.interactiveshell", "InteractiveShell._instance")
    return (
        (type(found).__module__, type(found).__name__, hasattr(found, "kernel")) if found else None
    )


@dataclass
class Reads:
    """What some imports have read."""

    variables: set[str] = field(default_factory=set)  # of the environment, by name
    prefixes: set[str] = field(default_factory=set)  # and all that begin with one of these
    folder: bool = False  # the working one
    files: dict[str, Any] = field(default_factory=dict)  # outside libraries, each with its stamp
    # With those inside libraries, and those only seen to exist, for a baseline on disk.
    paths: set[str] = field(default_factory=set, compare=False)


@dataclass(frozen=True)
class ImportEnvironment:
    """The same, with the values that the imports were given.

    Variables that a library sets count too: a child has them before it imports anything.
    """

    variables: dict[str, str | None]
    prefixes: tuple[str, ...]  # no other variable began with one of these
    folder: str | None
    files: dict[str, Any]

    @classmethod
    def of(cls, reads: Reads, state: ProcessState) -> ImportEnvironment:
        given, prefixes = state.environment, tuple(reads.prefixes)
        # Windows keeps names in capitals.
        names = [os.environ.decodekey(os.environ.encodekey(name)) for name in reads.variables]
        names += (name for name in given if name.startswith(prefixes))
        folder = state.folder if reads.folder else None
        return cls({name: given.get(name) for name in names}, prefixes, folder, reads.files)


def first_change(
    environments: Sequence[ImportEnvironment], state: ProcessState | None = None
) -> str | None:
    """Why the imports would differ under `state`, or else in this process as it is now."""
    now, folder = (
        (state.environment, state.folder) if state else (dict(os.environ), working_folder())
    )
    names = list[str]()
    for each in environments:
        names += (name for name, was in each.variables.items() if now.get(name) != was)
        if each.prefixes:
            names += (n for n in now.keys() - each.variables.keys() if n.startswith(each.prefixes))
    if not names and all(each.folder in (None, folder) for each in environments):
        return None
    what = f"the environment variable {min(names)}" if names else "the working folder"
    return f"{what} has changed, and a library reads it as it is imported"


def first_changed_file(environments: Sequence[ImportEnvironment]) -> str | None:
    return next(filter(None, (first_changed(each.files) for each in environments)), None)
