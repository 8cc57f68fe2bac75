"""Choose the fix for a value that has none of its own. Following it must never give wrong data.

What goes with a pickle that has stand-ins in it.

Wrap an object's assignment in `per_worker`, where that plainly gives each worker the same.
"""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePath
from types import CodeType, GeneratorType, ModuleType
from typing import Any

from nbsafeloader.base.errors import GENERAL_FIX, WRITER_FIX, SendProblem
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.objects.object_graph import Route
from nbsafeloader.payload import source_usage
from nbsafeloader.payload.source_usage import Usage, Use
from nbsafeloader.pickling import job_state, placeholders_in_c, problem_paths, source_lines
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.pickling.source_lines import SourceDocument, SourceScope, access_chain, names_in

_MOST_READINGS = 50  # of the source, for one packing
_MOST_LINES = 10
_MAY_WRITE = (
    "It seems to write to a file, which workers would overwrite if each created its own. "
    f"{WRITER_FIX}"
)
_YIELDS_ALL = (
    "The simplest fix is to keep its items in a list. If each process builds its own instead, "
    "with nbsafeloader.per_worker, each yields every item, so give each its own share."
)
_NO_PROXY = (
    "It is a raw C pointer, which per_worker cannot wrap directly. Write a function that creates "
    "it and returns SimpleNamespace(pointer=...), and give that function to "
    "nbsafeloader.per_worker."
)


def describe_problems(
    roots: dict[str, Any], stayed: list[tuple[Any, SendProblem]], unknown: str
) -> list[LocatedProblem]:
    """Findings with their fixes, in the process that has the values themselves."""
    fixes = by_origin(roots, (why for _, why in stayed))
    found = problem_paths.distinct(problem_paths.locate_problems(roots, stayed, unknown))
    return [each.with_fix(fixes.get(each.problem.origin)) for each in found]


def by_origin(
    roots: dict[str, Any], obstacles: Iterable[SendProblem], most: int | None = None
) -> dict[int, str]:
    """A better fix than the general one, where there is one. It looks at `most` objects."""
    wanted = {each.origin: each for each in obstacles if each.origin and each.fix == GENERAL_FIX}
    routes = object_graph.find_routes(roots, set(wanted), most)
    fixes, by_site = {}, dict[object, str]()
    for origin, obstacle in wanted.items():
        route = routes.get(origin)
        if route and type(route[-1][1]).__qualname__ == obstacle.type_name:  # an id may be reused
            site = _site_of(route := problem_paths.trim_to_outermost_object(route))
            if site not in by_site and len(by_site) < _MOST_READINGS:
                by_site[site] = _guarded_fix(route)
            fixes[origin] = by_site.get(site, GENERAL_FIX)
        if fixes.get(origin, GENERAL_FIX) == GENERAL_FIX and obstacle.type_name == "generator":
            fixes[origin] = _YIELDS_ALL
    return fixes


def _site_of(route: Route) -> object:
    """Equal for the items of one container, which the same lines have made."""
    steps = [trail[1] for trail, _ in route]
    return type(route[-1][1]), *(name for form, name in steps if form not in ("key", "[{}]"))


def _guarded_fix(route: Route) -> str:
    try:
        return _fix(route)
    except Exception:  # source that we misread must not stop a start, nor hide the error
        return GENERAL_FIX


def _fix(route: Route) -> str:
    usage = Usage(route)
    if _takes_no_proxy(usage.subject):
        return _NO_PROXY + _listed(usage)
    if source_usage.may_write(usage):
        return _MAY_WRITE + _listed(usage)
    if source_usage.is_stream(type(usage.subject)) and _is_library_object(usage.owner):
        return _list_instead(usage)
    warning = f"{_YIELDS_ALL}\n" * source_usage.is_read_in_sequence(usage)
    if edit := per_worker_edit(usage):
        return warning + edit
    return (
        _YIELDS_ALL if type(usage.subject) is GeneratorType else warning + GENERAL_FIX
    ) + _listed(usage)


def _list_instead(usage: Usage) -> str:
    """The user cannot change how a library reads it."""
    library = type(usage.owner).__module__.partition(".")[0]
    if (code := _users_generator(usage.subject)) is None:
        return f"It is inside an object of {library}. Give {library} a list of the items instead."
    name, place = code.co_name, SourceDocument.of_file(code.co_filename).place(code.co_firstlineno)
    what, example = f"generator {name}()", f"list({name}(...))"
    if not name.isidentifier():
        what, example = "generator expression", "[...] in place of (...)"
    return f"It is your {what} from {place}. Give {library} a list instead: {example}."


def _users_generator(value: Any) -> CodeType | None:
    """A library may have wrapped it in a generator of its own."""
    if type(value) is not GeneratorType or value.gi_frame is None:
        return None
    if origins.is_user_namespace(value.gi_frame.f_globals):
        return value.gi_code
    return next(filter(None, map(_users_generator, value.gi_frame.f_locals.values())), None)


def _listed(usage: Usage) -> str:
    rows = list(dict.fromkeys(map(str, usage.uses)))
    if len(rows) > _MOST_LINES:
        rows[_MOST_LINES - 1 :] = [f"and {len(rows) - _MOST_LINES + 1} more"]
    return "\n  ".join([" These lines use it:", *rows]) if rows else ""


def _is_library_object(owner: Any) -> bool:
    module = type(owner).__module__
    return module not in ("builtins", "types", "functools") and not origins.is_user_module(module)


def _takes_no_proxy(value: Any) -> bool:
    return type(value).__module__ == "_cffi_backend" or type(value).__name__ == "PyCapsule"


_SEARCHED_PARTS = 20_000  # at each start, though most stand-ins are never used


@dataclass(frozen=True)
class PlaceholderInfo:
    fixes: dict[int, str]  # by origin. Only the sender has the values, and all of the source.
    may_go_to_c: bool

    @classmethod
    def on(
        cls, roots: dict[str, Any], stayed: list[tuple[Any, SendProblem]], destination: Destination
    ) -> PlaceholderInfo:
        obstacles = [why for _, why in stayed] if destination.includes_fixes else []
        kinds = {type(value) for value, _ in stayed}
        return cls(
            by_origin(roots, obstacles, _SEARCHED_PARTS),
            any(map(placeholders_in_c.may_be_passed_to_c, kinds)),
        )

    def take(self) -> None:
        job_state.current().fixes.update(self.fixes)
        if self.may_go_to_c:
            placeholders_in_c.start_watching()


# What these methods do to the object is no part of its set-up.
_RUN_LATER = (*source_lines.RUN_BY_WORKERS, "__len__", "__del__")
_PURE_CALLS = ("str", "int", "open", "Path", "pathlib.Path", "os.fspath", "os.path.join")
_LITERALS = (ast.Constant, ast.JoinedStr, ast.FormattedValue, ast.Tuple, ast.List, ast.Dict)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.expr_context)


def per_worker_edit(usage: Usage) -> str | None:
    """None unless one call makes the object, and nothing touches it before a loader does."""
    stores = [use for use in usage.uses if use.is_store]
    if len(stores) != 1 or not (store := stores[0]).is_unconditional:
        return None
    scope = replace(store.scope, owner=usage.owner) if store.class_name else store.scope
    others = [use for use in usage.uses if use is not store]
    if any(use.function_name not in _RUN_LATER or use.scope.node is scope.node for use in others):
        return None
    if scope.value_of(store.node) is not usage.subject or _uses_its_owner(scope, store):
        return None
    match store.statement:
        case ast.Assign([target], ast.Call() as call) | ast.AnnAssign(
            target, _, ast.Call() as call
        ):
            is_made = _names_library_code(scope, call.func) and _has_plain_arguments(scope, call)
            if target is store.node and is_made:
                return _instruction(scope, store.statement, call)
    return None


def _uses_its_owner(scope: SourceScope, store: Use) -> bool:
    """As `self[0]`, `self.tune()` or `tune(self)` does. From there on, that may use the object."""
    later = scope.node.body[scope.node.body.index(store.statement) :]
    nodes = [node for statement in later for node in ast.walk(statement)]
    called = [node.func for node in nodes if type(node) is ast.Call]
    harmless = [node.value for node in nodes if type(node) is ast.Attribute and node not in called]
    owners = (node for node in nodes if getattr(node, "id", "") in (*scope.parameters[:1], "super"))
    return any(node not in harmless for node in owners)


def _names_library_code(scope: SourceScope, node: ast.AST) -> bool:
    """Such as `cv2.VideoCapture`. A function of the user's may read what changes later."""
    *steps, root = access_chain(node)
    value = scope.value_of(root)
    if any(type(step) is not ast.Attribute for step in steps):
        return False
    if issubclass(type(value), ModuleType):
        return not origins.is_user_namespace(origins.namespace_of(value))
    is_definition = object_graph.is_code(value) or type(value) is type(len)
    return is_definition and not origins.is_user_module(value.__module__)


def _has_plain_arguments(scope: SourceScope, call: ast.Call) -> bool:
    """Whether they will mean the same when a worker makes the call."""
    given = [*call.args, *(each.value if each.arg else each for each in call.keywords)]
    return all(_is_plain(scope, each) for each in given)


def _is_plain(scope: SourceScope, node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        is_builtin = name in vars(builtins) and name not in {*scope.locals, *scope.namespace}
        is_pure = name in _PURE_CALLS and (is_builtin or _names_library_code(scope, node.func))
        return is_pure and _has_plain_arguments(scope, node)
    if isinstance(node, ast.Name) and node.id in scope.locals:
        changed = (
            each for line in scope.statements for each in source_lines.targets_changed_by(line.node)
        )
        return node.id not in names_in(part for each in changed for part in access_chain(each)[1:])
    if isinstance(node, ast.Name | ast.Attribute):
        return _names_library_code(scope, node) or _is_constant(scope, node)
    is_simple = isinstance(node, _LITERALS + _OPERATIONS)
    return is_simple and all(_is_plain(scope, part) for part in ast.iter_child_nodes(node))


def _is_constant(scope: SourceScope, node: ast.AST) -> bool:
    kind = type(scope.value_of(node))
    return isinstance(node, ast.Name) and (
        kind in object_graph.SCALAR_TYPES or issubclass(kind, PurePath)
    )


def _instruction(scope: SourceScope, statement: ast.stmt, call: ast.Call) -> str | None:
    """The statement's whole lines, with their indentation and comments."""
    rows = source_lines.byte_lines(scope.text)
    if not scope.document.shows(
        statement.lineno, rows[statement.lineno - 1 : statement.end_lineno]
    ):
        return None
    before = b"".join(rows[statement.lineno - 1 : call.lineno - 1])
    before += rows[call.lineno - 1][: call.col_offset]
    after = b"".join(rows[(call.end_lineno or 0) - 1 : statement.end_lineno])[call.end_col_offset :]
    assigned = names_in([scope.node], (ast.Store, ast.Del))
    named = (each for each in ast.walk(call) if type(each) is ast.Name)
    may_change = (each.id for each in named if each.id in assigned or _is_constant(scope, each))
    defaults = ", ".join(f"{name}={name}" for name in dict.fromkeys(may_change))
    factory = f"{f'lambda {defaults}'.rstrip()}: {ast.get_source_segment(scope.text, call)}"
    code = f"{before.decode()}nbsafeloader.per_worker({factory}){after.decode().rstrip()}"
    heading = f"In {scope.document.place(statement.lineno, statement.end_lineno)}, write:"
    if scope.namespace.get("nbsafeloader") is sys.modules["nbsafeloader"]:
        return f"{heading}\n{code}"
    if (indent := before[: statement.col_offset].decode()).strip():  # as in a one-line `def`
        return f"Run `import nbsafeloader` first. {heading}\n{code}"
    return f"{heading}\n{indent}import nbsafeloader\n{code}"
