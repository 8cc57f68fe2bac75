import json
import sys
import traceback
from types import SimpleNamespace

import pytest

from nbsafeloader.loaders import failures
from nbsafeloader.processes.child import stack_sampler
from nbsafeloader.status import frames
from nbsafeloader.status.child_entry import ChildEntry
from nbsafeloader.status.shared_status import SharedStatus


def test_an_error_is_summed_up_by_its_last_exception_and_the_users_line():
    try:
        try:
            {}["first"]
        except KeyError:
            json.loads("{")
    except ValueError:
        place, message = frames.summarise_traceback(traceback.format_exc()).splitlines()
    assert __file__ in place and place.endswith('json.loads("{")')
    assert message.startswith("json.decoder.JSONDecodeError: Expecting")


def test_text_that_is_no_traceback_stays_whole():
    assert frames.summarise_traceback("it was killed\n") == "it was killed"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="code has no columns")
def test_a_call_is_named_as_it_is_written():
    def caller(*_):
        frame = sys._getframe(1)
        return frames.callee_at(frame.f_code, frame.f_lasti)

    caller.again = caller
    names = ["é", caller(len("(a)")), caller.again((1, 2))]
    assert names[1:] == ["caller", "caller.again"]


@pytest.mark.parametrize(
    "index, name",
    [
        (0, "sample 0"),
        (-1, "sample -1"),
        (2**70, f"sample {2**70}"),
        ("é", "sample 'é'"),
        (None, ""),
    ],
)
def test_any_index_can_be_recorded(index, name):
    status = SharedStatus.create()
    status.record_sample(index)
    assert status.sample == name


@pytest.mark.parametrize(
    "loop, polls",
    [
        ("while not ready(): time.sleep(1)", True),
        ("while not flag.value: pass", True),
        ("while True:\n    if ready(): break\n    print('.'); sleep(1)", True),
        ("while time.time() < end: model(x).backward()", False),
        ("while work: work.pop(); time.sleep(1)", False),
        ("while n < 9: n += 1; time.sleep(1)", False),
        ("while work: del work[0]", False),
    ],
)
def test_a_loop_polls_if_it_does_no_work(loop, polls, tmp_path):
    (file := tmp_path / "rank.py").write_text(loop)
    assert bool(stack_sampler._polling_loops(str(file))) == polls


def test_a_timeout_on_a_worker_without_a_line_says_that_it_is_starting():
    class Worker(SimpleNamespace):
        def __str__(self):
            return "worker 0"

    error = RuntimeError("DataLoader timed out")
    assert not failures.explain_timeout(
        error, [Worker(entry=ChildEntry("", SharedStatus.create()))], True
    )
    assert str(error) == "DataLoader timed out\nworker 0 is still starting. Raise the timeout."
