"""The linear prediction from which the models with a history start under the fast recipe."""

import dataclasses
import inspect

import pytest
import torch
from model_case import HISTORY_MODEL_FILES, ModelCase, StoreCase, assert_close, write_model_store

from nanoweather import registry, sources
from nanoweather.baselines import simvp
from nanoweather.training.config import get_default_settings

for_each_history_model = pytest.mark.parametrize("name", HISTORY_MODEL_FILES)
CONFIG = simvp.Config(frames=6, leads=12, extrapolation_order=4)


def compute_rms(x):
    """Return the root mean square of [B, K, M, H, W] for each lead and field."""
    return x.square().mean((0, 3, 4)).sqrt()


def extrapolate_linearly(history, steps):
    return history[:, -1:] + torch.arange(1, steps + 1).view(-1, 1, 1, 1) * history[:, -2:].diff(dim=1)


@for_each_history_model
@pytest.mark.parametrize("function_name", ["extrapolate_changes", "get_next_history"])
def test_every_file_has_the_same_implementation(name, function_name):
    function = getattr(registry.load_model_module(name), function_name)
    assert inspect.getsource(function) == inspect.getsource(getattr(simvp, function_name))


@pytest.mark.parametrize("name", [*HISTORY_MODEL_FILES, "predformer", "iam4vp"])
@pytest.mark.parametrize("size", ["paper", "small", "tiny"])
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_only_the_fast_recipe_extrapolates(name, size, recipe):
    settings, _ = get_default_settings(name, size, recipe)
    assert (settings["extrapolation_order"] > 0) == (recipe == "fast")


@pytest.mark.parametrize("coefficients", [(0.9, 0.0), (1.2, -0.5), (-0.6, 0.2)])
def test_prediction_and_its_error_match_a_known_autoregressive_process(coefficients):
    generator = torch.Generator().manual_seed(0)
    changes = list(torch.randn(62, 1, 1, 100, 200, generator=generator))
    for time in range(2, len(changes)):
        changes[time] = changes[time] + coefficients[0] * changes[time - 1] + coefficients[1] * changes[time - 2]
    changes = torch.stack(changes[-12:], 1)
    optimal = list(changes[:, :6].unbind(1))
    for _ in range(6):
        optimal.append(coefficients[0] * optimal[-1] + coefficients[1] * optimal[-2])

    predicted, relative_error = simvp.extrapolate_changes(changes[:, :6].cumsum(1), CONFIG)

    assert compute_rms(predicted - torch.stack(optimal[6:], 1)).max() < 0.03 * changes.std()
    actual_error = compute_rms(predicted - changes[:, 6:]) / changes.std()
    torch.testing.assert_close(relative_error.view_as(actual_error), actual_error, atol=0.02, rtol=0)


@pytest.mark.parametrize("growth", [1.0, 2.0, -3.0])
def test_growing_history_is_not_extrapolated_exponentially(growth):
    torch.manual_seed(0)
    changes = torch.randn(4, 1, 3, 8, 8) * growth ** torch.arange(6.0).view(-1, 1, 1, 1)
    config = dataclasses.replace(CONFIG, frames=6, extrapolation_order=1)
    predicted, _ = simvp.extrapolate_changes(changes.cumsum(1), config)
    assert (predicted.abs() <= 1.001 * changes[:, -1:].abs() + 1e-5).all()


@pytest.mark.parametrize("frames", [1, 2, 3, 6])
def test_constant_history_leaves_the_forecast_to_the_network(frames):
    history = torch.randn(2, 1, 3, 4, 4).repeat(1, frames, 1, 1, 1)
    predicted, relative_error = simvp.extrapolate_changes(history, dataclasses.replace(CONFIG, frames=frames))
    assert not predicted.any()
    assert (relative_error == 1).all()


@for_each_history_model
@pytest.mark.parametrize(("frames", "error_ratio"), [(2, 1.1), (4, 0.5)])
def test_untrained_model_has_the_skill_of_linear_extrapolation(name, frames, error_ratio, tmp_path):
    store = write_model_store(tmp_path, name, count=12)
    case = StoreCase(name, store, frames=frames, leads=4, physics=False)
    targets = case.standardize(torch.tensor(store.values[None, frames : frames + 2]))
    states = case.forecast(case.make_batch(leads=2, size=1) | dict(history=case.history))
    ratios = compute_rms(states - targets) / compute_rms(extrapolate_linearly(case.history, 2) - targets)
    assert ratios.mean(1).max() < error_ratio


@pytest.mark.parametrize("source_name", ["global-hourly", "norway-6h"])
def test_prediction_beats_persistence_and_linear_extrapolation_on_era5(source_name, real_data_directory):
    source = sources.open(real_data_directory / source_name)
    values = torch.from_numpy(source.read(range(len(source.times))))
    values = (values - values.mean((0, 2, 3), keepdim=True)) / values.std((0, 2, 3), keepdim=True)
    history, targets = values.unfold(0, 9, 1).movedim(-1, 1).split([6, 3], 1)
    predicted, _ = simvp.extrapolate_changes(history, dataclasses.replace(CONFIG, leads=6))
    error = compute_rms(history[:, -1:] + predicted.cumsum(1) - targets)

    assert (error / compute_rms(history[:, -1:] - targets)).mean(1).max() < 1
    assert (error / compute_rms(extrapolate_linearly(history, 3) - targets)).mean(1).max() < 1


@for_each_history_model
@torch.no_grad()
def test_later_calls_start_from_the_last_predicted_state_alone(name):
    case = ModelCase(name, leads=4, physics=False).perturb_weights()
    batch = case.make_batch(leads=4, size=1)
    states = case.forecast(batch)
    constant_history = states[:, 1:2].repeat(1, case.config.frames, 1, 1, 1)
    assert_close(states[:, 2:], case.forecast(batch | dict(history=constant_history))[:, :2])


@for_each_history_model
@pytest.mark.parametrize("leads", [2, 3, 12])
def test_training_covers_a_call_on_a_constant_history(name, leads):
    assert ModelCase(name, leads=leads, physics=False).config.leads_per_call < leads
