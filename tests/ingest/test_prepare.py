"""prepare.py: its options, the times, splits and static fields of its stores, and its refusals."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from ingest_helpers import (
    GRAVITY,
    LONGITUDES,
    SURFACE,
    TIMES,
    UPPER_AIR,
    assert_refused,
    convert_units,
    make_dataset,
    prepare_store,
    select_single_levels,
    stack_fields,
    start_at_date_line,
    write_weatherbench2,
)

from nanoweather import data, prepare
from nanoweather.ingest import regrid

# ---- Times and splits


def test_missing_times_are_reported_and_never_spanned(dataset, capsys):
    dataset[UPPER_AIR].drop_isel(time=3).to_netcdf("in/upper.nc")
    dataset[SURFACE].drop_isel(time=[0, 3]).to_netcdf("in/single.nc")
    store = prepare_store()
    output = capsys.readouterr().out
    np.testing.assert_array_equal(store.values, stack_fields(dataset.drop_isel(time=[0, 3])))
    for text in "t2m lacks 1 of the times", "1 missing", "2001-01-01T18", "no land-sea mask", "no orography":
        assert text in output
    assert not store.static.any()
    assert (np.diff(store.times[data.Windows(store, "all", 1, 2, 6).index]) == 6 * data.HOUR).all()


def test_period_step_and_fields_select_a_store_of_two_times(dataset):
    dataset.to_netcdf("in/a.nc")
    store = prepare_store("--period", "20010102", "--step-hours", "12h", "--fields", "msl, T,geopotential")
    assert store.fields == ["z500", "z850", "t500", "t850", "msl"]
    assert store.step_hours == 12
    np.testing.assert_array_equal(store.values, stack_fields(dataset)[[4, 6]][:, [0, 1, 2, 3, 13]])
    np.testing.assert_array_equal(store.surface_pressure, dataset.sp[[4, 6]])


def test_statistics_do_not_depend_on_the_test_split(dataset):
    dataset.to_netcdf("a.nc")
    dataset.t[6:] += 7
    dataset.to_netcdf("b.nc")
    splits = "--train", "2001-01-01/2001-01-02T06", "--test", "2001-01-02T12/2001"
    original = prepare_store(*splits, source="a.nc", output="a")
    changed = prepare_store(*splits, source="b.nc", output="b")
    assert (original.values != changed.values).any()
    assert vars(original.manifest) | dict(source=None) == vars(changed.manifest) | dict(source=None)
    np.testing.assert_array_equal(original.climatology, changed.climatology)
    np.testing.assert_array_equal(original.time_mean, changed.time_mean)


@pytest.mark.parametrize(
    ("name", "attributes", "is_refused"),
    [
        ("tp", {}, True),
        ("total_precipitation_6hr", {}, True),
        ("rain", dict(cell_methods="time: sum"), True),
        ("flux", dict(GRIB_stepType="accum"), True),
        ("total_precipitation_12hr", {}, False),
        ("precipitation", dict(units="kg m-2 s-1"), False),
    ],
)
def test_longer_step_never_drops_part_of_an_accumulation(dataset, name, attributes, is_refused):
    (dataset.q[:, 0].drop_vars("level").drop_attrs().assign_attrs(attributes)).rename(name).to_netcdf("in/a.nc")
    dataset.msl[::2].to_netcdf("in/b.nc")
    assert prepare_store("--fields", name, output="native").step_hours == 6
    for options in ["--fields", name, "--step-hours", "12"], ["--fields", f"{name},msl"]:
        if is_refused:
            assert_refused(f"{name} in in/a.nc is an accumulation with a value every 6 h", *options)
        else:
            assert prepare_store(*options, "--overwrite").step_hours == 12


# ---- Grids


@pytest.mark.parametrize("text", ["-30,70,-20,40", "30S,70N,20W,40E", "30°s, 70 N, -20, 40e"])
def test_region_spellings_are_equivalent(text):
    assert prepare.parse_arguments(["in", "--out", "store", "--region", text]).region == (-30, 70, -20, 40)


def test_south_pacific_region_gives_the_authors_rows_and_columns():
    coordinates = dict(time=TIMES[:2], lat=np.arange(-89.296875, 90, 1.40625), lon=np.arange(0, 360, 1.40625))
    values = np.random.default_rng(0).normal(280, 1, (2, 128, 256)).astype("f4")
    xr.Dataset(dict(t2m=(("time", "lat", "lon"), values)), coordinates).to_netcdf("in/a.nc")
    np.testing.assert_array_equal(prepare_store("--region=south-pacific").values[:, 0], values[:, 36:68, 125:189])


@pytest.mark.parametrize(
    ("options", "latitudes", "longitudes"),
    [([], range(-90, 91, 30), range(0, 360, 30)), (["--region=0,60,30W,30E"], [0, 30, 60], [-30, 0, 30])],
)
def test_resolution_regrids_the_fields_static_fields_and_surface_pressure(options, latitudes, longitudes, capsys):
    dataset = make_dataset(latitudes=np.arange(90.0, -91, -10), longitudes=np.arange(-180.0, 180, 10))
    dataset.to_netcdf("in/a.nc")
    store = prepare_store("--resolution", "30deg", *options)
    regridder = regrid.Regridder(dataset.latitude, dataset.longitude, latitudes, longitudes)
    assert store.latitudes.tolist() == list(latitudes)
    assert store.longitudes.tolist() == list(longitudes)
    np.testing.assert_allclose(store.values, regridder(stack_fields(dataset)), 1e-6)
    np.testing.assert_allclose(store.static[1], regridder(dataset.orography.values), 1e-6)
    np.testing.assert_allclose(store.surface_pressure, regridder(dataset.sp.values), 1e-6)
    assert "conservative" in capsys.readouterr().out


# ---- Variables that were not requested


def test_global_static_fields_are_cropped_to_a_regional_download(dataset):
    regional = start_at_date_line(dataset[UPPER_AIR]).sel(longitude=slice(-90, 45), latitude=slice(0, 80))
    regional.to_netcdf("in/upper.nc")
    dataset[["lsm", "orography"]].isel(latitude=slice(None, None, -1)).to_netcdf("in/constants.nc")
    store = prepare_store()
    assert store.longitudes.tolist() == [-90, -45, 0, 45]
    np.testing.assert_array_equal(store.static[1], dataset.orography.values[3:, [6, 7, 0, 1]])


def test_static_fields_that_change_are_taken_at_the_first_time(dataset):
    single_levels = select_single_levels(dataset).copy(deep=True)
    for name in "lsm", "z":
        single_levels[name] = single_levels[name].copy(data=single_levels[name].values.copy())
        single_levels[name][3:, 2, 2] = 0.25
    single_levels.isel(time=slice(5)).to_netcdf("in/b.nc")
    single_levels.isel(time=slice(5, None)).to_netcdf("in/a.nc")
    np.testing.assert_allclose(prepare_store().static, [dataset.lsm, dataset.orography], 1e-6)


@pytest.mark.parametrize(
    ("select", "reason"),
    [
        (lambda dataset: dataset.lsm.where(dataset.lsm > 0), "lsm at the first time in in/b.nc has NaN"),
        (lambda dataset: dataset.lsm[:, ::2], "but lsm in in/b.nc has 6 x 4 points"),
        (lambda dataset: dataset.z.isel(level=0, drop=True), "z in in/b.nc changes with time"),
        (lambda dataset: dataset.sp[:, 1:], "but sp in in/b.nc has 5 x 8 points"),
        (lambda dataset: dataset.sp[1:], "it lacks 2001-01-01T00"),
        (lambda dataset: dataset.sp.where(dataset.time != TIMES[4]), "sp at 2001-01-02T00:00:00 in in/b.nc has NaN"),
    ],
)
def test_unusable_static_field_or_surface_pressure_is_left_out_with_the_reason(dataset, select, reason, capsys):
    dataset.msl.to_netcdf("in/a.nc")
    select(dataset).to_netcdf("in/b.nc")
    store = prepare_store()
    assert reason in capsys.readouterr().out
    assert store.manifest.static == []
    assert store.surface_pressure is None
    np.testing.assert_array_equal(store.values[:, 0], dataset.msl)


def test_unused_variables_and_levels_are_listed(dataset, capsys):
    dataset[["z", "t", "msl", "lsm"]].assign(tp=dataset.msl * 0).to_netcdf("in/a.nc")
    prepare_store("--fields", "z500,msl")
    assert "Unused  z850, t, tp (found and left out" in capsys.readouterr().out


# ---- Named sources


@pytest.mark.parametrize(
    ("name", "latitudes", "column_count", "step_hours", "split_starts", "last_time", "shape"),
    [
        ("global-1.5deg", np.linspace(-90, 90, 121), 240, 6, (1979, 2018, 2020), "2021-01-15T18", (69, 121, 240)),
        ("global-64x32", np.linspace(-87.1875, 87.1875, 32), 64, 6, (1979, 2018, 2020), "2021-01-15T18", (69, 32, 64)),
        ("south-pacific", np.linspace(-90, 90, 121), 240, 1, (2000, "2003-10", 2004), "2004-12-31T23", (65, 32, 64)),
    ],
)
def test_named_sources_on_a_local_copy(
    name, latitudes, column_count, step_hours, split_starts, last_time, shape, monkeypatch, capsys
):
    first, val, test, last = (np.datetime64(str(time), "s") for time in (*split_starts, last_time))
    step = step_hours * data.HOUR
    times = np.array([first - step, first, first + step, first + 2 * step, val, test, last, last + step], "M8[ns]")
    dataset = make_dataset(times[:1], data.LEVELS, latitudes, np.arange(column_count) * 360 / column_count)
    dataset = dataset.isel(time=[0] * len(times)).assign_coords(time=times)
    write_weatherbench2(dataset, f"bucket/{prepare.NAMED_SOURCES[name][0]}", times_per_chunk=8)
    monkeypatch.setattr(prepare, "BUCKET", "bucket")
    prepare.main([name, "--dry-run"])
    output = capsys.readouterr().out
    store_bytes, decoded_bytes = (float(output.split(label)[1].split()[0]) * 1e9 for label in ("Size", "Reads   about"))
    assert not Path("stores").exists()
    prepare.main([name])
    store = data.Store(f"stores/{name}")
    expected = stack_fields(dataset.sel(latitude=store.latitudes, longitude=store.longitudes))[1:-1, : shape[0]]
    assert store.values.shape == (6, *shape)
    assert store.step_hours == step_hours
    assert store.times[-1] == last
    assert [period[0] for period in store.manifest.splits.values()] == [str(first), str(val), str(test)]
    assert (store.values == expected).all()
    assert store_bytes == pytest.approx(sum(path.stat().st_size for path in store.path.iterdir()), 0.02)
    assert decoded_bytes == pytest.approx(4 * 6 * (shape[0] + 1) * len(latitudes) * column_count, 0.01)


# ---- Refusals


def set_value(value, name="t"):
    def change(dataset):
        dataset[name][3, 1, 2, 2] = value
        return dataset

    return change


def set_units(name, factor, units, offset=0):
    return lambda dataset: dataset.assign({name: convert_units(dataset[name], factor, units, offset)})


def shift_sixth_time(hours):
    return lambda dataset: dataset.assign_coords(time=np.where(TIMES[5] == TIMES, TIMES + hours * data.HOUR, TIMES))


@pytest.mark.parametrize(
    ("change", "options", "pattern"),
    [
        (None, "--fields z500,t700", r"t700 is missing from in/a.nc.*t500, t850"),
        (None, "--fields z500,vo", r"vo is missing from in/a.nc"),
        (lambda dataset: dataset[["sp"]], "", r"usual fields is missing from in/a.nc.*sp"),
        (set_value(np.nan), "", r"t850 at 2001-01-01T18:00:00 in in/a.nc has NaN"),
        (set_value(9.96921e36), "", r"t850 at 2001-01-01T18:00:00 in in/a.nc has NaN or fill"),
        (set_value(-9999, "z"), "", r"z850 at 2001-01-01T18:00:00 in in/a.nc has NaN or fill"),
        (set_units("t", 1, "K", -273.15), "", r"t500 at 2001-01-01T00.* in/a.nc runs from -"),
        (set_units("z", 1 / GRAVITY, "m2 s-2"), "", r"z500 at .* in/a.nc runs from"),
        (set_units("z", 1, "m"), "", r"z500 at .* in/a.nc runs from"),
        (set_units("q", 1000, "kg/kg"), "", r"q500 at .* in/a.nc runs from"),
        (set_units("msl", 0.01, ""), "", r"msl at .* in/a.nc runs from"),
        (set_units("t", 1, "furlongs"), "", r"t in in/a.nc has the units 'furlongs'"),
        (shift_sixth_time(1), "", r"irregular times: z in in/a.nc has 2001-01-02T07"),
        (shift_sixth_time(3), "", r"irregular times: z in in/a.nc has 2001-01-02T09"),
        (lambda dataset: dataset.assign_coords(time=TIMES[0] + (TIMES - TIMES[0]) / 12), "", r"irregular times.*0.5 h"),
        (lambda dataset: dataset.isel(time=0), "", r"in/a.nc gives only one time"),
        (lambda dataset: dataset.convert_calendar("noleap"), "", r"in/a.nc has the dimension time.*calendar"),
        (lambda dataset: dataset.expand_dims(number=[0, 1]), "", r"in/a.nc has the dimension number"),
        (
            lambda dataset: dataset.assign_coords(level=dataset.level.assign_attrs(units="K")),
            "--fields t",
            "time, level",
        ),
        (lambda dataset: dataset[["t"]].isel(level=0, drop=True), "--fields t500", "t in in/a.nc does not state its"),
        (lambda dataset: dataset.drop_isel(latitude=2), "", r"in/a.nc has unevenly spaced latitudes"),
        (lambda dataset: dataset.drop_vars("latitude"), "", r"in/a.nc is empty or not on a latitude-longitude grid"),
        (None, "--region=80,90,0,10", r"in/a.nc has no point in the region"),
        (None, "--region=50,10,0,10", r"not a region"),
        (None, "--region=20W,40E,30N,70N", r"not a region"),
        (None, "--resolution 10", r"--resolution 10 is finer than the source grid"),
        (None, "--resolution nan", r"--resolution must be"),
        (None, "--period 1999", r"no time is left: in/a.nc"),
        (None, "--period 2002/2001", r"not a period"),
        (None, "--exclude 1999", r"--exclude 1999.* holds none"),
        (None, "--step-hours 4", r"--step-hours 4 is not a multiple of the source's step, 6 h"),
        (None, "--step-hours 3", r"--step-hours 3 is not a multiple"),
        (None, "--step-hours 9", r"--step-hours 9 is not a multiple"),
        (None, "--step-hours 999999d", r"--step-hours must be from 1 to 8784"),
        (None, "--workers 100000", r"--workers must be from 1 to 256"),
        (None, "--train 2001-01-01/2001-01-02 --test 2001-01-02T18/2001", "--train and --test overlap from 2001-01-02"),
        (None, "--train 2001 --val 2002", r"--val holds none"),
        (None, "--test 2001", r"give --train"),
    ],
)
def test_invalid_file_or_option_is_refused(dataset, change, options, pattern):
    (change(dataset) if change else dataset).to_netcdf("in/a.nc")
    assert_refused(pattern, *options.split())


@pytest.mark.parametrize(
    ("select", "pattern"),
    [
        (
            lambda dataset: dataset.msl.assign_coords(longitude=LONGITUDES + 1),
            r"grids disagree: .*a.nc.*msl in in/b.nc",
        ),
        (lambda dataset: dataset.msl.isel(latitude=slice(4)), r"grids disagree: .*in/a.nc.*msl in in/b.nc"),
        (
            lambda dataset: dataset.t[4:6] + np.array([0, 0.05])[:, None, None],
            r"conflicting duplicates: t850 at 2001-01-02T00.*in/a.nc.*in/b.nc",
        ),
        (lambda dataset: dataset.t[5:, :1], r"t850 is missing at 2001-01-02T06:00:00, where in/b.nc"),
        (lambda dataset: dataset.msl[5:], r"in/a.nc, in/b.nc share no time"),
    ],
)
def test_files_that_disagree_are_refused(dataset, select, pattern):
    dataset[["t"]].isel(time=slice(5)).to_netcdf("in/a.nc")
    select(dataset).to_netcdf("in/b.nc")
    assert_refused(pattern)


def test_store_that_does_not_fit_on_the_disk_is_refused(dataset, monkeypatch):
    dataset.to_netcdf("in/a.nc")
    usage = shutil.disk_usage(".")._replace(free=20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert_refused("the store needs .* GB free")
