"""Load one object so that, if it fails, it alone becomes a stand-in."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import pickle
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
    """A name that cannot be imported here becomes a stand-in too."""

    missing: Exception | None = None

    def __init__(self, file: Any, buffers: list[Any] | None = None) -> None:
        super().__init__(file, buffers=buffers)
        self._nans: dict[bytes, float] = {}

    def persistent_load(self, answer: Any) -> Any:
        return sets_and_nans.load(answer, self._nans)

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            self.missing = self.missing or error
            return _noted(Placeholder(_obstacle(module, name, error)))

    def load(self) -> Any:
        loading = job_state.current().loading
        before, loading.active = loading.active, True
        try:
            return super().load()
        except (pickle.UnpicklingError, SendProblem) as error:
            raise self.missing or error from None  # the stand-in was needed as a class
        finally:
            loading.active = before


def guard(kind: type, reduced: tuple[Any, ...]) -> Reduced:
    create, arguments, state, items, entries, setter = (*reduced, None, None, None, None)[:6]
    if state is not None:
        state = setter, state
    arguments = (*_label(kind), create, arguments)
    return build, arguments, state, items, entries, None if state is None else restore


def build(module: str, name: str, create: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        made = create(*arguments)
    except Exception as error:
        plugins.restart_if_suspected(error)
        return _noted(Placeholder(_obstacle(module, name, error)))
    if has_finalizer(type(made)):
        _never_finalize(made)
    return made


def has_finalizer(kind: type) -> bool:
    """One in Python, which may do anything. A pipe's closes only this process's descriptor."""
    in_python = type(getattr(kind, "__del__", None)) is FunctionType
    return in_python and not origins.is_in_packages(kind.__module__, BACKENDS)


def _never_finalize(inherited: Any) -> None:
    """As under fork: its __del__ might delete the parent's files.

    Python finalizes an object only once, so have it do that now, with a __del__ that is empty.
    """
    owner = next(base for base in type(inherited).__mro__ if "__del__" in vars(base))
    with Patches() as patches:
        classes.swap_hook(owner, "__del__", do_nothing, patches)
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(inherited))


def restore(target: Any, packed: tuple[Callable[..., Any] | None, Any]) -> None:
    setter, state = packed
    if type(target) is Placeholder:
        return
    try:
        set_state(target, setter, state)
    except Exception as error:
        plugins.restart_if_suspected(error)
        kind = type(target)
        obstacle = _obstacle(*_label(kind), error)
        with contextlib.suppress(TypeError):  # it may have slots, or a base written in C
            object.__setattr__(target, "__class__", Placeholder)
            Placeholder.__init__(target, obstacle, placeholders.base_names_of(kind))
            _noted(target)
            return
        job_state.current().half_built.append((target, obstacle))


def set_state(target: Any, setter: Callable[..., Any] | None, state: Any) -> None:
    # Looked up on the class: an instance's __getattr__ cannot answer before it has state.
    (setter or getattr(type(target), "__setstate__", set_plain_state))(target, state)


def set_plain_state(target: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        object.__getattribute__(target, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(target, name, value)


def adopt_dict(target: Any, namespace: dict[str, Any]) -> None:
    """That very dictionary becomes its `__dict__`, since something else holds it too."""
    made = object.__getattribute__(target, "__dict__")
    try:
        object.__setattr__(target, "__dict__", namespace)
    except (AttributeError, TypeError):  # a class in C may keep its own
        made.update(namespace)
    else:
        dict.update(namespace, {name: made[name] for name in made.keys() - namespace.keys()})


def keep_alive(value: Any) -> Any:
    """Hold what is only weakly referenced here, since its owner stayed behind."""
    job_state.current().kept_alive.append(value)
    return value


def _noted(placeholder: Placeholder) -> Placeholder:
    # It has no alarm until its payloads have loaded.
    if (job := job_state.current()).is_spawned and (
        job.report_placeholder_use is None or job.loading.active
    ):
        job.load_failures.append(placeholder)
    return placeholder


def _label(kind: type) -> tuple[str, str]:
    return _shared(str(kind.__module__)), _shared(kind.__qualname__)


@functools.lru_cache(maxsize=1024)
def _shared(text: str) -> str:
    """One object for equal texts, which a pickle then holds once."""
    return text


def _obstacle(module: str, name: str, error: Exception) -> SendProblem:
    if not isinstance(error, SendProblem):
        frames = traceback.walk_tb(error.__traceback__)
        is_users = any(origins.is_user_namespace(frame.f_globals) for frame, _ in frames)
        error = SendProblem(
            f"unpickling it in that process raised {describe_error(error)}"
        ).copy_with(is_final=is_users)
    elif error.type_name and not error.type_module.startswith("nbsafeloader"):  # a stand-in's
        error = error.copy_with(reason=f"it needs a {error.type_name}: {error.reason}")
    return error.with_type(module, name)
