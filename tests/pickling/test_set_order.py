"""Sets that keep another process's order must otherwise behave as sets do."""

import copy
import pickle

import pytest

from nbsafeloader.pickling import sets_and_nans

WORDS = "cat dog owl bee ant elk fox hen".split()


@pytest.fixture
def labels():
    sets_and_nans.fill(made := sets_and_nans.empty_set(), WORDS)
    return made


def test_edits_keep_the_order_of_the_other_members(labels):
    labels.discard("owl")
    labels |= {"cat", "yak"}
    assert list(labels.copy()) == list(labels) == [*"cat dog bee ant elk fox hen yak".split()]
    assert [labels.pop() for _ in range(8)] == "cat dog bee ant elk fox hen yak".split()
    assert (list(labels), repr(labels)) == ([], "set()")
    with pytest.raises(KeyError):
        labels.pop()


def test_a_loop_may_not_change_its_size(labels):
    with pytest.raises(RuntimeError, match="changed size"):
        for word in labels:
            labels.add(word * 2)


def test_ordered_sets_pass_for_their_bases(labels):
    frozen = sets_and_nans.frozen_set(WORDS)
    assert {set: 1, frozenset: 2}[type(frozen)] == 2 and type(labels) in (list, set)
    assert (type(labels) != set, type(labels) != frozenset) == (False, True)  # noqa: E721
    assert labels == frozen == set(WORDS) and {frozen: 1}[frozenset(WORDS)] == 1
    shown = str(WORDS)[1:-1]
    assert (str(labels), str(frozen)) == (f"{{{shown}}}", f"frozenset({{{shown}}})")
    with pytest.raises(TypeError, match="unhashable type: 'set'"):
        hash(labels)


def test_what_is_made_from_an_ordered_set_is_plain(labels):
    for each, base in ((labels, set), (sets_and_nans.frozen_set(WORDS), frozenset)):
        pickled = pickle.dumps(each)
        assert b"nbsafeloader" not in pickled
        made = pickle.loads(pickled), copy.deepcopy(each), type(each)(WORDS), each | each
        assert all(type(one) is base and one == each for one in made)


def test_only_sets_that_pickle_could_reorder_need_their_order_kept():
    thinned = set(range(100))
    thinned -= set(range(100)) - {9, 16}
    collided = set(range(0, 64, 8))
    for members in (set(), {"one"}, set(range(50)), thinned, collided):
        is_same = list(pickle.loads(pickle.dumps(members))) == list(members)
        assert sets_and_nans.would_lose_its_order(members) is not is_same
    assert sets_and_nans.would_lose_its_order({"a", "b"})
    assert sets_and_nans.would_lose_its_order({1.0, float("nan")})
