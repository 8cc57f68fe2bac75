"""Errors in workers name their sample, and %nbsafeloader replay fetches it again."""

import pytest

DATASETS = """
    from torch.utils.data import IterableDataset, Subset, get_worker_info
    def read(index):
        if index in (77, "b"):
            raise KeyError("bad")
        return 0
    class Batched(Calls):
        def __getitems__(self, indices):
            assert type(indices) is list
            return list(map(read, indices))
    class ByKey:
        def __getitem__(self, key): return read(key)
    class Stream(IterableDataset):
        def __iter__(self): return map(read, range(100))
    def innermost():
        *_, (frame, _) = __import__("traceback").walk_tb(sys.last_traceback)
        return frame.f_locals
"""


@pytest.mark.parametrize(
    "loading, words",
    [
        ("batches(Calls(read, 100), batch_size=8, shuffle=True)", "reading sample 77."),
        ("values(Calls(read, 100))", "reading sample 77."),
        ("batches(Calls(read, 100), sampler=np.arange(70, 80))", "reading sample 77."),
        ("batches(ByKey(), sampler=list('abc'))", "reading sample 'b'."),
        (
            "batches(Subset(Subset(Calls(read, 100), range(70, 90)), range(4, 9)))",
            "sample 3 (77 in the dataset under the Subset)",
        ),
        ("batches(Batched(read, 100), batch_size=3)", "reading the samples 75, 76, 77."),
        ("batches(Stream(), 1, batch_size=10)", "making its batch 7"),
        ("batches(range(9), 1, worker_init_fn=lambda _: read(77))", "running worker_init_fn"),
        ("batches(range(76, 80), collate_fn=lambda b: read(b[1]))", "collating the samples 0, 1."),
        ("batches(Calls(lambda i: read(77 * get_worker_info().id), 4))", "reading sample 2."),
        ("batches(Calls(lambda i: batches(Calls(read, 99), 0)), 1)", "reading sample 0."),
    ],
)
def test_the_sample_is_named_and_fails_again_here(notebook, loading, words):
    notebook.run(DATASETS)
    error = notebook.fail(loading)
    assert error.startswith("KeyError: Caught KeyError in DataLoader worker process")
    assert words in error.splitlines()[0] and "sample_tracker.py" not in error
    assert notebook.fail("%nbsafeloader replay") == "KeyError: 'bad'"
    notebook.run("assert innermost()['index'] in (77, 'b') and get_worker_info() is None")


@pytest.mark.parametrize(
    "odd, words",
    [
        (
            "{'x': np.zeros(2), 'y': 0}",
            "sample 4 has shape [2] at ['x'], where 3 others have shape [3]",
        ),
        ("{'x': np.zeros(3)}", "sample 4 has nothing at ['y']"),
        ("None", "sample 4 has None, where 3 others have a mapping"),
    ],
)
def test_the_odd_sample_is_named_even_if_it_comes_first(notebook, odd, words):
    error = notebook.fail(f"""
        read = lambda index: {odd} if index == 4 else {{'x': np.zeros(3), 'y': 0}}
        def collate(samples):
            samples.reverse()
            return torch.utils.data.default_collate(samples)
        batches(Calls(read, 8), batch_size=4, collate_fn=collate)
    """)
    assert words in error


def test_replay_takes_the_error_that_was_raised_and_not_the_first_to_arrive(notebook):
    notebook.fail("values(Calls(lambda index: time.sleep(index == 0) or {}[index], 2))")
    assert notebook.fail("%nbsafeloader replay") == "KeyError: 0"


def test_an_error_that_needs_a_random_draw_is_found_again(notebook):
    notebook.fail("""
        torch.manual_seed(0)
        values(Calls(lambda index: 1 / int(torch.randint(30, ())), 1000))
    """)
    assert notebook.fail("%nbsafeloader replay").startswith("ZeroDivisionError")


def test_what_does_not_fail_again_leaves_no_trace(notebook):
    notebook.fail("""
        here, seen = os.getpid(), []
        dataset = Calls(lambda index: seen.append(index) or 1 / (os.getpid() == here))
        state = torch.manual_seed(0).get_state()
        values(dataset, generator=torch.Generator())
    """)
    said = notebook.run("%nbsafeloader replay  # again")
    assert said.startswith("Replaying the ZeroDivisionError from Cell In[")
    assert "worker 0 of DataLoader(Calls) raised while reading sample 0" in said
    assert "have not changed since" in said and "C code" in said and "on_child_start" in said
    notebook.run("assert not seen and state.equal(torch.get_rng_state()); del dataset")
    said = notebook.run("forget_last_error()\n%nbsafeloader replay")
    assert "Cannot replay the ZeroDivisionError" in said and "replaced or deleted" in said


FAULTY = """
    def parse(text): return int(text)
    class Numbers:
        def __len__(self): return 2
        def __getitem__(self, index): return parse("n/a")
"""


def test_replay_says_which_code_has_changed_and_which_it_runs(notebook):
    notebook.run(FAULTY)
    notebook.fail("values(dataset := Numbers())")
    notebook.run("def unrelated(): pass\nclass Numbers(Calls):\n    def __len__(self): return 1")
    outcome = notebook.execute("%nbsafeloader replay")
    assert outcome.error.startswith("ValueError") and "unrelated" not in outcome.printed
    assert "redefined Numbers since, but this replay runs the OLD code" in outcome.printed
    said = notebook.run("def parse(text): return 0\n%nbsafeloader replay")
    assert "redefined parse since, and this replay runs the new code" in said
    assert "confirm the fix" in said and "on_child_start" not in said


@pytest.mark.parametrize("set_up", ["None", "begin"])
def test_replay_has_the_seed_and_the_set_up_of_the_worker(notebook, set_up):
    error = notebook.fail(f"""
        shard = None
        def begin(worker):
            global shard
            shard = worker
        def read(index):
            info = torch.utils.data.get_worker_info()
            return index == 0 or {{}}[shard, info.id, info.seed, torch.initial_seed()]
        values(Calls(read, 2), worker_init_fn={set_up})
    """)
    assert notebook.fail("%nbsafeloader replay") == error.strip().splitlines()[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stop_iteration_in_a_sample_ends_the_epoch_with_one_notice(notebook, workers):
    said = notebook.run(f"""
        rows = [[1], [2], [], [4]]
        def first(index): return next(iter(rows[index]))
        for epoch in range(2):
            assert values(Calls(first, 4), {workers}) == [1, 2]
    """)
    _, notice = said.split("nbsafeloader: ")
    assert "ended early" in notice and "reading sample 2" in notice and "line 2, in first" in notice
    assert not workers or notebook.fail("%nbsafeloader replay").startswith("StopIteration")
    assert not notebook.run(f"assert values(Calls(first, 2), {workers}) == [1, 2]")


@pytest.mark.parametrize("mode", ["Context", "Verbose"])
def test_a_workers_traceback_can_show_all_of_its_frames(notebook, mode):
    notebook.run(f"%xmode {mode}\nget_ipython().InteractiveTB.skip_hidden = False")
    outcome = notebook.execute("values(Calls(lambda index: {}[index]))")
    notebook.run("%xmode Context\nget_ipython().InteractiveTB.skip_hidden = True")
    assert "_next_batch" in outcome.traceback and "failed resolving" not in outcome.traceback


def test_a_crash_names_its_sample_and_is_not_replayed(notebook):
    notebook.fail("values(Calls(lambda index: {}[index]))")
    assert "reading sample 3" in notebook.fail("values(Calls(lambda i: i == 3 and os._exit(4), 4))")
    assert "Nothing to replay" in notebook.run("%nbsafeloader replay")


@pytest.mark.parametrize("bad", [3000, 3456, 3999])
@pytest.mark.parametrize("dataset", ["rows", "torch.utils.data.Subset(rows, range(4000))"])
def test_quick_samples_in_large_batches_are_named_too(notebook, dataset, bad):
    notebook.run(f"rows = Calls(lambda index: 1 / (index - {bad}), 4000)")
    assert f"while reading sample {bad}" in notebook.fail(f"batches({dataset}, 1, batch_size=1000)")
    assert notebook.fail("%nbsafeloader replay").startswith("ZeroDivisionError")


def test_quick_samples_are_not_blamed_for_what_follows_them(notebook):
    notebook.run("""
        class Whole(Calls):
            def __getitems__(self, indices): return [1 / (indices[0] < 3000)]
        whole = torch.utils.data.Subset(Whole(abs, 4000), range(4000))
    """)
    assert "reading the samples 3000, 3001" in notebook.fail("batches(whole, 1, batch_size=1000)")
    error = notebook.fail(
        "batches(range(4000), 1, batch_size=1000, collate_fn=lambda rows: 1 / (rows[0] < 3000))"
    )
    assert "collating the samples 3000, 3001" in error


def test_a_crash_among_quick_samples_names_no_other_sample(notebook):
    notebook.run("rows = Calls(lambda index: os._exit(3) if index == 3456 else 0, 4000)")
    error = notebook.fail("batches(rows, 1, batch_size=1000)")
    assert "the batch that begins with sample 3000" in error or "reading sample 3456" in error
