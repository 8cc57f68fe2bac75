"""Find what a statement uses as it runs, following its calls into the user's own functions.

The main result is the statement's *machine queries*: calls such as os.cpu_count() or os.getenv(),
whose answers may differ where an exported file is imported.
"""

from __future__ import annotations

import ast
import builtins
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafeloader.base.objects import origins, source_index
from nbsafeloader.spawnable import mentions
from nbsafeloader.spawnable.contents import NUMERICAL, Route
from nbsafeloader.spawnable.mentions import Mentions

ANY_VARIABLE = "os.environ"  # stands for variables whose names the code computes
# Counts as a machine query only so that a parser's defaults, which may be real ones, are followed.
COMMAND_LINE = "argparse"
_MOST_FUNCTIONS_FOLLOWED = 20
_RUN_BY_CALLING_A_CLASS = {"__new__", "__init__", "__post_init__", "__call__", "__init_subclass__"}
_TYPES_WITH_A_NAME: tuple[Any, ...] = (type, FunctionType, BuiltinFunctionType, MethodType)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

# What a dotted name such as `os.cpu_count` tells about the code that uses it. These patterns get
# names with their aliases resolved. A name that begins with a dot is an attribute of some value.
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
_RANDOM = re.compile(r"(^|\.)(rand\w*|secrets|uuid\d?|choices?|sample|normal|uniform)(\.|$)")
_HARMLESS_TORCH = re.compile(r"torch\.(device|b?float\d*|half|cuda\.set_device)$")
_HARMLESS_CALLS = re.compile(
    r"""(os\.path|posixpath|ntpath|genericpath|pathlib|glob|json|tomllib|configparser|argparse|base64
      | _?hashlib|math|re|string|functools|itertools|operator|collections|dataclasses|types
      | typing|copy|datetime|urllib\.parse|logging|warnings|importlib|ast|_?io|yaml|toml|dotenv
      | numpy)\.
    | (os|posix|nt)\.(makedirs|mkdir|listdir|scandir|walk|fspath)$
    | time\.(time|strftime)$
    | torch\.(device|tensor|as_tensor|zeros|ones|full|arange|eye|Size|cuda\.set_device)$""",
    re.VERBOSE,
)
_ACTIONS = re.compile(
    r"(^|\.)(write\w*|save\w*|dump|to_(csv|json|pickle|parquet)|unlink|rmdir|rename|fit|train|run"
    r"|upload\w*|download\w*|push\w*|post|execute|input|exec)$"
)


@dataclass
class Uses:
    """What a statement, with the user's functions that it may call, reads, writes and does."""

    names: set[str] = field(default_factory=set)  # globals that it reads
    routes: set[tuple[str, Route]] = field(default_factory=set)  # the parts of them that it reads
    assigned: set[str] = field(default_factory=set)  # globals that its functions may rebind
    written: set[str] = field(default_factory=set)  # those, and the globals that they store into
    machine_queries: set[str] = field(default_factory=set)  # such as "os.cpu_count"
    variables: set[str] = field(default_factory=set)  # of the environment, or other secrets
    # The module and name of each value that it reads from one of the user's modules.
    imported: set[tuple[str, str]] = field(default_factory=set)
    saved: set[str] = field(default_factory=set)  # globals that it gives to torch.save
    is_computation: bool = False  # it loops, draws random numbers, or makes a call that may act
    reads_files: bool = False

    def reads(self, name: str, route: Route) -> bool:
        """Return whether a change to this part of a global could change what is read."""
        return any(n == name and r[: len(route)] == route[: len(r)] for n, r in self.routes)


def find_uses(statement: ast.stmt, namespace: dict[str, Any], definitions: dict[str, Any]) -> Uses:
    """Return a statement's uses. `definitions` has the statement of each definition."""
    return _UsesFinder(namespace, definitions, set()).search(mentions.when_run(statement), False)


class _UsesFinder:
    """Adds up the mentions of a statement, and of each function or method that it may call."""

    def __init__(
        self, namespace: dict[str, Any], definitions: dict[str, Any], followed: set[Any]
    ) -> None:
        self._namespace, self._definitions = namespace, definitions
        self._followed = followed  # functions from the user's files
        self._uses = Uses()
        self._classes: dict[ast.ClassDef, None] = {}
        self._attributes: set[str] = set()
        self._texts: set[str] = set()

    def search(self, first: Mentions, is_called: bool) -> Uses:
        waiting, done = self._add_mentions(first, is_called), set[ast.AST]()
        while waiting := [node for node in (*waiting, *self._methods()) if node not in done]:
            done.update(waiting)
            bodies = map(mentions.when_called, {*waiting})
            waiting = [called for body in bodies for called in self._add_mentions(body, True)]
        if ANY_VARIABLE in self._uses.variables:
            words = {word for text in self._texts for word in re.findall(r"\w+", text)}
            self._uses.variables |= words & os.environ.keys()
        return self._uses

    def _methods(self) -> Iterator[ast.AST]:
        """Yield each method of the classes seen so far whose name has been mentioned."""
        for cls in list(self._classes):
            for member in cls.body:
                if isinstance(member, _FUNCTIONS) and member.name in self._attributes:
                    yield member

    def _add_mentions(self, code: Mentions, is_called: bool) -> list[Any]:
        """Add one piece of code's mentions, and return the functions that it may call."""
        uses = self._uses
        uses.names |= code.names
        uses.routes |= code.routes
        uses.assigned |= code.assigned
        uses.written |= code.assigned | code.stored_into
        uses.saved |= code.saved
        uses.is_computation |= code.opens_for_writing
        self._texts |= code.texts
        if code.tries_an_import:
            uses.machine_queries.add("import")
        for dotted in code.dotted:
            self._attributes.update(dotted.split(".")[1:])
            self._classify(dotted, code, is_called)
        # A loop that queries the machine only searches among devices, folders or variables.
        for loop in code.loops:
            inside = [self._resolve_alias(each, code) for each in mentions.when_run(loop).dotted]
            patterns = _MACHINE, _ENVIRONMENT
            uses.is_computation |= not any(p.search(each) for p in patterns for each in inside)
        for name in code.names & self._namespace.keys():
            self._add_classes(self._namespace[name], is_called=name in code.called)
        found = map(self._definitions.get, code.called)
        return [node for node in found if node and not isinstance(node, ast.ClassDef)]

    def _add_classes(self, value: Any, is_called: bool) -> None:
        """Record the notebook's classes that a value is, or is an instance of, with bases."""
        is_class = issubclass(type(value), type)
        mro = (value if is_class else type(value)).__mro__
        for cls in mro:
            if isinstance(node := self._definitions.get(cls.__name__), ast.ClassDef):
                self._classes[node] = None
                self._uses.names.add(cls.__name__)  # an attribute may be the class's
                if is_called:
                    self._attributes |= _RUN_BY_CALLING_A_CLASS if is_class else {"__call__"}

    def _classify(self, written: str, code: Mentions, is_called: bool) -> None:
        """Classify a dotted name: as a machine query, a secret, a computation or harmless."""
        uses, dotted = self._uses, self._resolve_alias(written, code)
        if _ENVIRONMENT.search(dotted):
            uses.machine_queries.add("os.environ")
            uses.variables |= {key or ANY_VARIABLE for key in code.keys.get(written, ())}
        elif secret := _OTHER_SECRETS.search(dotted):
            uses.machine_queries.add(dotted.lstrip("."))
            uses.variables.add(ANY_VARIABLE if secret[1] == "expandvars" else f"{secret[1]}()")
        elif _MACHINE.search(dotted):
            uses.machine_queries.add(dotted.lstrip("."))
        elif written == "get_ipython":
            uses.is_computation = True
            expanded = os.environ.keys() & re.findall(r"\$\{*(\w+)", " ".join(code.texts))
            if read := expanded | ({ANY_VARIABLE} if "env" in code.texts else set()):
                uses.machine_queries.add("os.environ")
                uses.variables |= read
        elif not (written in self._definitions or self._follow_into_module(dotted, code, written)):
            is_an_action = written in code.calls and not _is_harmless_call(dotted)
            uses.is_computation |= is_an_action or _is_random_or_numerical(dotted, is_called)
            uses.reads_files |= bool(_FILES.search(dotted))
            uses.machine_queries |= {COMMAND_LINE} if dotted == "argparse.ArgumentParser" else set()

    def _follow_into_module(self, dotted: str, code: Mentions, written: str) -> bool:
        """If `dotted` names a function in a module of the user's, add its uses.

        Return whether it does.
        """
        steps = dotted.split(".")
        prefixes = (".".join(steps[:length]) for length in range(len(steps) - 1, 0, -1))
        module = next(filter(origins.is_user_module, prefixes), "__main__")
        namespace = origins.namespace_of(sys.modules[module])
        if module in origins.MAIN_NAMES or origins.is_spawnable_namespace(namespace):
            return False
        value = namespace.get(name := steps[module.count(".") + 1])
        if type(value) is not FunctionType:
            self._uses.imported.add((module, name))
            return False
        if (written in code.calls or written in code.called) and value not in self._followed:
            self._followed.add(value)
            may_follow = len(self._followed) < _MOST_FUNCTIONS_FOLLOWED
            body = source_index.parse_function(value.__code__).body if may_follow else []
            search = _UsesFinder(value.__globals__, {}, self._followed)
            inner = search.search(mentions.when_called(body[0]), True) if body else Uses()
            self._uses.machine_queries |= inner.machine_queries
            self._uses.variables |= inner.variables
            self._uses.imported |= inner.imported | {(value.__module__, n) for n in inner.names}
            self._uses.is_computation |= inner.is_computation or not body
            self._uses.reads_files |= inner.reads_files
        return True

    def _resolve_alias(self, dotted: str, code: Mentions) -> str:
        """Replace an alias at the start of a dotted name by its real name.

        A variable there is removed, which leaves a leading dot.
        """
        first, dot, rest = dotted.partition(".")
        value = self._namespace.get(first) if first not in code.local else None
        if first in code.imports:
            first = code.imports[first]
        elif value is os.environ:
            first = "os.environ"
        elif issubclass(type(value), ModuleType):
            first = str(origins.namespace_of(value).get("__name__"))
        elif first in self._definitions:
            first = ""
        elif issubclass(type(value), _TYPES_WITH_A_NAME):
            first = f"{value.__module__}.{getattr(value, '__name__', first)}"
        elif first in code.local or first in self._namespace:
            first = ""
        return first + dot + rest


def _is_random_or_numerical(dotted: str, is_in_a_function: bool) -> bool:
    """Return whether a name draws random numbers or, inside a function, is a numerical call."""
    is_numerical = origins.is_in_packages(dotted, NUMERICAL) and not _HARMLESS_TORCH.match(dotted)
    return bool(_RANDOM.search(dotted)) or (is_in_a_function and is_numerical)


def _is_harmless_call(dotted: str) -> bool:
    """Return whether an exported file may make this call as it is imported.

    Of a library's functions, only those that are known to be harmless count.
    """
    if _ACTIONS.search(dotted):
        return False
    package, *rest = dotted.split(".")
    if package in ("", "builtins") or _HARMLESS_CALLS.match(dotted):
        return True
    if not rest:
        return hasattr(builtins, package)
    if package in sys.stdlib_module_names or origins.is_in_packages(package, NUMERICAL):
        return False
    return any(part[:1].isupper() for part in rest)  # it builds a config, a client or a tokenizer
