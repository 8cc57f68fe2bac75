"""An import by name, in a real child, finds what the notebook's `sys.modules` holds."""

import pytest

pytestmark = pytest.mark.no_torch


@pytest.fixture
def notebook(notebook):
    notebook.install(
        "factory", "import importlib\ndef find(name): return importlib.import_module(name)"
    )
    notebook.run("from factory import find")
    return notebook


def test_a_module_of_the_users_that_only_a_library_imports(notebook):
    notebook.write("crops.py", "open('runs', 'a').write('.')\nsizes = {'train': 1}")
    notebook.run("""
        from crops import sizes
        look = lambda: find("spor"[::-1].rjust(5, "c")).sizes["train"]
        for sizes["train"] in (2, 3):
            assert in_child(look) == in_child(lambda: in_child(look)) == sizes["train"]
        assert pathlib.Path("runs").read_text() == "."
    """)


def test_aliases_stubs_and_blocked_imports(notebook):
    notebook.install("renamed", "class Sample: pass")
    notebook.install("shadowed", "Sample = None")
    notebook.install("unwanted", "")
    notebook.run("""
        import renamed, types
        stub = types.ModuleType("stubbed")
        stub.level = 3
        def look():
            try:
                find("unwanted")
            except ImportError:
                return find("old_name").Sample, find("shadowed").Sample, find("stubbed").level
        entries = {"old_name": renamed, "shadowed": renamed, "stubbed": stub, "unwanted": None}
        sys.modules.update(entries)
        try:
            assert same_in_child(look) == (renamed.Sample, renamed.Sample, 3)
        finally:
            for name in entries: del sys.modules[name]
        assert in_child(lambda: find("shadowed").Sample) is None
    """)


def test_a_module_whose_import_is_waiting_for_the_child(notebook):
    notebook.write(
        "script.py", "import __main__\nsize = 3\nseen = __main__.in_child(__main__.look)"
    )
    notebook.run("""
        look = lambda: find("tpircs"[::-1]).size
        assert __import__("SCRIPT".lower()).seen == 3
    """)
