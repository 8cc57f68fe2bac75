import importlib
import os
import sys

import pytest

from nbsafeloader.processes import import_environment
from nbsafeloader.processes.import_environment import ImportReads


@pytest.mark.parametrize(
    "reading, expected",
    [
        ("os.getenv('ONE')", ImportReads(variables={"ONE"})),
        ("os.environ.copy()", ImportReads(prefixes={""})),
        ("dict(os.environ)", ImportReads(prefixes={""})),
        ("{**os.environ}\nos.getenv('ONE')", ImportReads({"ONE"}, {""})),
        ("[each for each in os.environ.items()]", ImportReads(prefixes={""})),
        ("os.getcwd()", ImportReads(folder=True)),
        ("pathlib.Path('data').absolute()", ImportReads(folder=True)),
        ("os.path.abspath('data')", ImportReads(folder=True)),
        ("os.path.abspath(__file__)", ImportReads()),
    ],
)
def test_only_the_librarys_own_reading_is_recorded(tmp_path, monkeypatch, reading, expected):
    (site := tmp_path / "site-packages").mkdir()
    (site / "reading.py").write_text(f"import os, pathlib\n{reading}")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(os.path, "realpath", lambda path: os.getcwd() and path)  # as on Windows
    with import_environment.record_reads() as reads:
        importlib.import_module("reading")
    del sys.modules["reading"]
    assert reads == expected


@pytest.mark.parametrize(
    "reading, expected",
    [
        ("open('rc').close()", {"rc"}),
        ("pathlib.Path('rc').read_text()", {"rc"}),
        ("os.path.exists('absent'), pathlib.Path('gone').is_file()", {"absent", "gone"}),
        ("os.listdir('site-packages'), list(pathlib.Path('data').glob('*'))", {f"data{os.sep}"}),
        ("os.path.exists('rc'), os.path.isfile('data')", {"data"}),
        ("open('rc').close(); open('rc', 'a').close()", set()),
        ("os.path.exists('log') or os.close(os.open('log', os.O_CREAT))", set()),
        ("open(__file__).close()", set()),
    ],
)
def test_files_count_if_they_are_only_read_and_are_no_librarys(
    tmp_path, monkeypatch, reading, expected
):
    (site := tmp_path / "site-packages").mkdir()
    (site / "reading.py").write_text(f"import os, pathlib\n{reading}")
    (tmp_path / "rc").touch()
    (tmp_path / "data").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    with import_environment.record_reads() as reads:
        importlib.import_module("reading")
    del sys.modules["reading"]
    assert reads.files.keys() == expected
