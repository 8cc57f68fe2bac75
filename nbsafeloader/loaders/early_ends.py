"""A StopIteration that escapes a dataset ends the loop, as if the epoch were over. Say so.

Some datasets mean it to, so it stays what it is without us, and does not become an error.
"""

from __future__ import annotations

import traceback

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import is_new_notice, say
from nbsafeloader.base.this_process import this_process
from nbsafeloader.status import frames
from nbsafeloader.status.shared_status import name_of_index


def tell_if_from_a_sample(error: StopIteration) -> None:
    """For a loader that has no workers. As a rule the error is the sampler's, at the true end."""
    stack = [*traceback.walk_tb(error.__traceback__)]
    fetch = torch_private.FETCH.find()
    at = next((at for at, (f, _) in enumerate(stack) if fetch and f.f_code is fetch.__code__), None)
    if at is None:
        return
    inside = stack[at + 1 :]
    reads = (f for f, _ in inside if f.f_code.co_name == "__getitem__" and f.f_code.co_argcount > 1)
    doing = "making a batch"
    if read := next(reads, None):
        doing = f"reading sample {name_of_index(read.f_locals.get(read.f_code.co_varnames[1]))}"
    places = [frames.Frame(f.f_code.co_filename, row, f.f_code.co_name) for f, row in inside]
    line = frames.best_line(places[::-1])
    name = type(stack[at][0].f_locals["self"].dataset).__name__
    tell(f"DataLoader({name})", doing, frames.name_cells(str(line or "")))


def tell(loader_name: str, doing: str, line: str) -> None:
    if is_new_notice(f"{this_process.cell_number} {loader_name} StopIteration"):
        say(
            f"the epoch of {loader_name} ended early, because StopIteration was raised while "
            f"{doing}. The remaining samples were skipped.\n"
            + f"  {line}\n" * bool(line)
            + "Unless you meant that, handle the empty case there, as with next(iterator, None)."
        )
