import collections.abc
import copy
import inspect
import pickle
import types

import pytest

from nbsafeloader import per_worker


@pytest.mark.parametrize(
    "twin_of", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_keep_the_assignments_and_go_their_own_way(twin_of):
    first = per_worker(types.SimpleNamespace)
    first.gain = 2
    twin = twin_of(first)
    twin.bias = 1
    assert (twin.gain, hasattr(first, "bias")) == (2, False)


def test_a_loop_of_assignments_keeps_only_the_last():
    value = per_worker(types.SimpleNamespace)
    for number in range(1000):
        value.position = number
    assert len(pickle.dumps(value)) < 300 and pickle.loads(pickle.dumps(value)).position == 999


def test_a_failed_assignment_is_not_kept():
    value = per_worker(list)
    with pytest.raises(IndexError):
        value[0] = 1
    assert len(copy.copy(value)) == 0


def test_a_library_that_asks_for_the_type_builds_nothing():
    built = []
    value = per_worker(lambda: built.append(1) or {})
    assert not inspect.isclass(value) and not built
    assert isinstance(value, collections.abc.Mapping) and isinstance(value, dict) and built == [1]


def test_a_method_looks_like_itself_and_follows_its_proxy():
    value = per_worker(collections.Counter)
    value["a"] = 1
    assert str(inspect.signature(value.most_common)) == "(n=None)"
    assert pickle.loads(pickle.dumps(value.most_common))() == [("a", 1)]
