"""The losses, the curriculum, validation and the training loop, in one process."""

import itertools
import math
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from training_helpers import (
    EXTENDED_TOY_MODEL,
    TOY_MODEL,
    assert_identical,
    copy_store,
    get_toy_args,
    get_veincast_args,
    load_weights,
    read_log,
    read_log_column,
    read_plan,
    temporary_working_directory,  # noqa: F401
    write_similar_store,
)

from nanoweather import checkpoint, data, distributed, inference, train
from nanoweather.data import InputError
from nanoweather.training import loader, optim, planner, statistics
from nanoweather.training.config import RECIPE, Recipe
from nanoweather.training.plan import Stage, Statistics

pytestmark = pytest.mark.usefixtures("disable_figures")


# ---- Losses


def compute_point_error(kind, members, target):
    error = abs(members[0] - target)
    if kind == "crps":
        count = len(members)
        spread = sum(abs(first - second) for first in members for second in members) / (2 * count * (count - 1))
        return sum(abs(member - target) for member in members) / count - spread
    return dict(mse=error**2, mae=error, huber=error**2 / 2 if error <= 2 else 2 * (error - 1))[kind]


@pytest.mark.parametrize("kind", ["huber", "mse", "mae", "crps"])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("error_scale", "scales"), [("std", [1, 1, 1]), ("change", [4, 2, 0.5])])
@pytest.mark.parametrize(("field_weights", "weights"), [("", [1, 1, 1]), ("t:3,u10:0.5", [1, 3, 0.5])])
def test_loss_matches_equation_63(kind, is_masked, error_scale, scales, field_weights, weights):
    rng = np.random.default_rng(0)
    latitudes = [-90.0, -30, 10, 70]
    levels = [500, 925, 0]
    member_count = 3 if kind == "crps" else 1
    prediction = 3 * rng.normal(size=(2, member_count, 3, 4, 5))
    targets = rng.normal(size=(2, 2, 3, 4, 5))
    pressure = rng.uniform(8e4, 1e5, (2, 2, 4, 5))
    numerators = np.zeros(2)
    denominators = np.zeros(2)
    for sample, field, row, column in np.ndindex(2, 3, 4, 5):
        members = scales[field] * prediction[sample, :, field, row, column]
        target = scales[field] * targets[sample, 1, field, row, column]
        is_included = not is_masked or 100 * levels[field] <= pressure[sample, 1, row, column]
        weight = weights[field] * math.cos(math.radians(latitudes[row])) * is_included
        numerators[sample] += weight * compute_point_error(kind, members, target)
        denominators[sample] += weight

    recipe = Recipe(
        loss=kind,
        members=member_count,
        mask_below_ground=is_masked,
        error_scale=error_scale,
        field_weights=field_weights,
    )
    loss = train.Loss(recipe, ["z500", "t925", "u10"], latitudes, Statistics([0, 0, 0], [4, 2, 1], [1, 1, 2]))
    arrays = dict(targets=targets, surface_pressure=pressure)
    batch = {key: torch.tensor(array.repeat(member_count, 0)).to(loss.weights) for key, array in arrays.items()}
    actual = loss(batch, torch.tensor(prediction).flatten(0, 1).to(loss.weights), 1)
    assert actual.item() == pytest.approx((numerators / denominators).mean(), rel=1e-5)


@pytest.mark.parametrize("member_count", [2, 5])
def test_fair_crps_is_unbiased_for_a_calibrated_normal_ensemble(member_count):
    torch.manual_seed(0)
    target = torch.randn(40_000, 1, 1, 1).repeat_interleave(member_count, 0)
    crps = train.compute_fair_crps(torch.randn_like(target), target, member_count)
    assert crps.mean().item() == pytest.approx(1 / math.sqrt(math.pi), rel=0.02)


def test_rollout_may_compute_its_own_loss(run_command, store):
    own_loss = '(state - batch["targets"][:, lead_index]).abs().mean()'
    Path("own_loss.py").write_text(TOY_MODEL.read_text().replace("loss(state, lead_index)", own_loss))
    run_command("train", *get_toy_args(store, model="own_loss.py"), "--max-steps", 4)
    first_validation = read_log("run", "val")[0]
    expected = np.abs(np.diff(store.values[47:54], axis=0) / store.std[:, None, None]).mean()
    assert first_validation["loss"] == pytest.approx(expected, rel=1e-3)
    assert first_validation["persistence"] is None


# ---- Statistics and sample order


def test_each_epoch_has_every_sample_once_from_any_position():
    for count, position in np.random.default_rng(0).integers(1, 40, (30, 2)).tolist():
        order = list(itertools.islice(loader.iterate_sample_order(count, [1, 0], 0), 50 * count))
        assert all(sorted(epoch) == list(range(count)) for epoch in itertools.batched(order, count, strict=True))
        resumed = list(itertools.islice(loader.iterate_sample_order(count, [1, 0], position), 9))
        assert resumed == order[position : position + 9]
    assert order[:count] != order[count : 2 * count]


def test_even_selection_covers_the_period_and_the_hours_of_day():
    rng = np.random.default_rng(0)
    for _ in range(50):
        step_hours = rng.choice([1, 3, 6, 12])
        count = rng.integers(8, 60)
        times = np.datetime64("2001-01-01T00", "s") + np.arange(rng.integers(1000, 3000)) * step_hours * data.HOUR
        indices = statistics.select_evenly(times, count)
        _, hour_counts = np.unique(data.get_hour_of_day(times[indices]), return_counts=True)
        assert len(indices) == count
        assert len(hour_counts) == min(count, 24 // step_hours)
        assert np.ptp(hour_counts) <= 1
        assert np.diff([0, *indices, len(times)]).max() <= len(times) / count + 48


def test_change_std_is_over_the_models_step(run_command, store):
    hourly = write_similar_store("hourly", store, time_count=120, step_hours=1)
    run_command("train", *get_toy_args(hourly, model=EXTENDED_TOY_MODEL), "--max-steps", 1)
    values = hourly.values[:96].astype(float)
    expected = (values[6:] - values[:-6]).std((0, 2, 3))
    saved = checkpoint.load_checkpoint("run")
    assert saved["change_std"] == pytest.approx(expected)
    assert saved["config"]["change_std"] == pytest.approx(expected)


def test_max_abs_is_the_training_extreme_of_nonstandard_fields(run_command, store):
    renamed = copy_store(store, "renamed", fields=["z500", "z850", "t850", "vo850", "msl"])
    run_command("train", *get_toy_args(renamed, model=EXTENDED_TOY_MODEL), "--max-steps", 1)
    expected = np.abs((store.values[:48, 3] - store.mean[3]) / store.std[3]).max()
    assert read_plan("run")["config"]["max_abs"] == pytest.approx([0, 0, 0, expected, 0])


# ---- The curriculum


def test_schedule_is_scaled_to_max_steps_and_stages_start_from_the_best_weights(run_command, store):
    settings = ["leads=1,2,4", "epochs=8,2,2", "lr=0.3,0,0", "warmup_epochs=2,0,0", "batch_size=24"]
    run_command("train", *get_toy_args(store), "--max-steps", 23, "--set", *settings)
    assert read_log_column("run", "step") == list(range(1, 24))
    assert read_log_column("run", "stage") == [1] * 14 + [2] * 4 + [3] * 5
    expected_rates = [0.075, 0.15, 0.225, 0.3] + [0.15 * (1 + math.cos(math.pi * step / 10)) for step in range(10)]
    assert read_log_column("run", "lr")[:14] == pytest.approx(expected_rates)
    assert_identical(load_weights("run", "stage1.pt"), load_weights("run", "best.pt"))
    assert set(read_log("run")[0]) >= {"loss", "grad_norm", "samples_per_second", "data_wait_seconds"}
    assert read_log("run")[0]["peak_memory_bytes"] > 0


@pytest.mark.parametrize(
    ("recipe", "rates", "error_scale"), [("paper", {1e-2, 2.5e-3}, "std"), ("fast", {5e-2}, "change")]
)
def test_generic_fast_recipe_sets_optimizer_rates_and_error_scale(run_command, store, recipe, rates, error_scale):
    Path("factors.py").write_text(TOY_MODEL.read_text() + 'LR_FACTORS = {"conv.bias": 0.25}\n')
    with mock.patch.object(optim.Optimizer, "step", autospec=True) as step:
        run_command("train", *get_toy_args(store, model="factors.py"), "--max-steps", 1, "--recipe", recipe)
    groups = step.call_args.args[0].param_groups
    assert {group["lr"] for group in groups} == rates
    assert any(group["muon"] for group in groups) == (recipe == "fast")
    assert checkpoint.load_checkpoint("run")["stages"][0]["error_scale"] == error_scale


def test_early_stopping_keeps_the_best_weights(run_command, store):
    settings = ["leads=1", "epochs=100", "lr=0.003", "patience=2", "batch_size=16", "loss=mse"]
    run_command("train", *get_toy_args(store), "--set", *settings)
    losses = read_log_column("run", "loss", "val")
    assert len(losses) < 100
    assert 0 < np.argmin(losses) == len(losses) - 3

    windows = data.Windows(store, "val", 1, 1, 6)
    batch = windows[range(6)]
    model = inference.TrainedModel("run", [str(TOY_MODEL)])
    state = next(model(torch.tensor(batch["history"]), store.times[windows.index[:, 0]], [6])).cpu().numpy()
    cosine = np.cos(np.radians(store.latitudes))[:, None]
    for forecast, logged in (state, min(losses)), (batch["history"][:, 0], read_log("run", "val")[0]["persistence"]):
        errors = ((forecast - batch["targets"][:, 0]) / store.std[:, None, None]) ** 2
        assert (errors * cosine / cosine.mean()).mean() == pytest.approx(logged, rel=0.02)


def test_initial_weights_are_a_candidate_for_best(run_command, store):
    run_command("train", *get_toy_args(store), "--max-steps", 30, "--set", "epochs=14,1", "lr=0.003,5")
    first_stage = load_weights("run", "stage1.pt")
    assert first_stage["conv.weight"].any()
    assert_identical(load_weights("run", "best.pt"), first_stage)


# ---- Validation


def test_validation_interval_and_sample_cap_are_settings(run_command, store):
    settings = ["leads=1", "validate_every=3", "validation_samples=4"]
    run_command("train", *get_toy_args(store), "--max-steps", 8, "--set", *settings)
    assert read_log_column("run", "step", "val") == [0, 3, 6, 8]
    assert set(read_log_column("run", "samples", "val")) == {4}


def make_stage(steps, global_batch, epochs):
    return Stage.from_dict(RECIPE | dict(steps=steps, global_batch=global_batch, epochs=epochs, warmup_steps=0))


@pytest.mark.parametrize(("steps", "global_batch"), [(150, 2), (150, 8), (1500, 2), (20_000, 8)])
def test_default_validation_has_several_points_and_a_quarter_of_the_training_samples(steps, global_batch):
    stage = planner.schedule_validation(make_stage(steps, global_batch, 10), 6000 // global_batch, steps, 730, False)
    validation_count = math.ceil(steps / stage.validate_every) + 1
    assert validation_count >= 5
    assert validation_count * stage.validation_samples <= steps * global_batch / 4


def test_paper_run_validates_every_epoch_on_all_samples():
    stage = planner.schedule_validation(make_stage(150 * 594, 96, 150), 594, 160 * 594, 2920, True)
    assert (stage.validate_every, stage.validation_samples) == (594, 2920)


def test_store_without_validation_times_is_refused(run_command, store):
    with pytest.raises(InputError, match="val split"):
        run_command("train", *get_toy_args(write_similar_store("short", store, time_count=3)))


# ---- Memory and precision


def count_peak_saved_tensors(run_command, *arguments):
    live_tensors = weakref.WeakSet()
    counts = []

    def pack_tensor(tensor):
        detached = tensor.detach()
        live_tensors.add(detached)
        counts.append(len(live_tensors))
        return detached

    with torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda tensor: tensor):
        run_command("train", *arguments, "--max-steps", 1)
    return max(counts)


def test_rollout_memory_does_not_grow_with_leads(run_command, store):
    one_lead = count_peak_saved_tensors(run_command, *get_veincast_args(store, "one"), "leads=1")
    four_leads = count_peak_saved_tensors(run_command, *get_veincast_args(store, "four"), "leads=4")
    assert one_lead > 100
    assert four_leads == one_lead


def test_recomputation_and_workers_do_not_change_the_weights(run_command, store):
    for name, extra_options in ("reference", []), ("other", ["--recompute", "--workers", 0]):
        settings = ["drop_path=0.3", "leads=2"]
        run_command("train", *get_veincast_args(store, name), *settings, "--max-steps", 3, *extra_options)
    torch.testing.assert_close(load_weights("other"), load_weights("reference"), rtol=0, atol=1e-4)
    assert read_log_column("other", "grad_norm") == pytest.approx(read_log_column("reference", "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_matches_fp32_within_rounding(run_command, store, precision):
    for name in "fp32", precision:
        run_command("train", *get_veincast_args(store, name), "leads=1", "--max-steps", 3, "--precision", name)
    for key in "loss", "grad_norm":
        assert read_log_column(precision, key) == pytest.approx(read_log_column("fp32", key), rel=0.05)
        assert read_log_column(precision, key) != read_log_column("fp32", key)


@pytest.mark.parametrize("factor", [1e-7, 1e4], ids=["underflow", "overflow"])
def test_fp16_loss_scale_suits_the_gradient_from_the_first_step(run_command, store, factor):
    Path("scaled.py").write_text(TOY_MODEL.read_text().replace("yield loss(", f"yield {factor} * loss("))
    for name in "fp32", "fp16":
        run_command("train", *get_toy_args(store, name, "scaled.py"), "--max-steps", 1, "--precision", name)
    assert read_log_column("fp16", "grad_norm") == pytest.approx(read_log_column("fp32", "grad_norm"), rel=0.01)


# ---- Logging and failures


def test_tensorboard_has_the_logged_losses(run_command, store):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_command("train", *get_toy_args(store), "--max-steps", 4, "--tensorboard")
    scalars = events.EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(read_log_column("run", "loss"))


def test_consecutive_nonfinite_gradients_abort_the_run(run_command, store):
    with pytest.raises(InputError, match="not finite for 20 steps"):
        run_command("train", *get_toy_args(store), "--set", "root=true")
    assert read_log_column("run", "grad_norm") == [None] * 20


def test_nonfinite_steps_are_counted_across_stages(run_command, store):
    with pytest.raises(InputError, match="not finite for 6 steps"):
        run_command("train", *get_toy_args(store), "--max-steps", 6, "--set", "root=true")


def test_out_of_memory_message_names_the_remedies(run_command, store):
    def allocate_too_much(*_):
        return torch.empty(2**60, dtype=torch.uint8, device=distributed.get_device())

    with (
        mock.patch.object(train.Loss, "__call__", allocate_too_much),
        pytest.raises(InputError, match=r"out of memory.*--recompute.*batch_size"),
    ):
        run_command("train", *get_toy_args(store))
    run_command("train", *get_toy_args(store), "--max-steps", 2, "--set", "batch_size=1")  # nothing was saved
    assert Path("run/finished").exists()
