"""The variables and coordinates of a forecast, and writers that put one state at a time into memory, NetCDF or zarr.

Dimensions of a variable, before latitude and longitude. Those in brackets are optional:
    weatherbench    time (the start), [number], prediction_timedelta, [level]
    valid-time      time (the valid time), [level]; for one start and one member
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
lazy import netCDF4
lazy import zarr

from nanoweather import data, filesystem, inference, sources

LAYOUTS = ("weatherbench", "valid-time")
SUFFIXES = (".nc", ".nc4", ".zarr")
SOURCE_PREFIX = "nanoweather "  # the `source` attribute of our files begins with this
STANDARD_NAMES = dict(
    z="geopotential",
    t="air_temperature",
    q="specific_humidity",
    u="eastward_wind",
    v="northward_wind",
    t2m="air_temperature",
    u10="eastward_wind",
    v10="northward_wind",
    msl="air_pressure_at_mean_sea_level",
)
HEIGHTS = dict(t2m=2, d2m=2, u10=10, v10=10)  # metres above the surface
COORDINATE_ATTRIBUTES = dict(
    start=dict(standard_name="forecast_reference_time"),
    lead=dict(standard_name="forecast_period"),
    valid_time=dict(standard_name="time"),
    number=dict(standard_name="realization"),
    level=dict(standard_name="air_pressure", units="hPa", positive="down"),
    height=dict(standard_name="height", units="m", positive="up"),
    latitude=dict(standard_name="latitude", units="degrees_north"),
    longitude=dict(standard_name="longitude", units="degrees_east"),
)
ABSENT = -1  # the field index of a level that a variable does not have

type StateWriter = Callable[[Mapping[str, int], np.ndarray], None]  # takes an index by dimension, and a state [M, H, W]


@dataclass(frozen=True)
class OutputVariable:
    """One variable of the output: a surface field, or all the levels of an upper-air variable."""

    sizes: dict[str, int]  # by dimension, in order
    attributes: dict[str, str]
    field_indices: np.ndarray  # into the model's fields; [levels], or a scalar for a surface field


class ForecastSchema:
    """Everything in a forecast file except the forecast values.

    `metadata` is a Dataset with the coordinates, the global attributes and the land-sea mask.
    """

    def __init__(
        self,
        model: inference.TrainedModel,
        available_fields: Sequence[str],
        selected_fields: Sequence[str],
        starts: np.ndarray,
        leads: Sequence[int],
        member_count: int | None,
        layout: str,
    ) -> None:
        if layout not in LAYOUTS:
            raise data.InputError(f"layout must be one of {', '.join(LAYOUTS)}, got {layout!r}")
        source = f"{SOURCE_PREFIX}{Path(model.saved['model']).stem}, {model.saved['size']} size"
        self.metadata = xr.Dataset(attrs=dict(Conventions="CF-1.11", source=source, **model.identity))
        start_times = starts.astype("M8[s]")
        lead_times = np.array(leads) * data.HOUR
        if layout == "weatherbench":
            self.add_start_and_lead_axes(start_times, lead_times, member_count)
        else:
            self.add_valid_time_axis(start_times, lead_times, member_count)
        self.add_grid(model)

        # Variables share one level axis, so each gets every selected level at which it is available.
        selection = [data.parse_field_name(field) for field in selected_fields]
        levels = sorted({level for _, level in selection if level})
        if levels:
            self.add_coordinate("level", "level", "level", levels)
        indices = {data.parse_field_name(field): model.fields.index(field) for field in available_fields}
        self.variables: dict[str, OutputVariable] = {}
        for name, level in selection:
            index = indices[name, level]
            column = [indices.get((name, pressure), ABSENT) for pressure in levels]
            self.add_variable(name, model.units[index], np.array(column if level else index))

    def add_coordinate(self, name: str, kind: str, dimensions: str | tuple[str, ...], values: Any) -> None:
        """Add a coordinate with the attributes COORDINATE_ATTRIBUTES[kind]. CF allows it no fill value."""
        self.metadata.coords[name] = xr.Variable(dimensions, values, COORDINATE_ATTRIBUTES[kind], dict(_FillValue=None))

    def add_start_and_lead_axes(self, starts: np.ndarray, leads: np.ndarray, member_count: int | None) -> None:
        """Add the leading dimensions of the weatherbench layout."""
        self.add_coordinate("time", "start", "time", starts)
        self.add_coordinate("prediction_timedelta", "lead", "prediction_timedelta", leads.astype("m8[ns]"))
        self.add_coordinate("valid_time", "valid_time", ("time", "prediction_timedelta"), starts[:, None] + leads)
        self.time_coordinates = ["valid_time"]
        # Each dimension maps to the key of a state's index that selects along it.
        self.index_keys = dict(time="start", number="member", prediction_timedelta="lead")
        if member_count:
            self.add_coordinate("number", "number", "number", np.arange(member_count))
        else:
            del self.index_keys["number"]

    def add_valid_time_axis(self, starts: np.ndarray, leads: np.ndarray, member_count: int | None) -> None:
        """Add the leading dimension of the valid-time layout."""
        if len(starts) > 1 or member_count:
            raise data.InputError(
                f"--layout valid-time holds one start and no members, got {len(starts)} starts and "
                f"{member_count or 'no'} members. Give one --time without --members, or use the default layout"
            )
        self.add_coordinate("time", "valid_time", "time", starts[0] + leads)
        self.add_coordinate("forecast_reference_time", "start", (), starts[0])
        self.add_coordinate("prediction_timedelta", "lead", "time", leads.astype("m8[ns]"))
        self.time_coordinates = []  # CDO finds both by their standard names, and warns if a variable lists them
        self.index_keys = dict(time="lead")

    def add_grid(self, model: inference.TrainedModel) -> None:
        """Add the latitudes and longitudes, and the land-sea mask if the checkpoint has it in physical units."""
        self.add_coordinate("latitude", "latitude", "latitude", model.latitudes)
        self.add_coordinate("longitude", "longitude", "longitude", model.longitudes)
        if (mask := model.saved.get("land_sea_mask")) is not None:
            attributes = dict(standard_name="land_area_fraction", units="1")
            encoding = dict(coordinates=None)  # or xarray would attach the scalar heights to it
            self.metadata["land_sea_mask"] = xr.Variable(("latitude", "longitude"), mask.numpy(), attributes, encoding)

    def add_variable(self, name: str, units: str, field_indices: np.ndarray) -> None:
        """Add the variable with the short name `name`, such as "z" or "t2m"."""
        dimensions = [*self.index_keys, *(["level"] if field_indices.ndim else []), "latitude", "longitude"]
        attributes = dict(units=units, short_name=name)
        if name in STANDARD_NAMES:
            attributes["standard_name"] = STANDARD_NAMES[name]
        coordinates = list(self.time_coordinates)
        if name in HEIGHTS:
            coordinates.append(f"height_{HEIGHTS[name]}m")
            self.add_coordinate(coordinates[-1], "height", (), float(HEIGHTS[name]))
        if coordinates:
            attributes["coordinates"] = " ".join(coordinates)
        sizes = {dimension: self.metadata.sizes[dimension] for dimension in dimensions}
        self.variables[sources.LONG_NAMES.get(name, name)] = OutputVariable(sizes, attributes, field_indices)

    def write_state(self, arrays: Mapping[str, Any], index: Mapping[str, int], state: np.ndarray) -> None:
        """Copy `state` [M, H, W] into the variables' `arrays`. `index` has the keys start, member and lead."""
        leading_index = tuple(index[key] for key in self.index_keys.values())
        for name, variable in self.variables.items():
            is_absent = (variable.field_indices == ABSENT)[..., None, None]
            arrays[name][leading_index] = np.where(is_absent, np.nan, state[variable.field_indices])


# ---- Writers


def allocate_dataset(schema: ForecastSchema) -> tuple[xr.Dataset, StateWriter]:
    """Return an uninitialized forecast in memory, and the function that fills it."""
    dataset = schema.metadata.copy()
    for name, variable in schema.variables.items():
        values = np.empty(tuple(variable.sizes.values()), np.float32)
        attributes = dict(variable.attributes)
        encoding = dict(coordinates=attributes.pop("coordinates", None))  # where xarray keeps this attribute
        dataset[name] = xr.Variable(tuple(variable.sizes), values, attributes, encoding)
    return dataset, functools.partial(schema.write_state, {name: dataset[name].values for name in schema.variables})


@contextlib.contextmanager
def create_netcdf_arrays(schema: ForecastSchema, path: Path) -> Iterator[dict[str, Any]]:
    """Create a NetCDF file, and yield its empty variables."""
    schema.metadata.to_netcdf(path, engine="netcdf4")
    with netCDF4.Dataset(path, "a") as file:
        file.set_fill_off()  # every value gets written, so there is no need to fill the file first
        for name, variable in schema.variables.items():
            array = file.createVariable(name, "f4", tuple(variable.sizes), fill_value=np.nan, contiguous=True)
            array.setncatts(variable.attributes)
        yield file.variables


def open_zarr_store(path: Path) -> Any:
    """Return the zarr store at a local `path`. Given a string, zarr would parse # and ? as parts of a URL."""
    try:
        return zarr.storage.LocalStore(path)
    except ImportError:
        raise data.InputError(f"{path.name} needs the zarr package: pip install zarr") from None


@contextlib.contextmanager
def create_zarr_arrays(schema: ForecastSchema, path: Path) -> Iterator[dict[str, Any]]:
    """Create a zarr group in format 2, and yield its empty arrays. A chunk is one state of one variable."""
    store = open_zarr_store(path)
    # zarr writes metadata files concurrently, and continues after one fails, even while the directory is being
    # removed. So create them in memory, and write them in sequence.
    files: dict[str, Any] = {}
    memory_store = zarr.storage.MemoryStore(files)
    schema.metadata.to_zarr(memory_store, zarr_format=2, consolidated=False)
    group = zarr.open_group(memory_store, mode="a")
    for name, variable in schema.variables.items():
        attributes: dict[str, Any] = dict(variable.attributes, _ARRAY_DIMENSIONS=list(variable.sizes))
        group.create_array(
            name,
            shape=tuple(variable.sizes.values()),
            chunks=tuple(1 if axis in schema.index_keys else size for axis, size in variable.sizes.items()),
            dtype="f4",
            fill_value=np.nan,
            attributes=attributes,
        )
    zarr.consolidate_metadata(memory_store)
    for key, contents in files.items():
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        (path / key).write_bytes(contents.to_bytes())
    yield {name: zarr.open_array(store, path=name, mode="r+") for name in schema.variables}


@contextlib.contextmanager
def create_file(schema: ForecastSchema, temporary_path: Path, output_path: Path) -> Iterator[StateWriter]:
    """Create a NetCDF or zarr file at `temporary_path`, and yield the function that fills it.

    A failed write raises an InputError that names `output_path`. Errors of the caller's block pass unchanged.
    """
    create_arrays = create_zarr_arrays if output_path.suffix.lower() == ".zarr" else create_netcdf_arrays

    def write_state(index: Mapping[str, int], state: np.ndarray) -> None:
        with filesystem.report_write_errors(output_path):
            schema.write_state(arrays, index, state)

    stack = contextlib.ExitStack()
    try:
        with filesystem.report_write_errors(output_path):
            arrays = stack.enter_context(create_arrays(schema, temporary_path))
        yield write_state
    finally:
        with filesystem.report_write_errors(output_path):
            stack.close()


# ---- Reading


def open_first_rollout(path: Path) -> xr.Dataset:
    """Lazily open the first start and member of a file that forecast.py wrote, in either layout.

    Variables have the dimensions prediction_timedelta, [level], latitude and longitude. `time` is the scalar start.
    """
    try:
        if path.is_dir():
            dataset = xr.open_dataset(open_zarr_store(path), engine="zarr", decode_timedelta=True)
        else:
            dataset = xr.open_dataset(path, engine="netcdf4", decode_timedelta=True)
    except (OSError, ValueError) as error:
        raise data.InputError(f"{path} is damaged, or is not a file that forecast.py wrote ({error})") from None
    if not str(dataset.attrs.get("source")).startswith(SOURCE_PREFIX) or "prediction_timedelta" not in dataset.coords:
        dataset.close()
        raise data.InputError(f"{path} is not a file that forecast.py wrote")
    if "forecast_reference_time" in dataset.coords:
        rollout = dataset.swap_dims(time="prediction_timedelta").rename(
            time="valid_time", forecast_reference_time="time"
        )
    else:
        rollout = dataset.isel(time=0, number=0, missing_dims="ignore")
    rollout.set_close(dataset.close)
    return rollout
