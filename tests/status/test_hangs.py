"""Workers and ranks that hang: they are flagged with their line, and Stop and timeouts name it."""

import pytest

HOLDING_THE_GIL = """
    import re
    def backtrack():
        time.sleep(1)  # so that it is seen here
        re.match("(a+)+$", "a" * 80 + "b")
    def stuck_at():
        return [w.stuck_at for w in nbsafeloader.workers() if w.stuck_at and not w.has_ended]
    def stop_when(condition):
        assert eventually(condition, 120), nbsafeloader.workers()
        pathlib.Path("ready").touch()
        while True:
            time.sleep(0.05)
"""


def stop(notebook, source):
    outcome = notebook.execute(source, when_ready=notebook.interrupt)
    assert outcome.error.startswith("KeyboardInterrupt"), outcome
    _, notice = outcome.printed.split("nbsafeloader: when you pressed Stop")
    return [line for line in notice.splitlines() if " had spent " in line]


@pytest.mark.slow
def test_workers_are_flagged_wherever_they_hang_and_stop_keeps_the_line(notebook):
    notebook.run(HOLDING_THE_GIL)
    notebook.run("""
        def begin(worker):
            if worker == 2:
                time.sleep(601)
        def read(index):
            if index == 1:
                time.sleep(602)
            if index == 3:
                backtrack()
        loader = DataLoader(Calls(read, 8), 2, num_workers=4, worker_init_fn=begin, collate_fn=len)
    """)
    said = stop(notebook, "running = iter(loader); stop_when(lambda: len(stuck_at()) == 3)")
    asleep, holding, starting = said
    assert "Worker 0 of loader" in asleep and "sample 1 at Cell In[" in asleep and "602" in asleep
    assert "sample 3 in native code that holds the GIL, last seen at Cell In[" in holding
    assert "line 3, in backtrack" in holding
    assert "in worker_init_fn at Cell In[" in starting and "601" in starting
    notebook.run("""
        ours = loader_workers()[-4:]
        assert [(w.state, bool(w.stuck_at)) for w in ours] == [("stopped", True)] * 3 + [("stopped", False)]
    """)


@pytest.mark.slow
def test_ranks_are_flagged_unless_they_make_progress(notebook):
    notebook.run(HOLDING_THE_GIL)
    notebook.run("""
        def train(rank):
            if rank == 0:
                time.sleep(603)
            if rank == 1:
                backtrack()
            while rank == 2:
                time.sleep(0.02)
            for step in range(10**6):
                time.sleep(0.01)
                time.sleep(0.01)  # where a thread has no CPU clock, one place would look stuck
    """)
    cell = "ranks = torch.multiprocessing.spawn(train, nprocs=4, join=False)\n"
    said = stop(notebook, cell + "stop_when(lambda: len(stuck_at()) == 3)")
    asleep, holding, polling = said
    assert "Rank 0 had spent" in asleep and "time.sleep(603)" in asleep
    assert "native code" in holding and "in backtrack" in holding and "Rank 2" in polling
    notebook.run("assert {w.state for w in nbsafeloader.workers()[-4:]} == {'stopped'}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "hang, words", [("time.sleep(604)", "604"), ("backtrack()", "native code")]
)
def test_a_timeout_names_the_worker_the_sample_and_the_line(notebook, hang, words):
    notebook.run(HOLDING_THE_GIL)
    notebook.run(f"""
        def read(index):
            if index == 5:
                eventually(lambda: os.path.exists("hang"), 120)  # sending a batch needs the GIL
                {hang}
            return index
        running = iter(DataLoader(Calls(read, 8), 2, num_workers=2))
        next(running), next(running)
        pathlib.Path("hang").touch()
        running._timeout = 3  # from the beginning, a slow start might use it up
    """)
    error = notebook.fail("next(running)")
    assert error.startswith(
        "RuntimeError: DataLoader timed out after 3 seconds\nDataLoader worker 0"
    )
    assert "reading sample 5 " in error and "at Cell In[" in error and words in error
    assert "worker 1" not in error
    notebook.run("""
        del running  # the traceback must not hold it
        assert eventually(lambda: loader_workers()[-2].state == "stopped")
    """)


def test_a_timeout_names_one_of_many_quick_samples(notebook):
    error = notebook.fail("""
        running = iter(DataLoader(Calls(lambda index: index == 3456 and time.sleep(600), 4000), 1000, num_workers=1))
        next(running), next(running), next(running)
        running._timeout = 1
        next(running)
    """)
    assert "reading sample 3456 at" in error
    notebook.run("del running")


def test_a_timeout_says_that_a_persistent_worker_stays(notebook):
    error = notebook.fail("""
        loader = DataLoader(Calls(lambda index: time.sleep(600 * index)), None, num_workers=1, persistent_workers=True)
        next(running := iter(loader))
        running._timeout = 1
        next(running)
    """)
    assert "reading sample 1" in error and "Build the DataLoader again" in error
    notebook.run(
        "del loader, running; forget_last_error(); assert eventually(lambda: not mp.active_children())"
    )


def test_a_timeout_spares_a_worker_that_is_still_starting(notebook):
    notebook.run("""
        class SlowToArrive(Calls):
            def __setstate__(self, state):
                assert eventually(lambda: os.path.exists("arrive"), 120)
                vars(self).update(state)
        running = iter(DataLoader(SlowToArrive(abs), num_workers=1, timeout=1))
    """)
    assert "DataLoader worker 0" in notebook.fail("next(running)")
    notebook.run("""
        pathlib.Path("arrive").touch()
        assert eventually(lambda: loader_workers()[-1].batches == 2, 120)
        del running
        assert eventually(lambda: loader_workers()[-1].has_ended)
        assert loader_workers()[-1].state == "finished"
    """)
