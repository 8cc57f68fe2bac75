"""What takes the place of a value that cannot travel. It raises when it is used."""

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

Label = tuple[str, str]  # a class's module and qualified name
REPR_ENDS = "that could not be sent to this process"


class Placeholder:
    """Using it raises its Obstacle, with the path to the value. Only repr and isinstance answer."""

    def __init__(self, obstacle: SendProblem, bases: tuple[Label, ...] = ()) -> None:
        object.__getattribute__(self, "__dict__").update(obstacle=obstacle, bases=bases)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            # isinstance() answers as it would have, so code takes the same branch.
            kind = _nearest_class(self)
            # torch's C code takes isinstance() at its word, and would read a tensor's memory.
            if not torch_private.is_native_class(kind):
                return kind
        if name == "__deepcopy__":
            return lambda _memo: self  # so that whatever holds it can still be copied
        return raise_for_use(self)

    def __hash__(self) -> int:
        """Loading rebuilds the sets and dictionaries that hold it. Any later lookup is a use."""
        job = job_state.current()
        if not job.loading.active and not (job.is_spawned and job.report_placeholder_use is None):
            raise_for_use(self)
        return object.__hash__(self)

    def __get__(self, _instance: Any, _owner: Any = None) -> Any:
        """Reading an attribute of a class runs it, if it was a descriptor."""
        kind = _nearest_class(self)
        return raise_for_use(self) if kind is not Placeholder and hasattr(kind, "__get__") else self

    def __repr__(self) -> str:
        return f"<{problem_of(self).type_name} {REPR_ENDS}>"


def problem_of(placeholder: Placeholder) -> SendProblem:
    obstacle: SendProblem = object.__getattribute__(placeholder, "obstacle")
    return obstacle


def base_names_of(kind: type) -> tuple[Label, ...]:
    """For isinstance(), in a process that lacks the class itself."""
    return tuple((str(base.__module__), base.__qualname__) for base in kind.__mro__[1:-1])


def _nearest_class(placeholder: Placeholder) -> type:
    label = problem_of(placeholder).type_label
    for module, name in (label, *object.__getattribute__(placeholder, "bases")):
        kind = origins.find_loaded(module, name) if module != "builtins" else _builtin(name)
        if issubclass(type(kind), type):
            return kind  # type: ignore[no-any-return]
    return Placeholder


def _builtin(name: str) -> Any:
    """Such as a generator's class, which has its name only in `types`."""
    unnamed = (kind for kind in vars(types).values() if type(kind) is type)
    return origins.find_loaded("builtins", name) or next(
        (kind for kind in unnamed if kind.__name__ == name), None
    )


def locate_problem(placeholder: Placeholder) -> LocatedProblem:
    # Found on use, since a search at every start would slow the loaders that never trip.
    notes, job = object.__getattribute__(placeholder, "__dict__"), job_state.current()
    if "finding" not in notes:
        roots = {**job.roots, **origins.main_globals()}
        (notes["finding"],) = problem_paths.locate_problems(
            roots, [(placeholder, problem_of(placeholder))], _on_this_line()
        )
    finding: LocatedProblem = notes["finding"]
    return finding.with_fix(job.fixes.get(finding.problem.origin))


def _on_this_line() -> str:
    """For one that no path leads to."""
    for frame, number in traceback.walk_stack(None):
        line = linecache.getline(frame.f_code.co_filename, number).strip()
        if line and origins.is_user_namespace(frame.f_globals):
            return f"A value that `{line}` uses"
    return "A value"


def passed_on(placeholder: Placeholder) -> SendProblem:
    """For a child of this process, which has no more of the value than we do."""
    obstacle = problem_of(placeholder)
    fix = job_state.current().fixes.get(obstacle.origin, obstacle.fix)
    return obstacle.copy_with(fix=fix, origin=0, is_final=True)


def raise_for_use(placeholder: Placeholder, *_args: Any, **_kwargs: Any) -> NoReturn:
    job = job_state.current()
    if job.report_placeholder_use is None or job.loading.active:
        raise problem_of(placeholder).copy_with()  # a copy, so that the stand-in holds no traceback
    finding = locate_problem(placeholder)
    job.report_placeholder_use(finding)  # the caller may swallow the exception
    raise NotShippableError(str(finding))


_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_USES = (
    "setattr delattr call iter next reversed len contains getitem setitem delitem bool str format "
    "bytes int float index neg abs invert lt le gt ge enter exit aenter aexit aiter anext await "
    "fspath eq ne pos complex round trunc floor ceil dir buffer instancecheck subclasscheck "
    "array_ufunc array_function"
)
for _use in [*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))]:
    setattr(Placeholder, f"__{_use}__", raise_for_use)
