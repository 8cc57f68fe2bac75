"""What needs a real GPU."""

import sys

import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def test_launch_after_the_notebook_has_used_the_gpu(notebook):
    notebook.run("""
        weights = torch.ones(3, device="cuda")
        def train(x):
            x += 1
            torch.distributed.all_reduce(x)
            return x
        (result,) = nbsafeloader.launch(train, weights, nprocs=1)
        assert result.is_cuda and result.tolist() == [2] * 3 and weights.tolist() == [1] * 3
    """)


def test_a_gpu_tensor_in_a_dataset(notebook):
    notebook.run("table = torch.arange(4.0, device='cuda')")
    cell = "assert values(Calls(lambda index: table[index].item(), 4)) == [0, 1, 2, 3]"
    if sys.platform == "win32":
        assert "on the CPU" in notebook.fail(cell)
    else:
        notebook.run(cell)
    notebook.run("assert table.tolist() == [0, 1, 2, 3]")


@pytest.mark.parametrize("warm", ["fork", "reuse"])
def test_pinned_epochs_their_faults_and_their_fallback(new_kernel, warm):
    kernel = new_kernel(NBSAFELOADER_WARM=warm)
    assert not kernel.run("""
        images = torch.rand(40, 3, 128, 128)
        for persistent in (False, True):
            loader = DataLoader(images, 4, num_workers=2, pin_memory=True, persistent_workers=persistent)
            for _ in range(2):
                found = list(loader)
                assert all(batch.is_pinned() for batch in found)
                assert torch.cat([batch.cuda(non_blocking=True) for batch in found]).cpu().equal(images)
    """)
    died = kernel.execute(
        "batches(Calls(lambda n: os._exit(3) if n == 5 else n, 9), pin_memory=True)"
    )
    assert "exit code 3" in died.error and not died.printed
    stuck = "batches(Calls(lambda _: (open('ready', 'w'), time.sleep(600))), 1, pin_memory=True)"
    stopped = kernel.execute(stuck, kernel.interrupt)
    assert stopped.error.startswith("KeyboardInterrupt") and not stopped.printed
    printed = kernel.run("""
        allow_fallback()
        rows = (n for n in [-1])
        found = batches(Calls(lambda n: next(rows) if n == 15 else n, 20), pin_memory=True)
        assert all(batch.is_pinned() for batch in found)
        assert torch.cat(found).tolist() == [*range(15), -1, *range(16, 20)]
    """)
    assert "num_workers=0" in printed and "Traceback" not in printed


def test_the_seed_and_the_default_device_of_ranks(new_kernel):
    new_kernel().run("""
        def report(rank):
            pathlib.Path(str(rank)).write_text(repr(torch.rand(2, device="cuda").tolist()))
        def drawn(method):
            torch.multiprocessing.start_processes(report, nprocs=2, start_method=method)
            return [pathlib.Path(rank).read_text() for rank in "01"]
        assert len(set(drawn("spawn"))) == 2
        torch.manual_seed(7)
        seeded = drawn("spawn")
        assert seeded == drawn("fork")
        def check(rank):
            assert not torch.cuda.is_initialized()
            assert [str(mode.device) for mode in torch.overrides._get_current_function_mode_stack()] == ["cuda"]
            assert torch.ones(1).is_cuda
        torch.set_default_device("cuda")
        torch.multiprocessing.spawn(check)
        assert not torch.cuda.is_initialized()
        torch.set_default_device(None)
        assert repr(torch.rand(2, device="cuda").tolist()) == seeded[0] and drawn("spawn") == seeded
    """)


def test_ranks_draw_their_own_after_unseeded_use_of_the_gpu(new_kernel):
    new_kernel().run("""
        torch.rand(1, device="cuda")
        draw = lambda: torch.rand(2, device="cuda").tolist()
        first, second = nbsafeloader.launch(draw, nprocs=2, group_backend="gloo")
        assert first != second
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows shares no GPU tensors")
@pytest.mark.parametrize("warm", ["fork", "reuse"])
def test_a_shared_gpu_tensor_is_freed(new_kernel, warm):
    new_kernel(NBSAFELOADER_WARM=warm).run("""
        import gc
        table = torch.ones(2**24, device="cuda")
        assert values(Calls(lambda index: table[index].item())) == [1, 1]
        del table
        def held():
            gc.collect(); torch.cuda.ipc_collect(); torch.cuda.empty_cache()
            return torch.cuda.memory_reserved()
        assert eventually(lambda: held() < 2**25), held()
    """)
