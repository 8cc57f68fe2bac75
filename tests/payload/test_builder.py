"""The cases in which pickling a payload starts again, and those in which it gives up."""

import pytest

from nbsafeloader import NotShippableError
from nbsafeloader.payload.builder import pickle_payload
from nbsafeloader.pickling.destination import ToLaunchedRank


def build(value):
    return pickle_payload(value, {"dataset": value}, ToLaunchedRank())


class Intruder:
    """Adds to its dict each time that it is pickled, as another thread might at that moment."""

    def __init__(self, table, times):
        self.table, self.times = table, times

    def __reduce__(self):
        if self.times:
            self.times -= 1
            self.table[len(self.table)] = None
        return int, ()


class Endless:
    def __reduce__(self):
        return list, ([Endless()],)


def changing_table(times):
    table = {"first": None, "second": None}
    table["first"] = Intruder(table, times)
    return table


def test_a_container_that_stops_changing_is_sent():
    assert not build(changing_table(times=4)).problems


def test_a_container_that_keeps_changing_raises():
    with pytest.raises(NotShippableError, match=r"kept changing.*during iteration"):
        build(changing_table(times=5))


def test_a_long_chain_is_sent():
    chain = []
    for _ in range(20_000):
        chain = [chain]
    assert not build(chain).problems


def test_nesting_with_no_end_raises():
    with pytest.raises(NotShippableError, match="dataset is nested too deeply"):
        build(Endless())
