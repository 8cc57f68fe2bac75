"""Reducers for sqlite's connections and cursors.

A child connects to the same file, or gets a copy of a database that is in memory. It keeps the
settings that decide a query's results, and the user's functions and collations.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.errors import NotShippableError, SendProblem
from nbsafeloader.base.objects import source_index
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import open_files
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for

_SETTINGS = ("row_factory", "text_factory", "isolation_level")
_PRAGMAS = """
    foreign_keys query_only busy_timeout cache_size recursive_triggers reverse_unordered_selects
    ignore_check_constraints read_uncommitted
""".split()
_MARKER = 0x5AFE10AD  # odd, so that it cannot be the low half of a pointer

_REGISTERING_METHODS = (
    "create_function",
    "create_aggregate",
    "create_window_function",
    "create_collation",
)
_PURE_EXPRESSIONS = (ast.Constant, ast.UnaryOp, ast.Name, ast.Attribute, ast.Lambda)

Registration = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method, with its arguments


@reducer_for("sqlite3:Connection")
def reduce_connection(connection: Any, destination: Destination) -> Reduced:
    settings = {name: getattr(connection, name) for name in _SETTINGS}
    connection.row_factory, connection.text_factory = None, str  # for our own queries
    try:
        files = {name: path for _, name, path in connection.execute("pragma database_list")}
        files.pop("temp", None)
        main = file_path_or_empty(files.pop("main"))
        _refuse_unsendable(connection, main, files)
        is_remote = destination.is_remote
        source = open_files.FileRef.at(main, is_remote) if main else _copy_database(connection)
        attached = {name: open_files.FileRef.at(path, is_remote) for name, path in files.items()}
        detect_types = _read_detect_types(connection)
        arguments = source, attached, _read_pragmas(connection), settings, detect_types
        callbacks = _find_callbacks(connection)
        return _connect, arguments, callbacks or None, None, None, _register_callbacks
    finally:
        connection.row_factory = settings["row_factory"]
        connection.text_factory = settings["text_factory"]


def _refuse_unsendable(connection: Any, main: str, attached: dict[str, str]) -> None:
    """Raise if a new connection would not see all that this one does."""
    if connection.execute("select 1 from sqlite_temp_master").fetchone():
        raise SendProblem(
            "it has temporary tables, which no other connection can see",
            "Make them ordinary tables.",
        )
    if not all(attached.values()):
        raise SendProblem("it has attached a database in memory", "Keep that database in a file.")
    if main and connection.in_transaction:
        raise SendProblem("it has changes that are not committed", "Call its commit() first.")
    if main and f"{main}{DELETED}" in system.open_paths():
        raise open_files.file_gone()


def _read_pragmas(connection: Any) -> dict[str, int]:
    pragmas = {name: connection.execute(f"pragma {name}").fetchone()[0] for name in _PRAGMAS}
    if connection.execute("select 'a' not like 'A'").fetchone()[0]:
        pragmas["case_sensitive_like"] = 1  # this pragma can be set, but not read
    return pragmas


def file_path_or_empty(listed: str) -> str:
    """Return a path from `pragma database_list`, or "" if the database is in memory.

    A deserialised copy is listed under a bare name, whereas a file has its full path.
    """
    return listed if os.path.isabs(listed) else ""


def _copy_database(connection: Any) -> bytes | str:
    """Return a database as bytes, or as an SQL script if it is empty or Python is before 3.11."""
    if hasattr(connection, "serialize") and connection.execute("pragma page_count").fetchone()[0]:
        return bytes(connection.serialize())
    return "\n".join(connection.iterdump())


def _read_detect_types(connection: Any) -> int:
    """Return the `detect_types` that was passed to connect(), from the connection's C struct.

    It has no attribute, and a query shows it only through `sqlite3.converters`, which every thread
    shares. A second connection with a marker for its flags shows where this Python keeps them.
    """
    import sqlite3

    struct = ctypes.c_int * (sqlite3.Connection.__basicsize__ // ctypes.sizeof(ctypes.c_int))
    with contextlib.closing(sqlite3.Connection(":memory:", detect_types=_MARKER)) as marked:
        position = list(struct.from_address(id(marked))).index(_MARKER)
    return int(struct.from_address(id(connection))[position])


def _connect(
    source: open_files.FileRef | bytes | str,
    attached: dict[str, open_files.FileRef],
    pragmas: dict[str, int],
    settings: dict[str, Any],
    detect_types: int,
) -> Any:
    import sqlite3

    path = source.verified() if isinstance(source, open_files.FileRef) else ":memory:"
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


def _register_callbacks(connection: Any, callbacks: list[Registration]) -> None:
    """Register functions and collations. This comes last, since one may refer to the connection."""
    for method, arguments, options in callbacks:
        getattr(connection, method)(*arguments, **options)


@reducer_for("sqlite3:Cursor")
def reduce_cursor(cursor: Any, _destination: Destination) -> Reduced:
    return _rebuild_cursor, (cursor.connection, cursor.row_factory, cursor.arraysize)


def _rebuild_cursor(connection: Any, row_factory: Any, arraysize: int) -> Any:
    """Return a cursor for new queries. Fetching the rows left from its last query raises."""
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


def _find_callbacks(connection: Any) -> list[Registration]:
    """Return the calls that registered the connection's functions, aggregates and collations.

    sqlite lists only their names, so the calls are looked up in the user's source. If one cannot be
    found, a query that needs it fails in the child, with its name.
    """
    import sqlite3

    with contextlib.closing(sqlite3.connect(":memory:")) as bare:
        names = _callback_names(connection) - _callback_names(bare)
    versions = collections.defaultdict[str, dict[str, Any]](dict)
    for namespace, text in source_index.user_sources() if names else ():
        for name, method, arguments in _registrations_in(text):
            versions[name][arguments] = method, arguments, namespace
    found = []
    for name in sorted(names):
        # Skip a name unless exactly one call registers it, and that call's arguments still exist.
        with contextlib.suppress(ValueError, NameError, AttributeError):
            ((method, arguments, namespace),) = versions[name].values()
            found.append((method, *eval(f"(lambda *a, **k: (a, k))({arguments})", namespace)))
    return found


def _callback_names(connection: Any) -> set[str]:
    functions = (row[0] for row in connection.execute("pragma function_list") if not row[1])
    collations = (row[1] for row in connection.execute("pragma collation_list"))
    return {name.lower() for name in (*functions, *collations)}


def _registrations_in(source: str) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the method and the arguments' source of each call that registers a callback.

    It skips a call unless its arguments mean the same outside the function that makes it.
    """
    tree = source_index.parse(source if "create_" in source else "")
    functions = [each for each in ast.walk(tree) if type(each) is ast.FunctionDef]
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(_, method), [ast.Constant(str(name)), *_]) if (
                method in _REGISTERING_METHODS
            ):
                given = [*node.args, *(each.value for each in node.keywords)]
                local = {n for f in functions if node in ast.walk(f) for n in _locals_of(f)}
                if all(type(e) in _PURE_EXPRESSIONS and not local & _free_names(e) for e in given):
                    arguments = ", ".join(map(ast.unparse, [*node.args, *node.keywords]))
                    yield name.lower(), method, arguments


def _locals_of(function: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(function):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                yield name
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name


def _free_names(expression: ast.expr) -> set[str]:
    nodes = [*ast.walk(expression)]
    parameters = {each.arg for each in nodes if type(each) is ast.arg}
    return {each.id for each in nodes if type(each) is ast.Name} - parameters
