"""`python -m nbsafeloader run` beside plain Python, and scripts with and without a main guard."""

import os
import py_compile
import signal
import subprocess
import sys
import textwrap
import time
import uuid
import zipapp

import psutil
import pytest
from kernel import LOOPBACK, OWNER
from kernel_fixtures import each_warm_mode

RUN = ["-m", "nbsafeloader", "run"]
IDENTITY = """
    import atexit, sys
    print(ascii([sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name]))
    print(type(__loader__).__name__, type(__builtins__), repr(sys.stdin.read()))
    print(sorted(globals()))
    atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
"""


@pytest.fixture
def python(tmp_path, warm, monkeypatch):
    """Runs Python in an empty folder, and checks that no process is left."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(OWNER, owner := uuid.uuid4().hex)
    monkeypatch.setenv("NBSAFELOADER_WARM", warm)

    def run(*words, **files):
        for name, source in files.items():
            (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source), encoding="utf-8")
        command = [sys.executable, *words]
        done = subprocess.run(command, input="typed\n", capture_output=True, text=True, timeout=400)
        return done.returncode, done.stdout, done.stderr

    yield run
    left = [
        each
        for each in psutil.process_iter(["environ"])
        if (each.info["environ"] or {}).get(OWNER) == owner and each.pid != os.getpid()
    ]
    assert not psutil.wait_procs(left, timeout=10)[1]


@pytest.mark.integration
@pytest.mark.parametrize(
    "words",
    [
        ["app/train.py", "--lr", "0.1", "--", "-m", "--help", "a b"],
        ["./app/../app/train.py"],
        ["-m", "app.train", "--help"],
        ["-mapp"],
        ["app", "1"],
        ["app.pyz"],
        ["train.pyc"],
    ],
    ids=" ".join,
)
def test_a_program_knows_itself_as_under_python(python, words):
    python("-V", **{"app/train": IDENTITY, "app/__main__": IDENTITY})
    zipapp.create_archive("app")
    py_compile.compile("app/train.py", "train.pyc")
    plain = python(*words)
    assert python(*RUN, *words) == plain and plain[0] == 0


@pytest.mark.integration
@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.exit(3)",
        "raise SystemExit('no data')",
        "def load(): 1 / 0\ntry: load()\nexcept Exception as error: raise KeyError('x') from error",
        "def broken(:",
        "raise KeyboardInterrupt",
        "import sys; sys.excepthook = lambda *info: print(info[2].tb_frame.f_code.co_name); 1 / 0",
        "\ufeffprint(ascii('é'))\r\n",
        "import subprocess; subprocess.Popen(None)",
    ],
)
def test_it_ends_as_under_python(python, source):
    plain = python("job.py", job=source)
    assert python(*RUN, "job.py") == plain and any(plain)


@pytest.mark.integration
@pytest.mark.parametrize(
    "words, status, named",
    [
        (["missing.py"], 2, "missing.py"),
        (["-m", "missing"], 1, "No module named missing"),
        ([], 2, "name a script"),
        (["-m"], 2, "name a script"),
        (["-u", "job.py"], 2, "Python's options go before"),
    ],
)
def test_misuse_is_named(python, words, status, named):
    code, _, error = python(*RUN, *words)
    assert code == status and named in error and "Traceback" not in error


@pytest.mark.integration
@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]], ids=" ".join)
def test_a_script_that_starts_itself_again_keeps_the_shim(python, target):
    source = """
        import multiprocessing, os, subprocess, sys
        if "again" in sys.argv:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(lambda n: n + 1, [1]))
        else:
            itself = ["-m", __spec__.name] if __spec__ else [os.path.abspath(sys.argv[0])]
            subprocess.run([sys.executable, *itself, "again"])
    """
    assert python(*RUN, *target, job=source) == (0, "[2]\n", "")


POOL = """
import inspect, multiprocessing, os, sys
print("top level", flush=True)
class Job:
    def run(self, depth):
        if depth:
            return start(depth - 1)
        print(OFFSET, inspect.getsource(Job).split()[1], os.path.basename(__file__), flush=True)
def start(depth=1):
    child = multiprocessing.get_context(sys.argv[1]).Process(target=Job().run, args=[depth])
    child.start(), child.join()
OFFSET = 5
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    "ending, top_levels",
    [
        ("start()", 1),
        ("if __name__ == '__main__':\n  OFFSET = 5\nstart()", 1),
        ("start(0)\nif __name__ == '__main__':\n  start()", 1),
        ("import threading\nthreading.Thread(target=start).start()", 1),
        ("if __name__ == '__main__':\n  start()", 3),
        ("if __name__ == '__main__':\n  start(0)\nstart()", 2),
        ("if '__main__' == __name__: start()", 3),
        ("def main():\n  if __name__ in ('__main__',):\n    start()\nmain()", 3),
    ],
)
def test_only_a_guarded_script_runs_again(python, ending, top_levels):
    code, printed, error = python(*RUN, "job.py", "spawn", job=POOL + ending)
    assert (code, error, printed.count("top level")) == (0, "", top_levels)
    assert printed.count("5 Job: job.py") == 1 + ending.count("start(0)")


@pytest.mark.integration
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_an_unguarded_module_of_a_package_gives_what_fork_does(python, method):
    files = {
        "app/sizes": "SIZE = 3",
        "app/job": """
            import csv, multiprocessing, pickle, sys
            csv.register_dialect("pipes", delimiter="|")
            class Row: pass
            STORED = pickle.dumps(Row())
            def probe(_):
                from . import sizes
                return sizes.SIZE, next(csv.reader(["a|b"], "pipes")), type(pickle.loads(STORED))
            with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
                print(pool.map(probe, [0]))
        """,
    }
    forked = python("-m", "app.job", "fork", **files)
    assert python(*RUN, "-m", "app.job", method) == forked and forked[0] == 0


LOADER = """
import os, time, torch
from torch.utils.data import DataLoader
class Numbers:
    def __len__(self): return 4
    def __getitem__(self, index): return {sample}
def main():
    loader = DataLoader(Numbers(), 2, num_workers=2, multiprocessing_context="spawn")
    {loop}
"""


@pytest.mark.slow
@each_warm_mode
@pytest.mark.parametrize("ending", ["main()", "if __name__ == '__main__': main()"])
def test_workers_are_warm_from_the_second_epoch(python, ending):
    loop = """known = set()
    for epoch in range(3):
        indices, pids, parents = map(torch.cat, zip(*loader))
        interpreters = parents if os.environ["NBSAFELOADER_WARM"] == "fork" else pids
        print(indices.tolist(), known.issuperset(interpreters.tolist()))
        known |= set(interpreters.tolist()) - {os.getpid()}"""
    source = LOADER.format(sample="index, os.getpid(), os.getppid()", loop=loop) + ending
    epochs = "".join(f"[0, 1, 2, 3] {is_warm}\n" for is_warm in (False, True, True))
    assert python(*RUN, "job.py", job=source) == (0, epochs, "")


@pytest.mark.slow
def test_a_workers_error_shows_none_of_our_frames(python):
    source = LOADER.format(sample="1 / 0", loop="list(loader)") + "main()"
    code, _, error = python(*RUN, "job.py", job=source)
    assert code == 1 and "return 1 / 0" in error and f"nbsafeloader{os.sep}" not in error, error


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="signals a process group")
@each_warm_mode
def test_ctrl_c_ends_the_script_and_its_workers(python, tmp_path):
    stall = "open('ready', 'w').close(), time.sleep(300)"
    python("-V", job=LOADER.format(sample=stall, loop="list(loader)") + "main()")
    command = [sys.executable, *RUN, "job.py"]
    script = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while script.poll() is None and not (tmp_path / "ready").exists():
        time.sleep(0.1)
    os.killpg(script.pid, signal.SIGINT)
    error = script.communicate(timeout=120)[1]
    assert script.returncode == -signal.SIGINT and error.count("KeyboardInterrupt") == 1, error
    assert f"nbsafeloader{os.sep}" not in error


@pytest.mark.ecosystem
@pytest.mark.usefixtures("only_loopback")
@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_each_rank_of_a_launcher_has_the_shim(python, launcher, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    source = """
        import os, sys, torch
        from torch.utils.data import DataLoader
        if sys.argv[1] == "lightning":
            import lightning
            class Net(lightning.LightningModule):
                def test_step(self, batch): pass
            lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False).test(Net(), DataLoader([0, 1]))
        rank = os.environ["LOCAL_RANK"]
        loader = DataLoader([0], num_workers=1, multiprocessing_context="spawn", collate_fn=lambda _: rank)
        sys.stdout.write(f"rank {list(loader)}\\n")
    """
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1".split()
    before = torchrun if launcher == "torchrun" else []
    code, printed, error = python(*before, *RUN, "job.py", launcher, job=source)
    assert code == 0 and printed.count("rank ['0']") == printed.count("rank ['1']") == 1, error
