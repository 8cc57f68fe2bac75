import os
import sys
from dataclasses import replace

import pytest

from nbsafeloader.base.system import system
from nbsafeloader.processes.child.reuse_checks import (
    ResourceUsage,
    why_retire_for_files,
    why_retire_for_usage,
)

CLEAN = ResourceUsage(frozenset("ab"), handles=10, memory=10**8, limits=([1024], 0))


@pytest.mark.parametrize(
    "change, jobs, words",
    [
        ({}, 499, None),
        ({}, 500, "500 times"),
        ({"threads": frozenset("abcd"), "handles": 14}, 1, None),
        ({"threads": frozenset(range(17))}, 1, "many threads"),
        ({"handles": 43 + system.handle_leak_allowance}, 1, "pipes or sockets"),
        ({"memory": 3 * 10**8}, 1, None),
        ({"memory": 3 * 10**8 + 1}, 1, "200 MB"),
        ({"limits": ([512], 0)}, 1, "resource limit"),
    ],
)
def test_when_an_interpreter_reaches_a_limit(change, jobs, words):
    why = why_retire_for_usage(CLEAN, replace(CLEAN, **change), jobs)
    assert words in why if words else why is None


def test_only_a_users_file_counts(tmp_path):
    own = [pytest.__file__, os.path.join(sys.prefix, "share", "proj.db"), "/proc/7/fd/socket:[9]"]
    own += ["/private/var/db/timezone/UTC", "/private/var/folders/x/C/com.apple.metal/functions"]
    assert (
        why_retire_for_files([*own, r"C:\Program Files\WindowsApps\de\KernelBase.dll.mui"]) is None
    )
    for path in (str(tmp_path / "rows.csv"), "/dev/shm/torch_1", "/usr/src/app/rows.csv"):
        assert path in why_retire_for_files([*own, path])
