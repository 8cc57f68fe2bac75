import dataclasses

import pytest

from nbsafeloader.status.records import Loader, Worker

WORKER = Worker(1, "DataLoader worker 0", "loading", "loader", None, 9, 1.0, 95, 1, None, None)
LOADER = Loader("loader", 2, 5, 10, 0.1, 100, 0.6, 30.0, 8, (WORKER,))


@pytest.mark.parametrize(
    "figures, advice",
    [
        ({}, "spare cores"),
        ({"cores": 1}, "cheaper"),
        ({"workers": (dataclasses.replace(WORKER, cpu=4),)}, "little CPU"),
        ({"waiting_share": 0.02}, "keeps up"),
        ({"waiting_share": 0.2}, "nearly"),
        ({"waiting_share": None}, "first batches"),
        ({"workers": (dataclasses.replace(WORKER, state="failed"),)}, "num_workers=0"),
        ({"workers": (dataclasses.replace(WORKER, stuck_at="9 s at read"),)}, "the line"),
        ({"done": 10, "start_seconds": 20}, "persistent_workers"),
    ],
)
def test_advice_follows_the_figures(figures, advice):
    assert advice in dataclasses.replace(LOADER, **figures).advice
