"""The variables of a source: identified from their metadata, selected by field name, and read on demand."""

import os
import threading
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from nanoweather import data
from nanoweather.ingest import coordinates, formats, names

type Paths = str | os.PathLike | Sequence[str | os.PathLike] | xr.Dataset

DECODER_LOCK = threading.Lock()  # netCDF and ecCodes are not thread-safe


@dataclass(frozen=True, eq=False)
class LazyVariable:
    """One variable of one file, whose values have not been read.

    A record is one index along all dimensions other than level, latitude and longitude: for example one time, or one
    start, lead and ensemble member. Records are numbered in row-major order.
    """

    path: str
    name_in_file: str
    name: str  # ours, if the variable is known
    fields: list[str]  # one for each level
    array: xr.Variable
    record_sizes: dict[Hashable, int]
    level_dimension: Hashable | None
    grid_dimensions: tuple[Hashable, ...]  # latitude, longitude
    latitudes: np.ndarray
    longitudes: np.ndarray
    coordinates: dict[str, xr.Variable]  # any of valid_time, start_time, lead, member, hour and dayofyear
    error: str  # why the variable cannot be read, or ""; raised only if it is requested

    def __str__(self) -> str:
        return f"{self.name_in_file} in {self.path}"

    def get_chunk_size(self, dimension: Hashable | None, default: int = 1) -> int:
        """Return the length along `dimension` of the chunks in which the file stores the values."""
        return self.array.encoding.get("preferred_chunks", {}).get(dimension, default)

    def get_record_values(self, key: str) -> np.ndarray:
        """Return the coordinate `key` for each record. Dates are rounded to datetime64[s]."""
        values = self.coordinates[key].set_dims(self.record_sizes).values.ravel()
        if values.dtype.kind != "M":
            return values
        if np.isnat(values).any():
            raise data.InputError(f"{self} has a missing value (NaT) in its time coordinate. Remove that record")
        return (values + np.timedelta64(500, "ms")).astype("M8[s]")

    def check_dimensions(self, *keys: str) -> None:
        """Raise InputError unless the variable can be read, and the coordinates `keys` identify its records."""
        if self.error:
            raise data.InputError(self.error)
        known = {dimension for key in keys if key in self.coordinates for dimension in self.coordinates[key].dims}
        for dimension, size in self.record_sizes.items():
            if size > 1 and dimension not in known and names.normalize_name(dimension) != "expver":
                raise data.InputError(
                    f"{self} has the dimension {dimension}, which is not pressure levels or dates on the standard "
                    "calendar. Select one of its values or convert it"
                )

    def get_conversion(self) -> tuple[float, float]:
        """Return the factor and offset that convert the values to our units."""
        if self.name not in names.UNITS:
            return 1, 0
        units = self.array.attrs.get("units", "")
        if not names.normalize_units(units):
            name = names.resolve_parameter_code(names.normalize_name(self.name_in_file), self.array.attrs)
            units = names.infer_units(self.name, name)
        if conversion := names.find_conversion(units, names.UNITS[self.name]):
            return conversion
        raise data.InputError(f"{self} has the units '{units}'. Convert it to {names.UNITS[self.name]}")

    def get_packing_step(self) -> float:
        """Return the quantization step that the file declares, in our units, or 0."""
        encoding = self.array.encoding
        step = abs(encoding.get("packing_step", encoding.get("scale_factor", 0)))
        if "least_significant_digit" in encoding:
            step = max(step, 10.0 ** -int(encoding["least_significant_digit"]))
        return float(step * self.get_conversion()[0])

    def describe_record(self, record: int) -> str:
        """Return the variable, its file and, if it has one, the valid time of `record`."""
        if "valid_time" not in self.coordinates:
            return str(self)
        time = self.coordinates["valid_time"].set_dims(self.record_sizes).values.flat[record]
        return f"{self} at {time.astype('M8[s]')}"

    def read(self, records: np.ndarray, levels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return [records, levels, rows, columns] in our units, without a copy where possible. `levels` increase."""
        # Read the outer product of the indices along each record dimension, then select the records from it.
        indexers: dict[Hashable, Any] = {}
        block_indices = np.zeros(len(records), int)
        record_indices = np.unravel_index(records, tuple(self.record_sizes.values())) if self.record_sizes else ()
        for dimension, indices in zip(self.record_sizes, record_indices, strict=True):
            unique, inverse = np.unique(indices, return_inverse=True)
            indexers[dimension] = convert_to_slice(unique)
            block_indices = block_indices * len(unique) + inverse
        if self.level_dimension is not None:
            indexers[self.level_dimension] = convert_to_slice(levels)
        for dimension, indices in zip(self.grid_dimensions, (rows, columns), strict=True):
            indexers[dimension] = slice(indices.min(), indices.max() + 1)
        block = self.array.isel(indexers)
        is_zarr = "chunks" in self.array.encoding
        with formats.translate_errors(self.describe_record(records[0])), nullcontext() if is_zarr else DECODER_LOCK:
            values = block.values
        values = values.transpose([block.dims.index(dimension) for dimension in indexers])
        values = values.reshape(-1, len(levels), *values.shape[-2:])[convert_to_slice(block_indices)]
        values = values[:, :, convert_to_slice(rows - rows.min())][..., convert_to_slice(columns - columns.min())]
        factor, offset = self.get_conversion()
        return values if (factor, offset) == (1, 0) else values * np.float64(factor) + offset


def convert_to_slice(indices: np.ndarray) -> Any:
    """Return evenly spaced `indices` as a slice, which libraries read faster and NumPy does not copy."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step == 0 or not len(indices) or (np.diff(indices) != step).any():
        return indices
    stop = int(indices[-1] + np.sign(step))
    return slice(int(indices[0]), stop if stop >= 0 else None, step)


def format_list(items: Iterable[Any], max_count: int = 8) -> str:
    """Join the distinct `items` with commas, and give only the number of those past `max_count`."""
    texts = list(dict.fromkeys(map(str, items)))
    remainder = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + remainder


# ---- Scanning


def split_arrays(dataset: xr.Dataset) -> Iterator[xr.DataArray]:
    """Yield the numeric arrays, split along a dimension of variable names (earth2studio) or heights (THREDDS)."""
    for array in dataset.data_vars.values():
        if array.dtype.kind not in "iufb" or not array.ndim:
            continue
        heights = coordinates.find_heights(coordinates.list_coordinates(array))
        if "variable" in array.dims and array["variable"].dtype.kind in "OUST":
            for index, name in enumerate(array["variable"].values.astype(object)):
                part = array.isel(variable=index, drop=True).drop_attrs(deep=False)
                yield part.rename(name.decode() if isinstance(name, bytes) else name)
        elif heights is not None and heights.size > 1:
            yield from (array.isel({heights.dims[0]: index}) for index in range(heights.size))
        else:
            yield array


def make_variable(path: str, array: xr.DataArray, name: str, sibling_names: Collection[str]) -> LazyVariable:
    """Identify `array` under the normalized `name`."""
    candidates = coordinates.list_coordinates(array)
    levels = coordinates.find_pressure_levels(candidates, names.get_level_type(array.attrs))
    heights = coordinates.find_heights(candidates)
    variable, fields = names.identify_variable(
        name,
        array.attrs,
        None if levels is None else levels.values.ravel().tolist(),
        None if heights is None or heights.size != 1 else float(heights.values.item()),
        sibling_names,
    )
    level_dimension = levels.dims[0] if levels is not None and levels.ndim else None

    error = ""
    latitude = coordinates.find_horizontal(candidates, "latitude", "north")
    longitude = coordinates.find_horizontal(candidates, "longitude", "east")
    if latitude is None or longitude is None or latitude.dims == longitude.dims or not array.size:
        grid_type = array.attrs.get("GRIB_gridType", f"dimensions {dict(array.sizes)}")
        error = f"is empty or not on a latitude-longitude grid ({grid_type}). Regrid it or omit it"
        latitude = longitude = xr.Variable("absent", np.zeros(0))
    elif not fields:
        dimensions = ", ".join(map(str, array.dims))
        error = f"does not state its level (its dimensions are {dimensions}). Add a level coordinate in hPa"
    elif lead_name := coordinates.find_unitless_lead(candidates):
        error = f'has the lead coordinate {lead_name} without time units. Give it the attribute units="hours"'

    grid_dimensions = (*latitude.dims, *longitude.dims)
    record_sizes = {key: size for key, size in array.sizes.items() if key not in (level_dimension, *grid_dimensions)}
    found = coordinates.find_times(candidates)
    found |= {key: candidates[key] for key in ("hour", "dayofyear") if key in candidates}
    if (members := coordinates.find_members(candidates, record_sizes)) is not None:
        found["member"] = members
    return LazyVariable(
        path=path,
        name_in_file=str(array.name),
        name=variable,
        fields=fields,
        array=array.variable,
        record_sizes=record_sizes,
        level_dimension=level_dimension,
        grid_dimensions=grid_dimensions,
        latitudes=latitude.values.astype(float).round(6),
        longitudes=longitude.values.astype(float).round(6),
        coordinates={key: value for key, value in found.items() if set(value.dims) <= set(record_sizes)},
        error=error and f"{array.name} in {path} {error}",
    )


def identify_arrays(path: str, arrays: Sequence[xr.DataArray], sibling_names: Collection[str]) -> list[LazyVariable]:
    """Identify the arrays of one dataset by name, or by description if no named array has the same fields."""
    array_names = [names.resolve_parameter_code(names.normalize_name(array.name), array.attrs) for array in arrays]
    variables = [make_variable(path, *pair, sibling_names) for pair in zip(arrays, array_names, strict=True)]
    named_fields = {field for variable in variables for field in variable.fields}
    for index, (array, name) in enumerate(zip(arrays, array_names, strict=True)):
        descriptions = [text for text in names.list_descriptions(name, array.attrs) if text in names.VARIABLES]
        if variables[index].name in names.UNITS or not descriptions:
            continue
        described = make_variable(path, array, descriptions[0], sibling_names)
        # Any geopotential height without a level would pass for the orography.
        is_assumed_orography = described.name == "orography" and names.VARIABLES[descriptions[0]] == "z"
        if described.fields and named_fields.isdisjoint(described.fields) and not is_assumed_orography:
            variables[index] = described
    return [variable for variable in variables if len(variable.latitudes) or variable.name in names.UNITS]


def list_datasets(paths: Paths) -> list[tuple[str, xr.Dataset]]:
    """Return each dataset in `paths`, with the label that messages give it."""
    if isinstance(paths, xr.Dataset):
        return [(paths.encoding.get("source", "the dataset"), paths)]
    path_list: Any = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [item for location in formats.expand_paths(path_list) for item in formats.open_datasets(location)]


def scan_variables(paths: Paths) -> list[LazyVariable]:
    """Return the gridded variables in files, directories, globs, URLs or a Dataset. Only metadata is read."""
    with warnings.catch_warnings(action="ignore"):  # the libraries warn of metadata style and of future defaults
        datasets = list_datasets(paths)
        groups = []
        for path, dataset in datasets:
            with formats.translate_errors(path):
                groups.append((path, list(split_arrays(coordinates.decode_times(dataset)))))
        sibling_names = {names.normalize_name(array.name) for _, arrays in groups for array in arrays}
        variables = []
        for path, arrays in groups:
            with formats.translate_errors(path):
                variables += identify_arrays(path, arrays, sibling_names)
    return variables


# ---- Selecting


def resolve_fields(
    variables: Sequence[LazyVariable], requested: str | Sequence[str] | None, missing_ok: bool = False
) -> list[str]:
    """Return the fields that `requested` names, in its order. None requests those of data.FIELDS that are present."""
    variable_names = {field: variable.name for variable in variables for field in variable.fields}
    fields = []
    missing = []
    for name in data.parse_field_selection(requested or data.FIELDS):
        variable_name = names.VARIABLES.get(name, name)
        matches = data.match_fields(variable_name, list(variable_names))
        matches = [field for field in matches if variable_names[field] == variable_name] or matches
        if variable_name in data.UPPER_AIR:  # "u" does not select "u10", nor "z" an unrelated "z0"
            matches = [field for field in matches if variable_names[field] == variable_name]
        fields += sorted(matches, key=lambda field: data.parse_field_name(field)[1])
        if not matches:
            missing.append(name)
    if fields and (missing_ok or not requested or not missing):
        return list(dict.fromkeys(fields))

    missing_variables = {data.parse_field_name(name)[0] for name in missing}
    related = [variable for variable in variables if variable.name in missing_variables] or variables
    errors = [variable.error for variable in related if variable.error and variable.name in missing_variables]
    present = format_list((field for variable in related for field in variable.fields), 40) or "no gridded variable"
    remedy = errors[0] if errors else f"There is: {present}. Add the file that has it, or choose others with --fields"
    subject = format_list(missing) if requested else "each of the 69 usual fields"
    paths = format_list((variable.path for variable in related), 3) or "the source"
    raise data.InputError(f"{subject} is missing from {paths}. {remedy}")


def get_field_units(field: str, variables: Sequence[LazyVariable]) -> str:
    """Return the units in which `field` is read. All of the `variables` that hold it must convert to them."""
    first, *others = (variable for variable in variables if field in variable.fields)
    if first.name in names.UNITS:
        for variable in first, *others:
            variable.get_conversion()
        return names.UNITS[first.name]
    units = str(first.array.attrs.get("units", ""))
    for variable in others:
        if names.normalize_units(variable.array.attrs.get("units", "")) != names.normalize_units(units):
            raise data.InputError(f"{first} and {variable} have different units. Convert one of them")
    return units.replace("**", "")
