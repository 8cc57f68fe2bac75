"""Our own objects, as earlier releases pickled them, and the names under which we store them."""

import pickle
import pickletools
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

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


def load_in_a_new_python(module, names):
    """Each name as a pickle refers to it, with nothing of ours imported before."""
    program = """if True:
        import pickle, sys
        for name in sys.argv[2:]:
            found = pickle.loads(f"c{sys.argv[1]}\\n{name}\\n.".encode())
            print(f"{found.__module__}.{found.__name__}")
    """
    command = [sys.executable, "-c", program, module, *names]
    return subprocess.check_output(command, text=True).split()


# Written out, and not read from our table, so that dropping a row of the table fails here.
OLD_NAMES = {
    "base.errors": "NotShippableError WorkerError Obstacle=SendProblem",
    "contexts": "get_context",
    "diagnosis.comparison": "Comparison",
    "diagnosis.differences": "Difference",
    "diagnosis.library_changes": "LibraryChanges Change=ReportedChange",
    "diagnosis.report": "Report Problem Part=PartSize",
    "shipping.per_worker": "per_worker _inherit=_record_assignments",
    "shipping.reducers": "register",
    "shipping.report": "check Report Problem Part=PartSize",
    "shipping.start_hooks": "on_child_start",
    "status.board": "workers",
    "status.records": "Worker Timing HotLine Latecomer Second Loader=LoaderRecord Snapshot=StatusSnapshot",
}


@pytest.mark.integration
@pytest.mark.parametrize("module", OLD_NAMES)
def test_an_old_name_leads_to_its_stable_name(module):
    pairs = [entry.split("=") for entry in OLD_NAMES[module].split()]
    found = load_in_a_new_python(f"nbsafeloader.{module}", [pair[0] for pair in pairs])
    assert found == [f"nbsafeloader.{pair[-1]}" for pair in pairs]


@pytest.mark.integration
def test_a_new_python_finds_every_stable_name():
    decorated = re.compile(r"^@stable_name\n(?:@.*\n)*(?:def|class) (\w+)", re.MULTILINE)
    files = Path(nbsafeloader.__file__).parent.rglob("*.py")
    names = {name for file in files for name in decorated.findall(file.read_text("utf-8"))}
    assert names >= {name for name in nbsafeloader.__all__ if "ipython" not in name}
    assert load_in_a_new_python("nbsafeloader", names) == [f"nbsafeloader.{each}" for each in names]


@pytest.mark.parametrize("file", ["acf3876/records.pkl", "5ae0924/objects.pkl"])
def test_what_is_stored_anew_names_no_submodule(file, monkeypatch):
    module = types.ModuleType("spawnable_cells")
    exec("def open_labels(): return {}", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    again = pickle.dumps(pickle.loads((STORED.parents[1] / file).read_bytes()), protocol=2)
    named = {name.split()[0] for op, name, _ in pickletools.genops(again) if op.name == "GLOBAL"}
    assert {each for each in named if each.startswith("nbsafeloader")} == {"nbsafeloader"}
