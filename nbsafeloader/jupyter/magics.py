"""%nbsafeloader and its commands."""

from __future__ import annotations

import functools
import inspect
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import MagicArgumentParser

from nbsafeloader.base.errors import describe
from nbsafeloader.cells.spawnable import BadRequest, SpawnableModules
from nbsafeloader.diagnosis.check import check_named


@magics_class
class Commands(Magics):
    def __init__(self, shell: Any, modules: SpawnableModules) -> None:
        super().__init__(shell)
        self._modules = modules

    @no_var_expand
    @line_magic
    def nbsafeloader(self, line: str) -> Any:
        """Look at workers and at what they are sent.

        %nbsafeloader status
            Show a live panel of loaders, workers and ranks.
        %nbsafeloader check EXPR
            List what in EXPR cannot be sent to a worker, and its largest parts.
        %nbsafeloader compare EXPR
            Load a few batches of the DataLoader EXPR in workers and here, and list what differs.
        %nbsafeloader export FILE [--force] [--name MODULE]
            Write the %%spawnable definitions, with all that they need, as a Python file.
        """
        command, *rest = line.split(maxsplit=1) or ["help"]
        export = functools.partial(_export, self._modules)
        commands: dict[str, Callable[[Any, str], Any]] = {
            "status": _status,
            "check": _check,
            "compare": _compare,
            "export": export,
        }
        if command in ("help", "-h", "--help"):
            return print(inspect.getdoc(Commands.nbsafeloader))
        if command not in commands:
            raise UsageError(f"Unknown command {command!r}. Choose from: {', '.join(commands)}.")
        return commands[command](self.shell, "".join(rest).strip())


def _status(_shell: Any, rest: str) -> None:
    from IPython.display import display

    from nbsafeloader.jupyter.panel import dashboard  # ipywidgets is slow to import

    if rest and not rest.startswith("#"):
        raise UsageError("%nbsafeloader status takes no arguments.")
    display(dashboard())


def _check(shell: Any, expression: str) -> Any:
    if not expression:
        raise UsageError("Say what to check, as in %nbsafeloader check dataset.")
    return check_named(_evaluate(shell, expression, NameError, SyntaxError), expression)


def _compare(shell: Any, expression: str) -> None:
    from IPython.display import display

    from nbsafeloader.diagnosis.compare import compare, require_loader  # it imports torch

    if not expression:
        raise UsageError("Say what to compare, as in %nbsafeloader compare loader.")
    loader = _evaluate(shell, expression, Exception)
    try:
        require_loader(loader)
    except TypeError as error:
        raise UsageError(str(error)) from None
    display(compare(loader))  # it shows wherever in the cell the line is


def _evaluate(shell: Any, expression: str, *in_one_line: type[Exception]) -> Any:
    try:
        return shell.ev(expression)
    except in_one_line as error:
        why = describe(error).splitlines()[0]
        raise UsageError(f"Cannot evaluate {expression}: {why}") from None


def _export(modules: SpawnableModules, shell: Any, rest: str) -> None:
    parser = MagicArgumentParser(prog="%nbsafeloader export")
    parser.add_argument("file")
    parser.add_argument("--force", action="store_true")
    parser.add_argument("--name")
    words = shlex.shlex(shell.var_expand(rest), posix=True)
    words.whitespace_split, words.escape = True, ""  # a backslash belongs to a Windows path
    try:
        arguments = parser.parse_args(list(words))
        path = Path(arguments.file).expanduser()
        written = modules.export(path, arguments.name, arguments.force)
    except (BadRequest, OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    print("Wrote", ", ".join(map(str, written)))
