import pickle
from concurrent.futures.process import _CallItem

import pytest

from nbsafeloader.adapters.pools import leading_integers


@pytest.mark.parametrize("number", [0, 255, 256, 70_000, 2**40])
def test_a_tasks_number_is_read_without_loading_it(number):
    assert leading_integers(pickle.dumps((number, 7, abs, (-1,), {})), 2) == [number, 7]
    assert leading_integers(pickle.dumps(_CallItem(number, abs, (-1,), {})), 1) == [number]
    assert leading_integers(pickle.dumps(None), 2) == []


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("pair", [(10, 10), (2**16, 2**8), (2**31 - 1, 0), (2**31, 1), (3, -1)])
def test_a_results_numbers_are_read_without_loading_it(pair, protocol):
    assert leading_integers(pickle.dumps((*pair, (True, 75)), protocol), 2) == [*pair]
