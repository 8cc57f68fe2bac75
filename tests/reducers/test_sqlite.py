"""How a sqlite connection's `detect_types` is found, since it has no attribute."""

import contextlib
import sqlite3

import pytest

from nbsafeloader.pickling.destination import ToLoaderWorker
from nbsafeloader.reducers import sqlite

BOTH = sqlite3.PARSE_DECLTYPES | sqlite3.PARSE_COLNAMES
QUERY = 'select n, 1 as "m [twice]" from numbers'
each_flag = pytest.mark.parametrize(
    "flags", [0, sqlite3.PARSE_DECLTYPES, sqlite3.PARSE_COLNAMES, BOTH]
)


@pytest.fixture(autouse=True)
def converter(monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "TWICE", lambda raw: 2 * int(raw))


def connect(detect_types):
    return contextlib.closing(sqlite3.connect(":memory:", detect_types=detect_types))


def rebuilt(connection):
    create, arguments, *_ = sqlite.reduce_connection(connection, ToLoaderWorker())
    return contextlib.closing(create(*arguments))


def fill(connection):
    connection.executescript("create table numbers (n twice(8)); insert into numbers values (4)")


@each_flag
def test_the_copy_converts_the_same_columns(flags, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "TEXT", lambda raw: raw.decode())
    with connect(flags) as connection:
        fill(connection)
        with rebuilt(connection) as copy:
            assert copy.execute(QUERY).fetchall() == connection.execute(QUERY).fetchall()


@each_flag
def test_the_copy_converts_the_same_columns_of_a_table_that_is_made_later(flags):
    with connect(flags) as connection, rebuilt(connection) as copy:
        fill(connection)
        fill(copy)
        assert copy.execute(QUERY).fetchall() == connection.execute(QUERY).fetchall()


@pytest.mark.parametrize("flags", [0, BOTH])
def test_other_connections_never_see_a_changed_converter(flags):
    before, seen = dict(sqlite3.converters), []
    with connect(flags) as connection:
        fill(connection)
        connection.set_trace_callback(lambda _query: seen.append(dict(sqlite3.converters)))
        with rebuilt(connection):
            assert seen and all(converters == before for converters in seen)
