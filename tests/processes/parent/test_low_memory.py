"""When memory is short, idle interpreters and the reference exit."""

import sys

import pytest
from kernel_fixtures import each_warm_mode

pytestmark = [each_warm_mode, pytest.mark.slow]


@pytest.fixture
def notebook(new_kernel):
    kernel = new_kernel(NBSAFELOADER_CACHE="off")
    kernel.run("""
        import psutil
        from nbsafeloader.base.system import system
        def leave_free(size): type(system).free_memory = lambda _: size
    """)
    return kernel


def test_idle_interpreters_go_when_the_notebook_grows_and_the_panel_says_why(notebook):
    notebook.run("""
        leave_free(10**11)
        loader = DataLoader(range(4), None, num_workers=2)
        assert list(loader) == [0, 1, 2, 3] and nbsafeloader.launch(int, nprocs=1) == [0]
        time.sleep(1.5)
        assert len(helpers()) >= 2
        leave_free(10**8)
        assert eventually(lambda: not helpers(), 20)
        assert list(loader) == [0, 1, 2, 3]
        assert "too little free memory" in repr(nbsafeloader.dashboard())
        assert eventually(lambda: not helpers(), 20)
    """)


def test_running_workers_stay(notebook):
    notebook.run("""
        loader = DataLoader(range(4), None, num_workers=1, persistent_workers=True)
        list(loader)
        leave_free(10**8)
        time.sleep(1.5)
        assert list(loader) == [0, 1, 2, 3]
    """)


def test_workers_wait_until_the_reference_has_gone(notebook):
    notebook.run("""
        leave_free(10**8)
        assert eventually(lambda: not helpers())
        loader = DataLoader(Calls(lambda _: len(psutil.Process(kernel).children()), 1), None, num_workers=1)
        kernel = os.getpid()
        assert len(helpers()) == 1
        trackers = len(psutil.Process().children()) - 1
        assert list(loader) == [trackers + 1]  # the worker, or its server
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills by a score")
def test_the_system_would_kill_idle_ones_first_but_no_worker(notebook):
    notebook.run("""
        score = lambda pid="self": int(pathlib.Path(f"/proc/{pid}/oom_score_adj").read_text())
        assert [in_worker(score) for _ in range(2)] == [score()] * 2
        idle = helpers()
        assert [score(each.pid) for each in idle] == [1000] * 2
        for each in idle: each.kill()
        # helpers() drops a process whose main thread has ended, before its parent is told.
        assert eventually(lambda: not any(each.is_running() for each in idle))
        assert in_worker(int) == 0
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="no signal tells a kill from a crash")
def test_no_library_is_blamed_if_the_reference_is_killed(notebook):
    notebook.install(
        "hungry",
        """
        import os, sys
        level = "usual"
        if os.path.exists("short") and "nbsafeloader.processes.child.reference" in sys.modules:
            os.kill(os.getpid(), 9)
        """,
    )
    assert not notebook.run("""
        open("short", "w").close()
        import hungry
        setattr(hungry, "level", "tuned")
        try: in_worker(int)
        except nbsafeloader.WorkerError as error: assert "memory ran out" in str(error)
        else: assert False
        os.remove("short")
        assert in_worker(lambda: hungry.level) == "tuned"
    """)
