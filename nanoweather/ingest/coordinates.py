"""Finding a variable's horizontal, vertical, time and ensemble coordinates from their names and attributes."""

import contextlib
import re
from collections.abc import Hashable

import numpy as np
import xarray as xr

from nanoweather.ingest import names

VALID_TIME_NAME = re.compile(r"valid_?(time|datetime|date)|datetime|verifying_time")
START_TIME_NAME = re.compile(r"(forecast_)?ref(erence)?_?time\d*|(init|initial|base|start)(_?time)?")
LEAD_NAME = re.compile(r"prediction_timedelta|step|lead(_?time)?|forecast_(period|hour)")
MEMBER_NAME = re.compile(r"number|realization|member|ens(emble)?(_member)?\d*|sample")
PRESSURE_LEVEL_NAME = re.compile(r"p?lev(el)?s?|pressure(_levels?)?|isobaric\w*")


def decode_times(dataset: xr.Dataset) -> xr.Dataset:
    """Decode the dates and durations among the coordinates. One that cannot be decoded stays numeric.

    xarray's own decoding fails the whole file for one such coordinate, even if no requested variable has it.
    """
    for name in list(dataset.data_vars):  # CDO, for one, writes the lead as a data variable
        variable = dataset.variables[name]
        patterns = VALID_TIME_NAME, START_TIME_NAME, LEAD_NAME
        is_named = any(pattern.fullmatch(names.normalize_name(name)) for pattern in patterns)
        is_declared = variable.attrs.get("standard_name") in ("forecast_period", "forecast_reference_time")
        if variable.ndim <= 2 and (is_named or is_declared):
            dataset = dataset.set_coords(name)
    for name, coordinate in list(dataset.coords.items()):
        if re.search(r" since |^(day|hour|minute|\w*second)s$", str(coordinate.attrs.get("units"))):
            with contextlib.suppress(ValueError, OverflowError):
                decoded = xr.decode_cf(xr.Dataset({"values": coordinate.variable}), decode_timedelta=True)
                dataset = dataset.assign_coords({name: decoded["values"].variable.load()})
    return dataset


def list_coordinates(array: xr.DataArray) -> dict[str, xr.Variable]:
    """Return the coordinates by normalized name: dimensions first, then those that the variable itself declares."""
    declared = str(array.encoding.get("coordinates", "")).split()
    variables = array.coords.variables
    order = sorted(variables, key=lambda name: (name not in array.dims, name not in declared, -variables[name].ndim))
    return {names.normalize_name(name): variables[name] for name in order}


def find_horizontal(coordinates: dict[str, xr.Variable], axis: str, direction: str) -> xr.Variable | None:
    """Return the one-dimensional coordinate of `axis` ("latitude"), whose CF units name `direction` ("north")."""
    for name, coordinate in coordinates.items():
        units = names.normalize_units(coordinate.attrs.get("units"))
        identifiers = {name, coordinate.attrs.get("standard_name"), units}
        if coordinate.ndim == 1 and identifiers & {axis, axis[:3], direction}:
            return coordinate
    return None


def find_pressure_levels(coordinates: dict[str, xr.Variable], level_type: str) -> xr.Variable | None:
    """Return the pressure levels in hPa, as a scalar or along one dimension, or None."""
    for name, coordinate in coordinates.items():
        is_numeric_axis = coordinate.ndim <= 1 and coordinate.dtype.kind in "iuf"
        is_of_another_variable = not coordinate.ndim and not re.search("^$|isobaric|pressure_level", level_type)
        if not is_numeric_axis or is_of_another_variable or re.search("difference|fromground", name):
            continue
        units = coordinate.attrs.get("units", "")
        conversion = names.find_conversion(units, "Pa")
        if not units and PRESSURE_LEVEL_NAME.fullmatch(name):
            description = f"{coordinate.attrs.get('long_name')} {coordinate.attrs.get('standard_name')}".lower()
            is_consecutive = coordinate.size > 3 and (abs(np.diff(coordinate.values)) == 1).all()
            if not is_consecutive and not re.search("model|hybrid|sigma", description):
                conversion = (1 if coordinate.values.max() > 1100 else 100, 0)
        if conversion and coordinate.values.max() > 0:
            return xr.Variable(coordinate.dims, (coordinate.values.astype(float) * conversion[0] / 100).round(3))
    return None


def find_heights(coordinates: dict[str, xr.Variable]) -> xr.Variable | None:
    """Return the heights above the ground in metres, as a scalar or along one dimension, or None."""
    for name, coordinate in coordinates.items():
        is_in_metres = names.normalize_units(coordinate.attrs.get("units")) in names.METRE_UNITS.split()
        is_depth = "depth" in name or coordinate.attrs.get("positive") == "down"
        is_vertical = coordinate.size == 1 or "height" in name
        if is_in_metres and is_vertical and not is_depth and coordinate.ndim <= 1:
            return coordinate
    return None


def find_date(dates: dict[str, xr.Variable], pattern: re.Pattern, standard_name: str) -> str | None:
    """Return the key of the date coordinate whose name matches `pattern`, or else that has `standard_name`."""
    named = [name for name in dates if pattern.fullmatch(name)]
    declared = [name for name in dates if dates[name].attrs.get("standard_name") == standard_name]
    return next(iter(named + declared), None)


def find_times(coordinates: dict[str, xr.Variable]) -> dict[str, xr.Variable]:
    """Return "valid_time", "start_time" and "lead", as far as the coordinates determine them.

    A date that is declared neither as the valid time nor as the start is the start if there is a separate lead,
    as in WeatherBench 2, and the valid time otherwise.
    """
    dates = {name: coordinate for name, coordinate in coordinates.items() if coordinate.dtype.kind == "M"}
    durations = [name for name, coordinate in coordinates.items() if coordinate.dtype.kind == "m"]
    lead_name = next(filter(LEAD_NAME.fullmatch, durations), next(iter(durations), None))
    lead = None if lead_name is None else coordinates[lead_name]
    valid_candidates = {name: date for name, date in dates.items() if not START_TIME_NAME.fullmatch(name)}
    valid = dates.pop(find_date(valid_candidates, VALID_TIME_NAME, "time") or "", None)
    start = dates.pop(find_date(dates, START_TIME_NAME, "forecast_reference_time") or "", None)
    undeclared = dates.get("time", next(iter(dates.values())) if len(dates) == 1 else None)
    if valid is None and start is None and lead is not None and undeclared is not None:
        has_constant_difference = undeclared.dims == lead.dims and len(np.unique(undeclared - lead)) == 1 < lead.size
        start = undeclared - lead if has_constant_difference else undeclared  # the steps of one forecast
    elif valid is None:
        valid = undeclared
    elif start is None and lead is None:
        start = dates.get("time")

    if valid is None and start is not None:
        valid = start if lead is None else start + lead
    if valid is None:
        return {}
    if lead is not None:
        start = valid - lead
    times = {"valid_time": valid} if start is None else {"valid_time": valid, "start_time": start}
    # GraphCast's inputs are analyses, whose `time` is an offset from one of them and not a lead.
    if start is not None and not (lead_name == "time" and lead is not None and lead.values.min().astype(int) <= 0):
        times["lead"] = valid - start
    return times


def find_unitless_lead(coordinates: dict[str, xr.Variable]) -> str | None:
    """Return the name of a lead coordinate that is not zero and is needed for the valid time, but is not a duration."""
    if any(VALID_TIME_NAME.fullmatch(name) for name in coordinates):
        return None
    for name, coordinate in coordinates.items():
        if LEAD_NAME.fullmatch(name) and coordinate.dtype.kind in "iuf" and coordinate.values.any():
            return name
    return None


def find_members(coordinates: dict[str, xr.Variable], sizes: dict[Hashable, int]) -> xr.Variable | None:
    """Return the labels of the ensemble members, or None. A dimension without a coordinate is counted from 0."""
    for name, coordinate in coordinates.items():
        if MEMBER_NAME.fullmatch(name) or coordinate.attrs.get("standard_name") == "realization":
            return coordinate
    for dimension, size in sizes.items():
        if MEMBER_NAME.fullmatch(names.normalize_name(dimension)):
            return xr.Variable([dimension], np.arange(size))
    return None
