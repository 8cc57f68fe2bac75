import sys
from types import ModuleType

import pytest

from nbsafeloader.base.objects import origins
from nbsafeloader.pickling import modules


def add_modules(patch, *names):
    for name in names:
        patch.setitem(sys.modules, name, ModuleType(name))


def test_a_job_does_not_get_the_module_list_of_an_earlier_one_that_ended_alike():
    for first in ("photos", "sounds"):
        origins.refresh()
        with pytest.MonkeyPatch.context() as job:
            add_modules(job, first, "helpers")
            assert origins.user_modules()[-2:] == [first, "helpers"]


def test_new_imports_come_in_their_order(monkeypatch):
    before = len(sys.modules)
    add_modules(monkeypatch, "photos", "helpers")
    assert origins.imported_since(before) == ["photos", "helpers"]
    assert origins.imported_since(before + 2) == origins.imported_since(before + 3) == []


def test_a_library_that_came_by_value_is_not_reported_for_preloading(monkeypatch):
    rebuilt = modules.make_module("lent", "/site-packages/lent.py", None, listed=False)
    monkeypatch.setitem(sys.modules, "lent", rebuilt)
    add_modules(monkeypatch, "helpers")
    assert modules.libraries_among(["lent", "helpers", "pytest"]) == ["pytest"]


def test_what_pip_has_recorded_in_a_folder_is_installed_and_its_neighbours_are_not(tmp_path):
    (tmp_path / "kit-1.0.dist-info").mkdir()
    (tmp_path / "kit-1.0.dist-info/RECORD").write_text("kit/io/read.py,,\nsingle.py,,\n")
    files = "kit/io/read.py", "single.py", "train.py", "kits/read.py"
    assert [origins.is_installed(str(tmp_path / f)) for f in files] == [True, True, False, False]
