"""Which advice check() gives. test_pasted_fixes.py follows it, with real workers."""

import linecache
import sys
import textwrap
from types import ModuleType

import pytest
from kernel import INSTALLED
from makings import EXPLAINED, MADE, OF_GLOBAL, PASTED, tiles

import nbsafeloader
from nbsafeloader.payload import fixes, source_usage


@pytest.fixture
def run(monkeypatch):
    """Runs cells as IPython would, and returns the report on `dataset`."""
    main = ModuleType("__main__")
    main._ih = [""]
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.syspath_prepend(INSTALLED)
    monkeypatch.setattr(fixes, "_fix_or_general", fixes._choose_fix)  # so that a slip of ours shows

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
def test_a_plain_assignment_gets_an_edit(run, name):
    cells, words = PASTED[name]
    report = run(*cells)
    assert all(", write:\n" in each.fix for each in report.problems)
    assert words.startswith("dataset.dataset") or words in report.problems[0].fix


@pytest.mark.parametrize("name", EXPLAINED)
def test_a_doubtful_assignment_gets_its_lines_and_no_edit(run, name):
    cells, words = EXPLAINED[name]
    fix = run(*cells).problems[0].fix
    assert words in fix and "These lines use it:\n  Cell In[" in fix and "write:" not in fix
    assert words != "seems to write" or "per_worker" not in fix


def test_the_outermost_object_of_the_library_is_named_once(run):
    report = run(tiles("self.slide = open_slide(path)", "self.slide._more = point_at('more')"))
    assert [(each.path, each.type) for each in report.problems] == [("obj.slide", "Slide")]
    assert "c_void_p" not in repr(report) and "_handle" not in repr(report)


def test_the_last_run_of_a_cell_is_named(run):
    cell = tiles("self.slide = open_slide(path)")
    assert "Cell In[4], line 3" in run(cell, "1", cell).problems[0].fix


def test_set_up_of_an_earlier_object_is_left_out(run):
    made = "slide = open_slide('abcd')"
    fix = run(made, "slide.shift(1)", made, OF_GLOBAL).problems[0].fix
    assert "Cell In[4], line 1, write" in fix and "shift" not in fix


def test_the_body_of_a_magic_is_read(run):
    magic = "get_ipython().run_cell_magic('time', '', \"slide = open_slide('abcd')\\n\")"
    shell = "class get_ipython:\n    def run_cell_magic(self, *parts): exec(parts[2], globals())"
    shell += "\n_i3 = '\\n%%time\\nslide = open_slide(\\'abcd\\')'"
    assert "Cell In[3], line 3, write" in run(shell, magic, OF_GLOBAL).problems[0].fix


@pytest.mark.parametrize(
    "made", ["self.rows = (n for n in path)", "setattr(self, 'rows', (n for n in path))"]
)
def test_a_generator_is_said_to_repeat(run, made):
    fix = run(tiles(made)).problems[0].fix
    assert "each yields every item" in fix
    assert "get_worker_info" not in fix  # a rank or a pool gets the same words


def test_a_reader_that_is_read_in_sequence_is_said_to_repeat(run):
    made = "self.slide = open_slide(path)"
    assert (
        "each yields every item" in run(tiles(made, read="self.slide.read_next()")).problems[0].fix
    )
    assert "each yields every item" not in run(tiles(made)).problems[0].fix


def test_a_raw_pointer_is_said_to_need_a_holder(run):
    capsule = "__import__('datetime').datetime_CAPI"
    assert "raw C pointer" in run(tiles(f"self.api = {capsule}")).problems[0].fix


def test_a_cell_that_ipython_has_dedented_gets_no_edit(run):
    typed = textwrap.indent(tiles(MADE), "  ")
    fix = run(f"_i3 = {typed!r}", tiles(MADE)).problems[0].fix
    assert f"Cell In[3], line 3: {MADE}" in fix and "write:" not in fix


def test_an_earlier_version_of_the_class_does_not_count(run):
    fix = run(tiles(MADE, "self.slide.shift(1)"), tiles(MADE)).problems[0].fix
    assert "Cell In[3], line 3, write" in fix


@pytest.mark.parametrize("folder, has_edit", [("project", True), ("site-packages", False)])
def test_a_users_file_gets_an_edit_and_a_library_never(run, folder, has_edit, tmp_path):
    name = tmp_path.name  # whose module it is, is remembered by its name
    (file := tmp_path / folder / f"{name}.py").parent.mkdir()
    file.write_text(f"from slidekit import open_slide\n{tiles(MADE)}")
    sys.path.insert(0, str(file.parent))  # `run` restores it
    try:
        report = run(f"import {name} as kit", "class Own(kit.Tiles): pass\ndataset = Own('abcd')")
    finally:
        del sys.modules[name]
    fixes = "".join(each.fix for each in report.problems)
    assert (f"In {file}, line" in fixes) == (name in fixes) == has_edit


@pytest.mark.parametrize("given", ["texts()", "__import__('difflib').restore(texts(), 1)"])
def test_a_generator_that_a_library_holds_should_become_a_list(run, given):
    made = f"def texts(): yield 'tea'\ndataset = torch.utils.data.Subset({given}, [0])"
    fix = run(made).problems[0].fix
    assert "list(texts(...))" in fix and "Cell In[" in fix and "per_worker" not in fix


def test_a_generator_expression_that_a_library_holds_is_named_by_its_line(run):
    fix = run("pass\ndataset = torch.utils.data.Subset((n for n in 'ab'), [0])").problems[0].fix
    assert "generator expression from Cell In[" in fix and "line 2" in fix


def test_an_array_that_is_its_own_iterator_is_no_stream():
    """As a PyTables array is."""
    stream = type("Stream", (), {"__next__": None})
    assert source_usage.is_stream(stream)
    assert not source_usage.is_stream(type("Array", (stream,), {"__getitem__": None}))


def test_source_stays_text_and_keeps_its_lines_in_html(run):
    page = run(tiles("self.slide = open_slide('<img src=x>')"))._repr_html_()
    assert "<img" not in page and "\n        self.slide = " in page.split("<pre")[1]
