import importlib
import io
import os

import numpy as np
import PIL.Image
import torch

from nbsafeloader.diagnosis import snapshot

CALLS = 0


class Slotted:
    __slots__ = ("empty", "full")


class Rows(torch.utils.data.Dataset):
    seen = 0

    def __init__(self, **parts):
        vars(self).update(parts)

    def count(self):
        global CALLS
        CALLS += 1
        Rows.seen += 1


def test_own_objects_are_put_back():
    slotted, total = Slotted(), 0
    slotted.full = 1

    def add():
        nonlocal total
        total += 1

    rows = Rows(cache={"a": [1]}, array=np.zeros(2), tensor=torch.zeros(2), slotted=slotted)
    rows.add, rows.file = add, io.BufferedReader(io.BytesIO(b"ab"))
    kept = snapshot.Snapshot({"rows": rows})
    rows.count(), rows.add(), rows.file.read(), rows.cache.pop("a").append(2)
    rows.array[0] = rows.tensor[0] = rows.new = slotted.full = slotted.empty = 2
    os.environ["NBSAFELOADER_TEST_SHARD"] = "1"
    kept.restore()
    assert (CALLS, Rows.seen, total, rows.cache, slotted.full) == (0, 0, 0, {"a": [1]}, 1)
    assert not (rows.array.any() or rows.tensor.any() or hasattr(rows, "new"))
    assert not hasattr(slotted, "empty") and rows.file.read() == b"ab"
    assert "NBSAFELOADER_TEST_SHARD" not in os.environ


def test_a_librarys_object_is_not_wound_back(tmp_path):
    PIL.Image.new("L", (2, 2), 7).save(tmp_path / "image.png")
    rows = Rows(image=PIL.Image.open(tmp_path / "image.png"))
    kept = snapshot.Snapshot({"rows": rows})
    rows.image.load()  # which closes its file
    kept.restore()
    assert rows.image.getpixel((0, 0)) == 7


def test_what_cannot_be_put_back_is_named(monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_ARRAY_BYTES", 100)
    rows = Rows(small=np.zeros(2), large=np.zeros(200), stream=iter([1]))
    assert snapshot.Snapshot({"rows": rows}).uncovered == ["rows.large", "rows.stream"]


def test_a_module_whose_effects_are_undone_is_imported_again(tmp_path, monkeypatch):
    (tmp_path / "late_plugin.py").write_text(f"import {__name__} as home\nhome.CALLS += 1")
    monkeypatch.syspath_prepend(tmp_path)
    kept = snapshot.Snapshot({"rows": Rows()})
    for _ in range(2):
        importlib.import_module("late_plugin")
        assert CALLS == 1
        kept.restore()
