import ctypes
import io
import operator
import re
import sqlite3
import threading
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend

from nbsafeloader.base.objects.process_local import is_address
from nbsafeloader.libraries import checksums
from nbsafeloader.libraries.fingerprints import ADDRESS, LEAF, Fingerprinter


@pytest.mark.parametrize(
    "one, other",
    [
        (torch.float32, torch.float16),
        (torch.contiguous_format, torch.channels_last),
        (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION),
        (re.compile("a" * 300), re.compile("a" * 301)),
        (re.compile("a"), re.compile("a", re.IGNORECASE)),
        (re.compile("a").match, re.compile("b").match),
        ("{:.1f}".format, "{:.2f}".format),
        (operator.itemgetter(0), operator.itemgetter(1)),
        (operator.attrgetter("a"), operator.attrgetter("b")),
    ],
)
def test_a_constant_written_in_c_is_told_from_another_of_its_type(one, other):
    assert (
        Fingerprinter().fingerprint(one)
        == Fingerprinter().fingerprint(one)
        != Fingerprinter().fingerprint(other)
    )
    assert Fingerprinter().category(one) is LEAF


def test_only_a_mapped_number_is_an_address():
    seeds = 6364136223846793005, 2**47 + 8, 20240229, 2**33
    assert [*map(is_address, seeds)] == [False] * 4 and is_address(id(seeds)) == (id(seeds) > 2**32)


@pytest.mark.parametrize(
    "make",
    [
        lambda number: torch.full((2,), number, dtype=torch.bfloat16),
        lambda number: Image.new("L", (2, 2), number),
        lambda number: database(f"create table t as select {number}"),
        lambda number: io.BytesIO(bytes([number])),
        ctypes.c_int,
    ],
)
def test_what_we_cannot_look_into_is_known_by_what_would_be_sent(make):
    assert (
        Fingerprinter().fingerprint(make(1))
        == Fingerprinter().fingerprint(make(1))
        != Fingerprinter().fingerprint(make(2))
    )


def database(script):
    connection = sqlite3.connect(":memory:")
    connection.executescript(script)
    return connection


def test_a_graph_with_many_paths_is_read_once():
    graph = []
    for _ in range(100):
        graph = [graph, graph]
    assert Fingerprinter().fingerprint(slice(graph)) != Fingerprinter().fingerprint(slice([]))


def test_an_objects_own_id_is_an_address_however_low_it_is(monkeypatch):
    """h5py's objects pickle theirs, and Windows may put the heap below 4 GB."""

    class Identified:
        def __reduce__(self):
            return int, (id(self),)

    monkeypatch.setattr("nbsafeloader.base.objects.process_local.is_address", lambda _: False)
    assert checksums.of_native(Identified()) is None


def test_only_a_baseline_takes_a_small_number_for_its_threads_id(monkeypatch):
    monkeypatch.setattr(threading, "main_thread", lambda: SimpleNamespace(ident=1204))
    assert (
        Fingerprinter(is_baseline=True).fingerprint(1204),
        Fingerprinter().fingerprint(1204),
    ) == (
        ADDRESS,
        1204,
    )
