"""A library's pickling hook may drop what the user has added, by a subclass or by assignment.

What the library's own classes store is left to the hook, which may drop it on purpose. The
exception is a number or a text that the user's code assigns to such an attribute.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import itertools
import logging
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import attributes, object_graph, origins
from nbsafeloader.base.objects.attributes import PICKLING_METHODS, defines_pickling
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import unpickler
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.placeholders import Placeholder

_FOUND_AGAIN = (enum.Enum, logging.Logger)  # their hooks name an object that the reader has
_OURS = ("nbsafeloader",)
_BY_STRING = frozenset({"setattr", "__setattr__", "__dict__", "vars"})


def may_lose_attributes(kind: type, destination: Destination) -> bool:
    """Whether it has pickling hooks, none of which the user wrote, and the user can add to it."""
    # Under fork, too, a message is pickled, and loses what was put on a library's own instance.
    takes_attributes = destination.accepts_placeholders and kind.__dictoffset__
    is_open = takes_attributes or origins.is_user_module(kind.__module__)
    if (
        not is_open
        or issubclass(kind, _FOUND_AGAIN)
        or origins.is_in_packages(kind.__module__, _OURS)
    ):
        return False
    hooked = [base for base in kind.__mro__[:-1] if defines_pickling(base)]
    return bool(hooked) and not any(origins.is_user_module(base.__module__) for base in hooked)


def completed(value: Any, reduced: tuple[Any, ...], destination: Destination) -> Reduced:
    """`reduced`, with the class and the attributes that it leaves out."""
    kind, (create, arguments) = type(value), reduced[:2]
    state, items, entries, setter = (*reduced, None, None, None, None)[2:6]
    is_subclass = origins.is_user_module(kind.__module__)
    added, assigned = {}, {}
    for name, held in _left_out(value, arguments, state).items():
        if is_subclass and _asked(_is_added, kind, name, destination):
            # A message has no stand-ins, and one that stock pickle sends must not start to fail.
            if destination.accepts_placeholders or _pickles(held):
                added[name] = held
        elif not destination.accepts_placeholders or type(name) is not str:
            continue
        elif _asked(is_set_by_library, kind, name, destination):
            if type(held) in object_graph.SCALAR_TYPES and _is_assigned(kind, name, destination):
                assigned[name] = held
        elif _is_assigned(kind, name, destination):
            assigned[name] = held
        elif name in destination.definitions.mentioned or _is_public_data(name, held):
            added[name] = held
    if is_subclass and create is not kind and not any(each is kind for each in arguments):
        create, arguments = _create_as, (kind, destination.accepts_placeholders, create, arguments)
    if added or assigned:
        state, setter = (kind, is_subclass, added, assigned, setter, state), _restore
    return create, arguments, state, items, entries, setter


def _asked(
    question: Callable[[type, str], bool], kind: type, name: str, destination: Destination
) -> bool:
    """Once for each pickle, however many instances it has."""
    if (key := (question, id(kind), name)) not in destination.scratch:
        destination.scratch[key] = question(kind, name)
    return bool(destination.scratch[key])


def _is_assigned(kind: type, name: str, destination: Destination) -> bool:
    if name not in destination.definitions.set_from_outside:
        return False
    return type(inspect.getattr_static(kind, name, None)) is not functools.cached_property


def _is_public_data(name: str, held: Any) -> bool:
    """Anything else that the user's code never names may be a handle that a helper has left."""
    return not name.startswith("_") and type(held).__module__ in ("builtins", "numpy")


def _left_out(value: Any, arguments: tuple[Any, ...], state: Any) -> dict[str, Any]:
    own = origins.namespace_of(value)
    if type(state) is dict and state.keys() >= own.keys() and not hasattr(type(value), "__slots__"):
        return {}  # as with most, such as torch's modules
    held = attributes.read_all(value)
    parts = state if type(state) is tuple else (state,)
    for part in (*parts, *(argument for argument in arguments if argument is own)):
        if type(part) is dict:
            held = {name: held[name] for name in held if name not in part}
    return held


def _is_added(kind: type, name: str) -> bool:
    """Whether the hook's library knows nothing of an attribute."""
    bases = kind.__mro__[:-1]
    aware = {_package(base) for base in bases if defines_pickling(base)}
    if any(_library_keeps(base, name) for base in bases if _package(base) in aware):
        return False
    # Its helpers also leave private notes on an instance, so such a name must be a subclass's.
    return not str(name).startswith("_") or any(
        _keeps(base, name) or any(name in code.co_names for _, code in _methods(base))
        for base in bases
        if _package(base) not in aware
    )


def is_set_by_library(kind: type, name: str) -> bool:
    """Whether a library's class, or a base of it, sets that attribute itself."""
    return any(_library_keeps(base, name) for base in kind.__mro__[:-1])


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _keeps(cls: type, name: str) -> bool:
    """Whether it is a slot or a cached property, or a method stores it on `self`."""
    member = vars(cls).get(name)
    return (hasattr(type(member), "__get__") and not callable(member)) or any(
        _stores(code, name, method in (*PICKLING_METHODS, "__setstate__"))
        for method, code in _methods(cls)
    )


@functools.lru_cache(maxsize=4096)
def _library_keeps(cls: type, name: str) -> bool:
    return _keeps(cls, name)


def _methods(cls: type) -> Iterator[tuple[str, types.CodeType]]:
    for name, member in vars(cls).copy().items():
        for function in (member.fget, member.fset) if type(member) is property else (member,):
            while type(function) is types.FunctionType:
                yield name, function.__code__
                function = vars(function).get("__wrapped__")


def _stores(code: types.CodeType, name: str, is_hook: bool) -> bool:
    words = code.co_consts if is_hook or not _BY_STRING.isdisjoint(code.co_names) else ()
    if any(type(word) is str and word == name for each in words for word in _flat(each)):
        return True
    if name not in code.co_names:  # disassembling all of a DataFrame's methods takes 0.2 s
        return False
    this = code.co_varnames[0] if code.co_argcount else None
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return any(
        # From Python 3.13, one instruction may load two locals.
        (step.opname, step.argval) == ("STORE_ATTR", name) and _flat(before.argval)[-1] == this
        for before, step in itertools.pairwise(steps)
    )


def _flat(constant: Any) -> tuple[Any, ...]:
    return tuple(constant) if type(constant) in (tuple, frozenset) and constant else (constant,)


def _pickles(value: Any) -> bool:
    try:
        return type(value) is not Placeholder and bool(pickle.dumps(value))
    except Exception:
        return False


def _create_as(kind: type, must: bool, create: Callable[..., Any], arguments: Any) -> Any:
    """A hook that names its own class rebuilds the base, without the subclass's methods."""
    made = create(*arguments)
    if type(made) is not kind and issubclass(kind, type(made)):
        try:
            object.__setattr__(made, "__class__", kind)
        except TypeError:
            if must:
                raise SendProblem(
                    f"pickling would turn it into a plain {type(made).__name__}"
                ) from None
    return made


def _restore(target: Any, packed: tuple[Any, ...]) -> None:
    kind, is_subclass, added, assigned, setter, state = packed
    if type(target) is not kind:  # the hook gave something else in its place
        added = assigned = {}
    if is_subclass:  # the hook may call the subclass's methods
        _put_over(target, added)
    if state is not None:
        unpickler.set_state(target, setter, state)
    held = attributes.read_all(target)  # it may have replaced the whole dictionary
    attributes.write(target, {name: added[name] for name in added if name not in held})
    _put_over(target, assigned)


def _put_over(target: Any, values: dict[str, Any]) -> None:
    """What a constructor or a hook has left is better only than a stand-in."""
    held = attributes.read_all(target)
    better = {name for name in values if name not in held or type(values[name]) is not Placeholder}
    attributes.write(target, {name: values[name] for name in values if name in better})
