import signal

import pytest

from nbsafeloader.processes.parent import child_handle


@pytest.mark.parametrize(
    "code, words",
    [
        (3, "exit code 3"),
        (-signal.SIGSEGV, "SIGSEGV. Native code"),
        (-signal.SIGTERM, "job scheduler"),
        (-200, "signal 200"),
        (0xC0000005, "status 0xc0000005"),
    ],
)
def test_an_end_is_named_with_the_top_of_its_crash_log(code, words):
    first, *log = child_handle.explain_exit(code, "frame\n" * 50).splitlines()
    assert words in first and log == ["frame"] * 12
