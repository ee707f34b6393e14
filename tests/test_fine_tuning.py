"""`--init-from`: inherited weights, settings and static fields, other regions, and the ensemble recipe."""

import dataclasses
from pathlib import Path

import pytest
import torch
from training_helpers import (
    EXTENDED_TOY_MODEL,
    assert_identical,
    copy_store,
    extract_released_files,
    get_toy_args,
    load_weights,
    read_log_column,
    temporary_working_directory,  # noqa: F401
    write_similar_store,
)

from nanoweather import checkpoint, veincast
from nanoweather.data import InputError

pytestmark = pytest.mark.usefixtures("disable_figures")


@pytest.fixture
def parent(run_command, store):
    options = ["--size", "tiny", "--recipe", "paper", "--max-steps", 20]
    run_command("train", *get_toy_args(store, "parent", EXTENDED_TOY_MODEL), *options)
    return checkpoint.load_checkpoint("parent")


@pytest.fixture
def fine_tune(run_command, parent):
    def run(store, *options, out="child"):
        run_command("train", *get_toy_args(store, out, EXTENDED_TOY_MODEL), "--init-from", "parent", *options)
        return checkpoint.load_checkpoint(out)

    return run


def test_child_inherits_weights_config_and_standardization(fine_tune, parent, store):
    other = write_similar_store("other", store, time_count=30)
    child = fine_tune(other, "--recipe", "fast", "--max-steps", 2, "--set", "lr=0")
    assert parent["weights"]["offset"].any()
    assert_identical(child["weights"], parent["weights"])
    assert child["config"] == parent["config"]
    assert child["size"] == "tiny"
    assert child["mean"] == parent["mean"]
    assert child["mean"] != other.mean.tolist()


def test_child_records_the_training_periods_of_its_ancestors(fine_tune, store):
    other = write_similar_store("other", store, time_count=30)
    periods = fine_tune(other, "--max-steps", 1)["training_periods"]
    assert periods == [other.manifest.splits["train"], store.manifest.splits["train"]]


def test_child_is_no_worse_than_its_parent(fine_tune, parent, store):
    assert_identical(fine_tune(store, "--max-steps", 2, "--set", "lr=10")["weights"], parent["weights"])


@pytest.mark.parametrize(
    ("options", "message"), [(["--size", "paper"], "have size tiny"), (["--set", "bias=true"], "do not fit")]
)
def test_another_architecture_is_refused(fine_tune, store, options, message):
    with pytest.raises(InputError, match=message):
        fine_tune(store, *options)
    assert not Path("child").exists()


def test_static_fields_are_kept_if_the_store_has_none(fine_tune, parent, store):
    child = fine_tune(copy_store(store, "plain", static=[]), "--max-steps", 1)
    assert child["static"].any()
    assert_identical(child["static"], parent["static"])
    assert_identical(child["land_sea_mask"], torch.tensor(store.static[0]))


def test_another_region_without_static_fields_is_refused(fine_tune, store):
    shifted = write_similar_store("shifted", store, latitudes=store.latitudes + 5)
    with pytest.raises(InputError, match="has none and is on another grid"):
        fine_tune(copy_store(shifted, "plain", static=[]))


def test_another_region_of_the_same_shape_is_reported(fine_tune, store, capsys):
    fine_tune(write_similar_store("shifted", store, latitudes=store.latitudes + 5), "--max-steps", 1)
    assert "another region: 7 x 16 points at latitudes -70 to 80" in capsys.readouterr().out


def test_another_region_keeps_the_weights_that_fit_and_names_the_others(fine_tune, parent, store, capsys):
    smaller = write_similar_store("smaller", store, latitudes=store.latitudes[:4])
    weights = fine_tune(smaller, "--max-steps", 1, "--set", "lr=0")["weights"]
    assert_identical(weights["conv.weight"], parent["weights"]["conv.weight"])
    assert_identical(weights["offset"], torch.zeros(4, 16))
    assert "Initialized anew (1 weights): offset\n" in capsys.readouterr().out


def test_released_parent_keeps_its_architecture(run_command):
    extract_released_files()
    options = ["--model", "veincast", "--data", "globe", "--max-steps", 1, "--set", "lr=0"]
    run_command("train", *options, "--init-from", "checkpoints/veincast.pt", "--out", "child")
    parent = checkpoint.load_checkpoint("checkpoints/veincast.pt")
    child = checkpoint.load_checkpoint("child")
    assert_identical(child["weights"], parent["weights"])
    expected = dataclasses.asdict(veincast.Config(**parent["config"]))
    assert {key for key in expected if child["config"][key] != expected[key]} <= {"std", "change_std", "max_abs"}


# ---- Ensembles


def test_ensemble_recipe_adds_noise_and_lowers_the_crps(fine_tune, store):
    child = fine_tune(store, "--recipe", "ensemble", "--max-steps", 60, "--set", "lr=3e-3")
    assert child["config"]["noise_dim"] == 4
    assert child["config"]["bias"] is None  # the parent's, not the fast recipe's
    assert child["weights"]["noise_projection.weight"].std() > 5e-3  # initialized at 1e-3
    losses = read_log_column("child", "loss", "val")
    assert min(losses) < 0.9 * losses[0]


def test_released_veincast_fine_tunes_into_an_ensemble(run_command):
    extract_released_files()
    options = ["--model", "veincast", "--data", "globe", "--max-steps", 2, "--recipe", "ensemble"]
    run_command("train", *options, "--init-from", "checkpoints/veincast.pt", "--out", "child")
    child = checkpoint.load_checkpoint("child")
    assert child["config"]["noise_dim"] > 0
    assert child["config"]["frames"] == 1
    assert child["weights"].keys() > checkpoint.load_checkpoint("checkpoints/veincast.pt")["weights"].keys()


def test_validation_noise_is_fixed(fine_tune, store):
    fine_tune(store, "--recipe", "ensemble", "--max-steps", 3, "--set", "lr=0", "validate_every=1")
    losses = read_log_column("child", "loss", "val")
    assert losses == [losses[0]] * 4


def test_ensemble_update_does_not_depend_on_accumulation(fine_tune, store):
    for name, settings in ("batch", ["batch_size=4"]), ("accumulated", ["batch_size=1", "accumulate=4"]):
        fine_tune(store, "--recipe", "ensemble", "--max-steps", 3, "--set", *settings, out=name)
    assert read_log_column("accumulated", "loss") == pytest.approx(read_log_column("batch", "loss"), rel=1e-4)
    torch.testing.assert_close(load_weights("accumulated"), load_weights("batch"), rtol=0, atol=1e-4)
