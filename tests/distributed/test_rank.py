import pytest

from nbsafeloader import WorkerError
from nbsafeloader.distributed.rank import Outcomes, ProcessGroup
from nbsafeloader.processes.protocol import Raised, Returned


@pytest.mark.parametrize(
    "asked, gpus, has_nccl, expected",
    [
        (None, 2, True, "nccl"),
        (None, 2, False, "gloo"),
        (None, 0, True, "gloo"),
        ("gloo", 2, True, "gloo"),
        ("nccl", 2, False, "no NCCL"),
        ("cpu:gloo,cuda:nccl", 1, True, "there are 1 GPUs"),
    ],
)
def test_the_back_end(asked, gpus, has_nccl, expected):
    group = ProcessGroup(2, asked, None)
    if " " in expected:
        with pytest.raises(ValueError, match=expected):
            group.with_backend(gpus, lambda: has_nccl)
    else:
        assert group.with_backend(gpus, lambda: has_nccl).backend == expected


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
