"""An export asks the machine that imports it, keeps the notebook's results, and holds no secret."""

import base64
import functools
import os
import runpy
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nbsafeloader.base.objects import source_index
from nbsafeloader.spawnable.modules import BadRequest

SECRET = "made-up-'value'-7"
PRELUDE = """
import argparse, base64, dataclasses, functools, json, os, pathlib, random, threading, types
import numpy as np, torch
@dataclasses.dataclass
class Config:
    size: int = 1
    extra: object = None
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def become(name):
        is_cluster = name == "cluster"
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "rows.json").write_text(f'["{name}"]')
        monkeypatch.setenv("TOKEN", "another" if is_cluster else SECRET)
        monkeypatch.setenv("DATA", str(tmp_path / name))
        monkeypatch.setenv("UNSET", "set there" if is_cluster else "")
        monkeypatch.setitem(sys.modules, "no_such", os if is_cluster else None)
        monkeypatch.setenv("PIN", "77" if is_cluster else "4821")
        cores = functools.wraps(os.cpu_count)(lambda: 64 if is_cluster else 2)
        monkeypatch.setattr(os, "cpu_count", cores)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_cluster)

    become("laptop")
    return become


def play(cells, program):
    """Cells are parted by a line of two dashes. The last line is what `probe()` returns."""
    *lines, expression = program.split("\n")
    source = "\n".join([*lines, f"def probe(): return {expression}"])
    for cell in [PRELUDE, *source.split("\n--\n")]:
        cells.run(cell)
    return PRELUDE + source.replace("\n--\n", "\n")


def exported(machine, capsys):
    machine("cluster")
    assert not capsys.readouterr().err
    written = b"".join(path.read_bytes() for path in Path("out").iterdir())
    for form in (b"made-up", base64.b64encode(SECRET.encode()), b"4821"):
        assert form not in written
    result = repr(runpy.run_path("out/job.py")["probe"]())
    assert not any(capsys.readouterr())
    return result


GPU = "torch.cuda.is_available()"
TOKEN = "TOKEN = os.environ['TOKEN']\n"
DEVICE = f"DEVICE = 'cuda' if {GPU} else 'cpu'\n"
SETTINGS = [
    f"{TOKEN}TOKEN",
    "X = os.getenv('TOKEN', '').strip()\nX",
    "from os import environ as env, cpu_count as count\nX, N = env['TOKEN'], count()\nX, N",
    "X = int(os.environ['PIN'])\nX",
    "X = os.environ.get('UNSET') or 'data'\nX",
    "X = os.path.expandvars('$TOKEN/a')\nX",
    "X = {k: v for k, v in os.environ.items() if k == 'TOKEN'}\nX",
    f"{TOKEN}--\nX = {{'Authorization': f'Bearer {{TOKEN}}'}}\n--\ndel TOKEN\nX",
    f"{TOKEN}X = base64.b64encode(TOKEN.encode())\nTOKEN = None\nX, TOKEN",
    f"{TOKEN}X = {{'a': 1}}\n--\nX['b'] = TOKEN\n--\nX['a'] = 2\nX",
    f"{TOKEN}X = [1]\nX.append(TOKEN)\nX.append(2)\nX",
    f"{TOKEN}X = Config()\nsetattr(X, 'extra', TOKEN)\nX",
    f"{TOKEN}X = Config(extra=TOKEN)\nX.table = np.arange(5000)\nX, X.table.sum()",
    f"{TOKEN}X = np.frombuffer(TOKEN.encode(), 'u1')\nX.tobytes()",
    f"{TOKEN}X = functools.partial(str.format, TOKEN)\nX()",
    f"{TOKEN}X = {{'get': lambda: TOKEN * N}}\nN = 2\nX['get']()",
    f"{TOKEN}def make(t): return lambda: t\nX = make(TOKEN)\nX()",
    f"{TOKEN}def f(token=TOKEN): return token\nTOKEN = 'x'\nf(), TOKEN",
    f"{TOKEN}class X:\n  headers = {{'a': TOKEN}}\nX.size = 3\nX.headers, X.size",
    f"{TOKEN}class X: size = 1\nX.size = 2\nX.token = TOKEN\nX.size = 3\nX.token, X.size",
    "def read(name): return os.environ[name]\nX = read('TOKEN')\nX",
    "def log_in():\n  global X\n  X = os.environ['TOKEN']\nlog_in()\nX",
    "def fill(c): c.extra = os.environ['TOKEN']\nX = Config()\nfill(X)\nX",
    "class C:\n  def __init__(self): self.t = os.environ['TOKEN']\nX = C()\nX.n = 2\nvars(X)",
    "X = {}\nfor key in ['TOKEN', 'PIN']:\n  X[key] = os.environ[key]\nX",
    "try:\n  X = os.environ['TOKEN']\nexcept KeyError:\n  X = None\nX",
    "with open(os.environ['DATA'] + '/rows.json') as file:\n  X = json.load(file)\nX",
    "ROOT = pathlib.Path(os.environ['DATA'])\nX = [*ROOT.glob('*')] * 900\nX[0], len(X)",
    f"{DEVICE}DEVICE",
    f"{DEVICE}X = torch.device(DEVICE)\nN = 64 if X.type == 'cuda' else 8\nX, N",
    f"if {GPU}:\n  X = 'cuda'\n  print('GPU')\nelse:\n  X = 'cpu'\nX",
    f"X = 'cpu'\n--\nif {GPU}:\n  X = 'cuda'\nX",
    f"X = {{'n': 1}}\nif {GPU}:\n  X.update(pin_memory=True)\nX",
    f"X = Config()\nif {GPU}: X.extra = 'cuda'\nX",
    f"class X: device = 'cpu'\nif {GPU}: X.device = 'cuda'\nX.device",
    f"net = torch.nn.Linear(1, 1)\nif {GPU}:\n  net = net.double()\n  X = 1\nelse: X = 0\nX",
    f"def pick():\n  return torch.device('cuda' if {GPU} else 'cpu')\nX = pick()\nX",
    f"class A: n = 1\nclass B: n = 2\nX = A if {GPU} else B\nX.n",
    "LIMIT = 8\nX = min(os.cpu_count(), LIMIT)\nLIMIT = 1\nX, LIMIT",
    "X = 3\nX *= os.cpu_count()\nX += 1\nX",
    "X = os.cpu_count()\n--\nX = 2\nX",
    "class C: n = 1\nC.n = 5\nX = C.n * os.cpu_count()\nC.n = 7\nX, C.n",
    "class C: n = os.cpu_count()\nX = C.n // 2\nX",
    f"{DEVICE}@dataclasses.dataclass\nclass C:\n  d: str = DEVICE\n  n: int = 1\nX = C(n=2)\nX.d, X.n",
    f"{DEVICE}X = Config(extra=DEVICE)\ndef f(n=X.size, d=X.extra): return n, d\nX.size = 9\nf(), X",
    f"{DEVICE}X = Config(extra=DEVICE)\ndef tune(c):\n  for c.size in (2, 3): pass\ntune(X)\nX",
    f"{TOKEN}X = Config(extra=TOKEN)\nfor n in (2, 3):\n  X.size = n + 0 * len(X.extra)\nX",
    f"class X:\n  d, n = {GPU}, os.cpu_count()\nX.d = False\nX.d, X.n",
    "X = {'n': os.cpu_count(), 'm': os.cpu_count()}\nfor X['n'] in (1, 2): pass\nX",
    "X = {'n': os.cpu_count()}\nDEBUG = False\nif DEBUG: X['n'] = 2\nX",
    f"{DEVICE}X = Config(extra=DEVICE)\ndef f(c=X): return c\nX.size = 9\nf()",
    "p = argparse.ArgumentParser()\np.add_argument('--lr', default=1)\n"
    "p.add_argument('--n', default=os.cpu_count())\np.add_argument('--t', default=os.getenv('TOKEN'))\n"
    "X = p.parse_args([])\nX.lr = 2\nX",
    "class X: pass\ndef connect(): X.word = os.environ['TOKEN'][2:]\nconnect()\nX.word",
    "X = Config(int(os.environ['PIN']))\nbest = 0\nfor n in (1, 2): best = n + 0 * X.size\n"
    "X = dataclasses.replace(X, extra=best)\nX",
    "try:\n  import no_such\n  X = 1\nexcept ImportError:\n  print('none')\n  X = 0\nX",
    "X = [1, os.cpu_count()]\nX[0] = 2\nX",
    "X = Config()\ndef f(c=X): return c\nX.size = os.cpu_count()\nX = Config()\nN = f().size\nf(), X, N",
    "X = Config()\ndef f(c=X): return c.size\nX.size = 2\nN = f() * os.cpu_count()\nN",
    "X = '/scratch' if not os.path.exists(os.environ['DATA'] + '/../cluster') else 'data'\nX",
]


@pytest.mark.parametrize("program", SETTINGS)
def test_a_setting_is_what_the_cells_would_give_there(cells, machine, capsys, program):
    script = play(cells, program)
    cells.export("probe")
    result = exported(machine, capsys)
    exec(script, there := {"__name__": "__main__"})
    assert result == repr(there["probe"]())


@pytest.mark.parametrize(
    "program",
    [
        "X = random.random() * os.cpu_count()\nX",
        "def search(n):\n  for i in range(n): pass\n  return i\nX = search(os.cpu_count())\nX",
        "rows = np.arange(10**4)\nX = int(rows[os.cpu_count()])\nX",
        "X = np.zeros(os.cpu_count())\nalias = [X]\n--\nnp.add(X, 1, out=X)\nX.tolist()[:1]",
        "X = torch.nn.Linear(os.cpu_count(), 1)\nX.weight.tolist()",
        "X = torch.nn.Linear(len(os.environ['TOKEN']), 1)\nX.weight.tolist()",
        "def seed(): os.environ['PIN'] = '4' + '821'\ndef train():\n  seed()\n  while 0: pass\n  return ['a']\nX = train()\nX",
        "open('a.json', 'w').write('[1]')\nX = json.load(open(pathlib.Path.cwd() / 'a.json'))\nos.remove('a.json')\nX",
        "def read(folder):\n  for _ in 'a': return [len(folder)]\nX = read(os.environ['DATA'])\nX",
        "NAME = 'my-project-1'\nos.environ['TOKEN'] = NAME\nX = [NAME]\nX",
        "import shutil\ndef fresh(d):\n  if os.path.exists(d): shutil.rmtree(d)\n  return d\nX = fresh('out')\nos.mkdir(X)\nX, os.listdir(X)",
        "def note(n):\n  open('out/log', 'w').close()\n  return n\nX = note(os.cpu_count())\nX",
        "X = {}\ndef f(): X['n'] = os.cpu_count()\nprint(f())\nX",
        # What a definition read as it was made
        "class C: lr = 1\ndef f(c=C): return c.lr\nC.lr = 2\n--\nclass C: lr = 3\nf(), C.lr",
        "X = Config()\ndef f(c=X): return c\n--\nX.size = 2\nf()",
        "X = Config()\ndef f(c=X): return c\n--\nX.size = 2\n--\nX = Config(3)\nf(), X",
        "class C: size = 1\nC.size = 2\ndef f(n=C.size): return n\nC.size = 3\nf(), C.size",
        "class C: size = 1\nC.size = 2\ndef f(n=C.size): return n\nC.size = 1\nf(), C.size",
        "class C:\n  class opt: lr = 1\nC.opt.lr = 2\nclass D: lr = C.opt.lr\nC.opt.lr = 3\nD.lr, C.opt.lr",
        "class C: n = 1\nclass D(C): pass\nx = D()\nC.n = 2\ndef f(n=x.n): return n\nC.n = 3\nf(), x.n",
        "X = Config(2)\ndef f(n=X.size, c=X): return n, c is X\n--\nX.size = 3\nf(), X",
        "X = Config(2)\n@dataclasses.dataclass\nclass D:\n  n: int = X.size\nX = Config(3)\nD().n, X",
        "X = {'a': {'b': 1}, 'c': 1}\nf = lambda n=X.get('a')['b'], m=len(X): (n, m)\nX['a']['b'] = 2\ndel X['c']\nf(), X",
        "X = ['a']\ndef n(): return len(X)\nclass D:\n  def f(s, *, k=n()): return k\nX.append('b')\nD().f(), X",
        "X = {1}\ndef times(k): return lambda f: lambda: f() * k\n@times(len(X))\ndef f(): return 2\nX.add(2)\nf(), X",
        "X = []\ndef note(c):\n  X.append(c.__name__)\n  return c\n@note\nclass A: pass\n@note\nclass B: pass\nX, A.__name__, B.__name__",
    ],
)
def test_anything_else_is_what_the_notebook_has(cells, machine, capsys, program):
    play(cells, program)
    cells.export("probe")
    assert exported(machine, capsys) == repr(cells.main.probe())


@pytest.mark.parametrize(
    "program, variable",
    [
        (f"{TOKEN}X = ''\nfor c in TOKEN: X = c + X\nX", "TOKEN"),
        (f"{TOKEN}X = [0] * 9000\nX[0] = TOKEN[::-1]\nX", "TOKEN"),
        (f"{TOKEN}X = np.array([TOKEN] * 9000)\nX", "TOKEN"),
        (f"{TOKEN}X = [TOKEN.upper()] * 9000\nY = X\nrandom.shuffle(X)\nX.pop()\nY", "TOKEN"),
        (f"{TOKEN}X = {{'a': {{}}}}\ninner = X['a']\ninner['b'] = TOKEN.upper()\nX", "TOKEN"),
        (f"{TOKEN}class X: pass\nfor _ in 'a': X.t = TOKEN.upper()\nX", "TOKEN"),
        (f"{TOKEN}X = Config(extra=TOKEN)\nfor _ in 'a': X.size = X.extra.upper()\nX", "TOKEN"),
        ("X = eval('os.env' + 'iron')['TOK' + 'EN'][3:]\nX", "TOKEN"),
        ("X = eval('os.env' + 'iron')['DA' + 'TA'] + '/a'\nX", "DATA"),
        ("import heapq\nX = heapq.nlargest(1, [os.environ['DATA']])\nX", "DATA"),
        ("X = [eval('os.env' + 'iron')['P' + 'IN']]\nX", "PIN"),
        ("X = np.full(9000, int(os.environ['PIN']))\nX", "PIN"),
        ("X = np.array([os.environ['DATA']] * 900)\nX", "DATA"),
        ("X = eval('os.env' + 'iron')['TOK' + 'EN']\nX", "TOKEN"),  # as a library reads it
        ("X = [eval('os.env' + 'iron')['TOK' + 'EN']] * 9000\nX", "TOKEN"),
    ],
)
def test_what_would_leak_is_refused_by_name(cells, machine, program, variable):
    play(cells, program)
    with pytest.raises(BadRequest, match=rf"[XY]\S* comes from {variable}\n") as refusal:
        cells.export("probe")
    assert not os.listdir("out") and "made-up" not in str(refusal.value)


def test_a_call_that_fails_may_have_stored_a_secret(cells, machine):
    cells.run("import os\nclass X: pass\ndef connect():\n  X.pin = os.environ['PIN']\n  1 / 0")
    with pytest.raises(ZeroDivisionError):
        cells.run("connect()")
    with pytest.raises(BadRequest, match="X comes from PIN"):
        cells.export("X")


def test_the_users_own_modules_are_followed(cells, machine, capsys, monkeypatch, tmp_path):
    Path("own_conf.py").write_text(
        "import os, random\nPIN, SIZE = os.environ['PIN'], 3\n"
        "def cores(): return os.cpu_count()\ndef train(n): return random.random()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    play(
        cells,
        "import own_conf\nfrom own_conf import PIN, cores, train\n"
        "X, Y, N = [PIN], [own_conf.PIN], cores()\nLOSS = train(N)\nX, Y, N, LOSS",
    )
    cells.export("probe")
    del sys.modules["own_conf"]
    assert exported(machine, capsys) == repr((["77"], ["77"], 64, cells.main.LOSS))
    del sys.modules["own_conf"]


def test_a_subshells_request_during_a_statement_leaves_it_a_setting(cells, machine, capsys):
    def cpu_count():
        request = threading.Thread(target=run_request)
        request.start()
        request.join()
        return 2

    def run_request():
        cells.modules.after_cell("1", cells.modules.before_cell("1"), None, succeeded=True)

    os.cpu_count = cpu_count  # `machine` restores it
    cells.run("import os")
    cells.run("N = os.cpu_count()\ndef probe(): return N")
    cells.export("probe")
    assert exported(machine, capsys) == "64"


def test_a_cell_that_fails_keeps_what_ran(cells, machine, capsys):
    cells.run("import os")
    with pytest.raises(ZeroDivisionError):
        cells.run("N = os.cpu_count()\nN = N / 0\nN = 5")
    cells.run("def probe(): return N")
    cells.export("probe")
    assert exported(machine, capsys) == "64"


@pytest.mark.parametrize(
    "cell, expected",
    [
        ("K = 8\nX = min(os.cpu_count(), K)\nK = 1", 8),
        ("X = 2\nX *= os.cpu_count()\nX += 1", 129),
        ("X = 0\nif os.cpu_count() > 9: X = 1", 1),
        ("X = [os.cpu_count()]", [64]),
        ("X = [os.cpu_count()]\nlist.append(X, 1)", [2, 1]),  # no statement is seen to do that
    ],
)
def test_a_cell_that_runs_in_one_go(cells, machine, capsys, cell, expected):
    cells.run("import os")
    cells.run(f"{cell}\ndef probe(): return X", at_once=True)
    cells.export("probe")
    assert exported(machine, capsys) == repr(expected)


@pytest.mark.parametrize(
    "made",
    [
        "X = torch.nn.Linear(9, 1).to(WHERE)",
        "X = torch.nn.Linear(9, 1)\nX.to(WHERE)",
        "X = torch.nn.ParameterList([torch.randn(2)]).to(device=WHERE)",
    ],
)
def test_a_model_keeps_its_weights_and_moves_to_the_device(cells, machine, made):
    play(cells, f"WHERE = 'meta' if {GPU} else 'cpu'\n{made}\nnext(X.parameters())")
    assert "Moved to the device on import: X" in cells.export("probe")
    assert torch.equal(runpy.run_path("out/job.py")["probe"](), cells.main.probe())
    machine("cluster")
    assert runpy.run_path("out/job.py")["probe"]().is_meta


@pytest.mark.parametrize(
    "program, shown",
    [
        ("X = Config()\nX.size = 64", "X = Config(size=64, extra=None)"),
        ("X = Config(np.float32(0.5), Config())", "size=numpy.float32(0.5),"),
        ("X = argparse.Namespace(lr=0.1)", "X = Namespace(lr=0.1)"),
        (
            "p = argparse.ArgumentParser()\np.add_argument('-n')\nX = p.parse_args([])",
            "X = Namespace(",
        ),
        ("X = types.SimpleNamespace(lr=0.1)", "X = SimpleNamespace(lr=0.1)"),
        ("import typing\nclass P(typing.NamedTuple):\n  a: int\nX = P(2)", "X = P(a=2)"),
        ("class D(dict):\n  __getattr__ = dict.get\nX = D(lr=1)", "X = D({'lr': 1})"),
        (
            "@dataclasses.dataclass(frozen=True)\nclass C:\n  n: int\n"
            "  def __post_init__(self): object.__setattr__(self, 'n', self.n * 2)\nX = C(2)",
            "X = _with_attributes(C, n=4)",
        ),
    ],
)
def test_a_tuned_config_is_source(cells, machine, capsys, program, shown):
    play(cells, f"{program}\ntype(X).__name__, str(X).split('(')[1:]")
    cells.export("probe")
    assert os.listdir("out") == ["job.py"] and shown in Path("out/job.py").read_text()
    assert exported(machine, capsys) == repr(cells.main.probe())


def test_a_large_value_that_a_default_read_and_that_has_changed_is_named(cells, machine, capsys):
    play(cells, "X = list(range(9000))\ndef f(n=len(X)): return n\nX.append(1)\nf()")
    cells.export("probe")
    assert "read X, which has changed since" in capsys.readouterr().err


def test_the_report(cells, machine, tmp_path):
    play(
        cells,
        f"{TOKEN}{DEVICE}SIZE, ROOT = 3, {str(tmp_path / 'laptop')!r}\nFILES = [ROOT] * 9000\n"
        "LUCK = random.random() * os.cpu_count()\nTOKEN, DEVICE, SIZE, ROOT, FILES, LUCK",
    )
    cells.export("probe", "Config")
    assert cells.export("probe").splitlines() == [
        f"Wrote {Path('out/job.py')}, {Path('out/job.FILES.pkl')}",
        "  Definitions: probe",
        "  No longer in the file: Config",
        "  Computed again on import: TOKEN, DEVICE",
        "  Environment variables that those read: TOKEN",
        "  Saved with their present values: SIZE, ROOT, FILES, LUCK",
        "  Saved, although they depend on this machine: LUCK (os.cpu_count)",
        f"  Saved values that hold a local path: ROOT ({tmp_path / 'laptop'}), FILES ({tmp_path / 'laptop'})",
    ]


def test_following_cells_runs_none_of_the_users_code_and_holds_no_value(cells, machine):
    cells.run("""
        import os, weakref
        looks = []
        class Lazy:
            def __getattr__(self, name): looks.append(name)
            def __call__(self): pass
            def __eq__(self, other): looks.append("==")
            def __reduce__(self): looks.append("pickled")
        lazy = Lazy()
        first = weakref.ref(lazy)
        X = [lazy, os.cpu_count()]
        Y = {"x": X, "lazy": lazy}
        del X, Y, lazy
    """)
    assert not cells.main.looks and cells.main.first() is None


PLACES = st.sampled_from(["A", "B", "C.n", "X.size", "D['k']", "L[0]"])
VALUES = st.one_of(
    PLACES,
    st.sampled_from(["2", "5", "os.cpu_count()", "len(L)", "f()", "g().size", "K.m"]),
    st.builds("{} + os.cpu_count()".format, PLACES),
)
LINES = st.one_of(
    st.builds("{} = {}".format, PLACES, VALUES),
    st.builds("{} += {}".format, PLACES, VALUES),
    st.builds("if os.cpu_count() > 9: {} = {}".format, PLACES, VALUES),
    st.builds("L.append({})".format, VALUES),
    st.builds("X = Config({})".format, VALUES),
    st.builds("D = {{'k': {}}}".format, VALUES),
    st.builds("def f(n={}): return n + A".format, VALUES),
    st.builds("class {}: n = m = {}".format, st.sampled_from("CK"), VALUES),
    st.just("def g(c=X): return c"),
)
START = "A, B, X, D, L = 1, 2, Config(), {'k': 3}, [4]\nclass C: n = m = 6\nclass K: n = m = 7"


@settings(max_examples=100)
@given(st.lists(LINES, min_size=1, max_size=8))
def test_any_sequence_of_quick_statements(cells, machine, capsys, lines):
    machine("laptop")
    program = [START, "def f(): return 0\ndef g(c=X): return c", *lines]
    script = play(cells, "\n--\n".join([*program, "A, B, C.n, K.m, X, D, L, f(), g()"]))
    cells.export("probe")
    result = exported(machine, capsys)
    exec(script, there := {"__name__": "__main__"})
    assert result == repr(there["probe"]()), Path("out/job.py").read_text()


def test_a_module_that_refers_to_itself_is_read_once(cells, machine, monkeypatch, tmp_path):
    Path("own_loop.py").write_text("import os, own_loop\nA = os.cpu_count()\nB = own_loop.A")
    monkeypatch.syspath_prepend(tmp_path)
    readings = mock.Mock(wraps=source_index.parse)
    monkeypatch.setattr(source_index, "parse", readings)
    cells.run("import own_loop\nX = [own_loop.A]")
    assert "Computed again on import: X" in cells.export("X")
    assert sum("cpu_count" in call.args[0] for call in readings.call_args_list) == 1
    del sys.modules["own_loop"]


def test_a_second_export_names_the_file_that_was_typed(cells):
    cells.run("TABLE = list(range(10**4))\ndef probe(): return TABLE[-1]")
    assert "job.TABLE.pkl" in cells.export("probe")
    with pytest.raises(BadRequest, match=r"job\.py exists"):
        cells.export("probe", force=False)
    os.remove("out/job.py")
    with pytest.raises(BadRequest, match=r"job\.TABLE\.pkl exists"):
        cells.export("probe", force=False)
    assert os.listdir("out") == ["job.TABLE.pkl"]
