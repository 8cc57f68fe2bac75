"""Reducers for LMDB environments, and for read transactions on their main database.

A child opens the environment again, and begins a transaction of its own.
"""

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
# Datasets often keep a transaction, as in `self.txn = lmdb.open(path).begin()`. No public interface
# leads from one to its environment or database: it has no such attribute, the garbage collector
# does not see into it, and `begin` belongs to a C type that cannot be patched. So the two pointers
# are read from its C struct, but only in releases where that has been tested.
TESTED_RELEASES = frozenset(
    """
    1.2.1 1.3.0 1.4.0 1.4.1 1.5.1 1.6.2 1.7.1 1.7.2 1.7.3 1.7.5 1.8.1
    2.0.0 2.1.0 2.1.1 2.2.0 2.2.1 2.3.0 3.0.0
    """.split()
)
_BEGIN_IN_WORKER = (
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
    file = open_files.FileRef.at(_find_open_path(data), destination.is_remote)
    return _open_environment, (file, options)


def _find_open_path(data: str) -> str:
    """Return the full path of the data file. LMDB keeps it as typed, which may be relative."""
    found = {path for path in open_files.OpenFiles().named(data) if not path.endswith(DELETED)}
    here = os.path.realpath(data)
    if here not in found and len(found) == 1:
        return found.pop()
    if system.lists_open_files and here not in found:
        raise open_files.file_gone()
    return here


def _open_environment(data: open_files.FileRef, options: dict[str, Any]) -> Any:
    import lmdb

    path = data.verified()
    return lmdb.open(os.path.dirname(path) if options["subdir"] else path, **options)


@reducer_for("lmdb:Transaction")
def reduce_transaction(transaction: Any, _destination: Destination) -> Reduced:
    import lmdb

    if lmdb.__version__ not in TESTED_RELEASES or type(transaction).__module__ == "lmdb.cffi":
        reason = f"nbsafeloader does not support the transactions of lmdb {lmdb.__version__}"
        raise SendProblem(reason, _BEGIN_IN_WORKER)
    words = _struct_words(transaction)
    environment = next(filter(None, (_object_at(at, lmdb.Environment) for at in words)), None)
    database = next(filter(None, (_object_at(at, lmdb._Database) for at in reversed(words))), None)
    if environment is None or database is None or not _is_main_database(database, environment):
        raise SendProblem(
            "it reads a named database, whose name LMDB does not keep", _BEGIN_IN_WORKER
        )
    if transaction.id() != environment.info()["last_txnid"]:
        raise SendProblem("it writes, or reads an older state of the database", _BEGIN_IN_WORKER)
    first_key = next(transaction.cursor().iternext(values=False), b"")
    return _begin, (environment, isinstance(first_key, memoryview))


def _begin(environment: Any, buffers: bool) -> Any:
    return environment.begin(buffers=buffers)


def _is_main_database(database: Any, environment: Any) -> bool:
    """Check the database's number, which its C struct has after the pointer to its environment."""
    words = _struct_words(database)
    return words[words.index(id(environment)) + 1] & 0xFFFFFFFF == _MAIN_DATABASE


def _struct_words(native: Any) -> list[int]:
    """Return the pointer-sized words of an object's C struct, after its count and type."""
    count = type(native).__basicsize__ // _WORD
    return list((ctypes.c_size_t * count).from_address(id(native)))[2:]


def _object_at(address: int, kind: type) -> Any:
    """Return the object at `address` if its type is `kind`, and otherwise None.

    Its header is read by writing it to a pipe, so that a bad address is an error and not a crash.
    """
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
