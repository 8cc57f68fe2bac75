import contextlib
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

sys.path.insert(0, str(Path(__file__).parent / "support"))
from kernel import MACOS, Kernel

settings.register_profile(
    "seeded",
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

PRELUDE = """
import os, pathlib, sys, time
import multiprocessing as mp
import numpy as np, torch
from torch.utils.data import DataLoader
import nbsafeloader
from casekit import *
"""


def pytest_addoption(parser):
    parser.addoption("--method", default="spawn", help="the start method of the tests' kernels")
    parser.addoption("--warm", help="NBSAFELOADER_WARM for the tests' kernels")
    parser.addoption("--macos", action="store_true", help="kernels take macOS's paths, on Linux")
    parser.addoption("--isolated", action="store_true", help="a new kernel for every case")
    parser.addoption("--ecosystem", action="store_true", help="run only the library tests")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    if warm := config.getoption("--warm"):
        os.environ["NBSAFELOADER_WARM"] = warm
    if config.getoption("--macos"):
        folders = [str(MACOS), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--ecosystem")
    items[:] = [item for item in items if ("ecosystem" in item.nodeid) == wanted]


def pytest_collection_finish():
    gc.freeze()  # so that a test's gc.collect() skips all that has been imported


@pytest.fixture
def new_kernel(tmp_path, pytestconfig):
    """Starts kernels for this test alone, and checks that none leaves a process behind."""
    with contextlib.ExitStack() as stack:

        def start(prelude=True, **options):
            options.setdefault("method", pytestconfig.getoption("--method"))
            kernel = stack.enter_context(contextlib.closing(Kernel(tmp_path, **options)))
            kernel.run(PRELUDE if prelude else "")
            return kernel

        yield start


@pytest.fixture(scope="module")
def module_kernel(tmp_path_factory, pytestconfig):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"), pytestconfig.getoption("--method"))
    yield kernel
    kernel.close()


def kernel_in_each_warm_mode(libraries=None):
    """A file's own `module_kernel`. `libraries` are the sources of modules to install, by name."""

    @pytest.fixture(scope="module", params=["fork"] * (sys.platform == "linux") + ["reuse"])
    def module_kernel(request, tmp_path_factory):
        folder = tmp_path_factory.mktemp("kernel")
        (site := folder / "site-packages").mkdir()
        for name, source in (libraries or {}).items():
            (site / f"{name}.py").write_text(source)
        kernel = Kernel(folder, search_first=site, NBSAFELOADER_WARM=request.param)
        with contextlib.closing(kernel):
            kernel.mode = request.param
            kernel.run(PRELUDE)
            yield kernel

    return module_kernel


@pytest.fixture
def notebook(module_kernel, tmp_path):
    """The file's kernel, with an empty namespace and folder. Starting one takes seconds."""
    module_kernel.clear(tmp_path)
    module_kernel.run(PRELUDE)
    return module_kernel
