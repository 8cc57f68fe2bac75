import os
import sys

import pytest

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.system import system
from nbsafeloader.pickling.destination import ToLoaderWorker
from nbsafeloader.reducers.readers.reopening import ReaderFile

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_text(name)
    monkeypatch.chdir(tmp_path / "a")
    return tmp_path.resolve()


def read_again(name):
    source = ReaderFile.of_open_file(name, ToLoaderWorker())
    with source.in_its_folder(), open(source.name) as file:
        return source.name, file.read()


def test_a_relative_name_is_kept_after_a_change_of_folder(folder):
    with open("data"):
        os.chdir("../b")
        assert read_again("data") == ("data", "a") and os.getcwd() == str(folder / "b")


def test_a_link_and_a_name_that_goes_up(folder):
    os.symlink("../b/data", "link")
    with open("link"):
        assert read_again("link") == ("link", "b")
        os.chdir(folder)
        assert read_again("../b/data") == (str(folder / "b/data"), "b")


def test_two_open_files_of_one_name_are_not_guessed_at(folder):
    with open("data"), open("../b/data"), pytest.raises(SendProblem, match="several"):
        read_again("data")


@pytest.mark.parametrize(
    "change", [lambda: os.replace("../b/data", "data"), lambda: os.rename("data", "old")]
)
def test_a_replaced_file_is_refused_though_the_new_one_is_open(folder, change):
    with open("data"):
        change()
        with open("data", "a") as new:
            if os.path.exists("old"):
                new.close()
            with pytest.raises(SendProblem, match="replaced"):
                read_again("data")


def test_macos_also_tells_a_replaced_file(folder, monkeypatch):
    from nbsafeloader.base.system.macos import MacOS

    with open("data") as file:
        listed = [type("File", (), {"path": str(folder / "a/data"), "fd": file.fileno()})]
        monkeypatch.setattr("psutil.Process.open_files", lambda _: listed)
        monkeypatch.setattr(type(system), "open_paths", MacOS.open_paths)
        assert read_again("data") == ("data", "a")
        os.replace("../b/data", "data")
        with pytest.raises(SendProblem, match="replaced"):
            read_again("data")


def test_a_file_that_was_read_whole_must_not_have_been_written_since(folder):
    source = ReaderFile.before_reading("data")
    assert (
        source.for_destination(ToLoaderWorker()) == source
        and ReaderFile.before_reading("s3://x") is None
    )
    (folder / "a/data").write_text("longer")
    with pytest.raises(SendProblem, match="replaced"):
        source.for_destination(ToLoaderWorker())
