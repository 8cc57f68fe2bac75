"""The memory that a child and its parent share is also faulthandler's file."""

import os

from nbsafeloader.base.system import system
from nbsafeloader.status.shared_status import SharedStatus


def test_the_crash_log_spares_the_counters_though_a_second_map_rewinds_the_file(monkeypatch):
    def as_on_windows(fd, size, map_shared=system.map_shared):
        os.lseek(fd, 0, os.SEEK_SET)
        return map_shared(fd, size)

    monkeypatch.setattr(system, "map_shared", as_on_windows)
    status = SharedStatus.create()
    before = status.read_counters()
    SharedStatus(os.dup(status.fd))  # a rank gets one with its arguments
    os.write(status.fd, b"Fatal")
    assert (status.read_counters(), status.read_crash_log()) == (before, "Fatal")
