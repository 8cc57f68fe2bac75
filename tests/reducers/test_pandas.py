"""pandas: queries, added attributes, and frames that share memory until one is written."""

import pytest

pytestmark = [pytest.mark.ecosystem, pytest.mark.no_torch]


def test_a_query_finds_its_globals_wherever_its_text_was_written(notebook):
    notebook.run("""
        import numpy as np, pandas as pd
        frame, LOW, HIGH, WANTED = pd.DataFrame({"x": range(9)}), 2, 7, np.arange(10**6)
        filters = ["x > @LOW", "x in @WANTED"]
    """)
    notebook.run("""
        same_in_child(lambda: ([len(frame.query(text)) for text in filters], pd.eval("HIGH + 1")))
        same_in_child(lambda: frame.eval(f"x < @{'high'.upper()}").tolist())
    """)


def test_attributes_of_frames_series_and_indexes(notebook):
    notebook.run("""
        import pandas as pd
        things = [pd.DataFrame({"x": [1]}), pd.Series([1]), pd.Index(["a"])]
        for thing in things:
            thing.split, thing._source = "train", pathlib.Path("a")
        same_in_child(lambda: [(thing.split, thing._source, len(thing)) for thing in things])
    """)


def test_writing_to_a_slice_leaves_its_frame_as_it_does_here(notebook):
    notebook.run("""
        import pandas as pd
        frame = pd.DataFrame({"x": [1.0, 2.0, 3.0]})
        head, column = frame[:2], frame["x"]
        def edit():
            head.iloc[0, 0], column.iloc[1] = 8, 9
            return frame.x.tolist(), head.x.tolist(), column.tolist()
        same_in_child(edit)
    """)
