"""Large containers are pickled ahead of the rest, and still arrive as in one pickle."""

import collections
import pickle
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbsafeloader.payload import builder, large_containers
from nbsafeloader.pickling.destination import ToLoaderWorker


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(large_containers, "_LARGE_BYTES", 500)


def rows(make):
    return [make(n) for n in range(1000, 1030)]


def round_trip(value):
    """Return `value` as a worker loads it, with the unpickler and the payload."""
    pickled = builder.pickle_payload(
        value, {"value": value}, ToLoaderWorker(), with_large_containers=True
    )
    unpickler = large_containers.PayloadUnpickler()
    unpickler.load_all(bytes(pickled.large_containers or b""))
    unpickler.set_input(bytes(pickled.graph), pickled.buffers)
    return unpickler.load()[3], unpickler, pickled


MAKERS = {
    "text": str,
    "tuple": lambda n: (str(n), (n, str(n).encode())),
    "one label": lambda n: (n, "cat"),
    "list": lambda n: [n, {"id": str(n)}],
    "odd one": lambda n: collections.deque([n]) if n == 1020 else [n],
}
picks = st.tuples(st.integers(0, 3), st.integers(0, 29), st.booleans())


@given(
    st.lists(st.sampled_from(sorted(MAKERS)), min_size=1, max_size=4), st.lists(picks, max_size=3)
)
def test_values_and_identities_are_those_of_one_plain_pickle(kinds, aliases):
    value = [rows(MAKERS[kind]) for kind in kinds]
    for which, position, is_inside in aliases:
        part = value[which % len(kinds)][position]
        value[0].append(part) if is_inside else value.append(collections.deque([part]))
    value.append(value[0])
    assert pickle.dumps(round_trip(value)[0]) == pickle.dumps(pickle.loads(pickle.dumps(value)))


def test_only_what_is_plain_throughout_is_pickled_ahead():
    plain, odd = rows(MAKERS["list"]), rows(MAKERS["odd one"])
    assert round_trip([odd])[2].large_containers is None
    assert bytes(round_trip([odd, plain])[2].large_containers) == bytes(
        round_trip([plain])[2].large_containers
    )


def test_the_memo_is_spared_only_where_nothing_is_shared():
    spared = {kind for kind, make in MAKERS.items() if large_containers._shares_nothing(rows(make))}
    assert spared == {"text", "tuple"}
    held = rows(MAKERS["tuple"])
    inner = held[-1][1][1]
    assert not large_containers._shares_nothing(held) and inner


def test_a_jobs_objects_are_freed_and_the_large_containers_stay():
    (first, other), unpickler, pickled = round_trip([rows(MAKERS["list"]), collections.deque()])
    other = weakref.ref(other)
    assert other() is not None
    unpickler.forget(pickled.manifest.job_memos)
    assert other() is None and any(each is first for each in unpickler.memo.copy().values())
