import collections
import functools
from types import SimpleNamespace

import numpy as np
import pytest

from nbsafeloader.base.objects import object_graph

TARGET = object()


class Slotted:
    __slots__ = ("handle",)

    def __init__(self):
        self.handle = TARGET

    def __getattr__(self, name):
        raise AssertionError("the walk ran the object's code")


def closing_over(handle):
    return lambda: handle


@pytest.mark.parametrize(
    "root, path",
    [
        (SimpleNamespace(rows=[0, {"key": TARGET}]), "data.rows[1]['key']"),
        ([Slotted()], "data[0].handle"),
        (closing_over(TARGET), "data.<closure>.handle"),
        (functools.partial(print, file=TARGET), "data.keywords['file']"),
        (lambda: TARGET, f"{__name__}.TARGET"),
        ([[[TARGET]], TARGET], "data[1]"),
        (
            functools.reduce(lambda inner, _: [inner], range(20), TARGET),
            "data[0][0][0] ...13 steps... [0][0][0][0]",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_nearest_path_is_written_as_a_user_would(root, path):
    route = object_graph.find_routes({"data": root}, {id(TARGET)})[id(TARGET)]
    assert (
        object_graph.format_path(route[-1][0]) == path
        and route[0][1] is root
        and route[-1][1] is TARGET
    )


def test_total_size_counts_a_shared_part_once():
    array = np.zeros(10**6, "u1")
    assert 10**6 < object_graph.total_size([array, {"again": array}]) < 10**6 + 1000


@pytest.mark.parametrize("kind", [collections.deque, type("Log", (collections.deque,), {}), list])
def test_a_sequence_may_change_while_it_is_walked(kind):
    changing = kind([object(), TARGET])
    found = []
    for _, part in object_graph.walk({"data": changing}, through_code=False):
        found.append(part)
        changing.append(0)
    assert TARGET in found


def test_a_class_may_gain_an_attribute_while_an_instance_is_walked():
    kind = type("Pair", (), {"__slots__": ("first", "second")})
    pair = kind()
    pair.first, pair.second = object(), TARGET
    found = []
    for _, part in object_graph.walk({"data": pair}, through_code=False):
        found.append(part)
        setattr(kind, f"note{len(found)}", 0)  # as pickle adds __slotnames__
    assert TARGET in found


@pytest.mark.parametrize("kind", [list, tuple, collections.deque, dict.fromkeys])
def test_a_search_nearby_reads_only_the_beginning_of_a_large_container(kind):
    first, last = object(), object()
    found = object_graph.nearest_objects({"": kind([first, *range(50), last])}, 10)
    assert first in found and last not in found
