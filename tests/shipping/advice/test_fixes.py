"""Which advice check() gives. test_pasted_fixes.py follows it, with real workers."""

import linecache
import sys
from types import ModuleType

import pytest
from kernel import INSTALLED
from makings import EXPLAINED, PASTED, tiles

import nbsafeloader
from nbsafeloader.shipping.advice import fixes


@pytest.fixture
def run(monkeypatch):
    """Runs cells as IPython would, and returns the report on `dataset`."""
    main = ModuleType("__main__")
    main._ih = [""]
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.syspath_prepend(INSTALLED)
    monkeypatch.setattr(fixes, "_guarded_fix", fixes._fix)  # so that a slip of ours shows

    def run(*cells):
        for text in ("import ctypes, torch; from slidekit import *", *cells):
            name = f"cell-{len(main._ih)}.py"
            monkeypatch.setitem(linecache.cache, name, (0, None, text.splitlines(True), name))
            vars(main).setdefault(f"_i{len(main._ih)}", text)
            main._ih.append(text)
            exec(compile(text, name, "exec"), vars(main))
        return nbsafeloader.check(main.dataset)

    return run


@pytest.mark.parametrize("name", PASTED)
def test_an_edit(run, name):
    cells, words = PASTED[name]
    report = run(*cells)
    assert all("nbsafeloader.per_worker(" in each.fix for each in report.problems)
    assert words.startswith("dataset.dataset") or words in report.problems[0].fix


@pytest.mark.parametrize("name", EXPLAINED)
def test_no_edit(run, name):
    cells, words = EXPLAINED[name]
    fix = run(*cells).problems[0].fix
    assert words in fix and "It was assigned in Cell In[" in fix and "write:" not in fix
    assert words != "like a writer" or "per_worker" not in fix


def test_the_outermost_object_of_the_library_is_named_once(run):
    report = run(tiles("self.slide = open_slide(path)", "self.slide._more = point_at('more')"))
    assert [(each.path, each.type) for each in report.problems] == [("obj.slide", "Slide")]
    assert "c_void_p" not in repr(report) and "_handle" not in repr(report)


def test_the_last_run_of_a_cell_is_named(run):
    cell = tiles("self.slide = open_slide(path)")
    assert "Cell In[4], line 3" in run(cell, "1", cell).problems[0].fix


def test_set_up_of_an_earlier_object_is_left_out(run):
    made = "slide = open_slide('abcd')"
    fix = run(made, "slide.shift(1)", made, "dataset = [slide]").problems[0].fix
    assert "Cell In[4], line 1" in fix and "shift" not in fix


def test_the_body_of_a_magic_is_read(run):
    magic = "get_ipython().run_cell_magic('time', '', \"slide = open_slide('abcd')\\n\")"
    shell = "class get_ipython:\n    def run_cell_magic(self, *parts): exec(parts[2], globals())"
    shell += "\n_i3 = '\\n%%time\\nslide = ...'"
    assert "Cell In[3], line 3, write" in run(shell, magic, "dataset = [slide]").problems[0].fix


@pytest.mark.parametrize(
    "made", ["self.rows = (n for n in path)", "setattr(self, 'rows', (n for n in path))"]
)
def test_a_generator_is_said_to_repeat(run, made):
    assert "will yield all of it" in run(tiles(made)).problems[0].fix


def test_so_is_a_reader_that_is_read_in_sequence(run):
    made = "self.slide = open_slide(path)"
    assert "will yield all" in run(tiles(made, read="self.slide.read_next()")).problems[0].fix
    assert "will yield all" not in run(tiles(made)).problems[0].fix


def test_a_handle_that_takes_no_proxy(run):
    capsule = "__import__('datetime').datetime_CAPI"
    assert "takes no proxy" in run(tiles(f"self.api = {capsule}")).problems[0].fix
    own = f"class Reader:\n    def __init__(self): self.api = {capsule}"
    fix = run(own, tiles("self.reader = Reader()")).problems[0].fix
    assert "self.reader = nbsafeloader.per_worker(lambda: Reader())" in fix


def test_source_stays_text_and_keeps_its_lines_in_html(run):
    page = run(tiles("self.slide = open_slide('<img src=x>')"))._repr_html_()
    assert "<img" not in page and "\n        self.slide = " in page.split("<pre")[1]
