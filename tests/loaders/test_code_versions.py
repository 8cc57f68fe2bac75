"""One rule for "redefined", for the notice about persistent workers and for replay."""

import gc
import sys
import types
import weakref

import pytest

from nbsafeloader.loaders.code_versions import CodeVersions, with_dependencies

SOURCE = """
def parse(text): return int(text) * Config.scale
def unrelated(): pass
class Config: scale = 2
class Rows:
    def __getitem__(self, index): return parse(index)
"""


@pytest.fixture
def cells(monkeypatch):
    """The globals of a module of the user's."""
    module = types.ModuleType("versioned_cells")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(SOURCE, vars(module))
    return vars(module)


@pytest.mark.parametrize(
    ("cell", "redefined"),
    [
        ("def unrelated(): return 1", []),
        ("Config.scale = 3", []),
        ("del parse", []),
        ("def parse(text): return 0", ["parse"]),
        ("parse.__code__ = unrelated.__code__", ["parse"]),  # as by autoreload
        ("Rows.__getitem__ = unrelated", ["Rows"]),
        ("class Config: scale = 3", ["Config"]),
    ],
)
def test_what_counts_as_redefined(cells, cell, redefined):
    versions = CodeVersions(with_dependencies([cells["Rows"]]))
    exec(cell, cells)
    assert [name for _, name in versions.redefined()] == redefined


def test_an_old_class_and_its_data_are_not_kept_alive(cells):
    versions, old = CodeVersions([cells["Config"]]), weakref.ref(cells["Config"])
    exec("class Config: pass", cells)
    gc.collect()
    assert old() is None and versions.redefined() == [("versioned_cells", "Config")]
