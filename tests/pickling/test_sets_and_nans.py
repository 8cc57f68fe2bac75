"""A set keeps its order, and a NaN its identity. Data without them is pickled as before."""

import math
import random

import pytest

from nbsafeloader.payload import builder, large_containers
from nbsafeloader.pickling.destination import ToLoaderWorker


def load_as_worker(value):
    """Return the value as a worker would load it, and what was pickled for it."""
    pickled = builder.pickle_payload(
        value, {"value": value}, ToLoaderWorker(), with_large_containers=True
    )
    loaded = large_containers.PayloadUnpickler()
    loaded.load_all(bytes(pickled.large_containers or b""))
    loaded.set_input(bytes(pickled.graph), pickled.buffers)
    return loaded.load()[3], pickled


def test_data_without_sets_or_nans_needs_no_hook():
    draw = random.Random(0)
    numbers = [draw.random() for _ in range(100_000)]  # some have the bytes of a set's opcodes
    for value in ([numbers, {"one"}, set(range(9))], [tuple(numbers[:5000]), 0x9491, math.inf]):
        loaded, pickled = load_as_worker(value)
        assert loaded == value and pickled.pickler.hook is None


@pytest.mark.parametrize("position", [0, -1])
def test_large_data_that_holds_sets_or_nans_is_still_loaded_ahead(position):
    missing, tags = -float("nan"), set("abcdefghij")
    rows = [[str(number)] for number in range(20_000)]
    rows[position] += missing, tags, float("nan"), math.nan
    (loaded, its_missing, its_tags), pickled = load_as_worker([rows, missing, tags])
    assert len(pickled.large_containers) > len(pickled.graph)
    _, first, second, other, named = loaded[position]
    assert first is its_missing and second is its_tags and named is math.nan
    assert other is not first and math.isnan(other) and math.copysign(1, first) == -1
    assert list(its_tags) == list(tags)


@pytest.mark.no_torch
def test_children_iterate_over_sets_as_the_notebook_does(notebook):
    notebook.run("""
        import collections, enum, functools
        words = [f"word{n}" for n in range(30)]
        Kind = enum.Enum("Kind", words)
        class Node:
            TAGS = frozenset(words)
        nodes = [Node() for _ in words]
        for node in nodes:
            node.all, node.name = set(nodes), str(id(node))
        nodes[0].all = nodes[1].all = frozenset(nodes)
        thinned = set(range(1000))
        for number in range(1000):
            if number % 97: thinned.remove(number)
        deep = [[n] for n in range(500)] + [collections.deque([{(word, None) for word in words}])]
        kinds, listing = set(Kind), functools.partial(list, set(words))
        def look():
            names = [[each.name for each in node.all] for node in nodes]
            shared = nodes[0].all is nodes[1].all
            return names, shared, list(Node.TAGS), list(thinned), list(deep[-1][0]), list(kinds), listing()
        def look_from_below(): return in_child(look)
        assert in_child(look) == in_prepared_child(look) == in_child(look_from_below) == look()
        assert type(in_child(lambda: kinds)) is set
    """)


@pytest.mark.no_torch
def test_children_find_a_nan_by_identity(notebook):
    notebook.run("""
        import math, numpy as np
        own = float("nan")
        column = np.array(["tea", np.nan, own, math.nan], object)
        codes = {value: code for code, value in enumerate(column)}
        def look(default=own):
            found = [codes.get(each) for each in (*column, np.nan, math.nan, default, float("nan"))]
            return found, column[1] is np.nan, own in {*codes}
        assert in_child(look) == in_prepared_child(look) == look()
    """)
