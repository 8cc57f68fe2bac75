"""LMDB environments, and read transactions on their main database."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import open_files, regions
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for

_WORD = ctypes.sizeof(ctypes.c_void_p)
_MAIN_DATABASE = 1
# A transaction is read from its C struct, so only in releases where that has been tried.
TESTED_RELEASES = frozenset(
    """
    1.2.1 1.3.0 1.4.0 1.4.1 1.5.1 1.6.2 1.7.1 1.7.2 1.7.3 1.7.5 1.8.1
    2.0.0 2.1.0 2.1.1 2.2.0 2.2.1 2.3.0 3.0.0
    """.split()
)
_BEGIN_THERE = (
    "Keep only the lmdb.Environment in the dataset, and call its begin() or open_db() in the "
    "worker."
)


@reducer_for("lmdb:Environment")
def reduce_environment(environment: Any, destination: Destination) -> Reduced:
    options = environment.flags()
    options.update(
        map_size=environment.info()["map_size"],
        max_readers=environment.max_readers(),
        max_dbs=128,  # it cannot be read back, and spare slots cost little
        create=False,
    )
    data = os.path.join(environment.path(), "data.mdb") if options["subdir"] else environment.path()
    return _open, (open_files.FileRef.at(_where_open(data), destination.is_remote), options)


@reducer_for("lmdb:Transaction")
def reduce_transaction(transaction: Any, _destination: Destination) -> Reduced:
    import lmdb

    if lmdb.__version__ not in TESTED_RELEASES or type(transaction).__module__ == "lmdb.cffi":
        reason = f"nbsafeloader does not support the transactions of lmdb {lmdb.__version__}"
        raise SendProblem(reason, _BEGIN_THERE)
    held = _addresses_in(transaction)
    environment = next(filter(None, (_object_at(at, lmdb.Environment) for at in held)), None)
    database = next(filter(None, (_object_at(at, lmdb._Database) for at in reversed(held))), None)
    if environment is None or database is None or not _is_main(database, environment):
        raise SendProblem("it reads a named database, whose name LMDB does not keep", _BEGIN_THERE)
    if transaction.id() != environment.info()["last_txnid"]:
        raise SendProblem("it writes, or reads an older state of the database", _BEGIN_THERE)
    first_key = next(transaction.cursor().iternext(values=False), b"")
    return _begin, (environment, isinstance(first_key, memoryview))


def _is_main(database: Any, environment: Any) -> bool:
    """In its C struct, the database's number follows the pointer to its environment."""
    words = _addresses_in(database)
    return words[words.index(id(environment)) + 1] & 0xFFFFFFFF == _MAIN_DATABASE


def _where_open(data: str) -> str:
    """LMDB remembers the path as it was typed, so look among the files that are open."""
    found = {path for path in open_files.OpenFiles().named(data) if not path.endswith(DELETED)}
    here = os.path.realpath(data)
    if here not in found and len(found) == 1:
        return found.pop()
    if system.lists_open_files and here not in found:
        raise open_files.file_gone()
    return here


def _addresses_in(native: Any) -> list[int]:
    """A transaction has no attribute for its environment, only a pointer in its C struct."""
    count = type(native).__basicsize__ // _WORD
    return list((ctypes.c_size_t * count).from_address(id(native)))[2:]


def _object_at(address: int, kind: type) -> Any:
    """The system reads the address for us, so that a bad one is an error and not a crash."""
    reader, writer = os.pipe()
    try:
        with contextlib.suppress(OSError, ValueError):
            if address > 2**16 and os.write(writer, regions.memory_at(address, 2 * _WORD)):
                header = memoryview(os.read(reader, 2 * _WORD)).cast("P")
                if header[1] == id(kind):
                    return ctypes.cast(address, ctypes.py_object).value
        return None
    finally:
        os.close(reader)
        os.close(writer)


def _open(data: open_files.FileRef, options: dict[str, Any]) -> Any:
    import lmdb

    path = data.verified()
    return lmdb.open(os.path.dirname(path) if options["subdir"] else path, **options)


def _begin(environment: Any, buffers: bool) -> Any:
    return environment.begin(buffers=buffers)
