"""launch() on this machine."""

import sys

import pytest
import torch

import nbsafeloader


def test_variables_copies_output_and_loopback(notebook):
    printed = notebook.run("""
        import psutil
        connections = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections
        shared = torch.zeros(1).share_memory_()
        def probe(tensor):
            tensor += 1
            print("hello from", os.environ["RANK"])
            listening = {c.laddr.ip for c in connections(psutil.Process()) if c.status == "LISTEN"}
            names = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR".split()
            return [os.environ[name] for name in names], torch.get_num_threads(), listening, tensor
        results = nbsafeloader.launch(probe, shared, nprocs=2, group_backend="gloo")
        for rank, (variables, threads, listening, tensor) in enumerate(results):
            assert variables == [str(rank), str(rank), "2", "127.0.0.1"] and tensor.item() == 1
            assert threads <= max(os.cpu_count() // 2, 1) and listening <= {"127.0.0.1", "::1"}
        assert shared.item() == 0
    """)
    assert sorted(printed.splitlines()) == ["hello from 0", "hello from 1"]


def test_no_rank_can_end_while_another_is_still_joining(notebook):
    notebook.run("""
        import torch.distributed as dist
        join = dist.init_process_group
        def join_slowly(*args, rank, **options):
            dist.distributed_c10d.init_process_group(*args, rank=rank, **options)
            time.sleep(rank)
            pathlib.Path(f"joined {rank}").touch()
        dist.init_process_group = join_slowly
        try:
            assert nbsafeloader.launch(os.path.exists, "joined 1", nprocs=2, group_backend="gloo") == [True, True]
        finally:
            dist.init_process_group = join
    """)


@pytest.mark.parametrize(
    "fault, named",
    [
        (
            "raise Diverged('nan')  # the line",
            ["rank 1", "Diverged: nan", "# the line", "], line 5, in train"],
        ),
        ("os._exit(4)", ["rank 1", "exit code 4"]),
        pytest.param("time.sleep(600)", ["rank 0", "Timed out"], marks=pytest.mark.slow),
    ],
)
def test_the_first_cause_is_shown(notebook, fault, named):
    notebook.run(f"""
        import torch.distributed as dist
        class Diverged(Exception): pass
        def train():
            if dist.get_rank() == 1:
                {fault}
            dist.barrier()
    """)
    seconds = 200
    if "Timed out" in named:  # it limits the ranks' meeting too, so both must be warm
        notebook.run("nbsafeloader.launch(int, nprocs=2, group_backend='gloo')")
        seconds = 8 if sys.platform == "linux" else 40
    outcome = notebook.execute(
        f"nbsafeloader.launch(train, nprocs=2, group_backend='gloo', timeout={seconds})"
    )
    assert all(words in outcome.traceback for words in named), outcome.traceback
    notebook.run("assert not mp.active_children()")


def test_an_interrupt_stops_ranks_that_ignore_it(notebook):
    notebook.run("""
        import signal
        def deaf():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            pathlib.Path("ready").touch()
            time.sleep(600)
    """)
    outcome = notebook.execute("nbsafeloader.launch(deaf, nprocs=1)", notebook.interrupt)
    assert outcome.error.startswith("KeyboardInterrupt")
    notebook.run("assert not mp.active_children()")


@pytest.mark.parametrize(
    "start",
    [
        "nbsafeloader.launch(print, nprocs=1, group_backend='gloo')",
        "torch.multiprocessing.spawn(lambda _: dist.init_process_group('gloo', **alone()))",
    ],
)
@pytest.mark.slow
def test_a_gloo_with_no_transport_is_named(new_kernel, start):
    """Asked for one that it lacks, any torch fails as the Windows wheels of 2.8 and 2.9 always do."""
    error = new_kernel(GLOO_DEVICE_TRANSPORT="none").fail(f"""
        import torch.distributed as dist
        alone = lambda: dict(store=dist.FileStore("meeting", 1), rank=0, world_size=1)
        {start}
    """)
    assert "unsupported gloo device" in error and error.count("Install another release") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
def test_ranks_share_the_cores_that_a_quota_pays_for(notebook):
    notebook.write("self", "0::/job")
    notebook.write("job/cpu.max", "100000 100000")
    notebook.run("""
        from unittest import mock
        from nbsafeloader.base.system import linux
        with mock.patch.multiple(linux, _CGROUP_MEMBERSHIP=pathlib.Path("self"), _CGROUP_MOUNT=pathlib.Path()):
            assert nbsafeloader.launch(torch.get_num_threads, nprocs=1, group_backend="gloo") == [1]
    """)


@pytest.mark.parametrize(
    "options, named",
    [
        ({"nprocs": 0}, "at least 1"),
        ({"nprocs": 1.5}, "whole number"),
        ({"nprocs": 1, "backend": "gloo"}, "group_backend"),
        ({"nprocs": 1, "group_backend": "smoke"}, "does not have"),
        ({"nprocs": 1, "timeout": 0}, "more than 0"),
    ],
)
def test_bad_arguments(options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        nbsafeloader.launch(print, **options)


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    with pytest.raises(ValueError, match="nprocs is 3, but there are 2 GPUs"):
        nbsafeloader.launch(print, nprocs=3)


def test_missing_ray_gives_the_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install"):
        nbsafeloader.launch(print, nprocs=1, backend="ray")
