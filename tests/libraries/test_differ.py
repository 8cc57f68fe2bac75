"""Three copies of one library in this process: the clean one, the notebook's and a child's."""

import gc
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from edits import EDITS
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel import INSTALLED

from nbsafeloader.base.objects import source_index
from nbsafeloader.libraries import diff_entries, library_modules, patch_applier
from nbsafeloader.libraries.baseline import BaselineBuilder
from nbsafeloader.libraries.change_detector import ChangeDetector
from nbsafeloader.libraries.differ import LibraryDiffer
from nbsafeloader.libraries.patch_builder import PatchBuilder
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import Destination, ToRemoteRank

NAMES = ("unheard.state", "unheard")


class Copy:
    def __init__(self):
        for name in NAMES:
            sys.modules.pop(name, None)
        self.modules = {name: importlib.import_module(name) for name in NAMES}
        self.names = {
            "lib": self.modules[NAMES[0]],
            "settings": self.modules[NAMES[1]].settings,
            "sys": sys,
        }

    def run(self, source, how=exec):
        sys.modules.update(self.modules)
        return how(source, self.names)

    def look(self):
        return {name: repr(self.run(probe, eval)) for name, (_, probe) in EDITS.items()}


class Notebook(Copy):
    def __init__(self):
        Copy()
        self.differ = LibraryDiffer()
        self.differ.extend_baseline(BaselineBuilder().describe_new({}, self.differ.extend_baseline))
        super().__init__()

    def locations(self):
        self.run("")
        with self.differ.diff(()) as diff:
            return [diff_entries.format_location(each.location) for each in diff.entries]

    def compare_ahead(self, is_still_true=lambda: True):
        self.run("")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.differ.compare_ahead, is_still_true).result()

    def child(self, destination=Destination):
        self.run("")
        with self.differ.diff(()) as diff:
            patch = (builder := PatchBuilder(diff, destination())).build()
            self.lost = builder.lost_changes()
        child = Copy()
        job_state.begin(0).notify = pytest.fail
        try:
            patch_applier.pending_patches().packages.update(patch.early)
            patch_applier.pending_patches().catch_up()
            return child.look()
        finally:
            job_state.end()


@pytest.fixture(autouse=True)
def only_that_library(monkeypatch):
    monkeypatch.syspath_prepend(INSTALLED)
    monkeypatch.setattr(
        library_modules, "compared_modules", lambda: {name: sys.modules[name] for name in NAMES}
    )
    yield
    for name in NAMES:
        sys.modules.pop(name, None)


def test_an_untouched_library_differs_only_where_two_clean_ones_do():
    assert Notebook().locations() == ["unheard.state.offsets"]


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from(sorted(EDITS)), max_size=6), min_size=1, max_size=4))
def test_a_child_has_every_change_whenever_it_was_made(rounds):
    notebook = Notebook()
    for names in rounds:
        for name in names:
            notebook.run(EDITS[name][0])
        assert notebook.child() == notebook.look()


@settings(max_examples=25)
@given(*[st.lists(st.sampled_from(sorted(EDITS)), max_size=6)] * 2, st.booleans())
def test_a_background_diff_loses_no_change(earlier, later, is_kept):
    notebook = Notebook()
    notebook.run("\n".join(EDITS[name][0] for name in earlier))
    notebook.compare_ahead(lambda: is_kept)
    notebook.run("\n".join(EDITS[name][0] for name in later))
    assert notebook.child() == notebook.look()


def test_a_change_during_a_background_diff_arrives(monkeypatch):
    notebook, conclude, collecting = Notebook(), ChangeDetector.watch_functions, []

    def after_all_was_read(*args):
        collecting.append(gc.isenabled())
        notebook.run(EDITS["defaults"][0])
        conclude(*args)

    with monkeypatch.context() as patched:
        patched.setattr(ChangeDetector, "watch_functions", after_all_was_read)
        notebook.compare_ahead()
    assert notebook.child() == notebook.look() != Copy().look() and collecting == [True]


def test_the_background_threads_own_values_are_not_taken_for_the_notebooks():
    notebook = Notebook()
    notebook.compare_ahead()
    assert notebook.locations() == ["unheard.state.offsets"]


@pytest.mark.parametrize(
    ("edit", "is_told"),
    [
        ("lib.scale._wrapper = x", False),
        ("lib.scale.reader = x", True),
        ("lib.scale._wrapper, lib.scale.__defaults__ = x, (5,)", True),
    ],
)
def test_a_functions_private_attribute_that_cannot_be_sent_gets_no_notice(
    edit, is_told, monkeypatch
):
    notebook = Notebook()
    monkeypatch.setattr(source_index, "user_sources", lambda: [({}, edit)])
    notebook.run(f"x = (n for n in ()); {edit}")
    assert notebook.child() == Copy().look() and bool(notebook.lost) == is_told


def test_a_change_that_is_taken_back_is_no_difference():
    notebook = Notebook()
    notebook.run("settings.nested['levels'][0] = 5; kept, lib.steps = lib.steps, []")
    assert len(notebook.locations()) > 2
    notebook.run("settings.nested['levels'][0] = 1; lib.steps = kept")
    assert notebook.child() == Copy().look()


def test_another_machine_gets_numbers_but_not_a_librarys_text():
    notebook = Notebook()
    notebook.run("lib.switch('/a/local/path'); settings.gain = 3")
    seen = notebook.child(ToRemoteRank)
    assert (seen["closure"], seen["singleton"]) == ("'off'", "(3, True)")
