"""Workers repeat imports that are made for their effect. A large one waits for a failure."""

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


def test_a_worker_does_without_a_large_plugin_but_a_stream_and_a_rank_do_not(notebook):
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
    "a persistent worker": "epoch(Calls(lambda i: read(i)), persistent_workers=True)",
    "collate_fn": "epoch(range(2), collate_fn=read)",
    "worker_init_fn": "epoch(range(2), worker_init_fn=read)",
    "a start hook": "nbsafeloader.on_child_start(lambda: read(0)) and epoch(range(2))",
    "unpickling": "epoch(Restored())",
}


@pytest.mark.parametrize("failing", FAILING.values(), ids=FAILING)
def test_what_fails_without_a_large_plugin_is_tried_again_with_it(notebook, failing):
    assert not notebook.run(f"""
        read = lambda index: known.readers["large"](index)
        class Restored(list):
            def __init__(self): self.size = 2
            def __len__(self): return self.size
            def __getitem__(self, index): return index
            def __setstate__(self, state): self.size = read(state["size"])
        assert ({failing}) == [0, 1]
    """)


def test_a_second_start_has_the_same_data_seeds_and_order_and_later_ones_are_warm(notebook):
    notebook.run("""
        class Doubling(list):
            def __getitem__(self, index):
                self.seen = getattr(self, "seen", 0) + 1
                return index, self.seen, random.random() + torch.rand(()).item(), self.read(1)
        rows = Doubling(range(6))
        rows.read = abs
        plain = epoch(rows, 2, shuffle=True)
        rows.read = lambda number: known.readers["large"](number)
        assert epoch(rows, 2, shuffle=True) == plain
        log = lambda _: print(file=open("set-ups", "a"))
        assert epoch(rows, 2, shuffle=True, worker_init_fn=log) == plain
        assert len(open("set-ups").readlines()) == 2
    """)


def test_real_errors_come_through(notebook):
    error = notebook.fail("""
        def once(_):
            if not os.path.exists("tried"):
                open("tried", "w").close()
                raise ValueError("only this once")
        epoch(Calls(once))
    """)
    assert "only this once" in error and "try importing" not in error
    taking = "rows = {}\nepoch(Calls(lambda _: int(rows.pop(0))))"
    error = notebook.fail(taking.format(["1", "bad", "3"]))
    assert "'bad'" in error and "try importing large in" in error
    error = notebook.fail(taking.format(["bad", "2", "3"]))
    assert "'bad'" in error and "sample 0." in error
