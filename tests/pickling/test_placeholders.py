"""A value that cannot be sent becomes a placeholder, and using that gives an error with its path."""

import pytest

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


def test_a_use_that_a_process_swallows_is_shown(notebook):
    printed = notebook.run("""
        rows = (n for n in range(3))
        def quiet():
            try: next(rows)
            except Exception: pass
        process = mp.Process(target=quiet); process.start(); process.join()
    """)
    assert "rows is of type generator" in printed


def test_an_error_that_says_placeholder_is_not_a_use(notebook):
    notebook.run("""
        import ctypes
        def read(index):
            try: raise ValueError("Placeholder image")
            except ValueError: return index
        dataset = Calls(read)
        dataset.handle = ctypes.c_void_p(8)
        assert values(dataset) == [0, 1]
    """)


def test_an_error_that_names_the_type_of_a_placeholder_is_a_use(notebook):
    error = notebook.fail("""
        import ctypes
        def read(index):
            kind = type(dataset.handle).__name__
            try: raise TypeError(f"expected a pointer, not {kind}")
            except TypeError: return index
        dataset = Calls(read)
        dataset.handle = ctypes.c_void_p(8)
        values(dataset)
    """)
    assert "dataset.handle is of type c_void_p" in error
