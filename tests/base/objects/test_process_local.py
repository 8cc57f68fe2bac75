import os
import sys
import types

import pytest

from nbsafeloader.base.objects import process_local

SOURCE = """
import os, tempfile
def _open(path): return os.open(path, os.O_RDONLY)
class Store:
    def load(self, path):
        global size
        number = _open(path)
        self.handle, _by_path[path] = number, number
        size = os.fstat(number).st_size
        scratch, name = tempfile.mkstemp()
        _all.append(open(path).fileno())
"""


@pytest.fixture
def number(tmp_path, monkeypatch):
    (module := types.ModuleType("store")).__file__ = str(tmp_path / "store.py")
    (tmp_path / "store.py").write_text(SOURCE)
    monkeypatch.setitem(sys.modules, "store", module)
    with open(module.__file__) as file:
        yield file.fileno()


def test_a_name_that_is_given_a_descriptor_holds_one_while_it_is_open(number):
    held = {"handle": number, "_by_path": {"a": number}, "scratch": number, "_all": [number]}
    assert all(
        process_local.has_descriptor_among("store", {name: each}) for name, each in held.items()
    )
    os.close(closed := os.dup(number))
    assert not process_local.has_descriptor_among("store", {"handle": closed})


def test_a_setting_that_equals_a_descriptor_is_still_a_setting(number):
    assert not process_local.has_descriptor_among("store", {"size": number, "path": number})
