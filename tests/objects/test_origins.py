import sys
from types import ModuleType

import pytest

from nbsafeloader.objects import origins
from nbsafeloader.shipping.code import modules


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
