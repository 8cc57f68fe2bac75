"""`%nbsafeloader` and its commands. Each imports what it needs, so that `%load_ext` stays quick."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import re
import shlex
import tokenize
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display
from IPython.utils.text import DollarFormatter

from nbsafeloader.base.errors import WorkerError, describe_error
from nbsafeloader.jupyter.spawnable_magics import SpawnableMagics
from nbsafeloader.spawnable.modules import BadRequest

_HELP_FLAGS = {"-h", "--help"}
# A pattern, since the rest of the line is Python code, which an argument parser would split.
_BATCHES_OPTION = re.compile(r"(^|\s)--batches\b[\s=]*(?P<count>\S*)")


@magics_class
class NBSafeLoaderMagics(Magics):
    def __init__(self, shell: Any, spawnable: SpawnableMagics) -> None:
        super().__init__(shell)
        self._spawnable = spawnable

    @no_var_expand
    @needs_local_scope
    @line_magic
    def nbsafeloader(self, line: str, local_ns: dict[str, Any] | None = None) -> Any:
        """Look at workers and at what they are sent.

        %nbsafeloader status
            Show a live panel of loaders, workers and ranks.
        %nbsafeloader check [EXPR]
            List what in EXPR cannot be sent to a worker, and its largest parts.
            Without EXPR, list the changes to libraries that workers get, and those they do not.
        %nbsafeloader replay
            Load the sample that last failed in a worker again, in the notebook, for %debug.
        %nbsafeloader compare [--batches N] EXPR
            Load N batches (4) of the DataLoader EXPR in workers and here, and list what differs.
        %nbsafeloader export FILE [NAME...] [--force] [--name MODULE]
            Write these definitions, or else the %%spawnable ones, with all that they need.
            --force overwrites FILE, and --name exports one module instead of all.
        """
        command, *words = line.split(maxsplit=1) or ["help"]
        evaluate = functools.partial(_evaluate, self.shell, local_ns)
        commands: dict[str, Callable[[str], Any]] = {
            "status": _status,
            "check": functools.partial(_check, self.shell, evaluate),
            "replay": _replay,
            "compare": functools.partial(_compare, self.shell, evaluate),
            "export": functools.partial(_export, self.shell, local_ns, self._spawnable),
        }
        manual, rest = inspect.getdoc(NBSafeLoaderMagics.nbsafeloader) or "", "".join(words).strip()
        if command in ("help", *_HELP_FLAGS) or command.startswith("#"):
            return print(manual)
        if command not in commands:
            raise UsageError(f"Unknown command {command!r}. Choose from: {', '.join(commands)}.")
        rest = rest if command == "export" else _without_comment(rest)
        flags = _HELP_FLAGS if command == "export" else {"--help"}  # x -h is an expression
        if rest in _HELP_FLAGS or flags & {*rest.split()}:
            return print(*re.findall(rf"%nbsafeloader {command}.*(?:\n .*)*", manual))
        return commands[command](rest)


def _without_comment(code: str) -> str:
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # evaluation reports it
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            if token.type == tokenize.COMMENT:
                code = code[: token.start[1]]
    return code.rstrip("; \t")


def _status(rest: str) -> None:
    from nbsafeloader.jupyter.panel import dashboard  # ipywidgets is slow to import

    if rest:
        raise UsageError("%nbsafeloader status takes no arguments.")
    display(dashboard())


def _check(shell: Any, evaluate: Callable[[str], Any], expression: str) -> Any:
    from nbsafeloader.diagnosis.check import check_libraries, check_named

    if not expression:
        return _show_once(shell, check_libraries())
    return _show_once(shell, check_named(evaluate(expression), expression))


def _show_once(shell: Any, shown: Any) -> Any:
    """Display a report and return it, but keep IPython from showing it again as a result.

    So it shows once wherever the magic stands, and on the last line is also the cell's value.
    """
    display(shown)
    printers = shell.display_formatter.ipython_display_formatter.singleton_printers
    printers[id(shown)] = lambda _shown: None

    def forget(_result: Any) -> None:
        printers.pop(id(shown), None)
        shell.events.unregister("post_run_cell", forget)

    shell.events.register("post_run_cell", forget)
    return shown


def _replay(rest: str) -> None:
    from nbsafeloader.processes.parent.supervisor import supervisor

    __tracebackhide__ = True
    if rest:
        raise UsageError("%nbsafeloader replay takes no arguments.")
    if (failed := supervisor().board.failed_sample) is None:
        print("Nothing to replay: no sample has raised in a DataLoader worker of this notebook.")
    elif failed is WorkerError:
        print(
            "Nothing to replay: the worker crashed or was killed, and its sample could crash the "
            "kernel too. To try all the same, save your work and use num_workers=0."
        )
    else:
        from nbsafeloader.diagnosis.replay import replay  # it imports torch

        print(replay(failed))


def _compare(shell: Any, evaluate: Callable[[str], Any], rest: str) -> Any:
    from nbsafeloader.diagnosis.compare import compare, require_loader  # it imports torch

    options = {}
    if given := _BATCHES_OPTION.search(rest):
        if not (given["count"].isdecimal() and int(given["count"]) > 0):
            raise UsageError("--batches needs a whole number above 0, as in --batches 8.")
        options["batches"], rest = int(given["count"]), rest[: given.start()] + rest[given.end() :]
    if not (expression := rest.strip()):
        raise UsageError("Say what to compare, as in %nbsafeloader compare loader.")
    loader = evaluate(expression)
    try:
        require_loader(loader)
    except TypeError as error:
        raise UsageError(str(error)) from None
    return _show_once(shell, compare(loader, **options))


def _evaluate(shell: Any, local_names: Any, expression: str) -> Any:
    try:
        return eval(expression, shell.user_global_ns, local_names or shell.user_ns)
    except Exception as error:
        why = describe_error(error).splitlines()[0]
        raise UsageError(f"Cannot evaluate {expression}: {why}") from None


def _export(shell: Any, local_names: Any, spawnable: SpawnableMagics, rest: str) -> None:
    from nbsafeloader.spawnable.export import export

    parser = MagicArgumentParser(prog="%nbsafeloader export")
    parser.add_argument("file")
    parser.add_argument("names", nargs="*", default=[])
    parser.add_argument("--force", action="store_true")
    parser.add_argument("--name")
    with contextlib.suppress(Exception):  # as in any magic, what cannot be expanded stays as it is
        rest = DollarFormatter().vformat(rest, (), {**shell.user_ns, **(local_names or {})})
    words = shlex.shlex(rest, posix=True)
    words.whitespace_split, words.escape = True, ""  # a backslash belongs to a Windows path
    try:
        arguments = parser.parse_intermixed_args(list(words))
        path, modules = Path(arguments.file).expanduser(), spawnable.up_to_date_modules()
        if arguments.file in shell.user_ns:
            raise BadRequest(f"Give the file first, as in export job.py {arguments.file}.")
        names = " ".join(arguments.names).replace(",", " ").split()
        roots = modules.roots_to_export(names, arguments.name)
        print(export(modules.history, roots, path, arguments.force))
    except (BadRequest, OSError, ValueError) as error:
        raise UsageError(str(error)) from None
