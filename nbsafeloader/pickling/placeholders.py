"""The object that a child gets in place of a value that cannot be sent.

Many such values are never used by the child, so holding a placeholder is harmless. Using one tells
the parent, and raises an error that gives the path to the value and a fix.
"""

from __future__ import annotations

import linecache
import traceback
import types
from typing import Any, NoReturn

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError, SendProblem
from nbsafeloader.base.objects import origins
from nbsafeloader.pickling import job_state, problem_paths
from nbsafeloader.pickling.problem_paths import LocatedProblem

ClassName = tuple[str, str]  # a class's module and qualified name
REPR_SUFFIX = "that could not be sent to this process"

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
# Python looks special methods up on the class, and so skips `__getattribute__`.
_SPECIAL_METHODS = [
    *(
        "setattr delattr call iter next reversed len contains getitem setitem delitem bool str "
        "format bytes int float index neg abs invert lt le gt ge enter exit aenter aexit aiter "
        "anext await fspath eq ne pos complex round trunc floor ceil dir buffer instancecheck "
        "subclasscheck array_ufunc array_function"
    ).split(),
    *(side + name for name in _OPERATORS.split() for side in ("", "r")),
]


class Placeholder:
    """Raises on any use but `repr`, `isinstance` and `copy.deepcopy`.

    Reading an attribute is a use too, so test with `type(value) is Placeholder`, and read its
    fields through the functions of this module.
    """

    def __init__(self, problem: SendProblem, base_names: tuple[ClassName, ...] = ()) -> None:
        _fields(self).update(problem=problem, base_names=base_names)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            # isinstance() answers as it would for the value, so code takes the same branch.
            kind = _nearest_class(self)
            # torch's C code takes isinstance() at its word, and would read a tensor's memory.
            if not torch_private.is_native_class(kind):
                return kind
        if name == "__deepcopy__":
            return lambda _memo: self  # so that whatever holds a placeholder can still be copied
        return raise_for_use(self)

    def __hash__(self) -> int:
        """Answer only while loading, which rebuilds sets and dicts. Any later lookup is a use."""
        if not job_state.current().is_loading:
            raise_for_use(self)
        return object.__hash__(self)

    def __get__(self, _instance: Any, _owner: Any = None) -> Any:
        """Reading a class attribute is a use if the value was a descriptor, which would run."""
        kind = _nearest_class(self)
        return raise_for_use(self) if kind is not Placeholder and hasattr(kind, "__get__") else self

    def __repr__(self) -> str:
        return f"<{problem_of(self).type_name} {REPR_SUFFIX}>"


def raise_for_use(placeholder: Placeholder, *_args: Any, **_kwargs: Any) -> NoReturn:
    """Report the use to the parent, and raise. While loading, raise only the bare problem."""
    job = job_state.current()
    if job.report_placeholder_use is None or job.loading.active:
        raise problem_of(placeholder).copy_with()  # a copy, so the placeholder holds no traceback
    located = locate_problem(placeholder)
    job.report_placeholder_use(located)  # the caller may swallow the exception
    raise NotShippableError(str(located))


for _method in _SPECIAL_METHODS:
    setattr(Placeholder, f"__{_method}__", raise_for_use)

# placeholders_in_c.py looks for the class's name in the text of errors, where "Placeholder" alone
# may well appear for other reasons. pickle finds the class by the new name.
Placeholder.__name__ = Placeholder.__qualname__ = "UnsentPlaceholder"
UnsentPlaceholder = Placeholder


def problem_of(placeholder: Placeholder) -> SendProblem:
    problem: SendProblem = _fields(placeholder)["problem"]
    return problem


def locate_problem(placeholder: Placeholder) -> LocatedProblem:
    """Return the placeholder's problem, with its path from the job's roots and its best fix.

    The path is found on first use. A search at every start would slow loaders that never need it.
    """
    fields, job = _fields(placeholder), job_state.current()
    if "located" not in fields:
        roots = {**job.roots, **origins.main_globals()}
        (fields["located"],) = problem_paths.locate_problems(
            roots, [(placeholder, problem_of(placeholder))], _describe_by_current_line()
        )
    located: LocatedProblem = fields["located"]
    return located.with_fix(job.fixes.get(located.problem.origin))


def base_names_of(kind: type) -> tuple[ClassName, ...]:
    """Name the bases of `kind`, for `isinstance` in a process that lacks the class itself."""
    return tuple((str(base.__module__), base.__qualname__) for base in kind.__mro__[1:-1])


def arguments_for_child(placeholder: Placeholder) -> tuple[SendProblem, tuple[ClassName, ...]]:
    """Return the arguments that rebuild a placeholder in a child of this process.

    The problem is final there: this process lacks the value too, so falling back to it is no help.
    """
    problem = problem_of(placeholder)
    fix = job_state.current().fixes.get(problem.origin, problem.fix)
    return problem.copy_with(fix=fix, origin=0, is_final=True), _fields(placeholder)["base_names"]


def _fields(placeholder: Placeholder) -> dict[str, Any]:
    fields: dict[str, Any] = object.__getattribute__(placeholder, "__dict__")
    return fields


def _nearest_class(placeholder: Placeholder) -> type:
    """Return the value's class, or else its nearest base that this process has imported."""
    for module, name in (problem_of(placeholder).type_label, *_fields(placeholder)["base_names"]):
        kind = origins.find_loaded(module, name) if module != "builtins" else _builtin_class(name)
        if issubclass(type(kind), type):
            return kind  # type: ignore[no-any-return]
    return Placeholder


def _builtin_class(name: str) -> Any:
    """Find a built-in class by name. Some, such as `generator`, are only in `types`."""
    in_types = (kind for kind in vars(types).values() if type(kind) is type)
    return origins.find_loaded("builtins", name) or next(
        (kind for kind in in_types if kind.__name__ == name), None
    )


def _describe_by_current_line() -> str:
    """Describe a value that no path leads to, by the user's line that is running."""
    for frame, number in traceback.walk_stack(None):
        line = linecache.getline(frame.f_code.co_filename, number).strip()
        if line and origins.is_user_namespace(frame.f_globals):
            return f"A value that `{line}` uses"
    return "A value"
