"""Reducers for rasterio's readers, with their open options, and for the active rasterio.Env."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers.readers import reopening
from nbsafeloader.reducers.readers.reopening import ReaderFile


@reducer_for("rasterio.io:DatasetReader")
def reduce_raster(raster: Any, destination: Destination) -> Reduced:
    if raster.closed:
        raise errors.closed_handle_problem()
    # A part of a file has a name such as netcdf:weather.nc:rain.
    file = raster.files[0] if raster.files and raster.files[0] in raster.name else raster.name
    source = ReaderFile.of_open_file(file, destination, stays_open=raster.driver != "VRT")
    arguments = raster.name, raster.driver, raster.options
    return reopening.reduce_reader(raster, destination, source, _describe, _open, *arguments)


@reducer_for("rasterio.io:DatasetWriter", "rasterio.io:BufferedDatasetWriter")
def refuse_writer(_raster: Any, _destination: Destination) -> Reduced:
    raise errors.open_writer_problem()


@reducer_for("rasterio._env:GDALEnv")
def reduce_environment(environment: Any, _destination: Destination) -> Reduced:
    """Start the environment in the child, since a mere copy would tell GDAL nothing.

    An active rasterio.Env reaches this reducer as part of the library's state.
    """
    return _start_environment, (type(environment), dict(environment.options))


def _describe(raster: Any) -> object:
    """Return the facts that would differ if options had been active only as the reader opened."""
    layout = raster.shape, raster.dtypes, raster.nodatavals, raster.mask_flag_enums
    place = raster.crs and raster.crs.to_wkt(), tuple(raster.transform)
    overviews = raster.overviews(1) if raster.count else None
    return layout, place, overviews, raster.scales, raster.offsets, raster.tags(ns="xml:VRT")


def _start_environment(kind: Any, options: dict[str, Any]) -> Any:
    from rasterio._env import del_gdal_config

    environment, rollback = kind(**options), job_state.current().rollback
    environment.start()
    rollback.callback(environment.stop)
    # By name, since each nested Env, such as rasterio.open's, moves the options to a new GDALEnv.
    for name in options:
        rollback.callback(del_gdal_config, name)
    return environment


def _open(name: str, driver: str, options: dict[str, Any]) -> Any:
    import rasterio

    return rasterio.open(name, "r", driver=driver, **options)
