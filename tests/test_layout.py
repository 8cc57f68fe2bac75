"""Rules of the layout that import-linter cannot see."""

import ast
import re
from pathlib import Path

import nbsafeloader

ROOT = Path(nbsafeloader.__file__).parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in ROOT.rglob("*.py")
}


def files_that_match(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_only_the_system_room_asks_for_the_platform():
    found = files_that_match(r"sys\.platform|os\.name\b|platform\.system|[\"']/proc|_winapi|fcntl")
    assert {name.rpartition("/")[0] for name in found} == {"base/system"}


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
        "shipping/received.py: _current",
    }
    caches = {"objects/origins.py: _verdicts", "shipping/pickler.py: _singleton_names"}
    stateless = {
        "base/system/__init__.py: system",
        "base/system/linux.py: _madvise",
        "base/system/windows.py: _create_file",
        "objects/paths.py: _short",
    }
    assert found == owners | caches | stateless


def test_each_folder_of_tests_has_the_name_of_a_package():
    tests = Path(__file__).parent
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    assert [folder for folder in folders if not (ROOT / folder / "__init__.py").exists()] == []
