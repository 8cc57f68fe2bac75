import atexit
import json
import multiprocessing.util

import pytest

from nbsafeloader.base.patches import Patches
from nbsafeloader.processes.child.job_exit import JobExitHandlers


@pytest.fixture
def handlers(monkeypatch):
    monkeypatch.setattr(multiprocessing.util, "_exiting", True)  # this process carries on
    with Patches() as patches:
        yield JobExitHandlers(patches, predates_job=lambda _: True)


def test_a_jobs_handlers_run_once_last_first_and_past_an_error(handlers, capsys):
    ran = []
    atexit.register(ran.append, "first")
    atexit.register(lambda: 1 / 0)
    atexit.unregister(atexit.register(ran.clear))
    atexit.register(ran.append, "last")
    handlers.run()
    handlers.run()
    assert ran == ["last", "first"] and "ZeroDivisionError" in capsys.readouterr().err
    assert not bool(handlers.library_shut_down)


@pytest.mark.parametrize("in_import", [True, False])
def test_a_librarys_handler_waits_or_retires_the_interpreter(handlers, in_import):
    ran = []
    call = "atexit.register(ran.append, 1)"
    library = {"__name__": "json", "__spec__": json.__spec__, "atexit": atexit, "ran": ran}
    exec(call if in_import else f"def start(): {call}", library)
    library.get("start", int)()
    handlers.run()
    atexit.unregister(ran.append)
    assert (ran, bool(handlers.library_shut_down)) == (([], False) if in_import else ([1], True))
