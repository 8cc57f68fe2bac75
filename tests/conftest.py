import gc
import os
import signal
import tempfile

import psutil
import pytest
from hypothesis import HealthCheck, Phase, settings
from kernel import CUDA, MACOS

pytest_plugins = ["tiers", "kernel_fixtures"]

settings.register_profile(
    "seeded",
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--method", default="spawn", help="the start method of the tests' kernels")
    parser.addoption("--warm", help="NBSAFELOADER_WARM for the tests' kernels")
    parser.addoption("--macos", action="store_true", help="kernels take macOS's paths, on Linux")
    parser.addoption(
        "--cuda", action="store_true", help="kernels have started a simulated CUDA driver"
    )
    parser.addoption("--isolated", action="store_true", help="a new kernel for every test")


def pytest_configure(config):
    if config.getoption("--macos") and config.getoption("--cuda"):
        raise pytest.UsageError("a Mac has no CUDA")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every child compiles its imports again
    # Or the idle threads of torch and NumPy spin, on cores that other tests are waiting for.
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="4")
    if not hasattr(config, "workerinput"):  # xdist's workers share it
        cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["NBSAFELOADER_CACHE"] = cache.name
    if warm := config.getoption("--warm"):
        os.environ["NBSAFELOADER_WARM"] = warm
    for option, folder in {"--macos": MACOS, "--cuda": CUDA}.items():
        if config.getoption(option):
            folders = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
            os.environ["PYTHONPATH"] = os.pathsep.join(folders)


def pytest_collection_finish():
    gc.freeze()  # so that a test's gc.collect() skips all that has been imported


@pytest.fixture
def only_loopback():
    """For a test whose library listens on every interface."""
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        pytest.skip("it would listen on every interface: run it through nox -s ecosystem")
