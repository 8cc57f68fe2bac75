"""The tasks of pools and executors: what they see, how they fail, and what they let go."""

import pytest

SUPERVISOR = "from nbsafeloader.processes.parent.supervisor import supervisor"


@pytest.mark.no_torch
def test_pool_tasks_use_inherited_locks_and_large_globals(notebook):
    notebook.run("""
        import numpy as np
        counter, TABLE = mp.Value("i", 0), np.arange(10**6)
        def count(index):
            with counter.get_lock():
                counter.value += 1
            return int(TABLE[index])
        with mp.Pool(2) as pool:
            assert pool.map(count, range(50), 1) == list(range(50)) and counter.value == 50
            assert [pool.apply(lambda: n * 2) for n in (1, 2)] == [2, 4]
        TABLE += 1
        with mp.Pool(1) as pool:
            assert pool.apply(count, (0,)) == 1
    """)


@pytest.mark.no_torch
@pytest.mark.parametrize(
    "end, named", [("os._exit(3)", "exit code 3"), ("sys.exit()", "in the middle of a task")]
)
def test_a_pool_fails_only_the_task_of_a_worker_that_dies(notebook, end, named):
    notebook.run(f"""
        pool = mp.Pool(1, maxtasksperchild=2)
        tasks = [pool.apply_async(lambda n: n or {end}, (n,)) for n in (0, 1, 2)]
        assert [task.get(200) for task in tasks[1:]] == [1, 2]
        pool.close(); pool.join()
    """)
    assert (error := notebook.fail("tasks[0].get(0)")).startswith("WorkerError") and named in error


def test_shared_memory_made_after_a_pool_is_refused(notebook):
    error = notebook.fail("""
        with mp.Pool(1) as pool:
            counts = torch.zeros(2).share_memory_()
            pool.apply_async(lambda: torch.add(counts, 1)).get(200)
    """)
    assert "counts is of type Tensor" in error and "before the pool" in error


@pytest.mark.no_torch
def test_a_pool_whose_workers_cannot_load_raises(notebook):
    error = notebook.fail("""
        class Licence:
            __slots__ = ("ready",)
            def __getstate__(self): return 1
            def __setstate__(self, state): raise OSError("server is down")
        with mp.Pool(1, print, (Licence(),)) as pool:
            pool.map(abs, [1])
    """)
    assert "initargs[0] is of type Licence" in error


@pytest.mark.no_torch
def test_a_result_that_cannot_be_sent_raises(notebook):
    error = notebook.fail("with mp.Pool(1) as pool: pool.apply(lambda: (n for n in ()))")
    assert "generator" in error


@pytest.mark.no_torch
def test_a_rebound_global_is_freed_while_a_pool_lives(notebook):
    notebook.run("""
        import weakref, numpy as np
        rows, pool = [np.ones(9)], mp.Pool(1)
        first = weakref.ref(rows[0])
        assert pool.apply(lambda: len(rows)) == 1
        rows = None
    """)
    notebook.run("with pool: assert first() is None and pool.apply(lambda: rows) is None")


@pytest.mark.no_torch
def test_a_redefined_class_is_freed_on_both_sides_while_a_pool_lives(notebook):
    notebook.run(f"""
        import gc
        {SUPERVISOR}
        def versions():
            gc.collect()
            return sum(Base in getattr(each, "__bases__", ()) for each in gc.get_objects() if type(each) is type)
        class Base: pass
        pool = mp.Pool(1)
    """)
    for number in range(3):
        notebook.run(f"""
            class Table(Base):
                rows = bytes([{number}]) * 10**6
                def first(self): return self.rows[0]
            assert pool.apply(Table().first) == {number}
        """)
    notebook.run("assert (versions(), pool.apply(versions)) == (1, 1)")
    notebook.run("""
        with pool:
            assert len(list(supervisor().temp.path().glob("*.payload"))) == 2  # the class, and its method
    """)


LOADS_BADLY = """
    from concurrent.futures import ProcessPoolExecutor
    class Argument:
        def __init__(self, *call): self.call = call
        def __reduce__(self): return self.call[0], self.call[1:]
"""


@pytest.mark.no_torch
def test_a_pool_fails_a_task_that_raises_or_exits_as_it_loads(notebook):
    notebook.run(LOADS_BADLY)
    notebook.run("""
        with mp.Pool(1) as pool:
            arguments = Argument(int, "seven"), Argument(os._exit, 3), Argument(int, "7")
            tasks = [pool.apply_async(abs, (each,)) for each in arguments]
            assert tasks[2].get(200) == 7
    """)
    assert (
        "could not load its task" in (error := notebook.fail("tasks[0].get(0)"))
        and "seven" in error
    )
    assert "exit code 3" in notebook.fail("tasks[1].get(0)")


@pytest.mark.no_torch
@pytest.mark.parametrize("library", ["multiprocessing", "multiprocess"])
def test_a_pool_fails_a_task_whose_result_cannot_load(notebook, library):
    notebook.run(LOADS_BADLY)
    notebook.run(f"""
        with __import__({library!r}).get_context("spawn").Pool(1) as pool:
            bad, good = (pool.apply_async(Argument, (int, text)) for text in ("seven", "7"))
            assert good.get(200) == 7
    """)
    error = notebook.fail("bad.get(0)")
    assert "result cannot be loaded" in error and "seven" in error


@pytest.mark.no_torch
def test_an_executor_fails_only_that_task(notebook):
    notebook.run(LOADS_BADLY)
    notebook.run("""
        with ProcessPoolExecutor(1) as executor:
            bad, good = (executor.submit(abs, Argument(int, text)) for text in ("seven", "7"))
        assert good.result() == 7 and "seven" in str(bad.exception())
    """)


@pytest.mark.no_torch
def test_tasks_that_a_terminated_pool_never_read_leave_no_file(notebook):
    notebook.run(f"""
        {SUPERVISOR}
        TABLE = bytes(10**6)
        waiting = lambda: list(supervisor().temp.path().glob("*.payload*"))
        with mp.Pool(1) as pool:
            assert next(pool.imap(lambda n: time.sleep(n) or len(TABLE), range(2000))) == 10**6
            assert waiting()
    """)
    notebook.run("assert not waiting()")


@pytest.mark.no_torch
@pytest.mark.parametrize(
    "submit",
    [
        "pool.apply_async(read, (0,)).get",
        "pool.apply_async(func=Reader().read, args=(0,)).get",
        "pool.apply_async(functools.reduce, (lambda *_: G, [0, 0])).get",
        "pool.map_async(functools.partial(read), [0]).get",
        "pool.starmap_async(lambda _: G, [(0,)]).get",
        "pool.imap(Reader(), [0]).next",
        "pool.imap_unordered(read, [0]).next",
        "executor.submit(read, 0).result",
        "executor.map(read, [0]).__next__",
    ],
)
def test_a_waiting_task_keeps_the_globals_that_it_was_submitted_with(notebook, submit):
    notebook.run(f"""
        import functools, threading, numpy as np
        from concurrent.futures import ProcessPoolExecutor
        def read(_): return G
        class Reader:
            def read(self, _): return G
            __call__ = read
        class Gate:
            def __reduce__(self): return opened.wait() and (int, ())
        opened, waiting = threading.Event(), []
        with mp.Pool(1) if "pool" in {submit!r} else ProcessPoolExecutor(1) as pool:
            executor = pool
            pool.submit(abs, Gate()) if hasattr(pool, "submit") else pool.apply_async(abs, (Gate(),))
            for G in range(3):
                waiting.append({submit})
            del G
            opened.set()
            assert [np.squeeze(get()) for get in waiting] == [0, 1, 2]
    """)


@pytest.mark.no_torch
def test_a_task_finds_the_definitions_that_a_pickle_names(notebook):
    notebook.run("""
        import pickle, dill
        install("job_runner", '''if True:
            import dill, pathlib
            def run(pickled): return dill.loads(pickled)()
            def run_file(name): return run(pathlib.Path(name).read_bytes())
        ''')
        import job_runner
        RATE, LARGE = 3, bytes(2 * 10**6)
        class Order:
            def __call__(self): return RATE
        pathlib.Path("order").write_bytes(pickle.dumps(Order()))
        with mp.Pool(1) as pool:
            assert pool.apply(job_runner.run_file, ("order",)) == 3
            def later(): return len(LARGE)
            assert pool.map(job_runner.run, [pickle.dumps(later)]) == [2 * 10**6]
        with mp.Pool(1) as pool:  # a warm one, which has dill already
            for STEP in (2, 3):
                assert pool.starmap(job_runner.run, [(dill.dumps(lambda: STEP),)]) == [STEP]
    """)


@pytest.mark.no_torch
def test_definitions_that_no_task_uses_cost_a_pool_nothing_large(notebook):
    notebook.run("""
        import io, weakref
        from concurrent.futures import ProcessPoolExecutor
        from nbsafeloader.payload import sender
        from unittest import mock
        opaque = io.StringIO("x" * 10**7)
        def read(): return opaque.read()
        held, sizes = weakref.ref(opaque), []
        with mock.patch.object(sender, "refuse_if_strict", lambda _, pickled: sizes.append(pickled.size)):
            executor = ProcessPoolExecutor(1)
            assert executor.submit(abs, -1).result() == 1 and max(sizes) < 10**6
        del opaque
        with executor: assert held() is None
        chain = []
        for _ in range(10**4): chain = [chain]
        def follow(): return chain
        assert in_child(int) == 0
    """)


@pytest.mark.no_torch
def test_a_pool_imports_no_library_for_definitions_that_no_task_uses(notebook):
    notebook.run("""
        install("seldom_used", "def helper(): pass")
        import json
        from seldom_used import helper
        def unused(): return helper()
        def parse(text): return json.loads(text), "seldom_used" in __import__("sys").__dict__["modules"]
        with mp.Pool(1) as pool:
            assert pool.apply(parse, ("1",)) == (1, False)
    """)
