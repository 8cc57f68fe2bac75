"""tqdm.auto calls iter() twice. That must not double the reused interpreters, or change values."""

import pytest
from kernel_fixtures import under_reuse

pytestmark = [under_reuse, pytest.mark.slow]


@pytest.fixture
def notebook(new_kernel):
    pytest.importorskip("tqdm")
    kernel = new_kernel()
    kernel.run("""
        from tqdm.auto import tqdm
        draw = lambda index: (index, torch.rand(()).item(), os.getpid())
        def build(**options):
            torch.manual_seed(0)
            return DataLoader(Calls(draw, 8), 1, True, num_workers=2, collate_fn=max, **options)
    """)
    return kernel


@pytest.mark.parametrize("persistent", [False, True])
def test_two_workers_take_two_interpreters(notebook, persistent):
    notebook.run(f"""
        loader = build(persistent_workers={persistent})
        found = [row for _ in range(2) for row in tqdm(loader, disable=True)]
        assert len({{pid for *_, pid in found}}) == 2 and len(family()) <= 5  # with the tracker and reference
        del loader
        loader = build(persistent_workers={persistent})
        expected = [row for _ in range(2) for row in (iter(loader), loader)[1]]
        assert [row[:2] for row in found] == [row[:2] for row in expected]
    """)


def test_an_asynchronous_loop_has_the_first_iterator(notebook):
    notebook.run("""
        found = [row[:2] async for row in tqdm(build(), disable=True)]
        assert found == [row[:2] for row in build()]
    """)
