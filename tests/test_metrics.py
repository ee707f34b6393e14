"""The accumulators of nanoweather.scoring.metrics, against analytic values and direct formulas."""

import numpy as np
import pytest
import torch

from nanoweather import data
from nanoweather.ingest import synthetic
from nanoweather.scoring import metrics
from nanoweather.scoring.fields import find_wind_speeds, select_headline_fields


def accumulate(store, truth, climatology, forecast):
    sums = metrics.MetricAccumulator(1, 1, store.latitudes, store.longitudes, torch.tensor(store.time_mean))
    blocks = torch.zeros(len(truth), dtype=torch.long)
    sums.add(0, blocks, torch.tensor(truth), torch.tensor(climatology), [torch.tensor(forecast)[:, None]])
    return sums


def accumulate_ensemble(truth, members):
    """Return the scores and rank frequencies of members [B, N, 1, H, W] on rows of equal area."""
    point_count = truth[0].size
    weights = torch.full((point_count,), 1 / point_count, dtype=torch.float64)
    sums = metrics.EnsembleAccumulator(1, [members.shape[1]], 1, weights)
    sums.add(0, torch.tensor(truth), [torch.tensor(members)])
    rmse = np.sqrt(np.mean((members.mean(1) - truth) ** 2)).reshape(1, 1, 1)
    scores = {name: score.item() for name, score in sums.compute_scores(rmse).items()}
    return scores, sums.compute_rank_frequencies()[0, 0, 0]


@pytest.mark.parametrize("latitudes", [range(-90, 91, 30), range(-40, 6, 5), [12.0], [88, 89, 90]], ids=str)
def test_constant_error_equals_rmse_and_bias_on_any_grid(tmp_path, latitudes):
    store = synthetic.write_store(tmp_path / "store", ["t850"], latitudes, range(10, 50, 7), 6, 8)
    truth = store.values.astype(float)
    scores = accumulate(store, truth, truth, truth - 1.5).compute_scores()
    assert scores["rmse"].item() == pytest.approx(1.5, rel=1e-12)
    assert scores["bias"].item() == pytest.approx(-1.5)


def test_independent_forecast_has_acc_near_zero(store):
    climatology = np.broadcast_to(store.time_mean, store.values.shape)
    noise = np.random.default_rng(0).normal(size=(2, *climatology.shape))
    truth, forecast = climatology + 0.1 * store.std[:, None, None] * noise
    assert np.abs(accumulate(store, truth, climatology, forecast).compute_scores()["acc"]).max() < 0.05
    assert np.corrcoef(truth[:, 0].ravel(), forecast[:, 0].ravel())[0, 1] > 0.95  # without a climatology


@pytest.mark.parametrize("anomaly_scale", [1e-3, 1.0, 1e3])
def test_acc_equals_the_direct_formula_at_any_forecast_amplitude(store, anomaly_scale):
    climatology = np.broadcast_to(store.time_mean, store.values.shape).astype(float)
    y, noise = np.random.default_rng(1).normal(size=(2, *climatology.shape))
    x = anomaly_scale * (y + noise + 0.3)
    weights = data.compute_area_weights(store.latitudes)[:, None]
    xy, xx, yy = ((weights * product).sum((0, 2, 3)) for product in (x * y, x * x, y * y))
    actual = accumulate(store, climatology + y, climatology, climatology + x).compute_scores()["acc"][0, 0]
    np.testing.assert_allclose(actual, xy / np.sqrt(xx * yy), rtol=1e-6)


def test_climatology_forecast_has_nan_acc(store):
    climatology = np.broadcast_to(store.time_mean, store.values.shape)
    assert np.isnan(accumulate(store, store.values, climatology, climatology).compute_scores()["acc"]).all()


def test_spectrum_has_each_waves_variance_at_its_wavenumber(store):
    angles = np.radians(store.longitudes)
    wave = np.broadcast_to(7 + 2 * np.cos(3 * angles + 1) + 0.5 * np.cos(8 * angles), store.values[:1].shape)
    power = accumulate(store, wave, wave, wave).compute_spectra()[0, 0, 0]
    np.testing.assert_allclose(power, [0, 0, 2, 0, 0, 0, 0, 0.25], atol=1e-6)


@pytest.mark.parametrize("day_count", [9, 120])
def test_intervals_cover_the_true_difference_of_autocorrelated_errors(day_count):
    times = synthetic.START + np.arange(2 * day_count) * 12 * data.HOUR
    noise = np.random.default_rng(0).normal(size=(2, len(times) + 1, 600))  # each of 600 fields is one trial
    squared_errors = np.array([4.0, 1.0])[:, None, None] * (1 + 0.1 * (noise[:, 1:] + noise[:, :-1]))  # RMSE 2 and 1
    is_in_block = np.eye(metrics.MAX_BLOCKS)[metrics.assign_blocks(times, 24)].T
    half_widths = metrics.compute_interval_half_widths(is_in_block @ squared_errors, is_in_block.sum(1))[0, 1]
    rmse = np.sqrt(squared_errors.mean(1))
    assert 0.9 < np.mean(np.abs(rmse[0] - rmse[1] - 1) < half_widths) < 0.98


@pytest.mark.parametrize("member_count", [2, 3, 16, 50])
def test_calibrated_ensemble_has_unit_spread_skill_and_a_flat_rank_histogram(member_count):
    rng = np.random.default_rng(member_count)
    center = 5 * rng.normal(size=(20, 1, 1, 40, 50))
    samples = center + 2 * rng.normal(size=(20, member_count + 1, 1, 40, 50))
    scores, frequencies = accumulate_ensemble(samples[:, 0], samples[:, 1:])
    assert scores["spread_skill"] == pytest.approx(1, abs=0.015)
    assert scores["crps"] == pytest.approx(2 / np.sqrt(np.pi), rel=0.015)  # of the distribution, at any N
    np.testing.assert_allclose(frequencies * (member_count + 1), 1, atol=4 * np.sqrt(member_count / 40000))


def test_biased_ensemble_puts_the_truth_at_the_lowest_rank():
    members = 1 + np.random.default_rng(0).random((2, 3, 1, 4, 4))
    np.testing.assert_allclose(accumulate_ensemble(np.zeros((2, 1, 4, 4)), members)[1], [1, 0, 0, 0], atol=1e-12)


def test_tied_ranks_share_the_weight():
    members = np.array([-1.0, 0, 0, 2]).reshape(1, 4, 1, 1, 1)
    frequencies = accumulate_ensemble(np.zeros((1, 1, 1, 1)), members)[1]
    np.testing.assert_allclose(frequencies, [0, 1 / 3, 1 / 3, 1 / 3, 0], atol=1e-12)


def test_nan_member_makes_the_rank_histogram_nan():
    members = np.array([-1.0, np.nan]).reshape(1, 2, 1, 1, 1)
    assert np.isnan(accumulate_ensemble(np.zeros((1, 1, 1, 1)), members)[1]).all()


@pytest.mark.parametrize("member_count", [2, 5, 12])
def test_fair_crps_equals_the_pairwise_formula(member_count):
    errors = np.random.default_rng(0).integers(-3, 4, (50, member_count)).astype(float)  # with ties
    pair_sums = np.abs(errors[:, :, None] - errors[:, None]).sum((1, 2))
    expected = np.abs(errors).mean(1) - pair_sums / (2 * member_count * (member_count - 1))
    np.testing.assert_allclose(metrics.compute_fair_crps(torch.tensor(errors)), expected, atol=1e-12)


def test_headline_fields_cover_different_variables():
    assert select_headline_fields(data.FIELDS) == ["z500", "t850", "msl", "t2m"]
    assert select_headline_fields(["z700", "z850", "t850", "vo850"]) == ["t850", "z850", "vo850"]


def test_wind_speed_needs_both_components_and_yields_to_a_stored_field():
    fields = ["u10", "v10", "u10hPa", "v10hPa", "u500", "u850", "v850", "ws850", "vo500"]
    assert find_wind_speeds(fields) == dict(ws10=("u10", "v10"), ws10hPa=("u10hPa", "v10hPa"))
