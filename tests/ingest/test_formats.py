"""Every supported layout, format and path gives the plain arrays that were saved, and damage is reported as such."""

import functools
import gzip
import http.server
import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from ingest_helpers import (
    GRAVITY,
    GRIB_PARAMETERS,
    LATITUDES,
    LONGITUDES,
    SURFACE,
    TIMES,
    UPPER_AIR,
    assert_refused,
    convert_units,
    make_dataset,
    make_times,
    prepare_store,
    read_files,
    stack_fields,
    write_cds_zip,
    write_grib,
    write_new_cds,
    write_old_cds,
    write_weatherbench2,
)

from nanoweather import data, prepare, sources
from nanoweather.ingest import conversion, formats


def write_zarr3(dataset):
    dataset.isel(latitude=slice(None, None, -1)).to_zarr("in/any-name", encoding=dict(t=dict(chunks=(3, 1, 4, 5))))


def write_weatherbench1(dataset):
    dataset = dataset.rename(latitude="lat", longitude="lon")
    for name in [*UPPER_AIR, *SURFACE, "sp"]:
        directory = Path("in/media/rasp", sources.LONG_NAMES[name])
        directory.mkdir(parents=True)
        dataset[name][:4].to_netcdf(directory / "2000.nc")
        dataset[name][4:].to_netcdf(directory / "2001.nc")
    dataset[["lsm", "orography"]].assign(lat2d=dataset.lat + 0 * dataset.lon).to_netcdf("in/constants_5.625deg.nc")
    Path("in/README.txt").write_text("not weather")


def write_grib2(dataset):
    write_grib(dataset, 2, "in/no-suffix")


def write_by_level_and_time(dataset):
    for index, level in enumerate(dataset.level.values):
        dataset[UPPER_AIR].sel(level=level).isel(time=[9, 2, 5, 2, 7, 8]).to_netcdf(f"in/{9 - index}.nc")
        dataset[UPPER_AIR].sel(level=[level]).isel(time=[0, 1, 3, 4, 5, 6]).to_netcdf(f"in/{index}.nc")
    dataset.drop_dims("level").isel(time=0).to_netcdf("in/first.nc")
    dataset.drop_dims("level").isel(time=slice(None, 0, -1)).to_netcdf("in/rest.nc")


def write_cf_names_and_other_units(dataset):
    dataset = dataset.assign(
        z=convert_units(dataset.z, 1 / GRAVITY, "gpm"),
        t=convert_units(dataset.t, 1, "°C", -273.15),
        q=convert_units(dataset.q, 1000, "g kg-1"),
        u=convert_units(dataset.u, 3600 / 1852, "knots"),
        msl=convert_units(dataset.msl, 0.01, "hPa"),
        lsm=convert_units(dataset.lsm, 100, "%"),
    )
    dataset = dataset.assign_coords(level=("level", dataset.level.values * 100, dict(units="Pa")))
    dataset.latitude.attrs["units"] = "degrees_north"
    dataset.longitude.attrs["standard_name"] = "longitude"
    dataset.v.attrs["standard_name"] = "northward_wind"
    repeated_column = dataset.isel(longitude=[0]).assign_coords(longitude=[360])
    dataset = xr.concat([dataset, repeated_column], "longitude", data_vars="minimal")
    renames = dict(z="Geopotential_Height", t="AIR_TEMPERATURE", q="hus", u="U", v="wind_b", t2m="T2M", lsm="sftlf")
    renames |= dict(latitude="y", longitude="x", level="plev", time="date")
    dataset.transpose("longitude", "level", "latitude", "time").rename(renames).to_netcdf("in/cf.nc")


def write_ncep(dataset):
    dataset = dataset.assign(z=convert_units(dataset.z, 1 / GRAVITY, "m")).rename(latitude="lat", longitude="lon")
    dataset.level.attrs["units"] = "millibar"
    dataset.t.attrs["units"] = "degK"
    dataset.u.attrs["units"] = "m/s"
    dataset[UPPER_AIR].rename(z="hgt", t="air", q="shum", u="uwnd", v="vwnd").to_netcdf("in/upper.nc")
    dataset.t2m.rename("air").assign_attrs(long_name="4xDaily Air temperature at 2 m").to_netcdf("in/air.2m.nc")
    winds = dataset[["u10", "v10"]].rename(u10="uwnd", v10="vwnd").expand_dims(level=[10.0])
    winds.level.attrs["units"] = "m"
    winds.to_netcdf("in/wind.10m.nc")
    dataset.sp.attrs.update(long_name="4xDaily Pressure at Surface", units="Pascals")
    dataset[["msl", "sp"]].rename(msl="slp", sp="pres").to_netcdf("in/surface.nc")
    static = dataset[["orography", "lsm"]].rename(orography="hgt", lsm="land")
    static.expand_dims(time=[np.datetime64("1948-01-01", "ns")]).to_netcdf("in/static.nc")


def write_without_units(dataset):
    dataset = dataset.assign(z=dataset.z / GRAVITY, orography=dataset.orography * GRAVITY)
    dataset = dataset.rename(z="gh", orography="geopotential_at_surface")
    dataset.assign_coords(level=dataset.level * 100).drop_attrs().to_netcdf("in/bare.nc")


def write_forecast_with_leads(dataset):
    dataset = dataset.rename(time="prediction_timedelta").assign_coords(prediction_timedelta=TIMES - TIMES[0])
    dataset.expand_dims(time=TIMES[:1]).to_netcdf("in/forecast.nc")


def write_graphcast(dataset):
    """`time` holds offsets, and `datetime` [batch, time] the dates."""
    dataset = dataset.assign_coords(time=("time", 6 * np.arange(len(TIMES)), dict(units="hours")))
    dataset = dataset.assign({name: array.expand_dims("batch") for name, array in dataset.items() if array.ndim > 2})
    dataset.assign_coords(datetime=(("batch", "time"), TIMES[None])).to_netcdf("in/graphcast.nc")


def write_cdo_codes(dataset):
    """`cdo -f nc copy` of GRIB 1 gives numbered names without units, and adds _2 to a repeated name."""
    renames = {name: f"var{code}" for name, code in GRIB_PARAMETERS.items()} | dict(z="var129_2", orography="var129")
    dataset = dataset.assign(orography=dataset.orography * GRAVITY).drop_attrs().rename(renames)
    for array in dataset.values():
        array.attrs["table"] = np.int32(128)
    dataset.assign_coords(level=("level", dataset.level.values * 100.0, dict(units="Pa"))).to_netcdf("in/cdo.nc")


def write_thredds(dataset):
    """A NetCDF Subset Service file of GFS, with several heights in one variable and variables that we do not use."""

    def stack_heights(array, dimension, height):
        heights = xr.DataArray([height, 80.0], dims=dimension, name=dimension, attrs=dict(units="m"))
        return xr.concat([array, array + 1], heights).assign_coords({dimension: heights})

    arrays = {
        "Geopotential_height_isobaric": convert_units(dataset.z, 1 / GRAVITY, "gpm"),
        "Temperature_isobaric": dataset.t,
        "Specific_humidity_isobaric": dataset.q,
        "u-component_of_wind_isobaric": dataset.u,
        "v-component_of_wind_isobaric": dataset.v,
        "Temperature_height_above_ground": stack_heights(dataset.t2m, "height_above_ground", 2),
        "u-component_of_wind_height_above_ground": stack_heights(dataset.u10, "height_above_ground1", 10),
        "v-component_of_wind_height_above_ground": stack_heights(dataset.v10, "height_above_ground1", 10),
        "Pressure_reduced_to_MSL_msl": dataset.msl,
        "Pressure_surface": dataset.sp,
        "Geopotential_height_surface": dataset.orography,
        "Land_cover_0__sea_1__land_surface": dataset.lsm,
        "Temperature_surface": dataset.t2m + 3,
        "Geopotential_height_tropopause": dataset.t2m * 40,
    }
    dataset = xr.Dataset(arrays).assign_coords(level=("level", dataset.level.values * 100.0, dict(units="Pa")))
    dataset = dataset.assign_coords(reftime=TIMES[0]).rename(level="isobaric1", time="time1")
    dataset.to_netcdf("in/gfs.nc")


def write_wgrib2(dataset):
    dataset = dataset.assign(z=convert_units(dataset.z, 1 / GRAVITY, "m"))
    arrays = {
        f"{ncep_name}_{level}mb": dataset[name].sel(level=level, drop=True)
        for name, ncep_name in zip(UPPER_AIR, ["HGT", "TMP", "SPFH", "UGRD", "VGRD"], strict=True)
        for level in dataset.level.values
    }
    renames = dict(t2m="TMP_2maboveground", u10="UGRD_10maboveground", v10="VGRD_10maboveground", sp="PRES_surface")
    renames |= dict(msl="PRMSL_meansealevel", lsm="LAND_surface", orography="HGT_surface")
    dataset.drop_dims("level").rename(renames).assign(arrays).to_netcdf("in/wgrib2.nc")


EXACT_WRITERS = [write_weatherbench2, write_zarr3, write_weatherbench1, write_new_cds, write_cds_zip]
EXACT_WRITERS += [write_by_level_and_time, write_forecast_with_leads, write_graphcast, write_cdo_codes]
ROUNDING_WRITERS = [write_cf_names_and_other_units, write_without_units, write_ncep, write_old_cds, write_grib]
ROUNDING_WRITERS += [write_grib2, write_thredds, write_wgrib2]


@pytest.mark.parametrize("write", EXACT_WRITERS + ROUNDING_WRITERS)
def test_every_layout_gives_the_same_store(dataset, write, monkeypatch):
    monkeypatch.setattr(conversion, "MIN_BLOCK_BYTES", 1000)
    monkeypatch.setattr(conversion, "MAX_BLOCK_BYTES", 1200)
    write(dataset.copy(deep=True))
    input_paths = sorted(Path("in").rglob("*"))
    store = prepare_store()
    variables = [data.parse_field_name(field)[0] for field in store.fields]
    assert store.fields == [f"{name}{level}" for name in UPPER_AIR for level in (500, 850)] + SURFACE
    assert store.units == [data.UNITS[variable] for variable in variables]
    np.testing.assert_array_equal(store.latitudes, LATITUDES)
    np.testing.assert_array_equal(store.longitudes, LONGITUDES)
    np.testing.assert_array_equal(store.times, TIMES)
    value_ranges = np.array([np.ptp(dataset[variable].values) for variable in variables])[:, None, None]
    tolerance = 0 if write in EXACT_WRITERS else value_ranges * 2.0**-15
    assert (abs(store.values - stack_fields(dataset)) <= tolerance).all()
    np.testing.assert_allclose(store.static[0], dataset.lsm, atol=1e-4)
    np.testing.assert_allclose(store.static[1], dataset.orography, atol=0.05)
    np.testing.assert_allclose(store.surface_pressure, dataset.sp, atol=0.5)
    assert sorted(Path("in").rglob("*")) == input_paths


# ---- Paths and URLs


def test_store_does_not_depend_on_globs_or_file_order(dataset):
    write_old_cds(dataset)
    prepare.main([*sorted(map(str, Path("in").iterdir()), reverse=True), "--out", "listed"])
    Path("in/README").write_text("matches the glob, but is not weather")
    prepare_store(source="in/*", output="globbed")
    assert read_files("listed") == read_files("globbed")


@pytest.mark.parametrize("name", ["run#1", "what?", "100%25", "[ab]*", "a::b"])
def test_url_and_glob_characters_in_local_paths_are_literal(dataset, name):
    dataset[["msl"]].to_zarr("a.zarr")
    dataset[["t2m"]].to_netcdf("a.nc", format="NETCDF3_64BIT")
    Path(name).mkdir()
    paths = [shutil.move(path, Path(name, name + Path(path).suffix)) for path in ("a.zarr", "a.nc")]
    for source in name, paths:
        np.testing.assert_array_equal(sources.open(source).read([0])[0], [dataset.t2m[0], dataset.msl[0]])


@pytest.mark.parametrize("source", ["in", "in/**/*.nc", "in/**"])
def test_symbolic_links_are_followed_except_in_cycles(source):
    for path in "in/child/a.nc", "linked/b.nc", "unrelated/c.nc":
        Path(path).parent.mkdir()
        Path(path).touch()
    for link, target in dict(parent="..", latest="..", root="../..", other="../../linked", loop="loop").items():
        Path("in/child", link).symlink_to(target)
    assert formats.expand_paths([source]) == ["in/child/a.nc", "in/child/other/b.nc"]


def test_urls_are_read_and_their_signatures_are_not_stored(dataset, monkeypatch):
    pytest.importorskip("aiohttp")
    write_weatherbench2(dataset)
    dataset.to_netcdf("in/era5.nc")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="in")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            for name in "era5.zarr", "era5.nc?signature=secret":
                store = prepare_store("--overwrite", source=f"{address}/{name}")
                np.testing.assert_array_equal(store.values, stack_fields(dataset))
                assert "secret" not in str(store.manifest)
            with pytest.raises(data.InputError, match=r"cannot read .*absent\.nc"):
                prepare_store(source=f"{address}/absent.nc", output="other")
        finally:
            server.shutdown()


def test_public_buckets_are_read_anonymously_and_without_grpc(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert formats.get_storage_options(f"{prepare.BUCKET}/any.zarr") == dict(token="anon")
    assert os.environ == dict(GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
    assert formats.get_storage_options("gs://private/any.zarr") == {}


def test_absent_source_is_refused():
    assert_refused("nothing.nc does not exist", source="nothing.nc")
    assert_refused("in holds no NetCDF")


# ---- Damaged and unsupported files


@pytest.mark.parametrize("length", [0, 0.51, -8])  # a fraction of the file, or bytes from its end
@pytest.mark.parametrize("write", [write_old_cds, write_new_cds, write_cds_zip, write_grib, write_weatherbench2])
def test_truncated_file_is_refused(dataset, write, length):
    write(dataset.isel(time=slice(2)) if write is write_grib else dataset)
    path = Path("in/era5.zarr/temperature/1.0.0.0") if write is write_weatherbench2 else max(Path("in").iterdir())
    size = path.stat().st_size
    os.truncate(path, int(size * length) if length >= 0 else size + length)
    assert_refused(f"{path.parts[1]}.*fetch it again")


def test_large_truncated_classic_file_is_refused():
    dataset = make_dataset(latitudes=np.arange(-80.0, 81), longitudes=np.arange(0.0, 360, 2), levels=[500])
    dataset.msl.to_netcdf("in/a.nc", format="NETCDF3_64BIT", unlimited_dims=["time"])
    assert len(sources.open("in").times) == len(TIMES)
    os.truncate("in/a.nc", os.path.getsize("in/a.nc") - 8)
    assert_refused("the file ends before the last value")


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("history_length", [0, 5000, 20000])
def test_intact_classic_file_with_few_values_is_read(dataset, file_format, history_length):
    small = dataset[["msl"]].isel(time=[0], latitude=[0, 1], longitude=[0, 1]).assign_coords(flag=np.int8(1))
    small.assign_attrs(history="x" * history_length).to_netcdf("in/a.nc", format=file_format, engine="netcdf4")
    np.testing.assert_array_equal(sources.open("in").read([0])[0], small.msl)


@pytest.mark.parametrize(
    ("contents", "pattern"),
    [
        (gzip.compress(b"CDF"), "compressed with gzip"),
        (b"<!DOCTYPE html>", "error page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"time,msl", "is not NetCDF, GRIB, zarr or a zip of them$"),
    ],
)
def test_unsupported_file_is_identified(contents, pattern):
    Path("in/a.nc").write_bytes(contents)
    assert_refused(pattern)


def test_missing_zarr_chunk_is_refused(dataset):
    write_weatherbench2(dataset)
    os.remove("in/era5.zarr/temperature/1.0.0.0")
    assert_refused(r"t500 at 2001-01-02T00:00:00 in in/era5.zarr has NaN.*--exclude 2001-01-02T00:00:00/2001-01-02T18")


def test_zarr_store_is_never_unpickled(dataset):
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    dataset.to_zarr("in/a.zarr", zarr_format=2, consolidated=False)
    metadata_path = Path("in/a.zarr/level/.zarray")
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | dict(compressor=dict(id="pickle"))))
    Path("in/a.zarr/level/0").write_bytes(pickle.dumps(FileCreator()))
    assert_refused(r"cannot read in/a.zarr \(.*pickle.*\)$")
    assert not Path("unpickled").exists()


# ---- Real files


def read_with_xarray(path, store):
    """Return each field of one file on the store's grid, without any of our code."""
    renames = dict(geopotential="z", air_temperature="t", specific_humidity="q", eastward_wind="u", northward_wind="v")
    dataset = xr.open_dataset(path, **(dict(indexpath="") if path.suffix == ".grib" else {}))
    dataset = dataset.swap_dims(step="valid_time") if "step" in dataset.dims else dataset
    time_name = "valid_time" if "valid_time" in dataset.dims else "time"
    np.testing.assert_array_equal(dataset[time_name], store.times)
    dataset = dataset.assign_coords(longitude=dataset.longitude % 360).load()
    dataset = dataset.sel(latitude=store.latitudes, longitude=store.longitudes % 360)
    fields = {}
    for name, array in dataset.transpose(..., time_name, "latitude", "longitude").items():
        if array.ndim < 4:
            fields[name] = array
        for index, level in enumerate(array[array.dims[0]].values if array.ndim == 4 else []):
            fields[f"{renames.get(name, name)}{level:g}"] = array[index]
    return fields


@pytest.mark.parametrize(
    ("source", "pattern", "options", "field_count"),
    [
        ("global-6h", "global-6h/*.zarr", ["--fields", "msl,vo850"], 2),
        ("global-hourly", "global-hourly/*.nc", ["--fields", "z,t,q,u,v"], 15),
        ("norway-6h", "norway-6h/*.nc", [], 24),
        ("atlantic-grib", "atlantic-grib/*.grib", [], 35),
        ("layouts/old-cds-packed.nc", "layouts/old-cds-packed.nc", ["--fields", "z,t,u,v"], 56),
    ],
)
def test_real_files_equal_a_direct_read(real_data_directory, source, pattern, options, field_count):
    store = prepare_store(*options, source=real_data_directory / source)
    expected = {}
    for path in real_data_directory.glob(pattern):
        expected |= read_with_xarray(path, store)
    assert len(store.fields) == field_count
    for index, field in enumerate(store.fields):
        np.testing.assert_array_equal(store.values[:, index], expected[field].astype("f4"))
    if source == "norway-6h":
        np.testing.assert_allclose(store.static, [expected["lsm"][0], expected["z"][0] / GRAVITY], 1e-6)


def test_real_snapshot_opens_without_a_store(real_data_directory):
    source = sources.open(real_data_directory / "snapshot")
    expected = xr.open_dataset(next(real_data_directory.glob("snapshot/*.nc"))).temperature.sel(level=list(data.LEVELS))
    assert source.fields == list(data.FIELDS[:65])
    assert len(source.times) == 1
    np.testing.assert_array_equal(source.read([0])[:, 13:26].squeeze(), expected.values.squeeze().swapaxes(1, 2))


def test_real_weatherbench_metadata_and_constants_are_read(real_data_directory):
    """A store with WeatherBench 2's own metadata for all its variables, and WeatherBench 1's constants."""
    zarr = pytest.importorskip("zarr")
    constants = xr.open_dataset(real_data_directory / "layouts/constants_5.625deg.nc")
    times = make_times(28)
    dataset = make_dataset(times, data.LEVELS, constants.lat.values, constants.lon.values)
    dataset = dataset.assign({name: (dataset.lsm.dims, constants[name].values) for name in ("lsm", "orography")})
    metadata = json.loads((real_data_directory / "layouts/wb2_era5.zmetadata.json").read_text())["metadata"]
    for name, contents in metadata.items():
        path = Path("in/era5.zarr", name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(contents))
    group = zarr.open_group("in/era5.zarr")
    group["time"][:] = (times - np.datetime64("1959-01-01")) // data.HOUR
    for name in *dataset.data_vars, "level", "latitude", "longitude":
        array = group[sources.LONG_NAMES.get(name, name)]
        factor = GRAVITY if name == "orography" else 1
        array[:] = dataset[name].transpose(*array.attrs["_ARRAY_DIMENSIONS"]).values * factor
    shutil.copy(real_data_directory / "layouts/constants_5.625deg.nc", "in")
    store = prepare_store()
    assert store.fields == list(data.FIELDS)
    np.testing.assert_array_equal(store.values, stack_fields(dataset))
    np.testing.assert_allclose(store.static, [constants.lsm, constants.orography], 1e-6)
