"""Resuming a run from its recorded plan, and the protection of existing run directories."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from training_helpers import (
    TOY_MODEL,
    assert_identical,
    extract_released_files,
    get_toy_args,
    load_weights,
    read_files,
    read_log_column,
    temporary_working_directory,  # noqa: F401
    write_similar_store,
)

from nanoweather import checkpoint, registry, train
from nanoweather.data import InputError

pytestmark = pytest.mark.usefixtures("disable_figures")


@pytest.fixture
def toy_args(run_command, store):
    """The arguments of ./run, which has been interrupted after one step."""
    run_command("train", *get_toy_args(store), "--minutes", 0)
    return get_toy_args(store)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "lr=0.5"], "stage 1 lr: 0.01 in the run, 0.5 now"),
        (["--set", "lr=0.01,0.5"], "stage 2 lr"),
        (["--set", "batch_size=4"], "batch_size: 2 in"),
        (["--set", "kernel=1,1"], "config kernel"),
        (["--set", "leads=1"], "number of stages"),
        (["--set", "epochs=2,0"], "number of stages"),
        (["--seed", 1], "--seed: 0 in"),
        (["--size", "tiny"], "--size"),
        (["--recipe", "fast"], "--recipe"),
        (["--max-steps", 5], "--max-steps"),
        (["--init-from", "parent"], "--init-from"),
        (["--model", "veincast"], "--model"),
    ],
    ids=str,
)
def test_contradicting_option_is_refused(run_command, toy_args, options, message):
    files = read_files("run")
    with pytest.raises(InputError, match=message):
        run_command("train", *toy_args, *options)
    assert read_files("run") == files


def test_other_store_is_refused_and_moved_store_is_accepted(run_command, toy_args, store):
    with pytest.raises(InputError, match="data mean"):
        run_command("train", *toy_args, "--data", write_similar_store("other", store).path)
    run_command("train", *toy_args, "--data", shutil.copytree(store.path, "moved"))
    assert checkpoint.load_checkpoint("run")["store"] == str(Path("moved").resolve())


@pytest.mark.parametrize("repeats_options", [False, True])
def test_recorded_settings_are_the_defaults(run_command, store, repeats_options):
    options = ["--data", store.path, "--size", "tiny", "--recipe", "fast", "--seed", 3, "--max-steps", 6]
    options += ["--set", "kernel=1,3", "leads=1,2,3", "epochs=1,0,1", "lr=0.001,0.002,0.003", "validate_every=0"]
    common = ["--model", TOY_MODEL, "--precision", "fp32"]
    run_command("train", *common, *options, "--out", "uninterrupted")
    run_command("train", *common, *options, "--out", "run", "--minutes", 0)
    with mock.patch.dict("nanoweather.training.config.FAST_RECIPE", optimizer="adamw"):  # a changed default
        run_command("train", *common, *(options if repeats_options else []), "--out", "run")
    assert_identical(load_weights("run"), load_weights("uninterrupted"))
    assert read_log_column("run", "loss") == read_log_column("uninterrupted", "loss")


def test_job_that_resumes_at_a_validation_makes_progress_after_its_deadline(run_command, store):
    for _ in range(2):
        run_command("train", *get_toy_args(store), "--minutes", 0, "--set", "validate_every=1")
    assert read_log_column("run", "step") == [1, 2]


def test_options_that_restate_the_plan_are_accepted(run_command, toy_args):
    run_command("train", *toy_args, "--seed", 0, "--size", "paper", "--set", "lr=1e-2", "leads=1,2", "kernel=3,3")
    assert Path("run/finished").exists()


def test_batch_may_be_split_differently(run_command, toy_args):
    run_command("train", *toy_args, "--set", "batch_size=1", "accumulate=2")
    assert checkpoint.load_checkpoint("run/last.pt")["stages"][0]["accumulate"] == 2


def test_changed_model_file_is_refused_and_its_snapshot_resumes(run_command, store):
    shutil.copy(TOY_MODEL, "mine.py")
    run_command("train", *get_toy_args(store, model="mine.py"), "--minutes", 0)
    Path("mine.py").write_text(TOY_MODEL.read_text().replace("history[:, -1] +", "history[:, -1] -"))
    with pytest.raises(InputError, match="has changed"):
        run_command("train", *get_toy_args(store, model="mine.py"))
    with pytest.raises(InputError, match="If you trust it"):
        run_command("train", "--out", "run")
    run_command("train", *get_toy_args(store, model=Path("run", registry.SNAPSHOT_NAME)))
    assert Path("run/finished").exists()


def test_released_run_resumes_without_repeating_its_options(run_command):
    extract_released_files()
    run_command("train", "--out", "interrupted_fast", "--data", "globe", "--precision", "fp32")
    expected = json.loads(Path("losses.json").read_text())["fast"]
    assert read_log_column("interrupted_fast", "loss") == pytest.approx(expected, rel=1e-3)
    saved = checkpoint.load_checkpoint("interrupted_fast/last.pt")
    assert saved["training_periods"] == [saved["splits"]["train"]]


@pytest.mark.parametrize(("run", "recipe"), [("fast", "paper"), ("default", "fast"), ("fast", "ensemble")])
def test_released_run_refuses_another_recipe(run_command, run, recipe):
    extract_released_files()
    with pytest.raises(InputError, match="--recipe"):
        run_command("train", "--out", f"interrupted_{run}", "--data", "globe", "--recipe", recipe)


# ---- Existing directories


def test_finished_run_is_not_modified(run_command, toy_args, capsys):
    run_command("train", *toy_args)
    files = read_files("run")
    run_command("train", *toy_args)
    assert "finished already" in capsys.readouterr().out
    assert read_files("run") == files


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("run/last.pt").write_bytes(Path("run/last.pt").read_bytes()[:500]), "damaged"),
        (lambda: Path("run/last.pt").unlink(), "to resume from"),
        (lambda: Path("run/config.json").write_text('{"name": "another program"}'), "not a run"),
    ],
    ids=["truncated checkpoint", "missing checkpoint", "foreign config"],
)
def test_damaged_or_foreign_run_is_not_modified(run_command, toy_args, damage, message):
    damage()
    files = read_files("run")
    with pytest.raises(InputError, match=message):
        run_command("train", *toy_args)
    assert read_files("run") == files


def test_interrupted_first_save_restarts_the_run(run_command, store):
    save_checkpoint = checkpoint.save_checkpoint

    def fail_on_last(path, contents):
        if path.name == "last.pt":
            raise KeyboardInterrupt
        save_checkpoint(path, contents)

    with mock.patch.object(checkpoint, "save_checkpoint", fail_on_last), pytest.raises(KeyboardInterrupt):
        run_command("train", *get_toy_args(store), "--max-steps", 2)
    assert Path("run/best.pt").exists()
    run_command("train", *get_toy_args(store), "--max-steps", 2)
    assert read_log_column("run", "step") == [1, 2]


def test_second_job_cannot_lock_the_run_directory(run_command, store, monkeypatch):
    monkeypatch.setattr(train.Trainer, "train", lambda _: run_command("train", *get_toy_args(store)))
    with pytest.raises(InputError, match="another job"):
        run_command("train", *get_toy_args(store))
