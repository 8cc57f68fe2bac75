"""Whatever we hold, open or start is let go. tests/cases/lifetimes has a sample of each kind."""

import sys

import pytest

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork or signals")
SUPERVISOR = "from nbsafeloader.processes.parent.supervisor import supervisor"


@pytest.mark.parametrize(
    "use",
    [
        "values(Calls(count))",
        "with suppress(KeyError): values(Calls(lambda index: {}[count(index)]))",
        "with suppress(Exception): values(Calls(lambda index: next(stream) + count(index)))",
        "nbsafeloader.check(count)",
        "with mp.Pool(1) as pool: pool.map(count, [0])",
        "process = mp.Process(target=count, args=(0,)); process.start(); process.join()",
    ],
)
def test_del_frees_what_a_child_was_sent(notebook, use):
    notebook.run(f"""
        import gc, weakref
        from contextlib import suppress
        rows, stream = [np.ones(9)], (n for n in ())
        first = weakref.ref(rows[0])
        def count(index): return len(rows)
        {use}
        del rows
        gc.collect()
        assert first() is None
    """)


def test_a_rebound_global_is_freed_while_a_pool_lives(notebook):
    notebook.run("""
        import weakref
        rows, pool = [np.ones(9)], mp.Pool(1)
        first = weakref.ref(rows[0])
        assert pool.apply(lambda: len(rows)) == 1
        rows = None
    """)
    notebook.run("with pool: assert first() is None and pool.apply(lambda: rows) is None")


def test_a_redefined_class_is_freed_on_both_sides_while_a_pool_lives(notebook):
    notebook.run(f"""
        import gc
        {SUPERVISOR}
        def versions():
            gc.collect()
            return sum(kind.__name__ == "Table" for kind in Base.__subclasses__())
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
            assert len(list(supervisor().temp.path().glob("*.supply"))) == 2  # the class, and its method
    """)


@pytest.mark.parametrize(
    "make",
    [
        "dense.to_sparse()",
        "dense.to_sparse(1).requires_grad_()",
        "torch.sparse_coo_tensor([[1, 1], [0, 0]], [2.0, 3.0], (4, 4))",
        "dense.to_sparse_csr()",
        "dense.to_sparse_csc()",
        "dense.to_sparse_bsr((2, 2))",
        "torch.nn.Parameter(dense.to_sparse())",
    ],
)
def test_sparse_tensors_go_both_ways_and_are_freed(notebook, make):
    notebook.run(f"""
        import weakref
        dense = torch.arange(16.0).view(4, 4)
        sparse = {make}
        sparse.label = "cat"
        def outline(x):
            return type(x), x.layout, x.requires_grad, x.label, x.is_sparse and x.is_coalesced(), x.detach().to_dense().tolist()
        same_in_worker(lambda: outline(sparse))
        back = in_worker(lambda: sparse)
        assert outline(back) == outline(sparse)
        back = weakref.ref(back)
        assert back() is None
    """)


@pytest.mark.parametrize(
    "start",
    [
        "values(range(4), 3)",
        "torch.multiprocessing.spawn(lambda rank: time.sleep(600), nprocs=3)",
        "nbsafeloader.launch(time.sleep, 600, nprocs=3, group_backend='gloo')",
    ],
)
def test_a_failed_start_ends_those_that_had_started(notebook, start):
    notebook.run(f"""
        from unittest import mock
        from nbsafeloader.status.shared_status import SharedStatus
        values(range(4), 3)
        time.sleep(0.5)
        usual, hook = len(family()), sys.unraisablehook
        sys.unraisablehook = lambda _: None  # torch's half-built iterator
        outcomes = [SharedStatus.create(), SharedStatus.create(), OSError("too many open files")]
        with mock.patch.object(SharedStatus, "create", side_effect=outcomes):
            try:
                {start}
            except OSError as error:
                kept = error  # as IPython keeps it
        assert "too many" in str(kept) and not mp.active_children()
        assert eventually(lambda: len(family()) <= usual)
        del kept, outcomes
        forget_last_error()
        sys.unraisablehook = hook
    """)


def test_workers_of_an_iterator_that_was_never_finished_go_with_it(notebook):
    notebook.run("""
        class Failing(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
            def _reset(self, *_, **__): raise OSError("no index file")
            def __del__(self): pass
        try:
            Failing(DataLoader(range(4), num_workers=1))
        except OSError:
            assert mp.active_children()
        assert eventually(lambda: not mp.active_children())
    """)


@pytest.mark.parametrize(
    "collect", ["gc.collect()", "supervisor().listener().call_soon(gc.collect)"]
)
def test_a_collection_on_any_thread_lets_workers_finish(notebook, collect):
    assert not notebook.run(f"""
        import atexit, gc
        {SUPERVISOR}
        def note_exit(_): atexit.register(pathlib.Path("ended").touch)
        class Trial:
            def __init__(self):
                self.batches = iter(DataLoader(range(99), num_workers=1, worker_init_fn=note_exit, collate_fn=lambda _: self is None))
        gc.disable()
        try:
            assert next(Trial().batches) is False
            {collect}
            assert eventually(lambda: not mp.active_children()) and os.path.exists("ended")
        finally:
            gc.enable()
    """)


@pytest.mark.parametrize(
    "wait",
    [
        "process = mp.Process(target=time.sleep, args=(600,)); process.start(); fail(); process.join()",
        "running = iter(DataLoader(Calls(lambda _: time.sleep(600)), num_workers=1)); fail(); next(running)",
        "threading.Timer(1, fail).start(); torch.multiprocessing.spawn(lambda rank: time.sleep(600))",
    ],
)
def test_a_listener_that_fails_raises_in_the_waiter(notebook, wait):
    notebook.run(f"""
        import threading
        from unittest import mock
        {SUPERVISOR}
        def fail():
            closed, _ = mp.Pipe()
            closed.close()
            supervisor().listener().watch(mock.Mock(), closed)
    """)
    assert "the thread that watches child processes failed" in notebook.fail(wait)
    notebook.run("assert not mp.active_children() and eventually(lambda: len(family()) <= 2)")
    notebook.run("assert in_worker(lambda: 3) == 3")


LOADS_BADLY = """
    from concurrent.futures import ProcessPoolExecutor
    class Argument:
        def __init__(self, *call): self.call = call
        def __reduce__(self): return self.call[0], self.call[1:]
"""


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


def test_an_executor_fails_only_that_task(notebook):
    notebook.run(LOADS_BADLY)
    notebook.run("""
        with ProcessPoolExecutor(1) as executor:
            bad, good = (executor.submit(abs, Argument(int, text)) for text in ("seven", "7"))
        assert good.result() == 7 and "seven" in str(bad.exception())
    """)


@posix
def test_tasks_are_sent_whole_while_a_contexts_only_worker_is_replaced(new_kernel):
    new_kernel(prelude=False, extension=False, method="fork").run("""
        import multiprocessing.reduction as reduction, nbsafeloader
        stock = vars(reduction.ForkingPickler)["dumps"]
        with nbsafeloader.get_context().Pool(1, maxtasksperchild=1) as pool:
            for n in range(4):
                worker = pool._pool[0] if pool._pool else None
                assert pool.apply_async(lambda: n).get(200) == n
                worker and worker._popen.wait()
        pool.join()
        del pool
        __import__("gc").collect()
        assert __import__("casekit").eventually(lambda: vars(reduction.ForkingPickler)["dumps"] is stock)
    """)


def test_tasks_that_a_terminated_pool_never_read_leave_no_file(notebook):
    notebook.run(f"""
        {SUPERVISOR}
        TABLE = bytes(10**6)
        waiting = lambda: list(supervisor().temp.path().glob("*.supply*"))
        with mp.Pool(1) as pool:
            assert next(pool.imap(lambda n: time.sleep(n) or len(TABLE), range(2000))) == 10**6
            assert waiting()
    """)
    notebook.run("assert not waiting()")


def test_a_registered_reducer_brings_a_batch_home(notebook):
    notebook.run("""
        class Tagger:
            def __init__(self, language): self.language = language
            def __reduce__(self): raise TypeError("native state")
        nbsafeloader.register(Tagger, lambda tagger: (Tagger, (tagger.language,)))
        assert in_worker(lambda: Tagger("ja")).language == "ja"
    """)


def test_only_what_a_child_made_itself_is_finalized_there(notebook):
    notebook.run("""
        class Note:
            def __init__(self, name): self.name, self.pid = os.path.abspath(name), os.getpid()
            def __del__(self): pathlib.Path(f"{self.name}.{self.pid == os.getpid()}").touch()
        inherited = Note("inherited")
        def use(): inherited.own = Note("own")
        in_worker(use)
        with mp.Pool(1) as pool:
            pool.apply(use)
            pool.close(); pool.join()
        assert [path.name for path in pathlib.Path().glob("*.*")] == ["own.True"]
    """)


def test_an_iterator_at_the_address_of_an_interrupted_one_starts(notebook):
    notebook.run("""
        class Unlucky(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
            def __init__(self, loader):
                torch._C._set_worker_pids(id(self), ())  # what Stop leaves, just after this call
                super().__init__(loader)
        assert list(Unlucky(DataLoader(range(2), None, num_workers=1))) == [0, 1]
    """)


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
        import functools, threading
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


def test_a_class_made_in_a_child_comes_home_whole(notebook):
    notebook.run("""
        def make():
            class Table: rows = range(10**6), bytes(10**7)
            return Table()
        with mp.Pool(1) as pool:
            assert len(pool.apply(make).rows[1]) == len(in_worker(make).rows[1]) == 10**7
    """)


def test_a_process_finalizes_its_objects_while_their_globals_are_there(notebook):
    assert not notebook.run("""
        class Scratch:
            def __del__(self): os.mkdir("finalized")
        def work():
            global kept
            kept = Scratch()
        process = mp.Process(target=work); process.start(); process.join()
        assert os.path.exists("finalized")
    """)


def test_a_running_thread_gives_no_notice(notebook):
    assert not notebook.run("""
        import threading
        done = threading.Event()
        threading.Thread(target=lambda: done.wait()).start()
        in_worker(int)
        done.set()
    """)


def test_unloading_ends_the_listener_once_the_last_child_has_gone(notebook):
    notebook.run("""
        import threading
        is_listening = lambda: "nbsafeloader" in [thread.name for thread in threading.enumerate()]
        running = iter(DataLoader(range(9), None, num_workers=1))
        %unload_ext nbsafeloader
        try:
            time.sleep(1)
            assert is_listening() and list(running) == list(range(9))
            assert eventually(lambda: not is_listening())
        finally:
            %load_ext nbsafeloader
        assert in_worker(lambda: 3) == 3
    """)


def test_the_temp_folder_goes_when_jupyter_shuts_the_kernel_down(new_kernel, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    kernel = new_kernel(prelude=False, TMPDIR=str(temp))
    kernel.run("%%spawnable\nimport multiprocessing as mp\ndef work(): pass")
    kernel.run("process = mp.Process(target=work); process.start(); process.join()")
    assert list(temp.glob("nbsafeloader-*"))
    kernel.manager.shutdown_kernel()
    assert not list(temp.glob("nbsafeloader-*"))
