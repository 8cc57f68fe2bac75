import html
import re

import pytest

from nbsafeloader.diagnosis import batch_diff
from nbsafeloader.diagnosis.compare import build_comparison
from nbsafeloader.diagnosis.loader_runs import BatchError, LoadedBatches, interleave


def load(*batches, error=None):
    return LoadedBatches(
        list(map(batch_diff.copy_batch, batches)), error and BatchError.from_notebook(error)
    )


@pytest.mark.parametrize(
    ("workers", "notebook", "count", "words"),
    [
        (load(), load(), 0, "no batches"),
        (load({}), load({}), 0, "no value"),
        (load(1, error=OSError("gone")), load(1, error=OSError("gone")), 0, "batch 1 raised OSE"),
        (load(error=OSError("gone")), load(error=KeyError(3)), 1, "KeyError: 3"),
        (load(1), load(error=OSError("x" * 10**6)), 1, "notebook: raised OSError"),
        (load(1), load(1, 2), 1, "worker:   no more batches"),
        (load(1, 2, 3), load(1, 0, 0), 1, "batch, in batch 1"),
        (load([1] * 30), load([2] * 30), 30, "first 20"),
    ],
)
def test_what_is_not_ok(workers, notebook, count, words):
    report = build_comparison(workers, notebook)
    assert not report.ok and len(report.differences) == count
    assert words in repr(report) and len(repr(report)) < 2000


def test_a_path_left_uncompared_is_inconclusive_unless_another_differs():
    def report(label):
        random_keys = batch_diff.find_differences(
            load([1, "cat"]).batches, load([2, "cat"]).batches
        )
        return build_comparison(load([3, label]), load([2, "cat"]), random_keys)

    assert not report("cat").ok and not report("cat").differences
    assert "inconclusive: batch[0] could not be compared" in repr(report("cat"))
    assert [each.path for each in report("dog").differences] == ["batch[1]"]
    assert "batch[0] could not be compared" in report("dog").notes[0]


def test_text_stays_text():
    text = "<img src=x onerror=f()>"
    failed = load(error=OSError(text))
    for report in (
        build_comparison(load({text: text}), load({text: 0}), notes=[text]),
        build_comparison(failed, failed),
    ):
        page = report._repr_html_()
        assert "<img" not in page and text in html.unescape(re.sub("<[^>]*>", "", page))


def test_workers_take_turns_until_an_error():
    def values(merged):
        return [batch.value for batch in merged.batches], bool(merged.error)

    assert values(interleave([load(1, 3, 4, 5), load(), load(2)], 4)) == ([1, 2, 3, 4], False)
    assert values(interleave([load(1, 3, 4), load(2, error=OSError())], 4)) == ([1, 2, 3], True)
    assert values(interleave([load(1), load(2, error=OSError())], 2)) == ([1, 2], False)
