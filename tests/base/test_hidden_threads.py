"""Programs that count or join their threads must not find ours."""

import logging
import threading
import weakref

import pytest

from nbsafeloader.base import concurrency


def test_a_thread_is_not_listed_even_after_it_has_logged():
    before, has_logged, may_end = threading.enumerate(), threading.Event(), threading.Event()

    def work():
        logging.makeLogRecord({})
        concurrency.hide_current_thread()
        has_logged.set()
        may_end.wait()

    thread = concurrency.HiddenThread(work)
    has_logged.wait()
    listed, was_alive = threading.enumerate(), thread.is_alive()
    may_end.set()
    thread.join()
    assert set(listed) <= set(before) and was_alive
    assert not thread.is_alive() and not thread.is_current


def test_asking_for_the_main_thread_does_not_list_a_hidden_one():
    before, seen = threading.enumerate(), []

    def work():
        seen.extend([concurrency.is_main_thread(), set(threading.enumerate()) <= set(before)])

    concurrency.HiddenThread(work).join()
    assert seen == [False, True] and concurrency.is_main_thread()


def test_a_joined_thread_holds_nothing():
    class Owner:
        def work(self):
            pass

    owner = Owner()
    held, thread = weakref.ref(owner), concurrency.HiddenThread(owner.work)
    del owner
    thread.join()
    assert held() is None


@pytest.mark.no_torch
def test_a_child_with_children_of_its_own_sees_only_its_main_thread(notebook):
    notebook.run("""
        import threading
        def report(sender):
            print("a line that is never finished", end="")
            time.sleep(0.7)  # for the thread that sends it
            (inner := mp.Process(target=print, args=["inner"])).start()
            sender.send([each.name for each in threading.enumerate()])
            inner.join()
        receiver, sender = mp.Pipe()
        (child := mp.Process(target=report, args=[sender])).start()
        names = receiver.recv()
        child.join()
        assert names == ["MainThread"], names
    """)


@pytest.mark.slow
def test_a_rank_and_its_worker_see_only_their_main_threads(notebook):
    notebook.run("""
        import sys, threading
        def look(_):
            intervals = [time.sleep(0.002) or sys.getswitchinterval() for _ in range(150)]
            return threading.active_count(), min(intervals)
        def train(rank):
            in_workers = values(Calls(look, 2), 1)
            assert [*map(tuple, in_workers)] == [(1, 0.005)] * 2, in_workers
            assert eventually(lambda: threading.active_count() == 1, 30), threading.enumerate()
        torch.multiprocessing.spawn(train)
    """)
