"""sources.open: field names, declared times, regions and regridding."""

import numpy as np
import pytest
import xarray as xr
from ingest_helpers import (
    GRAVITY,
    LATITUDES,
    LONGITUDES,
    TIMES,
    convert_units,
    make_dataset,
    prepare_store,
    stack_fields,
    start_at_date_line,
)

from nanoweather import data, sources
from nanoweather.ingest import regrid

LEADS = np.array([0, 6, 12], "m8[h]")


# ---- Names


def test_heights_are_not_pressure_levels():
    dataset = make_dataset(levels=(10, 100))
    dataset["u100"] = dataset.u10 * 2
    dataset["mx2t"] = (dataset.t2m + 5).assign_attrs(standard_name="air_temperature")
    dataset["z500"] = convert_units(dataset.msl, 0.05, "m")
    source = sources.open(dataset, ["u", "u10", "u100m", "mx2t", "z500"])
    assert source.fields == ["u10hPa", "u100", "u10", "u100m", "mx2t", "z500"]
    np.testing.assert_array_equal(source.read([0])[0, :4], [*dataset.u[0], dataset.u10[0], dataset.u100[0]])
    assert "u100" not in sources.open(dataset.drop_vars("u")).fields


def test_missing_fields_are_left_out_with_missing_ok(dataset):
    assert sources.open(dataset.isel(time=3), ["t2m", "t700"], missing_ok=True).fields == ["t2m"]


@pytest.mark.parametrize("layout", ["variables", "files", "dimension"])
def test_wind_levels_in_names_are_pressure_levels_beside_other_levels(layout):
    wind = make_dataset(levels=(50, 100, 500)).u.drop_attrs()
    source = xr.Dataset({f"u{level}": wind.sel(level=level, drop=True) for level in wind.level.values})
    source["u100m"] = source.u500 + 1
    if layout == "dimension":
        source = source.to_dataarray().to_dataset(name="fields")
    elif layout == "files":
        for name, array in source.items():
            array.to_netcdf(f"in/{name}.nc")
        source = "in"
    source = sources.open(source, "u")
    assert source.fields == ["u50", "u100", "u500"]
    np.testing.assert_array_equal(source.read(slice(None)), wind)


def test_wind_that_is_described_in_metres_is_not_on_a_pressure_level(dataset):
    source = xr.Dataset(dict(u500=dataset.u10, u100=dataset.u10.assign_attrs(long_name="100 metre U wind component")))
    assert sources.open(source).fields == ["u500"]


@pytest.mark.parametrize("fields", ["MSL, 2t", ["msl", "2m_temperature"], ["mslp,t2m"]])
def test_field_names_may_be_a_string_and_aliases(dataset, fields):
    assert sources.open(dataset, fields).fields == ["msl", "t2m"]


def test_parameter_codes_depend_on_the_table(dataset):
    source = xr.Dataset(dict(var11=dataset.t.assign_attrs(table=2), var167=dataset.t2m.assign_attrs(table=210)))
    assert sources.open(source).fields == ["t500", "t850"]


@pytest.mark.parametrize("renames", [{}, dict(gh="gh_2", gh_2="gh")])
@pytest.mark.parametrize("attributes", [dict(level_type="tropopause"), {}])
def test_tropopause_height_is_neither_a_level_nor_the_orography(dataset, renames, attributes):
    height = convert_units(dataset.z, 1 / GRAVITY, "gpm").assign_attrs(standard_name="geopotential_height")
    tropopause = (1.4 * height[:, 0].drop_vars("level")).assign_attrs(height.attrs | attributes)
    xr.Dataset(dict(gh=height, gh_2=tropopause)).rename(renames).to_netcdf("in/a.nc")
    store = prepare_store()
    np.testing.assert_allclose(store.values, dataset.z, 1e-6)
    assert store.manifest.static == []


# ---- Times


def make_steps(dataset):
    """Return the first three times as a forecast with the dimension `step`, and no dates."""
    return dataset[["msl"]].isel(time=slice(3)).rename(time="step").assign_coords(step=LEADS)


@pytest.mark.parametrize(
    "coordinates",
    [
        dict(time=TIMES[0]),
        dict(init_time=TIMES[0]),
        dict(valid_time=("step", TIMES[:3])),
        dict(time=((), TIMES[0], dict(standard_name="time")), valid_time=("step", TIMES[:3])),
        dict(time=("step", TIMES[:3], dict(standard_name="time"))),
        dict(time=("step", TIMES[:3])),
        dict(time=("step", TIMES[:3]), reftime=TIMES[0]),
        dict(time=TIMES[0], step=("step", [0, 6, 12], dict(units="hours"))),
    ],
)
def test_valid_times_and_start_of_a_forecast_follow_its_declarations(dataset, coordinates):
    source = sources.open(make_steps(dataset).assign_coords(coordinates))
    np.testing.assert_array_equal(source.times, TIMES[:3])
    assert source.forecast_start == TIMES[0]


def test_lead_may_be_a_data_variable_as_cdo_writes_it(dataset):
    leads = "time", [0.0, 6.0, 12.0], dict(standard_name="forecast_period", units="hours")
    forecast = dataset[["msl"]].isel(time=slice(3)).assign(leadtime=leads)
    forecast.time.attrs["standard_name"] = "time"
    forecast.to_netcdf("in/a.nc")
    source = sources.open("in")
    np.testing.assert_array_equal(source.times, TIMES[:3])
    assert source.forecast_start == TIMES[0]


def test_analyses_and_single_steps_have_no_forecast_start(dataset):
    graphcast_input = make_steps(dataset).rename(step="time").assign_coords(datetime=("time", TIMES[:3]))
    single_step = dataset.assign_coords(step=LEADS[1])
    assert [sources.open(source).forecast_start for source in (dataset, graphcast_input, single_step)] == [None] * 3


@pytest.mark.parametrize("period", ["2001-01-02", ("2001-01-02", "20010102"), TIMES[[4, 7]]])
def test_period_may_be_text_or_a_pair_of_dates(dataset, period):
    np.testing.assert_array_equal(sources.open(dataset, period=period).times, TIMES[4:8])


def test_lead_without_units_is_refused(dataset):
    with pytest.raises(data.InputError, match="lead coordinate step without time units"):
        sources.open(dataset.assign_coords(step=24))


@pytest.mark.parametrize(
    ("time", "pattern"),
    [
        (("month", [0, 1], dict(units="months since 2001-01-01")), "dimension month"),
        (("month", np.array(["2001", "NaT"], "M8[ns]")), "missing value .NaT. in its time coordinate"),
    ],
)
def test_invalid_time_axis_fails_only_its_own_variable(dataset, time, pattern):
    monthly = dataset.t2m[:2].rename(time="month").assign_coords(month=time)
    dataset.assign(t2m=monthly).to_netcdf("in/a.nc")
    assert len(sources.open("in", "msl").times) == len(TIMES)
    with pytest.raises(data.InputError, match=pattern):
        sources.open("in", "t2m")


# ---- Duplicates


def test_duplicates_may_differ_by_undeclared_12_bit_packing():
    array = make_dataset(latitudes=np.arange(-75.0, 76, 5), longitudes=np.arange(0.0, 360, 10)).t2m
    step = np.ptp(array.values, axis=(1, 2), keepdims=True) / 2**12
    array.to_netcdf("in/a.nc")
    array.copy(data=(array / step).round() * step).to_netcdf("in/b.nc")
    np.testing.assert_array_equal(sources.open("in").read(slice(None))[:, 0], array)


# ---- Grids


@pytest.mark.parametrize("seed", range(20))
def test_any_region_of_any_ordering_is_read(dataset, seed):
    rng = np.random.default_rng(seed)
    shuffled = start_at_date_line(dataset) if seed % 2 else dataset
    shuffled = shuffled.isel({dimension: rng.permutation(size) for dimension, size in dataset.sizes.items()})
    shuffled = shuffled.transpose(*rng.permutation(list(dataset.dims)))
    longitudes = rng.choice(LONGITUDES) + 45 * np.arange(rng.integers(2, 8))
    if longitudes[-1] >= 360:
        longitudes -= 360
    latitudes = LATITUDES[rng.integers(3) : rng.integers(4, 7)]
    west, east = (longitudes[[0, -1]] + 180) % 360 - 180 if seed % 3 else longitudes[[0, -1]] % 360
    time_indices = rng.integers(-10, 10, 5)
    expected = stack_fields(dataset.sel(latitude=latitudes, longitude=longitudes % 360))[time_indices][:, [9, 13, 0, 1]]
    region = latitudes[0], latitudes[-1] + 1, west - 1, east
    for selection in dict(region=region), dict(target_grid=(latitudes, longitudes)):
        source = sources.open(shuffled, ["v850", "msl", "z"], **selection)
        assert source.fields == ["v850", "msl", "z500", "z850"]
        assert source.latitudes.tolist() == latitudes.tolist()
        assert source.longitudes.tolist() == longitudes.tolist()
        assert source.regridding is None
        np.testing.assert_array_equal(source.read(time_indices), expected)


@pytest.fixture
def fine_dataset():
    """A 10-degree grid that contains the points of the 30-degree target grid."""
    return make_dataset(TIMES[:2], latitudes=np.arange(90.0, -91, -10), longitudes=np.arange(-180.0, 180, 10))


REGIONAL_GRID = np.array([0.0, 30, 60]), np.array([-30.0, 0, 30])


def test_finer_grid_is_averaged_and_not_subsampled(fine_dataset):
    source = sources.open(fine_dataset, "t2m", target_grid=REGIONAL_GRID)
    cell = fine_dataset.t2m[1].sel(latitude=[20, 30, 40], longitude=[-10, 0, 10])
    expected = cell.weighted(np.cos(np.radians(cell.latitude))).mean().item()
    assert source.read([1])[0, 0, 1, 1] == pytest.approx(expected, 1e-6)
    assert "conservative" in source.regridding


def test_variables_on_different_grids_are_regridded_separately(fine_dataset):
    coarse = make_dataset(TIMES[:2], latitudes=REGIONAL_GRID[0], longitudes=REGIONAL_GRID[1])
    fine_dataset.t2m.to_netcdf("in/fine.nc")
    coarse.msl.to_netcdf("in/coarse.nc")
    regridder = regrid.Regridder(fine_dataset.latitude, fine_dataset.longitude, *REGIONAL_GRID)
    values = sources.open("in", target_grid=REGIONAL_GRID).read([0])[0]
    np.testing.assert_array_equal(values, [regridder(fine_dataset.t2m.values[0]), coarse.msl[0]])


def test_values_are_checked_before_regridding_and_only_where_they_are_used(fine_dataset):
    fine_dataset.u10.loc[dict(latitude=-60)] = np.nan
    fine_dataset.u10.loc[TIMES[1], 40, 10] = -999  # its mean with eight other points would be a plausible wind
    source = sources.open(fine_dataset, "u10", target_grid=REGIONAL_GRID)
    assert np.isfinite(source.read([0])).all()
    with pytest.raises(data.InputError, match=r"u10 at 2001-01-01T06:00:00 .* fill values"):
        source.read([1])


@pytest.mark.parametrize(
    ("selection", "pattern"),
    [(dict(longitude=slice(None, None, 6)), "coarser"), (dict(latitude=slice(5, None)), "does not cover")],
)
def test_coarser_or_smaller_source_is_refused(fine_dataset, selection, pattern):
    with pytest.raises(data.InputError, match=f"msl in the dataset.*{pattern}"):
        sources.open(fine_dataset.isel(selection), "msl", target_grid=REGIONAL_GRID)
