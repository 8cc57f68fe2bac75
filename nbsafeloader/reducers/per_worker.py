"""`per_worker`: a proxy for a value that each process builds for itself.

Only the factory and the assignments made through the proxy are pickled. Other set-up, such as a
method call, cannot reach workers. So the proxy watches for it, and the next start prints a notice.
"""

from __future__ import annotations

import ast
import copy
import functools
import linecache
import multiprocessing
import operator
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, MethodType
from typing import Any, NamedTuple, TypeVar

import wrapt

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import format_listing, print_notice
from nbsafeloader.base.objects import object_graph, origins, source_index
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.pickling import job_state, source_lines
from nbsafeloader.pickling.source_lines import SourceStatement

Value = TypeVar("Value")
Assignment = tuple[Any, ...]  # such as (setattr, name, value) or (operator.delitem, key)
_DELETIONS = (delattr, operator.delitem)
# A value with one of these keeps its items outside the process: a memmap, redis, netCDF, zarr...
_STORE_METHODS = ("flush", "sync", "commit", "flushdb", "assignValue", "store")


@stable_name
def per_worker(factory: Callable[[], Value]) -> Value:
    """Return a proxy for `factory()`, which is called on first use, once in each process.

    The value itself is never pickled, so it may be anything: a connection, a generator, a model.
    Attributes and items that you assign on it are assigned again in each process. Calls are not.
    """
    if not callable(factory):
        raise TypeError("per_worker() needs a function, as in per_worker(lambda: connect(url)).")
    return PerWorkerProxy(factory)  # type: ignore[return-value]


def is_per_worker(value: Any) -> bool:
    return type(value) is PerWorkerProxy


class _ProxyState(NamedTuple):
    """All of a proxy's own state, under one attribute so that it hides few of the value's."""

    factory: Callable[[], Any]
    by_process: dict[Any, Any]  # the value under each pid, and a lock under ("lock", pid)
    assigned: dict[Any, Assignment]  # in the order in which to repeat them
    reported: set[object]  # the methods and lines whose set-up has had its one notice


class PerWorkerProxy:
    """Forwards every use to the value, which it builds once in each process, on any thread.

    wrapt's lazy proxy would not do: it builds only once, and a forked child must build again.
    """

    __slots__ = ("__weakref__", "_per_worker")

    def __init__(self, factory: Callable[[], Any]) -> None:
        object.__setattr__(self, "_per_worker", _ProxyState(factory, {}, {}, set()))

    def __getattr__(self, name: str) -> Any:
        value = _value(self)
        if name == "_as_parameter_":  # what ctypes passes in place of the proxy
            return value
        member = getattr(value, name)
        if multiprocessing.current_process().daemon:  # it has no children to miss any set-up
            return member
        _report_read(self, sys._getframe(1))
        is_method = type(member) is MethodType or callable(getattr(type(value), name, None))
        if is_method and not object_graph.is_code(member):
            return _Method(member, self, name)
        return member

    def __getitem__(self, key: Any) -> Any:
        _report_read(self, sys._getframe(1))
        return _value(self)[key]

    def __setattr__(self, name: str, value: Any) -> None:
        _assign(self, setattr, name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        _assign(self, operator.setitem, key, value)

    def __delattr__(self, name: str) -> None:
        _assign(self, delattr, name)

    def __delitem__(self, key: Any) -> None:
        _assign(self, operator.delitem, key)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The value's type, for isinstance(). A library's mere inspection builds nothing."""
        if os.getpid() not in self._per_worker.by_process and not _should_build(sys._getframe(1)):
            return PerWorkerProxy
        kind = type(_value(self))
        # torch's C code would believe the answer, and treat the proxy as its own struct.
        return PerWorkerProxy if torch_private.is_native_class(kind) else kind

    def __reduce__(self) -> tuple[Any, ...]:
        factory, _, assigned, _ = self._per_worker
        state = list(assigned.values()) or None
        return per_worker, (factory,), state, None, None, _record_assignments

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        factory, _, assigned, _ = self._per_worker
        twin = memo[id(self)] = per_worker(factory)
        _record_assignments(twin, copy.deepcopy(list(assigned.values()), memo))
        return twin

    def __copy__(self) -> Any:
        twin = per_worker(self._per_worker.factory)
        _record_assignments(twin, list(self._per_worker.assigned.values()))
        return twin

    def __repr__(self) -> str:
        return f"per_worker({self._per_worker.factory!r})"


class _Method(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A method of the value, wrapped so that a call which sets it up is reported."""

    def __init__(self, method: Any, proxy: PerWorkerProxy, name: str) -> None:
        super().__init__(method)
        self._self_proxy, self._self_name = proxy, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result, proxy = self.__wrapped__(*args, **kwargs), self._self_proxy
        _report_call(proxy, self._self_name, args, result, sys._getframe(1))
        return result

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return getattr, (self._self_proxy, self._self_name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return getattr(copy.deepcopy(self._self_proxy, memo), self._self_name)


def _value(proxy: PerWorkerProxy) -> Any:
    """Return this process's value. The first call builds it, and repeats the assignments."""
    factory, by_process, assigned, _ = proxy._per_worker
    pid = os.getpid()
    if pid not in by_process:
        with by_process.setdefault(("lock", pid), threading.RLock()):
            if pid not in by_process:
                value = factory()
                for operation, *arguments in list(assigned.values()):
                    operation(value, *arguments)
                by_process[pid] = value
    return by_process[pid]


def _assign(proxy: PerWorkerProxy, operation: Callable[..., Any], *arguments: Any) -> None:
    operation(value := _value(proxy), *arguments)
    is_item = operation in (operator.setitem, operator.delitem)
    if is_item and any(hasattr(type(value), name) for name in _STORE_METHODS):
        # Not recorded, since every worker would write to the store again.
        _add_notice(proxy, "items", "it changes an item, which is kept in a file", sys._getframe(2))
    else:
        _record_assignments(proxy, [(operation, *arguments)])


@stable_name
def _record_assignments(proxy: Any, assignments: list[Assignment]) -> None:
    """Record assignments for other processes to repeat, keeping only the last to each key.

    A deletion may move items, so assignments before and after one never replace each other.
    """
    assigned = proxy._per_worker.assigned
    for assignment in assignments:
        operation, key = assignment[:2]
        latest = next(reversed(assigned), (0,))
        deletions = latest[0] + (operation in _DELETIONS)
        is_comparable = type(key) in object_graph.SCALAR_TYPES
        place = deletions, operation, type(key), key if is_comparable else object()
        assigned.pop(place, None)
        assigned[place] = assignment


def _should_build(caller: FrameType) -> bool:
    """Return whether a question about the type comes from the user's code, or in a worker."""
    while caller.f_globals.get("__name__") in ("abc", "typing") and caller.f_back:
        caller = caller.f_back
    in_worker = origins.find_loaded("torch.utils.data", "get_worker_info")
    return origins.is_user_namespace(caller.f_globals) or bool(in_worker and in_worker())


def _forward(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proxy, *args, **kwargs: operation(_value(proxy), *args, **kwargs)


def _swapped(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, other: operation(other, value)


_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor".split()
_OTHER_OPERATORS = "contains index neg eq ne lt le gt ge".split()
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda value, *args, **kwargs: value(*args, **kwargs),
    "enter": lambda value: value.__enter__(),
    "exit": lambda value, *error: value.__exit__(*error),
    "fspath": os.fspath,
    **{use.__name__: use for use in (dir, iter, next, reversed, len, hash)},
    **{use.__name__: use for use in (bool, str, bytes, int, float, format, abs)},
    **{name: getattr(operator, f"__{name}__") for name in [*_ARITHMETIC, *_OTHER_OPERATORS]},
    **{f"r{name}": _swapped(getattr(operator, f"__{name}__")) for name in _ARITHMETIC},
}
for _name, _operation in _OPERATIONS.items():
    setattr(PerWorkerProxy, f"__{_name}__", _forward(_operation))


def _report_call(proxy: Any, method: str, args: Any, result: Any, caller: FrameType) -> None:
    """Report a call that looks as if it was made for its effect."""
    if method in proxy._per_worker.reported or source_lines.changes_nothing(method):
        return
    changed = _changed_at(caller.f_code, caller.f_lineno)
    is_for_effect = result is None or method in map(source_lines.last_name, changed)
    if is_for_effect or source_lines.is_setter(method, next(iter(args), None)):
        _add_notice(proxy, method, f"it calls {method}()", caller)


def _report_read(proxy: Any, caller: FrameType) -> None:
    """Report a read of a part that the caller goes on to change.

    The part is not a proxy, so only the caller's source shows that it will be changed.
    """
    site = caller.f_code, caller.f_lineno
    if site not in proxy._per_worker.reported and origins.is_user_namespace(caller.f_globals):
        for root in _roots_changed_at(*site):
            scope = source_lines.scope_of_namespace({**caller.f_globals, **caller.f_locals})
            if scope.value_of(root) is proxy:
                _add_notice(proxy, site, f"it changes a part of {ast.unparse(root)}", caller)


def _add_notice(proxy: Any, key: object, what: str, caller: FrameType) -> None:
    if key in proxy._per_worker.reported or _is_done_by_workers_too(caller):
        return
    proxy._per_worker.reported.add(key)
    file, number = caller.f_code.co_filename, caller.f_lineno
    place = source_index.SourceDocument.of_file(file).place(number)
    notice = f"{place}: {linecache.getline(file, number).strip()} ({what})"
    job_state.current().lost_set_up_notices[notice] = proxy


def report_lost_set_up() -> None:
    """Print one notice of the set-up that workers will miss, if there has been any new."""
    waiting = job_state.current().lost_set_up_notices
    if lost := [line for line in list(waiting) if waiting.pop(line, None) is not None]:
        heading = "each worker builds its own per_worker value, so workers will not see this"
        fix = "If they need it, move it into the function that you give to per_worker."
        print_notice(format_listing(heading, lost, fix))


def _is_done_by_workers_too(caller: FrameType) -> bool:
    """Return whether the caller runs for every sample, so that workers do the same set-up.

    Code under an `if` does not count, since its condition might hold only the first time.
    """
    for frame, number in traceback.walk_stack(caller):
        around = (each for line in _statements_at(frame.f_code, number) for each in line.around)
        if not origins.is_user_namespace(frame.f_globals) or ast.If in map(type, around):
            return False
        if frame.f_code.co_name in source_lines.RUN_BY_WORKERS:
            return True
    return False


@functools.lru_cache(maxsize=256)
def _roots_changed_at(code: CodeType, number: int) -> list[ast.AST]:
    """Return the expressions of which a line changes an inner part.

    That is `a` for `a.b.c = 1`, for `a.b.c()`, and for `d = a.b` if `d` is changed further down.
    """
    chain = source_lines.access_chain
    found = [part for each in _changed_at(code, number) for part in chain(each)[2:]]
    for line in _statements_at(code, number):
        if isinstance(line.node, ast.Assign):
            later = line.scope.statements[line.scope.statements.index(line) + 1 :]
            changed = (t for other in later for t in source_lines.targets_changed_by(other.node))
            changed_roots = {ast.unparse(part) for each in changed for part in chain(each)[1:]}
            if ast.unparse(line.node.targets[0]) in changed_roots:
                found += chain(line.node.value)[1:]
    return found


def _changed_at(code: CodeType, number: int) -> list[ast.expr]:
    """Return the expressions that a line of `code` assigns, or calls for their effect."""
    lines = _statements_at(code, number)
    return [each for line in lines for each in source_lines.targets_changed_by(line.node)]


@functools.lru_cache(maxsize=256)
def _statements_at(code: CodeType, number: int) -> list[SourceStatement]:
    scope = source_lines.scope_of_code(code)
    found = scope.statements if scope else []
    return [each for each in found if each.node.lineno <= number <= (each.node.end_lineno or 0)]
