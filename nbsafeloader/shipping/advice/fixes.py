"""Choose the fix for a value that has none of its own. Following it must never give wrong data."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType, GeneratorType
from typing import Any

from nbsafeloader.base.errors import GENERAL_FIX, WRITER_FIX, Obstacle
from nbsafeloader.objects import origins, paths
from nbsafeloader.objects.paths import Route
from nbsafeloader.shipping import findings
from nbsafeloader.shipping.advice import edits, hazards
from nbsafeloader.shipping.advice.lines import Document
from nbsafeloader.shipping.advice.usage import Usage
from nbsafeloader.shipping.findings import Finding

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


def advised(
    roots: dict[str, Any], stayed: list[tuple[Any, Obstacle]], unknown: str
) -> list[Finding]:
    """Findings with their fixes, in the process that has the values themselves."""
    fixes = by_origin(roots, (why for _, why in stayed))
    found = findings.distinct(findings.find(roots, stayed, unknown))
    return [each.with_fix(fixes.get(each.obstacle.origin)) for each in found]


def by_origin(
    roots: dict[str, Any], obstacles: Iterable[Obstacle], most: int | None = None
) -> dict[int, str]:
    """A better fix than the general one, where there is one. It looks at `most` objects."""
    wanted = {each.origin: each for each in obstacles if each.origin and each.fix == GENERAL_FIX}
    routes = paths.routes(roots, set(wanted), most)
    fixes, by_site = {}, dict[object, str]()
    for origin, obstacle in wanted.items():
        route = routes.get(origin)
        if route and type(route[-1][1]).__qualname__ == obstacle.type_name:  # an id may be reused
            site = _site_of(route := findings.to_outermost(route))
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
    if hazards.may_write(usage):
        return _MAY_WRITE + _listed(usage)
    if hazards.is_stream(type(usage.subject)) and _is_librarys(usage.owner):
        return _list_instead(usage)
    warning = f"{_YIELDS_ALL}\n" * hazards.is_read_in_sequence(usage)
    if edit := edits.per_worker_edit(usage):
        return warning + edit
    return (
        _YIELDS_ALL if type(usage.subject) is GeneratorType else warning + GENERAL_FIX
    ) + _listed(usage)


def _list_instead(usage: Usage) -> str:
    """The user cannot change how a library reads it."""
    library = type(usage.owner).__module__.partition(".")[0]
    if (code := _users_generator(usage.subject)) is None:
        return f"It is inside an object of {library}. Give {library} a list of the items instead."
    name, place = code.co_name, Document.of_file(code.co_filename).place(code.co_firstlineno)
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


def _is_librarys(owner: Any) -> bool:
    module = type(owner).__module__
    return module not in ("builtins", "types", "functools") and not origins.is_user_module(module)


def _takes_no_proxy(value: Any) -> bool:
    return type(value).__module__ == "_cffi_backend" or type(value).__name__ == "PyCapsule"
