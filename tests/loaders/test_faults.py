"""Every fault, at every stage, ends in a named error and leaves nothing behind."""

import os
import sys

import psutil
import pytest
from plainkit import memory_files

posix = pytest.mark.skipif(sys.platform == "win32", reason="about signals")

FAULTS = {
    "exception": "raise OSError('disk on fire')",
    "exit": "os._exit(3)",
    "kill": "psutil.Process().kill(); time.sleep(60)",
    "interrupt": "pathlib.Path('ready').touch(); [time.sleep(0.1) for _ in range(600)]",
}
NAMED = {
    "exception": "disk on fire",
    "exit": "exit code 3",
    "kill": "exit code" if sys.platform == "win32" else "SIGKILL",
    "interrupt": "KeyboardInterrupt",
}
SCENE = """
    import psutil
    def fault(stage):
        if stage == STAGE:
            %s
    class Part:
        def __init__(self, stage): self.stage = stage
        def __getstate__(self):
            fault(self.stage)
            return {"stage": self.stage}
        def __setstate__(self, state):
            if state["stage"] == "pickling": fault("loading")
            vars(self).update(state)
    class Rows:
        part = None
        def __len__(self): return 4
        def __getitem__(self, index):
            self.part.stage
            mp.util.Finalize(None, fault, ("exit",), exitpriority=1)
            fault("in a batch")
            return torch.ones(2**16), Part("sending")
    rows = Rows()
    rows.part = Part("pickling")
    def leftovers():
        forget_last_error()
        running = [w for w in nbsafeloader.workers() if not w.has_ended]
        return [*mp.active_children(), *running, *memory_files(family())]
"""
# Pickling runs in the kernel, where an exit or a kill is the end of the kernel: see the last test.
TABLE = [
    pytest.param(stage, fault, marks=[pytest.mark.slow] * (stage != "in a batch"))
    for stage in ("pickling", "loading", "in a batch", "sending", "exit")
    for fault in FAULTS
    if stage != "pickling" or fault in ("exception", "interrupt")
]


def segments():
    """Ours have no names, so look at who holds them. torch's may have one."""
    named = os.listdir("/dev/shm") if sys.platform == "linux" else []
    return memory_files(psutil.pids()) | {name for name in named if name.startswith("torch_")}


@pytest.mark.parametrize("stage, fault", TABLE)
def test_each_fault_at_each_stage(notebook, stage, fault):
    notebook.run(SCENE % FAULTS[fault])
    notebook.run(f"STAGE = {stage!r}")
    outcome = notebook.execute("assert len(values(rows)) == 4", when_ready=notebook.interrupt)
    if stage == "exit" and fault != "interrupt":  # the epoch was complete by then
        assert not outcome.error
        told = outcome.printed + notebook.run("print([w.error for w in nbsafeloader.workers()])")
        assert NAMED[fault] in told
    else:
        assert NAMED[fault] in outcome.error, outcome
        assert fault == "interrupt" or "DataLoader worker" in outcome.error
    notebook.run("assert eventually(lambda: not leftovers()), leftovers()")
    notebook.run("STAGE = None; assert len(values(rows)) == 4")


def test_an_exception_with_its_own_arguments_keeps_its_type(notebook):
    notebook.run("""
        import json, pytest
        with pytest.raises(json.JSONDecodeError, match="Expecting property name"):
            in_worker(lambda: json.loads("{"))
        del pytest
    """)


@posix
def test_a_native_crash_shows_its_python_stack(notebook):
    error = notebook.fail("""
        import ctypes
        def read_slide(): return ctypes.string_at(8)
        in_worker(read_slide)
    """)
    assert "SIGSEGV" in error and "in read_slide" in error and "num_workers=0" in error


@posix
@pytest.mark.parametrize(
    "collate, named",
    [
        ("lambda rows: os.kill(os.getpid(), 9)", "SIGKILL"),
        ("lambda rows: [(n for n in rows)]", "batch[0]"),
    ],
)
def test_forked_workers_are_diagnosed_too(notebook, collate, named):
    call = f"batches(range(4), collate_fn={collate}, multiprocessing_context='fork')"
    assert named in notebook.fail(call)


@posix
def test_a_killed_rank_is_explained(notebook):
    error = notebook.fail("torch.multiprocessing.spawn(lambda rank: os.kill(os.getpid(), 9))")
    assert error.startswith("ProcessExitedException") and "memory runs out" in error


def test_a_persistent_loader_works_again_after_an_interrupt(notebook):
    notebook.run("loader = DataLoader(range(4), 2, num_workers=2, persistent_workers=True)")
    cell = "for _ in loader: pathlib.Path('ready').touch(); [time.sleep(0.1) for _ in range(600)]"
    assert "KeyboardInterrupt" in notebook.execute(cell, notebook.interrupt).error
    notebook.run("""
        assert not mp.active_children()
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    """)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["pickling", "a rank's worker holds the GIL"])
def test_killing_the_kernel_leaves_nothing(new_kernel, stage, pytestconfig):
    kernel, held = new_kernel(), set()
    # Only Linux can end an orphan in which C code holds the GIL. Elsewhere a thread does it.
    holds_gil = sys.platform == "linux" and not pytestconfig.getoption("--macos")
    kernel.run(f"""
        import re
        def stall(*_):
            pathlib.Path("ready").touch()
            re.match("(a+)+$", "a" * 60 + "b") if {holds_gil} else time.sleep(600)
        class Slow(list):
            __getstate__ = stall
        def rank(_):
            held = torch.ones(9).share_memory_()
            in_worker(lambda: stall(held))
    """)
    cell = "values(Slow([1]))" if stage == "pickling" else "torch.multiprocessing.spawn(rank)"

    def kill():
        pids = [process.pid for process in kernel.survivors(patience=0)]
        held.update(memory_files(pids))
        held.update(name for name in segments() for pid in pids if f"torch_{pid}_" in str(name))
        kernel.kill()

    assert kernel.execute(cell, when_ready=kill).error == "the kernel died"
    assert held or stage == "pickling" or not hasattr(os, "memfd_create")
    assert not kernel.survivors() and not held & segments()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere os._exit runs no library's code")
def test_an_orphan_ends_though_a_dll_would_never_finish_cleaning_up(new_kernel):
    kernel = new_kernel()
    kernel.run("""
        import ctypes
        def stall():
            # The C runtime flushes its streams as it unloads, and nobody reads this pipe.
            runtime, size = ctypes.cdll.ucrtbase, 2**20
            runtime._fdopen.restype = ctypes.c_void_p
            stream = ctypes.c_void_p(runtime._fdopen(os.pipe()[1], b"wb"))
            runtime.setvbuf(stream, None, 0, 2 * size)
            runtime.fwrite(bytes(size), 1, size, stream)
            pathlib.Path("ready").touch()
            time.sleep(600)
    """)
    assert kernel.execute("in_worker(stall)", when_ready=kernel.kill).error == "the kernel died"
    assert not kernel.survivors()


@pytest.mark.slow
def test_a_worker_whose_own_child_holds_its_pipe_is_seen_to_die(notebook):
    if sys.platform == "win32":
        pytest.skip("needs fork")
    error = notebook.fail("""
        def die(_):
            import ctypes
            if ctypes.PyDLL(None).fork() == 0:
                time.sleep(8)
            os._exit(3)
        values(Calls(die), 1)
    """)
    assert "exit code 3" in error


def test_a_worker_that_is_interrupted_as_it_loads_ends_in_silence(notebook):
    """In the table above, the notebook's own interrupt may end the worker first."""
    outcome = notebook.execute("""
        class Interrupted(Calls):
            def __setstate__(self, state): raise KeyboardInterrupt
        values(Interrupted(abs), 1)
    """)
    assert "was interrupted" in outcome.error and not outcome.printed, outcome
    notebook.run("assert loader_workers()[-1].state == 'stopped'")
