"""`python -m nbsafeloader run`: run a script or module as Python would, with the shim installed."""

from __future__ import annotations

import builtins
import functools
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any

import nbsafeloader

_OUR_FOLDER = os.path.dirname(__file__) + os.sep


def run_script(script: str, arguments: list[str]) -> None:
    """Do what `python SCRIPT` does, for a file, or a folder or archive with a `__main__.py`."""
    # Python normalises the path only where paths have two separators, as on Windows.
    path = os.path.abspath(script) if os.altsep else os.path.join(os.getcwd(), script)
    sys.argv[:] = script, *arguments
    if not os.path.exists(path):
        print(f"{sys.executable}: can't open file {path!r}: No such file", file=sys.stderr)
        sys.exit(2)
    if pkgutil.get_importer(path):
        _put_first_on_path(path)
        _run(lambda: _run_module_as_main("__main__", alter_argv=False), [path])
    else:
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            _put_first_on_path(os.path.dirname(os.path.realpath(path)))
        _run(lambda: _run_file(path), [path])


def run_module(module: str, arguments: list[str]) -> None:
    """Do what `python -m MODULE` does."""
    sys.argv[:] = "-m", *arguments
    _run(lambda: _run_module_as_main(module, alter_argv=True), ["-m", module])


def _put_first_on_path(folder: str) -> None:
    """Put `folder` first on `sys.path`, in place of the working folder that `python -m` added."""
    has_working_folder = not getattr(sys.flags, "safe_path", sys.flags.isolated)
    sys.path[: int(has_working_folder)] = [folder]


def _run(program: Callable[[], None], target: list[str]) -> None:
    """Install the shim, and call `program` with a fresh `__main__`.

    `target` is how a command line names the program: its path, or `-m` and its module.
    """
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        vars(main)["__annotations__"] = {}
    try:
        nbsafeloader.install()
    except ValueError as bad_setting:
        sys.exit(f"nbsafeloader: {bad_setting}")
    _keep_shim_on_restart(target)
    try:
        program()
    except BaseException:  # Python reports it and chooses the exit status, as it would without us
        sys.excepthook = functools.partial(_report_without_our_frames, sys.excepthook)
        raise


def _run_file(path: str) -> None:
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=loader)
    code: Any = (
        loader.get_code("__main__")
        if is_compiled
        else compile(loader.get_data(path), path, "exec", dont_inherit=True)
    )
    exec(code, namespace)


def _run_module_as_main(module: str, alter_argv: bool) -> None:
    """Call what the interpreter does for `-m`. runpy's public functions restore `__main__`."""
    runpy._run_module_as_main(module, alter_argv)  # type: ignore[attr-defined]


def _keep_shim_on_restart(target: list[str]) -> None:
    """Have a script that starts itself again, as Lightning's `ddp` does, come through `run`."""
    from nbsafeloader.base.this_process import this_process  # only once sys.path is the script's

    def is_this_script(command: Any) -> bool:
        if not isinstance(command, list | tuple) or [*command[:1]] != [sys.executable]:
            return False
        if target[0] == "-m":
            return [*command[1:3]] == target
        return [*map(os.path.realpath, command[1:2])] == [os.path.realpath(target[0])]

    def start(original: Any, popen: Any, args: Any, *rest: Any, **options: Any) -> None:
        if is_this_script(args):
            args = [args[0], "-m", "nbsafeloader", "run", *args[1:]]
        original(popen, args, *rest, **options)

    assert this_process.installation
    this_process.installation.wrap("subprocess:Popen.__init__", start)


def _report_without_our_frames(
    report: Any, kind: type[BaseException], error: BaseException, _trace: Any
) -> None:
    """An excepthook that drops our frames from `error` and from each error linked to it."""
    chain = [error]
    for each in chain:
        linked = each.__cause__, each.__context__, *getattr(each, "exceptions", ())
        chain += [e for e in linked if isinstance(e, BaseException) and e not in chain]
        each.__traceback__ = _without_our_frames(each.__traceback__)
    report(kind, error, error.__traceback__)


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    kept = []
    while trace:
        frame = trace.tb_frame
        if not (frame.f_code.co_filename.startswith(_OUR_FOLDER) or frame.f_globals is vars(runpy)):
            kept.append(trace)
        trace = trace.tb_next
    for entry in reversed(kept):
        entry.tb_next, trace = trace, entry
    return trace
