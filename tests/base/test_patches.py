import copy
import os
from types import SimpleNamespace

import pytest

from nbsafeloader.base.patches import Patches, Rollback, unwrap_patch


@pytest.mark.parametrize("before", [{}, {"key": "theirs"}])
@pytest.mark.parametrize("kind", [Patches, Rollback])
def test_closing_puts_back_what_was_there(kind, before):
    table, owner = dict(before), SimpleNamespace(**before)
    with kind() as patches:
        patches.set_item(table, "key", "ours")
        patches.set(owner, "key", "ours")
        assert table == vars(owner) == {"key": "ours"}
    assert table == vars(owner) == before


@pytest.mark.parametrize("before", [{}, {"key": "theirs"}])
@pytest.mark.parametrize("later", [{}, {"key": "later"}])
@pytest.mark.parametrize("kind", [Patches, Rollback])
def test_a_later_change_stays_except_in_a_rollback(kind, before, later):
    table, owner = dict(before), SimpleNamespace(**before)
    with kind() as patches:
        patches.set_item(table, "key", "ours")
        patches.set(owner, "key", "ours")
        for each in (table, vars(owner)):
            each.clear()
            each.update(later)
    assert table == vars(owner) == (later if kind is Patches else before)


def test_the_environment_is_compared_by_value(monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    with Patches() as patches:
        patches.set_item(os.environ, "COLOUR", "green")
    assert os.environ["COLOUR"] == "red"


def test_a_class_may_hold_a_wrapped_builtin_as_it_would_the_builtin():
    builtin = os.getpid
    with Patches() as patches:
        patches.wrap("os:getpid", lambda original: -original())
        assert type("Holder", (), {"pid": os.getpid})().pid() == -builtin()
        assert unwrap_patch(os.getpid) is copy.deepcopy(os.getpid) is unwrap_patch(builtin)


class Sample:
    @classmethod
    def name(cls):
        return cls.__name__


def test_a_wrapper_kept_after_closing_calls_the_original():
    with Patches() as patches:
        patches.wrap(f"{__name__}:Sample.name", lambda original, cls: original(cls).upper())
        kept = Sample.name
        assert kept() == "SAMPLE"
    assert kept() == Sample.name() == "Sample"
