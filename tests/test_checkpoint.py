"""Checkpoint integrity and provenance, and the matching of model files to checkpoints."""

import hashlib
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from training_helpers import (
    TOY_MODEL,
    get_toy_args,
    temporary_working_directory,  # noqa: F401
    write_similar_store,
)

import nanoweather
from nanoweather import checkpoint, data, inference, registry
from nanoweather.data import InputError

pytestmark = pytest.mark.usefixtures("disable_figures")
PROVENANCE_KEYS = ("version", "recipe", "model_sha256", "store_fingerprint", "training_periods")


@pytest.fixture
def saved(run_command, store):
    run_command("train", *get_toy_args(store), "--max-steps", 4)
    return checkpoint.load_checkpoint("run")


def remove_provenance(path):
    """Rewrite a checkpoint as version 0.1 wrote it."""
    contents = torch.load(path, weights_only=True)
    torch.save({key: value for key, value in contents.items() if key not in PROVENANCE_KEYS}, path)


class PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_checkpoint_records_its_provenance(saved, store):
    assert saved["model_sha256"] == hashlib.sha256(TOY_MODEL.read_bytes()).hexdigest()
    assert saved["version"] == nanoweather.__version__
    assert saved["store_fingerprint"] == store.fingerprint


def test_printed_command_names_the_model_file(run_command, store, capsys):
    shutil.copy(TOY_MODEL, "my model.py")
    run_command("train", *get_toy_args(store, "my run", "my model.py"), "--max-steps", 1)
    command = shlex.split(capsys.readouterr().out.partition("Score it with: ")[2])
    assert command[-3:] == ["my run", "--model", str(Path("my model.py").resolve())]


def test_pickled_object_is_not_executed(saved):
    torch.save(saved | dict(config=PicklePayload()), "received.pt")
    with pytest.raises(InputError, match="not a checkpoint"):
        inference.TrainedModel("received.pt")
    assert not Path("executed").exists()


@pytest.mark.parametrize("is_absolute", [False, True])
def test_model_path_in_a_checkpoint_is_not_imported(saved, is_absolute):
    path = Path("received.py")
    path.write_text("import os; os.mkdir('executed')")
    torch.save(saved | dict(model=str(path.resolve() if is_absolute else path)), "received.pt")
    with pytest.raises(InputError, match="If you trust"):
        inference.TrainedModel("received.pt")
    assert inference.TrainedModel("received.pt", [str(TOY_MODEL)]).frames == 1
    assert not Path("executed").exists()


def test_model_file_is_matched_by_content(saved):
    shutil.copy(TOY_MODEL, "renamed.py")
    Path("toy.py").write_text(TOY_MODEL.read_text() + "SIZES['small'] = {}\n")
    assert registry.match_model_file(saved, ["toy.py", "renamed.py"]) == str(Path("renamed.py").resolve())
    with pytest.raises(InputError, match="no --model option names"):
        registry.match_model_file(saved, ["toy.py"])


def test_early_checkpoint_is_matched_by_path_or_by_the_name_of_a_moved_file(saved):
    moved = str(Path(shutil.copy(TOY_MODEL, "toy.py")).resolve())
    early = saved | dict(model_sha256=None)
    assert registry.match_model_file(early, [moved, str(TOY_MODEL)]) == str(TOY_MODEL)
    with pytest.raises(InputError, match="no --model option names"):
        registry.match_model_file(early, [moved])
    assert registry.match_model_file(early | dict(model=str(Path("deleted/toy.py").resolve())), [moved]) == moved


def test_model_files_import_their_own_sibling_modules():
    for name in "first", "second":
        Path(name).mkdir()
        Path(name, "toy_layers.py").write_text(f"NAME = {name!r}")
        Path(name, "model.py").write_text(TOY_MODEL.read_text() + "from toy_layers import NAME\n")
    assert [registry.load_model_module(f"{name}/model.py").NAME for name in ("first", "second")] == ["first", "second"]


def test_changed_byte_is_refused_or_has_no_effect(saved):
    original = Path("run/best.pt").read_bytes()
    refused_count = 0
    for index in np.random.default_rng(0).integers(len(original), size=300):
        corrupted = bytearray(original)
        corrupted[index] ^= 0x10
        Path("corrupted.pt").write_bytes(corrupted)
        try:
            loaded = checkpoint.load_checkpoint("corrupted.pt")
        except InputError:
            refused_count += 1
        else:  # padding, or an unused header field
            np.testing.assert_equal(loaded["mean"], saved["mean"])
            for key in "weights", "static":
                torch.testing.assert_close(loaded[key], saved[key], rtol=0, atol=0)
    assert refused_count > 150


@pytest.mark.parametrize(
    "changes",
    [dict(std=[1.0]), dict(std=[0.0] * 5), dict(static=None), dict(model=3), dict(training_periods=[["soon"]])],
    ids=str,
)
def test_inconsistent_checkpoint_is_refused(saved, changes):
    torch.save(saved | changes, "inconsistent.pt")
    with pytest.raises(InputError, match="damaged"):
        checkpoint.load_checkpoint("inconsistent.pt")


def test_oversized_config_in_a_checkpoint_is_refused(saved):
    torch.save(saved | dict(model="veincast", config=dict(depths=(100_000, 1))), "oversized.pt")
    with pytest.raises(InputError, match="depths must be at most"):
        inference.TrainedModel("oversized.pt")


@pytest.mark.parametrize("is_early", [False, True])
def test_overwritten_store_is_refused(run_command, store, is_early):
    own_store = write_similar_store("own", store)
    run_command("train", *get_toy_args(own_store), "--max-steps", 1)
    if is_early:
        remove_provenance("run/best.pt")
    saved = checkpoint.load_checkpoint("run")
    checkpoint.check_store(saved, own_store)
    checkpoint.check_store(saved, store)  # other data at another path is the user's choice
    shutil.rmtree("own")
    shutil.copytree(store.path, "own")
    with pytest.raises(InputError, match="overwritten"):
        checkpoint.check_store(saved, data.Store("own"))


def test_early_fine_tuned_run_recovers_its_ancestors_and_accepts_its_store(run_command, saved, store):
    other = write_similar_store("other", store, time_count=30)
    run_command("train", *get_toy_args(other, "child"), "--init-from", "run/best.pt", "--max-steps", 1)
    remove_provenance("child/best.pt")
    child = checkpoint.load_checkpoint("child")
    assert child["training_periods"] == json.loads(Path("child/config.json").read_text())["training_periods"]
    assert len(child["training_periods"]) == 2
    checkpoint.check_store(child, other)
