"""What a definition once read is freed when the notebook drops it."""

import pytest

MAKE = "import array, weakref\nitem = array.array('b', [7])\nfirst = weakref.ref(item)\nrows = {}\ndel item"
FREED = "\ngc.collect()\nassert first() is None"


@pytest.mark.parametrize("move", [False, True])
@pytest.mark.parametrize("container", ["[item]", "(item,)", "{0: item}"])
@pytest.mark.parametrize(
    "reader",
    [
        "class Config:\n  count = len(rows)",
        "def count(n=len(rows)): return n",
        "def size(): return len(rows)\nclass Config:\n  count = size()",
    ],
)
@pytest.mark.parametrize(
    "drop", ["del rows", "rows = None", "rows, other = (), 1", "if rows:\n  del rows"]
)
def test_a_value_is_freed_in_the_cell_that_drops_it(cells, container, reader, drop, move):
    cells.run(MAKE.format(container))
    cells.run(reader, move)
    cells.run(drop + FREED)
    assert cells.main.first() is None


def test_a_value_is_freed_in_the_cell_that_read_it(cells):
    cells.run(MAKE.format("[item]"))
    cells.run("def count(n=len(rows)): return n\ndel rows" + FREED)
    assert cells.main.count() == 1


def test_a_value_is_freed_after_a_cell_that_drops_it_unseen(cells):
    cells.run(MAKE.format("[item]"))
    cells.run("def count(n=len(rows)): return n")
    cells.run("globals().pop('rows')")
    assert cells.main.first() is None


def test_a_value_is_freed_with_the_definition_that_holds_it(cells):
    cells.run(MAKE.format("[item]"))
    cells.run("class Config:\n  held = rows")
    cells.run("del rows, Config" + FREED)
    assert cells.main.first() is None


def test_a_moved_definition_is_still_written_from_a_freed_value(cells, capsys):
    cells.run(MAKE.format("[item]"))
    cells.run("class Config:\n  value = rows[0][0]", move=True)
    cells.run("del rows" + FREED)
    assert cells.imported()["Config"].value == 7 and not capsys.readouterr().err


@pytest.mark.parametrize(
    "value, reader",
    [
        ("[[7]]", "def probe(n=rows[0][0]): return n"),
        ("[item]", "def probe(held=rows): return held[0][0]"),
        (
            "[item]",
            "class probe(int):\n  @staticmethod\n  def __new__(cls, *, held=rows): return held[0][0]",
        ),
    ],
)
def test_a_later_move_finds_what_is_small_or_what_the_definition_holds(cells, value, reader):
    cells.run(MAKE.format(value))
    cells.run(reader)
    cells.run("rows = None")
    cells.modules.move(["probe"], "moved")
    assert cells.imported()["probe"]() == 7


def test_a_later_move_names_what_has_been_freed(cells, capsys):
    cells.run(MAKE.format("[item]"))
    cells.run("def probe(n=len(rows)): return n")
    cells.run("rows = []")
    cells.modules.move(["probe"], "moved")
    assert "read rows, which has changed since" in capsys.readouterr().err
