"""Rules of the layout that import-linter cannot see."""

import ast
import collections
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbsafeloader

ROOT = Path(nbsafeloader.__file__).parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in ROOT.rglob("*.py")
}


def files_that_match(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_only_the_system_package_asks_for_the_platform():
    found = files_that_match(r"sys\.platform|os\.name\b|platform\.system|[\"']/proc|_winapi|fcntl")
    assert {name.rpartition("/")[0] for name in found} == {"base/system"}


@pytest.mark.integration
def test_all_but_the_fork_server_imports_without_what_windows_lacks():
    for_posix = ("base/system/", "processes/child/fork_server", "__")
    files = [name.removesuffix(".py") for name in SOURCES if not name.startswith(for_posix)]
    modules = [name.removesuffix("/__init__").replace("/", ".") for name in files]
    program = """if True:
        import importlib, os, signal, sys
        import IPython, ipywidgets, cloudpickle, multiprocess, torch, nbsafeloader.base.system
        for name in "fork register_at_fork WNOHANG getuid O_CLOEXEC O_NONBLOCK".split():
            vars(os).pop(name, None)
        for name in "SIGKILL SIGCHLD SIGHUP SIGUSR1 SIGALRM SIGBUS SIGPIPE".split():
            vars(signal).pop(name, None)
        sys.modules.update(dict.fromkeys("resource pwd grp termios _posixshmem".split()))
        sys.modules.update(dict.fromkeys(["multiprocessing.popen_fork", "multiprocess.popen_fork"]))
        for name in sys.stdin.read().split():
            importlib.import_module(f"nbsafeloader.{name}")
    """
    subprocess.run([sys.executable, "-c", program], input=" ".join(modules), text=True, check=True)


def test_a_fault_in_an_import_is_not_taken_for_a_missing_name(monkeypatch):
    monkeypatch.setattr("importlib.import_module", lambda name: sys.no_such_name)
    with pytest.raises(ImportError, match="no_such_name"):
        hasattr(nbsafeloader, "load_ipython_extension")


def test_torchs_private_names_are_in_one_file():
    found = files_that_match(r"\btorch(\.\w+)*[.:]_[a-zA-Z]|\._cdata")
    assert found == {"base/torch_private.py"}


def test_module_variables_are_owners_or_caches():
    """Constants are in capitals, and types begin with one."""
    found = {
        f"{name}: {target.id}"
        for name, text in SOURCES.items()
        for node in ast.parse(text).body
        for target in getattr(node, "targets", [getattr(node, "target", None)])
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and re.fullmatch(r"_?[a-z]\w*", getattr(target, "id", ""))
    }
    owners = {
        "base/this_process.py: this_process",
        "processes/parent/supervisor.py: _current",
        "pickling/job_state.py: _current",
    }
    caches = {"base/objects/origins.py: _verdicts", "pickling/pickler.py: _singleton_names"}
    stateless = {
        "base/system/__init__.py: system",
        "base/system/linux.py: _madvise",
        "base/system/windows.py: _create_file",
        "base/system/windows.py: _kernel32",
        "base/objects/object_graph.py: _short",
    }
    assert found == owners | caches | stateless


def test_each_folder_of_tests_has_the_name_of_a_package():
    tests = Path(__file__).parent
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    assert [folder for folder in folders if not (ROOT / folder / "__init__.py").exists()] == []


def test_no_two_classes_share_a_name():
    names = collections.Counter(
        node.name.lstrip("_")
        for text in SOURCES.values()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_source_uses_the_words_of_the_glossary():
    retired = "parcel|stand.?in(?!g)|surveyor|ambience|edition|shelf|appendix|travel|stays? behind"
    assert files_that_match(rf"(?i)(?<![a-z])({retired})") == set()
