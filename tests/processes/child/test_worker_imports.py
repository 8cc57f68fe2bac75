"""Under `reuse`, libraries that only workers import. The loader is one that needs no torch."""

import sys
from pathlib import Path

import pytest
from generated import running
from kernel_fixtures import under_reuse

pytestmark = [
    pytest.mark.no_torch,
    pytest.mark.kernel_group("tiny loader"),
    pytest.mark.skipif(sys.platform == "win32", reason="that loader's pipes are POSIX's"),
    under_reuse,
]


@pytest.fixture
def notebook(notebook):
    notebook.install("host", "readers = ['plain']\nclass Reader: pass\nreader = Reader()")
    notebook.run(f"""
        if (folder := {str(Path(running.__file__).with_name("site-packages"))!r}) not in sys.path:
            sys.path.append(folder)
        import host, random, tiny_loader
        tiny_loader.pose_as_torch(loader := tiny_loader.Loader("ours"))
        class Rows:
            def __init__(self, read): self.read = read
            def get_a(self, index): return self.read()
        def epoch(read):
            [(pid, samples)] = loader.epoch({{"rows": Rows(read)}}, 1)
            return pid, samples["rows"]["a"][0]
    """)
    return notebook


def test_an_import_that_depends_on_nothing_stays(notebook):
    notebook.install(
        "calm", "import logging, os\nlogging.info('hi')\nvalue = os.getenv('CALM_LEVEL')"
    )
    notebook.run("""
        read = lambda: __import__("calm").value
        assert epoch(read) == epoch(read)
    """)


@pytest.mark.parametrize(
    "name, value",
    [
        ("clocked", "time.time_ns()"),
        ("unique", "uuid.uuid4()"),
        ("secret", "secrets.token_hex()"),
        ("drawn", "random.random()"),
    ],
)
def test_a_value_that_an_import_makes_up_is_new_in_each_epoch(notebook, name, value):
    notebook.install(name, f"import random, secrets, time, uuid\nvalue = {value}")
    notebook.run(
        f"assert len({{epoch(lambda: __import__({name!r}).value)[1] for _ in 'abc'}}) == 3"
    )


def test_a_plugin_does_not_reach_a_job_that_skips_its_import(notebook):
    notebook.install("addon", "import host\nhost.readers.append('addon')")
    notebook.run("""
        epoch(lambda: host.readers)
        assert "addon" in epoch(lambda: __import__("addon").host.readers)[1]
        assert "addon" not in epoch(lambda: host.readers)[1]
    """)


def test_a_variable_that_a_worker_sets_before_the_import(notebook):
    notebook.install("pinned", "import os\nvalue = os.getenv('PINNED_TO')")
    notebook.run("""
        def read():
            if device: os.environ["PINNED_TO"] = device
            return __import__("pinned").value
        for device in (None, "1", None):
            assert epoch(read)[1] == repr(device)
    """)


def test_a_variable_that_the_import_sets_comes_with_it_in_each_epoch(notebook):
    source = "import os\nos.environ[{0!r}] = 'on'\nread = lambda: os.getenv({0!r})"
    notebook.install("switched", source.format("SWITCHED"))
    notebook.install("native", source.format("KMP_SWITCHED"))
    notebook.run("""
        assert [epoch(lambda: __import__("switched").read())[1] for _ in "ab"] == ["'on'"] * 2
        assert epoch(lambda: os.getenv("switched".upper()))[1] == "None"
        assert len({epoch(lambda: bool(__import__("native"))) for _ in "ab"}) == 1
    """)


def test_a_file_that_the_import_read_changes(notebook):
    notebook.install("configured", "value = open('rc').read()")
    notebook.run("""
        read = lambda: __import__("configured").value
        for text in ("1", "22"):
            pathlib.Path("rc").write_text(text)
            pid, value = epoch(read)
            assert value == repr(text) and epoch(read)[0] == pid
    """)


def test_a_class_that_a_job_gives_an_object_does_not_stay(notebook):
    notebook.run("""
        def swap():
            setattr(host.reader, "__class__", type("Swapped", (host.Reader,), {}))
        pid, _ = epoch(swap)
        assert epoch(lambda: type(host.reader).__name__) == (pid, "'Reader'")
    """)


def test_a_librarys_database_and_buffer_are_as_its_import_left_them(notebook):
    notebook.install(
        "stateful",
        """
        import ctypes, sqlite3
        database, count = sqlite3.connect(":memory:"), ctypes.c_int()
        database.execute("create table t(x)")
        """,
    )
    notebook.run("""
        import stateful
        def insert():
            stateful.database.executescript("insert into t values (1)")
            return stateful.database.execute("select count(*) from t").fetchone()[0]
        def count():
            stateful.count.value += 1
            return stateful.count.value
        assert [epoch(read)[1] for read in (insert, insert, count, count)] == ["1"] * 4
    """)


def test_dozens_of_imports_and_a_counter_that_they_advance_retire_nothing(notebook):
    notebook.install("formats.__init__", "import itertools\nserials = itertools.count()")
    for number in range(50):
        notebook.install(
            f"formats.n{number}", "from formats import serials\nserial = next(serials)"
        )
    notebook.run("""
        import formats
        read = lambda: [importlib.import_module(f"{formats.__name__}.n{n}").serial for n in range(50)]
        assert epoch(read) == epoch(read)
    """)


def test_a_logger_that_the_import_set_up_stays_so(notebook):
    source = "(log := logging.getLogger('app')).setLevel(12)\nlog.addHandler(logging.Handler(13))"
    notebook.install("chatty", f"import logging\n{source}")
    notebook.run("""
        def read():
            log = __import__("chatty").log
            levels = log.level + log.handlers[0].level
            log.level = log.handlers[0].level = 40
            return levels
        assert epoch(read)[1] == epoch(read)[1] == "25"
    """)


def test_a_subclass_that_outlives_its_job_is_not_listed_in_the_next(notebook):
    notebook.install("kinds", "class Kind: pass\ndef known(): return Kind.__subclasses__()")
    notebook.run("""
        import kinds
        class Mine(kinds.Kind): pass
        def read():
            vars(sys)["kept"] = kinds.known()
            return len(sys.kept)
        assert epoch(read)[1] == epoch(read)[1] == "1"
    """)
