"""Paste each kind of advice into its cell, and real workers give the values of num_workers=0."""

import pytest
from makings import PASTED, tiles
from pasting import followed

IMPORTS = "import ctypes; from slidekit import *; globals().pop('nbsafeloader', None);"


def run_numbered(notebook, cells):
    notebook.run(IMPORTS)
    first = 1 + int(
        notebook.run("print(max(int(name[2:]) for name in dir() if name[2:].isdigit()))")
    )
    for cell in cells:
        notebook.run(cell)
    return dict(enumerate(cells, first))


def follow(notebook, advice, numbered, workers=2):
    notebook.run("expected = values(dataset, 0)")
    run_numbered(notebook, followed(advice, numbered))
    assert not notebook.run(f"assert values(dataset, {workers}) == expected")


@pytest.mark.slow
@pytest.mark.parametrize("name", PASTED)
def test_pasted_advice_gives_the_same_values(notebook, name):
    cells, words = PASTED[name]
    numbered = run_numbered(notebook, cells)
    error = notebook.fail("values(dataset)")
    assert error.startswith("NotShippableError") and words in error
    follow(notebook, error, numbered)


def test_a_stream_in_one_worker(notebook):
    cell = "import csv\n" + tiles("self.rows = csv.reader(path)", read="next(self.rows)")
    numbered = run_numbered(notebook, [cell])
    error = notebook.fail("values(dataset, 1)")
    assert "each yields every item" in error
    follow(notebook, error, numbered, workers=1)


@pytest.mark.slow
def test_a_spawnable_cell(notebook):
    numbered = run_numbered(notebook, ["%%spawnable\n" + tiles("self.slide = open_slide(path)")])
    follow(notebook, notebook.fail("values(dataset)"), numbered)


@pytest.mark.parametrize(
    "use",
    [
        "torch.multiprocessing.spawn(lambda rank: dataset[0])",
        pytest.param(
            "torch.multiprocessing.spawn(lambda rank, rows: values(rows, 1), (dataset,))",
            marks=pytest.mark.slow,
        ),
        "with mp.Pool(1) as pool: pool.map(lambda index: dataset[index], [0])",
        "%config NBSafeLoader.strict = True\ntry: values(dataset)\nfinally:\n    %config NBSafeLoader.strict = None",
        "raise RuntimeError(__import__('nbsafeloader').check(dataset).problems[0].fix)",
    ],
    ids=["rank", "a rank's worker", "pool", "strict", "check"],
)
def test_all_give_the_same_edit_and_none_falls_back(notebook, use):
    (number,) = run_numbered(notebook, [tiles("self.slide = open_slide(path)")])
    outcome = notebook.execute(f"allow_fallback()\n{use}")
    edit = "import nbsafeloader\n        self.slide = nbsafeloader.per_worker(lambda: open_slide(path))"
    assert f"In Cell In[{number}], line 3, write:\n        {edit}" in outcome.error
    assert "c_void_p" not in outcome.error and "num_workers=0" not in outcome.printed
