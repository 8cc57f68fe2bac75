"""A program becomes source: its files, and a cell to run before each epoch."""

import ast
import functools
import re
import string
import symtable
import sys
import textwrap
from dataclasses import dataclass, field

from .idioms.idiom import Place
from .programs import Access
from .values import VALUES

_FOLDERS = {Place.TARGET: "packages/", Place.MODULE: ""}
_IMPORTS = {"np": "numpy as np", "concurrent": "concurrent.futures"}


@dataclass
class Script:
    dataset: str  # its name in the cells
    cells: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)

    def __str__(self):
        files = (item for item in self.files.items() if item[0].endswith(".py") and item[1])
        blocks = [f"# file {path}\n{text}" for path, text in files]
        for cell in self.cells:
            blocks.append(f"# %%\n{cell}\n# ... and workers read {self.dataset}\n")
        return "\n".join(blocks)


@functools.lru_cache(maxsize=1000)
def render(program, as_workaround=False):
    """In the workaround, all that cells would define is in the user's modules instead."""
    parts = [_PartText(program, part, as_workaround) for part in program.parts]
    script, first_cell = Script(f"rows_{program.tag}"), []
    for part in parts:
        part.write_files(script.files)
        if not part.module:
            first_cell.append(part.source)
    name = f"Rows_{program.tag}"
    definition = _dataset_class(name, parts)
    if program.dataset_place is Place.CELL and not as_workaround:
        first_cell.append(definition)
    else:
        script.files[f"data_{program.tag}.py"] = _with_imports(definition)
        first_cell.append(f"from data_{program.tag} import {name}")
    first_cell.append(f"{script.dataset} = {name}()")
    for epoch in range(program.epochs):
        lines = [f"{script.dataset}.epoch = {epoch}"] if epoch else first_cell
        lines += [line for part in parts for line in part.cell_lines(epoch, script.dataset)]
        script.cells.append(_with_imports("\n".join(lines)).rstrip())
    for path in script.files:
        if path.endswith(".py"):
            script.files[path] = _with_imports(script.files[path])
    return script


def _dataset_class(name, parts):
    lines = dict.fromkeys(line for part in parts for line in part.init_lines().splitlines())
    imports_first = sorted(["self.epoch = 0", *lines], key=lambda x: not x.startswith("import "))
    body = _block("def __init__(self):", imports_first)
    body += "".join(part.method() for part in parts)
    return "".join(part.top_import() for part in parts) + _block(f"class {name}:", [body])


def _block(head, lines):
    body = "\n".join(line.rstrip() for line in lines if line)
    return f"{head}\n{textwrap.indent(body, '    ')}\n"


def _with_imports(source):
    used = set(re.findall(r"(?<![\w.'])([a-z]\w*)\.[A-Za-z_]", source))
    names = sorted(used & {*sys.stdlib_module_names, *_IMPORTS})
    lines = [f"import {_IMPORTS.get(name, name)}\n" for name in names]
    return "".join(line for line in lines if line not in source) + source


def _bound_in(source):
    symbols = symtable.symtable(source, "<idiom>", "exec").get_symbols()
    return {each.get_name() for each in symbols if each.is_assigned()}


def _renamed(source, names):
    """A new name may be dotted, where it is neither defined nor declared."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.Global):
            node.names = [names[name] for name in node.names]
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.name = names.get(node.name, node.name)
    return ast.unparse(tree).replace("\n\n", "\n")


class _PartText:
    """The pieces of source for one part. Its names take a suffix where others could clash."""

    def __init__(self, program, part, as_workaround):
        self.part, self.idiom, self.tag = part, part.idiom, program.tag + part.letter
        self.place = Place.MODULE if as_workaround and part.place is Place.CELL else part.place
        self.package = f"{'my' if self.place is Place.MODULE else 'lib'}_{program.tag}{part.home}"
        self.module = self.package + ".core" * (self.place is Place.PACKAGE)
        self.folder = _FOLDERS.get(self.place, "site-packages/")
        self.path = f"{self.folder}{self.module.replace('.', '/')}.py"
        suffix = "" if part.home == part.letter else f"_{part.letter}"
        self.access = part.access
        if part.place is Place.CELL:
            suffix, self.access = f"_{self.tag}", Access.IMPORT
        if self.place is Place.CELL:
            self.module = ""
        source = self._filled(self.idiom.source)
        self.names = {name: name + suffix for name in _bound_in(source)}
        self.source = _renamed(source, self.names)

    def write_files(self, files):
        files.update({self._filled(name): text for name, text in self.idiom.files})
        if not self.module:
            return
        files[self.path] = f"{files.get(self.path, '')}{self.source}\n"
        installed = [self.path]
        if self.idiom.plugin:
            installed.append(f"{self.folder}plugin_{self.tag}.py")
            files[installed[-1]] = self._outside(self.idiom.plugin) + "\n"
        if self.place is Place.PACKAGE:
            files[f"{self.folder}{self.package}/__init__.py"] = ""
        if self.place is Place.TARGET:
            info = f"{self.folder}{self.package}-1.0.dist-info"
            files[f"{info}/METADATA"] = (
                f"Metadata-Version: 2.1\nName: {self.package}\nVersion: 1.0\n"
            )
            files[f"{info}/INSTALLER"] = "pip\n"
            listed = "".join(f"{path.removeprefix(self.folder)},,\n" for path in installed)
            files[f"{info}/RECORD"] = files.get(f"{info}/RECORD", "") + listed

    def top_import(self):
        if self.access is Access.FROM_IMPORT:
            return f"from {self.module} import {self.names['observe']} as observe_{self.tag}\n"
        is_at_top = self.module and self.access in (Access.IMPORT, Access.ATTRIBUTE)
        return f"import {self.module}\n" if is_at_top else ""

    def init_lines(self):
        lines = [f"held = {self.idiom.held}"] if self.idiom.held else []
        if self.access is Access.ATTRIBUTE:
            lines.append(f"self.observe_{self.part.letter} = observe")
        return self._in_method("\n".join(lines))

    def method(self):
        lines, observe = [], self.names["observe"]
        for step in self.part.steps:
            if step.in_workers:
                change = self._in_method(step.change, step.number)
                lines.append(_block(f"if self.epoch == {step.epoch} and index == 0:", [change]))
        if lines and not self.module:
            lines.insert(0, f"global {', '.join(sorted(self.names.values()))}")
        if self.access is Access.LATE_IMPORT:
            lines.append(f"import {self.module}")
        function = {
            Access.FROM_IMPORT: f"observe_{self.tag}",
            Access.ATTRIBUTE: f"self.observe_{self.part.letter}",
            Access.IMPORTLIB: f"importlib.import_module('{self.module}').{observe}",
        }.get(self.access, f"{self.module}.{observe}".lstrip("."))
        argument = f"self.held_{self.part.letter}" if self.idiom.held else ""
        lines.append(f"return {function}({argument})")
        return _block(f"def get_{self.part.letter}(self, index):", lines)

    def cell_lines(self, epoch, dataset):
        for step in self.part.steps:
            if step.epoch != epoch or step.in_workers:
                continue
            if step.change is None:
                yield f"preview_{self.part.letter} = {dataset}.get_{self.part.letter}(1)"
            else:
                yield self._outside(step.change, step.number, dataset)

    def _in_method(self, text, number=1):
        code = self._outside(text, number, "self")
        is_at_top = self.top_import().startswith("import")
        return code.removeprefix(f"import {self.module}\n") if is_at_top else code

    def _outside(self, text, number=1, dataset=None):
        """Code that uses the idiom's names from outside its module."""
        source = self._filled(text, number)
        names = {name: f"{name}_{self.tag}_{number}" for name in _bound_in(source)}
        names |= {old: f"{self.module}.{new}".lstrip(".") for old, new in self.names.items()}
        code = _renamed(source, names | {"held": f"{dataset}.held_{self.part.letter}"})
        is_used = self.module and re.search(rf"\b{self.module}\.(?!py\b)", code)
        return f"import {self.module}\n{code}" if is_used else code

    def _filled(self, text, number=1):
        value = string.Template(VALUES[self.part.value])
        return string.Template(textwrap.dedent(text)).substitute(
            default="None" if self.part.starts_as_none else f"({value.substitute(number=1)})",
            value=f"({value.substitute(number=number)})",
            number=number,
            tag=self.tag,
            file=self.path,
            plugin=f"plugin_{self.tag}",
        )
