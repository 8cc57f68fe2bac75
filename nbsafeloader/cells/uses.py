"""What a statement uses as it runs, together with the notebook's functions that it calls."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafeloader.cells import mentions
from nbsafeloader.cells.contents import NUMERICAL, Route
from nbsafeloader.cells.mentions import Mentions
from nbsafeloader.objects import names, origins

ANY_VARIABLE = "os.environ"  # stands for variables whose names the code works out

# Each pattern is searched for in a dotted name, with aliases of modules resolved.
_ENVIRONMENT = re.compile(r"(^|\.)(environb?|getenvb?)(\.|$)")
_OTHER_SECRETS = re.compile(
    r"\b(expandvars|dotenv_values|getpass|userdata\.get|get_password|get_secret|get_token)$"
)
_MACHINE = re.compile(
    r"""^(platform|psutil|torch\.version)\. | ^(sys\.(platform|modules)|os\.(name|uname))\b
    | ^torch\.(cuda|xpu|mps|accelerator|backends\.\w+)\.(is_|get_|current_|device_count|mem_get)
    | ^accelerate\.Accelerator$
    | (^|\.)(
        (process_)?cpu_count | sched_getaffinity | get_num_threads | is_available | device_count
      | get_rank | get_world_size | gethostname | getfqdn | getuser | getlogin | getcwd | cwd
      | home | expanduser | gettempdir | which | disk_usage | find_spec
      | exists | is_?dir | is_?file
    )$""",
    re.VERBOSE,
)
_FILES = re.compile(r"(^|\.)(open|load\w*|read\w*|r?glob|listdir|iterdir|scandir|walk)$")
_CHANCE = re.compile(r"(^|\.)(rand\w*|secrets|uuid\d?|choices?|sample|normal|uniform)(\.|$)")
_HARMLESS_TORCH = re.compile(r"torch\.(device|b?float\d*|half|cuda\.set_device)$")
_ON_CALLING_A_CLASS = {"__new__", "__init__", "__post_init__", "__call__", "__init_subclass__"}
_NAMED: tuple[Any, ...] = (type, FunctionType, BuiltinFunctionType, MethodType)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class Uses:
    names: set[str] = field(default_factory=set)  # globals that it reads
    routes: set[tuple[str, Route]] = field(default_factory=set)  # the parts of them that it reads
    assigned: set[str] = field(default_factory=set)  # globals that its functions may rebind
    questions: set[str] = field(default_factory=set)  # such as "os.cpu_count"
    variables: set[str] = field(default_factory=set)  # of the environment, or other secrets
    is_computation: bool = False  # it loops, draws random numbers, or calls numerical code
    reads_files: bool = False

    def reads(self, name: str, route: Route) -> bool:
        """Whether a change to this part of a global could change what it reads."""
        return any(n == name and r[: len(route)] == route[: len(r)] for n, r in self.routes)


def of(statement: ast.stmt, namespace: dict[str, Any], definitions: dict[str, Any]) -> Uses:
    """`definitions` has the `def` or `class` statement of each name that one has bound."""
    return _Search(namespace, definitions).search(statement)


class _Search:
    def __init__(self, namespace: dict[str, Any], definitions: dict[str, Any]) -> None:
        self._namespace, self._definitions = namespace, definitions
        self._uses = Uses()
        self._classes: dict[ast.ClassDef, None] = {}
        self._attributes: set[str] = set()
        self._texts: set[str] = set()

    def search(self, statement: ast.stmt) -> Uses:
        waiting = self._take_in(mentions.on_running(statement), is_called=False)
        done: set[ast.AST] = set()
        while waiting := [node for node in (*waiting, *self._methods()) if node not in done]:
            done.update(waiting)
            waiting = [
                f for node in {*waiting} for f in self._take_in(mentions.on_calling(node), True)
            ]
        if ANY_VARIABLE in self._uses.variables:
            words = {word for text in self._texts for word in re.findall(r"\w+", text)}
            self._uses.variables |= words & os.environ.keys()
        return self._uses

    def _methods(self) -> Iterator[ast.AST]:
        for cls in list(self._classes):
            for member in cls.body:
                if isinstance(member, _FUNCTIONS) and member.name in self._attributes:
                    yield member

    def _take_in(self, code: Mentions, is_called: bool) -> list[Any]:
        """Returns the functions that it may call."""
        uses = self._uses
        uses.names |= code.names
        uses.routes |= code.routes
        uses.assigned |= code.assigned
        self._texts |= code.texts
        if code.tries_an_import:
            uses.questions.add("import")
        for dotted in code.dotted:
            self._attributes.update(dotted.split(".")[1:])
            self._judge(dotted, code, is_called)
        for loop in code.loops:  # one that asks is a search among devices, folders or variables
            inside = map(self._resolved, mentions.on_running(loop).dotted)
            uses.is_computation |= not any(
                _MACHINE.search(d) or _ENVIRONMENT.search(d) for d in inside
            )
        for name in code.names & self._namespace.keys():
            self._note_classes(self._namespace[name], is_called=name in code.called)
        found = map(self._definitions.get, code.called)
        return [node for node in found if node and not isinstance(node, ast.ClassDef)]

    def _note_classes(self, value: Any, is_called: bool) -> None:
        is_class = issubclass(type(value), type)
        lineage = (value if is_class else type(value)).__mro__
        for cls in lineage:
            if isinstance(node := self._definitions.get(cls.__name__), ast.ClassDef):
                self._classes[node] = None
                self._uses.names.add(cls.__name__)  # an attribute may be the class's
                if is_called:
                    self._attributes |= _ON_CALLING_A_CLASS if is_class else {"__call__"}

    def _judge(self, written: str, code: Mentions, is_called: bool) -> None:
        uses, dotted = self._uses, self._resolved(written)
        if _ENVIRONMENT.search(dotted):
            uses.questions.add("os.environ")
            uses.variables |= {key or ANY_VARIABLE for key in code.keys.get(written, ())}
        elif secret := _OTHER_SECRETS.search(dotted):
            uses.questions.add(dotted)
            uses.variables.add(ANY_VARIABLE if secret[1] == "expandvars" else f"{secret[1]}()")
        elif _MACHINE.search(dotted):
            uses.questions.add(dotted.lstrip("."))
        elif dotted == "get_ipython":
            uses.is_computation = True
            expanded = os.environ.keys() & re.findall(r"\$\{*(\w+)", " ".join(code.texts))
            if read := expanded | ({ANY_VARIABLE} if "env" in code.texts else set()):
                uses.questions.add("os.environ")
                uses.variables |= read
        else:
            is_numerical = origins.within(dotted, NUMERICAL) and not _HARMLESS_TORCH.match(dotted)
            uses.is_computation |= bool(_CHANCE.search(dotted)) or (is_called and is_numerical)
            uses.reads_files |= bool(_FILES.search(dotted))
            self._judge_imported_function(dotted)

    def _judge_imported_function(self, dotted: str) -> None:
        """One from the user's own files, by the names that it mentions."""
        module, _, name = dotted.rpartition(".")
        if module in origins.MAIN_NAMES or not origins.is_user_module(module):
            return
        function = origins.look_up(module, name)
        if type(function) is FunctionType and function.__globals__ is not self._namespace:
            mentioned = names.used_by(function.__code__).mentioned
            self._uses.questions.update(filter(_MACHINE.search, mentioned))
            if any(map(_ENVIRONMENT.search, mentioned)):
                self._uses.questions.add("os.environ")
                self._uses.variables.add(ANY_VARIABLE)
                self._texts.update(
                    each for each in function.__code__.co_consts if type(each) is str
                )

    def _resolved(self, dotted: str) -> str:
        first, dot, rest = dotted.partition(".")
        value = self._namespace.get(first)
        if value is os.environ:
            first = "os.environ"
        elif issubclass(type(value), ModuleType):
            first = str(origins.namespace_of(value).get("__name__"))
        elif first != "get_ipython" and type(value) in _NAMED:
            first = f"{value.__module__}.{getattr(value, '__name__', first)}"
        return first + dot + rest
