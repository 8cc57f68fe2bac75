"""The reducer for pyarrow's ParquetFile. It hides its path and options, so a patch records them."""

from __future__ import annotations

import copy
import os
from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers.readers import reopening
from nbsafeloader.reducers.readers.reopening import ReaderFile, not_on_disk


def _patch(patches: Patches) -> None:
    patches.wrap("pyarrow.parquet:ParquetFile.__init__", _record_arguments)


PATCHES = {"pyarrow.parquet": _patch}


def _record_arguments(original: Any, file: Any, source: Any, *args: Any, **options: Any) -> None:
    on_disk = ReaderFile.before_reading(source) if _is_path(source) else None
    original(file, source, *args, **options)
    if columns := options.get("read_dictionary"):
        options["read_dictionary"] = copy.copy(columns)
    reopening.record_opening(file, (on_disk, source, args, options))


@reducer_for("pyarrow.parquet:ParquetFile")
def reduce_parquet(file: Any, destination: Destination) -> Reduced:
    if file.closed:
        raise errors.closed_handle_problem()
    on_disk, source, args, options = reopening.recorded_opening(file)
    is_local = type(options.get("filesystem")).__name__ in ("NoneType", "LocalFileSystem")
    if _is_path(source) and not (on_disk and is_local):
        raise not_on_disk()
    arguments = type(file), source, args, options  # an open file or a buffer has its own reducer
    return reopening.reduce_reader(file, destination, on_disk, _describe, _open, *arguments)


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _describe(file: Any) -> object:
    return file.metadata.num_rows, file.num_row_groups, str(file.schema_arrow)


def _open(kind: Any, source: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return kind(source, *args, **options)
