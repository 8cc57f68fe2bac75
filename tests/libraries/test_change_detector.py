"""The detector misses no change, not even one that the interpreter makes on a fast path."""

import inspect
import sys
from types import CellType, FunctionType

import pytest

from nbsafeloader.libraries import change_detector
from nbsafeloader.libraries.change_detector import ChangeDetector
from nbsafeloader.libraries.fingerprints import Fingerprinter

SOURCE = """
class Config:
    level = 1
config, table, items, members = Config(), {"a": 1, "b": 2}, [1, 2], {1}
config.gain = 1
def plain(x=1, *, y=1): pass
def make():
    count = 1
    def closure(value):
        nonlocal count
        count = value
    return closure
closure = make()
def assign(value): config.gain = value
def assign_global(value):
    global level
    level = value
for _ in range(2000):  # so that each is specialised
    assign(1), assign_global(1), closure(1)
"""
EDITS = """
assign(True)
assign_global(True)
closure(True)
Config.level = True
config.other = config.__dict__.pop("gain")
config.__dict__ = {"gain": 2}
table.update(a=True)
table["c"] = table.pop("b")
table.clear()
items.reverse()
members.add(2)
plain.__defaults__ = (2,)
plain.__kwdefaults__["y"] = 2
plain.__kwdefaults__["z"] = plain.__kwdefaults__.pop("y")
plain.__code__ = make.__code__
plain.note = 1
"""


@pytest.mark.parametrize("reads_structs", [True, False], ids=["structs", "public interfaces"])
@pytest.mark.parametrize("edit", EDITS.strip().splitlines())
def test_a_change_is_seen(edit, reads_structs, monkeypatch):
    if not reads_structs:
        monkeypatch.setattr(change_detector, "_STRUCT_TYPES", {})
    exec(SOURCE, library := {"__name__": "a_library"})
    detector, fingerprinter = ChangeDetector(), Fingerprinter()
    for name in ("Config", "config", "table", "items", "members", "closure"):
        detector.mark_volatile(name)
        detector.watch(name, library[name])
    detector.watch("globals", library)
    fingerprinter.fingerprint(library["plain"])
    detector.watch_functions(fingerprinter.simple_functions)
    assert detector.take_suspects() == detector.take_suspects() == []
    exec(edit, library)
    assert detector.take_suspects()


@pytest.mark.parametrize(
    ("name", "release", "expected"),
    [
        ("cpython", (3, 12, 9), {FunctionType, CellType, dict}),
        ("cpython", (3, 14, 1), {FunctionType, CellType}),
        ("cpython", (3, 15, 0), set()),
        ("pypy", (3, 11, 0), set()),
    ],
)
def test_structs_are_read_only_in_known_releases(name, release, expected, monkeypatch):
    code = compile(inspect.getsource(change_detector), "change_detector", "exec")
    with monkeypatch.context() as patched:
        patched.setattr(sys, "version_info", release)
        patched.setattr(sys.implementation, "name", name)
        exec(code, namespace := {"__name__": change_detector.__name__})
    assert namespace["_STRUCT_TYPES"].keys() == {*map(id, expected)}
