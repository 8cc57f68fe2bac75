"""Connections stay behind. A child makes its own, unless that would lose something."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.memory.filerefs import FileRef
from nbsafeloader.objects import origins
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.resources import sqlite
from nbsafeloader.shipping.resources.sqlalchemy.kinds import is_a


def pool_without_any(pool: Any, destination: Destination) -> dict[str, Any]:
    held = {**vars(pool), **vars(pool.recreate()), "dispatch": pool.dispatch}
    record, has_only_one = held.pop("connection", None), True  # a StaticPool's
    if is_a(pool, "pool:SingletonThreadPool"):
        record = getattr(pool._conn, "current", lambda: None)()
    elif is_a(pool, "pool:QueuePool"):
        record, has_only_one = next(iter(getattr(pool._pool, "queue", ())), None), False
    held["_invoke_creator"] = connect = pool._invoke_creator
    if (connection := record and record.dbapi_connection) is None:
        return held
    if path := _sqlite_file(connection):
        held["_invoke_creator"] = _Connect(connect, FileRef.at(path, destination.is_remote))
    elif has_only_one or path is not None:  # the database may exist only in that connection
        held["_invoke_creator"] = _Connect(connect, None, connection)
    return held


def _sqlite_file(connection: Any) -> str | None:
    """Empty for a database in memory, and None for another driver's."""
    if not isinstance(connection, origins.look_up("sqlite3", "Connection") or ()):
        return None
    cursor = connection.cursor()
    cursor.row_factory = None
    path = cursor.execute("pragma database_list").fetchall()[0][2]
    return sqlite.file_or_nothing(os.fsdecode(path))


def refuse_shared_memory(url: Any) -> None:
    text = url.render_as_string()
    is_named = "cache=shared" in text and "memory" in text
    if url.get_backend_name() == "sqlite" and (is_named or "vfs=memdb" in text):
        raise Obstacle(
            "its database is in memory that several connections share",
            "Keep the database in a file. Or create and fill it through "
            "create_engine('sqlite://'), which is copied to each worker.",
        )


def refuse_unfinished(connection: Any) -> None:
    """A new connection will take its place, so it must hold nothing that one would not see."""
    if connection.closed or connection.invalidated:
        return
    driver = connection.connection.dbapi_connection
    path = _sqlite_file(driver)
    # Only sqlite says whether a transaction has written anything.
    if connection.in_transaction() if path is None else driver.in_transaction:
        raise Obstacle(
            "it is in a transaction, which no other process can see", "Call its commit() first."
        )
    if path == "" and not is_a(
        connection.engine.pool, "pool:StaticPool", "pool:SingletonThreadPool"
    ):
        raise Obstacle(
            "its database is in memory, and its pool would connect to a new, empty one",
            "Pass poolclass=sqlalchemy.StaticPool to create_engine().",
        )
    level = "isolation_level"
    if connection.get_execution_options().get(level):
        raise Obstacle(f"its {level} setting cannot be copied", f"Pass {level} to create_engine().")


@dataclass
class _Connect:
    """A pool's way to connect. The pool runs its listeners on the result, as on any other."""

    connect: Callable[[Any], Any]
    file: FileRef | None
    connection: Any = None

    def __call__(self, record: Any) -> Any:
        if self.file:
            self.file.verified()  # or sqlite would create an empty one
        first, self.connection = self.connection, None
        return self.connect(record) if first is None else first
