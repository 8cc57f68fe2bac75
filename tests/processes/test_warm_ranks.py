"""Ranks, pools and executors start warm in a notebook, and are otherwise as under stock spawn."""

import subprocess
import sys

import numpy as np
import pytest
from kernel_fixtures import each_warm_mode, under_reuse

LIBRARIES = {
    "heavy": "seen = []",
    "tuned": "import os\nlevel = os.environ.get('TUNED_LEVEL')",
    "dice": "__path__ = [__file__.removesuffix('dice.py')]",  # so it is a package with cup in it
    "cup": "import random\nrng = random.Random()",
    "only_there": "import os\npid = os.getpid()",
}
HELPERS = """
    import concurrent.futures, multiprocess, psutil
    def helpers():
        found = psutil.Process().children()
        try:
            return [each.pid for each in found if "spawn_main" in str(each.cmdline())]
        except PROCESS_HAS_GONE:
            return helpers()
    def in_rank(function):
        results = mp.get_context("spawn").SimpleQueue()
        torch.multiprocessing.spawn(lambda _: results.put(function()))
        return results.get()
    def in_pool(function, context=mp):
        with context.Pool(1) as pool:
            return pool.apply(function)
    def in_multiprocess(function):
        return in_pool(function, multiprocess.get_context("spawn"))
    def in_executor(function):
        with concurrent.futures.ProcessPoolExecutor(1) as executor:
            return executor.submit(function).result()
"""

# Its tests count a kernel's idle processes, and the last one changes the kernel's threads.
pytestmark = pytest.mark.kernel_group("warm ranks")
RANK = pytest.param("in_rank", marks=pytest.mark.slow)
POOL, *OTHER_POOLS = (
    pytest.param(run, marks=pytest.mark.no_torch)
    for run in ("in_pool", "in_multiprocess", "in_executor")
)
every_kind = pytest.mark.parametrize("run", [RANK, POOL, *OTHER_POOLS])


@pytest.fixture
def notebook(notebook):
    for name, source in LIBRARIES.items():
        notebook.install(name, source)
    notebook.run(HELPERS)
    return notebook


@each_warm_mode
@every_kind
def test_a_later_rank_or_pool_is_warm_and_has_nothing_of_an_earlier_one(notebook, run):
    notebook.run(f"""
        import heavy
        def look():
            import only_there
            heavy.seen.append(1)
            return os.getpid(), only_there.pid, heavy.seen, os.getppid()
        first, *_ = {run}(look)
        assert eventually(lambda: len(helpers()) > 1)  # the reference is one
        ready = helpers()
        pid, importer, seen, parent = {run}(look)
        assert pid == importer != first and seen == [1] and not psutil.pid_exists(pid)
        assert pid in ready or parent in ready, "it started cold"
    """)


@pytest.mark.no_torch
@each_warm_mode
def test_what_a_task_imported_is_ready_for_the_next_pool(notebook):
    notebook.run("""
        import colorsys
        has = lambda: "colorsys" in __import__("sys").modules
        with mp.Pool(1) as pool:
            pool.apply(colorsys.rgb_to_hsv, (0, 0, 0))
        assert eventually(lambda: in_pool(has))
    """)


ENDING = """
    import atexit, ctypes, gzip, os, pathlib, sys, threading, time

    def work(_rank, folder):
        global log, packed
        log, packed = open(folder / "log", "w"), gzip.open(folder / "gz", "wt")
        log.write("own"), packed.write("packed")
        atexit.register(log.write, ", then the handler's")
        atexit.register(packed.close)
        threading.Timer(0.3, (folder / "thread").write_text, ["joined"]).start()
        if os.name == "posix":
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"in C", ctypes.c_void_p(libc.fopen(bytes(folder / "c"), b"w")))

    def leave(_rank): sys.exit(7)

    def endings():
        import multiprocessing, torch.multiprocessing
        found = []
        for name in ("rank", "pool"):
            (folder := pathlib.Path(name).absolute()).mkdir()
            if name == "rank":
                torch.multiprocessing.spawn(work, (folder,))
            else:
                pool = multiprocessing.get_context("spawn").Pool(1)
                pool.apply(work, (0, folder)), pool.close(), pool.join()
            found.append({p.name: (gzip.open if p.name == "gz" else open)(p, "rt").read() for p in sorted(folder.iterdir())})
        try:
            torch.multiprocessing.spawn(leave)
        except Exception as error:
            return [*found, error.exit_code]

    if __name__ == "__main__":
        print(endings())
"""


@pytest.mark.slow
@each_warm_mode
def test_warm_ranks_and_pools_end_as_under_stock_spawn(notebook, tmp_path):
    notebook.write("stock/ending.py", ENDING)
    notebook.write("ending.py", ENDING)
    stock = subprocess.check_output(
        [sys.executable, "ending.py"], cwd=tmp_path / "stock", text=True
    )
    assert "own, then the handler's" in stock and "joined" in stock
    notebook.run("in_rank(int); import ending")
    assert notebook.run("print(ending.endings())").strip() == stock.strip()


@each_warm_mode
@pytest.mark.skipif(sys.platform != "linux", reason="the name goes with its last user elsewhere")
@every_kind
def test_shared_memory_that_a_warm_child_makes_outlives_it(notebook, run):
    notebook.run(f"""
        import multiprocessing.shared_memory, multiprocess.shared_memory
        backend = {"multiprocess" if run == "in_multiprocess" else "multiprocessing"}.shared_memory
        name = {run}(lambda: backend.SharedMemory(create=True, size=8).name)
        assert not eventually(lambda: not os.path.exists(f"/dev/shm/{{name}}"), 1)
        backend.SharedMemory(name).unlink()
    """)


@pytest.mark.parametrize("run", [RANK, POOL])
@each_warm_mode
def test_a_variable_that_is_read_at_start_reaches_warm_children(notebook, run):
    notebook.run(f"""
        flag = lambda: sys.flags.no_user_site
        assert {run}(flag) == 0
        os.environ["PYTHONNOUSERSITE"] = "1"
        try:
            assert {run}(flag) == 1
        finally:
            del os.environ["PYTHONNOUSERSITE"]
    """)


@pytest.mark.slow
@pytest.mark.no_torch
@each_warm_mode
def test_a_variable_that_is_set_only_between_two_runs_reaches_neither(notebook):
    notebook.run("""
        import tuned
        look = lambda: (sys.flags.no_user_site, __import__("tuned").level)
        for name in ("TUNED_LEVEL", "PYTHONNOUSERSITE"):
            with mp.Pool(1) as pool:
                before = pool.apply(look)
                os.environ[name] = "1"
            time.sleep(1)  # in which the next would be made ready
            del os.environ[name]
            assert in_pool(look) == before == look(), name
    """)


@under_reuse
@pytest.mark.slow
@pytest.mark.no_torch
@pytest.mark.parametrize(
    "name, reading, change",
    [
        ("located", "pathlib.Path('data').absolute()", "os.mkdir('other'); os.chdir('other')"),
        ("completed", "os.path.abspath('data')", "os.mkdir('other'); os.chdir('other')"),
        ("copying", "os.environ.copy().get('LATER')", "os.environ['LATER'] = '1'"),
    ],
)
def test_what_an_import_read_stays_as_it_was_then(new_kernel, name, reading, change):
    kernel = new_kernel()
    kernel.install(name, f"import os, pathlib\nvalue = {reading}")
    kernel.run(HELPERS)
    kernel.run(f"""
        import {name} as library
        look = lambda: library.value
        assert in_pool(look) == look()
        {change}
        assert in_pool(look) == in_pool(look) == look()
    """)


@under_reuse
@pytest.mark.slow
@pytest.mark.no_torch
def test_waiting_interpreters_import_in_the_folder_of_the_last_start(new_kernel):
    kernel = new_kernel()
    kernel.install("located", "import os\nvalue = os.getcwd()")
    kernel.run(HELPERS)
    kernel.run("""
        import located
        look = lambda: located.value
        with mp.Pool(1) as pool:
            assert pool.apply(look) == look()
            os.mkdir("other"); os.chdir("other")
        time.sleep(2)  # in which the next is made ready
        os.chdir("..")
        assert in_pool(look) == look()
    """)


@each_warm_mode
@pytest.mark.parametrize("run", [pytest.param("in_worker", marks=pytest.mark.slow), RANK, POOL])
def test_a_generator_that_only_children_import_is_new_in_each_as_under_fork(notebook, run):
    notebook.run(f"""
        import dice
        def draw():
            import dice.cup
            return dice.cup.rng.random()
        assert len({{{run}(draw) for _ in range(3)}}) == 3 and "dice.cup" not in sys.modules
    """)


@under_reuse
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="no other system has the fork mode")
def test_the_server_does_not_import_what_only_reused_workers_did(new_kernel):
    kernel = new_kernel()
    kernel.install("cup", LIBRARIES["cup"])
    kernel.run("""
        draw = lambda: __import__("cup").rng.random()
        in_worker(draw)
        %config NBSafeLoader.warm = "fork"
        assert in_worker(draw) != in_worker(draw)
    """)


@pytest.mark.slow
@pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 1 always imports it")
def test_pools_draw_apart_if_only_workers_have_had_numpys_generator(new_kernel):
    new_kernel().run("""
        drawn = set()
        for _ in range(3):
            in_worker(int)
            with mp.Pool(1) as pool:
                drawn.add(pool.apply(lambda: np.random.rand()))
        assert len(drawn) == 3 and "numpy.random" not in sys.modules
    """)


@pytest.mark.slow
@each_warm_mode
def test_ranks_that_nobody_seeded_have_no_seed_waiting_for_their_gpus(notebook):
    notebook.run("""
        queued = lambda: len([*filter(None, torch.cuda._lazy_seed_tracker.get_calls())])
        assert in_rank(queued) == in_rank(queued) == in_pool(queued) == queued() == 0
    """)


@pytest.mark.slow
@pytest.mark.no_torch
@each_warm_mode
def test_waiting_interpreters_go_when_idle(notebook):
    notebook.run("""
        in_pool(int)
        %config NBSafeLoader.idle_seconds = 1
        gone = eventually(lambda: not helpers())
        %config NBSafeLoader.idle_seconds = None
        assert gone and in_pool(int) == 0
    """)


@pytest.mark.slow
@each_warm_mode
def test_an_import_that_runs_a_parallel_operation_hangs_none(notebook):
    notebook.install(
        "parallel", "import torch\ntorch.set_num_threads(2)\ntable = torch.ones(2**22).exp()"
    )
    notebook.run("""
        import parallel
        total = lambda: (torch.set_num_threads(2), float(parallel.table.exp().max()))[1]
        assert in_worker(lambda: float(parallel.table[0])) == float(parallel.table[0])
        assert in_rank(total) == in_pool(total) == in_rank(total) == total()
    """)
