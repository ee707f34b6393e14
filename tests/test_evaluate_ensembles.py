"""evaluate.py --members, and ensemble forecast files."""

import functools
import weakref

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scoring_helpers import (
    TOY,
    TOY_ENSEMBLE,
    compute_cell_areas,
    convert_store_to_array,
    make_forecast,
    run_evaluation,
)

from nanoweather import inference
from nanoweather.data import InputError

MEMBER_COUNT = 5
START_COUNT = 20


@pytest.fixture(scope="module")
def ensemble_run(run_command, store, tmp_path_factory):
    """The arguments that name a stochastic run."""
    run = tmp_path_factory.mktemp("runs") / "ensemble"
    run_command("train", "--model", TOY_ENSEMBLE, "--data", store.path, "--out", run)
    return [run, "--model", TOY_ENSEMBLE]


@pytest.fixture(scope="module")
def ensemble_file(store, tmp_path_factory):
    """A 6 h forecast of msl: the truth plus biased noise."""
    members = make_forecast(store, [6], START_COUNT).mean_sea_level_pressure.expand_dims(number=range(MEMBER_COUNT))
    members = (members + np.random.default_rng(0).normal(30, 100, members.shape)).astype("f4").assign_attrs(units="Pa")
    path = tmp_path_factory.mktemp("files") / "ensemble.nc"
    members.to_netcdf(path)
    return path


@pytest.fixture
def evaluate(run_command, tmp_path):
    return functools.partial(run_evaluation, run_command, tmp_path / "scores", "--split", "all", "--every", 6)


@pytest.mark.parametrize("member_count", [MEMBER_COUNT, 3])
def test_ensemble_file_scores_equal_the_scores_library(evaluate, ensemble_file, store, tmp_path, member_count):
    scores = pytest.importorskip("scores")
    options = ["--members", member_count] if member_count < MEMBER_COUNT else []
    table = evaluate("--data", store.path, "--forecast", ensemble_file, *options).xs(("msl", 6), level=(1, 2))
    members = xr.load_dataarray(ensemble_file).astype(float).squeeze(drop=True).isel(number=slice(member_count))
    states = convert_store_to_array(store).sel(field="msl", drop=True).assign_coords(time=store.times.astype("M8[ns]"))
    truth = states.shift(time=-1)[:START_COUNT]
    weights = compute_cell_areas(truth)

    row = table.loc["ensemble.nc"]
    crps = scores.probability.crps_for_ensemble(members, truth, "number", method="fair", weights=weights)
    rmse = scores.continuous.rmse(members.mean("number"), truth, weights=weights)
    variance = members.var("number", ddof=1).weighted(weights).mean()
    assert row.members == member_count
    assert row.crps == pytest.approx(crps.item(), rel=1e-9)
    assert row.rmse == pytest.approx(rmse.item(), rel=1e-9)
    assert row.spread_skill == pytest.approx((np.sqrt((1 + 1 / member_count) * variance) / rmse).item(), rel=1e-9)

    histogram = xr.load_dataarray(tmp_path / "scores/rank_histograms.nc").squeeze()
    expected_histogram = scores.probability.rank_histogram(members, truth, "number", weights=weights)
    np.testing.assert_allclose(histogram, expected_histogram, rtol=1e-9)

    mae = scores.continuous.mae(states[:START_COUNT], truth, weights=weights)
    assert table.crps["persistence"] == pytest.approx(mae.item(), rel=1e-9)
    assert np.isnan(table.spread_skill["persistence"])


def test_run_has_the_scores_of_its_exported_members(run_command, evaluate, ensemble_run, store, tmp_path):
    options = ["--members", 3, "--seed", 7]
    export = ["--input", store.path, "--time", "2001-01-10/2001-01-12", "--hours", 12, "--no-figures"]
    run_command("forecast", *ensemble_run, *options, *export, "--out", tmp_path / "members.nc")
    table = evaluate(*ensemble_run, *options, "--forecast", tmp_path / "members.nc", "--leads", "6,12")
    pd.testing.assert_frame_equal(table.loc["ensemble"], table.loc["members.nc"], rtol=1e-4)


def test_seed_changes_the_members(evaluate, ensemble_run):
    first, second = (evaluate(*ensemble_run, "--members", 2, "--seed", seed, "--leads", 6) for seed in (0, 1))
    assert (first.crps["ensemble"] != second.crps["ensemble"]).all()


def test_deterministic_run_is_scored_beside_an_ensemble(run_command, evaluate, ensemble_run, store, tmp_path):
    run_command("train", "--model", TOY, "--max-steps", 2, "--data", store.path, "--out", tmp_path / "parent")
    arguments = [*ensemble_run, tmp_path / "parent", "--model", TOY, "--leads", 6]
    table = evaluate(*arguments, "--members", 4)
    assert table.members.groupby("model").max().to_dict() == dict(climatology=1, ensemble=4, parent=1, persistence=1)
    without_members = evaluate(*arguments)
    assert "crps" not in without_members
    np.testing.assert_allclose(table.rmse["parent"], without_members.rmse["parent"], rtol=1e-5)


def test_members_option_without_any_ensemble_is_refused(evaluate, store):
    with pytest.raises(InputError, match="needs a stochastic run"):
        evaluate("--data", store.path, "--members", 4)


@pytest.mark.parametrize(
    ("member_count", "leads"), [(2, "6"), (2, "6,12,18,24,30,36"), (8, "6,12,18"), (20, "6,12,18")]
)
def test_batch_size_and_live_states_are_bounded(evaluate, ensemble_run, monkeypatch, member_count, leads):
    batch_size = 8
    call_sizes = []
    live_states = weakref.WeakValueDictionary()
    live_row_counts = []
    call_model = inference.TrainedModel.__call__

    def record_call(self, history, *arguments, **keywords):
        call_sizes.append(len(history))
        for state in call_model(self, history, *arguments, **keywords):
            live_states[id(state)] = state
            live_row_counts.append(sum(map(len, live_states.values())))
            yield state

    monkeypatch.setattr(inference.TrainedModel, "__call__", record_call)
    evaluate(*ensemble_run, "--members", member_count, "--leads", leads, "--batch-size", batch_size, "--every", 72)
    assert max(call_sizes) == batch_size
    assert max(live_row_counts) <= 3 * max(batch_size, member_count)
