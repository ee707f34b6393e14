"""First-order conservative regridding between latitude-longitude grids.

    regridder = Regridder(source_latitudes, source_longitudes, target_latitudes, target_longitudes)
    coarse = regridder(fine)  # [..., H, W] -> [..., target H, target W]

A target cell is the mean of the source cells, weighted by their area of overlap with it. On the sphere, that area is
(difference in sin(latitude)) x (difference in longitude), so the weights factor into one matrix for each axis.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nanoweather import data

COORDINATE_TOLERANCE = 2e-3  # degrees; GRIB 1 rounds coordinates to thousandths
SPACING_TOLERANCE = 0.01  # relative; the spacing of Gaussian latitudes varies by this much
FULL_TURNS = (-720, -360, 0, 360, 720)  # degrees; the shifts that can make two longitude ranges overlap


@dataclass(frozen=True)
class Axis:
    """The cells along latitude or longitude, in increasing order. Angles are in degrees."""

    name: str
    centers: np.ndarray  # [N]
    edges: np.ndarray  # [N + 1]
    indices: np.ndarray  # [N], the index of each cell in the caller's coordinate array
    is_periodic: bool = False

    @property
    def spacing(self) -> float:
        """The largest distance between neighboring centers, or 0 for a single cell."""
        return float(np.diff(self.centers).max(initial=0))

    def contains(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return which of the intervals from `lower` to `upper` lie inside the outer edges."""
        if self.is_periodic:
            return np.ones(len(lower), bool)
        shifts = np.array(FULL_TURNS)[:, None]
        is_above_first = lower + shifts >= self.edges[0] - COORDINATE_TOLERANCE
        is_below_last = upper + shifts <= self.edges[-1] + COORDINATE_TOLERANCE
        return (is_above_first & is_below_last).any(0)


def compute_edges(centers: np.ndarray) -> np.ndarray:
    """Return the midpoints of increasing `centers`, and an outer edge half a cell beyond each end."""
    if len(centers) == 1:  # the width is unknown, so the cell is a point
        return centers + np.array([-COORDINATE_TOLERANCE, COORDINATE_TOLERANCE])
    padded = np.pad(centers, 1, "reflect", reflect_type="odd")
    return (padded[:-1] + padded[1:]) / 2


def make_latitude_axis(latitudes: ArrayLike) -> Axis:
    """Return the cells of `latitudes`, which may be in any order."""
    centers, indices = np.unique(np.asarray(latitudes, np.float64), return_index=True)
    edges = compute_edges(centers).clip(-90, 90)
    # A row ends at the pole if there is no room for another row, as on a Gaussian grid.
    spacing = np.diff(centers).min() if len(centers) > 1 else 0
    for end, pole in (0, -90), (-1, 90):
        if abs(pole - centers[end]) < spacing * (1 - SPACING_TOLERANCE):
            edges[end] = pole
    return Axis("latitude", centers, edges, indices)


def make_longitude_axis(longitudes: ArrayLike) -> Axis:
    """Return the cells of `longitudes`, which may be in any order and range, and may have both 0 and 360."""
    centers, indices = np.unique(np.asarray(longitudes, np.float64).round(6) % 360, return_index=True)
    gaps = np.diff(centers, prepend=centers[-1] - 360)
    is_distinct = gaps > COORDINATE_TOLERANCE
    centers = centers[is_distinct]
    indices = indices[is_distinct]
    gaps = gaps[is_distinct]
    if gaps.max() > 1.5 * gaps[0]:  # a region that crosses Greenwich starts after the largest gap
        first = gaps.argmax()
        centers = np.concatenate([centers[first:] - 360, centers[:first]])
        indices = np.roll(indices, -first)
    edges = compute_edges(centers)
    is_periodic = data.is_periodic(centers)
    if is_periodic:
        edges[0] = (centers[-1] - 360 + centers[0]) / 2
        edges[-1] = edges[0] + 360
    return Axis("longitude", centers, edges, indices, is_periodic)


def check_axes(source: Axis, target: Axis) -> None:
    """Raise InputError if `source` is coarser than `target`, or does not reach the center of every target cell."""
    if 0 < target.spacing < source.spacing / (1 + SPACING_TOLERANCE) - COORDINATE_TOLERANCE:
        raise data.InputError(
            f"the input grid is coarser than the target grid: its {source.name} spacing is {source.spacing:.4g} "
            f"degrees, and the target's is {target.spacing:.4g}. Use an input with at least that resolution"
        )
    if not source.contains(target.centers, target.centers).all() or (target.is_periodic and not source.is_periodic):
        raise data.InputError(
            f"the input grid does not cover the target grid: it has {source.name} {source.centers[0]:g} to "
            f"{source.centers[-1]:g}, and the target has {target.centers[0]:g} to {target.centers[-1]:g}. "
            "Use an input with a larger area"
        )


def compute_weights(source: Axis, target: Axis, source_count: int) -> np.ndarray:
    """Return the weights [target cells, source_count] along one axis, in the callers' order. Each row sums to 1."""
    check_axes(source, target)
    overlap = np.zeros((len(target.centers), len(source.centers)))
    for shift in FULL_TURNS if source.name == "longitude" else [0]:
        lower = np.maximum(target.edges[:-1, None], source.edges[:-1] + shift)
        upper = np.minimum(target.edges[1:, None], source.edges[1:] + shift)
        if source.name == "latitude":
            lower = np.sin(np.radians(lower))
            upper = np.sin(np.radians(upper))
        overlap += (upper - lower).clip(min=0)
    weights = np.zeros((len(target.centers), source_count))
    weights[:, source.indices] = overlap / overlap.sum(1, keepdims=True)
    return weights[np.argsort(target.indices)]


class Regridder:
    """Maps values on a source grid to a target grid that is no finer. Both keep the order of their coordinates.

    Raises InputError if the source is coarser than the target, or does not reach the center of every target cell.
    A cell at the edge of a region that the source covers in part gets the mean over that part.
    """

    def __init__(
        self,
        source_latitudes: ArrayLike,
        source_longitudes: ArrayLike,
        target_latitudes: ArrayLike,
        target_longitudes: ArrayLike,
    ) -> None:
        self.latitude_weights = compute_weights(  # [target H, H]
            make_latitude_axis(source_latitudes), make_latitude_axis(target_latitudes), np.size(source_latitudes)
        )
        self.longitude_weights = compute_weights(  # [target W, W]
            make_longitude_axis(source_longitudes), make_longitude_axis(target_longitudes), np.size(source_longitudes)
        )
        # The source rows and columns that the result depends on. Others may hold anything, NaN included.
        self.rows = np.flatnonzero(self.latitude_weights.any(0))
        self.columns = np.flatnonzero(self.longitude_weights.any(0))

    def describe(self) -> str:
        """Return a sentence that tells the user what happens to the input."""
        target_height, height = self.latitude_weights.shape
        target_width, width = self.longitude_weights.shape
        is_crop = min(self.latitude_weights.max(1).min(), self.longitude_weights.max(1).min()) > 1 - SPACING_TOLERANCE
        action = "Cropping the input" if is_crop else "Regridding the input (first-order conservative)"
        return f"{action} from {height} x {width} to {target_height} x {target_width} points."

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Regrid `values` [..., H, W] to float32 [..., target H, target W].

        Sums are in float64, so a constant is returned exactly. A NaN spreads along the target rows that overlap it.
        """
        row_count = len(self.latitude_weights)
        row_means = np.empty((*values.shape[:-2], row_count, len(self.columns)))
        for row, weights in enumerate(self.latitude_weights):  # latitude_weights @ values, without its zero entries
            band = np.flatnonzero(weights)
            row_means[..., row, :] = (weights[band] @ values[..., band, :])[..., self.columns]
        cell_means = np.tensordot(row_means, self.longitude_weights[:, self.columns], axes=(-1, 1))
        return cell_means.astype(np.float32)


def make_grid(latitudes: ArrayLike, longitudes: ArrayLike, resolution: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the increasing multiples of `resolution`, in degrees, whose cells lie wholly inside the given grid.

    A global grid at 1.5 degrees gives WeatherBench 2's 121 x 240 points. Longitudes are negative only in a region
    that crosses Greenwich.
    """
    if not 0.001 <= resolution <= 90:
        raise data.InputError(f"--resolution must be from 0.001 to 90 degrees, got {resolution:g}")
    latitude_axis = make_latitude_axis(latitudes)
    longitude_axis = make_longitude_axis(longitudes)
    spacing = max(latitude_axis.spacing, longitude_axis.spacing)
    if resolution < spacing / (1 + SPACING_TOLERANCE) - COORDINATE_TOLERANCE:
        raise data.InputError(
            f"--resolution {resolution:g} is finer than the source grid, whose spacing is {spacing:.4g} degrees. "
            "Choose a larger value, or use a finer source"
        )

    def list_multiples(first: float, last: float) -> np.ndarray:
        factors = np.arange(np.ceil(first / resolution - 1e-6), np.floor(last / resolution + 1e-6) + 1)
        return (factors * resolution).round(6) + 0.0  # adding 0.0 turns -0.0 into 0.0

    half_cell = resolution / 2
    rows = list_multiples(-90, 90)
    rows = rows[latitude_axis.contains((rows - half_cell).clip(min=-90), (rows + half_cell).clip(max=90))]
    if longitude_axis.is_periodic:
        columns = list_multiples(0, 360 - half_cell)
        if abs(len(columns) * resolution - 360) > COORDINATE_TOLERANCE:
            raise data.InputError(f"--resolution must divide 360 degrees on a global grid, got {resolution:g}")
    else:
        columns = list_multiples(*longitude_axis.edges[[0, -1]])
        columns = columns[longitude_axis.contains(columns - half_cell, columns + half_cell)]
    if len(rows) < 2 or len(columns) < 2:
        raise data.InputError(
            f"--resolution {resolution:g} leaves {len(rows)} x {len(columns)} cells in the source's area, "
            "and at least 2 x 2 are needed. Choose a smaller value"
        )
    return rows, columns + 360 if columns[-1] < 0 else columns
