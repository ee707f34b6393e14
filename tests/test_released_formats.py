"""Stores, checkpoints and interrupted runs of format version 1 open, forecast, score and resume.

format_1.tar.xz was written by commit 5db1024 from the synthetic demo atmosphere. Never regenerate it. It holds:

    globe/, box/             stores: 40 six-hourly times of a globe, and 30 hourly times of a region
    checkpoints/MODEL.pt     every built-in model, trained for 10 steps at a minimal size
    forecasts.npz            each checkpoint's forecast from the last time of its store
    scores.csv               the scores of checkpoints/veincast.pt
    interrupted_RECIPE/      VeinCast runs that were stopped after step 5 of 8
    losses.json              the training losses of those runs after that commit had resumed them
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

pytestmark = pytest.mark.usefixtures("disable_figures")

REGIONAL_MODELS = (
    "weathergft_single",
    "weathergft",
    "pi_predformer",
    "predformer",
    "pi_iam4vp",
    "iam4vp",
    "simvp",
    "predrnn",
)
TRAIN_ARGUMENTS = (
    "--model veincast --data globe --size tiny --precision fp32 --max-steps 8 --set dim=4 heads=1 latent_dim=4 "
    "latent_heads=1 slots=2 decoder_depth=1 patch=2 depths=2,1 latent_depths=1,1,0 leads=1,2 epochs=1,1"
)


@pytest.fixture(autouse=True)
def released_files(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("model", "store", "hours"), [("veincast", "globe", 18), *((model, "box", 3) for model in REGIONAL_MODELS)]
)
def test_released_checkpoint_reproduces_its_forecast(run_command, model, store, hours):
    run_command("forecast", f"checkpoints/{model}.pt", "--input", store, "--hours", hours, "--out", "forecast.nc")
    actual = xr.load_dataset("forecast.nc")
    forecasts = np.load("forecasts.npz")
    keys = [key for key in forecasts if key.startswith(f"{model}/")]
    assert len(keys) == 5
    for key in keys:
        expected = forecasts[key]
        np.testing.assert_allclose(actual[key.split("/")[1]], expected, rtol=1e-6, atol=1e-5 * np.nanstd(expected))


def test_released_checkpoint_reproduces_its_scores(run_command):
    run_command(
        "evaluate", "checkpoints/veincast.pt", "--data", "globe", "--leads", "6,12", "--every", 6, "--out", "new"
    )
    index = ["model", "field", "lead_hours"]
    columns = ["rmse", "nrmse", "acc_time_mean", "starts"]
    expected = pd.read_csv("scores.csv", index_col=index)[columns]
    actual = pd.read_csv("new/scores.csv", index_col=index).loc[expected.index, columns]
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(("recipe", "options"), [("default", []), ("fast", ["--recipe", "fast"])])
def test_released_run_resumes_with_the_same_command_and_losses(run_command, recipe, options):
    run_directory = Path(f"interrupted_{recipe}")
    run_command("train", *TRAIN_ARGUMENTS.split(), *options, "--out", run_directory)
    records = map(json.loads, (run_directory / "log.jsonl").read_text().splitlines())
    losses = [record["loss"] for record in records if record["kind"] == "train"]
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text())[recipe], rel=1e-3)
    assert (run_directory / "finished").exists()
