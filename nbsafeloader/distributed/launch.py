"""`launch()`: check the arguments in the parent, and pass the request to a back end."""

from __future__ import annotations

import datetime
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.distributed import local, on_ray
from nbsafeloader.distributed.rank import ProcessGroup

Result = TypeVar("Result")


@stable_name
def launch(
    fn: Callable[..., Result],
    *args: Any,
    nprocs: int,
    backend: str = "local",
    group_backend: str | None = None,
    timeout: float | datetime.timedelta = 1800,
) -> list[Result]:
    """Call `fn(*args)` on `nprocs` ranks of a ready process group; return their results in order.

    `args` are copied. `backend` is "local" or "ray". `group_backend` defaults to "nccl", with one
    GPU for each rank, where there are GPUs, and otherwise to "gloo". `timeout` is how many
    seconds a rank waits for the others in a collective.
    """
    import torch.distributed as dist

    if not callable(fn):
        raise TypeError(f"launch() needs a function first, not a {type(fn).__name__}.")
    if isinstance(nprocs, bool) or not hasattr(nprocs, "__index__"):
        raise TypeError(f"nprocs must be a whole number, not {nprocs!r}.")
    if nprocs < 1:
        raise ValueError(f"nprocs is {nprocs}, but there must be at least 1 rank.")
    if backend not in ("local", "ray"):
        raise ValueError(
            f"backend is {backend!r}, but must be 'local' or 'ray'. "
            "For the process group's, pass group_backend."
        )
    if not isinstance(timeout, datetime.timedelta):
        timeout = datetime.timedelta(seconds=timeout)
    if timeout.total_seconds() <= 0:
        raise ValueError("timeout must be more than 0 seconds.")
    if not dist.is_available():
        raise RuntimeError("This build of torch has no torch.distributed.")
    named = [part.rpartition(":")[2] for part in (group_backend or "gloo").split(",")]
    for name in named if backend == "local" else ():
        if name.lower() not in dist.Backend.backend_list or not dist.is_backend_available(name):
            raise ValueError(f"group_backend is {group_backend!r}, which this torch does not have.")
    run = local.run if backend == "local" else on_ray.run
    return run(fn, args, ProcessGroup(operator.index(nprocs), group_backend, timeout))
