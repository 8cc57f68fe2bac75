"""Processes, pools, managers and contexts, and turning the shim on and off."""

import subprocess
import sys
import textwrap

import pytest

import nbsafeloader

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


def run_script(folder, source):
    (folder / "job.py").write_text(textwrap.dedent(source))
    run = subprocess.run(
        [sys.executable, "job.py"], cwd=folder, capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0, run.stderr
    return run


@pytest.mark.parametrize("warm", ["auto", "reuse"])
def test_a_script_exits_while_workers_are_warm_or_persistent(tmp_path, monkeypatch, warm):
    monkeypatch.setenv("NBSAFELOADER_WARM", warm)
    run = run_script(
        tmp_path,
        """
        import nbsafeloader
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            nbsafeloader.install()
            loaders = [DataLoader([3], None, num_workers=1, multiprocessing_context="spawn", persistent_workers=kept) for kept in (True, False)]
            print([list(loader) for loader in loaders])
    """,
    )
    assert run.stdout.strip() == "[[3], [3]]" and not run.stderr


def test_another_librarys_start_method_is_left_alone(new_kernel):
    new_kernel(prelude=False, extension=False).run("""
        import joblib.externals.loky  # it adds a start method
        %load_ext nbsafeloader
        import nbsafeloader, pytest
        with pytest.raises(ValueError, match="must be one of"):
            nbsafeloader.get_context("loky")
        with nbsafeloader.get_context().Pool(1) as pool:
            assert pool.apply(lambda: 7) == 7
    """)


def test_loading_is_inert_and_unloading_is_complete(new_kernel):
    kernel = new_kernel(prelude=False, extension=False)
    printed = kernel.run("""
        import multiprocessing, psutil, subprocess, sys
        %load_ext nbsafeloader
        assert "torch" not in sys.modules and not psutil.Process().children()
        %unload_ext nbsafeloader
    """)
    assert not printed
    kernel.run("""
        import multiprocess, torch
        def census():
            modules = [m for n, m in sys.modules.items() if n.startswith(("multiproc", "torch.u", "torch.m", "subp"))]
            owners = modules + [v for m in modules for v in vars(m).values() if type(v) in (type, type(torch.utils.data.DataLoader))]
            return {(id(o), k): id(v) for o in owners for k, v in vars(o).items() if callable(v) or hasattr(v, '__get__')}
        before = census()
        %load_ext nbsafeloader
        assert {k for (_, k), _ in census().items() - before.items()} >= {'dumps', '_Popen', '__iter__'}
        %unload_ext nbsafeloader
        assert census() == before and "spawnable" not in get_ipython().magics_manager.magics["cell"]
    """)


def test_building_a_loader_leaves_the_start_method_unset(tmp_path):
    run_script(
        tmp_path,
        """
        import multiprocessing, nbsafeloader, torch
        nbsafeloader.install()
        torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="spawn")
        assert multiprocessing.get_start_method(allow_none=True) is None
        """,
    )


def test_a_script_is_imported_again_and_sees_what_its_guard_set(tmp_path):
    run = run_script(
        tmp_path,
        """
        import multiprocessing, nbsafeloader
        from concurrent.futures import ThreadPoolExecutor
        THREADS, SIZE = ThreadPoolExecutor(1), 1
        class Job:
            factor = 1
            def run(self): return THREADS.submit(lambda: SIZE * self.factor).result(), Job()
        if __name__ == "__main__":
            nbsafeloader.install()
            SIZE, Job.factor = 3, 5
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                size, job = pool.apply(Job().run)
            print(size, type(job) is Job)
        """,
    )
    assert run.stdout.split() == ["15", "True"]


def test_a_process_subclass_and_a_queue_filled_beforehand(notebook):
    notebook.run("""
        class Task:
            def run(self): return Result(FACTOR)
        class Result:
            def __init__(self, value): self.value = value
        class Consumer(mp.Process):
            def run(self): results.put(tasks.get().run())
        FACTOR, tasks, results = 6, mp.Queue(), mp.Queue()
        tasks.put(Task())
        consumer = Consumer(); consumer.start()
        result = results.get(200); consumer.join()
        assert type(result) is Result and result.value == 6 and consumer.exitcode == 0
    """)


def test_pool_tasks_use_inherited_locks_and_large_globals(notebook):
    notebook.run("""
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


def test_a_result_that_cannot_travel_raises(notebook):
    error = notebook.fail("with mp.Pool(1) as pool: pool.apply(lambda: (n for n in ()))")
    assert "generator" in error


def test_managers_hold_notebook_types(notebook):
    notebook.run("""
        from multiprocessing.managers import BaseManager
        class Tally:
            total = 0
            def add(self, n):
                self.total += n * WEIGHT
                return self.total
        class Tallies(BaseManager): pass
        WEIGHT = 2
        Tallies.register("Tally", Tally)
        with Tallies() as manager:
            tally = manager.Tally()
            in_worker(lambda: tally.add(1))
            assert tally.add(2) == 6
        with mp.Manager() as manager:
            shared = manager.dict(first=Tally())
            assert type(shared["first"]) is Tally and shared.keys() == ["first"]
    """)


def test_tensors_passed_to_ranks_stay_shared(notebook):
    notebook.run("""
        passed, model, held = torch.zeros(1), torch.nn.Linear(1, 1), Calls(torch.zeros(1))
        def write(rank, passed, model, held):
            passed += 1; model.bias.data.fill_(7); held.function += 1
        torch.multiprocessing.spawn(write, (passed, model, held))
        assert (passed.item(), model.bias.item(), held.function.item()) == (1, 7, 0)
    """)


@posix
def test_fork_keeps_its_own_pickling(notebook):
    error = notebook.fail("with mp.get_context('fork').Pool(1) as pool: pool.apply(lambda: 1)")
    assert "pickle" in error


@pytest.mark.parametrize("backend", ["multiprocessing", "multiprocess"])
def test_a_context_needs_no_install_and_leaves_no_patch(new_kernel, backend):
    new_kernel(extension=False, prelude=False).run(f"""
        import nbsafeloader, {backend}.reduction as reduction
        stock, STEP = vars(reduction.ForkingPickler)["dumps"], 4
        with nbsafeloader.get_context(backend={backend!r}).Pool(1) as pool:
            assert pool.map(lambda n: n + STEP, [1, 2]) == [5, 6]
        pool.join()
        assert vars(reduction.ForkingPickler)["dumps"] is stock
    """)


def test_bad_settings_and_contexts(monkeypatch):
    with pytest.raises(ValueError, match="'thread', but must be one of"):
        nbsafeloader.get_context("thread")
    with pytest.raises(ValueError, match="'loky', but must be one of"):
        nbsafeloader.get_context(backend="loky")
    monkeypatch.setenv("NBSAFELOADER_WARM", "hot")
    with pytest.raises(ValueError, match=r"NBSAFELOADER_WARM is 'hot'.*reuse"):
        nbsafeloader.install()


def test_a_missing_private_name_costs_one_warning(new_kernel):
    kernel = new_kernel(extension=False)
    printed = kernel.run("""
        from torch.multiprocessing import ProcessContext
        del ProcessContext.join
        %load_ext nbsafeloader
        %reload_ext nbsafeloader
        assert in_worker(lambda: 3) == 3
    """)
    assert printed.count("ProcessContext.join is missing") == 1
