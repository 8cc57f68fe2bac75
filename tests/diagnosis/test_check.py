"""check() names what cannot be sent, and what is large."""

import html
import re

import pytest

import nbsafeloader


class Holder:
    pass


def test_check_lists_problems_and_sizes_and_changes_nothing():
    import torch

    holder = Holder()
    holder.me, holder.weights, holder.words = holder, torch.ones(10**6), ["word"] * 10
    holder.shards = [{"rows": (n for n in (1, 2))} for _ in range(2)]
    report = nbsafeloader.check(holder)
    assert [each.path for each in report.problems] == [f"obj.shards[{n}]['rows']" for n in (0, 1)]
    assert (report.largest[0].path, report.largest[0].size) == ("obj.weights", 4 * 10**6)
    assert next(holder.shards[0]["rows"]) == 1 and not holder.weights.is_shared()


def test_check_copes_with_depth_and_millions():
    nest = innermost = []
    for _ in range(20_000):
        innermost.append([])
        innermost = innermost[0]
    innermost.append(n for n in ())
    report = nbsafeloader.check({"nest": nest, "ids": list(range(2 * 10**6))})
    (problem,) = report.problems
    assert problem.type == "generator" and problem.path.startswith("obj['nest'][0]")
    assert len(problem.path) < 100 and report.largest[0].path == "obj['ids']"


def test_check_keeps_text_as_text():
    key = "<img src=x onerror=f()>"
    page = nbsafeloader.check({key: (n for n in ())})._repr_html_()
    assert "<img" not in page and key in html.unescape(re.sub("<[^>]*>", "", page))


@pytest.mark.parametrize(
    "call",
    [
        lambda: nbsafeloader.register(Holder(), print),
        lambda: nbsafeloader.register(Holder, None),
        lambda: nbsafeloader.per_worker(3),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(TypeError, match="needs a"):
        call()


def test_checks_sizes_add_up_and_a_large_array_gets_advice(notebook):
    shown = notebook.run("""
        class Scans:
            def __getstate__(self): return {**vars(self), "cache": None}
        scans = Scans()
        scans.pixels, scans.labels = np.zeros(5 * 10**6), list(range(10**5))
        scans.again, scans.cache = [scans.pixels], np.zeros(10**6)
        report = nbsafeloader.check(scans)
        assert [part.path for part in report.largest] == ["obj.pixels", "obj.labels"], report
        assert 0 <= report.size - sum(part.size for part in report.largest) < 5000
        report
    """)
    assert "all else" in shown and "Large arrays (obj.pixels)" in shown and "memmap" in shown
