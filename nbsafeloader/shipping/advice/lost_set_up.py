"""Notices for set-up on a per_worker value that cannot reach workers, since no call is replayed."""

from __future__ import annotations

import ast
import functools
import linecache
import traceback
from types import CodeType, FrameType
from typing import Any

from nbsafeloader.base.errors import listing, say
from nbsafeloader.objects import origins
from nbsafeloader.shipping import received
from nbsafeloader.shipping.advice import lines
from nbsafeloader.shipping.advice.lines import Line


class Watch:
    """It belongs to one proxy, and gives each method and each line one notice."""

    def __init__(self) -> None:
        self.told: set[object] = set()

    def after_call(
        self, proxy: Any, method: str, args: Any, result: Any, caller: FrameType
    ) -> None:
        if method in self.told or lines.changes_nothing(method):
            return
        is_for_effect = method in map(lines.last_name, _changed_at(caller.f_code, caller.f_lineno))
        if result is None or is_for_effect or lines.is_setter(method, next(iter(args), None)):
            self._keep(proxy, method, f"it calls {method}()", caller)

    def before_reading(self, proxy: Any, caller: FrameType) -> None:
        """What is read from it is no proxy. Only the source shows that it will be changed."""
        site = caller.f_code, caller.f_lineno
        if site not in self.told and origins.is_user_namespace(caller.f_globals):
            for holder in _changed_below(*site):
                if (
                    lines.scope_over({**caller.f_globals, **caller.f_locals}).value_of(holder)
                    is proxy
                ):
                    what = f"it changes a part of {ast.unparse(holder)}"
                    self._keep(proxy, site, what, caller)

    def after_storing(self, proxy: Any, caller: FrameType) -> None:
        what = "it changes an item, which is kept in a file"
        self._keep(proxy, "items", what, caller)

    def _keep(self, proxy: Any, key: object, what: str, caller: FrameType) -> None:
        if key in self.told or _is_done_by_workers_too(caller):
            return
        self.told.add(key)
        file, number = caller.f_code.co_filename, caller.f_lineno
        place = lines.Document.of_file(file).place(number)
        notice = f"{place}: {linecache.getline(file, number).strip()} ({what})"
        received.current().lost_set_up[notice] = proxy


def tell() -> None:
    waiting = received.current().lost_set_up
    if lost := [line for line in list(waiting) if waiting.pop(line, None) is not None]:
        heading = "each worker builds its own per_worker value, so workers will not see this"
        fix = "If they need it, move it into the function that you give to per_worker."
        say(listing(heading, lost, fix))


def _is_done_by_workers_too(caller: FrameType) -> bool:
    """As a sample is fetched, and under no condition, which might hold only the first time."""
    for frame, number in traceback.walk_stack(caller):
        around = (each for line in _lines_at(frame.f_code, number) for each in line.around)
        if not origins.is_user_namespace(frame.f_globals) or ast.If in map(type, around):
            return False
        if frame.f_code.co_name in lines.RUN_BY_WORKERS:
            return True
    return False


@functools.lru_cache(maxsize=256)
def _changed_below(code: CodeType, number: int) -> list[ast.AST]:
    """`a` for `a.b.c = 1`, for `a.b.c()`, and for `d = a.b` if `d` is changed further down."""
    found = [part for each in _changed_at(code, number) for part in lines.chain_of(each)[2:]]
    for line in _lines_at(code, number):
        if isinstance(line.node, ast.Assign):
            later = line.scope.lines[line.scope.lines.index(line) + 1 :]
            changed = (each for other in later for each in lines.changed_by(other.node))
            holders = {ast.unparse(part) for each in changed for part in lines.chain_of(each)[1:]}
            if ast.unparse(line.node.targets[0]) in holders:
                found += lines.chain_of(line.node.value)[1:]
    return found


def _changed_at(code: CodeType, number: int) -> list[ast.expr]:
    return [each for line in _lines_at(code, number) for each in lines.changed_by(line.node)]


@functools.lru_cache(maxsize=256)
def _lines_at(code: CodeType, number: int) -> list[Line]:
    scope = lines.scope_of_code(code)
    found = scope.lines if scope else []
    return [each for each in found if each.node.lineno <= number <= (each.node.end_lineno or 0)]
