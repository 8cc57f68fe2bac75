import pytest

from nbsafeloader.processes.parent.warm import choose_mode, read_at_start
from nbsafeloader.processes.parent.warm_pools import has_room


@pytest.mark.parametrize(
    "wanted, with_fork, without",
    [
        ("auto", "fork", "reuse"),
        ("fork", "fork", "reuse"),
        ("reuse", "reuse", "reuse"),
        ("off", "off", "off"),
    ],
)
def test_the_mode(wanted, with_fork, without):
    assert (choose_mode(wanted, True), choose_mode(wanted, False)) == (with_fork, without)


def test_only_variables_that_are_read_once_need_a_new_interpreter():
    once = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": "lib"}
    assert read_at_start({**once, "DATA_ROOT": "data", "PYTHONHASHSEED": "3"}) == once


def test_idle_interpreters_stay_within_a_quarter_of_free_memory():
    assert [has_room(count, 250, 4000) for count in (4, 5)] == [True, False]
