"""Loaders inside joblib's jobs."""

import pytest
from kernel import UNDER_WINE


@pytest.mark.slow
@pytest.mark.skipif(UNDER_WINE, reason="takes minutes there")
def test_a_search_whose_jobs_have_loaders_and_jobs_that_need_no_torch(notebook):
    assert not notebook.run("""
        from joblib import Parallel, delayed
        from joblib.externals.loky import get_reusable_executor
        has_torch = eval("lambda: 'torch' in __import__('sys').modules", {})
        assert Parallel(2)([delayed(has_torch)()] * 2) == [False] * 2
        def job(gain):
            return [each.item() for each in DataLoader(range(2), num_workers=1, collate_fn=lambda rows: torch.tensor(rows) * gain)]
        assert Parallel(2)([delayed(job)(3)]) == [[0, 3]]
        get_reusable_executor().shutdown()
    """)
