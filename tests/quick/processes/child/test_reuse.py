from dataclasses import replace

import pytest

from nbsafeloader.base.system import system
from nbsafeloader.processes.child.reuse import Vitals, is_fit_for_more

CLEAN = Vitals(threads=2, handles=10, memory=10**8, limits=([1024], 0))


@pytest.mark.parametrize(
    "change, jobs, kept",
    [
        ({}, 499, True),
        ({}, 500, False),
        ({"threads": 1, "handles": 9}, 1, True),
        ({"threads": 3}, 1, False),
        ({"handles": 11 + system.spare_handles}, 1, False),
        ({"memory": 3 * 10**8}, 1, True),
        ({"memory": 3 * 10**8 + 1}, 1, False),
        ({"limits": ([512], 0)}, 1, False),
    ],
)
def test_when_an_interpreter_is_retired(change, jobs, kept):
    assert is_fit_for_more(CLEAN, replace(CLEAN, **change), jobs) is kept
