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
    assert "\ntrain (range): epoch 4, batch 2 of 10" in copy["text/plain"]
    assert "application/vnd.jupyter.widget-view+json" in widget


@pytest.mark.slow
def test_a_stuck_worker_shows_its_line_and_text_stays_text(notebook):
    notebook.run("""
        def slow(index):
            time.sleep(600)  # <b>waiting</b>
        panel, running = nbsafeloader.dashboard(), iter(DataLoader(Calls(slow), num_workers=1))
        html = lambda: "".join(part.value for part in panel.children)
        assert eventually(lambda: '<tr class="nbsl-stuck">' in html() and "is stuck" in html())
        assert "time.sleep(600)  # &lt;b&gt;waiting" in html() and "<b>" not in html()
        (stuck,) = [w for w in nbsafeloader.workers() if w.stuck_at and not w.has_ended]
        activities = lambda: [second.activity for second in loader_workers()[-1].timeline]
        assert eventually(lambda: activities()[-3:] == ["stuck"] * 3), activities()
        __import__("psutil").Process(stuck.pid).kill()
        assert eventually(lambda: '<tr class="nbsl-failed">' in html() and str(stuck.pid) in html())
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
    assert "only one batch" in shown.split("\n\n")[0]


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
    for words in (
        "time.sleep(0.1)",
        "collating",
        "Wait for each batch",
        "raise num_workers from 1 to",
    ):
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
        assert parts["worker_init_fn"] > 0.9 and parts["imports and unpickling"] > 0.4, parts
        %nbsafeloader status
    """)
    assert "of which dataset.many is the largest part." in shown


@pytest.mark.slow
def test_the_wait_for_a_worker_that_starts_late_is_not_put_down_to_loading(notebook):
    notebook.run("""
        batches(range(8))  # so that the next start is warm
        batches(range(8), worker_init_fn=lambda worker: time.sleep(4 * worker))
        loader = loader_workers()[-1].of_loader
        assert "for DataLoader worker 1 to start, mostly in worker_init_fn" in loader.advice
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
        assert "nbsl-over" not in oldest._dom_classes
        for _ in range(3):
            nbsafeloader.dashboard()
        assert "nbsl-over" in oldest._dom_classes
    """)


def test_runs_can_be_told_apart_and_compare_adds_none(notebook):
    for size in range(1, 6):
        notebook.run(
            f"tuned = DataLoader(range(20), {size}, num_workers={size % 2 + 1}); list(tuned);"
        )
    shown = notebook.run("nbsafeloader.compare(tuned)\n%nbsafeloader status")
    table = shown.partition("Recent loaders")[2].splitlines()[1:6]
    names, _, cells, sizes, counts = zip(*(row.split()[:5] for row in table), strict=True)
    assert set(names) == {"tuned"} and len(set(cells)) == 5 and cells[0].startswith("In[")
    assert ("".join(sizes), "".join(counts)) == ("54321", "21212")


@pytest.mark.parametrize("ending", ["next(old)", "list(old)"])
def test_a_new_loader_goes_above_one_that_was_left_or_has_failed(notebook, ending):
    notebook.execute(
        f"old = iter(DataLoader(Calls(lambda i: 1 / (i - 8), 9), num_workers=1)); {ending}"
    )
    shown = notebook.run(
        "new = DataLoader(range(9), num_workers=1); list(new)\n%nbsafeloader status"
    )
    assert shown.partition(": epoch")[0].endswith("new (range)")
    notebook.run("del old; forget_last_error()")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_wait_at_the_start_of_each_epoch_counts(notebook, workers):
    shown = notebook.run(f"""
        class Buffered(torch.utils.data.IterableDataset):
            def __iter__(self):
                time.sleep(1.5)
                yield from range(5)
        panel, stream = nbsafeloader.dashboard(), DataLoader(Buffered(), num_workers={workers})
        for _ in range(2):
            for batch in stream: time.sleep(0.03)
        print(repr(panel)); panel.close()
    """)
    assert shown.startswith("stream (Buffered) is slow to start each epoch")


def test_a_pause_between_epochs_does_not_lower_the_rate(notebook):
    notebook.run("""
        kept = DataLoader(Calls(lambda _: time.sleep(0.02) or 0, 10), num_workers=1, persistent_workers=True)
        list(kept), time.sleep(1), list(kept)
        worker = loader_workers()[-1]
        assert worker.batches == 20 and 0.5 < worker.rate * worker.of_loader.timing.working < 2
        del kept
    """)


def test_a_loader_without_workers_is_timed_only_while_a_panel_is_open(new_kernel):
    kernel = new_kernel()
    kernel.run("""
        class Drawing(list):
            def __len__(self): return 1 // 0 if asked.append(1) else 40
        asked, slow = [], Calls(lambda _: time.sleep(0.02) or 0, 40)
        unseen = DataLoader(slow); list(unseen)
        panel = nbsafeloader.dashboard()
        seen = DataLoader(slow, sampler=Drawing(range(40)))
        assert len([batch for batch in seen]) == 40 and not asked
        panel.close()
        too_late = DataLoader(slow); list(too_late);
    """)
    shown = kernel.run("%nbsafeloader status")
    assert shown.startswith("seen (Calls) is slowing your training: raise num_workers from 0 to")
    assert "ms to load" in shown and "unseen" not in shown and "too_late" not in shown


@pytest.mark.slow
def test_a_ranks_loader_without_workers_is_timed_too(notebook):
    shown = notebook.run("""
        panel = nbsafeloader.dashboard()
        torch.multiprocessing.spawn(lambda rank: values(Calls(lambda _: time.sleep(0.02), 40), 0))
        print(repr(panel))
    """)
    assert "raise num_workers from 0 to" in shown and "Rank 0: DataLoader(Calls)" in shown


@pytest.mark.slow
def test_a_ranks_workers_stand_under_it(notebook):
    notebook.run("""
        torch.multiprocessing.spawn(lambda rank: batches(range(6), 1))
        rank, worker = nbsafeloader.workers()[-2:]
        assert (rank.name, rank.state, rank.loader) == ("Rank 0", "finished", None)
        assert (worker.rank, worker.batches, worker.state) == (0, 3, "finished")
    """)
