import copyreg
import fractions
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import nbsafeloader
from nbsafeloader.base.temp import TempFolder
from nbsafeloader.shipping import messages, received
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.supplies import Supplies


@pytest.fixture(autouse=True)
def own_job():
    received.begin(0)
    yield
    received.end()


def dumps(value):
    return bytes(messages.dumps(value, messages.ToRunningProcess(Supplies(TempFolder()))))


def test_a_plain_message_is_stock_pickles_and_needs_no_second_choice(monkeypatch):
    step = "step", np.zeros(4, "float32"), {"reward": np.float64(1)}
    dumps(step)
    for name in ("_choose", "_reduce_instance", "_reduce_class"):
        monkeypatch.setattr(Pickler, name, pytest.fail)
    assert dumps(step) == pickle.dumps(step)


@pytest.mark.parametrize("table", ["ours", "copyreg", "multiprocessing"])
def test_a_reducer_that_comes_later_is_used(table, monkeypatch):
    half = fractions.Fraction(1, 2)
    assert pickle.loads(dumps(half)) == half
    for text in ("first", "second"):
        reducer = lambda _, text=text: (str, (text,))  # noqa: E731
        if table == "ours":
            nbsafeloader.register(type(half), reducer)
        else:
            stock = copyreg.dispatch_table if table == "copyreg" else ForkingPickler._extra_reducers
            monkeypatch.setitem(stock, type(half), reducer)
        assert pickle.loads(dumps(half)) == text
