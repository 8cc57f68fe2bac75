"""Send the user's attributes that a library's `__reduce__` or `__getstate__` would drop.

The user adds them by a subclass, as of `requests.Session`, or by assignment, as to a DataFrame.
What the library's own classes store is left to its pickling hook, which may drop it on purpose.
The exception is a number or a text that the user's code assigns to such an attribute.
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

_PICKLED_BY_REFERENCE = (enum.Enum, logging.Logger)  # the receiver has its own
_SETTERS_BY_STRING = frozenset({"setattr", "__setattr__", "__dict__", "vars"})


def may_lose_attributes(kind: type, destination: Destination) -> bool:
    """Whether the class has pickling hooks, none of them the user's, and the user can add to it."""
    # Under fork, too, a message is pickled, and loses what was put on a library's own instance.
    takes_attributes = destination.accepts_placeholders and kind.__dictoffset__
    may_have_additions = takes_attributes or origins.is_user_module(kind.__module__)
    if (
        not may_have_additions
        or issubclass(kind, _PICKLED_BY_REFERENCE)
        or origins.is_in_packages(kind.__module__, ("nbsafeloader",))
    ):
        return False
    hooked = [base for base in kind.__mro__[:-1] if defines_pickling(base)]
    return bool(hooked) and not any(origins.is_user_module(base.__module__) for base in hooked)


def with_dropped_attributes(
    value: Any, reduced: tuple[Any, ...], destination: Destination
) -> Reduced:
    """Return `reduced`, extended to restore the subclass and the attributes that it leaves out."""
    kind, (create, arguments) = type(value), reduced[:2]
    state, items, entries, setter = (*reduced, None, None, None, None)[2:6]
    is_subclass = origins.is_user_module(kind.__module__)
    # `assigned` attributes override what the hook sets in the receiver. `added` ones fill gaps.
    added, assigned = {}, {}
    for name, held in _dropped_attributes(value, arguments, state).items():
        if is_subclass and _ask_once(_is_added_by_subclass, kind, name, destination):
            # A message has no placeholders, and must not fail where stock pickle would send it.
            if destination.accepts_placeholders or _is_picklable(held):
                added[name] = held
        elif not destination.accepts_placeholders or type(name) is not str:
            continue
        elif _ask_once(is_set_by_library, kind, name, destination):
            is_scalar = type(held) in object_graph.SCALAR_TYPES
            if is_scalar and _is_assigned_by_user(kind, name, destination):
                assigned[name] = held
        elif _is_assigned_by_user(kind, name, destination):
            assigned[name] = held
        elif name in destination.definitions.mentioned or _is_public_data(name, held):
            added[name] = held
    if is_subclass and create is not kind and not any(each is kind for each in arguments):
        create, arguments = _create_as, (kind, destination.accepts_placeholders, create, arguments)
    if added or assigned:
        state, setter = (kind, is_subclass, added, assigned, setter, state), _set_state
    return create, arguments, state, items, entries, setter


def _ask_once(
    question: Callable[[type, str], bool], kind: type, name: str, destination: Destination
) -> bool:
    """Cache an answer for this pickle, however many instances it has."""
    if (key := (question, id(kind), name)) not in destination.scratch:
        destination.scratch[key] = question(kind, name)
    return bool(destination.scratch[key])


def _is_assigned_by_user(kind: type, name: str, destination: Destination) -> bool:
    if name not in destination.definitions.set_from_outside:
        return False
    return type(inspect.getattr_static(kind, name, None)) is not functools.cached_property


def _is_public_data(name: str, held: Any) -> bool:
    """Whether to send an attribute that the user's code never names.

    Anything but plain, public data may be a handle that a library's helper has left there.
    """
    return not name.startswith("_") and type(held).__module__ in ("builtins", "numpy")


def _dropped_attributes(value: Any, arguments: tuple[Any, ...], state: Any) -> dict[str, Any]:
    """Return the attributes of `value` that are in neither its reduced arguments nor its state."""
    own = origins.namespace_of(value)
    if type(state) is dict and state.keys() >= own.keys() and not hasattr(type(value), "__slots__"):
        return {}  # the usual case, as for torch's modules
    held = attributes.read_all(value)
    parts = state if type(state) is tuple else (state,)
    for part in (*parts, *(argument for argument in arguments if argument is own)):
        if type(part) is dict:
            held = {name: held[name] for name in held if name not in part}
    return held


def _is_added_by_subclass(kind: type, name: str) -> bool:
    """Whether an attribute is unknown to the library that wrote the pickling hook."""
    bases = kind.__mro__[:-1]
    aware = {_package(base) for base in bases if defines_pickling(base)}
    if any(_library_class_sets(base, name) for base in bases if _package(base) in aware):
        return False
    # The library's helpers also set private attributes, so a subclass must use such a name itself.
    return not str(name).startswith("_") or any(
        _class_sets(base, name) or any(name in code.co_names for _, code in _methods(base))
        for base in bases
        if _package(base) not in aware
    )


def is_set_by_library(kind: type, name: str) -> bool:
    """Whether a library's class, or a base of it, sets that attribute itself."""
    return any(_library_class_sets(base, name) for base in kind.__mro__[:-1])


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _class_sets(cls: type, name: str) -> bool:
    """Whether `name` is a slot or a cached property, or a method stores it on `self`."""
    member = vars(cls).get(name)
    return (hasattr(type(member), "__get__") and not callable(member)) or any(
        _code_stores(code, name, method in (*PICKLING_METHODS, "__setstate__"))
        for method, code in _methods(cls)
    )


@functools.lru_cache(maxsize=4096)
def _library_class_sets(cls: type, name: str) -> bool:
    return _class_sets(cls, name)


def _methods(cls: type) -> Iterator[tuple[str, types.CodeType]]:
    """Yield the name and code of each method and property accessor, and of what those wrap."""
    for name, member in vars(cls).copy().items():
        for function in (member.fget, member.fset) if type(member) is property else (member,):
            while type(function) is types.FunctionType:
                yield name, function.__code__
                function = vars(function).get("__wrapped__")


def _code_stores(code: types.CodeType, name: str, is_hook: bool) -> bool:
    """Whether code assigns `self.name`, or has the name as a text that it may set or pickle."""
    words = code.co_consts if is_hook or not _SETTERS_BY_STRING.isdisjoint(code.co_names) else ()
    if any(type(word) is str and word == name for each in words for word in _as_tuple(each)):
        return True
    if name not in code.co_names:  # disassembling all of a DataFrame's methods takes 0.2 s
        return False
    this = code.co_varnames[0] if code.co_argcount else None
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return any(
        # From Python 3.13, one instruction may load two locals.
        (step.opname, step.argval) == ("STORE_ATTR", name) and _as_tuple(before.argval)[-1] == this
        for before, step in itertools.pairwise(steps)
    )


def _as_tuple(constant: Any) -> tuple[Any, ...]:
    return tuple(constant) if type(constant) in (tuple, frozenset) and constant else (constant,)


def _is_picklable(value: Any) -> bool:
    try:
        return type(value) is not Placeholder and bool(pickle.dumps(value))
    except Exception:
        return False


def _create_as(kind: type, is_required: bool, create: Callable[..., Any], arguments: Any) -> Any:
    """Create the object as a `kind`. A hook that names its own class would give only the base."""
    made = create(*arguments)
    if type(made) is not kind and issubclass(kind, type(made)):
        try:
            object.__setattr__(made, "__class__", kind)
        except TypeError:
            if is_required:
                raise SendProblem(
                    f"pickling would turn it into a plain {type(made).__name__}"
                ) from None
    return made


def _set_state(target: Any, extended_state: tuple[Any, ...]) -> None:
    kind, is_subclass, added, assigned, setter, state = extended_state
    if type(target) is not kind:  # the hook created an object of another type
        added = assigned = {}
    if is_subclass:  # the hook may call the subclass's methods
        _overwrite(target, added)
    if state is not None:
        unpickler.set_state(target, setter, state)
    held = attributes.read_all(target)  # the hook may have replaced the whole dictionary
    attributes.write(target, {name: added[name] for name in added if name not in held})
    _overwrite(target, assigned)


def _overwrite(target: Any, values: dict[str, Any]) -> None:
    """Set attributes, but never replace with a placeholder what a constructor or hook has set."""
    held = attributes.read_all(target)
    better = {name for name in values if name not in held or type(values[name]) is not Placeholder}
    attributes.write(target, {name: values[name] for name in values if name in better})
