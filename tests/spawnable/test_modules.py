import errno
import os
import shutil
import sys

import pytest

from nbsafeloader.base import temp
from nbsafeloader.spawnable import composer


def test_the_file_comes_back_after_the_temp_folder_has_gone(cells, tmp_path):
    cells.run("def one(): return 1", move=True)
    shutil.rmtree(tmp_path / "tmp")
    cells.run("pass")
    assert cells.imported()["one"]() == 1


@pytest.mark.parametrize(
    "owner, name, error",
    [
        (temp, "write_atomically", OSError(errno.ENOSPC, "No space left")),
        (temp.TempFolder, "path", OSError(errno.EACCES, "Permission denied")),
        (composer, "compose", RecursionError("too deep")),
    ],
)
def test_trouble_is_one_notice_and_never_an_old_file(
    cells, monkeypatch, capsys, owner, name, error
):
    def refuse(*_):
        raise error

    cells.run("def one(): return 1", move=True)
    with monkeypatch.context() as trouble:
        trouble.setattr(owner, name, refuse)
        cells.run("def one(): return 2", move=True)
        cells.run("pass")
        assert capsys.readouterr().err.count(error.args[-1]) == 1
        assert sys.modules["moved"].one() == 2 and not os.path.exists(sys.modules["moved"].__file__)
    cells.run("pass")
    assert cells.imported()["one"]() == 2


def test_unloading_keeps_what_the_user_added_to_the_path(cells, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "before")
    cells.run("def one(): return 1", move=True)
    os.environ["PYTHONPATH"] += f"{os.pathsep}after"
    cells.modules.files.leave_search_path()
    assert os.environ["PYTHONPATH"] == f"before{os.pathsep}after"
