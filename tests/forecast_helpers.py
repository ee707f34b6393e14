"""Inputs for the tests of forecast.py."""

import numpy as np
import xarray as xr

from nanoweather import data, sources


def convert_store_to_dataset(store, values=None):
    """Return a store's values, or `values` of the same shape, as a Dataset with WeatherBench 2's names."""
    coords = dict(time=store.times, latitude=store.latitudes, longitude=store.longitudes)
    values = np.asarray(store.values if values is None else values, float)
    arrays = []
    for index, field in enumerate(store.fields):
        variable, level = data.parse_field_name(field)
        name = sources.LONG_NAMES.get(variable, variable)
        array = xr.DataArray(values[:, index], coords, name=name, attrs=dict(units=store.units[index]))
        arrays.append(array.expand_dims(level=[level]) if level else array)
    return xr.merge(arrays, join="outer", compat="no_conflicts").drop_attrs(deep=False)


def refine_grid(dataset):
    """Split each cell into 2 x 2 with the same area mean. No fine value equals the coarse one."""
    coords = {}
    for name in "latitude", "longitude":
        centers = dataset[name].values
        coords[name] = (centers[:, None] + np.diff(centers)[0] * np.array([-0.25, 0.25])).ravel()
    fine = dataset.reindex(coords, method="nearest")
    factor = xr.DataArray(1 + 0.01 * (-1) ** np.arange(fine.sizes["longitude"]), dims="longitude")
    return fine.map(lambda array: array * factor, keep_attrs=True)
