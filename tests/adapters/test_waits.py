"""A wait for a child answers Stop on Windows too, and is otherwise as it was."""

import pytest

EXECUTOR = """
    from concurrent.futures import ProcessPoolExecutor
    pool = ProcessPoolExecutor(1)
    try: {}
    finally: [process.kill() for process in mp.active_children()]
"""
WAITS_OF_TORCH = {
    "mp.spawn": "torch.multiprocessing.spawn(stuck)",
    "loader": "values(Calls(stuck), 1)",
}
WAITS_OF_PYTHON = {
    "join": "process = mp.Process(target=stuck); process.start()\ntry: process.join()\nfinally: process.kill()",
    "map": "with mp.Pool(1) as pool: pool.map(stuck, [0])",
    "imap": "with mp.Pool(1) as pool: list(pool.imap(stuck, [0]))",
    "Pool.join": "with mp.Pool(1) as pool: pool.apply_async(stuck); pool.close(); pool.join()",
    "result": EXECUTOR.format("pool.submit(stuck).result()"),
    "shutdown": EXECUTOR.format("pool.submit(stuck); pool.shutdown()"),
}


@pytest.mark.parametrize(
    "wait",
    [
        *WAITS_OF_TORCH,
        *(pytest.param(name, marks=pytest.mark.no_torch) for name in WAITS_OF_PYTHON),
    ],
)
def test_a_wait_answers_a_stop_that_does_not_wake_it(notebook, wait):
    notebook.run("stop_once_stuck()")
    assert notebook.fail((WAITS_OF_TORCH | WAITS_OF_PYTHON)[wait]).startswith("KeyboardInterrupt")


@pytest.mark.no_torch
@pytest.mark.parametrize("body", ["list(pool.map(stuck, range(9)))", "pool.submit(stuck)"])
def test_a_stop_that_reaches_no_child_ends_the_block_of_an_executor(notebook, body):
    notebook.run("stop_once_stuck()")
    stopped = notebook.execute(f"""
        from concurrent.futures import ProcessPoolExecutor
        from unittest import mock
        with mock.patch.object(nbsafeloader.base.system.system, "interrupt_reaches_children", False):
            with ProcessPoolExecutor(2) as pool: {body}
    """)
    assert stopped.error.startswith("KeyboardInterrupt") and not stopped.printed
    assert not notebook.run("assert not mp.active_children(); time.sleep(0.5)")


@pytest.mark.slow
def test_waits_still_time_out_and_tasks_still_raise(notebook):
    notebook.run("""
        import concurrent.futures as futures, pytest
        def late(_): raise mp.TimeoutError("the task's own")
        with mp.Pool(1) as pool:
            pytest.raises(mp.TimeoutError, next, pool.imap(late, [0])).match("own")
            pytest.raises(mp.TimeoutError, pool.imap(time.sleep, [99]).next, 0.3)
            pytest.raises(mp.TimeoutError, pool.apply_async(int).get, 0.3)
        with futures.ProcessPoolExecutor(1) as pool:
            pytest.raises(futures.TimeoutError, (slow := pool.submit(time.sleep, 1)).result, 0.3)
            assert slow.result() is None
        ranks = torch.multiprocessing.spawn(lambda _: time.sleep(1), join=False)
        assert not ranks.join(0.2) and ranks.join()
    """)
