"""The memory of batches is used again, but never while anybody holds it."""

import pytest
from kernel import UNDER_WINE
from kernel_fixtures import WARM_MODES

pytestmark = pytest.mark.parametrize(
    "warm",
    [pytest.param(mode, marks=[pytest.mark.slow] * (mode != WARM_MODES[0])) for mode in WARM_MODES],
)


def test_kept_batches_need_few_descriptors_and_are_never_overwritten(notebook):
    notebook.run("""
        scratch = torch.zeros(2**16)
        in_worker(int)
        before = open_handles()
        kept = values(Calls(lambda index: scratch.fill_(index), 150))
        assert [batch.unique().tolist() for batch in kept] == [[index] for index in range(150)]
        assert kept[0].is_shared() and 50 < sum(batch.is_shared() for batch in kept) <= 64
    """)
    if not UNDER_WINE:  # which counts no handles
        # On Windows each shared batch holds an event and a wait as well as its memory.
        notebook.run("assert open_handles() - before < (290 if os.name == 'nt' else 100)")


def test_memory_is_used_again_only_for_batches_that_nobody_holds(notebook):
    notebook.run("""
        from torch.utils.data import default_collate
        held = []
        def collate(rows):
            held.extend([batch] if (batch := default_collate(rows))[0, 0] == 1 else [])
            return batch, [each.unique().tolist() for each in held]
        rows = Calls(lambda index: torch.full((2**16 + index % 3,), index), 60)
        kept = []
        for index, (batch, in_worker) in enumerate(DataLoader(rows, num_workers=1, collate_fn=collate)):
            assert batch.unique().tolist() == [index] and in_worker in ([], [[1]])
            kept += [batch[0, -5:].numpy()] * (index % 7 == 0)
        assert [set(view) for view in kept] == [{index} for index in range(0, 60, 7)]
    """)
