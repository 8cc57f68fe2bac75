"""The records behind the panel, and its text and HTML."""

import sys

import pytest
from kernel_fixtures import under_reuse


@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["spawn", "fork"])
def test_progress_and_the_text_fallback(notebook, method):
    notebook.run(f"""
        train = DataLoader(range(20), 2, num_workers=2, multiprocessing_context={method!r})
        for _ in range(3):
            list(train)
        running = iter(train); next(running); next(running)
        ours = lambda: [w for w in nbsafeloader.workers() if not w.has_ended]
        assert eventually(lambda: [(w.state, w.batches) for w in ours()] == [("waiting", 3)] * 2)
        assert all(w.memory > 0 and w.loader == "train (range)" for w in ours())
    """)
    copy, widget, *_ = notebook.execute("%nbsafeloader status").displays
    assert copy["text/plain"].startswith("train (range): epoch 4, batch 2 of 10")
    assert "application/vnd.jupyter.widget-view+json" in widget


@pytest.mark.slow
def test_a_stuck_worker_shows_its_line_and_text_stays_text(notebook):
    notebook.run("""
        def slow(index):
            time.sleep(600)  # <b>waiting</b>
        panel, running = nbsafeloader.dashboard(), iter(DataLoader(Calls(slow), num_workers=1))
        assert eventually(lambda: "Stuck for" in panel.value)
        assert "time.sleep(600)  # &lt;b&gt;waiting" in panel.value and "<b>" not in panel.value
        (stuck,) = [w for w in nbsafeloader.workers() if w.stuck_at and not w.has_ended]
        __import__("psutil").Process(stuck.pid).kill()
        assert eventually(lambda: 'class="failed"' in panel.value and str(stuck.pid) in panel.value)
    """)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_worker_that_raised_shows_the_users_line_and_the_message(notebook, newline):
    notebook.run(newline.join(["import json", "def parse(index):", "    return json.loads('{')"]))
    notebook.fail("values(Calls(parse), 1)")
    notebook.run(r"""
        import re
        error = loader_workers()[-1].error
        number = re.match(r"Cell In\[(\d+)\], line 3, in parse: return json.loads", error)[1]
        assert "def parse" in globals()[f"_i{number}"]
        assert "JSONDecodeError: Expecting" in error and "decoder.py" not in error, error
    """)


def test_a_worker_keeps_its_first_error(notebook):
    notebook.run("""
        running = iter(DataLoader(Calls(lambda index: {}[index], 2), num_workers=1))
        for _ in range(2):
            with __import__("contextlib").suppress(KeyError):
                next(running)
        assert "KeyError: 0" in loader_workers()[-1].error
        del running
    """)


@pytest.mark.slow
@under_reuse
def test_the_iterator_that_tqdm_auto_leaves_is_no_epoch_and_keeps_no_interpreter(notebook):
    notebook.run("""
        import gc, tqdm.auto
        gc.disable()
        loader, pids = DataLoader(Calls(lambda _: os.getpid(), 1), None, num_workers=1), set()
        for epoch in range(5):
            pids.update(tqdm.auto.tqdm(loader))
        gc.enable()
        assert len(pids) <= 2 and loader_workers()[-1].of_loader.epoch == 5, pids
    """)


def test_one_batch_is_not_a_wait_for_the_first(notebook):
    shown = notebook.run("next(iter(DataLoader(range(9), num_workers=1)))\n%nbsafeloader status")
    assert "One batch was read" in shown.split("\n\n")[0]


def test_the_time_is_put_down_to_its_line_and_its_stage(notebook):
    notebook.run("""
        import threading
        def read(index):
            threading.Event().wait(0.2)
        def collate(samples):
            time.sleep(0.1)
        batches(Calls(read, 8), 1, batch_size=1, collate_fn=collate)
        loader = loader_workers()[-1].of_loader
        lines = {line.code: line for line in loader.hot_lines}
        assert lines["threading.Event().wait(0.2)"].call == "threading.wait", lines
        assert lines["time.sleep(0.1)"].call in ("time.sleep", ""), lines
        assert lines["time.sleep(0.1)"].place.startswith("Cell In[")
        assert loader.timing.reading > 0.19 and loader.timing.collating > 0.09
        assert len(loader.waits) == 7 and loader.best_workers > 1
    """)
    shown = notebook.run("%nbsafeloader status")
    for words in ("time.sleep(0.1)", "collating", "Wait for each batch", "Raise num_workers to"):
        assert words in shown


@pytest.mark.slow
def test_a_slow_start_is_taken_apart(notebook):
    shown = notebook.run("""
        class Scans(Calls):
            def __setstate__(self, state):
                time.sleep(0.5)
                vars(self).update(state)
        scans = Scans(abs)
        scans.few, scans.many = np.zeros(10**5), [str(n) for n in range(500_000)]
        batches(scans, 1, worker_init_fn=lambda _: time.sleep(1))
        parts = dict(loader_workers()[-1].of_loader.start_parts)
        assert parts["worker_init_fn"] > 0.9 and parts["unpacking and imports"] > 0.4, parts
        %nbsafeloader status
    """)
    assert "largest part of what is sent is dataset.many." in shown


@pytest.mark.slow
def test_the_wait_for_a_worker_that_starts_late_is_not_put_down_to_loading(notebook):
    notebook.run("""
        batches(range(8))  # so that the next start is warm
        batches(range(8), worker_init_fn=lambda worker: time.sleep(4 * worker))
        loader = loader_workers()[-1].of_loader
        assert "for DataLoader worker 1, whose start went mostly on worker_init_fn" in loader.advice
        assert loader.timing.blocked < sum(loader.waits) / 6, loader
    """)


@pytest.mark.slow
def test_one_slow_sample_is_named_and_more_workers_are_not_advised(notebook):
    notebook.run("""
        batches(Calls(lambda index: time.sleep(4 * (index == 7)) or index, 12), 1)
        loader = loader_workers()[-1].of_loader
        assert "reading sample 7 at Cell In[" in loader.advice and not loader.best_workers, loader
    """)


def test_the_saved_copy_follows_and_an_old_panel_says_that_it_does_not(notebook):
    notebook.run("oldest = nbsafeloader.dashboard()\noldest")
    later = notebook.execute("later = DataLoader(range(3), num_workers=1); _ = list(later)")
    assert "later (range): epoch 1, batch 3 of 3" in later.displays[-1]["text/plain"]
    notebook.run("""
        assert "no longer updates" not in oldest.value
        for _ in range(3):
            nbsafeloader.dashboard()
        assert "no longer updates" in oldest.value
    """)


@pytest.mark.slow
def test_a_ranks_workers_stand_under_it(notebook):
    notebook.run("""
        torch.multiprocessing.spawn(lambda rank: batches(range(6), 1))
        rank, worker = nbsafeloader.workers()[-2:]
        assert (rank.name, rank.state, rank.loader) == ("Rank 0", "finished", None)
        assert (worker.rank, worker.batches, worker.state) == (0, 3, "finished")
    """)
