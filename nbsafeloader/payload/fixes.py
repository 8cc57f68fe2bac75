"""Write the advice for a value that cannot be sent, if its reducer gave only the general fix.

The best advice is an edit to paste, which wraps the value's assignment in `per_worker`. Following
the advice must never give wrong data, so any doubt gives words instead of an edit. This runs in the
sender, which alone has the values and all of the user's source.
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

from nbsafeloader.base.errors import GENERAL_FIX, WRITER_FIX, SendProblem, format_listing
from nbsafeloader.base.objects import object_graph, origins, source_index
from nbsafeloader.base.objects.object_graph import Route
from nbsafeloader.base.objects.source_index import SourceDocument
from nbsafeloader.payload import source_usage
from nbsafeloader.payload.source_usage import Usage, Use
from nbsafeloader.pickling import job_state, placeholders_in_c, problem_paths, source_lines
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.pickling.source_lines import (
    SourceScope,
    access_chain,
    targets_changed_by,
    variables_in,
)

_SEARCHED_PARTS = 20_000  # at each start, though most placeholders are never used
_MOST_READINGS = 50  # of the source, for one payload
_MAY_WRITE = (
    "It seems to write to a file, which workers would overwrite if each created its own. "
    f"{WRITER_FIX}"
)
_YIELDS_ALL = (
    "The simplest fix is to keep its items in a list. If each process builds its own instead, "
    "with nbsafeloader.per_worker, each yields every item, so give each its own share."
)
_RAW_POINTER = (
    "It is a raw C pointer, which per_worker cannot wrap directly. Write a function that creates "
    "it and returns SimpleNamespace(pointer=...), and give that function to "
    "nbsafeloader.per_worker."
)
# What these methods of a dataset do to an object is no part of that object's set-up.
_METHODS_AFTER_SET_UP = (*source_lines.RUN_BY_WORKERS, "__len__", "__del__")
_PURE_CALLS = ("str", "int", "open", "Path", "pathlib.Path", "os.fspath", "os.path.join")
_LITERALS = (ast.Constant, ast.JoinedStr, ast.FormattedValue, ast.Tuple, ast.List, ast.Dict)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.expr_context)


@dataclass(frozen=True)
class PlaceholderInfo:
    """What a child is told about the placeholders in a pickle, to report it if one is used."""

    fixes: dict[int, str]  # by `SendProblem.origin`
    may_be_passed_to_c: bool

    @classmethod
    def collect(
        cls,
        roots: dict[str, Any],
        problems: list[tuple[Any, SendProblem]],
        destination: Destination,
    ) -> PlaceholderInfo:
        """In the sender, gather it from each value that became a placeholder, and its problem."""
        needing_fixes = [problem for _, problem in problems] if destination.includes_fixes else []
        kinds = {type(value) for value, _ in problems}
        return cls(
            by_origin(roots, needing_fixes, _SEARCHED_PARTS),
            any(map(placeholders_in_c.may_be_passed_to_c, kinds)),
        )

    def apply(self) -> None:
        """In the child, record the fixes, and watch for C code that rejects a placeholder."""
        job_state.current().fixes.update(self.fixes)
        if self.may_be_passed_to_c:
            placeholders_in_c.start_watching()


def describe_problems(
    roots: dict[str, Any], problems: list[tuple[Any, SendProblem]], unknown_path: str = ""
) -> list[LocatedProblem]:
    """Return each problem with its path from `roots` and its fix, for showing to the user."""
    fixes = by_origin(roots, (problem for _, problem in problems))
    found = problem_paths.distinct(problem_paths.locate_problems(roots, problems, unknown_path))
    return [each.with_fix(fixes.get(each.problem.origin)) for each in found]


def by_origin(
    roots: dict[str, Any], problems: Iterable[SendProblem], max_objects: int | None = None
) -> dict[int, str]:
    """Return fixes for the problems that have only the general one, by `SendProblem.origin`.

    An origin is the id of the value. The search for the values stops after `max_objects` objects.
    """
    wanted = {each.origin: each for each in problems if each.origin and each.fix == GENERAL_FIX}
    routes = object_graph.find_routes(roots, set(wanted), max_objects)
    fixes, by_site = {}, dict[object, str]()
    for origin, problem in wanted.items():
        route = routes.get(origin)
        if route and type(route[-1][1]).__qualname__ == problem.type_name:  # an id may be reused
            site = _site_of(route := problem_paths.trim_to_outermost_object(route))
            if site not in by_site and len(by_site) < _MOST_READINGS:
                by_site[site] = _fix_or_general(route)
            fixes[origin] = by_site.get(site, GENERAL_FIX)
        if fixes.get(origin, GENERAL_FIX) == GENERAL_FIX and problem.type_name == "generator":
            fixes[origin] = _YIELDS_ALL
    return fixes


def _site_of(route: Route) -> object:
    """Return a key that is equal for the items of one container, which the same lines have made."""
    steps = [trail[1] for trail, _ in route]
    return type(route[-1][1]), *(name for form, name in steps if form not in ("key", "[{}]"))


def _fix_or_general(route: Route) -> str:
    try:
        return _choose_fix(route)
    except Exception:  # source that we misread must not stop a start, nor hide the error
        return GENERAL_FIX


def _choose_fix(route: Route) -> str:
    """Return the advice for the object at the end of `route`."""
    usage = Usage(route)
    if _is_raw_pointer(usage.subject):
        return _RAW_POINTER + _list_uses(usage)
    if source_usage.may_write(usage):
        return _MAY_WRITE + _list_uses(usage)
    if source_usage.is_stream(type(usage.subject)) and _is_library_object(usage.owner):
        return _advise_a_list(usage)
    warning = f"{_YIELDS_ALL}\n" * source_usage.is_read_in_sequence(usage)
    if edit := _per_worker_edit(usage):
        return warning + edit
    is_generator = type(usage.subject) is GeneratorType
    return (_YIELDS_ALL if is_generator else warning + GENERAL_FIX) + _list_uses(usage)


def _advise_a_list(usage: Usage) -> str:
    """Advise on a stream inside a library's object. The user cannot change how that is read."""
    library = type(usage.owner).__module__.partition(".")[0]
    if (code := _users_generator(usage.subject)) is None:
        return f"It is inside an object of {library}. Give {library} a list of the items instead."
    name, place = code.co_name, SourceDocument.of_file(code.co_filename).place(code.co_firstlineno)
    what, example = f"generator {name}()", f"list({name}(...))"
    if not name.isidentifier():
        what, example = "generator expression", "[...] in place of (...)"
    return f"It is your {what} from {place}. Give {library} a list instead: {example}."


def _users_generator(value: Any) -> CodeType | None:
    """Return the code of the user's generator in `value`. A library may have wrapped it."""
    if type(value) is not GeneratorType or value.gi_frame is None:
        return None
    if origins.is_user_namespace(value.gi_frame.f_globals):
        return value.gi_code
    return next(filter(None, map(_users_generator, value.gi_frame.f_locals.values())), None)


def _list_uses(usage: Usage) -> str:
    _heading, _, rows = format_listing("", map(str, usage.uses)).partition("\n")
    return f" These lines use it:\n{rows}" if rows else ""


def _is_library_object(owner: Any) -> bool:
    module = type(owner).__module__
    return module not in ("builtins", "types", "functools") and not origins.is_user_module(module)


def _is_raw_pointer(value: Any) -> bool:
    return type(value).__module__ == "_cffi_backend" or type(value).__name__ == "PyCapsule"


# The edit that wraps an assignment in per_worker


def _per_worker_edit(usage: Usage) -> str | None:
    """Return the edit, if it plainly gives each worker the same object, or else None.

    One call of a library must make the object, and nothing may touch it before a loader does.
    """
    stores = [use for use in usage.uses if use.is_store]
    if len(stores) != 1 or not (store := stores[0]).is_unconditional:
        return None
    scope = replace(store.scope, owner=usage.owner) if store.class_name else store.scope
    others = [use for use in usage.uses if use is not store]
    if any(
        use.function_name not in _METHODS_AFTER_SET_UP or use.scope.node is scope.node
        for use in others
    ):
        return None
    if scope.value_of(store.node) is not usage.subject or _uses_its_owner(scope, store):
        return None
    match store.statement:
        case ast.Assign([target], ast.Call() as call) | ast.AnnAssign(
            target, _, ast.Call() as call
        ):
            is_made = _names_library_code(scope, call.func) and _has_stable_arguments(scope, call)
            if target is store.node and is_made:
                return _format_edit(scope, store.statement, call)
    return None


def _uses_its_owner(scope: SourceScope, store: Use) -> bool:
    """Whether the method uses `self` after the assignment, in a way that may touch the object.

    Examples are `self[0]`, `self.tune()` and `tune(self)`.
    """
    later = scope.node.body[scope.node.body.index(store.statement) :]
    nodes = [node for statement in later for node in ast.walk(statement)]
    called = [node.func for node in nodes if type(node) is ast.Call]
    harmless = [node.value for node in nodes if type(node) is ast.Attribute and node not in called]
    owners = (node for node in nodes if getattr(node, "id", "") in (*scope.parameters[:1], "super"))
    return any(node not in harmless for node in owners)


def _names_library_code(scope: SourceScope, node: ast.AST) -> bool:
    """Whether `node` is a name from a library, such as `cv2.VideoCapture`.

    A function of the user's does not count, since it may read something that changes later.
    """
    *steps, root = access_chain(node)
    value = scope.value_of(root)
    if any(type(step) is not ast.Attribute for step in steps):
        return False
    if issubclass(type(value), ModuleType):
        return not origins.is_user_namespace(origins.namespace_of(value))
    is_definition = object_graph.is_code(value) or type(value) is type(len)
    return is_definition and not origins.is_user_module(value.__module__)


def _has_stable_arguments(scope: SourceScope, call: ast.Call) -> bool:
    """Whether the arguments of `call` will mean the same when a worker makes that call."""
    given = [*call.args, *(each.value if each.arg else each for each in call.keywords)]
    return all(_is_stable(scope, each) for each in given)


def _is_stable(scope: SourceScope, node: ast.AST) -> bool:
    """Whether the expression `node` will have the same value when a worker evaluates it."""
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        is_builtin = name in vars(builtins) and name not in {*scope.locals, *scope.namespace}
        is_pure = name in _PURE_CALLS and (is_builtin or _names_library_code(scope, node.func))
        return is_pure and _has_stable_arguments(scope, node)
    if isinstance(node, ast.Name) and node.id in scope.locals:
        changed = (each for line in scope.statements for each in targets_changed_by(line.node))
        holders = (part for each in changed for part in access_chain(each)[1:])
        return node.id not in variables_in(holders)
    if isinstance(node, ast.Name | ast.Attribute):
        return _names_library_code(scope, node) or _is_constant(scope, node)
    is_simple = isinstance(node, _LITERALS + _OPERATIONS)
    return is_simple and all(_is_stable(scope, part) for part in ast.iter_child_nodes(node))


def _is_constant(scope: SourceScope, node: ast.AST) -> bool:
    """Whether `node` is a name whose value is a number, a text, None or a path."""
    kind = type(scope.value_of(node))
    is_immutable = kind in object_graph.SCALAR_TYPES or issubclass(kind, PurePath)
    return isinstance(node, ast.Name) and is_immutable


def _format_edit(scope: SourceScope, statement: ast.stmt, call: ast.Call) -> str | None:
    """Return the statement's whole lines, with indentation and comments, and `call` wrapped.

    Returns None if the user's cell does not show these lines as they are here.
    """
    rows = source_index.byte_lines(scope.text)
    if not scope.document.shows(
        statement.lineno, rows[statement.lineno - 1 : statement.end_lineno]
    ):
        return None
    before = b"".join(rows[statement.lineno - 1 : call.lineno - 1])
    before += rows[call.lineno - 1][: call.col_offset]
    after = b"".join(rows[(call.end_lineno or 0) - 1 : statement.end_lineno])[call.end_col_offset :]
    assigned = variables_in([scope.node], (ast.Store, ast.Del))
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
