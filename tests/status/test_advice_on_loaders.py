from dataclasses import replace

import pytest

from nbsafeloader.status.records import Loader, Timing, Worker

WORKER = Worker(1, "DataLoader worker 0", "finished", "loader", None, 9, 1.0, 0, 1, None, None)


def loader(count, cores, working, cpu, training, idle=None, **changes):
    """With the figures that such a run would give."""
    period = max(working / count, training, cpu / min(count, cores))
    if cpu == working:
        working *= max(count / cores, 1)
    timing = Timing(working, 0, 0, cpu, 0.0001, period, period - training, idle)
    share, workers = 1 - training / period, (WORKER,) * count
    made = Loader("loader", 2, 200, 200, 0.1, 9, share, 200 * period, cores, workers, timing=timing)
    return replace(made, **changes)


@pytest.mark.parametrize(
    "figures, best, words",
    [
        (loader(1, 8, 0.1, 0.001, 0.021), 5, "mostly wait"),
        (loader(2, 2, 0.1, 0.001, 0.0001), 8, "Raise num_workers to 8"),
        (loader(1, 8, 0.1, 0.1, 0.026), 4, "CPU-bound"),
        (loader(1, 8, 0.1, 0.1, 0.0001), 8, "CPU-bound"),
        (loader(2, 2, 0.1, 0.1, 0.001), 2, "would not help"),
        (loader(8, 2, 0.1, 0.1, 0.001), 8, "CPU-bound"),
        (loader(1, 8, 0.1, 0.1, 0.001, idle=0.05), 1, "cores are busy"),
        (loader(1, 8, 0.1, 0.001, 0.021, idle=0.0), 5, "mostly wait"),
        (loader(1, 8, 0.0004, 0.0004, 0.0001), 1, "would not help"),
        (loader(2, 8, 0.01, 0.01, 0.1), 2, "keeps up"),
        (loader(1, 8, 0.1, 0.001, 0.021, total=None), 5, "must split its data"),
        (loader(1, 8, 0.1, 0.1, 0.01, timing=None), None, "Training waits for batches."),
    ],
)
def test_the_count_follows_the_figures(figures, best, words):
    assert figures.best_workers == best
    assert words in figures.advice
    assert ("Raise" in figures.advice) == ((best or 0) > len(figures.workers))


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"done": 0, "workers": (replace(WORKER, state="loading"),)}, "first batches"),
        ({"done": 0}, "No batch was read"),
        ({"done": 1, "waiting_share": None}, "One batch was read"),
        ({"done": 2}, "second batch"),
        ({"workers": (replace(WORKER, state="failed"),)}, "replay"),
        ({"workers": (replace(WORKER, state="loading", stuck_at="9 s"),)}, "the line"),
        ({"start_seconds": 20}, "persistent_workers=True"),
        ({"start_seconds": 20, "is_persistent": True}, "waits long for its first batch"),
        ({"start_seconds": 20, "start_parts": (("the first batch", 19),)}, "waits long"),
    ],
)
def test_what_comes_before_the_count(changes, words):
    advice = loader(2, 8, 0.01, 0.01, 0.1, **changes).advice
    assert words in advice
    assert ("persistent" in advice) == ("persistent" in words)


def test_waiting_for_a_core_is_not_waiting_for_data():
    crowded = loader(1, 8, 0.1, 0.02, 0.001, idle=0.0)
    assert "mostly wait" in crowded.advice
    assert "CPU-bound" in replace(crowded, timing=replace(crowded.timing, queued=0.08)).advice
