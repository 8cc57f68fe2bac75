"""Our own objects, as commit acf3876 pickled them."""

import pickle
from pathlib import Path

import nbsafeloader
from nbsafeloader.status import text

STORED = Path(__file__).parent / "support/promises/acf3876/records.pkl"


def stored(name):
    return pickle.loads(STORED.read_bytes())[name]


def test_a_report():
    report = stored("report")
    assert type(report) is type(nbsafeloader.check(1))
    assert [(each.path, each.type) for each in report.problems] == [("obj['rows']", "generator")]
    assert "obj['table']" in repr(report) and "generator" in report._repr_html_()


def test_records():
    snapshot = stored("snapshot")
    assert [(each.pid, each.batches) for each in snapshot.workers()] == [(6, 0), (7, 3)]
    assert "batch 3 of 3" in text.panel_as_text(snapshot) and "keeps up" in text.panel_as_text(
        snapshot
    )


def test_a_context_errors_and_a_per_worker_value():
    assert stored("context") is nbsafeloader.get_context()
    assert [(type(error), str(error)) for error in stored("errors")] == [
        (nbsafeloader.NotShippableError, "stays"),
        (nbsafeloader.WorkerError, "gone"),
    ]
    assert stored("lazy") == {}
