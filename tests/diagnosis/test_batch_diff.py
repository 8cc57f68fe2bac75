import collections
import dataclasses
import datetime
import types

import numpy as np
import PIL.Image
import pytest
import torch

from nbsafeloader.diagnosis import batch_diff

Pair = collections.namedtuple("Pair", "left right")
NAN = float("nan")


@dataclasses.dataclass
class Box:
    size: object


def between(worker, notebook):
    return batch_diff.find_differences(
        [batch_diff.copy_batch(worker)], [batch_diff.copy_batch(notebook)]
    )


def told(worker, notebook):
    return [(d.path, d.in_worker, d.in_notebook) for d in between(worker, notebook).values()]


def circle(number):
    ring = [number]
    ring.append(ring)
    return ring


def deep(value):
    for _ in range(2000):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda n: {"a": [NAN, n]}, "['a'][1]"),
        (lambda n: Pair(0, Box(n)), ".right.size"),
        (lambda n: types.SimpleNamespace(x=n), ".x"),
        (lambda n: torch.tensor([NAN, n]).bfloat16(), ""),
        (lambda n: np.array([NAN, n]), ""),
        (lambda n: np.array([None, n]), "[1]"),
        (lambda n: np.array([(NAN, n)], dtype=[("x", "f4"), ("y", "i4")]), "['y']"),
        (lambda n: np.ma.array([1, 1], mask=[0, n - 1], fill_value=1), ".mask"),
        (lambda n: (torch.eye(2) * n).to_sparse(), ".values()"),
        (lambda n: PIL.Image.new("L", (9, 9), n), ""),
        (lambda n: datetime.date(2020, 1, n), ""),
        (lambda n: {n, 0}, "[1]"),
        (lambda n: [NAN] * 10**5 + [n], ""),
        (lambda n: "x" * 10**6 + str(n), ""),
        (lambda n: 10**5000 * n, ""),
        (circle, "[0]"),
        (deep, "[0]" * 2000),
    ],
    ids=lambda value: "",
)
def test_only_what_differs_is_named_and_briefly(make, path):
    assert told(make(1), make(1)) == []
    ((found, there, here),) = told(make(1), make(2))
    assert found == f"batch{path}" and there != here and len(there) < 100


@pytest.mark.parametrize(
    ("worker", "notebook", "there", "here"),
    [
        (1, 1.0, "1 (int)", "1.0 (float)"),
        ([1], (1,), "list, length 1", "tuple, length 1"),
        ([1], [1, 2], "list, length 1", "list, length 2"),
        ({}, {"a": None}, "missing", "None (NoneType)"),
        (torch.ones(1), torch.ones(1).double(), "float32", "float64"),
        (np.ones((1, 2)), np.ones(2), "shape (1, 2)", "shape (2,)"),
        (torch.eye(3), torch.eye(3).index_fill(0, torch.tensor(2), 1), "0.0 at [2, 0]", "2 of 9"),
    ],
)
def test_both_sides_are_told(worker, notebook, there, here):
    ((_, in_worker, in_notebook),) = told(worker, notebook)
    assert there in in_worker and here in in_notebook


def test_a_batch_is_copied_as_it_is_read():
    batch = [torch.zeros(2), np.zeros(2)]
    before = batch_diff.copy_batch(batch)
    batch[0] += 1
    batch[1] += 1
    assert len(batch_diff.find_differences([before], [batch_diff.copy_batch(batch)])) == 2


def test_an_address_is_no_difference():
    here = batch_diff.copy_batch([id(Box), 5], object_ids={id(Box)})
    found = batch_diff.find_differences([batch_diff.copy_batch([12345, 6])], [here])
    assert [each.path for each in found.values()] == ["batch[1]"]


def test_chance_excuses_no_more_than_it_must():
    notebook = {"x": torch.zeros(1), "x2": 0, "y": torch.zeros(1), "z": [0]}
    again = notebook | {"x": torch.ones(1), "y": torch.ones(1), "z": [0, 0]}
    worker = {"x": torch.ones(1), "x2": 1, "y": torch.ones(2), "z": [1]}
    found = batch_diff.without_random(between(worker, notebook), between(again, notebook))
    assert [each.path for each in found] == ["batch['x2']", "batch['y']"]
