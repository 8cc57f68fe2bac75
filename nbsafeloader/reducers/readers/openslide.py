"""The reducer for OpenSlide's slides. Their only setting is a cache, which changes no pixel."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers.readers import reopening
from nbsafeloader.reducers.readers.reopening import ReaderFile


@reducer_for("openslide:OpenSlide")
def reduce_slide(slide: Any, destination: Destination) -> Reduced:
    if not slide._osr._valid:
        raise errors.closed_handle_problem()
    source = ReaderFile.of_open_file(slide._filename, destination, stays_open=False)
    return reopening.reduce_reader(slide, destination, source, _describe, type(slide), source.name)


def _describe(slide: Any) -> object:
    """Return the properties, which include each level's size and a hash of the smallest level."""
    return sorted(slide.properties.items())
