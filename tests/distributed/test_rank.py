import pytest

from nbsafeloader import WorkerError
from nbsafeloader.distributed.rank import Outcomes
from nbsafeloader.processes.protocol import Raised, Returned


def test_results_come_in_rank_order():
    outcomes = Outcomes(2)
    outcomes.add(1, Returned(b"one"))
    assert not outcomes.are_conclusive()
    outcomes.add(0, Returned(b"zero"))
    assert outcomes.are_conclusive() and outcomes.results() == [b"zero", b"one"]


def test_a_lost_peer_waits_for_the_real_cause():
    outcomes = Outcomes(3)
    outcomes.add(0, Raised(0, "RuntimeError: Connection closed by peer", when=1))
    assert not outcomes.are_conclusive()
    outcomes.add(2, Raised(2, "KeyError: 'label'", when=2))
    assert outcomes.are_conclusive()
    with pytest.raises(WorkerError, match="rank 2 failed with KeyError"):
        outcomes.results()
