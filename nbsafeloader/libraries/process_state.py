"""The environment, folder and limits of this process, and where it finds native libraries."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass

from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise FileNotFoundError(
            "The working folder has been deleted, so no process can be spawned in it. "
            "Go to one that exists, with os.chdir()."
        ) from None


def leave_working_folder() -> None:
    """For an interpreter that is about to wait, where it would keep the user from deleting that."""
    if system.locks_working_folder:
        os.chdir(os.path.abspath(os.sep))


def without_library_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What a library sets comes too late for those that are loaded, under fork as well."""
    found: dict[str, str | None] = dict(environment)
    for name, (_, before, after) in list(this_process.set_by_libraries.items()):
        if found.get(name) == after:
            found[name] = before
    return {name: value for name, value in found.items() if value is not None}


def first_changed_variable(one: dict[str, str], other: dict[str, str]) -> str | None:
    return None if one == other else min(name for name, _ in one.items() ^ other.items())


@dataclass(frozen=True)
class ProcessState:
    """Applied before anything else, since libraries read it as they are imported."""

    environment: dict[str, str]
    folder: str
    limits: dict[int, tuple[int, int]]
    cores: set[int] | None
    umask: int | None
    dll_folders: list[str]
    dlls: dict[str, int]

    @classmethod
    def capture(cls, in_background: bool = False) -> ProcessState:
        """Only setting the umask reads it, and the user's code may be making a file."""
        umask = None
        if not in_background:
            os.umask(umask := os.umask(0o077))
        return cls(
            dict(os.environ),
            working_folder(),
            system.limits(),
            system.cores(),
            umask,
            [*this_process.dll_folders],
            {**this_process.dlls},
        )

    def apply(self) -> None:
        if self.umask is not None:
            os.umask(self.umask)
        present = dict(os.environ)
        for name in present.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment.items() - present.items())
        with contextlib.suppress(OSError):  # it has gone since, and a job names the present one too
            os.chdir(self.folder)
        system.read_time_zone()  # an earlier job may have set another
        system.set_limits(self.limits)
        if self.cores:
            system.set_cores(self.cores)
        self._find_dlls()

    def _find_dlls(self) -> None:
        """If one has gone since, the import that needs it will say so."""
        for folder in self.dll_folders:
            if folder not in this_process.dll_folders:
                with contextlib.suppress(OSError):
                    vars(os)["add_dll_directory"](folder)  # only Windows has it
                    this_process.dll_folders[folder] = None
        for path, mode in self.dlls.items():
            if this_process.dlls.get(path) != mode:
                with contextlib.suppress(OSError):
                    ctypes.CDLL(path, mode)
                    this_process.dlls[path] = mode
