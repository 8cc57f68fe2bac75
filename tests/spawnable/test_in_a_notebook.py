"""%%spawnable and export: a fresh interpreter computes what the notebook computes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.no_torch

FRESH = """
    import subprocess, sys
    def fresh(expression, module="spawnable_cells"):
        program = f"from {module} import *; import sys; print(ascii({expression})); assert 'nbsafeloader' not in sys.modules"
        run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        return run.stdout.strip() or run.stderr
    def agree(expression, module="spawnable_cells"):
        assert fresh(expression, module) == ascii(eval(expression)), (fresh(expression, module), text(module))
    def text(module="spawnable_cells"):
        return open(sys.modules[module].__file__, encoding="utf-8").read()
"""


@pytest.fixture
def notebook(notebook):
    notebook.run("import numpy as np")
    notebook.run(FRESH)
    return notebook


@pytest.mark.parametrize(
    "cell",
    [
        "%%spawnable\n%time x = 1\n!echo hi\ndef answer(): return 42",
        "%%spawnable\nimport asyncio\nN = await asyncio.sleep(0, 42)\ndef answer(): return N",
        "%%spawnable\nfrom math import *\ndef answer(): return floor(42.5)",
        "%%spawnable\nif 1:\n  def answer(): return 42\nelse:\n  def answer(): return 0",
        "%%spawnable\ntry:\n  import no_such\n  def answer(): return 0\nexcept ImportError:\n  def answer(): return 42",
        "%%spawnable\nif 1:\n\tdef answer():\n\t\treturn len('''\n\t''') + 40",
        "%%spawnable\r\ndef answer():\r\n    return 42\r\n",
        "%%spawnable\n    def answer():\n        return 42",
        "  %%spawnable\n  def answer():\n      return 42",
        "\n%%spawnable  # why\ndef größe(): return 42\ndef answer(): return größe()",
        "%%spawnable\n>>> def answer():\n...     return 42",
        "%%spawnable\n%%time\ndef answer(): return 42",
        "%%time\n%%spawnable\ndef answer(): return 42",
        "%%spawnable\nx = 1; answer = lambda: 42; y = 2",
        "%%spawnable\nK = 42\ndef answer(k=K): return k\nK = 0",
        "%%spawnable\nimport xml.dom.minidom\ndef answer(): return xml.dom.minidom.Node.TEXT_NODE + 39",
        "def answer(): return 42\n%spawnable answer",
    ],
)
def test_cells_as_people_type_them(notebook, cell):
    assert not notebook.execute(cell).error
    notebook.run("assert answer() == 42 and fresh('answer()') == '42', fresh('answer()')")


def test_future_imports_and_empty_cells(new_kernel):
    kernel = new_kernel(prelude=False)
    assert not kernel.run("%%spawnable") + kernel.run("%%spawnable\n# nothing\n")
    kernel.run(
        "%%spawnable\nfrom __future__ import annotations\ndef answer(x: Later = 42): return x"
    )
    kernel.run(FRESH)
    kernel.run("agree('answer()')")


def test_values_stay_data_and_arrays_stay_out_of_the_text(notebook):
    notebook.run(r"""
        import collections, dataclasses, enum, re
        class Split(enum.Enum):
            TEST = 1
        @dataclasses.dataclass
        class Config:
            size: int = 1
        Pair = collections.namedtuple("Pair", "a b")
        TEXT, ODD = 'a"\'\\\n\0\ud800\"\"\"; import os', [float("inf"), (1,), set(), b"\n", Split.TEST]
        TABLE, CONFIG, PATTERN = np.arange(10**5), Config(7), re.compile("a", re.I)
        STEPS = {"double": lambda n: n * 2, "pair": Pair}
    """)
    notebook.run("""
        %%spawnable
        def probe():
            return TEXT, ODD, int(TABLE.sum()), CONFIG, PATTERN, STEPS["pair"](STEPS["double"](2), 0)
    """)
    notebook.run("agree('probe()'); assert len(text()) < 2000")
    notebook.run("TABLE[0] = 5; CONFIG.size = 9; agree('probe()')")


def test_registries_dispatch_and_class_settings(notebook):
    notebook.run("""
        import functools
        KINDS = {}
        def kind(cls):
            KINDS[cls.__name__] = cls
            return cls
        @kind
        class Cat:
            legs, tags = 4, []
        @functools.singledispatch
        def size(value): return 0
        @size.register
        def _(value: int): return value
    """)
    notebook.run("Cat.legs = 3; Cat.tags.append('a'); Cat.name = 'Tom'")
    notebook.run("%%spawnable\ndef probe(): return size(KINDS['Cat'].legs), Cat.tags, Cat.name")
    notebook.run("agree('probe()')")


@pytest.mark.parametrize(
    "cell, named",
    [
        (
            "rows = (n for n in ())\ndef read(): return next(rows)",
            "rows (generator) cannot be written",
        ),
        ("def read():\n    !ls", "works only in IPython"),
    ],
)
def test_what_cannot_be_written_is_named_once(notebook, cell, named):
    assert named in notebook.run(f"%%spawnable\n{cell}")
    assert not notebook.run("pass")


def test_a_failed_rerun_keeps_the_last_good_version(notebook):
    notebook.run("%%spawnable\ndef answer(): return 1")
    outcome = notebook.execute("%%spawnable\ndef answer(): return 2\n1 / 0  # here")
    assert "1 / 0  # here" in outcome.traceback and "keeps the old one" in outcome.printed
    notebook.run("assert fresh('answer()') == '1'")
    notebook.run("def answer(): return 3")
    notebook.run("agree('answer()')")


@pytest.mark.parametrize(
    "cell, named",
    [
        ("%%spawnable --name 2fast\nran = 1", "cannot name a module"),
        ("%%spawnable --name json\nran = 1", "module named 'json' already"),
        ("%%spawnable --name wave\nran = 1", "module named 'wave' already"),
        ("%%spawnable --nome x\nran = 1", "unrecognized"),
        ("%spawnable missing", "missing is not defined"),
        ("%spawnable np", "not a class or function"),
        ("%spawnable", "Name what to move"),
        ("%nbsafeloader export", "required"),
        ("%nbsafeloader export job.py missing", "missing is not defined"),
        ("%nbsafeloader export fresh job.py", "Give the file first"),
        ("%nbsafeloader exprot", "Unknown command"),
        ("%nbsafeloader check missing", "Cannot evaluate"),
    ],
)
def test_misuse_is_a_usage_error(notebook, cell, named):
    error = notebook.execute(cell).error
    assert error.startswith("UsageError") and named in error
    notebook.run("assert 'ran' not in globals()")


def test_export_takes_its_file_from_a_variable(notebook):
    notebook.run("%%spawnable\ndef size(): return 1")
    notebook.run("""
        words = "global.py"
        def save(path):
            %nbsafeloader export {path}
            %nbsafeloader export $words
        save("local.py")
    """)
    assert {path.name for path in notebook.folder.glob("*.py")} == {"local.py", "global.py"}


def test_export(notebook):
    notebook.run("import math\nSCALE = 2\nWEIGHTS = np.ones(3)")
    notebook.run("""
        %%spawnable --name shapes
        # Rounds down.
        def side(area):
            return math.isqrt(area) * SCALE  # in pixels
    """)
    notebook.run('%nbsafeloader export "my shapes.py" --name shapes')
    file = notebook.folder / "my shapes.py"
    assert file.read_text().startswith(
        '"""Definitions exported from a notebook."""\n\nimport math\n\nSCALE = 2\n\n\n'
        "# Rounds down.\ndef side(area):\n    return math.isqrt(area) * SCALE  # in pixels\n"
    )
    notebook.run("def side(area): return float(WEIGHTS.sum())")
    assert "--force" in notebook.fail('%nbsafeloader export "my shapes.py"')
    assert "isqrt" in file.read_text()
    notebook.run('%nbsafeloader export "my shapes.py" --force')
    program = f"import runpy; print(runpy.run_path({str(file)!r})['side'](0))"
    assert subprocess.check_output([sys.executable, "-I", "-c", program]).strip() == b"3.0"


def test_the_stored_module_name(notebook):
    """A pickle as the first release wrote it."""
    notebook.run("%%spawnable\nclass Net: pass")
    stored = b"\x80\x02cspawnable_cells\nNet\nq\x00)\x81q\x01."
    notebook.run(f"""
        import pickle
        assert type(pickle.loads({stored!r})) is Net and pickle.dumps(Net(), 2) == {stored!r}
    """)


def test_definitions_from_before_the_extension_was_loaded(new_kernel):
    kernel = new_kernel(prelude=False, extension=False)
    for cell in (FRESH, "class Base:\n  n = 1", "class Base:\n  n = 2", "class Net(Base): pass"):
        kernel.run(cell)
    kernel.run("%load_ext nbsafeloader\n%spawnable Net\nagree('Net.n')")
    kernel.run("%reload_ext nbsafeloader")
    kernel.run("Base.n = 3\nagree('Net.n')")


@pytest.mark.slow
def test_folders_are_private_and_only_dead_kernels_are_swept(new_kernel):
    def start(answer):
        kernel = new_kernel(prelude=False)
        kernel.run(f"%%spawnable\ndef answer(): return {answer}")
        kernel.run(FRESH)
        file = kernel.run("print(sys.modules['spawnable_cells'].__file__)").strip()
        return kernel, Path(file).parent.parent

    (alive, alive_folder), (killed, killed_folder) = start(1), start(2)
    assert os.name == "nt" or alive_folder.stat().st_mode & 0o77 == 0
    killed.kill()
    killed.manager.provisioner.process.wait()
    last, last_folder = start(3)
    assert not killed_folder.exists()
    alive.run("assert fresh('answer()') == '1'")
    last.client.shutdown()
    assert not last.survivors() and not last_folder.exists()


numbers, names = st.integers(0, 9), st.sampled_from("AB")
CELLS = st.one_of(
    st.builds("{} = {}".format, names, numbers),
    st.builds("ROWS.append({})".format, numbers),
    st.builds("def helper(x={}): return x + {} + {}".format, names, names, numbers),
    st.builds("class Base:\n  n = {}\n  def get(self): return self.n + helper()".format, names),
    st.builds("Base.n = {}".format, numbers),
    st.builds(
        "%%spawnable\nclass Top(Base):\n  def get(s): return super().get() * {}".format, names
    ),
    st.builds(
        "%%spawnable\ndef probe(k={}): return k, Top().get(), ROWS, {}".format, names, numbers
    ),
    st.builds("{} = {}\n1 / 0".format, names, numbers),
    st.just("%%spawnable\n@missing\ndef probe(): pass"),
    st.just("%%spawnable\nclass Top(:"),
)
FIRST = """%%spawnable
A, B, ROWS = 1, 2, []
def helper(): return A
class Base:
  def get(self): return helper()
class Top(Base): pass
def probe(): return Top().get()
"""


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(CELLS, min_size=2, max_size=10))
def test_any_sequence_of_cells(notebook, cells):
    notebook.run(FIRST)
    for cell in cells:
        notebook.execute(cell)
    notebook.run("agree('(probe(), Top().get(), helper())')")


@pytest.mark.parametrize(
    "above",
    ["%%spawnable\n", "\n%%spawnable --name lines\n\n\n", "%%spawnable\r\n# why\r\n"],
)
@pytest.mark.parametrize("indent", ["", "  "])
def test_lines_count_as_in_the_editor(notebook, above, indent):
    cell = f"{above.replace('# why', indent + '# why')}{indent}def broken():\n{indent}  1 / 0"
    assert not notebook.execute(cell).error
    printed = notebook.run("""
        import traceback
        try: broken()
        except Exception as error: print(*traceback.extract_tb(error.__traceback__)[-1][1::2])
    """)
    assert printed.strip() == f"{len(cell.splitlines())} 1 / 0"


@pytest.mark.parametrize("cell", ["%%spawnable --help", "%%spawnable -h\n", "%spawnable --help"])
def test_help_needs_no_body(notebook, cell):
    assert "--name MODULE" in notebook.run(cell)


@pytest.mark.parametrize(
    "cell",
    [
        "N = os.getenv('SIZE')",
        "%%time\nA = 1\nN = os.getenv('SIZE')",
        "%%capture\nN = os.getenv('SIZE')",
        "open('conf.py', 'w').write('import os\\nN = os.getenv(\"SIZE\")')\n%run conf.py",
        "%time N = os.getenv('SIZE')",
        "%%spawnable\nN = os.getenv('SIZE'); M = 1",
        "N = os.getenv('SIZE')\n1 / 0",
        "if os.getenv('SIZE'):\n  !echo set\n  N = os.getenv('SIZE')",
    ],
)
def test_export_by_name_asks_the_environment_again(notebook, cell):
    notebook.run("os.environ['SIZE'] = 'here'")
    notebook.execute(cell)
    notebook.run("def size(): return N\nM = 2\n%nbsafeloader export job.py size, --force M")
    notebook.run("os.environ['SIZE'] = 'there'")
    notebook.run("assert fresh('(size(), M)', 'job') == repr(('there', 2)), fresh('size()', 'job')")


def test_the_cell_that_loads_the_extension_counts(new_kernel):
    kernel = new_kernel(prelude=False, extension=False, SIZE="here")
    kernel.run("import os\nA = os.getenv('SIZE')")
    kernel.run("""
        B = A + os.getenv('SIZE')
        %load_ext nbsafeloader
        C = B + os.getenv('SIZE')
        def size(): return C
    """)
    kernel.run(FRESH)
    kernel.run("%nbsafeloader export job.py size\nos.environ['SIZE'] = 'x'")
    kernel.run("assert fresh('size()', 'job') == repr('xxx')")


def test_what_a_magic_read_from_the_environment_is_refused(notebook):
    notebook.run("%env PASSWORD=abc\nWORD = %env PASSWORD\ndef word(): return WORD")
    assert "WORD comes from PASSWORD" in notebook.fail("%nbsafeloader export job.py word")
