"""Warm workers give what cold ones give, and nothing piles up."""

import contextlib
import sys

import pytest
from conftest import PRELUDE
from kernel import UNDER_WINE, Kernel

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module", params=["fork", "reuse"] if sys.platform == "linux" else ["reuse"])
def module_kernel(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    with contextlib.closing(Kernel(folder, NBSAFELOADER_WARM=request.param)) as kernel:
        kernel.mode = request.param
        kernel.run(PRELUDE)
        yield kernel


def test_the_same_interpreter_or_server_serves_again(notebook):
    who = "os.getpid" if notebook.mode == "reuse" else "os.getppid"
    notebook.run(f"""
        class Anything(torch.utils.data.Dataset[int]):
            def __len__(self): return 1
            def __getitem__(self, index): return {who}()
        values(Anything(), 1)
        assert len({{values(Anything(), 1)[0] for _ in range(5)}} - {{os.getpid()}}) == 1
    """)


def test_workers_that_end_together_all_end_well(notebook):
    assert not notebook.run("""
        import warnings
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there are more workers than cores
            for _ in range(20):
                assert values(range(8), 3) == list(range(8))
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
        ("sys.path.append('left')", "'left' in sys.path"),
        ("os.umask(0o77)", "(mask := os.umask(0), os.umask(mask))[0]"),
        (
            "threading.Thread(target=time.sleep, args=(99,), name='left', daemon=True).start()",
            "'left' in [thread.name for thread in threading.enumerate()]",
        ),
    ],
)
def test_nothing_leaks_into_the_next_worker(notebook, change, probe):
    notebook.run(f"""
        import logging, string, threading
        in_worker(lambda: {change})
        same_in_worker(lambda: {probe})
    """)


@linux
def test_a_worker_ends_as_a_forked_one_does(notebook):
    notebook.run("""
        import atexit
        def endings(method):
            def leave(rows):
                atexit.register(pathlib.Path(f"{method}.atexit").touch)
                mp.util.Finalize(None, pathlib.Path(f"{method}.finalizer").touch, exitpriority=0)
            batches([0], 1, collate_fn=leave, multiprocessing_context=method)
            return sorted(path.suffix for path in pathlib.Path().glob(f"{method}.*"))
        assert endings("spawn") == endings("fork") != []
    """)


def test_a_thread_variable_reaches_native_libraries(notebook):
    notebook.run("""
        import threadpoolctl
        count = lambda: {p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"}
        in_worker(count)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        try:
            assert in_worker(count) == {1}
        finally:
            del os.environ["OPENBLAS_NUM_THREADS"]
    """)


def test_a_library_that_keeps_a_thread_has_it_in_workers(notebook):
    notebook.write(
        "site-packages/ticker.py",
        """
        import threading
        thread = threading.Thread(target=threading.Event().wait, daemon=True)
        thread.start()
        """,
    )
    notebook.run("""
        sys.path.append(os.path.abspath("site-packages"))
        import ticker
        assert [in_worker(lambda: ticker.thread.is_alive()) for _ in range(2)] == [True, True]
    """)


@linux
def test_hundreds_of_epochs_stay_flat(notebook):
    notebook.run("""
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
        before, after = epochs(10), epochs(100)
        assert after[0] <= before[0] and after[1] <= before[1] + 4, (before, after)
        assert after[2] < before[2] + 50e6 and len(nbsafeloader.workers()) < 12, (before, after)
    """)


def test_kept_batches_need_few_descriptors_and_are_never_overwritten(notebook):
    notebook.run("""
        import psutil
        scratch = torch.zeros(2**16)
        opened = getattr(psutil.Process(), "num_fds", lambda: 0)
        before = opened()
        kept = values(Calls(lambda index: scratch.fill_(index), 400))
        assert [batch.unique().tolist() for batch in kept] == [[index] for index in range(400)]
        assert kept[0].is_shared() and opened() < before + 100
    """)


def test_memory_is_used_again_only_for_batches_that_nobody_holds(notebook):
    notebook.run("""
        from torch.utils.data import default_collate
        held = []
        def collate(rows):
            held.extend([batch] if (batch := default_collate(rows))[0, 0] == 1 else [])
            return batch, [each.unique().tolist() for each in held]
        rows = Calls(lambda index: torch.full((2**16 + index % 3,), index), 60)
        kept = []
        for index, (batch, in_worker) in enumerate(DataLoader(rows, num_workers=1, collate_fn=collate)):
            assert batch.unique().tolist() == [index] and in_worker in ([], [[1]])
            kept += [batch[0, -5:].numpy()] * (index % 7 == 0)
        assert [set(view) for view in kept] == [{index} for index in range(0, 60, 7)]
    """)


@linux
def test_workers_map_one_copy_of_an_array(notebook):
    notebook.run("""
        array, tensor = np.ones(2**25), torch.ones(2**26)
        def read(_):
            return float(array.sum() + tensor.sum()), psutil.Process().memory_info()
        import psutil
        for total, memory in values(Calls(read)):
            assert total == 3 * 2**25 and memory.rss - memory.shared < 400e6, memory
    """)


@pytest.mark.skipif(UNDER_WINE, reason="Wine cannot list a process's files")
def test_idle_children_hold_no_files_and_then_go(notebook):
    notebook.run("""
        import psutil
        def idle():
            command = lambda p: str(p.as_dict(["cmdline"]))
            try:
                return [p for p in psutil.Process().children() if "resource_tracker" not in command(p)]
            except psutil.NoSuchProcess:  # one has just gone
                return idle()
        file, mapped = open("data", "w+b"), np.memmap("mapped", mode="w+", shape=9)
        assert in_worker(lambda: (file.tell(), int(mapped[0]))) == (0, 0)
        held = [f.path for p in idle() for f in p.open_files()]
        assert idle() and not [path for path in held if path.startswith(os.getcwd())], held
        %config NBSafeLoader.idle_seconds = 0.2
        assert eventually(lambda: not idle())
        %config NBSafeLoader.idle_seconds = None
        assert in_worker(lambda: 1) == 1
    """)


@linux
def test_short_shared_memory_falls_back_to_a_file_and_says_so_once(notebook):
    printed = notebook.run("""
        from unittest import mock
        array = np.arange(10**7)
        from nbsafeloader.base.system import system
        with mock.patch.object(type(system), "memory_file", lambda _: open("/dev/full", "w+b")):
            assert [in_worker(lambda: int(array[-1])) for _ in range(2)] == [10**7 - 1] * 2
    """)
    assert printed.count("shared memory is short") == 1


def test_the_pinning_thread_gets_batches_and_shuts_down(notebook):
    notebook.run("""
        from unittest import mock
        class Batch:
            def __init__(self, rows): self.rows, self.pinned = rows, False
            def pin_memory(self):
                self.pinned = True
                return self
        accelerator = dict(is_available=lambda: True, current_device_index=lambda: 0,
                           set_device_index=lambda index: None, current_accelerator=lambda: None,
                           current_device=lambda: 0)
        with mock.patch.multiple(getattr(torch, "accelerator", torch.cuda), create=True, **accelerator):
            %config NBSafeLoader.exclude = "torch.accelerator, torch.cuda"
            found = batches(range(6), collate_fn=Batch, pin_memory=True)
            %config NBSafeLoader.exclude = None
        assert [(each.rows, each.pinned) for each in found] == [([n, n + 1], True) for n in (0, 2, 4)]
    """)
