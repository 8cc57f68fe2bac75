"""Whatever we hold, open or start is let go. tests/cases/lifetimes has a sample of each kind."""

import pytest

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
        assert eventually(lambda: len(family()) <= usual + 2 * {"values" not in start})  # restocked
        started = {{each.pid for each in nbsafeloader.workers()[-2:] if each.rank is not None}}
        assert eventually(lambda: started.isdisjoint(family()))
        del kept, outcomes
        forget_last_error()
        sys.unraisablehook = hook
    """)


@pytest.mark.slow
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


@pytest.mark.slow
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
    notebook.run("assert not mp.active_children() and eventually(lambda: not helpers())")
    notebook.run("assert in_worker(lambda: 3) == 3")


def test_a_registered_reducer_sends_a_batch_to_the_parent(notebook):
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


def test_a_class_made_in_a_child_reaches_the_parent_whole(notebook):
    notebook.run("""
        def make():
            class Table: rows = range(10**6), bytes(10**7)
            return Table()
        with mp.Pool(1) as pool:
            assert len(pool.apply(make).rows[1]) == len(in_worker(make).rows[1]) == 10**7
    """)


@pytest.mark.no_torch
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


@pytest.mark.slow
def test_unloading_ends_the_listener_once_the_last_child_has_gone(notebook):
    notebook.run("""
        from nbsafeloader.processes.parent.supervisor import supervisor
        running = iter(DataLoader(range(9), None, num_workers=1))
        is_listening = supervisor().listener()._thread.is_alive
        %unload_ext nbsafeloader
        try:
            time.sleep(1)
            assert is_listening() and list(running) == list(range(9))
            assert eventually(lambda: not is_listening())
        finally:
            %load_ext nbsafeloader
        assert in_worker(lambda: 3) == 3
    """)


@pytest.mark.no_torch
@pytest.mark.slow
def test_the_temp_folder_goes_when_jupyter_shuts_the_kernel_down(new_kernel, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    kernel = new_kernel(prelude=False, TMPDIR=str(temp))
    kernel.run("%%spawnable\nimport multiprocessing as mp\ndef work(): pass")
    kernel.run("process = mp.Process(target=work); process.start(); process.join()")
    assert list(temp.glob("nbsafeloader-*"))
    kernel.manager.shutdown_kernel()
    assert not list(temp.glob("nbsafeloader-*"))
