"""Note the user's calls such as `Sequence.register(Tensor)`, whose effect Python keeps in C."""

from __future__ import annotations

import sys
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.pickling import job_state


def _patch(patches: Patches) -> None:
    patches.wrap("abc:ABCMeta.register", _register)


PATCHES = {"abc": _patch}


def _register(original: Any, abstract: type, subclass: Any) -> Any:
    """If either class is the user's own, it takes the registration along."""
    registered = original(abstract, subclass)
    are_libraries = not any(
        origins.is_user_module(each.__module__) for each in (abstract, subclass)
    )
    if are_libraries and origins.is_user_namespace(sys._getframe(2).f_globals):
        job_state.current().virtual_subclasses[abstract, subclass] = True
    return registered
