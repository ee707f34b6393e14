"""evaluate.py: scores, samples, baselines, climatologies and forecast files."""

import functools
import hashlib
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from forecast_helpers import convert_store_to_dataset, refine_grid
from scoring_helpers import (
    TOY,
    TOY_ENSEMBLE,
    compute_cell_areas,
    convert_store_to_array,
    make_forecast,
    read_record,
    read_scores,
    run_evaluation,
    write_similar_store,
)

import nanoweather
from nanoweather import data
from nanoweather.data import InputError
from nanoweather.forecast import forecast
from nanoweather.ingest import synthetic

SCORE_COLUMNS = ["rmse", "acc", "bias", "nrmse", "acc_time_mean", "starts"]


@pytest.fixture(scope="module")
def veincast_run(run_command, store, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "veincast"
    options = "--model veincast --size tiny --recipe paper --max-steps 3 --set dim=8 latent_dim=8"
    run_command("train", *options.split(), "--data", store.path, "--out", run)
    return run


@pytest.fixture(scope="module")
def toy_run(run_command, store, tmp_path_factory):
    """A run of a custom model that reads two frames."""
    run = tmp_path_factory.mktemp("runs") / "toy"
    run_command("train", "--model", TOY, "--set", "frames=2", "--data", store.path, "--out", run)
    return run


@pytest.fixture
def evaluate(run_command, tmp_path):
    return functools.partial(run_evaluation, run_command, tmp_path / "scores")


def compute_rmse(errors):
    """Return the RMSE of each field of a DataArray."""
    return np.sqrt((errors**2).weighted(compute_cell_areas(errors)).mean(["time", "latitude", "longitude"]))


# ---- Scores


def test_compiled_scores_equal_eager_scores(evaluate, toy_run, monkeypatch):
    graphs = []
    counting_compile = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", counting_compile)
    arguments = [toy_run, "--model", TOY, "--leads", "6,12"]
    eager = evaluate(*arguments)
    assert not graphs
    pd.testing.assert_frame_equal(evaluate(*arguments, "--compile"), eager)
    assert graphs


@pytest.mark.parametrize(("source", "fields"), [("global-6h", "msl,vo850"), ("norway-6h", "z700,q925,t2m")])
def test_scores_equal_the_scores_library_on_era5(run_command, evaluate, real_data_directory, tmp_path, source, fields):
    continuous = pytest.importorskip("scores.continuous")
    run_command("prepare", real_data_directory / source, "--fields", fields, "--out", tmp_path / "store")
    store = data.Store(tmp_path / "store")
    table = evaluate("--data", store.path, "--split", "all", "--leads", "6,48")
    truth = convert_store_to_array(store)
    options = dict(weights=compute_cell_areas(truth), preserve_dims=["field"])
    train = truth.sel(time=slice(*store.manifest.splits["train"]))
    starts = truth.sel(time=truth.time.dt.hour % 12 == 0)
    for lead in 6, 48:
        persistence, observed = xr.align(starts.assign_coords(time=starts.time + np.timedelta64(lead, "h")), truth)
        time_mean = train.mean("time").broadcast_like(observed)
        rmse = continuous.rmse(persistence, observed, **options)
        xx, yy = (continuous.mse(states, time_mean, **options) for states in (persistence, observed))
        expected = dict(
            rmse=rmse,
            bias=continuous.additive_bias(persistence, observed, **options),
            nrmse=rmse / train.std(["time", "latitude", "longitude"]),
            acc_time_mean=(xx + yy - rmse**2) / (2 * np.sqrt(xx * yy)),
        )
        actual = table.xs(("persistence", lead), level=(0, 2)).loc[store.fields]
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, rtol=1e-5 if "acc" in name else 1e-9, err_msg=name)
        assert set(actual.starts) == {observed.time.size}
        assert actual.acc.isna().all()  # neither store has a year of training data

        climatology = time_mean
        if source == "global-6h":  # long enough for a mean by hour of day
            climatology = train.groupby("time.hour").mean().sel(hour=observed.time.dt.hour)
        actual = table.xs(("climatology", lead), level=(0, 2)).loc[store.fields]
        np.testing.assert_allclose(actual.rmse, continuous.rmse(climatology, observed, **options), 1e-5)
        assert actual.acc.isna().all()


def test_scores_are_independent_of_ranks_batch_size_and_other_leads(
    run_command, evaluate, run_torchrun, veincast_run, toy_run, store, tmp_path
):
    """The ensemble is scored here too, since each launch of three ranks is slow."""
    run_command("train", "--model", TOY_ENSEMBLE, "--data", store.path, "--out", tmp_path / "ensemble")
    job = [veincast_run, toy_run, tmp_path / "ensemble", "--model", TOY, "--model", TOY_ENSEMBLE]
    job += ["--split", "all", "--every", 6, "--members", 3]
    expected = evaluate(*job, "--leads", 24)
    expected_intervals = pd.read_csv(tmp_path / "scores/comparisons.csv")
    expected_histograms = xr.load_dataset(tmp_path / "scores/rank_histograms.nc")
    assert set(expected.starts) == {60 - 4 - 1}  # the custom models need a time before the start
    assert (expected_intervals.low < expected_intervals.rmse_difference).all()
    assert len(expected_intervals) == 10 * 5  # pairs times fields

    more_leads = evaluate(*job, "--leads", "6,24,48", "--batch-size", 2)
    run_torchrun(3, "evaluate.py", *job, "--leads", 24, "--batch-size", 21, "--out", tmp_path / "3", "--no-figures")
    columns = [*SCORE_COLUMNS, "crps", "spread_skill"]
    for actual in more_leads, read_scores(tmp_path / "3"):
        np.testing.assert_allclose(actual.loc[expected.index, columns], expected[columns], rtol=1e-5, atol=1e-4)
    intervals = pd.read_csv(tmp_path / "3/comparisons.csv")
    np.testing.assert_allclose(intervals.low, expected_intervals.low, rtol=1e-4, atol=1e-4)
    xr.testing.assert_allclose(xr.load_dataset(tmp_path / "3/rank_histograms.nc"), expected_histograms)


def test_wind_speed_is_derived_from_both_components(evaluate, store, tmp_path):
    winds = write_similar_store(tmp_path / "winds", store, fields=["u500", "v500", "u10", "v10"])
    table = evaluate("--data", winds.path, "--fields", "ws500,u10", "--split", "all", "--every", 6, "--leads", 6)
    values = convert_store_to_array(winds)
    speed = np.hypot(values.sel(field="u500"), values.sel(field="v500"))
    rmse = compute_rmse(speed.diff("time")).item()
    row = table.loc["persistence", "ws500", 6]
    assert row.rmse == pytest.approx(rmse, rel=1e-6)
    assert row.nrmse == pytest.approx(rmse / speed[:48].std().item(), rel=1e-5)
    assert np.isnan(row.acc_time_mean)
    assert list(table.loc["climatology"].index) == [("u10", 6)]  # the speed of the mean wind is no climatology


def test_wind_speed_alone_gives_a_report_without_averages(evaluate, store, tmp_path):
    winds = write_similar_store(tmp_path / "winds", store, fields=["u10", "v10"])
    table = evaluate("--data", winds.path, "--fields", "ws10", "--leads", 6)
    assert list(table.index) == [("persistence", "ws10", 6)]
    assert not (tmp_path / "scores/tables/averages.csv").exists()


def test_baseline_without_any_scored_field_is_refused(evaluate, store, tmp_path):
    other = write_similar_store(tmp_path / "other", store, fields=["z500", "t500", "u500", "v500", "msl"])
    with pytest.raises(InputError, match="pde forecasts none of msl"):
        evaluate("--data", other.path, "--baselines", "pde", "--fields", "msl")


def test_record_has_the_model_files_hash_and_the_version(evaluate, toy_run, tmp_path):
    evaluate(toy_run, "--model", TOY, "--leads", 6)
    record = read_record(tmp_path / "scores")
    assert record["version"] == nanoweather.__version__
    assert record["runs"]["toy"]["model_sha256"] == hashlib.sha256(TOY.read_bytes()).hexdigest()
    assert record["runs"]["toy"]["checkpoint_sha256"] == hashlib.sha256((toy_run / "best.pt").read_bytes()).hexdigest()


# ---- Samples


def test_default_starts_are_at_00_and_12_utc(evaluate, veincast_run, tmp_path, capsys):
    table = evaluate(veincast_run)
    expected_starts = dict(count=3, first="2001-01-14T12:00:00", last="2001-01-15T12:00:00", every_hours=12)
    assert read_record(tmp_path / "scores")["starts"] == expected_starts
    assert table.loc["veincast", "msl"].starts.to_dict() == {6: 3, 12: 2, 24: 1}
    assert table.synthetic.all()
    output = capsys.readouterr().out
    assert "SYNTHETIC" in output
    assert "no test" not in output


def test_scoring_the_training_split_is_reported(evaluate, veincast_run, capsys):
    evaluate(veincast_run, "--split", "train", "--leads", 6)
    assert "24 of these starts: this is no test" in capsys.readouterr().out


def test_valid_times_in_the_stores_training_period_are_excluded(run_command, evaluate, store, tmp_path):
    convert_store_to_dataset(store)[["mean_sea_level_pressure"]].to_netcdf(tmp_path / "source.nc")
    splits = "--test 2001-01-01/2001-01-02 --train 2001-01-03/2001-01-12 --val 2001-01-13/2001-01-15"
    run_command("prepare", tmp_path / "source.nc", "--out", tmp_path / "store", *splits.split())
    table = evaluate("--data", tmp_path / "store", "--every", 6)
    # The test split has 8 starts. From 72 h to 240 h, all of their valid times are in the training period.
    assert table.loc["persistence", "msl"].starts.to_dict() == {6: 7, 12: 6, 24: 4, 336: 4}
    with pytest.raises(InputError, match="72 h, every valid time of the test split is in a training period"):
        evaluate("--data", tmp_path / "store", "--leads", "6,72")


def test_valid_times_in_an_ancestors_training_period_are_excluded(run_command, evaluate, store, tmp_path):
    longer = write_similar_store(tmp_path / "longer", store, count=72)
    last_trained = store.find_time_indices(np.array([longer.manifest.splits["train"][1]], "M8[s]")).item()
    assert 54 < last_trained < 59  # within the test split of `store`, which has the indices 54 to 59
    training = ["train", "--model", TOY, "--max-steps", 2]
    run_command(*training, "--data", longer.path, "--out", tmp_path / "parent")
    run_command(*training, "--data", store.path, "--init-from", tmp_path / "parent", "--out", tmp_path / "child")
    arguments = [tmp_path / "child", "--model", TOY, "--every", 6]
    assert set(evaluate(*arguments, "--leads", 6).starts) == {59 - last_trained}  # for the baselines too
    with pytest.raises(InputError, match="training period"):
        evaluate(*arguments, "--split", "val", "--leads", 6)


def test_run_uses_min_frames_only_if_no_start_has_its_full_history(run_command, evaluate, store, tmp_path):
    run_command("train", "--model", TOY_ENSEMBLE, "--data", store.path, "--out", tmp_path / "run")
    arguments = [tmp_path / "run", "--model", TOY_ENSEMBLE, "--split", "all", "--every", 6]
    full = evaluate(*arguments, "--leads", 6)
    assert set(full.starts) == {58}
    assert (full.rmse["run"] < 0.9 * full.rmse["persistence"]).all()
    short = evaluate(*arguments, "--leads", 59 * 6)  # only the first time can be the start
    assert read_record(tmp_path / "scores")["runs"]["run"]["frames"] == 1
    np.testing.assert_allclose(short.rmse["run"], short.rmse["persistence"], rtol=1e-4)


# ---- Baselines and climatologies


def test_extrapolation_and_anomaly_persistence_equal_their_formulas(evaluate, store):
    baselines = "anomaly_persistence, extrapolation"
    table = evaluate("--data", store.path, "--baselines", baselines, "--split", "all", "--every", "6h", "--leads", 18)
    truth = convert_store_to_array(store)
    climatology = truth[:48].groupby("time.hour").mean().sel(hour=truth.time.dt.hour).drop_vars("hour")
    forecasts = dict(
        extrapolation=truth + 3 * (truth - truth.shift(time=1)),
        anomaly_persistence=truth + climatology.shift(time=-3) - climatology,
    )
    for name, states in forecasts.items():
        expected = compute_rmse((states - truth.shift(time=-3))[1:-3])
        np.testing.assert_allclose(table.rmse[name, :, 18][store.fields], expected, rtol=1e-4, err_msg=name)


def test_solver_baselines_forecast_the_fields_that_they_solve(run_command, evaluate, real_data_directory, tmp_path):
    options = ["--fields", "z,t,q,u,v", "--region=20,70,280,20", "--out", tmp_path / "store"]
    run_command("prepare", real_data_directory / "global-hourly", *options)
    rmse = evaluate(
        "--data", tmp_path / "store", "--baselines", "pde,pde_original", "--split", "all", "--leads", "1,2"
    ).rmse
    assert len(rmse["pde"]) == 30
    assert (rmse["pde"] / rmse["persistence"])["v300"].max() < 0.9
    assert not np.allclose(rmse["pde_original"], rmse["pde"], rtol=0.01)


@pytest.fixture(scope="module")
def seasonal_data(run_command, tmp_path_factory):
    """An annual cycle plus white noise: stores with 4 years and with 200 days, and the cycle as a climatology file."""
    directory = tmp_path_factory.mktemp("seasons")
    grid = dict(latitude=[-45.0, -15, 15, 45], longitude=np.arange(8) * 45.0)
    days = xr.DataArray(np.arange(1, 367), dict(dayofyear=np.arange(1, 367)))
    cycle = 280 + 15 * np.sin(2 * np.pi * days / 365.25) + xr.DataArray(np.zeros((4, 8)), grid)
    cycle.expand_dims(hour=[0]).assign_attrs(units="K").to_dataset(name="2m_temperature").to_netcdf(
        directory / "cycle.nc"
    )
    times = xr.DataArray(pd.date_range("2001", periods=1461), dims="time")
    values = cycle.sel(dayofyear=times.dt.dayofyear).drop_vars("dayofyear").assign_coords(time=times)
    values = (values + np.random.default_rng(0).normal(0, 2, values.shape)).assign_attrs(units="K")
    for name, selected in dict(long=values, short=values[-200:]).items():
        selected.to_dataset(name="t2m").to_netcdf(directory / f"{name}.nc")
        run_command("prepare", directory / f"{name}.nc", "--out", directory / name)
    return directory


def test_acc_is_nan_without_a_seasonal_climatology(evaluate, seasonal_data, capsys):
    row = evaluate("--data", seasonal_data / "short", "--leads", 24).loc["persistence", "t2m", 24]
    assert np.isnan(row.acc)
    assert row.acc_time_mean > 0.5  # white noise, with the season counted as skill
    assert "RMSE (acc_time_mean)" in capsys.readouterr().out


@pytest.mark.parametrize("climatology", ["long", "cycle.nc"])
def test_external_climatology_removes_the_season(evaluate, seasonal_data, climatology, capsys):
    options = ["--climatology", seasonal_data / climatology, "--split", "all", "--leads", 24]
    table = evaluate("--data", seasonal_data / "short", *options).xs(("t2m", 24), level=(1, 2))
    assert abs(table.acc["persistence"]) < 0.05
    assert table.rmse["climatology"] == pytest.approx(2, rel=0.04)
    assert "RMSE (ACC)" in capsys.readouterr().out


def test_acc_equals_the_scores_library(evaluate, seasonal_data):
    continuous = pytest.importorskip("scores.continuous")
    store = data.Store(seasonal_data / "short")
    table = evaluate("--data", store.path, "--climatology", seasonal_data / "cycle.nc", "--split", "all", "--leads", 24)
    truth = convert_store_to_array(store)
    persistence = truth.shift(time=1)[1:]
    cycle = (280 + 15 * np.sin(2 * np.pi * truth.time.dt.dayofyear / 365.25)).broadcast_like(truth)[1:]
    pairs = (persistence, cycle), (truth[1:], cycle), (persistence, truth[1:])
    xx, yy, ee = (continuous.mse(*pair, weights=compute_cell_areas(truth)).item() for pair in pairs)
    assert table.acc["persistence", "t2m", 24] == pytest.approx((xx + yy - ee) / (2 * np.sqrt(xx * yy)), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(step_hours=12), "no climatology at 06 UTC"),
        (dict(fields=["msl"]), "has no z500"),
        (dict(latitudes=[0, 1]), "grid"),
    ],
    ids=str,
)
def test_unsuitable_climatology_store_is_refused(evaluate, store, tmp_path, changes, message):
    other = write_similar_store(tmp_path / "other", store, **changes)
    with pytest.raises(InputError, match=message):
        evaluate("--data", store.path, "--climatology", other.path)


# ---- Invalid requests and other stores


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--leads", "5"], "multiple of the 6 h step"),
        (["--leads", "6,600"], "600 h has no start"),
        (["--every", "4"], "multiple of 6"),
        (["--baselines", "magic"], "no baseline magic"),
        (["--baselines", "pde"], "pde baseline does not support"),
        (["--fields", "z501"], "has no z501"),
        (["--forecast", "absent.nc"], "absent.nc"),
        (["absent"], "no checkpoint"),
        (["--reference", "persistance"], "Did you mean persistence"),
        (["--published"], "needs --paper"),
        (["--members", "4"], "--recipe ensemble"),
        (["--members", "5000"], "at most 1000"),
        (["--map-leads", "18"], "not among the scored leads"),
        (["--map-fields", "z501"], "has no z501"),
        (["--map-start", "2001-01-02"], "not a scored start"),
    ],
    ids=str,
)
def test_invalid_request_is_refused_before_any_output(run_command, veincast_run, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        run_command("evaluate", veincast_run, *arguments, "--out", tmp_path / "scores")
    assert not (tmp_path / "scores").exists()


def test_store_with_another_grid_or_fewer_fields_is_refused(evaluate, veincast_run, store, tmp_path):
    shifted = write_similar_store(tmp_path / "shifted", store, longitudes=store.longitudes + 1)
    fewer = write_similar_store(tmp_path / "fewer", store, fields=store.fields[1:])
    for other, message in (shifted, "grid"), (fewer, "needs z500"):
        with pytest.raises(InputError, match=message):
            evaluate(veincast_run, "--data", other.path)


def test_overwritten_store_is_refused(run_command, evaluate, store, tmp_path):
    original = write_similar_store(tmp_path / "store", store)
    run_command("train", "--model", TOY, "--max-steps", 2, "--data", original.path, "--out", tmp_path / "run")
    shutil.rmtree(original.path)
    write_similar_store(original.path, store, seed=1)
    with pytest.raises(InputError, match=r"overwritten|other data"):
        evaluate(tmp_path / "run", "--model", TOY)


def test_fields_are_matched_by_name_in_another_store(evaluate, veincast_run, store, tmp_path):
    other = write_similar_store(tmp_path / "other", store, fields=["v10", *store.fields[::-1]])
    pd.testing.assert_frame_equal(evaluate(veincast_run, "--data", other.path), evaluate(veincast_run))


# ---- Forecast files


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_exported_forecast_has_the_scores_of_its_run(run_command, evaluate, toy_run, store, tmp_path, suffix):
    path = tmp_path / f"export{suffix}"
    period = "2001-01-10/2001-01-15"
    options = ["--input", store.path, "--time", period, "--hours", 18, "--out", path, "--no-figures"]
    run_command("forecast", toy_run, "--model", TOY, *options)
    options = ["--forecast", path, "--split", "all", "--leads", "6,18,24", "--fields", "z,msl"]
    table = evaluate(toy_run, "--model", TOY, *options)
    assert len(table.loc[path.name]) == 6
    assert table.loc[path.name, "msl", 6].starts == 12
    pd.testing.assert_frame_equal(table.loc[path.name], table.loc["toy"].drop(24, level=1), rtol=1e-4)
    with xr.open_dataset(path, decode_timedelta=True) as file:
        assert file.geopotential.dims == ("time", "prediction_timedelta", "level", "latitude", "longitude")
        assert file.mean_sea_level_pressure.units == "Pa"
        assert "synthetic" in file.attrs
        xr.testing.assert_equal(file, forecast(toy_run, store.path, 18, time=period, model_file=TOY))


def test_external_forecast_is_matched_by_name_coordinate_and_unit(evaluate, store, tmp_path):
    perfect = make_forecast(store, [12, 0, 6], 50)[["mean_sea_level_pressure"]]
    external = (perfect / 100 + 3).transpose("longitude", ...).isel(latitude=slice(None, None, -1))
    external.mean_sea_level_pressure.attrs["units"] = "hPa"
    external["prediction_timedelta"] = "prediction_timedelta", [12, 0, 6], dict(units="hours")
    external.to_netcdf(tmp_path / "external.nc")
    table = evaluate("--data", store.path, "--forecast", tmp_path / "external.nc", "--split", "all").loc["external.nc"]
    assert list(table.index) == [("msl", 6), ("msl", 12)]
    np.testing.assert_allclose(table[["rmse", "bias"]], 300, atol=0.01)


def test_finer_forecast_is_regridded_and_reported(evaluate, store, tmp_path, capsys):
    coarse = make_forecast(store, [6], 20, errors=50.0)[["mean_sea_level_pressure"]]
    refine_grid(coarse).to_netcdf(tmp_path / "fine.nc")
    table = evaluate("--data", store.path, "--forecast", tmp_path / "fine.nc", "--split", "all")
    assert table.rmse["fine.nc", "msl", 6] == pytest.approx(50, abs=0.05)
    assert "regrid" in capsys.readouterr().out.lower()


def test_nan_starts_of_a_forecast_are_excluded_for_all_models(evaluate, store, tmp_path, capsys):
    dataset = make_forecast(store, [6], 20, errors=50.0)[["mean_sea_level_pressure"]]
    dataset.where(dataset.time != store.times[4]).to_netcdf(tmp_path / "gaps.nc")
    table = evaluate("--data", store.path, "--forecast", tmp_path / "gaps.nc", "--split", "all")
    assert set(table.starts) == {9}
    assert "1 starts are all NaN" in capsys.readouterr().out


def test_single_column_store_is_scored(evaluate, tmp_path):
    column = synthetic.write_store(tmp_path / "column", ["t850"], [10.0, 20.0], [5.0], 6, 40)
    assert np.isfinite(evaluate("--data", column.path).rmse).all()
