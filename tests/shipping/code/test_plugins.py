"""A library that is imported for its effect has it in workers. A large one waits for a failure."""

import pytest
from kernel_fixtures import each_warm_mode

pytestmark = [each_warm_mode, pytest.mark.slow]


@pytest.fixture
def notebook(new_kernel):
    kernel = new_kernel()
    kernel.install("formats", "readers = {}")
    for number in range(200):
        kernel.install(f"parts.part{number}", "")
    kernel.install("small", "import formats\nformats.readers['small'] = abs")
    kernel.install(
        "large",
        """
        import formats, importlib, parts
        for number in range(200):
            importlib.import_module(f"parts.part{number}")
        formats.readers["large"] = abs
        """,
    )
    kernel.run("""
        import random
        import formats as known, small, large
        has = lambda name: name in __import__("sys").modules
        def epoch(dataset, workers=1, **options):
            torch.manual_seed(0)
            return list(DataLoader(dataset, None, num_workers=workers, **options))
    """)
    return kernel


def test_a_worker_does_without_a_large_one_but_a_stream_and_a_rank_do_not(notebook):
    assert not notebook.run("""
        look = lambda: (has("small"), has("large"))
        assert in_worker(look) == (True, False)
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): yield look()
        assert epoch(Stream()) == [[True, True]]
        assert nbsafeloader.launch(lambda: torch and look(), nprocs=1) == [(True, True)]
    """)


FAILING = {
    "the first sample": "epoch(Calls(lambda i: read(i)))",
    "a later sample": "epoch(Calls(lambda i: i and read(i)))",
    "collate_fn": "epoch(range(2), collate_fn=read)",
    "worker_init_fn": "epoch(range(2), worker_init_fn=read)",
    "a start hook": "nbsafeloader.on_child_start(lambda: read(0)) and epoch(range(2))",
    "unpickling": "epoch(Restored())",
}


@pytest.mark.parametrize("failing", FAILING.values(), ids=FAILING)
def test_what_fails_without_a_large_one_is_tried_again_with_it(notebook, failing):
    assert not notebook.run(f"""
        read = lambda index: known.readers["large"](index)
        class Restored(list):
            def __init__(self): self.size = 2
            def __len__(self): return self.size
            def __getitem__(self, index): return index
            def __setstate__(self, state): self.size = read(state["size"])
        assert ({failing}) == [0, 1]
    """)


def test_a_second_try_draws_what_the_first_did(notebook):
    notebook.run("""
        draw = lambda: random.random() + np.random.rand() + torch.rand(()).item()
        plain = epoch(Calls(lambda _: draw()))
        assert epoch(Calls(lambda _: draw() * known.readers["large"](1))) == plain
    """)


def test_a_real_error_comes_through_and_the_users_own_is_not_tried_again(notebook):
    error = notebook.fail("""
        def once(_):
            if not os.path.exists("tried"):
                open("tried", "w").close()
                raise ValueError("only this once")
        epoch(Calls(once))
    """)
    assert "only this once" in error
    error = notebook.fail("epoch(Calls(lambda _: known.readers['none']))")
    assert "KeyError" in error and "sample 0" in error and "During handling" not in error
