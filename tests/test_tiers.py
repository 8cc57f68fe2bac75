"""No test is left out in silence, with xdist or without."""

import os
import subprocess
import sys

import pytest
from kernel import SUPPORT

SUITE = """
import pytest

@pytest.fixture
def new_kernel(): pass

def test_a_decision(): pass
def test_in_a_kernel(new_kernel): pass

@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_marked(new_kernel, size): pass

@pytest.mark.ray
def test_on_a_cluster(): pass
"""


def run_pytest(folder, source, *options):
    (folder / "test_suite.py").write_text(source)
    variables = {**os.environ, "PYTHONPATH": str(SUPPORT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tiers", "-p", "xdist.plugin", *options]
    run = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    return run.stdout + run.stderr


@pytest.mark.integration
@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_summary_counts_what_was_deselected(tmp_path, workers):
    printed = run_pytest(tmp_path, SUITE, workers, "-m", "unit")
    assert "Deselected by -m 'unit': 1 integration, 2 slow, 1 ray." in printed
    assert "1 passed, 4 deselected" in printed


@pytest.mark.integration
def test_a_test_in_two_tiers_is_refused(tmp_path):
    printed = run_pytest(tmp_path, SUITE + "pytestmark = pytest.mark.soak")
    assert "is in several tiers: slow, soak" in printed and "passed" not in printed
