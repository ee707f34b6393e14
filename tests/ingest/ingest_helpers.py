"""A small dataset, writers for the layouts in which users have it, and wrappers of prepare.py."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from nanoweather import data, prepare, sources
from nanoweather.ingest import names, synthetic

GRAVITY = 9.80665
LATITUDES = np.arange(-75.0, 76, 30)
LONGITUDES = np.arange(0.0, 360, 45)
TIMES = np.datetime64("2001-01-01", "ns") + np.arange(10) * 6 * data.HOUR
UPPER_AIR = list("ztquv")
SURFACE = ["t2m", "u10", "v10", "msl"]
GRIB_PARAMETERS = dict(z=129, t=130, u=131, v=132, q=133, sp=134, msl=151, u10=165, v10=166, t2m=167, lsm=172)


def make_times(count, step_hours=6):
    return TIMES[0] + np.arange(count) * step_hours * data.HOUR


def make_dataset(times=TIMES, levels=(500, 850), latitudes=LATITUDES, longitudes=LONGITUDES):
    """Return the demo atmosphere with short names, and with units as ECMWF spells them."""
    atmosphere = synthetic.Atmosphere(latitudes, longitudes)
    seconds = (times - times[0]) / np.timedelta64(1, "s")
    states = [atmosphere.compute_level(level, seconds) for level in levels]
    surface = atmosphere.compute_surface(seconds)
    surface["sp"] = surface["msl"] - 11 * atmosphere.static[1]
    grid = ("latitude", "longitude")
    arrays = {name: (("time", "level", *grid), np.stack([state[name] for state in states], 1)) for name in UPPER_AIR}
    arrays |= {name: (("time", *grid), values) for name, values in surface.items()}
    arrays |= dict(lsm=(grid, atmosphere.static[0]), orography=(grid, atmosphere.static[1]))
    coordinates = dict(time=times, level=list(levels), latitude=latitudes, longitude=longitudes)
    dataset = xr.Dataset(arrays, coordinates).astype("f4")
    for name in dataset:
        dataset[name].attrs["units"] = names.UNITS[name].replace("-", "**-").replace("m2", "m**2")
    return dataset


def prepare_store(*options, source="in", output="store"):
    prepare.main([str(source), "--out", output, *options])
    return data.Store(output)


def assert_refused(pattern, *options, source="in"):
    with pytest.raises(data.InputError, match=pattern):
        prepare_store(*options, source=source)
    assert not list(Path().glob("store*"))


def stack_fields(dataset):
    """Return the values [times, M, H, W] in the order of a store."""
    upper_air = [dataset[name].values for name in UPPER_AIR]
    return np.concatenate(upper_air + [dataset[name].values[:, None] for name in SURFACE], 1)


def convert_units(array, factor, units, offset=0):
    return (array.astype("f8") * factor + offset).assign_attrs(units=units)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def start_at_date_line(dataset):
    return dataset.assign_coords(longitude=(dataset.longitude + 180) % 360 - 180).sortby("longitude")


def select_single_levels(dataset):
    """As the CDS gives them: the orography is a geopotential called z, and static fields repeat at every time."""
    static = dict(
        z=convert_units(dataset.orography, GRAVITY, "m**2 s**-2"), lsm=dataset.lsm.assign_attrs(units="(0 - 1)")
    )
    repeated = {name: array.expand_dims(time=dataset.time) for name, array in static.items()}
    return dataset[[*SURFACE, "sp"]].assign(repeated)


# ---- Writers


def write_packed(dataset, path):
    encoding = {}
    for name, array in dataset.items():
        lower = float(array.min())
        upper = float(array.max())
        packing = dict(scale_factor=(upper - lower) / 65532, add_offset=(upper + lower) / 2)
        encoding[name] = dict(dtype="i2", _FillValue=-32767, **packing)
    dataset.astype("f8").to_netcdf(path, format="NETCDF3_64BIT", encoding=encoding)


def write_weatherbench2(dataset, path="in/era5.zarr", times_per_chunk=4):
    dataset = dataset.assign(orography=convert_units(dataset.orography, GRAVITY, "m**2 s**-2").astype("f4"))
    dataset = dataset.rename(sources.LONG_NAMES).transpose("time", "level", "longitude", "latitude")
    sizes = dict(dataset.sizes, time=times_per_chunk)
    encoding = {name: dict(chunks=[sizes[dimension] for dimension in dataset[name].dims]) for name in dataset}
    dataset.to_zarr(path, zarr_format=2, encoding=encoding)


def write_old_cds(dataset):
    """Each file has its own packing, the files overlap, and ERA5T's times lie along expver."""
    dataset = dataset.isel(latitude=slice(None, None, -1))
    dataset.level.attrs["units"] = "millibars"
    for name, part in dict(upper=dataset[UPPER_AIR], single=select_single_levels(dataset)).items():
        write_packed(part.isel(time=slice(5)), f"in/{name}-b.nc")
        late = part.isel(time=slice(4, None))
        versions = [late.where(late.time < TIMES[8]), late.where(late.time >= TIMES[8])]
        late = xr.concat(versions, xr.DataArray([1, 5], dims="expver", name="expver"))
        write_packed(late.transpose("time", "expver", ...), f"in/{name}-a.nc")


def write_new_cds(dataset):
    dataset = start_at_date_line(dataset).isel(latitude=slice(None, None, -1), level=slice(None, None, -1))
    dataset = dataset.assign_coords(number=0, level=("level", dataset.level.values * 1.0, dict(units="hPa")))
    parts = dict(upper=dataset[UPPER_AIR].rename(level="pressure_level"), single=select_single_levels(dataset))
    for name, part in parts.items():
        part = part.rename(time="valid_time").assign_coords(expver=("valid_time", ["0001"] * len(TIMES)))
        part.to_netcdf(f"in/{name}.nc", encoding={name: dict(zlib=True) for name in part})


def write_cds_zip(dataset):
    write_new_cds(dataset)
    paths = list(Path("in").iterdir())
    with zipfile.ZipFile("in/download.nc", "w") as archive:  # the CDS keeps the requested name for a zip
        for path in paths:
            archive.write(path, path.name)
            path.unlink()


def append_grib(path, array, edition=2, **keys):
    """Append one message for each time of `array` [time, latitude, longitude]. `keys` override the defaults."""
    eccodes = pytest.importorskip("eccodes")
    array = array.sortby("latitude", ascending=False)
    latitudes = array.latitude.values
    longitudes = array.longitude.values
    level_kind = "pl" if "level" in array.coords else "sfc"
    message = eccodes.codes_grib_new_from_samples(f"regular_ll_{level_kind}_grib{edition}")
    defaults = dict(
        Ni=len(longitudes),
        Nj=len(latitudes),
        iDirectionIncrementInDegrees=longitudes[1] - longitudes[0],
        jDirectionIncrementInDegrees=latitudes[0] - latitudes[1],
        latitudeOfFirstGridPointInDegrees=latitudes[0],
        latitudeOfLastGridPointInDegrees=latitudes[-1],
        longitudeOfFirstGridPointInDegrees=longitudes[0],
        longitudeOfLastGridPointInDegrees=longitudes[-1],
        paramId=GRIB_PARAMETERS.get(array.name),
        bitsPerValue=16,
    )
    if level_kind == "pl":
        defaults["level"] = int(array.level)
    for key, value in (defaults | keys).items():
        eccodes.codes_set(message, key, value)
    order = "F" if keys.get("jPointsAreConsecutive") else "C"
    with open(path, "ab") as file:
        for time, values in zip(array.indexes["time"], array.values, strict=True):
            eccodes.codes_set(message, "dataDate", int(f"{time:%Y%m%d}"))
            eccodes.codes_set(message, "dataTime", 100 * time.hour)
            eccodes.codes_set_values(message, values.astype(float).ravel(order))
            eccodes.codes_write(message, file)
    eccodes.codes_release(message)


def write_grib(dataset, edition=1, path="in/era5.grib"):
    upper_air = [dataset[name].sel(level=level) for name in UPPER_AIR for level in dataset.level.values]
    for array in *upper_air, *select_single_levels(dataset).values():
        append_grib(path, array, edition)
