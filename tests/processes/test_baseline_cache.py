"""A later process takes its baseline from disk. Whatever is wrong with that costs only time."""

import concurrent.futures
import os
import re
import socket
import sqlite3
import stat
import subprocess
import sys
import textwrap

import pytest
from kernel import SUPPORT

# Each import leaves a line, so the parent and its child make two, and a reference one more.
LIBRARY = """
import ctypes, importlib.util, io, os, sqlite3, subprocess, sys
print(file=open(os.environ["IMPORT_LOG"], "a"))
level = {}
"""
SCRIPT = """
import multiprocessing, os, nbsafeloader
from plainkit import in_child
multiprocessing.set_start_method("spawn")
nbsafeloader.install()
import tuned
def level(): return tuned.level
"""
SET_BY_A_CALL = "setattr(tuned, 'le' + 'vel', 'old')\nprint(in_child(level))"


class Machine:
    def __init__(self, folder):
        self.folder, self.site = folder, folder / "site-packages"
        self.cache = folder / "cache" / "baselines"
        self.site.mkdir()
        self.write("work/readme", "")
        self.install("'old'")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def install(self, level):
        self.write("site-packages/tuned.py", LIBRARY.format(level))

    def run(self, program=SET_BY_A_CALL, cwd="work", **variables):
        """What it printed. `imports` then counts the processes that imported the library."""
        self.write("imports", "")
        folders = self.site, SUPPORT, os.environ.get("PYTHONPATH")
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
            "PYTHONDONTWRITEBYTECODE": "1",
            "NBSAFELOADER_CACHE": str(self.cache.parent),
            "IMPORT_LOG": str(self.folder / "imports"),
            **variables,
        }
        command = [sys.executable, "-c", SCRIPT + textwrap.dedent(program)]
        done = subprocess.run(
            command, env=environment, cwd=self.folder / cwd, capture_output=True, text=True
        )
        assert not done.stderr
        self.imports = len((self.folder / "imports").read_text().splitlines())
        return done.stdout.split()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_second_run_needs_no_import_even_in_another_folder(machine):
    program = "tuned.level = {}\nprint(in_child(level))"
    assert (machine.run(program.format(1)), machine.imports) == (["1"], 3)
    machine.write("other/notes.py", "")
    assert (machine.run(program.format(2), "other", UNREAD="1"), machine.imports) == (["2"], 2)


def test_later_imports_are_cached_too_and_others_are_described_anew(machine):
    program = """
        setattr(tuned, "level", 1)
        in_child(int)
        import {0}
        setattr({0}, "size", 5)
        print(*in_child(lambda: (level(), {0}.size)))
    """
    for name in ("one", "two"):
        machine.write(f"site-packages/{name}.py", "size = 0")
    runs = [(machine.run(program.format(n)), machine.imports) for n in "one one two two".split()]
    assert runs == [(["1", "5"], imports) for imports in (3, 2, 3, 2)]


def has(name):
    return f"'new' if importlib.util.find_spec({name!r}) else 'old'"


def swap_keeping_size_and_time(machine):
    was = (path := machine.site / "data/level").stat()
    path.write_text("new")
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


def store(machine, level):
    with sqlite3.connect(machine.folder / "work/rows.db") as database:
        database.executescript(f"drop view if exists v; create view v as select '{level}'")
    database.close()


STALE = {
    "an upgrade": ("'old'", lambda m: m.install("'newer'")),
    "a variable": ("os.getenv('LEVEL', 'old')", lambda m: {"LEVEL": "new"}),
    "a variable that C reads": (
        "'new' if ctypes.CDLL('msvcrt' if os.name == 'nt' else None).getenv(b'OMP_X') else 'old'",
        lambda m: {"OMP_X": "new"},
    ),
    "a program": (
        "subprocess.getoutput('type level' if os.name == 'nt' else 'cat level')",
        lambda m: m.write("work/level", "new"),
    ),
    "a database": (
        "sqlite3.connect('rows.db').execute('select * from v').fetchone()[0]",
        lambda m: store(m, "new"),
    ),
    "a descriptor": (
        "os.read(os.open('level', os.O_RDONLY), 9).decode()",
        lambda m: m.write("work/level", "new"),
    ),
    "a folder that appears": (
        "'new' if os.path.isdir('fast') else 'old'",
        lambda m: m.write("work/fast/any", ""),
    ),
    "a file's size": (
        "'new' if os.path.getsize('level') > 3 else 'old'",
        lambda m: m.write("work/level", "newer"),
    ),
    "a file with its old size and time": (
        "open(os.path.dirname(__file__) + '/data/level').read()",
        swap_keeping_size_and_time,
    ),
    "a file that appears": (
        "open('rc').read() if os.path.exists('rc') else 'old'",
        lambda m: m.write("work/rc", "new"),
    ),
    "a file that is only looked for": (
        "'new' if os.access('fast', os.R_OK) else 'old'",
        lambda m: m.write("work/fast", ""),
    ),
    "a file that has gone": (
        "'old' if os.path.exists('readme') else 'new'",
        lambda m: (m.folder / "work/readme").unlink(),
    ),
    "a file of the library's": (
        "open(os.path.dirname(__file__) + '/data/level').read()",
        lambda m: m.write("site-packages/data/level", "newer"),
    ),
    "the folder": (
        "'old' if os.getcwd().endswith('work') else 'new'",
        lambda m: {"cwd": "site-packages/data"},
    ),
    "a library that is installed": (has("extra"), lambda m: m.write("site-packages/extra.py", "")),
    "a module of the user's": (has("local"), lambda m: m.write("work/local.py", "")),
    "a plugin in the library's folder": (
        "'new' if len(os.listdir(os.path.dirname(__file__))) > 2 else 'old'",
        lambda m: m.write("site-packages/plugin.txt", ""),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("level, change", STALE.values(), ids=STALE)
def test_a_value_that_only_a_stale_baseline_has_is_still_sent(machine, level, change):
    machine.write("site-packages/data/level", "old")
    machine.write("work/level", "old")
    store(machine, "old")
    machine.install(level)
    assert machine.run(f"print(level())\n{SET_BY_A_CALL}") == ["old", "old"]
    fresh, sent = machine.run(f"print(level())\n{SET_BY_A_CALL}", **change(machine) or {})
    assert fresh.startswith("new") and sent == "old"


def test_nothing_is_cached_if_an_import_asked_a_server(machine):
    with socket.create_server(("127.0.0.1", 0)) as server:
        machine.install(f"__import__('socket').create_connection({server.getsockname()}).close()")
        assert machine.run() == ["old"] and not any(machine.cache.glob("*"))


def test_an_import_may_ask_about_the_machine(machine):
    machine.install("__import__('platform').processor() * 0")
    assert [(machine.run(), machine.imports) for _ in range(2)] == [(["old"], 3), (["old"], 2)]


def test_a_cached_baseline_lasts_for_the_day(machine):
    tomorrow = """
        import datetime, types, nbsafeloader.processes.baseline_cache as cache
        today = lambda: datetime.date.today() + datetime.timedelta({})
        cache.datetime = types.SimpleNamespace(date=types.SimpleNamespace(today=today))
        in_child(level)
    """
    runs = [(machine.run(tomorrow.format(days)), machine.imports)[1] for days in (0, 0, 1)]
    assert runs == [3, 2, 3]


def test_what_the_user_assigns_is_sent_even_if_nothing_shows_that_the_baseline_is_stale(machine):
    machine.install("io.FileIO('level').read().decode()")
    machine.write("work/mine.py", "import tuned\ndef set_up(): tuned.level = 'old'")
    for level in ("old", "new"):
        machine.write("work/level", level)
        assert machine.run("import mine; mine.set_up(); print(in_child(level))") == ["old"]
    assert machine.imports == 2


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-50], lambda b: b[:-900] + bytes([b[-900] ^ 1]) + b[-899:], lambda b: b""],
    ids=["cut short", "one bit", "empty"],
)
def test_a_damaged_file_is_replaced(machine, damage):
    machine.run()
    [file] = machine.cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [(machine.run(), machine.imports) for _ in range(2)] == [(["old"], 3), (["old"], 2)]


@pytest.mark.skipif(os.name == "nt", reason="a profile is private as a whole")
def test_only_a_folder_that_is_the_owners_alone_is_used(machine):
    machine.run()
    paths = machine.cache, *machine.cache.iterdir()
    assert [stat.S_IMODE(each.stat().st_mode) for each in paths] == [0o700, 0o600]
    machine.cache.chmod(0o777)
    assert (machine.run(), machine.imports) == (["old"], 3)


@pytest.mark.parametrize(
    "name, value, is_kept",
    [
        ("HUB_TOKEN", "made-up-token", False),
        ("SERVICE_APIKEY", "made-up-key", False),
        ("DATABASE", "postgresql://user:made-up@localhost/rows", False),
        ("TOKENIZERS_PARALLELISM", "disabled", True),
    ],
)
def test_nothing_is_cached_if_an_import_read_a_credential(machine, name, value, is_kept):
    machine.install(f"os.environ[{name!r}]")
    assert machine.run("print(in_child(level))", **{name: value}) == [value]
    assert any(machine.cache.glob("*")) == is_kept


def test_nothing_is_cached_if_an_import_read_every_variable(machine):
    machine.install("dict(os.environ) and 'old'")
    bare = {
        name: ""
        for name in os.environ
        if re.search("TOKEN|KEY|SECRET|PASS|AUTH|PROXY|URL", name, re.I)
    }
    assert machine.run(**bare) == ["old"] and not any(machine.cache.glob("*"))


def test_two_at_once_need_one_reference_to_import(machine):
    machine.install("__import__('time').sleep(1) or 'old'")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        log = {"IMPORT_LOG": str(machine.folder / "both")}
        assert [*threads.map(lambda _: machine.run(**log), range(2))] == [["old"]] * 2
    assert len((machine.folder / "both").read_text().splitlines()) == 5


@pytest.mark.parametrize("setting", ["off", os.path.join(os.devnull, "cache")])
def test_children_start_without_a_cache(machine, setting):
    for _ in range(2):
        assert (machine.run(NBSAFELOADER_CACHE=setting), machine.imports) == (["old"], 3)
    assert os.listdir(machine.folder / "work") == ["readme"]


def test_only_the_latest_files_stay(machine):
    machine.cache.mkdir(0o700, parents=True)
    for age in range(30):
        (file := machine.cache / f"{age}.baseline").touch()
        os.utime(file, (1000 - age,) * 2)
    machine.run()
    left = {file.stem for file in machine.cache.iterdir()}
    assert len(left) == 20 and left > {*map(str, range(19))}
