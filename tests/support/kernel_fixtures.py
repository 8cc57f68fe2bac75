"""A pytest plugin: the kernels that tests type into.

A kernel and its first loader import torch three times, so tests share one where they can. Those that
share are a *group*. It runs on one xdist worker and in order, so each run gives a test the same past.
"""

import contextlib
import os
import sys
from pathlib import Path

import pytest
from kernel import Kernel
from tiers import tier_of

TESTS = Path(__file__).parent.parent
LARGE_PACKAGES = {"loaders", "processes", "pickling", "libraries"}  # each gets a kernel of its own
PLAIN_PRELUDE = """
import importlib, os, pathlib, sys, time
import multiprocessing as mp
import nbsafeloader
from plainkit import *
"""
TORCH_PRELUDE = """
import numpy as np, torch
from torch.utils.data import DataLoader
from casekit import *
"""
HAS_TORCH = "print('torch' in __import__('sys').modules)"
GROUP, ENDS_ITS_GROUP = pytest.StashKey[str](), pytest.StashKey[bool]()

WARM_MODES = ["fork"] * (sys.platform == "linux") + ["reuse"]
each_warm_mode = pytest.mark.parametrize("warm", WARM_MODES)
under_reuse = pytest.mark.parametrize("warm", ["reuse"])
# Children must not be sent the mock accelerator.
with_pinning = pytest.mark.kernel_group("pin", NBSAFELOADER_EXCLUDE="torch.accelerator,torch.cuda")


def pytest_configure(config):
    for line in (
        "no_torch: its kernel never imports torch, so children start in a fraction of the time",
        "kernel_group(name, **options): share a kernel by this name, with these options of Kernel",
    ):
        config.addinivalue_line("markers", line)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the markers
def pytest_collection_modifyitems(config, items):
    for number, item in enumerate(items):
        if "shared_kernel" in item.fixturenames:
            item.stash[GROUP] = str(number) if config.getoption("--isolated") else group_of(item)
            item.add_marker(pytest.mark.xdist_group(item.stash[GROUP]))


def pytest_collection_finish(session):
    last = {item.stash.get(GROUP, None): item for item in session.items}
    for item in last.values():
        item.stash[ENDS_ITS_GROUP] = True


def group_of(item):
    """Its package, tier and warm mode, and whether it has torch."""
    named = item.get_closest_marker("kernel_group")
    package = item.path.relative_to(TESTS).parts[0]
    name = named.args[0] if named else package if package in LARGE_PACKAGES else "others"
    warm = item.callspec.params.get("warm") if hasattr(item, "callspec") else None
    mode = warm or usual_mode(item.config)
    return f"{name} {tier_of(item)} {mode} {'torch' if has_torch(item) else 'plain'}"


def usual_mode(config):
    """What the setting comes to in a kernel whose test names no mode."""
    chosen = os.environ.get("NBSAFELOADER_WARM", "auto")
    can_fork = sys.platform == "linux" and not config.getoption("--macos")
    return chosen if chosen != "auto" else "fork" if can_fork else "reuse"


def has_torch(item):
    return not item.get_closest_marker("no_torch")


def prelude_of(item):
    return PLAIN_PRELUDE + TORCH_PRELUDE * has_torch(item)


@pytest.fixture
def warm(pytestconfig):
    """The kernel's warm mode. `each_warm_mode` and `under_reuse` replace it."""
    return usual_mode(pytestconfig)


@pytest.fixture
def kernel_options(pytestconfig, warm):
    chosen = {} if warm == usual_mode(pytestconfig) else {"NBSAFELOADER_WARM": warm}
    return {"method": pytestconfig.getoption("--method"), **chosen}


@pytest.fixture
def new_kernel(request, kernel_options, tmp_path):
    """Starts kernels for this test alone, and checks that none leaves a process behind."""
    with contextlib.ExitStack() as stack:

        def start(prelude=True, **options):
            kernel = Kernel(tmp_path, **kernel_options | options)
            stack.callback(kernel.close)
            kernel.run(prelude_of(request.node) if prelude else "")
            return kernel

        yield start


@pytest.fixture(scope="session")
def kernels_by_group():
    yield (kernels := {})
    with contextlib.ExitStack() as stack:  # any whose group was cut short, as by -x
        for kernel in kernels.values():
            stack.callback(kernel.close)


@pytest.fixture
def shared_kernel(request, kernels_by_group, kernel_options, tmp_path_factory, tmp_path):
    """The group's kernel, with an empty namespace and folder."""
    item, failures = request.node, request.session.testsfailed
    group = item.stash[GROUP]
    if kernel := kernels_by_group.get(group):
        kernel.clear()
    else:
        named = item.get_closest_marker("kernel_group")
        options = kernel_options | (named.kwargs if named else {})
        kernel = kernels_by_group[group] = Kernel(tmp_path_factory.mktemp("kernel"), **options)
    kernel.enter(tmp_path)
    if has_torch(item) and request.config.getoption("--cuda"):
        kernel.run("__import__('torch').cuda.init()")
    item.add_report_section("call", "kernel", describe_past(kernel))
    kernel.tests.append(item.nodeid)
    yield kernel
    has_failed = request.session.testsfailed > failures  # and may have left anything behind
    is_mismarked = not (has_failed or has_torch(item)) and "True" in kernel.run(HAS_TORCH)
    if has_failed or is_mismarked or ENDS_ITS_GROUP in item.stash:
        kernels_by_group.pop(group).close()
    assert not is_mismarked, "this test imports torch, so remove its marker no_torch"


def describe_past(kernel):
    """Shown if the test fails."""
    lines = [f"The kernel's log is {kernel.log}."]
    if kernel.tests:
        lines += [f"{len(kernel.tests)} tests used it before; try --isolated. The last were:"]
    return "\n".join(lines + kernel.tests[-3:])


@pytest.fixture
def notebook(shared_kernel, request):
    """The same, after the usual imports."""
    shared_kernel.run(prelude_of(request.node))
    return shared_kernel
