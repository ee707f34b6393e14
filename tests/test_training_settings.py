"""Recipes, `--set`, and the refusal of invalid or oversized settings."""

from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from training_helpers import (
    EXTENDED_TOY_MODEL,
    get_toy_args,
    temporary_working_directory,  # noqa: F401
)

from nanoweather import data, registry
from nanoweather.data import InputError
from nanoweather.training import config

pytestmark = pytest.mark.usefixtures("disable_figures")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "batchsize=2"], "Did you mean batch_size"),
        (["--set", "lr"], "key=value"),
        (["--set", "lr=fast"], "takes a number"),
        (["--set", "lr=nan"], "takes a number"),
        (["--set", "lr=1,2,3"], "3 values for 2 stages"),
        (["--set", "batch_size=0"], "at least 1"),
        (["--set", "kernel=3"], "takes 2 values"),
        (["--set", "root=maybe"], "true or false"),
        (["--set", "loss=l1"], "huber or mse or mae"),
        (["--set", "loss=crps"], "needs a stochastic model"),
        (["--set", "members=2"], "at least 2 with loss=crps"),
        (["--set", "betas=0.9"], "two values"),
        (["--set", "epochs=0"], "nothing to train"),
        (["--set", "fields=msl"], "the store decides"),
        (["--set", "step_hours=1"], "--set step_hours=6"),
        (["--set", "leads=1,48"], "train split .* no sample"),
        (["--set", "mask_below_ground=true"], "needs surface pressure"),
        (["--set", "field_weights=q:2"], "field_weights names q"),
        (["--set", "field_weights=msl"], "NAME:WEIGHT"),
        (["--set", "level_weights=700:2"], "level_weights names 700"),
        (["--set", "level_weights=0:0,500:0,850:0"], "sum above 0"),
        (["--set", "leads=1000000000"], "leads must be at most 1000,"),
        (["--set", "batch_size=1000000000"], "batch_size must be at most 4096"),
        (["--set", "accumulate=1000000000"], "accumulate must be at most 4096"),
        (["--set", "batch_size=4096", "accumulate=4096"], "at most 65536"),
        (["--set", "epochs=1e300"], "epochs must be at most"),
        (["--set", "step_hours=6000000000000000000000"], "step_hours must be at most 8192"),
        (["--set", "kernel=8000,8000", "frames=9"], "the model must have at most"),
        (["--model", "veincast", "--set", "depths=100000,1"], "depths must be at most 8192"),
        (["--model", "veincast", "--set", "depths=8000,1"], "at most"),
        (["--recipe", "ensemble"], "no ensemble recipe"),
        (["--model", "veincats"], "Did you mean veincast"),
        (["--model", "absent.py"], "no model file"),
        (["--model", data.__file__], "does not define Config"),
        (["--model", "veincast", "--set", "ablation=nothing"], "ablation must be"),
        (["--model", "pi_iam4vp", "--size", "tiny", "--set", "step_hours=6"], "does not suit"),
        (["--data", "absent"], "not a prepared store"),
        (["--init-from", "absent"], "no checkpoint"),
    ],
    ids=lambda value: Path(value[-1]).name if isinstance(value, list) else "",
)
def test_invalid_settings_are_refused_before_anything_is_written(run_command, store, arguments, message):
    with pytest.raises(InputError, match=message):
        run_command("train", *get_toy_args(store), *arguments)
    assert not Path("run").exists()


def test_demo_and_data_are_mutually_exclusive(run_command, store, capsys):
    with pytest.raises(SystemExit):
        run_command("train", *get_toy_args(store), "--demo")
    assert "not allowed with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "hint", "expected"),
    [
        ("true", bool | None, True),
        ("False", bool | None, False),
        ("none", bool | None, None),
        ("3", int | None, 3),
        ("none", str | None, None),
        ("3", float, 3.0),
        ("(2, 0.5)", tuple[int, float], (2, 0.5)),
        ("z500,msl", tuple[str, ...], ("z500", "msl")),
        ("1,2", tuple[int, ...] | None, (1, 2)),
        ("[0.9,0.95]", list[float], [0.9, 0.95]),
        ("b", Literal["a", "b"], "b"),
    ],
)
def test_value_is_parsed_by_its_type_hint(text, hint, expected):
    assert repr(config.parse_value("key", text, hint)) == repr(expected)


@pytest.mark.parametrize("name", registry.MODELS)
def test_printed_defaults_parse_back_to_the_defaults(name):
    module = registry.load_model_module(name)
    defaults = config.get_default_settings(name, "tiny")
    assignments = config.format_settings(name, "tiny", None).partition("\n")[2].split()
    assert config.apply_overrides(module, *defaults, assignments) == config.apply_overrides(module, *defaults, [])


@pytest.mark.parametrize(
    ("size", "recipe", "expected"),
    [
        ("paper", None, dict(bias=None, noise_dim=0, lr=1e-2)),
        ("tiny", "paper", dict(bias=None, noise_dim=0, lr=1e-2)),
        ("tiny", None, dict(bias=True, noise_dim=0, lr=2e-2)),
        ("tiny", "ensemble", dict(bias=True, noise_dim=4, lr=2e-2, loss="crps")),
    ],
)
def test_named_recipe_sets_config_fields_and_recipe_keys(size, recipe, expected):
    settings, training = config.get_default_settings(str(EXTENDED_TOY_MODEL), size, recipe)
    assert {key: (settings | training)[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("field_weights", "level_weights", "expected"),
    [
        ("t850:4, t:2, 2t:3", "", [2, 4, 1, 3]),
        ("", "500:0.5,0:2", [0.5, 1, 0.5, 2]),
        ("z:2", "pressure", [500 / 1850 * 3, 850 / 1850 * 3, 2 * 500 / 1850 * 3, 1]),
    ],
)
def test_loss_weights_multiply_and_have_mean_one(field_weights, level_weights, expected):
    recipe = config.Recipe(field_weights=field_weights, level_weights=level_weights)
    weights = config.compute_loss_weights(["t500", "t850", "z500", "t2m"], recipe)
    assert weights == pytest.approx(np.divide(expected, np.mean(expected)))


def test_help_lists_each_models_settings(run_command, capsys):
    with pytest.raises(SystemExit):
        run_command("train", "--help")
    text = capsys.readouterr().out
    assert "top_k=4" in text
    assert "epochs=150,10,10" in text
    assert all(f"{name}, paper" in text for name in registry.MODELS)
