"""While the next ranks wait, they compare their libraries with the baseline that the last needed."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def notebook(notebook):
    notebook.install("knobs", "import os\nlevel, table = os.environ.get('KNOB', 'usual'), {}")
    notebook.install("extra_knobs", "import knobs\nknobs.table['extra'] = size = 1")
    notebook.run("""
        import knobs, time
        def launch(prepare):
            def train(_):
                ahead = sys.modules["nbsafeloader.base.this_process"].this_process.prepared_baseline
                prepare()
                look = lambda: (knobs.level, dict(knobs.table))
                here, there = look(), in_worker(look)
                owner = sys.modules["nbsafeloader.processes.parent.supervisor"].supervisor()
                results.put((here, there, bool(ahead), owner.baseline_manager()._state is ahead))
            results = mp.get_context("spawn").SimpleQueue()
            torch.multiprocessing.spawn(train)
            here, there, was_offered, was_used = results.get()
            time.sleep(0.6)  # for the next to be told
            assert here == there, (here, there)
            return was_offered, was_used
        def tune(): setattr(knobs, "level", "tuned")
        def extend(): __import__("extra_knobs").knobs.table["extra"] = 2
    """)
    return notebook


def test_later_ranks_use_the_prepared_baseline_and_their_workers_get_their_changes(notebook):
    notebook.run("""
        launch(int), launch(int)
        setattr(knobs, "table", {"from": "notebook"})
        assert [launch(tune), launch(int)] == [(True, True)] * 2
    """)


def test_the_prepared_baseline_covers_what_only_ranks_import(notebook):
    notebook.run("assert [launch(extend) for _ in range(3)][-1] == (True, True)")


@pytest.mark.parametrize(
    "first, second",
    [
        ("extend", "tune"),
        ("tune", "extend"),
        ("tune", "lambda: os.environ.update(KNOB='other')"),
        ("tune", "lambda: os.environ.update(OMP_DYNAMIC='false')"),
    ],
    ids=["fewer imports", "more imports", "a variable", "a variable that C reads"],
)
def test_a_rank_that_differs_from_the_last_compares_anew(notebook, first, second):
    notebook.run(f"""
        launch({first}), launch({first})
        assert launch({second}) == (True, False)
    """)
