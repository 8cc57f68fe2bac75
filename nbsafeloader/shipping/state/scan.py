"""Find the places in installed libraries that hold the user's code."""

from __future__ import annotations

import collections
import functools
import gc
import sys
import types
from collections.abc import Iterable
from typing import Any

from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping.state.places import ATTRIBUTE, BEHIND_PROXY, ELEMENT, ITEM, Place, Step

# These host or compile the user's code, or keep books on this one process.
NOT_INHERITED = tuple(
    """
    IPython ipykernel ipywidgets comm traitlets zmq tornado jedi debugpy pydevd _pydevd_bundle
    _pydev_bundle _pydevd_sys_monitoring pdb bdb _pytest pytest pluggy hypothesis unittest
    nbsafeloader cloudpickle dill multiprocessing multiprocess concurrent asyncio threading
    sys gc weakref linecache logging warnings typing site
    importlib _frozen_importlib _frozen_importlib_external
    numba torch.jit torch._jit_internal torch._dynamo torch._inductor
    torch.utils.data._utils.worker torch.distributed.distributed_c10d
    """.split()
)
_DEPTH = 4
_LARGEST_REGISTRY = 5000
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_WRAPPERS = {staticmethod, classmethod, property, functools.partial}
_LEAVES = paths.ATOMS | {
    types.BuiltinFunctionType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.ModuleType,
    types.WrapperDescriptorType,
}
_SHELL_BUILTINS = {"_", "__", "___"}


def is_inherited(module: str) -> bool:
    own = origins.is_user_module(module) or origins.is_excluded(module)
    return not own and _holds_settings(module)


def find(former_modules: Iterable[str] = ()) -> list[Place]:
    scan = _Scan(UserCode(former_modules))
    for name, module in list(sys.modules.items()):
        namespace = origins.namespace_of(module)
        if namespace.get("__name__") == name and is_inherited(name):
            scan.module = name
            scan.attributes(namespace, (), _DEPTH)
    return scan.found


class UserCode:
    """Tells whether a value is the user's code, or closes over some."""

    def __init__(self, former_modules: Iterable[str] = ()) -> None:
        self._modules = {*former_modules, *origins.user_modules(), *origins.MAIN_NAMES}
        self._kinds: dict[type, bool] = {}

    def has_function(self, function: types.FunctionType, depth: int) -> bool:
        if function.__globals__.get("__name__") in self._modules:
            return True
        if not (depth and function.__closure__):
            return False
        return any(self.is_(held, depth - 1) for held in gc.get_referents(*function.__closure__))

    def is_(self, value: Any, depth: int = 2) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            return self.has_function(value, depth)
        if kind is types.MethodType:
            return self.is_(value.__func__, depth) or self.is_(value.__self__, 0)
        if kind in _WRAPPERS:
            return bool(depth) and any(
                self.in_(part, depth - 1) for part in gc.get_referents(value)
            )
        if issubclass(kind, type):
            kind = value
        own = self._kinds.get(kind) if type(kind) is type else None
        if own is None:
            module = getattr(kind, "__module__", None)
            own = type(module) is str and module in self._modules
            if type(kind) is type:
                self._kinds[kind] = own
        return own

    def in_(self, value: Any, depth: int = 2) -> bool:
        """Whether it is such code, or a small record with some inside."""
        kind = type(value)
        if kind in _LEAVES or issubclass(kind, types.ModuleType):
            return False
        if self.is_(value, depth):
            return True
        if not depth or kind is types.FunctionType or issubclass(kind, type):
            return False
        if issubclass(kind, (tuple, list, set, frozenset, dict)):
            inside = gc.get_referents(value)
        else:
            inside = list(origins.namespace_of(value).values())
        return len(inside) < 50 and any(self.in_(part, depth - 1) for part in inside)


class _Scan:
    def __init__(self, user: UserCode) -> None:
        self.module = ""
        self.found: list[Place] = []
        self._user = user
        self._seen = {id(vars(sys.modules["builtins"])), id(sys.modules)}

    def attributes(self, namespace: Any, steps: tuple[Step, ...], depth: int) -> None:
        """This loop meets every attribute of every library, so the common kinds leave it early."""
        user, seen = self._user, self._seen
        for name, value in tuple(namespace.items()):
            kind = type(value)
            if kind is types.FunctionType:
                if user.has_function(value, 2):
                    self._add(steps, ATTRIBUTE, name)
                elif value.__code__.co_name == "wrapper" and "registry" in vars(value):
                    dispatching = (*steps, (ATTRIBUTE, name))  # functools.singledispatch
                    self.attributes({"registry": value.registry}, dispatching, 1)
            elif kind in _LEAVES or id(value) in seen or name in _SHELL_BUILTINS:
                continue
            elif user.in_(value) if _is_one_piece(kind) else user.is_(value):
                self._add(steps, ATTRIBUTE, name)
            elif depth and kind not in _WRAPPERS:
                self._descend(value, (*steps, (ATTRIBUTE, name)), depth - 1)

    def _descend(self, value: Any, steps: tuple[Step, ...], depth: int) -> None:
        kind = type(value)
        if issubclass(kind, type):
            if vars(value).get("__module__", self.module) == self.module:
                self._seen.add(id(value))
                self.attributes(vars(value), steps, depth)
            return
        self._seen.add(id(value))
        if kind is types.MappingProxyType:
            self._descend(gc.get_referents(value)[0], (*steps, (BEHIND_PROXY, None)), depth)
        elif issubclass(kind, dict):
            self._entries(value, steps, depth)
        elif kind in (list, set):
            for index, element in enumerate(list(value) if len(value) < _LARGEST_REGISTRY else ()):
                if type(element) not in _LEAVES and self._user.in_(element):
                    self._add(steps, ELEMENT, index)
        elif not issubclass(kind, types.ModuleType) and _holds_settings(str(kind.__module__)):
            self.attributes(origins.namespace_of(value), steps, depth)

    def _entries(self, table: dict[Any, Any], steps: tuple[Step, ...], depth: int) -> None:
        if dict.__len__(table) > _LARGEST_REGISTRY or dict.__contains__(table, "__builtins__"):
            return
        for key, value in list(dict.items(table)):
            if type(value) in paths.ATOMS:
                continue
            if type(value) in (*_DICTS, list):
                if depth and id(value) not in self._seen:
                    self._descend(value, (*steps, (ITEM, key)), depth - 1)
            # A user's class as the key of plain data is a cache. Of a function, a registration.
            elif self._user.in_(value, 3) or (callable(value) and self._user.is_(key)):
                self._add(steps, ITEM, key)

    def _add(self, steps: tuple[Step, ...], how: str, key: Any) -> None:
        self.found.append(Place(self.module, (*steps, (how, key))))


def _is_one_piece(kind: type) -> bool:
    """A tuple, or a descriptor such as a pandas accessor: the child has none to put a part in."""
    return kind is tuple or (kind.__module__ != "builtins" and "__get__" in vars(kind))


@functools.lru_cache(maxsize=4096)
def _holds_settings(module: str) -> bool:
    return not origins.within(module, NOT_INHERITED)
