"""The reference follows the imports of a notebook that will spawn, and changes no value."""

import os
import subprocess
import sys

import psutil
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.cpu_count() < 2, reason="it needs a core to spare"),
]

# Each import of it leaves a line, with the value that it found.
LIBRARY = """
    import os, time
    mode = os.environ.copy().get("TASTE_MODE")
    was_first = "TASTE_IMPORTED" not in os.environ
    folder = os.path.basename(os.getcwd())
    time.sleep(1)
    os.environ["TASTE_IMPORTED"] = "1"
    with open(os.path.join(os.path.dirname(__file__), "imports.txt"), "a") as log:
        print(os.getpid(), mode, was_first, file=log)
"""
HELPERS = """
    import os, psutil, sys, time
    from plainkit import helpers
    def imports(path=os.path.abspath("site-packages/imports.txt")):
        return [line.split() for line in open(path)]
"""
# What an import of torch sets off. Tests of what happens later do without torch.
FOLLOW = """
    from plainkit import *
    sys.modules["nbsafeloader.jupyter.extension"].supervisor().follow_imports()
"""


@pytest.fixture
def start(new_kernel, tmp_path):
    def start(library=LIBRARY, **options):
        options.setdefault("NBSAFELOADER_WARM", "auto")
        options.setdefault("NBSAFELOADER_CACHE", str(tmp_path / "cache"))
        kernel = new_kernel(prelude=False, search_first=tmp_path / "site-packages", **options)
        if library:
            kernel.write("site-packages/taste.py", library)
        kernel.run(HELPERS)
        return kernel

    (tmp_path / "site-packages").mkdir()
    return start


def test_the_reference_that_followed_gives_the_baseline(start):
    kernel = start()
    kernel.run("import json")
    kernel.run("assert not helpers()")
    kernel.run("os.environ['TASTE_MODE'] = 'mild'\nimport torch, taste\nfrom casekit import *")
    kernel.run("""
        assert eventually(lambda: len(imports()) == 2)
        [reference] = helpers()
        assert imports() == [[str(os.getpid()), "mild", "True"], [str(reference.pid), "mild", "False"]]
        same_in_worker(lambda: (taste.mode, taste.was_first))
        assert reference in helpers() and len(imports()) == 3, imports()
    """)


def test_no_reference_starts_for_what_a_baseline_on_disk_has(start):
    start(LIBRARY.replace(".copy()", "").replace("os.path.dirname(__file__)", "'.'"))
    for count in (3, 2):  # the notebook, its child, and the first time the reference
        kernel = start(library=None, PYTHONDONTWRITEBYTECODE="1")
        kernel.run(FOLLOW + "    open('imports.txt', 'w').close()\n    import taste")
        kernel.run(f"""
            time.sleep(0.3)
            assert len(helpers()) == {count - 2}
            taste.mode = {count}
            same_in_child(lambda: taste.mode)
            assert len(imports("imports.txt")) == {count}
        """)
        kernel.run("%unload_ext nbsafeloader")
        kernel.run("assert eventually(lambda: not helpers())")


def test_following_ends_when_idle_even_if_no_reference_has_started(start):
    library = LIBRARY.replace(".copy()", "").replace("os.path.dirname(__file__)", "'.'")
    kernel = start(library, PYTHONDONTWRITEBYTECODE="1")
    kernel.run(FOLLOW + "    import taste\n    in_child(int)\n    %unload_ext nbsafeloader")
    kernel.run("assert eventually(lambda: not helpers())")
    kernel = start(library=None, PYTHONDONTWRITEBYTECODE="1")
    kernel.run(FOLLOW + "    import taste")
    kernel.run("""
        manager = sys.modules["nbsafeloader.jupyter.extension"].supervisor().baseline_manager()
        assert manager._tracker and not manager._reference
        tracker = manager._tracker
        sys.modules["nbsafeloader.base.this_process"].this_process.settings.idle_seconds = 0.2
        assert eventually(lambda: not manager._tracker, 10)
        assert tracker.is_cached and not helpers()
    """)


def test_the_reference_starts_late_and_catches_up_once_the_disk_lacks_a_library(start):
    library = LIBRARY.replace(".copy()", "").replace("os.path.dirname(__file__)", "'.'")
    kernel = start(library, PYTHONDONTWRITEBYTECODE="1")
    kernel.run(FOLLOW + "    import taste\n    in_child(int)\n    %unload_ext nbsafeloader")
    kernel.run("assert eventually(lambda: not helpers())")
    kernel = start(library=None, PYTHONDONTWRITEBYTECODE="1")
    kernel.run(FOLLOW + "    open('imports.txt', 'w').close()\n    import taste")
    kernel.run("""
        time.sleep(0.3)
        assert not helpers()
        import sched
        assert eventually(lambda: len(imports("imports.txt")) == 2)
        [reference] = helpers()
        assert same_in_child(lambda: taste.mode) is None and reference in helpers()
    """)


def test_what_the_reference_imported_before_an_upgrade_is_not_kept_as_the_new_release(start):
    old = LIBRARY.replace(".copy()", "") + "    level = 'old'"
    kernel = start(old, PYTHONDONTWRITEBYTECODE="1")
    kernel.write("site-packages/imports.txt", "")
    kernel.run(FOLLOW + "    import taste\n    assert eventually(lambda: len(imports()) == 2)")
    kernel.run("time.sleep(0.5)")
    kernel.write("site-packages/taste.py", old.replace("'old'", "'newer'"))
    kernel.run("in_child(int)\n%unload_ext nbsafeloader")
    kernel.run("assert eventually(lambda: not helpers())")
    kernel = start(library=None, PYTHONDONTWRITEBYTECODE="1")
    kernel.run(FOLLOW + "    import taste\n    setattr(taste, 'level', 'old')")
    kernel.run("assert in_child(lambda: taste.level) == 'old'")


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['TASTE_MODE'] = 'hot'",
        "os.chdir('site-packages')",
        "open(taste.__file__, 'a').write('mode = 5'); __import__('importlib').reload(taste)",
    ],
    ids=["a variable", "the folder", "a reload"],
)
def test_a_change_after_the_references_imports_leaves_workers_as_under_fork(start, change):
    kernel = start()
    kernel.run(FOLLOW)
    kernel.run("import taste")
    kernel.run(f"""
        assert eventually(lambda: len(imports()) == 2)
        [reference] = helpers()
        {change}
        same_in_child(lambda: (taste.mode, taste.folder, os.environ.get("TASTE_MODE")))
        assert eventually(lambda: reference not in helpers())
    """)


@pytest.mark.parametrize("environment", ["os.environ", "os.environ.copy()"])
def test_a_later_import_that_sets_what_an_earlier_one_read_changes_no_value(start, environment):
    kernel = start()
    kernel.write("site-packages/early.py", f"import os\nmode = {environment}.get('LATE_MODE')")
    kernel.write("site-packages/late.py", "import os\nos.environ['LATE_MODE'] = 'set'")
    kernel.write("site-packages/taste.py", LIBRARY.replace(".copy()", ""))
    kernel.run(FOLLOW)
    kernel.run("import early, taste")
    kernel.run("""
        assert eventually(lambda: len(imports()) == 2)
        import late
        assert same_in_child(lambda: early.mode) is None
    """)


def test_the_reference_outlasts_a_variable_that_no_import_has_read(start):
    kernel = start()
    kernel.write("site-packages/taste.py", LIBRARY.replace(".copy()", ""))
    kernel.run("import torch, taste\nfrom casekit import *")
    kernel.run("""
        assert eventually(lambda: len(imports()) == 2)
        [reference] = helpers()
        os.environ["PL_GLOBAL_SEED"] = "42"
        assert same_in_worker(lambda: os.environ["PL_GLOBAL_SEED"]) == "42"
        assert reference in helpers()
    """)


def test_the_reference_leaves_the_users_modules_alone_and_goes_when_idle(start):
    kernel = start()
    kernel.write("mine.py", "import os, taste\nopen(f'ran in {os.getpid()}', 'w').close()")
    kernel.run("__import__('torch.nn')\nassert len(helpers()) == 1\nimport mine")
    kernel.run("""
        from plainkit import eventually
        assert eventually(lambda: len(imports()) == 2)
        %config NBSafeLoader.idle_seconds = 0.2
        assert eventually(lambda: not helpers())
        assert [name for name in os.listdir() if "ran in" in name] == [f"ran in {os.getpid()}"]
    """)
    kernel.run("import sched")
    kernel.run("assert not helpers()")


@pytest.mark.parametrize(
    "options, cell",
    [
        pytest.param(
            {"method": "fork"}, "", marks=pytest.mark.skipif(os.name == "nt", reason="no fork")
        ),
        ({"NBSAFELOADER_WARM": "off"}, ""),
        ({}, "type(sys.modules['nbsafeloader.base.system'].system).free_memory = lambda _: 10**7"),
    ],
    ids=["fork", "off", "little memory"],
)
def test_nothing_starts(start, options, cell):
    kernel = start(**options)
    kernel.run(cell)
    kernel.run("import torch")
    kernel.run("assert not psutil.Process().children()")


def test_nothing_starts_in_a_script():
    script = (
        "import multiprocessing, nbsafeloader, psutil; multiprocessing.set_start_method('spawn');"
        "nbsafeloader.install(); import torch; print(len(psutil.Process().children()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "0"


def test_following_begins_after_the_cell_that_chooses_spawn_and_ends_with_fork(start):
    if not psutil.POSIX:
        pytest.skip("no fork")
    kernel = start(method="fork")
    kernel.run("import torch, multiprocessing as mp\nmp.set_start_method('spawn', force=True)")
    kernel.run("""
        from plainkit import eventually
        assert len(helpers()) == 1
        mp.set_start_method("fork", force=True)
        assert eventually(lambda: not helpers())
    """)
