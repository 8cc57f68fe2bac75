"""Arrays that share memory with something other than a numeric array."""

import sys

import pytest

pytestmark = pytest.mark.no_torch


def test_an_object_array_and_its_views_stay_one(notebook):
    notebook.run("""
        import numpy as np
        for order in "CF":
            table = np.array([["a", [1]], [None, np.zeros(2)]], object, order=order)
            row, column, frozen = table[0], table[::-1, 0], table.T
            frozen.flags.writeable = False
            table[1, 0] = {"again": row}
            def look():
                row[0] = "b"
                shares = column[1] == frozen[0, 0] == "b" and table[1, 0]["again"] is row
                return shares, table[0, 1], table.flags.owndata, table.strides, frozen.flags.writeable
            assert in_prepared_child(look) == look() == (True, [1], True, table.strides, False)
    """)


def test_a_view_of_objects_brings_only_its_own(notebook):
    notebook.run("""
        import numpy as np
        class Loud:
            def __reduce__(self): return print, ("it was sent",)
        part = np.array([1, Loud()])[:1]
    """)
    assert not notebook.run("assert in_prepared_child(lambda: part.tolist()) == [1]")


def test_an_array_over_a_bytearray_sees_its_writes(notebook):
    notebook.run("""
        import array, numpy as np
        raw, typed = bytearray(8), array.array("i", [0, 0])
        over = np.frombuffer(raw, "u1", offset=2)[1:], np.frombuffer(typed, "i")
        def look():
            raw[3] = typed[1] = 9
            return [each.tolist() for each in over]
        assert in_prepared_child(look) == look() == [[9, 0, 0, 0, 0], [0, 9]]
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists the map")
def test_an_array_over_an_anonymous_map_is_refused_unless_that_is_private(notebook):
    notebook.run("""
        import mmap, numpy as np
        shared, private = (
            np.frombuffer(mmap.mmap(-1, 8, access=access), "u1")
            for access in (mmap.ACCESS_WRITE, mmap.ACCESS_COPY)
        )
        assert in_prepared_child(lambda: private.tolist()) == [0] * 8
    """)
    printed = notebook.run(
        "(child := mp.Process(target=lambda: shared.fill(1))).start(); child.join()"
    )
    assert "would lose the writes" in printed
