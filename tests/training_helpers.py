"""Arguments for minimal training runs, and readers for their output."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from nanoweather import data
from nanoweather.ingest import synthetic

TOY_MODEL = Path(__file__).with_name("toy.py")
EXTENDED_TOY_MODEL = Path(__file__).with_name("toy_extended.py")
MINIMAL_VEINCAST_ARGS = ["--model", "veincast", "--size", "tiny", "--set", "dim=8", "latent_dim=8", "decoder_depth=1"]
DETERMINISTIC_ARGS = ["--precision", "fp32", "--set", "drop_path=0", "input_dropout=0", "teacher_forcing=0"]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    """Applies to each test of a module that imports it."""
    monkeypatch.chdir(tmp_path)


def extract_released_files():
    """Extract the stores, checkpoints and runs that test_released_formats.py describes into the working directory."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall()


def read_log(run, kind="train"):
    records = map(json.loads, (Path(run) / "log.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] == kind]


def read_log_column(run, key, kind="train"):
    return [record[key] for record in read_log(run, kind)]


def read_plan(run):
    return json.loads((Path(run) / "config.json").read_text())


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def load_weights(run, name="last.pt"):
    return torch.load(Path(run) / name, weights_only=True)["weights"]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def write_similar_store(path, store, time_count=60, seed=1, step_hours=6, latitudes=None):
    """Write a synthetic store with the fields and the grid of `store`."""
    latitudes = store.latitudes if latitudes is None else latitudes
    return synthetic.write_store(Path(path), store.fields, latitudes, store.longitudes, step_hours, time_count, seed)


def copy_store(store, path, **manifest_changes):
    """Copy `store` with changes to its manifest. With static=[], its static fields become zero."""
    shutil.copytree(store.path, path)
    manifest_path = Path(path, "manifest.json")
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | manifest_changes))
    if manifest_changes.get("static") == []:
        np.save(Path(path, "static.npy"), np.zeros_like(store.static))
    return data.Store(path)


def get_toy_args(store, out="run", model=TOY_MODEL):
    return ["--model", model, "--data", store.path, "--precision", "fp32", "--out", out]


def get_veincast_args(store, out="run"):
    """The paper's recipe at a minimal size. The list ends inside --set."""
    return ["--data", store.path, "--out", out, "--recipe", "paper", *MINIMAL_VEINCAST_ARGS]
