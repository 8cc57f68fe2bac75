"""Queue messages are as small as stock pickles, and follow changes to reducers."""

import copyreg
import fractions
import inspect
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import nbsafeloader
from nbsafeloader.base.objects import origins
from nbsafeloader.base.temp import TempFolder
from nbsafeloader.payload import messages
from nbsafeloader.payload.definition_payloads import DefinitionPayloadCache
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.pickler import Pickler


@pytest.fixture(autouse=True)
def own_job():
    job_state.begin(0)
    yield
    job_state.end()


def dumps(value):
    return bytes(
        messages.dumps(value, messages.ToRunningProcess(DefinitionPayloadCache(TempFolder())))
    )


def test_a_plain_message_is_stock_pickles_and_needs_no_second_choice(monkeypatch):
    step = "step", np.zeros(4, "float32"), {"reward": np.float64(1)}
    dumps(step), dumps(step)  # the first may import, which drops the choices
    looked_at = []
    monkeypatch.setattr(Pickler, "_choose", looked_at.append)
    monkeypatch.setattr(origins, "is_found_by_name", lambda each: looked_at.append(each) or True)
    assert dumps(step) == pickle.dumps(step)
    # A function may have been patched since. From Python 3.14, an array's pickle names one.
    assert all(map(inspect.isfunction, looked_at))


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
