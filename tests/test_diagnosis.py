"""What cannot travel is named, by check() beforehand or by the worker that uses it."""

import html
import re

import pytest

import nbsafeloader

DATASET = """
    class Rows:
        def __init__(self): self.parts = {"rows": (n for n in range(9))}
        def __len__(self): return 2
        def __getitem__(self, index):
            %s
"""


@pytest.mark.parametrize(
    "body",
    [
        "try: return next(self.parts['rows'])\n            except Exception: return 0",
        "while True:\n                try: return next(self.parts['rows'])\n                except Exception: pass",
        "return hasattr(self.parts['rows'], 'send')",
        "return self.parts",
    ],
    ids=["swallowed", "retried for ever", "probed", "returned"],
)
def test_every_use_reaches_the_cell(notebook, body):
    notebook.run(DATASET % body)
    error = notebook.fail("values(Rows())")
    assert error.startswith("NotShippableError: dataset.parts['rows'] is of type generator")
    assert "per_worker" in error


def test_strict_refuses_what_is_never_used(notebook):
    notebook.run(DATASET % "return index")
    notebook.run("assert values(Rows()) == [0, 1]\n%config NBSafeLoader.strict = True")
    error = notebook.fail("values(Rows())")
    notebook.run("%config NBSafeLoader.strict = None")
    assert "dataset.parts['rows']" in error


@pytest.mark.parametrize("slots", ["", "__slots__ = ('ready',)"])
def test_a_failure_to_load_is_named(notebook, slots):
    notebook.run(f"""
        class Licence:
            {slots}
            def __init__(self): self.ready = True
            def __setstate__(self, state): raise OSError("server is down")
        dataset = Calls(lambda index: dataset.keys[0].ready)
        dataset.keys = [Licence()]
    """)
    error = notebook.fail("values(dataset)")
    assert "dataset.keys[0] is of type Licence" in error and "server is down" in error


def test_what_fails_to_load_is_harmless_until_used(notebook):
    notebook.run("""
        class Context:
            def __reduce__(self): return int, ("not a number",)
        dataset = Calls(lambda index: index)
        dataset.context = Context()
        assert values(dataset) == [0, 1]
    """)


def test_a_trip_that_a_process_swallows_is_shown(notebook):
    printed = notebook.run("""
        rows = (n for n in range(3))
        def quiet():
            try: next(rows)
            except Exception: pass
        process = mp.Process(target=quiet); process.start(); process.join()
    """)
    assert "rows is of type generator" in printed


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


def test_per_worker_builds_once_in_each_process(notebook):
    notebook.run("""
        rows = nbsafeloader.per_worker(lambda: ((os.getpid(), n) for n in range(9)))
        assert next(rows) == (os.getpid(), 0)
        pids, numbers = zip(*values(Calls(lambda _: next(rows), 4)))
        assert numbers == (0, 0, 1, 1) and len(set(pids) - {os.getpid()}) == 2
    """)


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
