"""Which values are flags that must not come without their effects."""

import importlib
import itertools
import sys
import textwrap

import pytest

from nbsafeloader.base.objects import origins
from nbsafeloader.libraries import init_flags
from nbsafeloader.libraries.diff_entries import DiffEntry

SERIALS = itertools.count()
GUARDED = "def use():\n global _on\n if not _on:\n  {}\n  _on = True\n"


@pytest.fixture
def is_left_out(tmp_path, monkeypatch):
    def decide(source, value=True, sent=(), unsent=()):
        name, folder = f"flagged{next(SERIALS)}", tmp_path / "site-packages"
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(
            f"import ctypes, os\n_c, _on = ctypes.pythonapi, None\n{textwrap.dedent(source)}"
        )
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setitem(sys.modules, name, module := importlib.import_module(name))
        assert not origins.is_user_module(name)
        flag, *others = (
            DiffEntry((name, each), module, None, value if each == "_on" else [])
            for each in ("_on", *sent, *unsent)
        )
        return flag in init_flags.flags_without_effects([flag, *others], others[len(sent) :])

    return decide


def test_a_flag_is_sent_only_with_its_effects(is_left_out):
    source = GUARDED.format("formats.append(1)")
    assert not is_left_out(source, sent=["formats"])
    assert is_left_out(source, unsent=["formats"]) and is_left_out(source)


@pytest.mark.parametrize(
    "effect", ["_size = size", "_size = start()", "os._size = size", "_size[0] = size", "import a"]
)
def test_a_flag_is_sent_if_its_only_effects_are_variables_that_kept_their_values(
    is_left_out, effect
):
    source = f"""
        _size = None
        def init(size=None):
            global _on, _size
            if not _on:
                {effect}; _on = True
    """
    assert is_left_out(source) is (effect != "_size = size")


def test_a_flag_is_not_sent_if_one_effect_is_in_c(is_left_out):
    assert is_left_out(GUARDED.format("formats.append(1); _c.srand(0)"), sent=["formats"])
    assert not is_left_out(GUARDED.format("formats.append(1); os.mkdir(path)"), sent=["formats"])


def test_the_guard_may_be_in_a_caller(is_left_out):
    assert is_left_out("""
        def _start():
            global _on
            _c.srand(0); _on = True
        def use():
            if not _on: _start()
    """)


def test_a_value_that_the_library_does_not_assign_is_a_setting(is_left_out):
    assert not is_left_out(GUARDED.format("_c.srand(0)"), value=64)


@pytest.mark.parametrize(
    "source",
    [
        "def enable():\n global _on\n _on = True\n _cache.clear()\n _c.srand(0)",
        GUARDED.format("_cache.clear()") + "def is_on(): return _on",
        GUARDED.format("_c.srand(0)") + "def choose(on):\n global _on\n _on = on",
    ],
    ids=["no guard", "it only empties a cache", "a setter"],
)
def test_a_switch_is_a_setting(is_left_out, source):
    assert not is_left_out(source, unsent=["_cache"])
