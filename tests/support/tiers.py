"""A pytest plugin: each test has one tier, and the summary counts the tests that were left out."""

import collections

import pytest

TIERS = {
    "unit": "needs no kernel",
    "integration": "crosses real processes in a second or two",
    "slow": "takes seconds, or tries many variations",
    "soak": "repeats a cheaper test at full size, or with torch",
    "ecosystem": "needs libraries beyond the test extra",
    "ray": "needs Ray",
}
KERNEL_FIXTURES = {"shared_kernel", "new_kernel"}
DESELECTED = pytest.StashKey[list]()  # the tier of each


def tier_of(item):
    """A test with no marker is judged by its fixtures."""
    marked = (mark.name for mark in item.iter_markers() if mark.name in TIERS)
    return next(marked, "integration" if KERNEL_FIXTURES & {*item.fixturenames} else "unit")


def pytest_configure(config):
    config.stash[DESELECTED] = []
    for tier, meaning in TIERS.items():
        config.addinivalue_line("markers", f"{tier}: the tier that {meaning}")


def pytest_itemcollected(item):
    if len(marked := {mark.name for mark in item.iter_markers()} & TIERS.keys()) > 1:
        raise pytest.UsageError(f"{item.nodeid} is in several tiers: {', '.join(sorted(marked))}")
    item.add_marker(tier_of(item))


def pytest_deselected(items):
    for item in items:
        item.config.stash[DESELECTED].append(tier_of(item))


def pytest_sessionfinish(session):
    """Under xdist only the workers collect, and they do not report what they have deselected."""
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["deselected"] = session.config.stash[DESELECTED]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if tiers := getattr(node, "workeroutput", {}).get("deselected"):
        node.config.stash[DESELECTED] = tiers


def pytest_terminal_summary(terminalreporter, config):
    if tiers := config.stash[DESELECTED]:
        reports = [pytest.CollectReport(tier, "skipped", None, []) for tier in tiers]
        terminalreporter.stats.setdefault("deselected", reports)  # for pytest's last line
        counts = collections.Counter(tiers)
        listed = ", ".join(f"{counts[tier]} {tier}" for tier in TIERS if counts[tier])
        chosen = f"-m {config.option.markexpr!r}" + " and -k" * bool(config.option.keyword)
        terminalreporter.write_line(f"Deselected by {chosen}: {listed}. -m chooses the tiers.")
