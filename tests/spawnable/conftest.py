import ast
import functools
import gc
import runpy
import sys
import tempfile
import textwrap
from pathlib import Path
from types import ModuleType

import cloudpickle
import pytest

from nbsafeloader.base.temp import TempFolder
from nbsafeloader.spawnable.export import export
from nbsafeloader.spawnable.history import DefinitionHistory
from nbsafeloader.spawnable.modules import SpawnableModules


class Cells:
    """Runs cells as the extension does, with no shell."""

    def __init__(self):
        self.main = ModuleType("__main__")
        self.main.gc = gc
        self.modules = SpawnableModules(
            DefinitionHistory(vars(self.main)), functools.cache(TempFolder)
        )

    def run(self, source, move=False, at_once=False):
        """`at_once` is how %%time runs a cell."""
        source = textwrap.dedent(source)
        before = self.modules.before_cell(source)
        body, succeeded = ast.parse(source).body, False
        try:
            for unit in [body] if at_once else [[node] for node in body]:
                self.modules.history.provenance.begin(unit)
                exec(compile(ast.Module(unit, []), "<cell>", "exec"), vars(self.main))
            succeeded = True
        finally:
            self.modules.after_cell(source, before, "moved" if move else None, succeeded)

    def export(self, *names, force=True):
        """Returns the report."""
        roots = self.modules.roots_to_export(list(names), None)
        return export(self.modules.history, roots, Path("out/job.py"), force)

    def imported(self):
        """What another program would get."""
        return runpy.run_path(sys.modules["moved"].__file__)


@pytest.fixture
def cells(tmp_path, monkeypatch):
    made = Cells()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setitem(sys.modules, "__main__", made.main)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    yield made
    made.modules.files.leave_search_path()
    if moved := sys.modules.pop("moved", None):
        cloudpickle.unregister_pickle_by_value(moved)
