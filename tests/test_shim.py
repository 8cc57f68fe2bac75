"""Turning the shim on and off, in notebooks and in scripts."""

import importlib
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from nbsafeloader import shim

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


def run_script(folder, source):
    (folder / "job.py").write_text(textwrap.dedent(source))
    run = subprocess.run(
        [sys.executable, "job.py"], cwd=folder, capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0, run.stderr
    return run


@pytest.mark.slow
@pytest.mark.parametrize("warm", ["auto", "reuse"])
def test_a_script_exits_while_workers_are_warm_or_persistent(tmp_path, monkeypatch, warm):
    monkeypatch.setenv("NBSAFELOADER_WARM", warm)
    run = run_script(
        tmp_path,
        """
        import nbsafeloader
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            nbsafeloader.install()
            loaders = [DataLoader([3], None, num_workers=1, multiprocessing_context="spawn", persistent_workers=kept) for kept in (True, False)]
            print([list(loader) for loader in loaders])
    """,
    )
    assert run.stdout.strip() == "[[3], [3]]" and not run.stderr


def test_loading_is_inert_and_unloading_is_complete(new_kernel):
    kernel = new_kernel(prelude=False, extension=False)
    printed = kernel.run("""
        import multiprocessing, psutil, subprocess, sys
        %load_ext nbsafeloader
        assert "torch" not in sys.modules and not psutil.Process().children()
        %unload_ext nbsafeloader
    """)
    assert not printed
    kernel.run("""
        import multiprocess, torch
        def census():
            modules = [m for n, m in sys.modules.items() if n.startswith(("multiproc", "torch.u", "torch.m", "subp"))]
            owners = modules + [v for m in modules for v in vars(m).values() if type(v) in (type, type(torch.utils.data.DataLoader))]
            return {(id(o), k): id(v) for o in owners for k, v in vars(o).items() if callable(v) or hasattr(v, '__get__')}
        before = census()
        %load_ext nbsafeloader
        assert {k for (_, k), _ in census().items() - before.items()} >= {'dumps', '_Popen', '__iter__'}
        %unload_ext nbsafeloader
        assert census() == before and "spawnable" not in get_ipython().magics_manager.magics["cell"]
    """)


@pytest.mark.slow
def test_building_a_loader_leaves_the_start_method_unset(tmp_path):
    run_script(
        tmp_path,
        """
        import multiprocessing, nbsafeloader, torch
        nbsafeloader.install()
        torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="spawn")
        assert multiprocessing.get_start_method(allow_none=True) is None
        """,
    )


@pytest.mark.integration
def test_a_script_is_imported_again_and_sees_what_its_guard_set(tmp_path):
    run = run_script(
        tmp_path,
        """
        import multiprocessing, nbsafeloader
        from concurrent.futures import ThreadPoolExecutor
        THREADS, SIZE = ThreadPoolExecutor(1), 1
        class Job:
            factor = 1
            def run(self): return THREADS.submit(lambda: SIZE * self.factor).result(), Job()
        if __name__ == "__main__":
            nbsafeloader.install()
            SIZE, Job.factor = 3, 5
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                size, job = pool.apply(Job().run)
            print(size, type(job) is Job)
        """,
    )
    assert run.stdout.split() == ["15", "True"]


@pytest.mark.no_torch
@posix
def test_fork_keeps_its_own_pickling(notebook):
    error = notebook.fail("with mp.get_context('fork').Pool(1) as pool: pool.apply(lambda: 1)")
    assert "pickle" in error


@pytest.mark.slow
def test_a_missing_private_name_costs_one_warning(new_kernel):
    kernel = new_kernel(extension=False)
    printed = kernel.run("""
        from torch.multiprocessing import ProcessContext
        del ProcessContext.join
        %load_ext nbsafeloader
        %reload_ext nbsafeloader
        assert in_worker(lambda: 3) == 3
    """)
    assert printed.count("ProcessContext.join does not exist") == 1


def test_one_line_of_configuration_loads_it_in_every_kernel(new_kernel, tmp_path):
    (profile := tmp_path / ".ipython/profile_default").mkdir(parents=True)
    line = 'c.InteractiveShellApp.extensions.append("nbsafeloader")'
    assert line in (Path(__file__).parents[1] / "docs/scripts.md").read_text("utf-8")
    (profile / "ipython_config.py").write_text(line)
    kernel = new_kernel(prelude=False, extension=False)
    assert not kernel.run("""
        import multiprocessing, psutil, sys
        assert "torch" not in sys.modules and not psutil.Process().children()
        with multiprocessing.Pool(1) as pool:
            assert pool.map(lambda n: n + 1, [1]) == [2]
    """)


@pytest.mark.no_torch
def test_loading_leaves_most_of_the_package_for_the_first_start(new_kernel):
    kernel = new_kernel(prelude=False)
    kernel.run("import multiprocessing, sys\nclass Plain: pass")
    kernel.run("""
        assert "nbsafeloader.processes.protocol" not in sys.modules
        child = multiprocessing.Process(target=lambda: print(Plain.__name__))
    """)
    assert kernel.run("child.start(); child.join()").strip() == "Plain"


def test_the_table_of_large_adapters_is_true():
    for name, libraries in shim.LARGE_ADAPTERS.items():
        assert tuple(importlib.import_module(name).PATCHES) == libraries
