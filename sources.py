"""Users' files as named fields on one grid, in SI units. Variables are identified by name, coordinate and unit.

    source = sources.open(["era5/"], ["z500", "t", "msl"], region=(30, 70, -20, 40))
    state = source.read([-1])  # at the last of source.times: float32 [1, M, H, W]

In nanoweather/ingest/, formats.py opens the files and variables.py identifies their variables without reading any
values. This file puts the variables on one grid and one time axis, and checks every value as it is read.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nanoweather import cli, data
from nanoweather.ingest import grids, names, validation
from nanoweather.ingest.forecast_files import ClimatologySource, ForecastSource
from nanoweather.ingest.grids import COORDINATE_TOLERANCE, GridMapper, GridMapping, Region, describe_grid
from nanoweather.ingest.names import LONG_NAMES, normalize_units
from nanoweather.ingest.variables import (
    LazyVariable,
    Paths,
    convert_to_slice,
    format_list,
    get_field_units,
    resolve_fields,
    scan_variables,
)

__all__ = [
    "COORDINATE_TOLERANCE",
    "LONG_NAMES",
    "ClimatologySource",
    "ForecastSource",
    "Source",
    "describe_grid",
    "normalize_units",
    "open",
    "open_climatology",
    "open_forecast",
]

type FieldNames = str | Sequence[str] | None
type TargetGrid = tuple[ArrayLike, ArrayLike] | None  # latitudes, longitudes


@dataclass(frozen=True, eq=False)
class TimeSeries:
    """Records of one variable at distinct valid times. A variable that repeats times forms several series."""

    variable: LazyVariable
    mapping: GridMapping
    times: np.ndarray  # increasing
    records: np.ndarray  # the record of each time
    is_padded: bool  # an all-NaN record is padding, and another series has that time

    def read(self, indices: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return [indices, levels, rows, columns] at `times[indices]`, before regridding."""
        return self.variable.read(self.records[indices], levels, self.mapping.rows, self.mapping.columns)


def split_into_series(variable: LazyVariable, mapping: GridMapping) -> Iterator[TimeSeries]:
    """Yield the series of the first record at each time, then that of the second records, and so on."""
    times = variable.get_record_values("valid_time")
    records = np.arange(len(times))
    has_repeats = len(np.unique(times)) < len(times)
    if (
        not has_repeats
        and "GRIB_paramId" in variable.array.attrs
        and variable.coordinates["valid_time"].squeeze().ndim > 1
    ):
        # cfgrib arranges accumulations by start and step, and fills the cells that have no message with NaN.
        frames = (variable.read(record, np.array([0]), mapping.rows, mapping.columns) for record in records[:, None])
        records = records[[not np.isnan(frame).all() for frame in frames]]
    while len(records):
        unique_times, first_indices = np.unique(times[records], return_index=True)
        yield TimeSeries(variable, mapping, unique_times, records[first_indices], has_repeats)
        records = np.delete(records, first_indices)


def check_time_axis(variable: LazyVariable) -> None:
    """Raise InputError unless `variable` has one value of each field for each of its valid times."""
    variable.check_dimensions("valid_time")
    if "valid_time" not in variable.coordinates:
        raise data.InputError(f"{variable} has no dates on the standard calendar. Add its time")
    if "member" in variable.coordinates and len(np.unique(variable.coordinates["member"])) > 1:
        raise data.InputError(f"{variable} has several ensemble members. Select one of them")


def select_variables(variables: Sequence[LazyVariable], fields: Sequence[str]) -> list[LazyVariable]:
    """Return the `variables` that hold any of `fields`."""
    return [variable for variable in variables if not set(variable.fields).isdisjoint(fields)]


def make_grid_mapper(variables: Sequence[LazyVariable], region: Region | None, target_grid: TargetGrid) -> GridMapper:
    """Return a mapper to `target_grid`, or else to the points inside `region`, which all `variables` must share."""
    if target_grid is not None:
        return GridMapper(target_grid, can_regrid=True)
    for variable in variables:
        if variable.error:
            raise data.InputError(variable.error)
    first_grid = grids.get_variable_grid(variables[0], region)
    distinct = {(variable.latitudes.tobytes(), variable.longitudes.tobytes()): variable for variable in variables}
    for variable in distinct.values():
        grid = grids.get_variable_grid(variable, region)
        for angles, first_angles in zip(grid, first_grid, strict=True):
            if len(angles) != len(first_angles) or grids.find_angle_indices(angles, first_angles) is None:
                raise data.InputError(
                    f"the grids disagree: {variables[0]} has {describe_grid(*first_grid)}, but {variable} has "
                    f"{describe_grid(*grid)}. Omit one, or choose a --region that both cover or a --resolution"
                )
    return GridMapper(first_grid, can_regrid=False)


class Source:
    """Fields on one grid, at the valid times that all of them have.

    `fields` and `units` are lists, and `times` (datetime64[s]) increase. `notes` describe the times that were left
    out, and `regridding` is a sentence for the user if the values are regridded. `forecast_start` is the latest
    start if the fields come from a forecast with several steps, and None otherwise.
    """

    def __init__(
        self,
        variables: Sequence[LazyVariable],
        fields: Sequence[str],
        region: Region | None = None,
        period: Sequence[str] | None = None,
        target_grid: TargetGrid | GridMapper = None,
        step_hours: int | None = None,
        excluded_periods: Sequence[Sequence[str]] = (),
    ) -> None:
        self.fields = list(fields)
        self.variables = select_variables(variables, fields)
        for variable in self.variables:
            check_time_axis(variable)
        self.units = [get_field_units(field, self.variables) for field in fields]
        self.variables.sort(key=LazyVariable.get_packing_step)  # of duplicates, the most precise is kept

        if not isinstance(target_grid, GridMapper):
            target_grid = make_grid_mapper(self.variables, region, target_grid)
        self.mapper = target_grid
        self.latitudes = self.mapper.latitudes
        self.longitudes = self.mapper.longitudes
        self.series = [
            series
            for variable in self.variables
            for series in split_into_series(variable, self.mapper.get_mapping(variable))
        ]
        self.regridding = self.mapper.regridding
        self.series_by_field = {
            field: [series for series in self.series if field in series.variable.fields] for field in fields
        }
        self.spans = np.array([series.times[[0, -1]] for series in self.series])  # [series, 2]

        self.notes: list[str] = []
        self.times = self.find_common_times(self.select_times(period, step_hours, excluded_periods))
        self.forecast_start = self.find_forecast_start()

    def select_times(
        self, period: Sequence[str] | None, step_hours: int | None, excluded_periods: Sequence[Sequence[str]]
    ) -> np.ndarray:
        """Return the times of any series that are in `period`, at multiples of `step_hours`, and not excluded."""
        all_times = np.unique(np.concatenate([series.times for series in self.series]))
        extent = f"{self.variables[0].path} and the other files run from {all_times[0]} to {all_times[-1]}"
        times = all_times[data.is_in_period(all_times, period)] if period else all_times
        for excluded in excluded_periods:
            if not data.is_in_period(all_times, excluded).any():
                raise data.InputError(f"--exclude {'/'.join(excluded)} holds none of the source's times: {extent}")
            times = times[~data.is_in_period(times, excluded)]
        if not len(times):
            raise data.InputError(f"no time is left: {extent}")
        if step_hours:
            times = times[times.astype(int) % (3600 * step_hours) == 0]
        if not len(times):
            raise data.InputError(f"no time is a multiple of --step-hours {step_hours} from 00 UTC: {extent}")
        return times

    def find_common_times(self, times: np.ndarray) -> np.ndarray:
        """Leave out the `times` that lack a whole variable. Refuse one that lacks only some levels of a variable."""
        has_field = {field: np.zeros(len(times), bool) for field in self.fields}
        has_variable: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(times), bool))
        for series in self.series:
            indices = data.find_time_indices(times, series.times)
            indices = indices[indices >= 0]
            has_variable[series.variable.name][indices] = True
            for field in has_field.keys() & series.variable.fields:
                has_field[field][indices] = True
        is_common = np.all(list(has_variable.values()), 0)
        for field, (first, *_) in self.series_by_field.items():
            if len(missing := times[is_common & ~has_field[field]]):
                other = self.find_series(missing[0], first.variable.name)
                raise data.InputError(
                    f"{field} is missing at {missing[0]}, where {other.variable.path} has other levels. "
                    "Add the file that has it, or narrow --fields or --period"
                )
        for name, is_present in has_variable.items():
            if len(missing := times[~is_present]):
                self.notes.append(f"{name} lacks {len(missing)} of the times, from {missing[0]} to {missing[-1]}")
        if not is_common.any():
            paths = format_list((variable.path for variable in self.variables), 3)
            raise data.InputError(f"the fields of {paths} share no time: {'; '.join(self.notes)}. Narrow --fields")
        return times[is_common]

    def find_series(self, time: np.datetime64, variable_name: str | None = None) -> TimeSeries:
        """Return the first series that has `time`, optionally of one variable."""
        candidates = (series for series in self.series if variable_name in (None, series.variable.name))
        return next(series for series in candidates if time in series.times)

    def find_forecast_start(self) -> np.datetime64 | None:
        """Return the latest start if every variable has a start with several valid times, and None otherwise."""
        steps = defaultdict(list)
        for variable in self.variables:
            if "lead" in variable.coordinates:
                times = [variable.get_record_values(key) for key in ("start_time", "valid_time")]
                steps[variable.name].append(np.stack(times, 1))
        starts = [np.unique(np.concatenate(pairs), axis=0)[:, 0] for pairs in steps.values()]
        has_all_variables = len(steps) == len({variable.name for variable in self.variables})
        if has_all_variables and all(len(np.unique(times)) < len(times) for times in starts):
            return min(times.max() for times in starts)
        return None

    def read(self, time_indices: Sequence[int] | np.ndarray | slice, fields: Sequence[str] | None = None) -> np.ndarray:
        """Return the checked values at `times[time_indices]`: float32 [times, M, H, W]. Thread-safe."""
        fields = fields or self.fields
        times, order = np.unique(self.times[time_indices], return_inverse=True)
        output = np.empty((len(times), len(fields), len(self.latitudes), len(self.longitudes)), np.float32)
        origins = np.full(output.shape[:2], -1)  # the index of the series that gave each frame
        overlaps = np.searchsorted(times, self.spans[:, 0]) < np.searchsorted(times, self.spans[:, 1], "right")
        for series_index in np.flatnonzero(overlaps):
            series = self.series[series_index]
            variable = series.variable
            series_indices = data.find_time_indices(series.times, times)
            found = np.flatnonzero(series_indices >= 0)  # indices into `times`
            levels = [level for level, field in enumerate(variable.fields) if field in fields]
            if not levels or not len(found):
                continue
            block = series.read(series_indices[found], np.array(levels))
            for level, values in zip(levels, block.swapaxes(0, 1), strict=True):
                field = variable.fields[level]
                field_index = fields.index(field)
                indices = found
                if series.is_padded:
                    has_values = ~np.isnan(values).all((1, 2))
                    values = values[has_values]
                    indices = found[has_values]
                validation.check_values(values, field, variable, times[indices])
                values = series.mapping.apply(values)
                is_new = origins[indices, field_index] < 0
                for index, duplicate in zip(indices[~is_new], values[~is_new], strict=True):
                    first = self.series[origins[index, field_index]].variable
                    subject = f"{field} at {times[index]}"
                    validation.check_duplicate(subject, first, output[index, field_index], variable, duplicate)
                new_indices = convert_to_slice(indices[is_new])
                output[new_indices, field_index] = values[convert_to_slice(np.flatnonzero(is_new))]
                origins[new_indices, field_index] = series_index
        for index, field_index in np.argwhere(origins < 0).tolist():  # every record of this frame is padding
            field = fields[field_index]
            series = next(series for series in self.series_by_field[field] if times[index] in series.times)
            validation.check_values(np.full((1, 1, 1), np.nan), field, series.variable, times[index:])
        return output[convert_to_slice(order)]

    def get_time_distance(self, variable: LazyVariable) -> float:
        """Return the hours from the first of `times` to the nearest time of `variable`, or 0 if it has no dates."""
        if "valid_time" not in variable.coordinates or not variable.array.size:
            return 0
        return float(np.abs(variable.coordinates["valid_time"].values - self.times[0]).min() / data.HOUR)

    def read_static(self, variable: LazyVariable) -> np.ndarray:
        """Return a land-sea mask or orography [H, W] on this grid, at the first of `times` if it has a time axis."""
        variable.check_dimensions("valid_time")
        mapping = self.mapper.get_mapping(variable)
        records = np.arange(np.prod(list(variable.record_sizes.values()), dtype=int))
        if "valid_time" in variable.coordinates:  # the records nearest to the first and to the last time
            times = variable.get_record_values("valid_time")
            distances = np.abs(times - self.times[[0, -1], None])
            records = np.nonzero(distances == distances.min(1, keepdims=True))[1]
        values = variable.read(records, np.array([0]), mapping.rows, mapping.columns)[:, 0].astype(np.float32)
        if (has_values := ~np.isnan(values).all((1, 2))).any():
            values = values[has_values]
        validation.check_values(values[:1], variable.name, variable, ["the first time"])
        # A geopotential without a level is the orography only if it is constant almost everywhere.
        is_changed = np.abs(values[-1] - values[0]) > 2 * validation.estimate_rounding_error(values[0], variable)
        if variable.name == "orography" and not is_named_static(variable) and is_changed.mean() > 0.1:
            raise data.InputError(
                f"{variable} changes with time, so it is not the orography. "
                "If it is on a pressure level, add a level coordinate in hPa"
            )
        return mapping.apply(values[0])


def is_named_static(variable: LazyVariable) -> bool:
    """Return whether the name or the level type says that `variable` is static, unlike a plain z without a level."""
    name = names.normalize_name(variable.name_in_file)
    return names.VARIABLES.get(name) in names.STATIC or "surface" in (name + names.get_level_type(variable.array.attrs))


def open(
    paths: Paths,
    fields: FieldNames = None,
    region: Region | None = None,
    period: str | Sequence[str | np.datetime64] | None = None,
    missing_ok: bool = False,
    target_grid: TargetGrid = None,
) -> Source:
    """Open files, directories, globs, URLs, a store or an xarray Dataset. No values are read yet.

    `fields` default to those of the 69 that are present. A requested field must be present, unless `missing_ok`.
    `region` is (south, north, west, east). `period` is "START/END" or (first, last), and both ends count in full.
    `target_grid` is (latitudes, longitudes) and replaces `region`: a source with those points is cropped, and a finer
    one is regridded conservatively. The times of a forecast are its valid times.
    """
    bounds = None
    if period is not None:
        bounds = cli.parse_period(period if isinstance(period, str) else "/".join(map(str, period)))
    variables = scan_variables(paths)
    return Source(variables, resolve_fields(variables, fields, missing_ok), region, bounds, target_grid)


def open_forecast(
    paths: Paths, fields: FieldNames = None, target_grid: TargetGrid = None, leads: Sequence[int] | None = None
) -> ForecastSource:
    """Open forecasts by start, lead and member, with those of `fields` that they have. Arguments are as for `open`.

    Starts that lack a lead are left out. Give `leads`, in hours, to require only those.
    """
    variables = scan_variables(paths)
    fields = resolve_fields(variables, fields, missing_ok=True)
    variables = select_variables(variables, fields)
    return ForecastSource(variables, fields, make_grid_mapper(variables, None, target_grid), leads)


def open_climatology(path: Paths, fields: FieldNames = None, target_grid: TargetGrid = None) -> ClimatologySource:
    """Open a climatology in WeatherBench 2's layout, with those of `fields` that it has."""
    variables = scan_variables(path)
    fields = resolve_fields(variables, fields, missing_ok=True)
    variables = select_variables(variables, fields)
    return ClimatologySource(variables, fields, make_grid_mapper(variables, None, target_grid))
