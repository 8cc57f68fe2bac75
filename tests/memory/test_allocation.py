import pytest

from nbsafeloader.base.system import system
from nbsafeloader.memory import allocation


@pytest.mark.parametrize("size, fits", [(0, True), (1000, True), (1001, False)])
def test_a_quarter_of_free_memory_may_be_kept(monkeypatch, size, fits):
    monkeypatch.setattr(type(system), "free_memory", lambda _: 4000)
    assert allocation.has_room(size) == fits
