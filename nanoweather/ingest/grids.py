"""Bringing each variable onto one grid: by reordering and cropping its points, or by conservative regridding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nanoweather import data
from nanoweather.ingest import regrid
from nanoweather.ingest.regrid import COORDINATE_TOLERANCE
from nanoweather.ingest.variables import LazyVariable

type Region = tuple[float, float, float, float]  # south, north, west, east, in degrees
type Grid = tuple[np.ndarray, np.ndarray]  # latitudes, longitudes

GLOBE = (-90, 90, 0, 360)
MAX_SPACING_VARIATION = 0.05  # relative; the spacing of Gaussian latitudes varies by 1%


def describe_grid(latitudes: np.ndarray, longitudes: np.ndarray) -> str:
    """Return the size and extent of a grid, for messages."""
    return (
        f"{len(latitudes)} x {len(longitudes)} points, latitude {latitudes[0]:g} to {latitudes[-1]:g}, "
        f"longitude {longitudes[0]:g} to {longitudes[-1]:g}"
    )


def crop_grid(grid: Grid, region: Region | None, subject: object) -> Grid:
    """Return the increasing coordinates of `grid` inside `region`. Longitudes are negative only across Greenwich."""
    south, north, west, east = region or GLOBE
    latitudes = np.sort(grid[0])
    latitudes = latitudes[(latitudes >= south - COORDINATE_TOLERANCE) & (latitudes <= north + COORDINATE_TOLERANCE)]
    longitudes = np.sort((grid[1] + COORDINATE_TOLERANCE) % 360 - COORDINATE_TOLERANCE).round(6) + 0.0  # no -0.0
    longitudes = longitudes[np.diff(longitudes, prepend=-1) > COORDINATE_TOLERANCE]  # some files have 0 and 360
    if east - west < 360:
        offsets = (longitudes - west + COORDINATE_TOLERANCE) % 360
        longitudes = longitudes[offsets <= (east - west) % 360 + 2 * COORDINATE_TOLERANCE]
    if not len(latitudes) or not len(longitudes):
        raise data.InputError(f"{subject} has no point in the region: it has {describe_grid(*grid)}")
    gaps = np.diff(longitudes, prepend=longitudes[-1] - 360)
    if gaps.max() > 1.5 * gaps[0]:  # a region that crosses Greenwich starts after the largest gap
        longitudes = np.concatenate([longitudes[gaps.argmax() :] - 360, longitudes[: gaps.argmax()]]).round(6)
    for axis, steps in ("latitudes", np.diff(latitudes)), ("longitudes", np.diff(longitudes)):
        if len(steps) and np.ptp(steps) >= MAX_SPACING_VARIATION * steps.mean():
            raise data.InputError(f"{subject} has unevenly spaced {axis}. Regrid it to a regular grid")
    return latitudes, longitudes


def get_variable_grid(variable: LazyVariable, region: Region | None = None) -> Grid:
    """Return the increasing coordinates of `variable` inside `region`."""
    return crop_grid((variable.latitudes, variable.longitudes), region, variable)


def find_angle_indices(angles: np.ndarray, requested: np.ndarray) -> np.ndarray | None:
    """Return the index in `angles` of each `requested` angle, modulo 360 degrees, or None if one is absent."""
    angles = (angles + 2 * COORDINATE_TOLERANCE) % 360
    requested = (requested + 2 * COORDINATE_TOLERANCE) % 360
    order = np.argsort(angles, kind="stable")
    indices = order[np.searchsorted(angles[order], requested - COORDINATE_TOLERANCE).clip(max=len(angles) - 1)]
    return indices if (np.abs(angles[indices] - requested) <= COORDINATE_TOLERANCE).all() else None


def is_finer(angles: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the evenly spaced `angles` are closer together than those of `target`."""
    if len(angles) < 2 or len(target) < 2:
        return False
    target_spacing = abs((target[1] - target[0] + 180) % 360 - 180)
    return bool(angles[1] - angles[0] < target_spacing * (1 - MAX_SPACING_VARIATION))


@dataclass(frozen=True)
class GridMapping:
    """The rows and columns to read from a variable, and the regridder for them if they are not the target's points."""

    rows: np.ndarray
    columns: np.ndarray
    source_shape: tuple[int, int]
    regridder: regrid.Regridder | None = None

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Map `values` [..., rows, columns] to the target grid."""
        if self.regridder is None:
            return values
        if values.shape[-2:] != self.source_shape:  # the regridder takes the whole grid, and ignores the other cells
            whole_grid = np.zeros((*values.shape[:-2], *self.source_shape), values.dtype)
            whole_grid[..., self.rows[:, None], self.columns] = values
            values = whole_grid
        return self.regridder(values)


class GridMapper:
    """Maps variables to one grid. Without `can_regrid`, they must have its points and its spacing."""

    def __init__(self, grid: tuple[ArrayLike, ArrayLike], can_regrid: bool) -> None:
        self.latitudes = np.asarray(grid[0], np.float64)
        self.longitudes = np.asarray(grid[1], np.float64)
        self.can_regrid = can_regrid
        self.regridding: str | None = None  # a sentence for the user, once a variable needs regridding
        self.mappings: dict[tuple[bytes, bytes], GridMapping] = {}

    def get_mapping(self, variable: LazyVariable) -> GridMapping:
        """Return the mapping for the grid of `variable`, or raise InputError."""
        key = variable.latitudes.tobytes(), variable.longitudes.tobytes()
        if key not in self.mappings:
            self.mappings[key] = self.make_mapping(variable)
        return self.mappings[key]

    def make_mapping(self, variable: LazyVariable) -> GridMapping:
        """Crop if `variable` has the target's points and spacing, and otherwise regrid."""
        shape = len(variable.latitudes), len(variable.longitudes)
        rows = find_angle_indices(variable.latitudes, self.latitudes)
        columns = find_angle_indices(variable.longitudes, self.longitudes)
        if rows is not None and columns is not None:
            region = self.latitudes.min(), self.latitudes.max(), self.longitudes[0], self.longitudes[-1]
            is_increasing = len(self.longitudes) < 2 or (self.longitudes[1] - self.longitudes[0]) % 360 <= 180
            latitudes, longitudes = get_variable_grid(variable, region if is_increasing else None)
            if not is_finer(latitudes, self.latitudes) and not is_finer(longitudes, self.longitudes):
                return GridMapping(rows, columns, shape)

        source = describe_grid(*get_variable_grid(variable))
        target = describe_grid(self.latitudes, self.longitudes)
        if not self.can_regrid:
            raise data.InputError(f"the grids disagree: the fields have {target}, but {variable} has {source}")
        try:
            regridder = regrid.Regridder(variable.latitudes, variable.longitudes, self.latitudes, self.longitudes)
        except data.InputError as error:
            raise data.InputError(f"cannot bring {variable} ({source}) onto {target}: {error}") from None
        self.regridding = self.regridding or regridder.describe()
        return GridMapping(regridder.rows, regridder.columns, shape, regridder)
