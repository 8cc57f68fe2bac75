"""The thread that looks at a child's stack must change nothing there."""

import contextlib
import gc
import sys
import threading
import weakref

import pytest

from nbsafeloader.base import concurrency
from nbsafeloader.processes.child import reuse_checks, stack_sampler
from nbsafeloader.processes.child.stack_sampler import RankProgress
from nbsafeloader.status.frames import Frame

with_the_gil = pytest.mark.skipif(
    not concurrency.is_gil_enabled(), reason="no stack is read without it"
)


@contextlib.contextmanager
def read_all_the_time():
    """With turns so short that any gap between two bytecodes is found."""
    main, ended, stacks = threading.get_ident(), threading.Event(), []

    def read():
        while not ended.is_set():
            stacks.append(len(stack_sampler.read_stack(main)))

    interval, reader = sys.getswitchinterval(), threading.Thread(target=read)
    sys.setswitchinterval(1e-6)
    reader.start()
    try:
        yield stacks
    finally:
        ended.set()
        reader.join()
        sys.setswitchinterval(interval)


@with_the_gil
def test_a_stack_has_each_line_innermost_first():
    (own, _, _), (code, _, line), *_ = stack_sampler.read_stack(threading.get_ident())
    assert own is stack_sampler.read_stack.__code__
    assert (code, line) == (sys._getframe().f_code, sys._getframe().f_lineno - 2)
    assert stack_sampler.read_stack(-1) == []


def test_no_other_threads_frame_is_touched_without_the_gil(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    monkeypatch.setattr(sys, "_current_frames", pytest.fail)
    ended = threading.Event()
    (waiting := threading.Thread(target=ended.wait, name="helper")).start()
    try:
        assert stack_sampler.read_stack(waiting.ident) == [] and not reuse_checks.is_idle_in_a_pool(
            waiting
        )
        assert "helper" in reuse_checks.why_retire_for_threads([waiting], ())
    finally:
        ended.set()


@with_the_gil
def test_locals_are_freed_as_their_function_returns():
    class Scratch:
        pass

    def transform():
        scratch = Scratch()
        sum(range(20))
        return weakref.ref(scratch)

    def count_survivors(depth):
        if depth:
            return count_survivors(depth - 1)
        survivors = 0
        while len(stacks) < 3000:
            survivors += transform()() is not None
        return survivors

    with read_all_the_time() as stacks:
        assert count_survivors(100) == 0
    assert max(stacks) > 100


@pytest.mark.parametrize("switch, is_on", [(gc.enable, True), (gc.disable, False)])
def test_the_collector_is_never_seen_to_change(switch, is_on):
    seen = set()
    try:
        switch()
        with read_all_the_time() as stacks:
            stacks.clear()
            while len(stacks) < 500:
                seen.add(gc.isenabled())
    finally:
        gc.enable()
    assert seen == {is_on}


@pytest.mark.parametrize(
    "cpu_times, stacks, line, expected",
    [
        ([7] * 11, "a" * 11, 1, 10),
        (range(11), "a" * 11, 1, 0),
        ([None] * 11, "a" * 11, 1, 0),
        (range(41), "a" * 41, 1, 40),
        (range(41), "a" * 20 + "b" + "a" * 20, 1, 0),
        (range(11), "ababababab" + "a", 2, 10),
    ],
    ids=["blocked", "short calls", "no clock", "spinning", "seen elsewhere", "polling"],
)
def test_a_ranks_time_without_progress(cpu_times, stacks, line, expected, monkeypatch, tmp_path):
    (file := tmp_path / "rank.py").write_text("step()\nwhile not ready(): sleep(1)")
    readings, rank = iter(cpu_times), RankProgress(0)
    monkeypatch.setattr(type(stack_sampler.system), "cpu_time_of_thread", lambda *_: next(readings))
    seconds = [rank.seconds_stalled(Frame(str(file), line, "train"), each, 1) for each in stacks]
    assert seconds[-1] == expected
