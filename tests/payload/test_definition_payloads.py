"""When the file of a definition payload may go. tests/cases/lifetimes tests it across processes."""

import pickle
import shutil
import sys
import tempfile
from types import ModuleType

import pytest

from nbsafeloader import NotShippableError
from nbsafeloader.base import temp
from nbsafeloader.payload.definition_payloads import DefinitionPayloadCache
from nbsafeloader.payload.messages import ToRunningProcess


class Sender:
    def __init__(self, root):
        self.root, self.payloads = root, DefinitionPayloadCache(temp.TempFolder())
        self.module = ModuleType("sender")
        exec("def size(): return len(TABLE)", vars(self.module))

    def send(self, rebind=False):
        if rebind:
            self.module.TABLE = [bytes(300_000)]
        pickled = ToRunningProcess(self.payloads).attach(self.module.size, self.module.size)
        return pickle.loads(pickle.dumps(pickled))

    def files(self):
        return len(list(self.root.rglob("*.payload")))


@pytest.fixture
def sender(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    made = Sender(tmp_path / "tmp")
    monkeypatch.setitem(sys.modules, "sender", made.module)
    return made


def read(pickled):
    with pickled.acknowledging():
        return pickled.load()()


def test_a_file_stays_until_it_is_outdated_and_all_its_messages_are_read(sender):
    first, second = sender.send(rebind=True), sender.send()
    assert read(first) == read(sender.send(rebind=True)) == 1 and sender.files() == 2
    sender.payloads.release_unused(has_readers=False)
    assert sender.files() == 1 and read(second) == 1
    sender.payloads.release_unused(has_readers=False)
    assert not [path for path in sender.root.rglob("*") if path.is_file()]


def test_a_deleted_file_is_named_and_written_again(sender):
    waiting = sender.send(rebind=True)
    shutil.rmtree(sender.root)
    with pytest.raises(NotShippableError, match="Submit the task again"):
        read(waiting)
    assert read(sender.send()) == 1 and sender.files() == 1


def test_with_no_room_the_message_carries_it(sender, monkeypatch):
    def refuse(*_):
        raise OSError("no space left")

    monkeypatch.setattr(temp, "write_atomically", refuse)
    assert read(sender.send(rebind=True)) == 1 and not sender.files()
