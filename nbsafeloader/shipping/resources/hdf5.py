"""h5py files, groups and datasets, opened again for reading."""

from __future__ import annotations

import operator
from typing import Any

from nbsafeloader.objects.steps import Reduced, RiskyCall
from nbsafeloader.shipping import filerefs
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.standins import CannotTravel


@reduces("h5py:File")
def reduce_file(file: Any, pickler: Pickler) -> Reduced:
    if not file:
        raise CannotTravel("it is closed", "Open it again.")
    key = "hdf5", file.id.fileno
    if key not in pickler.scratch:  # every .file is a new object for the same open file
        if file.mode != "r":
            file.flush()
        if file.driver not in ("sec2", "windows"):
            raise CannotTravel(f"it uses the {file.driver!r} driver")
        path = filerefs.path_of(file.id.get_vfd_handle(), file.filename)
        if path is None:
            raise filerefs.GONE
        _, slots, size, policy = file.id.get_access_plist().get_cache()
        options = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": policy}
        options["swmr"] = file.mode == "r" and file.swmr_mode
        if file.mode != "r":
            options["locking"] = False  # the notebook holds the writer's lock
        pickler.scratch[key] = RiskyCall(_open, filerefs.FileRef.at(path, pickler), options)
    return _same, (pickler.scratch[key],)


@reduces("h5py:Group", "h5py:Dataset", "h5py:Datatype")
def reduce_member(member: Any, _pickler: Pickler) -> Reduced:
    if not member:
        raise CannotTravel("its file is closed", "Open the file again.")
    if member.name is None:
        raise CannotTravel("it has no name in its file")
    return operator.getitem, (member.file, member.name)


def _same(file: Any) -> Any:
    bool(file)  # a stand-in trips here, and so gets this type's name
    return file


def _open(file: filerefs.FileRef, options: dict[str, Any]) -> Any:
    import h5py

    return h5py.File(file.verified(), "r", **options)
