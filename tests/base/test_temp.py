import os
import shutil
import tempfile

from nbsafeloader.base import temp
from nbsafeloader.memory import allocation


def test_temp_files_can_be_made_after_the_systems_folder_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    folder = temp.TempFolder()
    first = folder.path()
    shutil.rmtree(tmp_path / "tmp")
    assert folder.path() == first and temp.is_in_temp_folder(str(first))
    assert os.name == "nt" or first.stat().st_mode & 0o77 == 0
    shutil.rmtree(tmp_path / "tmp")
    with allocation.open_temp_file() as file:
        assert file.write(b"x") == 1


def test_removing_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = temp.TempFolder()
    temp.write_atomically(folder.path() / "data", b"x")
    folder.remove()
    assert not list(tmp_path.iterdir())
