"""GRIB files: operational products with every type of level, packing, repeated messages and accumulations."""

import numpy as np
import pytest
import xarray as xr
from ingest_helpers import (
    GRAVITY,
    SURFACE,
    TIMES,
    append_grib,
    assert_refused,
    make_times,
    prepare_store,
    stack_fields,
    start_at_date_line,
    write_grib,
)

from nanoweather import data, sources


def test_conflicting_messages_are_refused_and_repeated_ones_are_not(dataset):
    write_grib(dataset.isel(time=slice(2)))
    write_grib(dataset.isel(time=slice(1, 3)))
    assert len(prepare_store(output="overlapping").times) == 3
    write_grib(dataset.isel(time=slice(2, 4)).assign_coords(time=TIMES[:2]))
    assert_refused(r"conflicting duplicates: .* in/era5.grib")


def test_unrequested_messages_may_conflict_or_have_another_grid(dataset):
    append_grib("in/a.grib", dataset.msl)
    append_grib("in/a.grib", dataset.t2m)
    append_grib("in/a.grib", dataset.t2m + 1)
    append_grib("in/a.grib", dataset.u10)
    append_grib("in/a.grib", dataset.u10[:, :3])
    np.testing.assert_allclose(prepare_store("--fields", "msl", output="msl").values[:, 0], dataset.msl, atol=0.5)
    assert_refused("conflicting duplicates: t2m", "--fields", "t2m")
    assert_refused("grids disagree", "--fields", "u10")


@pytest.mark.parametrize("bit_count", [8, 12, 24])
def test_duplicates_agree_to_their_declared_packing_and_the_most_precise_is_kept(dataset, bit_count):
    append_grib("in/a.grib", dataset.t2m, bitsPerValue=bit_count)
    dataset.t2m.to_netcdf("in/b.nc")
    np.testing.assert_array_equal(prepare_store().values[:, 0], dataset.t2m)


def test_temperatures_and_heights_at_other_level_types_are_separate_fields(dataset):
    for level_type in "surface", "tropopause", "maxWind":
        append_grib("in/a.grib", dataset.t2m[:2], paramId=130, typeOfLevel=level_type)
    append_grib("in/a.grib", 20 * dataset.t2m[:2], paramId=156, typeOfLevel="tropopause")
    append_grib("in/a.grib", dataset.t[:2, 0])
    store = prepare_store("--fields", "t")
    assert store.fields == ["t500"]
    assert store.manifest.static == []
    assert sources.open("in", "t_tropopause, z_tropopause").fields == ["t_tropopause", "z_tropopause"]


def test_ecmwf_open_data_names_and_longitudes_are_read(dataset):
    """Open data has gh in place of z, starts at the date line, and has one file for each step."""
    shifted = start_at_date_line(dataset.isel(time=slice(2)))
    for index, step in enumerate([0, 6]):
        path = f"in/20010101000000-{step}h-oper-fc.grib2"
        state = shifted.isel(time=[index]).assign_coords(time=TIMES[:1])
        for level_index in range(2):
            append_grib(path, state.z[:, level_index] / GRAVITY, paramId=156, step=step)
            for name in "tquv":
                append_grib(path, state[name][:, level_index], step=step)
        for name in SURFACE:
            append_grib(path, state[name], step=step)
        append_grib(path, 2 * state.u10, paramId=228246, step=step)  # 100u, the wind at 100 m
    source = sources.open("in")
    expected = stack_fields(dataset)[:2]
    assert source.forecast_start == TIMES[0]
    assert (abs(source.read([0, 1]) - expected) <= 1e-4 * np.ptp(expected, (0, 2, 3), keepdims=True)).all()


def test_column_major_messages_are_transposed(dataset):
    append_grib("in/a.grib", dataset.t2m[:1], jPointsAreConsecutive=1)
    np.testing.assert_allclose(sources.open("in").read([0])[0], dataset.t2m[:1], atol=0.01)


def test_points_that_a_bitmap_marks_as_missing_are_refused(dataset):
    dataset.t2m[1, 2, 3] = 9999
    append_grib("in/a.grib", dataset.t2m, bitmapPresent=1)
    assert_refused("t2m at 2001-01-01T06:00:00 in in/a.grib has NaN")


def test_empty_cells_of_accumulations_by_start_and_step_are_not_times(dataset):
    """The CDS gives the hours of one day from the forecasts of 18 UTC the day before, 06 UTC and 18 UTC."""
    valid_times = make_times(8, step_hours=3)
    for index, valid_time in enumerate(valid_times):
        step = (3 * index - 7) % 12 + 1
        rain = xr.full_like(dataset.msl[:1], 0.001 * index).assign_coords(time=[valid_time - step * data.HOUR])
        append_grib("in/a.grib", rain, 1, paramId=228, stepType="accum", stepRange=f"{step - 1}-{step}")
    for source in "in", xr.open_dataset("in/a.grib", engine="cfgrib", indexpath=""):
        source = sources.open(source, "tp")
        np.testing.assert_array_equal(source.times, valid_times)
        np.testing.assert_allclose(source.read(slice(None))[:, 0, 0, 0], 0.001 * np.arange(8), atol=1e-7)


def test_ensemble_messages_are_a_forecast_and_not_a_source(dataset):
    for member in range(3):
        append_grib("in/a.grib", dataset.t2m[:2] + member, 1, number=member, step=6)
    forecast = sources.open_forecast("in")
    np.testing.assert_allclose(
        forecast.read([1], 6)[0, :, 0], [dataset.t2m[1] + index for index in range(3)], atol=0.01
    )
    assert_refused("several ensemble members")


def test_reduced_gaussian_grid_fails_only_its_own_variable(dataset):
    eccodes = pytest.importorskip("eccodes")
    append_grib("in/a.grib", dataset.msl)
    with open("in/a.grib", "ab") as file:
        eccodes.codes_write(eccodes.codes_grib_new_from_samples("reduced_gg_pl_32_grib2"), file)
    assert sources.open("in", "msl").fields == ["msl"]
    assert_refused(r"t in in/a.grib .* not on a latitude-longitude grid \(reduced_gg\)", "--fields", "t")


def test_whole_real_gfs_file_equals_a_filtered_read_by_cfgrib(real_data_directory):
    path = real_data_directory / "layouts/gfs-2p5deg.grib2"
    source = sources.open(path)
    values = dict(zip(source.fields, source.read([0])[0], strict=True))
    assert source.fields == [field for field in data.FIELDS if not field.startswith("q")]  # it has relative humidity
    for field, keys, factor in [
        ("z500", dict(shortName="gh", level=500), GRAVITY),
        ("v850", dict(shortName="v", level=850), 1),  # the second field of a message that also holds u
        ("msl", dict(shortName="prmsl", level=0), 1),
    ]:
        expected = xr.open_dataarray(path, engine="cfgrib", indexpath="gfs.idx", filter_by_keys=keys)
        assert source.times == [expected.valid_time.values]
        np.testing.assert_allclose(values[field], factor * expected[::-1], 1e-6)
