"""A module of the user's that holds a handle is imported, and the notebook's values laid over it."""

import pytest

pytestmark = pytest.mark.no_torch


def test_settings_beside_a_handle_arrive(notebook):
    notebook.write(
        "service.py",
        """
        class Client:
            def __init__(self): self.rows, self.timeout, self.verbose = (n for n in [7]), 1, False
        client, options = Client(), {"io": {"rows": (n for n in [8]), "size": 1}}
        def look():
            io = options["io"]
            return next(client.rows), client.timeout, client.verbose, next(io["rows"]), io["size"]
        """,
    )
    notebook.run("""
        import service
        service.client.timeout, service.client.verbose, service.options["io"]["size"] = 18, True, 64
        assert in_child(service.look) == in_prepared_child(service.look) == (7, 18, True, 8, 64)
    """)


def test_a_flag_stays_behind_with_the_handle_that_it_guards(notebook):
    notebook.write(
        "lazy.py",
        """
        _started, _rows, size = False, None, 1
        class Reader:
            def __init__(self): self.is_open, self.rows = False, None
            def read(self):
                if not self.is_open:
                    self.rows, self.is_open = (n for n in range(9)), True
                return next(self.rows)
        reader = Reader()
        def _start():
            global _started, _rows
            _rows, _started = (n for n in range(9)), True
        def look():
            if not _started: _start()
            return next(_rows), reader.read(), size
        """,
    )
    notebook.run("""
        import lazy
        lazy.look(); lazy.size = 2
        assert in_child(lazy.look) == in_prepared_child(lazy.look) == (0, 0, 2)
    """)


SERVICE = """
import collections
def rows(first): return (n for n in range(first, 99))
class Client:
    shared = {"rows": rows(1), "size": 1}
    def __init__(self, first=2): self.rows, self.debug = rows(first), True
client, source, steps, pair = Client(), rows(3), [rows(4), 1], (rows(5), [1])
recent, options = collections.deque([rows(6), 1]), {"rows": rows(7), "old": 1, "size": 1}
deep = {"a": {"b": {"c": {"d": {"e": {"rows": rows(8), "size": 1}}}}}}
options["self"] = options
"""


@pytest.mark.parametrize(
    ("change", "look"),
    [
        ("service.steps[1] = 2; service.steps.append(3)", "next(steps[0]), steps[1:]"),
        ("service.steps.insert(0, 'new')", "steps[0], next(steps[1])"),
        ("service.pair[1].append(2)", "next(pair[0]), pair[1]"),
        ("service.recent[1] = 2", "next(recent[0]), recent[1]"),
        ("del service.options['old']", "[*options], next(options['self']['rows'])"),
        ("del service.client.debug", "[*vars(client)], next(client.rows)"),
        ("service.Client.shared['size'] = 2", "next(Client.shared['rows']), Client.shared['size']"),
        (
            "service.deep['a']['b']['c']['d']['e']['size'] = 2",
            "deep['a']['b']['c']['d']['e']['size']",
        ),
    ],
)
def test_any_container_beside_a_handle_arrives_as_it_is_here(notebook, change, look):
    notebook.write("service.py", f"{SERVICE}def look(): return {look}")
    notebook.run(f"""
        import service
        {change}
        there = in_child(service.look)
        assert there == in_prepared_child(service.look) == service.look(), there
    """)


@pytest.mark.parametrize(
    ("change", "handle"),
    [
        ("service.source = service.rows(50)", "source"),
        ("service.client = service.Client(50)", "client.rows"),
        ("from service import client; client.rows = service.rows(50)", "client.rows"),
        ("service.options['rows'] = service.rows(50)", "options['rows']"),
        ("service.Client.shared['rows'] = service.rows(50)", "Client.shared['rows']"),
    ],
)
def test_the_files_handle_is_not_passed_off_as_one_that_a_cell_assigned(notebook, change, handle):
    notebook.write("service.py", f"{SERVICE}def look(): return next({handle})")
    notebook.run(f"""
        import pytest, service
        {change}
        for run in (in_child, in_prepared_child):
            with pytest.raises(nbsafeloader.NotShippableError, match="generator"):
                run(service.look)
    """)


def test_a_sentinel_for_a_handle_that_is_not_open_yet_stays_that_sentinel(notebook):
    notebook.write(
        "marked.py",
        """
        _UNSET = object()
        class Reader:
            shared = _UNSET
            def __init__(self): self.rows = _UNSET
        _rows, reader = _UNSET, Reader()
        def look():
            global _rows
            if _rows is _UNSET: _rows = (n for n in range(9))
            if reader.rows is _UNSET: reader.rows = (n for n in range(9))
            if Reader.shared is _UNSET: Reader.shared = (n for n in range(9))
            return next(_rows), next(reader.rows), next(Reader.shared)
        """,
    )
    notebook.run("""
        import marked
        marked.look()
        assert in_child(marked.look) == in_prepared_child(marked.look) == (0, 0, 0)
    """)


def test_an_imported_class_gets_private_settings_and_keeps_the_flag_of_its_handle(notebook):
    notebook.write(
        "pooled.py",
        """
        class Pool:
            is_open, rows, _limit, __names = False, None, 1, []
            @classmethod
            def add(cls, name): cls.__names.append(name)
            @classmethod
            def read(cls):
                if not cls.is_open:
                    cls.rows, cls.is_open = (n for n in range(9)), True
                return next(cls.rows), cls._limit, cls.__names
        def look(): return Pool.read()
        """,
    )
    notebook.run("""
        import pooled
        pooled.Pool.rows = None
        pooled.look(); pooled.Pool.add("x"); pooled.Pool._limit = 2
        assert in_child(pooled.look) == in_prepared_child(pooled.look) == (0, 2, ["x"])
    """)
