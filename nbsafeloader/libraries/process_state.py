"""Sends a child the environment, working folder, limits and native libraries of its parent.

A fork would inherit these, but a warm interpreter was started before they last changed.
"""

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
    """Leave the folder before an interpreter idles, if the system would bar deleting it."""
    if system.locks_working_folder:
        os.chdir(os.path.abspath(os.sep))


def without_library_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment as it was before libraries set variables in it.

    Such a variable comes too late for the libraries that are loaded, under fork as well.
    """
    found: dict[str, str | None] = dict(environment)
    for name, (_, before, after) in list(this_process.set_by_libraries.items()):
        if found.get(name) == after:
            found[name] = before
    return {name: value for name, value in found.items() if value is not None}


def first_changed_variable(one: dict[str, str], other: dict[str, str]) -> str | None:
    """Return the name of a variable in which two environments differ, or None."""
    return None if one == other else min(name for name, _ in one.items() ^ other.items())


@dataclass(frozen=True)
class ProcessState:
    """A child applies this before all else, since libraries read it as they are imported."""

    environment: dict[str, str]
    folder: str
    limits: dict[int, tuple[int, int]]
    cores: set[int] | None
    umask: int | None
    dll_folders: list[str]
    dlls: dict[str, int]

    @classmethod
    def capture(cls, in_background: bool = False) -> ProcessState:
        """Read this process's state.

        `in_background` leaves out the umask. It can only be read by setting it, and the user's code
        may be creating a file at that moment.
        """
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
        # If the folder has been deleted since, the job's own state names the present one.
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        system.read_time_zone()  # an earlier job may have set another
        system.set_limits(self.limits)
        if self.cores:
            system.set_cores(self.cores)
        self._load_dlls()

    def _load_dlls(self) -> None:
        """Add the DLL folders and load the DLLs. If one has gone, its library's import says so."""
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
