"""Which hooks of `os.register_at_fork` run in a child that was not forked."""

import functools
import multiprocessing
import random
import sys
import threading

import pytest

from nbsafeloader.pickling.hooks_and_signals import is_safe_to_repeat


def test_a_users_hooks_run():
    reset = functools.partial(setattr, multiprocessing.Value("i", 1), "value", 0)
    assert is_safe_to_repeat(reset)
    assert is_safe_to_repeat(random.Random().seed)


def test_hooks_that_mend_what_only_a_fork_breaks_do_not():
    assert not is_safe_to_repeat(random.seed)
    assert not is_safe_to_repeat(threading.Lock().release)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no resource tracker")
@pytest.mark.parametrize("backend", ["multiprocessing", "multiprocess"])
def test_a_child_keeps_its_parents_resource_tracker(backend):
    tracker = pytest.importorskip(f"{backend}.resource_tracker")._resource_tracker
    assert not is_safe_to_repeat(getattr(tracker, "_after_fork_in_child", tracker.getfd))
