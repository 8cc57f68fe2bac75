"""sqlite connections: to the same file, or to a copy of what only this one can see.

The functions, aggregates and collations of a sqlite connection.

It lists their names only. The calls that made them are looked up in the user's source.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.errors import NotShippableError, SendProblem
from nbsafeloader.base.objects import code_analysis
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import open_files
from nbsafeloader.pickling import source_text
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for

_SETTINGS = ("row_factory", "text_factory", "isolation_level")
_PRAGMAS = """
    foreign_keys query_only busy_timeout cache_size recursive_triggers reverse_unordered_selects
    ignore_check_constraints read_uncommitted
""".split()


@reducer_for("sqlite3:Connection")
def reduce_connection(connection: Any, destination: Destination) -> Reduced:
    settings = {name: getattr(connection, name) for name in _SETTINGS}
    connection.row_factory, connection.text_factory = None, str
    try:
        databases = {name: path for _, name, path in connection.execute("pragma database_list")}
        pragmas = {name: connection.execute(f"pragma {name}").fetchone()[0] for name in _PRAGMAS}
        if connection.execute("select 'a' not like 'A'").fetchone()[0]:
            pragmas["case_sensitive_like"] = 1  # which cannot be read
        if connection.execute("select 1 from sqlite_temp_master").fetchone():
            raise SendProblem(
                "it has temporary tables, which no other connection can see",
                "Make them ordinary tables.",
            )
        databases.pop("temp", None)
        main = file_or_nothing(databases.pop("main"))
        if not all(databases.values()):
            raise SendProblem(
                "it has attached a database in memory", "Keep that database in a file."
            )
        if main and connection.in_transaction:
            raise SendProblem("it has changes that are not committed", "Call its commit() first.")
        if main and f"{main}{DELETED}" in system.open_paths():
            raise open_files.file_gone()
        source = (
            open_files.FileRef.at(main, destination.is_remote) if main else _snapshot(connection)
        )
        attached = {
            name: open_files.FileRef.at(path, destination.is_remote)
            for name, path in databases.items()
        }
        callbacks = registered_on(connection)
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


def _register(connection: Any, callbacks: list[Registration]) -> None:
    """Once the connection exists, since a function may name it."""
    for method, arguments, options in callbacks:
        getattr(connection, method)(*arguments, **options)


@reducer_for("sqlite3:Cursor")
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


_METHODS = ("create_function", "create_aggregate", "create_window_function", "create_collation")
_WITHOUT_EFFECT = (ast.Constant, ast.UnaryOp, ast.Name, ast.Attribute, ast.Lambda)

Registration = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method, with its arguments


def registered_on(connection: Any) -> list[Registration]:
    """One that is left out makes a query fail by its name."""
    import sqlite3

    with contextlib.closing(sqlite3.connect(":memory:")) as bare:
        names = _names_in(connection) - _names_in(bare)
    versions = collections.defaultdict[str, dict[str, Any]](dict)
    for namespace, lines in source_text.user_sources() if names else ():
        for name, method, arguments in _calls_in("".join(lines)):
            versions[name][arguments] = method, arguments, namespace
    found = []
    for name in sorted(names):
        with contextlib.suppress(ValueError, NameError, AttributeError):  # not one, or it has gone
            ((method, arguments, namespace),) = versions[name].values()
            found.append((method, *eval(f"(lambda *a, **k: (a, k))({arguments})", namespace)))
    return found


def _names_in(connection: Any) -> set[str]:
    functions = (row[0] for row in connection.execute("pragma function_list") if not row[1])
    collations = (row[1] for row in connection.execute("pragma collation_list"))
    return {name.lower() for name in (*functions, *collations)}


def _calls_in(source: str) -> Iterator[tuple[str, str, str]]:
    """Those whose arguments mean the same outside the function that makes the call."""
    tree = code_analysis.parse_source(source if "create_" in source else "")
    functions = [each for each in ast.walk(tree) if type(each) is ast.FunctionDef]
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(_, method), [ast.Constant(str(name)), *_]) if (
                method in _METHODS
            ):
                given = [*node.args, *(each.value for each in node.keywords)]
                local = {n for f in functions if node in ast.walk(f) for n in _locals_of(f)}
                if all(type(e) in _WITHOUT_EFFECT and not local & _free_in(e) for e in given):
                    arguments = ", ".join(map(ast.unparse, [*node.args, *node.keywords]))
                    yield name.lower(), method, arguments


def _locals_of(function: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(function):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                yield name
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name


def _free_in(expression: ast.expr) -> set[str]:
    nodes = [*ast.walk(expression)]
    return {e.id for e in nodes if type(e) is ast.Name} - {
        e.arg for e in nodes if type(e) is ast.arg
    }
