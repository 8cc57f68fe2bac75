"""Under the fork mode, a rank's workers come from a copy of the rank from before its job."""

import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it needs the fork server"),
    pytest.mark.parametrize("warm", ["fork"]),
]


@pytest.fixture
def notebook(notebook):
    notebook.install(
        "placed",
        """
        import os
        place, seen = os.environ.get("PLACE"), []
        __import__("typing").importer = os.getpid()  # which is not compared, and so not sent
        """,
    )
    notebook.run("""
        import placed, psutil, typing
        def in_rank(function):
            results = mp.get_context("spawn").SimpleQueue()
            torch.multiprocessing.spawn(lambda _: results.put(function()))
            return results.get()
    """)
    return notebook


def test_a_ranks_workers_import_nothing_again_and_have_its_changes(notebook):
    notebook.run("""
        def train():
            placed.seen.append("rank")
            look = lambda: (placed.seen.append("worker"), placed.seen, typing.importer)[1:]
            return typing.importer, in_worker(look), in_worker(look)
        importer, *epochs = in_rank(train)
        assert epochs == [(["rank", "worker"], importer)] * 2
    """)


def test_a_variable_that_the_rank_sets_and_an_import_reads(notebook):
    notebook.run("""
        def train():
            os.environ["PLACE"] = "rank"
            setattr(placed, "place", "rank")
            return in_worker(lambda: placed.place)
        assert in_rank(train) == "rank"
    """)


def test_shared_memory_that_a_ranks_worker_makes_outlives_the_rank(notebook):
    notebook.run("""
        from multiprocessing.shared_memory import SharedMemory
        name = in_rank(lambda: in_worker(lambda: SharedMemory(create=True, size=8).name))
        assert not eventually(lambda: not os.path.exists(f"/dev/shm/{name}"), 1)
        SharedMemory(name).unlink()
    """)


@pytest.mark.parametrize("work", ["None", "in_worker(int)"])
def test_nothing_outlasts_the_rank(notebook, work):
    notebook.run(f"""
        below = in_rank(lambda: ({work}, family())[1])
        assert len(below) > 1 and not any(map(psutil.pid_exists, below))
    """)


def test_a_killed_rank_takes_its_server_and_workers_along(notebook):
    notebook.run("""
        def train(_):
            epoch = iter(DataLoader(Calls(lambda _: sum(__import__("itertools").count())), num_workers=1))
            pathlib.Path("below").write_text(repr(family()))
            os.kill(os.getpid(), 9)
        try: torch.multiprocessing.spawn(train)
        except torch.multiprocessing.ProcessExitedException: pass
        def is_running(pid):
            try: return psutil.Process(pid).status() != "zombie"
            except psutil.Error: return False
        below = eval(pathlib.Path("below").read_text())
        assert len(below) > 2 and eventually(lambda: not any(map(is_running, below)), 20)
    """)


@pytest.mark.usefixtures("warm")
def test_a_server_that_is_closed_before_it_has_begun_to_serve_ends():
    program = """if True:
        import signal, time
        from nbsafeloader.processes.child import fork_server
        serve = fork_server.serve
        fork_server.serve = lambda *arguments: (time.sleep(1), serve(*arguments))
        signal.alarm(30)
        fork_server.RankForkServer().close()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
