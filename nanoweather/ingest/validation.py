"""Checks of values as they are read: NaN, fill values, physical ranges, and the agreement of duplicates."""

from collections.abc import Sequence

import numpy as np

from nanoweather import data
from nanoweather.ingest import names
from nanoweather.ingest.variables import LazyVariable

VALID_RANGES = {  # well beyond any observation, but narrow enough to detect wrong units
    "t": (120, 360),
    "t2m": (160, 360),
    "q": (-0.005, 0.08),
    **dict.fromkeys(["u", "v", "u10", "v10"], (-250, 250)),
    "msl": (8e4, 1.2e5),
    "sp": (2.5e4, 1.2e5),
    "lsm": (-0.01, 1.01),
    "orography": (-1000, 9000),
}
FILL_VALUES = (-999, -9999, -32767, -32768)
MAX_MAGNITUDE = 1e19  # anything larger is a fill value, such as netCDF's 9.97e36


class InvalidValuesError(data.InputError):
    """A file was read, but its values are not plausible. `period` is the START/END of the times at fault, or ""."""

    def __init__(self, message: str, period: str = "") -> None:
        super().__init__(message)
        self.period = period


def get_valid_range(variable_name: str, field: str) -> tuple[float, float]:
    """Return the lowest and highest plausible value of `field`, in our units."""
    if variable_name != "z":
        return VALID_RANGES.get(variable_name, (-MAX_MAGNITUDE, MAX_MAGNITUDE))
    # The hypsometric equation, for a very cold low and for a very warm high.
    level = max(data.parse_field_name(field)[1], 1)
    return names.GRAVITY * (4500 * np.log(850 / level) - 500), names.GRAVITY * (9000 * np.log(1100 / level) + 500)


def check_values(
    values: np.ndarray, field: str, variable: LazyVariable, times: Sequence | np.ndarray, check_range: bool = True
) -> None:
    """Refuse NaN, fill values and, with `check_range`, impossible magnitudes in one field's `values` [times, H, W]."""
    lower, upper = get_valid_range(variable.name if check_range else "", field)
    minima = values.min((1, 2))
    maxima = values.max((1, 2))
    has_fill = ~(np.maximum(-minima, maxima) <= MAX_MAGNITUDE) | (minima[:, None] == FILL_VALUES).any(1)
    invalid = np.flatnonzero(has_fill | (minima < lower) | (maxima > upper))
    if not len(invalid):
        return
    first = int(invalid[0])
    last = int(invalid[invalid == first + np.arange(len(invalid))][-1])  # the end of the first run of invalid times
    subject = f"{field} at {times[first]} in {variable.path}"
    if has_fill[first]:
        message = f"{subject} has NaN or fill values. Fetch it again, or omit that field or period"
    else:
        message = (
            f"{subject} runs from {minima[first]:.6g} to {maxima[first]:.6g} {names.UNITS[variable.name]}, outside "
            f"the possible {lower:.6g} to {upper:.6g}. Check its units (stated: "
            f"{variable.array.attrs.get('units', 'none')}), its level and its fill value"
        )
    raise InvalidValuesError(message, f"{times[first]}/{times[last]}")


def estimate_rounding_error(values: np.ndarray, variable: LazyVariable) -> float:
    """Return how far packing and rounding can have moved `values` [H, W].

    A file that was converted from GRIB declares no packing. Its step is then the smallest gap between two values,
    limited to that of 11 to 16 bits over their range.
    """
    value_range = float(np.ptp(values))
    smallest_gap = np.diff(np.unique(values)).min(initial=np.inf)
    inferred_step = np.clip(smallest_gap, value_range * 2.0**-15, value_range * 2.0**-11)
    resolution = 2.0**-11 if variable.array.dtype == np.float16 else 1e-6
    return variable.get_packing_step() + inferred_step + np.abs(values).max() * resolution


def check_duplicate(
    subject: str, first: LazyVariable, first_values: np.ndarray, second: LazyVariable, second_values: np.ndarray
) -> None:
    """Refuse two copies [H, W] of one field at one time that differ by more than their rounding errors."""
    difference = np.abs(first_values - second_values).max()
    if difference == 0:
        return
    if not difference <= estimate_rounding_error(first_values, first) + estimate_rounding_error(second_values, second):
        raise InvalidValuesError(
            f"conflicting duplicates: {subject} differs by {difference:.4g} between {first} and {second}. Omit one"
        )
