"""Loaders with a pinning thread, on a mock accelerator."""

import pytest
from kernel_fixtures import each_warm_mode, with_pinning

pytestmark = [pytest.mark.slow, with_pinning]


@each_warm_mode
def test_the_pinning_thread_gets_batches_and_shuts_down(notebook):
    notebook.run("""
        with mock_accelerator():
            found = batches(range(6), collate_fn=PinnableBatch, pin_memory=True)
        assert [(each.rows, each.pinned) for each in found] == [([n, n + 1], True) for n in (0, 2, 4)]
    """)


def test_with_a_pinning_thread_a_fault_gives_one_error(notebook):
    pinned = "with mock_accelerator(): values(Calls({}), 1, pin_memory=True, timeout=999)"
    died = notebook.execute(pinned.format("lambda _: os._exit(3)"))
    assert "exit code 3" in died.error and not died.printed
    notebook.run("stop_once_stuck()")
    stopped = notebook.execute(pinned.format("stuck"))
    assert stopped.error.startswith("KeyboardInterrupt") and not stopped.printed
    assert not notebook.run("time.sleep(0.5)")
