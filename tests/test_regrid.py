import shutil
import subprocess

import numpy as np
import pytest
import xarray as xr

from nanoweather.data import InputError
from nanoweather.ingest.regrid import Regridder, make_grid


def make_global_grid(spacing, has_poles=True):
    offset = 0 if has_poles else spacing / 2
    return np.arange(-90 + offset, 90 + spacing / 4, spacing), np.arange(0, 360, spacing, dtype=float)


def make_gaussian_grid(row_count):
    sines, _ = np.polynomial.legendre.leggauss(row_count)
    return np.degrees(np.arcsin(sines)), np.arange(2 * row_count) * 180 / row_count


def make_random_field(grid, seed=0):
    return np.random.default_rng(seed).normal(size=tuple(map(len, grid))).astype(np.float32)


def compute_global_mean(values, latitudes):
    edges = np.concatenate([[-90], (latitudes[1:] + latitudes[:-1]) / 2, [90]])
    return np.average(values.mean(1, dtype=float), weights=np.diff(np.sin(np.radians(edges))))


GLOBAL_GRID_PAIRS = {
    "poles to poles": (make_global_grid(1), make_global_grid(7.5)),
    "poles to no poles": (make_global_grid(1), make_global_grid(5.625, has_poles=False)),
    "no poles to poles": (make_global_grid(2, has_poles=False), make_global_grid(3)),
    "Gaussian to regular": (make_gaussian_grid(96), make_global_grid(5)),
    "regular to Gaussian": (make_global_grid(1), make_gaussian_grid(48)),
}
GRID_PAIRS = GLOBAL_GRID_PAIRS | {
    "globe to a region across Greenwich": (make_global_grid(1), (np.arange(35, 61, 2.5), np.arange(-20, 21, 2.5))),
    "globe to a region across the date line": (make_global_grid(1), (np.arange(-40, 5, 3), np.arange(170, 200, 3))),
    "region to the same bounds": (
        (np.arange(50, 60.1, 0.25), np.arange(-5, 5.1, 0.25)),
        (np.arange(50, 61.0), np.arange(-5, 6.0)),
    ),
}


@pytest.mark.parametrize("pair", GLOBAL_GRID_PAIRS)
def test_area_mean_is_conserved(pair):
    source, target = GLOBAL_GRID_PAIRS[pair]
    values = make_random_field(source) + np.abs(source[0][:, None]).astype(np.float32)
    actual = compute_global_mean(Regridder(*source, *target)(values), target[0])
    assert actual == pytest.approx(compute_global_mean(values, source[0]), rel=1e-7)


@pytest.mark.parametrize("pair", GRID_PAIRS)
def test_constant_is_returned_exactly(pair):
    source, target = GRID_PAIRS[pair]
    constant = np.float32(101325.3)
    actual = Regridder(*source, *target)(np.full((2, 3, *map(len, source)), constant))
    np.testing.assert_array_equal(actual, np.full((2, 3, *map(len, target)), constant), strict=True)


@pytest.mark.parametrize("pair", GRID_PAIRS)
def test_result_is_independent_of_coordinate_order_and_longitude_range(pair):
    (latitudes, longitudes), target = GRID_PAIRS[pair]
    values = make_random_field((latitudes, longitudes))
    expected = Regridder(latitudes, longitudes, *target)(values)
    for west in -180, 0:
        wrapped = (longitudes - west) % 360 + west
        order = np.argsort(-wrapped)
        regridder = Regridder(latitudes[::-1], wrapped[order], target[0][::-1], target[1][::-1] % 360)
        np.testing.assert_allclose(regridder(values[::-1, order])[::-1, ::-1], expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_cell_means_equal_numerical_integrals_on_random_regions(seed):
    rng = np.random.default_rng(seed)
    source = make_global_grid(2)
    values = make_random_field(source, seed)
    spacing = rng.uniform(2, 9)
    target = rng.uniform(-80, 60) + spacing * np.arange(3), rng.uniform(-30, 10) + spacing * np.arange(4)
    offsets = ((np.arange(600) + 0.5) / 600 - 0.5) * spacing  # midpoint rule within a target cell
    expected = np.empty((3, 4))
    for row, column in np.ndindex(expected.shape):
        latitudes = target[0][row] + offsets
        rows = np.rint((latitudes + 90) / 2).astype(int)
        columns = np.rint((target[1][column] + offsets) / 2).astype(int) % 180
        expected[row, column] = np.average(values[rows][:, columns].mean(1), weights=np.cos(np.radians(latitudes)))
    np.testing.assert_allclose(Regridder(*source, *target)(values), expected, atol=5e-3)


@pytest.mark.skipif(not shutil.which("cdo"), reason="CDO is not installed")
@pytest.mark.parametrize("pair", GRID_PAIRS)
def test_result_equals_cdo_remapcon(tmp_path, pair):
    source, target = GRID_PAIRS[pair]
    for name, grid in ("source.nc", source), ("target.nc", target):
        coords = dict(
            lat=("lat", grid[0], dict(units="degrees_north")), lon=("lon", grid[1], dict(units="degrees_east"))
        )
        xr.Dataset(dict(x=(("lat", "lon"), make_random_field(grid))), coords).to_netcdf(tmp_path / name)
    subprocess.run(["cdo", "-s", "remapcon,target.nc", "source.nc", "expected.nc"], cwd=tmp_path, check=True)
    actual = Regridder(*source, *target)(make_random_field(source))
    np.testing.assert_allclose(actual, xr.load_dataset(tmp_path / "expected.nc").x, rtol=0, atol=1e-5)


def test_column_at_360_degrees_is_not_counted_twice():
    source, target = GLOBAL_GRID_PAIRS["poles to poles"]
    values = make_random_field(source)
    actual = Regridder(source[0], np.append(source[1], 360), *target)(np.hstack([values, values[:, :1]]))
    np.testing.assert_array_equal(actual, Regridder(*source, *target)(values))


def test_nan_outside_the_target_is_ignored():
    source = make_global_grid(1)
    values = np.full((181, 360), np.nan, np.float32)
    values[99:112, 19:32] = 7
    actual = Regridder(*source, np.arange(10, 21, 2), np.arange(20, 31, 2))(values)
    np.testing.assert_array_equal(actual, 7)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (make_global_grid(2), make_global_grid(1.5), "coarser.*latitude spacing is 2 degrees.* 1.5"),
        ((np.arange(-90, 91), np.arange(0, 360, 4)), make_global_grid(3), "coarser.*longitude spacing is 4"),
        ((np.arange(-60, 61), np.arange(360)), make_global_grid(3), "not cover.*latitude -60 to 60"),
        ((np.arange(-90, 91), np.arange(358)), make_global_grid(3), "not cover.*longitude 0 to 357"),
        ((np.arange(30, 60), np.arange(0, 30)), ([40, 42], [-2, 0, 2]), "not cover.*longitude 0 to 29"),
    ],
)
def test_coarser_or_smaller_source_is_refused(source, target, message):
    with pytest.raises(InputError, match=message):
        Regridder(*source, *target)


@pytest.mark.parametrize(
    ("source", "resolution", "expected"),
    [
        ((np.linspace(90, -90, 721), np.arange(-180, 180, 0.25)), 1.5, make_global_grid(1.5)),
        (make_gaussian_grid(96), 5, make_global_grid(5)),
        ((np.arange(50, 56.1, 0.25), np.arange(-4, 4.1, 0.25) % 360), 2, ([52, 54], [-2, 0, 2])),
        ((np.arange(50, 56.1, 0.25), np.arange(-20, -13.9, 0.25)), 2, ([52, 54], [342, 344])),
        ((np.arange(50, 52.0), np.arange(3.0)), 1, ([50, 51], [0, 1, 2])),
    ],
)
def test_make_grid_returns_the_whole_cells_inside_the_source(source, resolution, expected):
    latitudes, longitudes = make_grid(*source, resolution)
    np.testing.assert_array_equal(latitudes, expected[0])
    np.testing.assert_array_equal(longitudes, expected[1])


@pytest.mark.parametrize(
    ("resolution", "message"), [(0, "from 0.001"), (float("nan"), "got nan"), (0.5, "finer"), (7, "divide 360")]
)
def test_invalid_resolution_is_refused(resolution, message):
    with pytest.raises(InputError, match=message):
        make_grid(*make_global_grid(1), resolution)


def test_resolution_larger_than_the_region_is_refused():
    with pytest.raises(InputError, match="leaves 1 x 1 cells"):
        make_grid(np.arange(-6, 7), np.arange(-6, 7), 10)
