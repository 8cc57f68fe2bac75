"""A missing heartbeat means native code that holds the GIL, unless nothing could have run."""

import subprocess
import sys
import time

import psutil
import pytest
from plainkit import eventually

from nbsafeloader.status.child_entry import ChildEntry
from nbsafeloader.status.shared_status import SharedStatus

WORKER = """\
import ctypes, sys
from nbsafeloader.processes.child.stack_sampler import StackSampler
from nbsafeloader.status.shared_status import SharedStatus
status = SharedStatus(int(sys.argv[1]))
status.enter("reading")
status.record_sample(3)
watch = StackSampler(status)
order = input()
if order == "hold":
    ctypes.PyDLL(None).sleep(600)
watch.close()
input()
"""


@pytest.fixture
def worker(tmp_path):
    """Its entry and its process, once it has been seen waiting for an order."""
    if sys.platform == "win32":
        pytest.skip("it passes a descriptor")
    (file := tmp_path / "worker.py").write_text(WORKER)
    status = SharedStatus.create()
    command = [sys.executable, file, str(status.fd)]
    with psutil.Popen(command, stdin=subprocess.PIPE, pass_fds=[status.fd], bufsize=0) as process:
        try:
            entry = ChildEntry("worker", status, pid=process.pid)
            assert eventually(lambda: entry.refresh() or "input()" in str(entry.position()))
            yield entry, process
        finally:
            process.kill()


def stuck_after(checks, entry):
    """The listener makes four a second."""
    for _ in range(checks):
        entry.check_heartbeat(lambda *_: None)
    return entry.record(None).stuck_at


def test_native_code_is_reported_with_its_sample_and_last_line_also_after_stop(worker):
    entry, process = worker
    process.stdin.write(b"hold\n")
    assert eventually(
        lambda: entry.refresh() or time.perf_counter() - entry.counters.heartbeat > 0.5
    )
    stuck_at = stuck_after(30, entry)
    assert "7 s reading sample 3 in native code that holds the GIL, last seen at File" in stuck_at
    assert "order = input()" in stuck_at
    entry.end(None, was_stopped=True)
    assert entry.record(None).stuck_at == stuck_at


def test_a_suspended_worker_is_not_stuck_and_that_time_does_not_count_later(worker):
    entry, process = worker
    process.suspend()
    assert eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    assert stuck_after(30, entry) is None
    before, beat = entry.position().seconds, entry.counters.heartbeat
    time.sleep(1.5)
    resumed = time.perf_counter()
    process.resume()
    assert eventually(lambda: entry.refresh() or (entry.has_current_position and entry.position()))
    assert entry.counters.heartbeat > beat
    assert entry.position().seconds - before < time.perf_counter() - resumed + 1


def test_a_child_whose_job_is_over_is_not_stuck(worker):
    entry, process = worker
    process.stdin.write(b"end\n")
    assert eventually(lambda: entry.refresh() or not entry.counters.heartbeat)
    assert stuck_after(30, entry) is None


def test_a_machine_that_has_slept_reports_nothing(monkeypatch):
    entry = ChildEntry("worker", SharedStatus.create(), pid=psutil.Process().pid)
    entry.status.enter("reading")
    entry.status.beat()
    assert stuck_after(2, entry) is None
    monkeypatch.setattr(time, "perf_counter", lambda now=time.perf_counter: now() + 3600)
    assert stuck_after(2, entry) is None and not entry.is_silent
