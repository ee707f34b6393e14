"""sources.open_forecast and sources.open_climatology. Each test forecast is the truth at its valid time."""

import collections
import zipfile

import numpy as np
import pytest
import xarray as xr
from ingest_helpers import LATITUDES, LONGITUDES, TIMES, stack_fields

from nanoweather import data, sources
from nanoweather.ingest import forecast_files, regrid

LEAD_HOURS = [6, 12, 24]
LEADS = xr.DataArray(np.array(LEAD_HOURS, "m8[h]"), dims="prediction_timedelta", name="prediction_timedelta")
STARTS = TIMES[:4]
FIELDS = ["z500", "z850", "msl"]


@pytest.fixture
def forecast(dataset):
    """WeatherBench 2's layout: prediction_timedelta and time, which is the start."""
    states = [dataset[["z", "msl"]].sel(time=STARTS + lead).assign_coords(time=STARTS) for lead in LEADS.values]
    return xr.concat(states, LEADS)


def assert_equals_truth(source, dataset, starts=STARTS):
    np.testing.assert_array_equal(source.starts, starts)
    assert source.leads == LEAD_HOURS
    assert source.member_count is None
    for lead in source.leads:
        expected = stack_fields(dataset.sel(time=starts[[-1, 0]] + lead * data.HOUR))[:, [0, 1, -1]]
        np.testing.assert_array_equal(source.read([-1, 0], lead), expected)


@pytest.mark.parametrize("path", ["in", "in/*.nc", "forecast.zip"])
def test_files_split_by_start_lead_and_variable_are_read_whole(dataset, forecast, path):
    with zipfile.ZipFile("forecast.zip", "w") as archive:
        parts = [forecast.z.isel(time=index) for index in range(4)] + [forecast.msl[index] for index in range(3)]
        for index, part in enumerate(parts):
            part.to_netcdf(f"in/{index}.nc")
            archive.write(f"in/{index}.nc")
    source = sources.open_forecast(path, [*FIELDS, "t850"])
    assert source.fields == FIELDS
    assert_equals_truth(source, dataset)


@pytest.mark.parametrize(
    "renames",
    [dict(prediction_timedelta="step"), dict(prediction_timedelta="lead_time", time="init_time", latitude="lat")],
)
def test_other_coordinate_names_are_read(dataset, forecast, renames):
    assert_equals_truth(sources.open_forecast(forecast.rename(renames)), dataset)


@pytest.mark.parametrize("declaration", ["standard_name", "name", "start"])
def test_time_may_be_declared_as_the_valid_time(dataset, declaration):
    forecast = dataset[["z", "msl"]].isel(time=slice(1, 8)).expand_dims(prediction_timedelta=LEADS.values)
    if declaration == "standard_name":
        forecast.time.attrs["standard_name"] = "time"
    elif declaration == "name":
        forecast = forecast.rename(time="valid_time")
    else:
        forecast = forecast.assign_coords(forecast_reference_time=forecast.time - forecast.prediction_timedelta)
    source = sources.open_forecast(forecast)
    assert_equals_truth(source, dataset)
    assert "6 starts lack" in source.notes[0]
    assert len(sources.open_forecast(forecast, leads=[6]).starts) == 7


@pytest.mark.parametrize("variables", [["z", "msl"], ["msl"]])
def test_all_nan_starts_are_left_out(dataset, forecast, variables):
    for name in variables:
        forecast[name][:, 1:3] = np.nan
    source = sources.open_forecast(forecast)
    assert_equals_truth(source, dataset, STARTS[[0, 3]])
    assert source.notes == ["2 starts are all NaN: 2001-01-01T06:00:00, 2001-01-01T12:00:00"]


def test_level_that_is_nan_at_every_start_is_left_out(forecast):
    forecast.z[:, :, 0] = np.nan
    source = sources.open_forecast(forecast)
    assert source.fields == ["z850", "msl"]
    np.testing.assert_array_equal(source.read([0], 6)[0], [forecast.z[0, 0, 1], forecast.msl[0, 0]])


def test_nan_points_are_refused_and_impossible_magnitudes_are_not(forecast):
    forecast.msl[0] *= 3
    forecast.msl[1, 2, 0, 0] = np.nan
    source = sources.open_forecast(forecast, "msl")
    np.testing.assert_array_equal(source.read([2], 6)[0, 0], forecast.msl[0, 2])
    with pytest.raises(data.InputError, match=r"msl at 2001-01-01T12:00:00 \+ 12 h .* has NaN"):
        source.read([2], 12)


@pytest.mark.parametrize("layout", ["number", "realization", "files"])
def test_ensemble_members_form_the_second_axis(forecast, layout):
    members = [forecast[["msl"]] + index for index in range(3)]
    if layout == "files":
        for index, member in enumerate(members):
            member.assign_coords(number=index + 1).to_netcdf(f"in/{9 - index}.nc")
    else:
        xr.concat(members, layout).transpose("time", layout, ...).to_netcdf("in/a.nc")
    source = sources.open_forecast("in")
    assert source.member_count == 3
    expected = np.stack([member.msl[1, [3, 1]] for member in members], 1)
    np.testing.assert_array_equal(source.read([3, 1], 12), expected[:, :, None])


def test_two_different_forecasts_for_one_start_are_refused(forecast):
    forecast.msl.to_netcdf("in/a.nc")
    (forecast.msl + 50).to_netcdf("in/b.nc")
    with pytest.raises(data.InputError, match="conflicting duplicates"):
        sources.open_forecast("in").read([0], 6)


def test_analyses_are_not_a_forecast(dataset):
    with pytest.raises(data.InputError, match="is not a forecast"):
        sources.open_forecast(dataset)


def test_finer_forecast_is_regridded(forecast):
    grid = np.array([-60.0, 0, 60]), np.arange(0.0, 360, 90)
    source = sources.open_forecast(forecast, "msl", grid)
    expected = regrid.Regridder(LATITUDES, LONGITUDES, *grid)(forecast.msl.values[2])
    np.testing.assert_array_equal(source.read(slice(None), 24)[:, 0], expected)
    assert "conservative" in source.regridding


@pytest.mark.parametrize("cache_bytes", [0, 1e9])
def test_each_chunk_is_decoded_once_for_all_leads(forecast, monkeypatch, cache_bytes):
    zarr = pytest.importorskip("zarr")
    monkeypatch.setattr(forecast_files, "CACHE_BYTES", cache_bytes)
    forecast[["z"]].to_zarr("in/a.zarr", encoding=dict(z=dict(chunks=(3, 1, 2, 6, 8))))
    source = sources.open_forecast("in")
    source.readers[0].cache.clear()  # of the search for all-NaN starts
    read_counts = collections.Counter()
    read_chunk = zarr.storage.LocalStore.get

    async def count_read(store, key, *args, **kwargs):
        read_counts[key] += 1
        return await read_chunk(store, key, *args, **kwargs)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", count_read)
    for batch in [0, 1], [2, 3]:
        for lead_index, lead in enumerate(source.leads):
            np.testing.assert_array_equal(source.read(batch, lead), forecast.z[lead_index, batch])
    assert list(read_counts.values()) == [1] * 4
    assert len(source.readers[0].cache) == (12 if cache_bytes else 6)


# ---- Climatologies


@pytest.fixture
def climatology(dataset):
    """WeatherBench 2's layout. The value adds the day of the year and a hundredth of the hour to a fixed state."""
    days = xr.DataArray(np.arange(1, 367), dims="dayofyear")
    hours = xr.DataArray([0, 6, 12, 18], dims="hour")
    state = dataset[["z", "msl"]].isel(time=0, drop=True)
    values = (state + days + hours / 100).astype("f4").assign_coords(dayofyear=days, hour=hours)
    return values.transpose("hour", "dayofyear", ..., "longitude", "latitude").rename(z="geopotential")


@pytest.mark.parametrize(("time", "day"), [("2020-03-01T06", 61), ("2021-03-01T06", 60), ("2020-12-31T06", 366)])
def test_climatology_is_indexed_by_hour_and_day_of_year(dataset, climatology, time, day):
    climatology.to_zarr("in/a.zarr", encoding=dict(msl=dict(chunks=(3, 100, 8, 6))))
    source = sources.open_climatology("in/a.zarr", FIELDS, (LATITUDES, LONGITUDES))
    expected = stack_fields(dataset)[0, [0, 1, -1]].astype(float) + day + 0.06
    assert source.units == ["m2 s-2", "m2 s-2", "Pa"]
    np.testing.assert_allclose(source.get_climatology(np.datetime64(time, "s")), expected, atol=0.01)


def test_climatology_without_the_hour_or_without_days_is_refused(dataset, climatology):
    with pytest.raises(data.InputError, match="no climatology for 2020-01-01T03"):
        sources.open_climatology(climatology).get_climatology(np.datetime64("2020-01-01T03", "s"))
    with pytest.raises(data.InputError, match="is not a climatology"):
        sources.open_climatology(dataset)
