"""VeinCast's additions to the paper, and that its default recipe learns."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from veincast_helpers import NARROW, RecordingModel, build_perturbed_model, make_grid

from nanoweather import veincast
from nanoweather.training.config import get_default_settings
from nanoweather.veincast import SIZES, Config, TokenGrid, VeinCast

ADDITIONS = {key: value for key, value in veincast.FAST_RECIPE.items() if hasattr(Config, key)}


@pytest.mark.parametrize("size", SIZES)
def test_paper_recipe_has_no_addition_at_any_size(size):
    settings, _ = get_default_settings("veincast", size, "paper")
    assert Config(**settings) == Config(**SIZES[size])
    assert all(settings[key] != value for key, value in ADDITIONS.items())


@pytest.mark.parametrize(("size", "recipe"), [("tiny", None), ("small", None), ("paper", "fast")])
def test_fast_recipe_has_every_addition_and_is_the_default_below_paper_size(size, recipe):
    settings, _ = get_default_settings("veincast", size, recipe)
    assert [key for key in ADDITIONS if settings[key] == getattr(Config, key)] == []


def test_default_recipe_at_paper_size_is_the_papers():
    assert get_default_settings("veincast", "paper") == get_default_settings("veincast", "paper", "paper")


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_wide_ablation_has_the_parameter_count_of_the_fast_architecture(size):
    settings, _ = get_default_settings("veincast", size)
    with torch.device("meta"):
        full, wide = (VeinCast(Config(**settings | dict(ablation=name))) for name in ("none", "wide"))
    assert sum(map(torch.numel, wide.parameters())) == pytest.approx(sum(map(torch.numel, full.parameters())), rel=0.05)


def test_a_missing_previous_state_equals_an_all_nan_one_and_differs_from_no_change():
    model = build_perturbed_model(**make_grid(9, 19), **ADDITIONS)
    x = torch.randn(1, 9, 9, 19)
    (from_single_state,) = veincast.forecast(model, x[:, None], 1)
    assert torch.equal(from_single_state, model(x, previous=torch.full_like(x, math.nan)))
    assert not torch.allclose(from_single_state, model(x, previous=x))


def test_chunking_does_not_change_the_output_with_every_addition(monkeypatch):
    statistics = dict(std=range(1, 10), change_std=[0.5] * 9)
    model = build_perturbed_model(**make_grid(9, 19), **ADDITIONS, **statistics)
    x, previous = torch.randn(2, 2, 9, 9, 19)
    calendar = torch.tensor([[7.0, 18], [1, 6]])
    expected = model(x, previous=previous, calendar=calendar)
    monkeypatch.setattr(veincast, "CHUNK_ELEMENTS", 500)
    torch.testing.assert_close(model(x, previous=previous, calendar=calendar), expected, rtol=1e-4, atol=1e-4)


def test_history_of_a_masked_field_affects_no_step():
    model = build_perturbed_model(**make_grid(9, 19), **ADDITIONS)
    history = torch.randn(1, 2, 9, 9, 19)
    present = torch.arange(9)[None] % 4 != 1
    expected = list(veincast.forecast(model, history, 2, present=present))
    for value in (1e30, math.nan):
        corrupted = history.masked_fill(~present[:, None, :, None, None], value)
        torch.testing.assert_close(list(veincast.forecast(model, corrupted, 2, present=present)), expected)


def test_rollout_pairs_each_state_with_its_own_predecessor():
    torch.manual_seed(0)
    model = RecordingModel()
    states = torch.tensor([-10.0, 0, 10, 20, 30]).view(1, 5, 1, 1, 1).expand(2000, 5, 69, 1, 1)
    batch = dict(history=states[:, :2], targets=states[:, 2:], static=None, calendar=torch.ones(2000, 3, 2))
    stage = dict(teacher_forcing=0.5, history_dropout=0.1)
    list(veincast.rollout(model, Config(frames=2), batch, lambda prediction, step: prediction.mean(), stage))
    first, *later = ((call["x"] - call["previous"])[:, 0].flatten() for call in model.calls)
    assert first.isnan().float().mean() == pytest.approx(0.1, abs=0.02)
    assert set(first.nan_to_num(10).tolist()) == {10}
    assert set(torch.cat(later).tolist()) == {1, 10}  # the mock's own step, or the truth's


def test_zero_update_is_persistence_when_scaled_by_change():
    model = VeinCast(Config(**NARROW, **make_grid(4, 8), fields=("msl", "t2m"), scale_by_change=True))
    x = torch.linspace(-11, 11, 64).view(1, 2, 4, 8)
    torch.testing.assert_close(model.apply_update(x, torch.zeros_like(x)), x)
    assert model.apply_update(10 * x, x).abs().max() <= 12


def test_update_is_in_units_of_change_std():
    statistics = dict(std=(1000, 10), change_std=(200, 0.5))
    model = VeinCast(Config(**NARROW, **make_grid(4, 8), fields=("msl", "t2m"), scale_by_change=True, **statistics))
    x = torch.zeros(1, 2, 4, 8)
    assert model.apply_update(x, x + 1)[0, :, 0, 0].tolist() == pytest.approx([0.2, 0.05], rel=1e-3)


@pytest.mark.parametrize(
    ("month", "hour", "subsolar_point"), [(6, 12, (23, 0)), (12, 6, (-23, 90)), (3, 18, (-2, 270))]
)
def test_insolation_peaks_below_the_sun(month, hour, subsolar_point):
    config = Config(latitudes=range(-90, 91), longitudes=range(0, 360, 5), patch=1, dim=8, time_features=True)
    layer = veincast.TimeFeatures(config)
    layer.embed.weight.data = torch.eye(8)
    insolation = layer(torch.tensor([[month, hour]], dtype=torch.float32))[0, 0, :, 0]
    row, column = divmod(insolation.argmax().item(), 72)
    assert (config.latitudes[row], config.longitudes[column]) == pytest.approx(subsolar_point, abs=1.5)


def test_daily_cycle_gives_the_change_of_its_harmonics_and_nothing_at_an_unknown_time():
    config = Config(**make_grid(2, 4), fields=("t2m",))
    layer = veincast.DailyCycle(config, [veincast.parse_field("t2m")])
    layer.amplitudes.data[0, 0] = 1 / layer.GAIN  # sin(2 pi hour / 24)
    calendar = torch.tensor([[1, 0], [1, 6], [1, 12], [1, 18], [math.nan, 6]])
    assert layer(calendar, steps_back=0)[:, 0, 0, 0].tolist() == pytest.approx([1, 1, -1, -1, 0], abs=1e-6)
    assert layer(calendar, steps_back=1)[:, 0, 0, 0].tolist() == pytest.approx([-1, 1, 1, -1, 0], abs=1e-6)


def test_dynamic_filter_represents_upwind_advection_across_greenwich():
    config = Config(**make_grid(6, 16), fields=("t500", "t850", "msl"), dim=4, filter_channels=1)
    layer = veincast.DynamicFilter(config, TokenGrid(2, 4, is_periodic=True))
    for parameter in layer.parameters():
        parameter.data.zero_()
    layer.stencils.weight.data[0, 1, 2, 1] = 1  # the eastward difference at the western neighbor
    layer.weights.bias.data[0] = -1  # a Courant number of 1
    x = torch.randn(2, 3, 6, 16, generator=torch.Generator().manual_seed(0))
    update = layer(torch.zeros(2, 3, 8, 4), x, torch.zeros_like(x), torch.ones(3, 1, 1))
    torch.testing.assert_close(x + update, x.roll(1, -1))


def test_noise_is_the_only_randomness_and_defaults_to_zero():
    model = build_perturbed_model(**make_grid(9, 19), **ADDITIONS, noise_dim=4)
    x = torch.randn(1, 9, 9, 19)
    noise = torch.randn(1, 4)
    assert torch.equal(model(x, noise=noise), model(x, noise=noise))
    assert not torch.allclose(model(x, noise=noise), model(x))
    torch.testing.assert_close(model(x, noise=0 * noise), model(x))


def test_deterministic_model_refuses_noise():
    model = build_perturbed_model(**make_grid(9, 19))
    with pytest.raises(ValueError, match="noise_dim=0"):
        model(torch.randn(1, 9, 9, 19), noise=torch.randn(1, 4))


def write_daily_cycle_and_wave(path):
    """Write a t2m with a daily cycle in local time over slowly drifting noise, and an msl wave moving east."""
    rng = np.random.default_rng(0)
    latitudes = np.linspace(-70, 70, 8)
    longitudes = np.arange(16) * 22.5
    hours = 6 * np.arange(240)[:, None, None]
    local_time = np.radians(15 * hours + longitudes)
    t2m = 280 + 5 * np.cos(local_time) + rng.normal(0, 0.2, (240, 8, 16)).cumsum(0)
    msl = 101000 + 800 * np.sin(2 * np.radians(longitudes) - hours / 9 + rng.uniform(0, 6, (8, 1)))
    dimensions = "time", "latitude", "longitude"
    variables = dict(t2m=(dimensions, t2m, dict(units="K")), msl=(dimensions, msl, dict(units="Pa")))
    times = pd.date_range("2020-01-01", periods=240, freq="6h")
    xr.Dataset(variables, dict(time=times, latitude=latitudes, longitude=longitudes)).to_netcdf(path)


def test_default_tiny_model_learns_a_daily_cycle_and_a_travelling_wave(run_command, disable_figures, tmp_path):
    write_daily_cycle_and_wave(tmp_path / "weather.nc")
    run_command("prepare", tmp_path / "weather.nc", "--out", tmp_path / "store")
    options = "--size", "tiny", "--max-steps", 80, "--precision", "fp32"
    run_command("train", "--model", "veincast", "--data", tmp_path / "store", *options, "--out", tmp_path / "run")
    run_command("evaluate", tmp_path / "run", "--leads", 6, "--every", 6, "--no-figures")
    rmse = pd.read_csv(tmp_path / "run/scores/scores.csv", index_col=["model", "field"]).rmse
    ratios = rmse["run"] / rmse["persistence"]
    assert ratios["t2m"] < 0.25
    assert ratios["msl"] < 0.25
