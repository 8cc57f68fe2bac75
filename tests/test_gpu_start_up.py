"""What starting a GPU does to a process, on the simulations in support/cuda and support/macos."""

import sys

import pytest
import torch
from kernel import CUDA, MACOS
from kernel_fixtures import each_warm_mode, under_reuse

from nbsafeloader.processes.child import reuse_checks

with_cuda = pytest.mark.kernel_group("cuda", search_first=CUDA)
ASKER = "import torch\nhas_a_gpu = torch.cuda.is_available()"


@pytest.mark.slow
@with_cuda
@each_warm_mode
def test_children_of_a_notebook_that_has_started_cuda_start_their_own(notebook):
    assert not notebook.run("""
        torch.manual_seed(5)
        torch.cuda.init()
        def look():
            return torch.cuda.is_initialized(), torch.cuda.get_device_name(1)
        for _ in range(3):
            assert tuple(in_worker(look)) == (False, "Stand-in")
        assert in_child(lambda: (look(), torch.cuda.initial_seed())) == ((False, "Stand-in"), 5)
    """)


@pytest.mark.slow
@with_cuda
def test_the_same_with_the_functions_of_an_older_pybind11(notebook):
    assert not notebook.run("""
        import sitecustomize
        torch.cuda.init()
        name = "_get_device_properties"
        usual = getattr(torch.cuda, name)
        vars(torch.cuda)[name] = sitecustomize.native_function(name, usual, memoryview(b""))
        try:
            assert in_worker(torch.cuda.get_device_name) == "Stand-in"
        finally:
            vars(torch.cuda)[name] = usual
    """)


@pytest.mark.slow
@with_cuda
@under_reuse
def test_an_interpreter_is_retired_if_a_job_calls_the_driver_and_not_if_an_import_does(notebook):
    notebook.install("asker", ASKER)
    notebook.run("""
        import asker
        assert pid_after(lambda: asker.has_a_gpu) == pid_after(int)
        assert pid_after(torch.cuda.init) != pid_after(int) and "used a GPU" in cold_start()
        assert pid_after(torch.cuda.is_available) != pid_after(int) and "called torch.cuda" in cold_start()
    """)


@pytest.mark.slow
def test_the_gpus_that_one_job_chooses_are_not_the_next_ones(new_kernel):
    kernel = new_kernel(search_first=CUDA, NBSAFELOADER_WARM="reuse")
    kernel.run("""
        def count(visible=None):
            if visible is not None: os.environ["CUDA_VISIBLE_DEVICES"] = visible
            return torch.cuda.is_available() and torch._C._cuda_getDeviceCount()
        assert [in_worker(lambda: count(each)) for each in (",", None, "1")] == [0, 2, 1]
    """)


@pytest.mark.slow
@with_cuda
@under_reuse
def test_workers_see_the_gpus_that_the_user_has_chosen(notebook):
    notebook.install("asker", ASKER)
    notebook.install(
        "accelerate", "import os\ndef choose(): os.environ['CUDA_VISIBLE_DEVICES'] = ','"
    )
    notebook.run("""
        import asker
        count = lambda: asker and torch._C._cuda_getDeviceCount()
        pid_after(lambda: asker.has_a_gpu)
        %env CUDA_VISIBLE_DEVICES=1
        try:
            assert in_worker(count) == 1
            import accelerate
            pid_after(lambda: asker.has_a_gpu), accelerate.choose()
            assert in_worker(count) == 0
        finally:
            del os.environ["CUDA_VISIBLE_DEVICES"]
    """)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="plays macOS on Linux")
def test_on_a_mac_an_interpreter_is_retired_only_if_it_has_used_mps(new_kernel):
    kernel = new_kernel(search_first=MACOS, NBSAFELOADER_WARM="reuse")
    kernel.run("""
        assert pid_after(torch.mps.is_available) == pid_after(int), cold_start()
        def make_a_tensor():
            torch._C._mps_driverAllocatedMemory = lambda: 393_216 + 2**23
        assert pid_after(make_a_tensor) != pid_after(int) and "used a GPU" in cold_start()
    """)


def test_xpu_counts_as_cuda_does(monkeypatch):
    assert not reuse_checks.has_started_a_gpu()
    monkeypatch.setattr(torch.xpu, "_initialized", True)
    assert reuse_checks.has_started_a_gpu()
