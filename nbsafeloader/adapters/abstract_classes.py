"""Record the user's calls such as `Sequence.register(Tensor)`, so that children can repeat them.

Python keeps the effect of such a call in C, where a comparison of libraries cannot see it.
"""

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
    """Record a call for two libraries' classes. A user's class is sent with its registrations."""
    registered = original(abstract, subclass)
    are_libraries = not any(
        origins.is_user_module(each.__module__) for each in (abstract, subclass)
    )
    if are_libraries and origins.is_user_namespace(sys._getframe(2).f_globals):
        job_state.current().virtual_subclasses[abstract, subclass] = True
    return registered
