"""The quick look misses no change, also none that the interpreter makes on a fast path."""

import pytest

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


@pytest.mark.parametrize("edit", EDITS.strip().splitlines())
def test_a_change_is_seen(edit):
    exec(SOURCE, library := {"__name__": "a_library"})
    watch, reader = ChangeDetector(), Fingerprinter()
    for name in ("Config", "config", "table", "items", "members", "closure"):
        watch.note_restless(name)
        watch.add(name, library[name])
    watch.add("globals", library)
    reader.token(library["plain"])
    watch.add_functions(reader.plain_functions)
    assert watch.take_suspects() == watch.take_suspects() == []
    exec(edit, library)
    assert watch.take_suspects()
