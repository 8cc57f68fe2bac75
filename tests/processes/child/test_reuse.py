"""Under `reuse`, what keeps an interpreter, what retires it, and what the status then says."""

import pytest
from kernel_fixtures import under_reuse

pytestmark = [pytest.mark.slow, under_reuse]

LIBRARY = """
    import concurrent.futures, os, queue, socket, threading, time
    started, kept, count = [], [], 0
    jobs = queue.Queue()
    pool = concurrent.futures.ThreadPoolExecutor(1)

    def start(target):
        threading.Thread(target=target, name="helper", daemon=True).start()
    def wait(): start(lambda: jobs.get())
    def doze(): start(lambda: time.sleep(999))
    def submit(): pool.submit(int).result()
    def connect(): socket.socket().detach()
    def look_up(): os.open(__file__, os.O_RDONLY)
    def keep_open(path): os.open(path, os.O_RDONLY)
    def tick():
        def loop():
            global count
            while not time.sleep(999):
                count += 1
        start(loop)
"""


@pytest.fixture
def notebook(notebook):
    notebook.install("helperkit", LIBRARY)
    notebook.run("import helperkit, threading")
    notebook.run("in_worker(lambda: helperkit.count)")
    return notebook


def test_a_librarys_own_idle_threads_and_descriptors_may_stay(notebook):
    notebook.run("""
        for name in ("wait", "doze", "submit", "connect", "look_up"):
            action = getattr(helperkit, name)
            assert pid_after(action) == pid_after(action) == pid_after(int), (name, cold_start())
        assert not cold_start()
    """)


@pytest.mark.parametrize(
    "action, words",
    [
        ("helperkit.keep_open('rows.csv')", "rows.csv open"),
        ("helperkit.tick()", "thread helper"),
        ("helperkit.start(lambda: time.sleep(999))", "thread helper"),
        (
            "threading.Thread(target=time.sleep, args=[999], name='own', daemon=True).start()",
            "thread own",
        ),
    ],
    ids=["a user's file", "a thread that changes a global", "the user's code", "the user's thread"],
)
def test_what_retires_an_interpreter_is_named(notebook, action, words):
    notebook.run(f"""
        pathlib.Path("rows.csv").touch()
        assert pid_after(lambda: {action}) != pid_after(int)
        assert {words!r} in cold_start(), cold_start()
    """)


def test_a_generator_is_wound_back_only_once_the_notebook_has_its_module(notebook):
    notebook.install("coin", "import random\nrng = random.Random(0)")
    notebook.run("""
        draw = lambda: __import__("coin").rng.random()
        assert pid_after(draw) != pid_after(draw) and "only workers import coin" in cold_start()
        import coin
        assert pid_after(draw) == pid_after(draw) and in_worker(draw) == draw()
    """)


def test_a_variable_counts_if_the_user_sets_it_and_not_if_an_import_does(notebook):
    notebook.install("tuner", "import os\nos.environ['KMP_TUNED'] = '1'")
    notebook.run("""
        before = pid_after(int)
        from tuner import os
        assert in_worker(lambda: (os.getpid(), os.environ["KMP_TUNED"])) == (before, "1")
        os.environ["KMP_TUNED"] = "2"
        assert pid_after(int) != before and "environment variable KMP_TUNED" in cold_start()
    """)


def test_what_a_trainer_sets_does_not_count_either(notebook):
    notebook.install(
        "lightning_fabric",
        """
        import os
        def set_up():
            os.environ.update(PYTORCH_ENABLE_MPS_FALLBACK="1")
        def clear_and_restore():
            before = os.environ.copy()
            os.environ.clear()
            os.environ.update(before)
        """,
    )
    notebook.run("""
        import lightning_fabric
        os.environ["OMP_TUNED"] = "1"
        before = pid_after(int)
        lightning_fabric.set_up()
        lightning_fabric.clear_and_restore()
        assert in_worker(lambda: (os.getpid(), os.environ["PYTORCH_ENABLE_MPS_FALLBACK"])) == (before, "1")
        assert pid_after(lightning_fabric.clear_and_restore) == pid_after(int) == before, cold_start()
        del os.environ["OMP_TUNED"]
        assert pid_after(int) != before and "environment variable OMP_TUNED" in cold_start()
    """)


def test_an_iterator_that_has_raised_stays_usable_and_is_named_while_it_is_held(notebook):
    notebook.run("held = iter(DataLoader(Calls(lambda n: 1 // n, 3), None, num_workers=1))")
    notebook.fail("next(held)")
    notebook.run("""
        assert next(held) == 1
        in_worker(int)
        assert "old iterator" in cold_start() and next(held) == 0
    """)


def test_an_error_of_the_training_loop_whose_traceback_holds_the_iterator(new_kernel):
    kernel = new_kernel()
    kernel.fail("""
        loader = DataLoader(range(9), num_workers=1)
        def train():
            running = iter(loader)
            raise ValueError(next(running))
        train()
    """)
    kernel.run("""
        import psutil
        ready = {each.pid for each in psutil.Process().children(recursive=True)}
        assert set(worker_pids(loader)) <= ready
        assert next(sys.last_traceback.tb_next.tb_next.tb_frame.f_locals["running"]) == 1
    """)


def test_definitions_for_a_pickle_are_loaded_only_when_one_is_named(notebook):
    notebook.run("""
        import pickle, sched
        table, log = np.arange(9000.0), open("log.txt", "w+")
        log.write("tea"); log.seek(0)
        class Sample:
            def value(self): return sched.__name__, table.sum(), log.read()
        stored = pickle.dumps(Sample())
    """)
    notebook.install(
        "peek",
        "import sys\ndef has(name): return name in vars(sys.modules['__main__'])",
    )
    notebook.run("""
        from peek import has
        def read():
            early, sample = has("Sample"), pickle.loads(stored)
            return early, sample, sample.value()
        early, sample, value = in_worker(read)
        assert not early and type(sample) is Sample and value == ("sched", table.sum(), "tea")
    """)


def test_each_worker_init_fn_keeps_interpreters_of_its_own(notebook):
    notebook.run("""
        pid = lambda start: values(Calls(lambda _: os.getpid(), 1), 1, worker_init_fn=start)[0]
        def start(worker): torch.set_flush_denormal(True)
        first = pid(start), pid(None)
        assert first[0] != first[1] and (pid(start), pid(None)) == first
    """)


def test_init_functions_that_only_seed_share_interpreters_and_leave_no_trace(notebook):
    notebook.run("""
        import random
        def alike(worker): random.seed(1), np.random.seed(2), torch.manual_seed(3)
        def apart(worker): np.random.seed(torch.initial_seed() % 2**32)
        def epochs(**options):
            torch.manual_seed(0)
            rows = Calls(lambda _: (os.getpid(), random.random(), np.random.rand(), torch.rand(1).item()), 1)
            found = [values(rows, 1, worker_init_fn=each, **options)[0] for each in (alike, None, apart, alike, None)]
            return {row[0] for row in found}, [row[1:] for row in found]
        pids, drawn = epochs()
        %config NBSafeLoader.warm = "off"
        cold = epochs(multiprocessing_context="fork" if hasattr(os, "fork") else "spawn")[1]
        %config NBSafeLoader.warm = None
        assert len(pids) == 1 and drawn == cold
    """)


def test_a_worker_init_fn_that_fails_everywhere_gives_its_own_error(notebook):
    error = notebook.fail("""
        def start(worker):
            if os.path.exists("broken"): raise KeyError("no such device")
        values(range(1), 1, worker_init_fn=start)
        pathlib.Path("broken").touch()
        values(range(1), 1, worker_init_fn=start)
    """)
    assert "KeyError" in error and "no such device" in error


def test_workers_that_seed_from_their_pid_get_new_ones(notebook):
    notebook.run("""
        def draw():
            np.random.seed(os.getpid())
            return np.random.rand()
        assert in_worker(draw) != in_worker(draw) and "seed from os.getpid()" in cold_start()
    """)


def test_generators_in_c_begin_as_in_a_new_process(notebook):
    notebook.run("""
        import ctypes, cv2
        def draw():
            runtime = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
            return cv2.randu(np.zeros(1), 0, 1)[0], runtime.rand(), os.getpid()
        assert in_worker(draw) == in_worker(draw)
    """)


def test_a_library_that_only_workers_import_is_the_one_on_disk(notebook):
    notebook.run("""
        for release in ("1", "2.0", "3.0.0"):
            install("only_there", f"release = {release!r}")
            assert in_worker(lambda: __import__("only_there").release) == release
    """)


def test_a_temp_folder_that_an_import_made_does_not_retire_it(notebook):
    notebook.install("scratchpad", "import tempfile\nfolder = tempfile.TemporaryDirectory()")
    notebook.run("""
        import scratchpad
        look = lambda: (scratchpad.folder.name, os.getpid())
        assert in_worker(look) == in_worker(look) and in_worker(look)[0] == look()[0]
    """)
