"""Warm workers give what cold ones give, and nothing piles up."""

import ast
import subprocess
import sys
import textwrap

import pytest
from edits import EDITS
from kernel_fixtures import each_warm_mode

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
# The server that forks workers also forks a pool's, which need no torch.
each_way_to_keep = pytest.mark.parametrize(
    "warm, run",
    [
        pytest.param("reuse", "in_worker", marks=pytest.mark.slow),
        pytest.param(
            "fork", "in_prepared_child", marks=[pytest.mark.slow, pytest.mark.no_torch, linux]
        ),
        pytest.param("fork", "in_worker", marks=[pytest.mark.soak, linux]),
    ],
)


@each_warm_mode
def test_the_same_interpreter_or_server_serves_again(notebook, warm):
    who = "os.getpid" if warm == "reuse" else "os.getppid"
    notebook.run(f"""
        class Anything(torch.utils.data.Dataset[int]):
            def __len__(self): return 1
            def __getitem__(self, index): return {who}()
        values(Anything(), 1)
        assert len({{values(Anything(), 1)[0] for _ in range(5)}} - {{os.getpid()}}) == 1
    """)


@each_warm_mode
def test_a_folder_that_was_missing_at_an_earlier_epoch_is_searched(notebook):
    notebook.run("""
        import importlib.util, sched
        class Finder:
            library = sched  # new to the server, which searches the path for it
            def __len__(self): return 1
            def __getitem__(self, index): return importlib.util.find_spec("latecomer") is not None
        folder = pathlib.Path("later").resolve()
        sys.path.insert(0, str(folder))
        try:
            assert values(Finder(), 1) == [False]
            folder.mkdir(); (folder / "latecomer.py").touch()
            assert values(Finder(), 1) == [True]
        finally:
            sys.path.remove(str(folder))
    """)


@each_way_to_keep
def test_the_folder_of_an_earlier_epoch_can_be_deleted(new_kernel, run):
    new_kernel().run(f"""
        home = os.getcwd()
        for _ in range(2):
            os.mkdir("run"); os.chdir("run")
            pathlib.Path("mark").touch()
            assert {run}(os.listdir) == ["mark"]
            os.unlink("mark"); os.chdir(home); os.rmdir("run")
        import colorsys
        assert {run}(lambda: colorsys and os.getcwd()) == home
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to delete it")
@pytest.mark.parametrize(
    "start", ["in_worker(int)", "mp.Process(target=int).start()", "mp.Pool(1)"]
)
@each_warm_mode
def test_a_start_from_a_deleted_folder_says_so(notebook, start):
    notebook.run("home = os.getcwd(); os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')")
    notebook.run(f"""
        try:
            {start}
        except FileNotFoundError as error:
            said = str(error)
        finally:
            os.chdir(home)
        assert "working folder has been deleted" in said and in_worker(os.getcwd) == home
    """)


@pytest.mark.slow
@each_warm_mode
def test_workers_that_end_together_all_end_well(notebook, warm):
    assert not notebook.run(f"""
        import warnings
        pids = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there are more workers than cores
            for _ in range(20):
                assert values(range(8), 3) == list(range(8))
                pids.append(sorted(worker.pid for worker in loader_workers()[-3:]))
        assert {warm!r} == "fork" or pids[-1] == pids[-2], "they were not reused"
    """)


@pytest.mark.parametrize(
    "change, probe",
    [
        ("os.environ.update(LEFT='1')", "os.environ.get('LEFT')"),
        ("os.chdir('..')", "os.getcwd()"),
        ("globals().update(left=1)", "'left' in globals()"),
        ("torch.set_default_dtype(torch.float64)", "torch.zeros(1).dtype"),
        ("setattr(string, 'capwords', lambda _: 'left')", "string.capwords('a')"),
        ("setattr(string, 'digits', 'left')", "string.digits"),
        ("logging.getLogger('left').setLevel(5)", "logging.getLogger('left').level"),
        ("logging.addLevelName(17, 'left')", "logging.getLevelName(17)"),
        (
            "(os.environ.update(TZ='JST-9'), getattr(time, 'tzset', int)())",
            "time.localtime(0).tm_hour",
        ),
        ("sys.set_int_max_str_digits(9999)", "sys.get_int_max_str_digits()"),
        (
            "bool(type('Left', (torch.overrides.BaseTorchFunctionMode,), {})().__enter__())",
            "torch.overrides.has_torch_function([torch.ones(1)])",
        ),
        ("sys.path.append('left')", "'left' in sys.path"),
        ("os.umask(0o77)", "(mask := os.umask(0), os.umask(mask))[0]"),
        pytest.param(
            "threading.Thread(target=time.sleep, args=(99,), name='left', daemon=True).start()",
            "'left' in [thread.name for thread in threading.enumerate()]",
            marks=pytest.mark.slow,
        ),
    ],
)
@each_warm_mode
def test_nothing_leaks_into_the_next_worker(notebook, change, probe):
    notebook.run(f"""
        import logging, string, threading
        in_worker(lambda: {change})
        same_in_worker(lambda: {probe})
    """)


@pytest.mark.slow
@each_warm_mode
def test_no_change_to_a_library_reaches_the_next_job(notebook, warm):
    """The first job also imports the library, between two changes of its own."""
    retiring = {"array in place", "seeded generator"}  # apart, or one would hide the other
    notebook.run(f"""
        import string
        importlib.import_module("unheard.state")  # or what its import makes up would retire each
        def job(edits):
            digits, string.digits = string.digits, "changed"
            import unheard.state as lib
            names = dict(lib=lib, settings=sys.modules["unheard"].settings, sys=sys)
            found = repr([digits, *(eval(probe, names) for _, probe in {[*EDITS.values()]!r})])
            for edit in edits:
                exec(edit, names)
            return found, lib.first_gain(), os.getpid()
        first, gain, pid = in_worker(lambda: job({[edit for name, (edit, _) in EDITS.items() if name not in retiring]!r}))
        second = in_worker(lambda: job([{EDITS["array in place"][0]!r}]))
        assert gain == 7 and second[:2] == in_worker(lambda: job([]))[:2] == (first, 1)
        assert second[2] == pid or {warm!r} == "fork"
        in_worker(lambda: job([{EDITS["seeded generator"][0]!r}]))
        assert in_worker(lambda: job([]))[:2] == (first, 1)
    """)


@each_warm_mode
def test_a_job_cannot_keep_its_own_value_where_the_notebook_had_one(notebook):
    notebook.run("import string\nstring.extra = 'notebook'")
    notebook.run("in_worker(lambda: setattr(string, 'extra', 'job'))\ndel string.extra")
    notebook.run("assert in_worker(lambda: vars(string).get('extra')) is None")


ENDINGS = """
    import atexit, gzip, logging.handlers, multiprocessing.util, pathlib, threading, time, weakref
    import torch

    def slowly(path):
        time.sleep(0.3)
        path.write_text("joined")

    class Data:
        def __init__(self, folder, with_thread): self.folder, self.with_thread = folder, with_thread
        def __len__(self): return 1
        def __getitem__(self, _):
            global module_log
            at = self.folder.joinpath
            self.log, self.packed, module_log = open(at("own"), "w"), gzip.open(at("gz"), "wt"), open(at("global"), "w")
            for file in (self.log, self.packed, module_log):
                file.write("written")
            atexit.register(self.packed.close)
            atexit.register(self.log.write, ", then second")
            atexit.register(self.log.write, ", then first")
            weakref.finalize(self, at("finalize").write_text, "ran")
            multiprocessing.util.Finalize(None, at("mp").write_text, ("ran",), exitpriority=0)
            held_back = logging.handlers.MemoryHandler(9, target=logging.FileHandler(at("log")))
            logging.getLogger("endings").addHandler(held_back)
            logging.getLogger("endings").warning("logged")
            if self.with_thread:
                threading.Thread(target=slowly, args=(at("thread"),)).start()

    def written(name, with_thread=True, **options):
        (folder := pathlib.Path(name).absolute()).mkdir()
        list(torch.utils.data.DataLoader(Data(folder, with_thread), num_workers=1, collate_fn=len, **options))
        return {p.name: (gzip.open if p.name == "gz" else open)(p, "rt").read() for p in sorted(folder.iterdir())}

    if __name__ == "__main__":
        print(written("stock", multiprocessing_context="spawn"))
"""


@pytest.fixture(scope="module")
def written_under_stock_spawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    (folder / "endings.py").write_text(textwrap.dedent(ENDINGS))
    return ast.literal_eval(
        subprocess.check_output([sys.executable, "endings.py"], cwd=folder, text=True)
    )


@pytest.mark.slow
@each_warm_mode
def test_a_worker_ends_as_under_stock_spawn(notebook, written_under_stock_spawn, warm):
    assert written_under_stock_spawn["own"] == "written, then first, then second"
    notebook.write("endings.py", ENDINGS)
    assert not notebook.run(f"""
        import endings
        stock = {written_under_stock_spawn!r}
        assert (found := endings.written("with a thread")) == stock, found
        del stock["thread"]
        for name in ("first", "second"):
            assert (found := endings.written(name, False)) == stock, found
        assert os.name == "nt" or {warm!r} == "fork" or len({{w.pid for w in loader_workers()[-2:]}}) == 1
    """)
    if warm == "reuse":  # once is enough
        notebook.run("%config NBSafeLoader.warm = 'off'\nfound = endings.written('cold', False)")
        notebook.run("%config NBSafeLoader.warm = None\nassert found == stock, found")


@pytest.mark.slow
@each_warm_mode
def test_a_librarys_own_exit_handler_runs_when_its_interpreter_goes(notebook):
    notebook.install(
        "meter",
        """
        import atexit, os
        seen, path = [], os.path.abspath("meter.txt")
        atexit.register(lambda: seen and print(*seen, file=open(path, "a"), flush=True))
        """,
    )
    notebook.run("""
        %reload_ext nbsafeloader
        import meter
        in_worker(lambda: meter.seen.append("read"))
        %reload_ext nbsafeloader
        assert eventually(lambda: os.path.exists("meter.txt") and open("meter.txt").read() == "read\\n")
    """)


@pytest.mark.slow
@each_warm_mode
def test_a_librarys_exit_handler_runs_if_a_dismissal_comes_during_an_import(notebook):
    notebook.install(
        "gauge",
        """
        import atexit, os
        notes = []
        atexit.register(lambda: notes and os.mkdir(notes[0]))
        """,
    )
    notebook.install(
        "slow",
        f"""
        import multiprocessing, pathlib, time
        class Rows(list): pass
        if multiprocessing.current_process().name != "MainProcess":
            pathlib.Path({str(notebook.folder / "importing")!r}).touch()
            time.sleep(1)
        """,
    )
    notebook.run("""
        %reload_ext nbsafeloader
        import gauge
        in_worker(lambda: gauge.notes.append(os.path.abspath("noted")))
        import slow
        DataLoader(slow.Rows([1]), num_workers=1)
        assert eventually(lambda: os.path.exists("importing"))
        %reload_ext nbsafeloader
        assert eventually(lambda: os.path.exists("noted"))
    """)


@pytest.mark.parametrize(
    "warm, count",
    [
        pytest.param("reuse", 4, marks=pytest.mark.slow),
        pytest.param("fork", 12, marks=[pytest.mark.slow, linux]),
        pytest.param("fork", 40, marks=[pytest.mark.soak, linux]),
    ],
)
def test_an_interrupt_at_any_step_of_a_start_leaves_nothing(notebook, count):
    notebook.run("""
        import random, signal
        def count_down(frame, event, called):
            global steps_left
            # Python acts on a signal at these two. Packing has no side effects, and most of them.
            where = {"call": frame.f_back, "c_return": frame}.get(event)
            if getattr(called, "__name__", "") == "__enter__":
                return  # only 3.14 stops here, and then no `with` releases its lock
            if where and any(name in where.f_code.co_filename for name in ("processes", "loaders", "dataloader")):
                if (steps_left := steps_left - 1) == 0:
                    signal.raise_signal(signal.SIGINT)
        def finishes(steps):
            global steps_left
            loader, steps_left = DataLoader(range(4), None, num_workers=2), steps
            try:
                sys.setprofile(count_down)
                batches = iter(loader)
            except KeyboardInterrupt:
                return False
            finally:
                sys.setprofile(None)
            assert list(batches) == [0, 1, 2, 3]
            return True
    """)
    notebook.run(f"""
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # torch's half-built iterator
        assert finishes(0) and finishes(0)
        usual, stopped = len(family()), 0
        for step in random.Random(0).sample(range(1, -steps_left), {count}):
            stopped += not finishes(step)
            assert eventually(lambda: not mp.active_children() and len(family()) <= usual), step
        forget_last_error()
        sys.unraisablehook = hook
        assert stopped > 2 and finishes(0) and eventually(lambda: not memory_files(family()))
    """)


@pytest.mark.skipif(sys.platform == "darwin", reason="NumPy has Accelerate there, not OpenBLAS")
@each_way_to_keep
def test_a_thread_variable_reaches_native_libraries(notebook, run):
    notebook.run(f"""
        import numpy, threadpoolctl
        count = lambda: numpy and {{p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"}}
        {run}(count)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        try:
            assert {run}(count) == {{1}}
        finally:
            del os.environ["OPENBLAS_NUM_THREADS"]
    """)


@each_way_to_keep
def test_a_library_that_only_workers_import_reads_todays_environment(notebook, run):
    notebook.install("taster", "import os\nflavour = os.environ.copy().get('FLAVOUR')")
    notebook.run(f"""
        taste = lambda: __import__("taster").flavour
        os.environ["FLAVOUR"] = "mint"
        assert {run}(taste) == "mint"
        del os.environ["FLAVOUR"]
        assert {run}(taste) is None
    """)


@pytest.mark.slow
@each_warm_mode
def test_a_library_that_keeps_a_thread_has_it_in_workers(notebook):
    notebook.install(
        "ticker",
        """
        import threading
        thread = threading.Thread(target=threading.Event().wait, daemon=True)
        thread.start()
        """,
    )
    notebook.run("""
        import ticker
        assert [in_worker(lambda: ticker.thread.is_alive()) for _ in range(2)] == [True, True]
    """)


@pytest.mark.parametrize(
    "count", [pytest.param(12, marks=pytest.mark.slow), pytest.param(100, marks=pytest.mark.soak)]
)
@linux
@each_warm_mode
def test_many_epochs_stay_flat(notebook, count):
    notebook.run(f"""
        import psutil, tempfile
        def usage():
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            return len(family), sum(p.num_fds() for p in family), sum(p.memory_info().rss for p in family)
        def epochs(count):
            for epoch in range(count):
                assert len(list(loaders[0])) == 4
                next(iter(loaders[1]))
            time.sleep(1)
            return usage()
        data = torch.rand(8, 2**16)
        loaders = [DataLoader(data, 2, num_workers=count) for count in (2, 1)]
        before, after = epochs({max(count // 10, 4)}), epochs({count})
        assert after[0] <= before[0] and after[1] <= before[1] + 4, (before, after)
        assert after[2] < before[2] + 50e6 and len(nbsafeloader.workers()) < 12, (before, after)
    """)


@pytest.mark.slow
@linux
@each_warm_mode
def test_workers_map_one_copy_of_an_array(notebook):
    notebook.run("""
        import psutil
        array, tensor = np.ones(2**23), torch.ones(2**24)  # 67 MB each
        def unshared():
            memory = psutil.Process().memory_info()
            return memory.rss - memory.shared
        bare = max(values(Calls(lambda _: unshared())))
        for total, taken in values(Calls(lambda _: (float(array.sum()) + float(tensor.sum()), unshared()))):
            assert total == 3 * 2**23 and taken < bare + 33e6, (bare, taken)
    """)


@pytest.mark.slow
@each_warm_mode
def test_idle_children_hold_no_files_and_then_go(notebook):
    notebook.run("""
        file, mapped = open("data", "w+b"), np.memmap("mapped", mode="w+", shape=9)
        assert in_worker(lambda: (file.tell(), int(mapped[0]))) == (0, 0)
        if os.name == "nt":  # which deletes no file that a process holds
            file.close(), mapped._mmap.close(), os.remove("data"), os.remove("mapped")
        held = [f.path for p in helpers() if os.name != "nt" for f in p.open_files()]
        assert helpers() and not [path for path in held if path.startswith(os.getcwd())], held
        %config NBSafeLoader.idle_seconds = 0.2
        assert eventually(lambda: not helpers()), [p.as_dict(["pid", "status", "cmdline"]) for p in helpers()]
        %config NBSafeLoader.idle_seconds = None
        assert in_worker(lambda: 1) == 1
    """)


@pytest.mark.slow
@linux
@each_warm_mode
def test_short_shared_memory_falls_back_to_a_file_and_says_so_once(notebook):
    printed = notebook.run("""
        from unittest import mock
        array = np.arange(10**7)
        from nbsafeloader.base.system import system
        with mock.patch.object(type(system), "memory_file", lambda _: open("/dev/full", "w+b")):
            assert [in_worker(lambda: int(array[-1])) for _ in range(2)] == [10**7 - 1] * 2
    """)
    assert printed.count("shared memory is nearly full") == 1
