"""Inputs and readers for the tests of evaluate.py and plots.py."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from forecast_helpers import convert_store_to_dataset

from nanoweather.ingest import synthetic

TOY = Path(__file__).with_name("toy.py")
TOY_ENSEMBLE = Path(__file__).with_name("toy_ensemble.py")
INDEX = ["model", "field", "lead_hours"]


def run_evaluation(run_command, output_directory, *arguments):
    """Run evaluate.py without figures, and return scores.csv."""
    run_command("evaluate", *arguments, "--out", output_directory, "--no-figures")
    return read_scores(output_directory)


def read_scores(output_directory):
    """Return scores.csv, indexed by (model, field, lead_hours)."""
    return pd.read_csv(output_directory / "scores.csv", index_col=INDEX).sort_index()


def read_record(output_directory):
    """Return record.json."""
    return json.loads((output_directory / "record.json").read_text())


def write_similar_store(directory, store, **changes):
    """Write a synthetic store that differs from `store` in the given arguments of `write_store`."""
    grid = dict(latitudes=store.latitudes.tolist(), longitudes=store.longitudes.tolist())
    arguments = dict(fields=store.fields, **grid, step_hours=store.step_hours, count=len(store.times))
    return synthetic.write_store(directory, **arguments | changes)


def convert_store_to_array(store):
    """Return a store's values as one float64 DataArray."""
    coords = dict(time=store.times, field=store.fields, latitude=store.latitudes, longitude=store.longitudes)
    return xr.DataArray(np.asarray(store.values, float), coords)


def compute_cell_areas(array):
    """Return sin(north edge) - sin(south edge) for each row of an evenly spaced grid."""
    half_step = np.diff(array.latitude)[0] / 2
    north, south = (np.sin(np.radians((array.latitude + side).clip(-90, 90))) for side in (half_step, -half_step))
    return north - south


def make_forecast(store, leads, start_count, errors=0.0):
    """Return the truth plus `errors`, which broadcast to [leads, fields], in WeatherBench 2's forecast layout."""
    errors = np.broadcast_to(errors, (len(leads), len(store.fields)))
    states = []
    for lead, error in zip(leads, errors, strict=True):
        values = np.roll(store.values, -lead // store.step_hours, 0) + error[:, None, None]
        states.append(convert_store_to_dataset(store, values).isel(time=slice(start_count)))
    return xr.concat(states, xr.DataArray(pd.to_timedelta(leads, "h"), dims="prediction_timedelta"))
