"""`%%spawnable` and `%spawnable`, and the hooks that report each cell and statement to spawnable/.

`%%spawnable` rarely runs as a magic. An input transformer turns its header into a comment, so the
cell runs as a plain one, and `after_cell` then moves what the cell defined.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
import threading
import traceback
from typing import Any, NamedTuple

from IPython.core import magic_arguments
from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from nbsafeloader.base import concurrency
from nbsafeloader.base.objects import source_index
from nbsafeloader.base.objects.source_index import SPAWNABLE_COMMENT
from nbsafeloader.base.patches import Patches
from nbsafeloader.spawnable.history import CellStart
from nbsafeloader.spawnable.modules import DEFAULT_MODULE, BadRequest, SpawnableModules

_WRAPPING_MAGICS = re.compile(r"^[ \t]*%%(?:time|capture)\b.*\n", re.MULTILINE)
_HEADER = re.compile(r"\s*%%spawnable(?:[ \t]+([^\r\n]*))?(?:\r?\n|\r|$)")


def _asks_for_help(line: str) -> bool:
    return not {"-h", "--help"}.isdisjoint(line.partition("#")[0].split())


class _RunningCell(NamedTuple):
    source: str
    start: CellStart | None  # None for the cell that loads the extension
    module: str | None  # the one that its %%spawnable header asks for


@magics_class
class SpawnableMagics(Magics):
    """The magic and its hooks, from `%load_ext` until `%unload_ext`."""

    def __init__(self, shell: Any, modules: SpawnableModules) -> None:
        super().__init__(shell)
        self._shell, self._modules = shell, modules
        self._per_thread = threading.local()

    @property
    def _running_cells(self) -> list[_RunningCell]:
        """The cells that this thread is running, innermost last.

        Cells may nest, and those of a subshell run on another thread beside the notebook's.
        """
        running: list[_RunningCell] = vars(self._per_thread).setdefault("cells", [])
        return running

    def attach(self, patches: Patches) -> None:
        """Install the hooks, and record the cells that have run already."""
        # First in line, so that the rest of the cell is cleaned up as a plain cell is.
        self._shell.input_transformers_cleanup.insert(0, self._comment_out_header)
        patches.callback(
            lambda: self._shell.input_transformers_cleanup.remove(self._comment_out_header)
        )
        history = self._shell.history_manager.input_hist_raw
        self._modules.history.record_earlier_cells([self._read_cell(cell)[0] for cell in history])
        patches.wrap("IPython.core.compilerop:CachingCompiler.__call__", self._on_compile)
        patches.wrap("IPython:InteractiveShell.safe_execfile", self._on_run_file)
        patches.wrap("subprocess:Popen.__init__", self._before_subprocess)
        patches.callback(self._modules.files.leave_search_path)
        self._modules.update_all()
        if any(frame.f_code.co_name == "run_cell_async" for frame, _ in traceback.walk_stack(None)):
            self._running_cells.append(_RunningCell(self._read_cell(history[-1])[0], None, None))

    @no_var_expand
    @magic_arguments.magic_arguments()
    @magic_arguments.argument("names", nargs="*", metavar="NAME", help="definitions to move")
    @magic_arguments.argument(
        "--name",
        default=DEFAULT_MODULE,
        metavar="MODULE",
        help="the module to put them in (default: %(default)s)",
    )
    @line_cell_magic
    def spawnable(self, line: str, cell: str | None = None) -> Any:
        """Make classes and functions importable by name, from a module in a temp folder.

        %%spawnable runs the cell as usual, and moves all that it defines.
        %spawnable NAME... moves definitions from other cells.

        Plain pickle, torch.save and subprocesses can then find them. DataLoader workers and
        mp.spawn do not need this.
        """
        if _asks_for_help(line):
            return print(self.spawnable.parser.format_help())
        module, names = self._parse_arguments(line, is_cell=cell is not None)
        if cell is not None:
            return self._run_nested(cell, module)
        try:
            self.up_to_date_modules().move(names, module)
        except BadRequest as refusal:
            raise UsageError(str(refusal)) from None
        return None

    def up_to_date_modules(self) -> SpawnableModules:
        """Return the modules, having recorded what the running cell has defined so far."""
        for source, start, _ in self._running_cells[-1:]:
            self._modules.history.record_cell(source, start, succeeded=True)
        return self._modules

    def before_cell(self, info: Any) -> None:
        source, module = self._read_cell(info.raw_cell)
        self._running_cells.append(_RunningCell(source, self._modules.before_cell(source), module))

    def after_cell(self, result: Any) -> None:
        if self._running_cells:
            succeeded = bool(result and result.success)
            self._modules.after_cell(*self._running_cells.pop(), succeeded=succeeded)

    def _read_cell(self, raw_cell: str) -> tuple[str, str | None]:
        """Return the cell as plain Python, and the module that its header asks for."""
        bare = _WRAPPING_MAGICS.sub("", raw_cell)
        try:
            return self._shell.transform_cell(bare), self._module_asked_for(bare)
        except Exception:  # IPython reports it when it runs the cell
            return "", None

    def _parse_arguments(self, line: str, is_cell: bool) -> tuple[str, list[str]]:
        """Return the module and the names that the magic's arguments give."""
        arguments = magic_arguments.parse_argstring(self.spawnable, line.partition("#")[0])
        module = arguments.name.strip("'\"")
        names = " ".join(arguments.names).replace(",", " ").split()
        if is_cell and names:
            raise UsageError(f"%%spawnable takes no names. Did you mean --name {names[0]}?")
        if not is_cell and not names:
            raise UsageError("Name what to move, as in %spawnable MyDataset, or use %%spawnable.")
        try:
            self._modules.check_name(module)
        except BadRequest as refusal:
            raise UsageError(str(refusal)) from None
        return module, names

    def _module_asked_for(self, raw_cell: str) -> str | None:
        if header := _HEADER.match(raw_cell):
            try:
                return self._parse_arguments(header[1] or "", is_cell=True)[0]
            except (UsageError, ValueError):
                return None  # the header stays, so the magic runs and reports it
        return None

    def _comment_out_header(self, lines: list[str]) -> list[str]:
        """Replace a valid `%%spawnable` header by a comment.

        The cell is then a plain one, in which `await` and tracebacks work as usual.
        """
        text = "".join(lines)
        if (header := _HEADER.match(text)) and _asks_for_help(header[1] or ""):
            return ["%spawnable --help\n"]  # IPython refuses a cell magic that has no body
        if not header or self._module_asked_for(text) is None:
            return lines
        body = text[header.end() :]
        if body.lstrip().startswith("%%"):  # another cell magic, which must come first
            return body.splitlines(keepends=True)
        above = len(f"{text[: len(text) - len(body.lstrip())]}.".splitlines()) - 1
        # IPython's other clean-ups go by the first line, so they must see the body alone.
        cleaned: str = self._shell.input_transformer_manager.transform_cell(body)
        return [SPAWNABLE_COMMENT, *["\n"] * (above - 1), *cleaned.splitlines(keepends=True)]

    def _run_nested(self, cell: str, module: str) -> Any:
        """Run a cell that came through `run_cell_magic`, and so had no header to replace."""
        shell, source = self._shell, self._shell.transform_cell(cell)
        filename = shell.compile.cache(source, shell.execution_count, raw_code=cell)
        tree = shell.compile.ast_parse(source, filename)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        start, succeeded = self._modules.before_cell(source), False
        try:
            for node in tree.body:
                exec(shell.compile(ast.Module([node], []), filename, "exec"), shell.user_ns)
            shown = last and eval(
                shell.compile(ast.Expression(last.value), filename, "eval"), shell.user_ns
            )
            succeeded = True
        finally:
            self._modules.after_cell(source, start, module, succeeded)
        return shown

    def _on_compile(
        self, original: Any, compiler: Any, tree: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Report a statement to `Provenance`. IPython compiles each just before it runs."""
        code = original(compiler, tree, *args, **kwargs)
        is_from_a_cell = isinstance(tree, ast.Module | ast.Interactive) and self._running_cells
        if is_from_a_cell and concurrency.is_main_thread():
            self._modules.history.provenance.begin(tree.body)
        return code

    def _on_run_file(self, original: Any, shell: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        """Report the statements of a file to `Provenance`, as `%run` keeps its globals."""
        __tracebackhide__ = True
        if self._running_cells and concurrency.is_main_thread():
            linecache.checkcache(name := os.path.abspath(file))
            tree = source_index.parse(source_index.text_of(name))
            self._modules.history.provenance.begin(tree.body)
        return original(shell, file, *args, **kwargs)

    def _before_subprocess(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Rewrite the modules' files, so a subprocess sees the running cell's changes."""
        if self._modules.roots and concurrency.is_main_thread():
            self._modules.update_all()
        original(*args, **kwargs)
