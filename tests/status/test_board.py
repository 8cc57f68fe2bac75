import os

from nbsafeloader.status import child_entry
from nbsafeloader.status.board import StatusBoard
from nbsafeloader.status.child_entry import ChildEntry
from nbsafeloader.status.loader_entry import LoaderEntry
from nbsafeloader.status.shared_status import SharedStatus


def child(ended, rank=None, name="child"):
    entry = ChildEntry(name, None, rank)
    if ended:
        entry.end(None)
    return entry


def test_running_loaders_stay_and_only_the_last_finished_ones():
    board = StatusBoard()
    for name in "abcdefghijkl":
        board.add_loader(LoaderEntry(name, [child(ended=name != "b")]))
    assert "".join(loader.name for loader in board.snapshot().loaders) == "befghijkl"


def test_a_new_run_of_ranks_replaces_the_last():
    board = StatusBoard()
    for rank in range(3):
        board.add_rank(child(True, rank, "old"))
    for rank in range(2):
        board.add_rank(child(False, rank, "new"))
    assert [(each.name, each.rank) for each in board.snapshot().workers()] == [
        ("new", 0),
        ("new", 1),
    ]


def test_a_child_may_end_while_its_record_is_made(monkeypatch):
    entry = ChildEntry("child", SharedStatus.create(), pid=os.getpid())
    monkeypatch.setattr(child_entry, "memory_of", lambda _process: entry.end(None) or 7)
    assert entry.record(None).memory == 7
