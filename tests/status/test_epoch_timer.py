"""The timing of an epoch, and the timeline, on a clock of the test's own."""

import pytest

from nbsafeloader.status import loader_entry
from nbsafeloader.status.child_entry import Timeline
from nbsafeloader.status.loader_entry import EpochTimer


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(loader_entry, "perf_counter", lambda: now[0])
    return now


def epoch(clock, count, waiting=0.5, training=0.5):
    timer = EpochTimer()
    for _ in range(count):
        clock[0] += training
        timer.begin_wait()
        clock[0] += waiting
        timer.count_batch()
    return timer


@pytest.mark.parametrize("count", [1, 2, 129, 130, 5000])
def test_waits_stay_few_and_keep_their_size(clock, count):
    waits = epoch(clock, count).waits
    assert min(count - 1, 64) <= len(waits) <= 128
    assert set(waits) <= {0.5}


def test_a_wait_that_stop_cuts_short_still_counts(clock):
    timer = epoch(clock, 11)
    timer.begin_wait()
    clock[0] += 90
    assert timer.waiting_share == 0.95
    timer.count_no_batch(is_the_end=False)
    clock[0] += 600
    assert timer.waiting_share == 0.95


def test_the_wait_for_the_end_of_an_epoch_does_not_count(clock):
    timer = epoch(clock, 11)
    timer.begin_wait()
    clock[0] += 5  # as workers shut down
    timer.count_no_batch(is_the_end=True)
    assert timer.waiting_share == 0.5


def test_a_timeline_has_each_seconds_work_and_a_stall_in_hindsight():
    timeline = Timeline(10.0)
    timeline.add("starting", 1, 10, 11)
    timeline.add("reading", 1, 11, 13)
    timeline.add("reading", 2, 14, 16)
    timeline.mark_stuck(14.1, 16)
    half, stuck = ("reading", 0.5), ("stuck", 1)
    assert timeline.minute_before(15.5) == (
        ("starting", 1),
        half,
        half,
        ("waiting", 0),
        stuck,
        stuck,
    )


def test_a_timeline_keeps_a_minute_of_a_long_run():
    timeline = Timeline(0.0)
    for second in range(1000):
        timeline.add("reading", 0.25, second, second + 1)
    assert timeline.minute_before(999) == (("reading", 0.25),) * 60
    assert {second.activity for second in timeline.minute_before(500)} == {"waiting"}
