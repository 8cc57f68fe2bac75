import pytest

from nbsafeloader.memory import allocation
from nbsafeloader.processes.import_environment import read_at_start
from nbsafeloader.processes.parent.warm_interpreters import choose_mode


@pytest.mark.parametrize(
    "wanted, with_fork, without",
    [
        ("auto", "fork", "reuse"),
        ("fork", "fork", "reuse"),
        ("reuse", "reuse", "reuse"),
        ("off", "off", "off"),
    ],
)
def test_the_warm_setting_resolves_to_a_mode(wanted, with_fork, without):
    assert (choose_mode(wanted, True), choose_mode(wanted, False)) == (with_fork, without)


def test_only_variables_that_are_read_once_need_a_new_interpreter():
    once = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": "lib"}
    assert read_at_start({**once, "DATA_ROOT": "data", "PYTHONHASHSEED": "3"}) == once


def test_what_is_idle_stays_within_a_quarter_of_free_memory(monkeypatch):
    monkeypatch.setattr(type(allocation.system), "free_memory", lambda _: 4000)
    assert [allocation.has_room(size) for size in (1000, 1001)] == [True, False]
