import multiprocessing
import sys
import threading

import pytest

from nbsafeloader.base.errors import WorkerError
from nbsafeloader.base.system import system
from nbsafeloader.processes.parent.cell_output import CellOutput
from nbsafeloader.processes.parent.listener import Listener


class Watcher:
    def __init__(self, listener, react=lambda message: None):
        self.reader, self.writer = multiprocessing.Pipe(duplex=False)
        self.react, self.heard, self.lost = react, [], threading.Event()
        listener.watch(self, self.reader)

    def read(self, source):
        self.heard.append(self.react(source.recv()))

    def abort(self, reason):
        self.reason = reason
        self.lost.set()


@pytest.fixture
def listener(capsys):
    made = Listener(CellOutput())
    yield made
    made.call_soon(sys.exit)
    made._thread.join()


def test_a_wait_that_keeps_failing_reaches_every_waiter(listener, capsys):
    broken, healthy = Watcher(listener), Watcher(listener)
    listener.call_soon(broken.reader.close)
    with pytest.raises(WorkerError, match=r"handle is closed.*Run the cell again"):
        listener.wait(threading.Event(), 30)
    assert broken.lost.is_set() and healthy.reason == listener.failure
    assert Watcher(listener).lost.is_set() and listener.failure in capsys.readouterr().err


def test_a_wait_that_fails_once_costs_nothing(listener, monkeypatch):
    watcher, failed, stock = Watcher(listener), threading.Event(), type(system).wait_for

    def wait_for(*args):
        if listener.is_this_thread and not failed.is_set():
            failed.set()
            raise MemoryError
        return stock(*args)

    monkeypatch.setattr(type(system), "wait_for", wait_for)
    listener.call_soon(int)
    assert failed.wait(30)
    watcher.writer.send(1)
    listener.catch_up(30)
    assert watcher.heard == [None] and not listener.failure


def test_a_watcher_that_raises_is_aborted_alone(listener, capsys):
    broken, healthy = Watcher(listener, lambda _: 1 / 0), Watcher(listener, str)
    broken.writer.send(1)
    assert broken.lost.wait(30) and "ZeroDivisionError" in broken.reason
    healthy.writer.send(2)
    listener.catch_up(30)
    assert healthy.heard == ["2"] and "a background thread" in capsys.readouterr().err


def test_a_wait_on_its_own_thread_neither_blocks_nor_reads_on(listener):
    def join(message):
        return message, listener.wait(threading.Event(), None), len(watcher.heard)

    watcher = Watcher(listener, join)
    watcher.writer.send("first")
    watcher.writer.send("second")
    listener.catch_up(30)
    assert watcher.heard == [("first", False, 0), ("second", False, 1)]
