"""Which changes to the environment make an interpreter that has been kept untrue."""

from __future__ import annotations

from collections.abc import Mapping

from nbsafeloader.base.this_process import this_process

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
