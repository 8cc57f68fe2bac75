"""sqlite connections: to the same file, or to a copy of what only this one can see."""

from __future__ import annotations

import os
from typing import Any

from nbsafeloader.base.errors import NotShippableError, Obstacle
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import filerefs
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.resources import sqlite_callbacks

_SETTINGS = ("row_factory", "text_factory", "isolation_level")
_PRAGMAS = """
    foreign_keys query_only busy_timeout cache_size recursive_triggers reverse_unordered_selects
    ignore_check_constraints read_uncommitted
""".split()


@reduces("sqlite3:Connection")
def reduce_connection(connection: Any, destination: Destination) -> Reduced:
    settings = {name: getattr(connection, name) for name in _SETTINGS}
    connection.row_factory, connection.text_factory = None, str
    try:
        databases = {name: path for _, name, path in connection.execute("pragma database_list")}
        pragmas = {name: connection.execute(f"pragma {name}").fetchone()[0] for name in _PRAGMAS}
        if connection.execute("select 'a' not like 'A'").fetchone()[0]:
            pragmas["case_sensitive_like"] = 1  # which cannot be read
        if connection.execute("select 1 from sqlite_temp_master").fetchone():
            raise Obstacle(
                "it has temporary tables, which no other connection can see",
                "Make them ordinary tables.",
            )
        databases.pop("temp", None)
        main = file_or_nothing(databases.pop("main"))
        if not all(databases.values()):
            raise Obstacle("it has attached a database in memory", "Keep that database in a file.")
        if main and connection.in_transaction:
            raise Obstacle("it has changes that are not committed", "Call its commit() first.")
        if main and f"{main}{DELETED}" in system.open_paths():
            raise filerefs.gone()
        source = filerefs.FileRef.at(main, destination.is_remote) if main else _snapshot(connection)
        attached = {
            name: filerefs.FileRef.at(path, destination.is_remote)
            for name, path in databases.items()
        }
        callbacks = sqlite_callbacks.registered_on(connection)
        return (
            _connect,
            (source, attached, pragmas, settings, _detects_types(connection)),
            callbacks or None,
            None,
            None,
            _register,
        )
    finally:
        connection.row_factory = settings["row_factory"]
        connection.text_factory = settings["text_factory"]


def file_or_nothing(listed: str) -> str:
    """A copy in memory is listed under a name, where a file has its whole path."""
    return listed if os.path.isabs(listed) else ""


def _snapshot(connection: Any) -> bytes | str:
    if hasattr(connection, "serialize") and connection.execute("pragma page_count").fetchone()[0]:
        return bytes(connection.serialize())
    return "\n".join(connection.iterdump())


def _detects_types(connection: Any) -> int:
    """`detect_types` has no attribute, so two queries show it."""
    import sqlite3

    with Patches() as patches:
        patches.set_item(sqlite3.converters, "NBSAFELOADER", lambda _: None)
        patches.set_item(sqlite3.converters, "TEXT", lambda _: None)
        by_name = connection.execute('select 1 as "x [nbsafeloader]"').fetchone()[0] is None
        declared = connection.execute("select name from sqlite_master").fetchone() == (None,)
    return int(by_name * sqlite3.PARSE_COLNAMES | declared * sqlite3.PARSE_DECLTYPES)


def _connect(
    source: filerefs.FileRef | bytes | str,
    attached: dict[str, filerefs.FileRef],
    pragmas: dict[str, int],
    settings: dict[str, Any],
    detect_types: int,
) -> Any:
    import sqlite3

    path = source.verified() if isinstance(source, filerefs.FileRef) else ":memory:"
    connection: Any = sqlite3.connect(path, detect_types=detect_types, check_same_thread=False)
    if isinstance(source, bytes):
        connection.deserialize(source)
    elif isinstance(source, str):
        connection.executescript(source)
    for name, file in attached.items():
        connection.execute("attach ? as ?", (file.verified(), name))
    for name, value in pragmas.items():
        connection.execute(f"pragma {name} = {int(value)}")
    for name, value in settings.items():
        setattr(connection, name, value)
    return connection


def _register(connection: Any, callbacks: list[sqlite_callbacks.Registration]) -> None:
    """Once the connection exists, since a function may name it."""
    for method, arguments, options in callbacks:
        getattr(connection, method)(*arguments, **options)


@reduces("sqlite3:Cursor")
def reduce_cursor(cursor: Any, _destination: Destination) -> Reduced:
    return _cursor, (cursor.connection, cursor.row_factory, cursor.arraysize)


def _cursor(connection: Any, row_factory: Any, arraysize: int) -> Any:
    """It serves new queries. The rows left from its last one are refused, not skipped."""
    import sqlite3

    def refuse(cursor: Any, *args: Any) -> Any:
        raise NotShippableError(
            "The unread rows of a sqlite cursor cannot be sent to another process. "
            "Run the query in the worker, or keep the result of fetchall()."
        )

    def executing(method: str) -> Any:
        def execute(cursor: Any, *args: Any) -> Any:
            cursor.__class__ = used
            return getattr(cursor, method)(*args)

        return execute

    used = type("Cursor", (sqlite3.Cursor,), {})
    methods = dict.fromkeys(("fetchone", "fetchmany", "fetchall", "__next__"), refuse)
    methods.update({name: executing(name) for name in ("execute", "executemany", "executescript")})
    cursor = connection.cursor(type("Cursor", (used,), methods))
    cursor.row_factory, cursor.arraysize = row_factory, arraysize
    return cursor
