import gc
import runpy
import sys
import tempfile
import textwrap
from types import ModuleType

import cloudpickle
import pytest

from nbsafeloader.base.temp import TempFolder
from nbsafeloader.cells.history import DefinitionHistory
from nbsafeloader.cells.spawnable import SpawnableModules


class Cells:
    """Runs cells as the extension does, with no shell."""

    def __init__(self):
        self.main = ModuleType("__main__")
        self.main.gc = gc
        self.modules = SpawnableModules(DefinitionHistory(vars(self.main)), TempFolder())

    def run(self, source, move=False):
        source = textwrap.dedent(source)
        before = self.modules.before_cell(source)
        exec(source, vars(self.main))
        self.modules.after_cell(source, before, "moved" if move else None, succeeded=True)

    def imported(self):
        """What another program would get."""
        return runpy.run_path(sys.modules["moved"].__file__)


@pytest.fixture
def cells(tmp_path, monkeypatch):
    made = Cells()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setitem(sys.modules, "__main__", made.main)
    yield made
    made.modules.files.leave_search_path()
    if moved := sys.modules.pop("moved", None):
        cloudpickle.unregister_pickle_by_value(moved)
