import functools
from types import SimpleNamespace

import numpy as np
import pytest

from nbsafeloader.objects import paths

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
def test_the_nearest_path_is_spelled_as_a_user_would(root, path):
    assert paths.find({"data": root}, [TARGET]) == {id(TARGET): path}


def test_weighing_counts_a_shared_part_once():
    array = np.zeros(10**6, "u1")
    assert 10**6 < paths.weigh([array, {"again": array}]) < 10**6 + 1000
