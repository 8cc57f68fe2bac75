"""Reducers for h5py's files, groups and datasets, which a child opens again for reading."""

from __future__ import annotations

import operator
from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.pickle_steps import FallibleCallOnLoad, Reduced
from nbsafeloader.memory import open_files
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for


@reducer_for("h5py:File")
def reduce_file(file: Any, destination: Destination) -> Reduced:
    if not file:
        raise errors.closed_handle_problem()
    key = "hdf5", file.id.fileno
    if key not in destination.scratch:  # every .file is a new object for the same open file
        if file.mode != "r":
            file.flush()
        if file.driver not in ("sec2", "windows"):
            raise SendProblem(f"it uses the {file.driver!r} driver")
        path = open_files.path_of(file.id.get_vfd_handle(), file.filename)
        if path is None:
            raise open_files.file_gone()
        _, slots, size, policy = file.id.get_access_plist().get_cache()
        options = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": policy}
        options["swmr"] = file.mode == "r" and file.swmr_mode
        if file.mode != "r":
            options["locking"] = False  # the parent holds the writer's lock
        destination.scratch[key] = FallibleCallOnLoad(
            _open, open_files.FileRef.at(path, destination.is_remote), options
        )
    return _require_open, (destination.scratch[key],)


@reducer_for("h5py:Group", "h5py:Dataset", "h5py:Datatype")
def reduce_member(member: Any, _destination: Destination) -> Reduced:
    if not member:
        raise SendProblem("its file is closed", "Open the file again.")
    if member.name is None:
        raise SendProblem("it has no name in its file")
    return operator.getitem, (member.file, member.name)


def _require_open(file: Any) -> Any:
    bool(file)  # if this is a placeholder it raises, and is replaced by one that names h5py.File
    return file


def _open(file: open_files.FileRef, options: dict[str, Any]) -> Any:
    import h5py

    try:
        return h5py.File(file.verified(), "r", **options)
    except PermissionError:
        if "locking" not in options:
            raise
        raise SendProblem(
            "it is open for writing, and on Windows its lock keeps other processes from reading",
            "Close it and open it for reading, or open it with locking=False.",
        ) from None
