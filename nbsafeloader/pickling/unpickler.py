"""Load a pickle so that an object which fails to load becomes a placeholder, and the rest works.

The sender wraps with `guard` each object whose loading runs code that could raise, such as a
reducer's function or a `__setstate__`. All else here runs in the receiver.
"""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import sys
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any

from nbsafeloader.base.errors import SendProblem, describe_error
from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches, do_nothing
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.pickling import classes, job_state, placeholders, plugins, sets_and_nans
from nbsafeloader.pickling.placeholders import Placeholder


class Unpickler(pickle.Unpickler):
    """Reads what our `Pickler` wrote. A name that cannot be imported becomes a placeholder."""

    _first_import_error: Exception | None = None

    def __init__(self, file: Any, buffers: list[Any] | None = None) -> None:
        super().__init__(file, buffers=buffers)
        self._nans: dict[bytes, float] = {}

    def load(self) -> Any:
        loading = job_state.current().loading
        was_active, loading.active = loading.active, True
        try:
            return super().load()
        except (pickle.UnpicklingError, SendProblem) as error:
            # pickle needed a real class where `find_class` gave a placeholder.
            raise self._first_import_error or error from None
        finally:
            loading.active = was_active

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            self._first_import_error = self._first_import_error or error
            return _record_failure(Placeholder(_load_problem(module, name, error)))

    def persistent_load(self, persistent_id: Any) -> Any:
        return sets_and_nans.load_persistent_id(persistent_id, self._nans)


def guard(kind: type, reduced: tuple[Any, ...]) -> Reduced:
    """Wrap a `__reduce__` result, so that a failure to create or fill the object is caught."""
    create, arguments, state, items, entries, setter = (*reduced, None, None, None, None)[:6]
    if state is not None:
        state = setter, state
    arguments = (*_type_label(kind), create, arguments)
    return _try_create, arguments, state, items, entries, None if state is None else _try_set_state


def _try_create(
    module: str, name: str, create: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    try:
        made = create(*arguments)
    except Exception as error:
        plugins.restart_if_suspected(error)
        return _record_failure(Placeholder(_load_problem(module, name, error)))
    if has_finalizer(type(made)):
        _never_finalize(made)
    return made


def _try_set_state(target: Any, setter_and_state: tuple[Callable[..., Any] | None, Any]) -> None:
    """If this fails, `target` itself turns into a placeholder: others may hold it by now."""
    setter, state = setter_and_state
    if type(target) is Placeholder:
        return
    try:
        set_state(target, setter, state)
    except Exception as error:
        plugins.restart_if_suspected(error)
        kind = type(target)
        problem = _load_problem(*_type_label(kind), error)
        with contextlib.suppress(TypeError):  # the class may have slots, or a base written in C
            object.__setattr__(target, "__class__", Placeholder)
            Placeholder.__init__(target, problem, placeholders.base_names_of(kind))
            _record_failure(target)
            return
        job_state.current().half_built.append((target, problem))


def set_state(target: Any, setter: Callable[..., Any] | None, state: Any) -> None:
    """Give `target` its state as pickle would: by `setter`, by `__setstate__`, or directly."""
    # Looked up on the class: an instance's __getattr__ cannot answer before it has state.
    (setter or getattr(type(target), "__setstate__", set_plain_state))(target, state)


def set_plain_state(target: Any, state: Any) -> None:
    """Fill the `__dict__` and the slots of `target`, without running any of its methods."""
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        object.__getattribute__(target, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(target, name, value)


def adopt_dict(target: Any, namespace: dict[str, Any]) -> None:
    """Make `namespace` itself the `__dict__` of `target`, since something else holds it too."""
    own = object.__getattribute__(target, "__dict__")
    try:
        object.__setattr__(target, "__dict__", namespace)
    except (AttributeError, TypeError):  # a class in C may insist on its own dictionary
        own.update(namespace)
    else:
        dict.update(namespace, {name: own[name] for name in own.keys() - namespace.keys()})


def keep_alive(value: Any) -> Any:
    """Hold `value` for the job. Its owner was not sent, so only weak references lead to it."""
    job_state.current().kept_alive.append(value)
    return value


def has_finalizer(kind: type) -> bool:
    """Whether the class has a `__del__` in Python, which may do anything.

    multiprocessing's do not count: a pipe's closes only this process's descriptor.
    """
    in_python = type(getattr(kind, "__del__", None)) is FunctionType
    return in_python and not origins.is_in_packages(kind.__module__, BACKENDS)


def _never_finalize(received: Any) -> None:
    """Keep the object's `__del__` from running, as under fork. It might delete the parent's files.

    Python finalises an object only once, so have it do that now, with a `__del__` that is empty.
    """
    owner = next(base for base in type(received).__mro__ if "__del__" in vars(base))
    with Patches() as patches:
        classes.patch_class_attribute(owner, "__del__", do_nothing, patches)
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(received))


def _record_failure(placeholder: Placeholder) -> Placeholder:
    job = job_state.current()
    if job.is_spawned and job.is_loading:
        job.load_failures.append(placeholder)
    return placeholder


def _type_label(kind: type) -> tuple[str, str]:
    """Return the module and name, interned so that a pickle holds each text only once."""
    return sys.intern(str(kind.__module__)), sys.intern(str(kind.__qualname__))


def _load_problem(module: str, name: str, error: Exception) -> SendProblem:
    """Explain why an object of the type `module.name` failed to load."""
    if not isinstance(error, SendProblem):
        frames = traceback.walk_tb(error.__traceback__)
        is_in_user_code = any(origins.is_user_namespace(frame.f_globals) for frame, _ in frames)
        reason = f"unpickling it in that process raised {describe_error(error)}"
        error = SendProblem(reason).copy_with(is_final=is_in_user_code)
    elif error.type_name and not error.type_module.startswith("nbsafeloader"):
        # Loading the object used a placeholder, which raised its own problem.
        error = error.copy_with(reason=f"it needs a {error.type_name}: {error.reason}")
    return error.with_type(module, name)
