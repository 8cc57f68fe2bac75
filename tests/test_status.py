"""The records behind the panel, and its text and HTML."""

import sys

import pytest


@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["spawn", "fork"])
def test_progress_and_the_text_fallback(notebook, method):
    notebook.run(f"""
        train = DataLoader(range(20), 2, num_workers=2, multiprocessing_context={method!r})
        for _ in range(3):
            list(train)
        running = iter(train); next(running); next(running)
        ours = lambda: [w for w in nbsafeloader.workers() if w.state != "finished"]
        assert eventually(lambda: [(w.state, w.batches) for w in ours()] == [("waiting", 3)] * 2)
        assert all(w.memory > 0 and w.loader == "train (range)" for w in ours())
    """)
    (shown,) = notebook.execute("%nbsafeloader status").displays
    assert "train (range): epoch 4, batch 2 of 10" in shown["text/plain"]
    assert "application/vnd.jupyter.widget-view+json" in shown


def test_a_stuck_worker_shows_its_line_and_text_stays_text(notebook):
    notebook.run("""
        def slow(index):
            time.sleep(600)  # <b>waiting</b>
        panel, running = nbsafeloader.dashboard(), iter(DataLoader(Calls(slow), num_workers=1))
        assert eventually(lambda: "time.sleep(600)  # &lt;b&gt;waiting" in panel.value, 60)
        (stuck,) = [w for w in nbsafeloader.workers() if w.stuck_at]
        __import__("psutil").Process(stuck.pid).kill()
        assert eventually(lambda: 'class="failed"' in panel.value and str(stuck.pid) in panel.value)
    """)


def test_a_worker_that_raised_shows_its_error(notebook):
    notebook.fail("in_worker(lambda: {}['label'])")
    assert "KeyError: 'label'" in notebook.run("%nbsafeloader status")


def test_a_ranks_workers_stand_under_it(notebook):
    notebook.run("""
        torch.multiprocessing.spawn(lambda rank: batches(range(6), 1))
        rank, worker = nbsafeloader.workers()[-2:]
        assert (rank.name, rank.state, rank.loader) == ("Rank 0", "finished", None)
        assert (worker.rank, worker.batches, worker.state) == (0, 3, "finished")
    """)
