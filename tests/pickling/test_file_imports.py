"""A child imports a user's module that holds a handle, and then takes the notebook's values."""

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


def test_a_flag_is_not_sent_without_the_handle_that_it_guards(notebook):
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


@pytest.mark.parametrize(
    "source",
    [
        """
        _ready = False
        def _declare(): lib.cos.restype = ctypes.c_double; calls.append(1)
        def look():
            global _ready
            if not _ready: _declare(); _ready = True
            return lib.cos(ctypes.c_double(0)), calls
        """,
        """
        class Cosine:
            def __init__(self): self.lib, self.ready, self.calls = ctypes.CDLL(NAME), False, []
            def prepare(self):
                if self.ready: return
                self.lib.cos.restype, self.ready = ctypes.c_double, True
                self.calls.append(1)
        cosine = Cosine()
        def look():
            cosine.prepare()
            return cosine.lib.cos(ctypes.c_double(0)), cosine.calls
        """,
    ],
    ids=["global", "attribute"],
)
def test_a_flag_is_not_sent_without_the_handle_that_it_sets_up(notebook, source):
    header = """
        import ctypes, ctypes.util
        NAME = ctypes.util.find_library("m") or "ucrtbase"
        lib, calls = ctypes.CDLL(NAME), []"""
    notebook.write("native.py", header + source)
    notebook.run("""
        import native
        assert native.look() == in_child(native.look) == in_prepared_child(native.look) == (1, [1])
    """)


def test_a_flag_whose_only_effect_is_in_c_arrives_unset(notebook):
    notebook.write(
        "seeded.py",
        """
        import ctypes, ctypes.util
        NAME, _ready, verbose = ctypes.util.find_library("c") or "ucrtbase", None, False
        def talk():
            global verbose
            if not verbose: ctypes.CDLL(NAME).abs(0); verbose = True
        def look():
            global _ready
            if _ready is None:
                ctypes.CDLL(NAME).srand(7)
                _ready = True
            return ctypes.CDLL(NAME).rand(), verbose
        """,
    )
    notebook.run("""
        import seeded
        seeded.talk()
        assert seeded.look() == in_child(seeded.look) == in_prepared_child(seeded.look)
    """)


def test_other_names_for_an_object_with_a_handle_and_a_deleted_name(notebook):
    notebook.write(
        "aliased.py",
        """
        class Store:
            def __init__(self): self.rows, self.size = (n for n in range(9)), 1
            def get(self): return self.size
        store, unused = Store(), 1
        get, same, other = store.get, [store], Store().get
        def look(): return get(), other(), get.__self__ is store is same[0], "unused" in globals()
        """,
    )
    notebook.run("""
        import aliased
        aliased.store.size, aliased.other.__self__.size = 2, 3
        del aliased.unused
        assert in_child(aliased.look) == in_prepared_child(aliased.look) == (2, 3, True, False)
    """)


def test_a_late_import_does_not_repeat_what_it_did_to_loggers_and_libraries(notebook):
    notebook.run("""install("searching", "FOLDERS = ['own']")""")
    notebook.write(
        "logged.py",
        """
        import logging, searching
        rows, log = (n for n in range(9)), logging.getLogger("logged")
        log.addHandler(logging.FileHandler("logged.log", "w")); log.setLevel(20)
        searching.FOLDERS.append("more")
        def look(): return len(log.handlers), log.level, searching.FOLDERS
        """,
    )
    notebook.run("""
        import logged
        logged.log.setLevel(10); logged.log.info("kept")
        assert in_child(logged.look) == in_prepared_child(logged.look) == (1, 10, ["own", "more"])
        logged.log.handlers.pop().close()
        assert open("logged.log").read().split() == ["kept"]
    """)


def test_a_late_import_does_not_repeat_its_effect_on_a_library_that_it_imports_first(notebook):
    notebook.install("seeking", "FOLDERS = ['own']")
    notebook.write(
        "tracing.py",
        """
        import logging, seeking
        rows, log = (n for n in range(9)), logging.getLogger("seeking")
        log.addHandler(logging.NullHandler()); seeking.FOLDERS.append("more")
        del seeking
        def look(): return len(log.handlers), __import__("seek" + "ing").FOLDERS
        """,
    )
    notebook.run("""
        def look(): import tracing; return tracing.look()
        assert look() == (1, ["own", "more"])
        assert in_child(look) == in_prepared_child(look) == (1, ["own", "more"])
    """)


def test_the_files_handle_stays_if_it_has_another_key(notebook):
    notebook.write(
        "keyed.py",
        """
        import os
        sinks = {f"sink {os.getpid()}": (n for n in [7])}
        def look(): return [next(each) for each in sinks.values()]
        """,
    )
    notebook.run("import keyed; assert in_child(keyed.look) == [7]")
